"""One request and its reply, from arrival to the last byte, however it ends."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import httpx
from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base import offload
from mcp_audit.protocol import messages
from mcp_audit.protocol.events import Body, Ending, Peer
from mcp_audit.protocol.outline import LARGEST_READ_INLINE, outlines
from mcp_audit.relay.http import cors, oauth, request_body
from mcp_audit.relay.http.bodies import of_refused_request, redact, redact_inline, redact_one
from mcp_audit.relay.http.client import Client
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.early_stream import EarlyStream
from mcp_audit.relay.http.errors import AccessEnded, NoAnswer, ProxyError
from mcp_audit.relay.http.request import ClientRequest
from mcp_audit.relay.http.response import ResponseRelay
from mcp_audit.relay.http.routes import Area, RouteMatch
from mcp_audit.relay.http.sessions import SessionOwners
from mcp_audit.relay.http.transport import Reply
from mcp_audit.relay.journal.recorder import ChannelWriter, Recorder, RecordingError
from mcp_audit.relay.pipeline.pipeline import Pipeline
from mcp_audit.relay.pipeline.refusal import LARGEST_BATCH, Refusal, refuse_unreadable
from mcp_audit.relay.pipeline.step import Request, Sender, Step

STOPPING: Final = "mcp-audit stopped before the reply was complete."
"""The message with which a shutdown cancels an exchange. A cancellation without one means that the client left."""

_REFUSED_READ: Final = 2**16
"""How much of a refused request is read, so that an unknown caller cannot fill memory or the disk with large bodies."""
_REFUSED_READ_SECONDS: Final = 0.5
_METADATA: Final = Area.METADATA


class Exchange(Struct, eq=False):
    _recorder: Recorder
    _sessions: SessionOwners
    request: ClientRequest
    _client: Client
    config: ProxyConfig
    """The latest. The request keeps the one under which it arrived."""
    channel: ChannelWriter | None = None
    _response: ResponseRelay | None = None
    _reply_sender: Sender | None = None
    """Set if a step reads the reply."""

    async def end(self, error: BaseException) -> None:
        """Record and answer whatever cut `run` short. Raises it again if it is not ours to handle."""
        if isinstance(error, ProxyError):
            await self._refuse(error)
        elif isinstance(error, httpx.TransportError) and self.request.match:
            status = 504 if isinstance(error, httpx.ReadTimeout) else 502
            await self._fail(ProxyError(status, self.request.match.route.upstream.explain(error)))
        elif isinstance(error, RecordingError):
            await self._fail(ProxyError(503, f"mcp-audit refuses traffic that it cannot record. {error}"))
        elif isinstance(error, asyncio.CancelledError) and STOPPING in error.args:
            await self._stop()
        elif isinstance(error, asyncio.CancelledError) and error.args and isinstance(error.args[0], AccessEnded):
            await (self._fail if self.channel else self._refuse)(error.args[0])
        else:
            if isinstance(error, asyncio.CancelledError):
                await self._close("client_left")
            elif isinstance(error, Exception):
                await self._close("broken", "mcp-audit failed. Its log has the cause.")
            raise error

    def only_listens(self) -> bool:
        """Whether this is a stream with no end of its own, on which no answer is due."""
        response = self._response
        if not (response and response.started and response.is_stream) or (response.stream and response.stream.awaited):
            return False
        if self.request.method == "GET":
            return True
        message = messages.parse(self.request.summary)
        return message is not None and message.method == "subscriptions/listen"

    def has_left(self) -> bool:
        return False

    def takes_notifications(self) -> bool:
        request = self.request
        if request.legacy:
            return self._sessions.stream_of(request) is not None
        # The head of the reply to `initialize` may issue a session.
        return self._accepts_stream() and bool(request.session or b'"initialize"' not in request.summary)

    def _accepts_stream(self) -> bool:
        return b"text/event-stream" in self.request.named.get(b"accept", b"").lower()

    async def notify(self, message: bytes) -> None:
        if self.request.legacy:
            if stream := self._sessions.stream_of(self.request):
                await stream.insert(message)
            return
        if not isinstance(early := self._client, EarlyStream):
            self._client = early = EarlyStream(self._client, self.request)
            early.begin()
        await early.insert(message)

    def current_steps(self) -> Sequence[Step]:
        return self.config.pipeline.steps if self.config.pipeline else ()

    async def run(self) -> None:
        request, recorder, sessions = self.request, self._recorder, self._sessions
        match = request.admit(sessions.claims)
        upstream = match.route.upstream
        if request.identity is None:
            await request.authenticate(match)
        if not request_body.take_from_head(request):
            await request_body.read_whole(request, self._client)
        if request.config.remembers_sessions and request.session and not sessions.is_owner(request, upstream):
            await sessions.check_owner(request, upstream)
        if b"content-encoding" in request.named and request.body and not request_body.decode_inline(request):
            async with offload.one_at_a_time():  # A small request may decode to max_body.
                await request_body.decode_in_steps(request)
                channel, body = await self._record_request()
        else:
            channel, body = await self._record_request()
        is_token_exchange = request.carries_tokens and match.area is Area.PASSED and (body is None or body.kind)
        if request.config.pipeline and (request.unreadable or not is_token_exchange):
            await self._run_steps(request.config.pipeline, channel)
        request.plain = b""
        if request.legacy and (stream := sessions.stream_of(request)):
            stream.note_requests(request.summary)
        if upstream.command:  # Its bytes go to a pipe, at once.
            recorder.write_deferred()
        if match.area is _METADATA and request.method == "GET":
            reply = await self._find_metadata(match)
        else:
            reply = await upstream.transport.send(request.outbound(match, match.path, self._reply_sender is not None))
        await self.relay(match, channel, reply)

    async def relay(self, match: RouteMatch, channel: ChannelWriter, reply: Reply) -> None:
        """Record and forward the server's reply."""
        request, recorder, sessions = self.request, self._recorder, self._sessions
        try:
            self._response = ResponseRelay(recorder, sessions, request, match, channel, reply, self._reply_sender)
            await self._response.relay(self._client)
        finally:
            reply.abandon()
            if self._response and self._response.stream:
                sessions.end_legacy(match.route.upstream, self._response.stream)

    async def _record_request(self) -> tuple[ChannelWriter, Body | None]:
        request, redactor = self.request, self._recorder.redactor
        payloads, expected = request.payloads()
        if (bodies := redact_inline(redactor, payloads, expected)) is None:
            bodies = await redact(redactor, payloads, expected)
        if len(request.plain) <= LARGEST_READ_INLINE:
            request.summary = request.plain
        else:
            request.summary = await offload.run(len(request.plain), outlines, request.plain, LARGEST_BATCH)
        body = bodies[0] if bodies else None
        return self._open(request.peer(), body), body

    async def _run_steps(self, pipeline: Pipeline, channel: ChannelWriter) -> None:
        """Raises ProxyError if a step answers the request."""
        request, peer = self.request, self.request.peer()
        if request.unreadable:
            raise ProxyError.of(refuse_unreadable(request.summary, request.unreadable))
        if request.method == "GET" and request.is_locked_out(request.config):
            raise ProxyError(403, "The rules of mcp-audit deny this caller every request to this server.")
        client = request.claim.client if request.claim else None
        headers, redact_payload = list(request.fields), self._recorder.redactor.payload
        sender = Sender(peer.server, peer.caller, headers, client, peer.token_groups, redact_payload)
        sent = Request(sender, request.plain, request.summary, channel, self)
        outcome = await pipeline.on_request(sent) if sent.body else None
        if isinstance(outcome, Refusal):
            if outcome.is_cancelled:
                raise NoAnswer(outcome.reason, as_stream=self._accepts_stream() and not request.legacy)
            raise ProxyError.of(outcome)
        if outcome:
            channel.replaced("c2s", await redact_one(self._recorder.redactor, outcome.data), outcome.step)
            request.replace_body(outcome.data)
        # A stream without a request may bring the answer to any.
        if pipeline.reads_responses and (not sent.body or pipeline.reads_reply(sent)):
            self._reply_sender = _with_client_of(sent) if pipeline.needs_client else sender

    async def _find_metadata(self, match: RouteMatch) -> Reply:
        request, transport = self.request, match.route.upstream.transport
        if tokens := request.config.callers.tokens:  # The proxy itself is then the resource that clients sign in to.
            raise ProxyError(200, "", body=oauth.own_metadata(request.resource(match), tokens.settings))
        *earlier, last = oauth.candidates(match, request.path)
        for path in earlier:
            reply = await transport.send(request.outbound(match, path))
            if not 400 <= reply.status_code < 500:
                return reply
            reply.abandon()
        return await transport.send(request.outbound(match, last))

    def _open(self, peer: Peer, body: Body | None) -> ChannelWriter:
        request = self.request
        hidden = body is not None and (body.redacted or body.truncated)
        head = self._recorder.redactor.head(request.start_line(), request.fields, hide_mirrors=hidden)
        self.channel = channel = self._recorder.open(peer, head, body, request.session)
        return channel

    async def _refuse(self, answer: ProxyError) -> None:
        request = self.request
        if not self.channel:
            if answer.status in (401, 403):  # An unknown caller's request is not recorded in the session that it names.
                request.session = None
            try:
                await self._open_refused()
            except asyncio.CancelledError:  # The client has left. The refusal is still recorded.
                await self._send_error(answer)
                raise
        stream = self._sessions.stream_of(request) if request.legacy and answer.status == 200 else None
        if request.legacy and answer.status == 200:  # A legacy client reads answers from its stream alone.
            answer.status = 202 if stream else 429 if answer.fields else 403
        await self._send_error(answer)
        if stream:
            await stream.insert(answer.text(request.summary))

    async def _open_refused(self) -> None:
        """Record a request that was refused unread, with as much of it as comes promptly."""
        request, body = self.request, None
        try:
            if not (request.complete or b"expect" in request.named):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REFUSED_READ_SECONDS):
                        await request_body.read_rest(request, self._client, _REFUSED_READ)
            if request.complete and len(request.body) <= _REFUSED_READ and b"content-encoding" not in request.named:
                request.summary = request.body
                body = next(iter(await redact(self._recorder.redactor, *request.payloads())), None)
        finally:
            if not body and (size := request_body.size(request)):
                body = of_refused_request(self._recorder.redactor, request.plain[:_REFUSED_READ], size)
                request.summary = body.outline
            with suppress(RecordingError):
                self._open(request.peer(), body)

    async def _send_error(self, answer: ProxyError) -> None:
        recorder = self._recorder
        answer.reason = recorder.redactor.text(answer.reason)
        text = answer.text(self.request.summary)
        cors.share(answer, self.request)
        fields = [(b"content-type", answer.content_type), (b"content-length", b"%d" % len(text)), *answer.fields]
        if self.channel:
            head = recorder.redactor.head(b"%d" % answer.status, fields)
            bodies = [recorder.body(text, kind=None if answer.verdict else "http")] if text else []
            try:
                self.channel.reply(answer.status, head, bodies, end=True, verdict=answer.verdict)
            except RecordingError:
                self.channel.close("broken", answer.reason)
        self._client.start(answer.status, fields)
        await self._client.write(b"" if self.request.method == "HEAD" else text, True)

    async def _fail(self, answer: ProxyError) -> None:
        """Once the head has gone, all we can do is leave the reply unfinished, which the client sees."""
        if self._response and self._response.started:
            await self._close("broken", answer.reason)
        else:
            await self._send_error(answer)

    async def _stop(self) -> None:
        if self._response and not self._response.ended and self.only_listens():
            await self._close("complete", "mcp-audit stopped.")
            await self._client.write(b"", True)
        else:
            await self._fail(ProxyError(503, STOPPING))

    async def _close(self, ending: Ending, detail: str | None = None) -> None:
        if self._response:
            await self._response.close(ending, detail)
        elif self.channel:
            self.channel.close(ending, detail)


def _with_client_of(request: Request) -> Sender:
    """Without a session, a client names itself in each request."""
    named = [message.params.meta.client_info for message in request.messages() if message.params.meta.client_info]
    name = messages.part(named[0], messages.Implementation).name if named else None
    return replace(request.sender, client=name or request.sender.client)
