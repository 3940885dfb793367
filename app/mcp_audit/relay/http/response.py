"""A server's reply on its way to the client. No payload is forwarded whole before it is journalled."""

from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Final, Protocol

from msgspec import Struct

from mcp_audit.base import offload
from mcp_audit.protocol.events import Body, Ending
from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.protocol.payloads import Payload
from mcp_audit.relay.http import legacy, oauth, reply_head
from mcp_audit.relay.http.bodies import Expected, redact, redact_inline, redact_one
from mcp_audit.relay.http.client import Client
from mcp_audit.relay.http.headers import without
from mcp_audit.relay.http.readers import ReplyReader, whole_body
from mcp_audit.relay.http.reply_editor import ReplyEditor
from mcp_audit.relay.http.request import ClientRequest
from mcp_audit.relay.http.rewriting import Rewriter
from mcp_audit.relay.http.routes import Area, RouteMatch
from mcp_audit.relay.http.sessions import SessionOwners
from mcp_audit.relay.http.transport import Reply
from mcp_audit.relay.journal.recorder import ChannelWriter, Recorder, RecordingError
from mcp_audit.relay.pipeline.pipeline import Pipeline
from mcp_audit.relay.pipeline.step import Sender

_BODIES_AT_ONCE: Final = 1000
_BYTES_AT_ONCE: Final = 2**22


class Editor(Protocol):
    def forward(self, chunk: bytes, last: bool) -> bytes:
        """What the client gets for this chunk."""


