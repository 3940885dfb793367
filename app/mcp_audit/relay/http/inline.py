"""Relays the commonest call within the sockets' callbacks, which spares waking a task twice.

Nothing is decided here. An earlier request with the same layout was admitted in the ordinary way, and what was worked
out then is used again. As soon as there is something to decide or to wait for, the connection's task takes over.
"""

from msgspec import Struct

from mcp_audit.protocol.layouts import LaidOutFields
from mcp_audit.protocol.outline import LARGEST_READ_INLINE
from mcp_audit.relay.http import reply_head
from mcp_audit.relay.http.admission import Admission
from mcp_audit.relay.http.bodies import redact_inline
from mcp_audit.relay.http.client import RequestHead
from mcp_audit.relay.http.direct import DirectTransport, await_reply
from mcp_audit.relay.http.exchange import Exchange
from mcp_audit.relay.http.listener import ClientConnection
from mcp_audit.relay.http.proxy import Proxy
from mcp_audit.relay.http.readers import whole_body
from mcp_audit.relay.http.server_connection import ServerConnection
from mcp_audit.relay.http.transport import UpstreamRequest
from mcp_audit.relay.journal.recorder import ChannelWriter, RecordingError


class InlineCall(Struct, eq=False, gc=False):
    """A request that has been recorded and sent, and awaits its reply."""

    _proxy: Proxy
    _exchange: Exchange
    _admission: Admission
    _head: RequestHead
    _client: ClientConnection
    _server: ServerConnection
    _channel: ChannelWriter

    def on_reply(self) -> None:
        is_answered = False
        try:
            is_answered = self._client.may_answer_inline() and self._answer()
        finally:
            if not is_answered:
                self._client.continue_in_task()

    async def finish(self, cancellation: BaseException | None) -> None:
        """In the connection's task."""
        self._server.on_wake = None
        self._exchange.request = self._admission.request_for(self._head)
        await self._proxy.serve(self._exchange, self._relay(cancellation))

    async def _relay(self, cancellation: BaseException | None) -> None:
        if cancellation:
            self._server.close()
            raise cancellation
        await self._exchange.relay(self._admission.match, self._channel, await await_reply(self._server))

    def _answer(self) -> bool:
        """Record and forward the reply if it is whole, short and ordinary."""
        server, redactor = self._server, self._proxy.recorder.redactor
        if not (server.complete and server.status == 200):
            return False
        head, forwarded = reply_head.read(server.fields)
        if head.encodings or head.has_urls or (head.issued and head.issued != self._admission.request.session):
            return False
        payloads = whole_body(body := b"".join(server.chunks), head.is_stream)
        if not (payloads and (bodies := redact_inline(redactor, payloads, "rpc", body if head.is_stream else b""))):
            return False
        try:
            self._channel.reply(200, redactor.head(b"200", server.fields), bodies, head.issued, True)
        except RecordingError:
            return False
        server.taken()
        del self._proxy.under_way[self._exchange]
        self._client.answer_inline(200, forwarded, body)
        return True


def start(
    proxy: Proxy, head: RequestHead, fields: LaidOutFields, body: bytes, client: ClientConnection
) -> InlineCall | None:
    """Record a whole request and send it on. None if nothing was done, because it needs more than that."""
    admission: Admission | None = fields.layout.derived
    config, recorder, size = proxy.config, proxy.recorder, len(body)
    if config.pipeline or not (admission and admission.expects_rpc and admission.is_valid_under(config)):
        return None
    request, upstream = admission.request, admission.match.route.upstream
    if size > LARGEST_READ_INLINE or not 0 < size <= config.settings.max_body:
        return None
    if config.remembers_sessions and request.session and not proxy.sessions.is_owner(request, upstream):
        return None
    transport = upstream.transport
    if not (type(transport) is DirectTransport and (server := transport.take_idle(upstream.destination))):
        return None
    if not (channel := _record(proxy, admission, fields, body)):
        server.idle.put(server)
        return None
    exchange = Exchange(recorder, proxy.sessions, request, client, config, channel)
    proxy.under_way[exchange] = client.task
    call = InlineCall(proxy, exchange, admission, head, client, server, channel)
    server.on_wake = call.on_reply
    outbound = fields.forwarded(admission.upstream_layout)
    server.write(UpstreamRequest("POST", upstream.destination, admission.target, outbound, body))
    return call


def _record(proxy: Proxy, admission: Admission, fields: LaidOutFields, body: bytes) -> ChannelWriter | None:
    """None if redacting would take long, or the journal refuses it. The ordinary exchange deals with both."""
    redactor = proxy.recorder.redactor
    if not (bodies := redact_inline(redactor, [(body, len(body), None, None)], "rpc")):
        return None
    head = redactor.head(admission.start_line, fields, hide_mirrors=bodies[0].redacted or bodies[0].truncated)
    try:
        return proxy.recorder.open(admission.peer, head, bodies[0], admission.request.session)
    except RecordingError:
        return None
