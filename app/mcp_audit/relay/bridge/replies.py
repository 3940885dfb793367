"""HTTP replies made from a process's messages."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from msgspec import Raw

from mcp_audit.protocol.messages import Message
from mcp_audit.relay.bridge import jsonrpc
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.headers import Fields
from mcp_audit.relay.http.transport import Reply
from mcp_audit.relay.pipeline.refusal import HEADER_MISMATCH, INTERNAL_ERROR, error_response, refuse

KEEP_ALIVE_SECONDS: Final = 15
"""Load balancers and clients close a connection that is silent for a minute or more."""

_UNREAD_LIMIT: Final = 2**20
_JSON: Final = (b"content-type", b"application/json")
_EVENT_FIELDS: Final = ((b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"))
_STATELESS_STATUS: Final[dict[int | None, int]] = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    **dict.fromkeys((HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY, jsonrpc.UNSUPPORTED_VERSION), 400),
}


class WholeReply(Reply):
    def __init__(self, status: int, body: bytes = b"", *fields: tuple[bytes, bytes]) -> None:
        self.status_code, self._body, self.done = status, body, True
        self.fields = [(b"content-length", b"%d" % len(body)), *fields]
        if body:
            self.fields.append(_JSON)

    @classmethod
    def error(cls, status: int, request: bytes, code: int, reason: str) -> "WholeReply":
        return cls(status, refuse(request, code, reason).body or refuse(b"", code, reason).body)

    def take(self) -> bytes:
        return self._body

    async def more(self) -> None:
        pass

    def abandon(self) -> None:
        pass


class MessageReply(Reply):
    """Plain JSON if only answers come, and otherwise an event stream. It is the `Receiver` of its request's calls."""

    fields: Fields

    def __init__(self, behind: set["MessageReply"], answers: int, may_stream: bool, is_batch: bool = False) -> None:
        """It is in `behind` while its client has much left to read. With no `answers` due, it lasts until `end`."""
        self.status_code, self.fields, self.done = 0, Fields(), False
        self.may_stream = may_stream
        self.is_stateless = False
        self.on_close: Callable[[], None] | None = None
        self.heard_at = self._written_at = monotonic()
        self._behind, self._due, self._is_batch = behind, answers, is_batch
        self._answers: list[bytes] = []
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._has_ended = False
        self._failure: ProxyError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_open(self) -> bool:
        return not self._has_ended

    async def started(self) -> "MessageReply":
        """Wait until the head is known. Raises ProxyError."""
        try:
            while not (self.status_code or self._failure):
                await self.more()
            if self._failure:
                raise self._failure
        except BaseException:
            self.abandon()
            raise
        return self

    def notify(self, line: bytes) -> None:
        self.heard_at = monotonic()
        if self.may_stream and not self._has_ended:
            self.start_stream()
            self._add_event(line)

    def answer(self, line: bytes | None, message: Message) -> None:
        if self._has_ended:
            return
        if line and self.status_code:
            self._add_event(line)
        elif line:
            self._answers.append(line)
        self._due -= 1
        if self._due > 0:
            return
        if self._answers:
            body = b"[%b]" % b",".join(self._answers) if self._is_batch else self._answers[0]
            self.status_code = _STATELESS_STATUS.get(message.error.code, 200) if self.is_stateless else 200
            self.fields += _JSON, (b"content-length", b"%d" % len(body))
            self._unread.append(body)
        self.end()

    def fail(self, rpc_id: Raw, reason: str) -> None:
        if self.status_code or self._is_batch:
            self.answer(error_response(rpc_id, INTERNAL_ERROR, reason), Message())
        else:
            self._failure, self._has_ended = ProxyError(502, reason), True
            self._wake()

    def start_stream(self) -> None:
        if not self.status_code:
            self.status_code = 200
            self.fields += _EVENT_FIELDS
            for line in self._answers:
                self._add_event(line)
            self._answers = []
            self._wake()

    def keep_alive(self, now: float) -> None:
        if self.may_stream and not (self._has_ended or self._unread) and now - self._written_at >= KEEP_ALIVE_SECONDS:
            self.start_stream()
            self._add(b": keep-alive\n\n")

    def end(self) -> None:
        self.start_stream()
        self._has_ended = True
        self._behind.discard(self)
        self._wake()

    def take(self) -> bytes:
        taken = b"".join(self._unread)
        self._unread, self._unread_size, self.done = [], 0, self._has_ended
        self._behind.discard(self)
        return taken

    async def more(self) -> None:
        if not (self._unread or self._has_ended):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def abandon(self) -> None:
        self._has_ended = True
        self._behind.discard(self)
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    def _add_event(self, line: bytes) -> None:
        self._add(b"event: message\ndata: %b\n\n" % line)

    def _add(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_size += len(data)
        self._written_at = monotonic()
        if self._unread_size > _UNREAD_LIMIT:
            self._behind.add(self)
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
