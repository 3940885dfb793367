"""An HTTP/1.1 server connection for the proxy.

An ASGI server spends a task, an event, a timer and two writes on each request, and tells of a client that left only
to a second task. This one keeps a task for each connection, and cancels it when the client leaves.
"""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol

import httptools
from msgspec.structs import replace

from mcp_audit.protocol.layouts import AnyFields, KnownLayouts, LaidOutFields, lines
from mcp_audit.relay.http.client import Handler, RequestHead
from mcp_audit.relay.http.headers import Fields, joined, without
from mcp_audit.relay.http.reply_writer import IncomingRequest, ReplyWriter

log = logging.getLogger("mcp_audit")

HEAD_LIMIT: Final = 2**16
IDLE_SECONDS: Final = 75
"""Longer than load balancers keep an idle connection, so that they are the ones to close it."""

_UNREAD_LIMIT: Final = 2**18
_PIPELINE_LIMIT: Final = 16
_SHORT_LENGTH: Final = re.compile(rb"[1-9][0-9]{0,3}")
_layouts = KnownLayouts()


class StartedCall(Protocol):
    async def finish(self, cancellation: BaseException | None) -> None:
        """Go on in the connection's task, which `cancellation` may have woken."""


InlineStarter = Callable[[RequestHead, LaidOutFields, bytes, "ClientConnection"], StartedCall | None]
"""May begin to relay a whole request without the task. The call later uses `answer_inline` or `continue_in_task`."""


