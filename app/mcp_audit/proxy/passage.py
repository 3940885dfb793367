"""A server's reply on its way to the client. No payload is forwarded whole before it is journalled."""

import asyncio
from contextlib import suppress
from typing import Protocol

from starlette.types import Send

from mcp_audit.capture.events import Body, Ending
from mcp_audit.capture.recorder import Channel, Recorder, RecordingError
from mcp_audit.capture.redact import session_fingerprint
from mcp_audit.proxy import legacy, oauth, scribe
from mcp_audit.proxy.fields import HOP_BY_HOP, ORDINARY_CONNECTION, connection_options, joined, without
from mcp_audit.proxy.inbound import Inbound
from mcp_audit.proxy.readers import Decoding, Events, Payload, Reader, Whole
from mcp_audit.proxy.rewriting import Rewriter
from mcp_audit.proxy.routes import Area, Place
from mcp_audit.proxy.sessions import Sessions
from mcp_audit.proxy.transport import Reply


class Editor(Protocol):
    def forward(self, chunk: bytes, last: bool) -> bytes:
        """What the client gets for this chunk."""


class LastByteLate:
    """Without a stated length, only the end of a body shows which byte was the last."""

    def __init__(self) -> None:
        self._held = b""

    def forward(self, chunk: bytes, last: bool) -> bytes:
        chunk = self._held + chunk
        self._held = chunk[-1:]
        return chunk if last else chunk[:-1]


class Passage:
    __slots__ = (
        *("_channel", "_editor", "_fields", "_issued", "_place", "_reader", "_recorder", "_reply", "_request"),
        *("_sessions", "ended", "is_stream", "started", "stream"),
    )

    def __init__(
        self, recorder: Recorder, sessions: Sessions, request: Inbound, place: Place, channel: Channel, reply: Reply
    ) -> None:
        self._recorder = recorder
        self._sessions = sessions
        self._request = request
        self._place = place
        self._channel = channel
        self._reply = reply
        self.started = self.ended = False
        self.stream: legacy.Stream | None = None
        self._editor: Editor | None = None
        named = dict(reply.fields)
        self._issued = session_fingerprint(named[b"mcp-session-id"]) if b"mcp-session-id" in named else None
        self.is_stream = named.get(b"content-type", b"")[:17].lower() == b"text/event-stream"
        self._reader: Reader | None = Events() if self.is_stream else Whole()
        self._choose_fields(named)
        if request.method == "GET" or b"content-length" not in named or b"content-encoding" in named:
            self._choose_helpers(named)
        if request.site.remembers_sessions:
            sessions.answered(request, place.route.upstream, reply.status_code, self._issued)

    async def relay(self, send: Send) -> None:
        reply, recorder, reader, editor = self._reply, self._recorder, self._reader, self._editor
        assert reader
        is_rpc = self.is_stream or (reply.status_code == 200 and self._request.is_rpc)
        if self.stream:
            self.stream.send = send
            await send(self._start([], False))
        while True:
            chunk = reply.take()
            done = reply.done
            payloads = await self._decode(reader, chunk, done) if type(reader) is Decoding else reader.feed(chunk, done)
            if not is_rpc:
                payloads = [scribe.unless_rpc(payload, self._request.carries_tokens()) for payload in payloads]
            if (bodies := scribe.quickly(recorder, payloads)) is None:
                bodies = await scribe.in_thread(recorder, payloads)
            if editor:
                chunk = editor.forward(chunk, done)
                if self.stream:
                    self.stream.note_answers(payloads)
            if not self.started:
                await send(self._start(bodies, done))
            elif bodies or done:
                self._channel.passed("s2c", bodies, done)
            self.ended = done
            await send({"type": "http.response.body", "body": chunk, "more_body": not done})
            if done:
                return
            await reply.more()

    async def close(self, ending: Ending, detail: str | None) -> None:
        """Record an early end, with the part of a payload that had passed by then."""
        if self.ended:
            return
        try:
            if self._reader and not self._request.carries_tokens() and (rest := self._reader.rest()):
                with suppress(RecordingError):
                    self._channel.passed("s2c", await scribe.in_thread(self._recorder, rest))
        finally:
            self._channel.close(ending, detail)

    def _start(self, bodies: list[Body], end: bool) -> dict[str, object]:
        status = self._reply.status_code
        head = self._recorder.redactor.head(b"%d" % status, self._reply.fields)
        self._channel.reply(status, head, bodies, self._issued, end)
        self.started = True
        return {"type": "http.response.start", "status": status, "headers": self._fields}

    async def _decode(self, reader: Reader, chunk: bytes, done: bool) -> list[Payload]:
        self._reader = None  # While a thread has it, `close` must leave it alone.
        payloads = await asyncio.to_thread(reader.feed, chunk, done)
        self._reader = reader
        return payloads

    def _choose_fields(self, named: dict[bytes, bytes]) -> None:
        reply, dropped = self._reply, HOP_BY_HOP
        if named.get(b"connection") not in ORDINARY_CONNECTION:
            dropped = dropped | connection_options(reply.fields)
        if b"transfer-encoding" in named and named.pop(b"content-length", b""):  # The chunks decide.
            dropped = dropped | {b"content-length"}
        self._fields = [field for field in reply.fields if field[0] not in dropped]
        if b"location" in named or b"www-authenticate" in named:
            self._fields = self._rewriter().head(reply.status_code, self._fields)
        if self.is_stream and b"x-accel-buffering" not in named:
            self._fields.append((b"x-accel-buffering", b"no"))

    def _choose_helpers(self, named: dict[bytes, bytes]) -> None:
        request, place = self._request, self._place
        if not (self.is_stream or b"content-length" in named):
            self._editor = LastByteLate()
        if self._reader and named.get(b"content-encoding", b"identity") != b"identity":
            self._reader = Decoding(self._reader, joined(self._reply.fields, b"content-encoding"))
        elif request.method != "GET" or request.session or self._reply.status_code != 200:
            return
        elif self.is_stream:
            self._editor = self.stream = legacy.Stream(self._announce)
            self._fields = without(self._fields, b"content-length")
        elif place.area is Area.METADATA and place.route.upstream.rewrites_oauth:
            self._editor = oauth.Document(request.resource(place))
            self._fields = without(self._fields, b"content-length", b"etag")

    def _announce(self, reference: bytes) -> bytes:
        assert self.stream
        outward, self.stream.session = self._rewriter().endpoint(reference)
        self._channel.join(self.stream.session)
        self._sessions.begin_legacy(self._request, self._place.route.upstream, self.stream)
        return outward

    def _rewriter(self) -> Rewriter:
        return Rewriter(self._request, self._place, self._sessions.claims)