class ResponseRelay(Struct, eq=False):
    _recorder: Recorder
    _sessions: SessionOwners
    _request: ClientRequest
    _match: RouteMatch
    _channel: ChannelWriter
    _reply: Reply
    _sender: Sender | None
    """If it is set, the messages of the reply go through the pipeline."""
    started: bool = False
    ended: bool = False
    is_stream: bool = False
    stream: legacy.Stream | None = None
    _fields: AnyFields = []
    _issued: str | None = None
    _encodings: bytes = b""
    _expected: Expected = "rpc"
    _reader: ReplyReader | None = None
    _editor: Editor | None = None
    _steps: ReplyEditor | None = None

    async def relay(self, client: Client) -> None:
        self._read_head()
        reply, editor, held = self._reply, self._editor, b""
        if self.stream:
            self.stream.client = client
            self._start(client, [], False)
        while True:
            chunk = reply.take()
            done = reply.done
            if (payloads := self._read_inline(chunk, done)) is None:
                bodies = await self._read_in_steps(chunk, done, client)
            elif self.stream or (inline := redact_inline(self._recorder.redactor, payloads, self._expected)) is None:
                bodies = await self._redact(payloads)
            else:
                bodies = inline
            if self._steps:
                self._record(client, bodies)  # What came is journalled before a step sees it.
                chunk, bodies = await self._steps.forward(chunk, bool(bodies), done), []
            elif self._reader and self._reader.format.may_be_whole:
                chunk, held = _without_end(held + chunk)
            elif held:
                chunk, held = held + chunk, b""
            if editor:
                chunk = editor.forward(chunk, done)
            if not self.started:
                self._start(client, bodies, done)
            elif bodies or done:
                self._channel.passed("s2c", bodies, done)
            self.ended = done
            await client.write(chunk, done)
            if done:
                return
            await reply.more()

    async def close(self, ending: Ending, detail: str | None) -> None:
        """Record an early end, with the part of a payload that had passed by then."""
        if self.ended:
            return
        try:
            if self._reader and not self._request.carries_tokens and (rest := self._reader.rest()):
                redactor = self._recorder.redactor
                bodies = redact_inline(redactor, rest, "rpc") or await redact(redactor, rest, "rpc")
                with suppress(RecordingError):
                    self._channel.passed("s2c", bodies)
        finally:
            self._channel.close(ending, detail)

    def _read_head(self) -> None:
        request, status = self._request, self._reply.status_code
        head, self._fields = reply_head.read(self._reply.fields)
        self._issued, self.is_stream, self._encodings = head.issued, head.is_stream, head.encodings
        if not (head.is_stream or (status == 200 and request.is_rpc)):
            self._expected = "tokens" if request.carries_tokens else "anything"
        if head.has_urls:
            self._fields = self._rewriter().head(status, list(self._fields))
        if self._sender and (pipeline := request.config.pipeline) and status not in (204, 304):
            edit, limit = partial(self._edit, pipeline, self._sender), request.config.settings.max_body
            self._steps = ReplyEditor(edit, self._encodings, limit, self.is_stream)
            self._fields = without(self._fields, b"content-length", b"content-encoding", b"etag")
        if request.method == "GET" and not (head.encodings or request.session) and status == 200:
            self._select_editor()
        if request.config.remembers_sessions:
            self._sessions.answered(request, self._match.route.upstream, status, self._issued)

    def _read_inline(self, chunk: bytes, done: bool) -> list[Payload] | None:
        if self._reader is None:
            if done and not self._encodings and (payloads := whole_body(chunk, self.is_stream)):
                return payloads
            self._reader = ReplyReader(self.is_stream, self._encodings)
        return self._reader.feed_inline(chunk, done)

    async def _read_in_steps(self, chunk: bytes, done: bool, client: Client) -> list[Body]:
        """Other calls go on between the steps. A chunk with very many payloads is journalled in parts."""
        bodies, size, pause_at = list[Body](), 0, monotonic() + offload.TURN_SECONDS
        assert self._reader
        for payloads in self._reader.steps(chunk, done):
            if len(bodies) >= _BODIES_AT_ONCE or size >= _BYTES_AT_ONCE:
                self._record(client, bodies)
                bodies, size = [], 0
            bodies += await self._redact(payloads)
            size += sum(len(data) for data, *_ in payloads)
            if monotonic() > pause_at:
                await offload.take_turn()
                pause_at = monotonic() + offload.TURN_SECONDS
        return bodies

    async def _redact(self, payloads: list[Payload]) -> list[Body]:
        if self.stream:
            self.stream.note_answers(payloads)
        redactor = self._recorder.redactor
        return redact_inline(redactor, payloads, self._expected) or await redact(redactor, payloads, self._expected)

    async def _edit(self, pipeline: Pipeline, sender: Sender, message: bytes) -> bytes | None:
        if (replacement := await pipeline.on_response(message, sender)) is None:
            return None
        self._channel.replaced("s2c", await redact_one(self._recorder.redactor, replacement.data), replacement.step)
        return replacement.data

    def _record(self, client: Client, bodies: list[Body]) -> None:
        if not self.started:
            self._start(client, bodies, False)
        elif bodies:
            self._channel.passed("s2c", bodies)

    def _start(self, client: Client, bodies: list[Body], end: bool) -> None:
        status = self._reply.status_code
        head = self._recorder.redactor.head(b"%d" % status, self._reply.fields)
        self._channel.reply(status, head, bodies, self._issued, end)
        self.started = True
        client.start(status, self._fields)

    def _select_editor(self) -> None:
        """A reply to a GET may hold a URL that leads around the proxy."""
        request, match = self._request, self._match
        if self.is_stream:
            self._editor = self.stream = legacy.Stream(self._announce)
            self._fields = without(self._fields, b"content-length")
        elif match.area is Area.METADATA and match.route.upstream.rewrites_oauth:
            self._editor = oauth.MetadataEditor(request.resource(match))
            self._fields = without(self._fields, b"content-length", b"etag")

    def _announce(self, reference: bytes) -> bytes:
        assert self.stream
        outward, self.stream.session = self._rewriter().endpoint(reference)
        self._channel.join(self.stream.session)
        self._sessions.begin_legacy(self._request, self._match.route.upstream, self.stream)
        return outward

    def _rewriter(self) -> Rewriter:
        return Rewriter(self._request, self._match, self._sessions.claims)


def _without_end(chunk: bytes) -> tuple[bytes, bytes]:
    """Split off the closing bracket of what may be a whole message, to send once that is in the journal."""
    tail = chunk[-64:]
    cut = max(0, len(chunk) - (len(tail) - len(tail.rstrip())) - 1)
    return chunk[:cut], chunk[cut:]