class ClientConnection(ReplyWriter):
    """One client. A handler that returns in the middle of a reply has the connection reset."""

    __slots__ = (
        *("_handle", "_start_inline", "_inline_call", "task", "_tasks", "_connections", "_idle"),
        *("_address", "_scheme", "_peer", "_queue", "_head_before_body"),
        *("_parser", "_in_request", "_arriving", "_url", "_fields", "_head_size", "_raw_head", "_laid_out"),
    )

    def __init__(
        self,
        handle: Handler,
        connections: "set[ClientConnection]",
        tasks: set[asyncio.Task[None]],
        start_inline: InlineStarter | None = None,
    ) -> None:
        """It is among `connections` while it is open, and its task among `tasks` while that runs."""
        super().__init__()
        self._handle, self._start_inline = handle, start_inline
        self._inline_call: StartedCall | None = None
        self._connections, self._tasks = connections, tasks
        self._queue: deque[IncomingRequest] = deque()
        self._head_before_body = b""
        """A head with a known layout that came alone. It is read together with the next bytes."""
        self._parser: Any = httptools.HttpRequestParser(self)
        self._in_request = False
        self._arriving: IncomingRequest | None = None
        self._url = b""
        self._fields: Fields = []
        self._raw_head = b""
        """The head that the parser is reading, if it came in one piece, so that its layout can be learned."""
        self._laid_out: LaidOutFields | None = None
        """The fields of that head, if its layout is known already."""
        self._head_size = self._idle = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        host, *_ = transport.get_extra_info("peername") or ("",)
        self._address = host.removeprefix("::ffff:") if "." in host else host
        self._scheme = "https" if transport.get_extra_info("sslcontext") else "http"
        self._peer = f"{self._scheme} {self._address}"
        self._connections.add(self)
        self.task = self._loop.create_task(self._serve())
        self._tasks.add(self.task)
        self.task.add_done_callback(self._tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._parser = None
        self.task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._head_before_body:
            data, self._head_before_body = self._head_before_body + data, b""
        is_between_requests = not (self._in_request or self._queue)
        if is_between_requests and data.startswith(b"POST ") and self._read_without_parser(data):
            return
        self._head_size += len(data)  # Whatever is not body: a head, trailers or chunk extensions.
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._reject(400)
        if self._head_size > HEAD_LIMIT:
            self._reject(431)

    def _read_without_parser(self, data: bytes) -> bool:
        """Take a whole request with a known layout, or the head of a short one. False if `data` is neither."""
        head, empty_line, body = data.partition(b"\r\n\r\n")
        fields = _layouts.find(head, self._peer) if empty_line else None
        if not (fields and (length := fields.values.get(b"content-length", b"")) == b"%d" % len(body)):
            if fields and not body and fields.layout.derived and _SHORT_LENGTH.fullmatch(length):
                self._head_before_body = data  # Python's clients write the head and the body apart.
                return True
            if not (fields and length.startswith(b"0")):  # A length of `007` must be forwarded as `7`.
                self._raw_head, self._laid_out = head if empty_line else b"", fields
            return False
        path, query, keep_alive = fields.layout.start_line
        request = RequestHead("POST", path, query, fields, self._scheme, self._address, body)
        incoming, self._idle = IncomingRequest(request, True, keep_alive, body, True), 0
        is_task_idle = self._waiter and not self._answering
        if is_task_idle and self._start_inline and (call := self._start_inline(request, fields, body, self)):
            self._answering, self._inline_call = incoming, call
        else:
            self._queue.append(incoming)
            self._wake()
        return True

    def may_answer_inline(self) -> bool:
        """Not if the task has been woken or cancelled, or the client is slow to read."""
        return not (self._waiter is None or self._waiter.done() or self._drained)

    def answer_inline(self, status: int, fields: AnyFields, body: bytes) -> None:
        self.start(status, fields)
        self._send(body, True)
        request, self._answering, self._inline_call = self._answering, None, None
        if request and not request.keep_alive:
            self._close()

    def continue_in_task(self) -> None:
        self._wake()

    def shutdown(self) -> None:
        """Close now if idle, or else after the reply."""
        if self._head_before_body:
            head, self._head_before_body = self._head_before_body, b""
            self._parser.feed_data(head)
        if request := self._answering or next(iter(self._queue), None):
            request.keep_alive = False
        else:
            self._close()

    def close_after_next_head(self) -> None:
        """Unlike `shutdown`, it tells the client first, so that no request can be on its way at the close."""
        self._closing = True

    @property
    def is_idle(self) -> bool:
        return not (self._answering or self._queue or self._head_before_body)

    def count_idle_second(self) -> None:
        """Called once a second, in place of a timer for each request."""
        if self._answering is None or not self._answering.complete:
            self._idle += 1
            if self._idle > IDLE_SECONDS:
                self._close()

    def on_message_begin(self) -> None:
        self._in_request = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, raw_head, fields = self._parser, self._raw_head, self._laid_out or self._fields
        self._raw_head, self._laid_out = b"", None
        if parser.should_upgrade():
            return
        path, _, query = self._url.partition(b"?")
        if path[:1] != b"/":
            path = httptools.parse_url(path).path or b"/"
        head = RequestHead(parser.get_method().decode(), path, query, fields, self._scheme, self._address)
        is_http11 = parser.get_http_version() == "1.1"
        self._arriving = request = IncomingRequest(head, is_http11, is_http11 and parser.should_keep_alive())
        if raw_head and is_http11 and fields is self._fields and not joined(fields, b"expect"):
            _layouts.learn(raw_head, self._fields, (path, query, request.keep_alive), self._peer)
        self._url, self._fields, self._head_size, self._idle = b"", [], 0, 0
        self._queue.append(request)
        if len(self._queue) > _PIPELINE_LIMIT:
            self._pause()
        self._wake()

    def on_body(self, body: bytes) -> None:
        request, self._head_size, self._idle = self._arriving, 0, 0
        if request and request.wanted:
            # Nearly every body is one piece, which then needs no copy.
            if type(request.body) is bytes and request.body:
                request.body = bytearray(request.body)
            request.body += body
            if len(request.body) > _UNREAD_LIMIT:
                self._pause()
            if self._waiter:
                self._wake()

    def on_message_complete(self) -> None:
        self._in_request = False
        if request := self._arriving:
            request.complete = True
            self._arriving, self._fields, self._head_size = None, [], 0  # Trailers are dropped.
            if self._waiter:
                self._wake()

    async def _serve(self) -> None:
        queue = self._queue
        try:
            while True:
                cancellation = None
                try:
                    while not (queue or self._inline_call):
                        await self._more()
                except asyncio.CancelledError as error:
                    if not self._inline_call:
                        raise
                    cancellation = error
                self._answering = request = self._answering or queue.popleft()
                call, self._inline_call, self._ended = self._inline_call, None, False
                await (call.finish(cancellation) if call else self._handle(request.head, self))
                if not self._ended:
                    return self._reset()
                self._answering, request.wanted = None, False
                while not request.complete:  # Closing on unread bytes would destroy the reply on its way.
                    await self._more()
                if not request.keep_alive or self.task.cancelling():
                    return self._close()
        except asyncio.CancelledError:
            self._close()
        except Exception:
            log.exception("A request could not be relayed.")
            self._reset()

    async def read(self) -> tuple[bytes, bool]:
        request = self._answering
        assert request
        while not (request.complete or request.body):
            fields = request.head.fields
            if any(name == b"expect" and value.lower() == b"100-continue" for name, value in fields):
                request.head = replace(request.head, fields=without(fields, b"expect"))
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._more()
        body, request.body = request.body, b""
        if self._paused and request.complete and not self._queue:  # Or a client that leaves would go unnoticed.
            self._paused = False
            self._transport.resume_reading()
        return body if type(body) is bytes else bytes(body), request.complete

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every POST, and the parser stops at the offer. Read it again without."""
        method = self._parser.get_method()
        if method == b"CONNECT":
            return self._reject(405)
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self._url, lines(without(self._fields, b"upgrade")))
        self._parser, self._url, self._fields, self._head_size = httptools.HttpRequestParser(self), b"", [], 0
        return self.data_received(head + rest)
