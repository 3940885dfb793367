"""The transport to an HTTP server: it opens connections, and keeps the idle ones."""

import asyncio
import re
import ssl
from collections import defaultdict
from typing import Final

import httpx

from mcp_audit.relay.http.connection import BufferedConnection
from mcp_audit.relay.http.egress import EgressProxy
from mcp_audit.relay.http.http1 import Http1Connection, request_head
from mcp_audit.relay.http.server_connection import UNREAD_LIMIT, ServerConnection, ServerReply
from mcp_audit.relay.http.transport import IdlePool, Origin, Reply, Transport, UpstreamRequest

_CLOSES_WITHIN: Final = 0.25
_STATUS_LINE: Final = re.compile(rb"HTTP/1\.[01] (\d{3}[ -~]{0,100})")


class DirectTransport(Transport):
    def __init__(
        self,
        tls: ssl.SSLContext | None = None,
        connect_timeout: float = 5,
        read_timeout: float | None = None,
        egress: EgressProxy | None = None,
    ) -> None:
        """HTTP/2 is spoken if `tls` offers it and the server agrees."""
        self.egress = egress
        self._tls = tls
        self._connect_timeout = connect_timeout
        self._read_timeout = read_timeout
        self._pools = defaultdict[Origin, IdlePool[ServerConnection]](IdlePool)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            pool.close()

    async def send(self, request: UpstreamRequest) -> Reply:
        forwarder = self.egress if request.origin.scheme == "http" else None
        connection = self._idle_connection(request.origin, forwarder) or await self._connect(request.origin)
        connection.write(forwarder.forwarded(request) if forwarder else request)
        return await (_await_forwarded(connection, forwarder) if forwarder else await_reply(connection))

    def take_idle(self, origin: Origin) -> ServerConnection | None:
        """A connection on which the caller may write at once, and then wait for as long as it takes."""
        if self._read_timeout or (self.egress and origin.scheme == "http"):
            return None
        connection = self._pools[origin].take()
        return None if connection and connection.failure else connection

    def _idle_connection(self, origin: Origin, forwarder: EgressProxy | None) -> ServerConnection | None:
        """tinyproxy closes after each reply without saying so. A proxy must first show that it does not."""
        pool, in_doubt = self._pools[origin], forwarder is not None and not forwarder.keeps_connections
        while (connection := pool.take_rested(_CLOSES_WITHIN) if in_doubt else pool.take()) and connection.failure:
            pass
        if connection and forwarder:
            forwarder.keeps_connections = True
        return connection

    async def _connect(self, origin: Origin) -> ServerConnection:
        tls = (self._tls or httpx.create_ssl_context()) if origin.scheme == "https" else None
        hop, hop_tls = (self.egress.origin, self.egress.tls) if self.egress else (origin, tls)
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, opening = await asyncio.get_running_loop().create_connection(
                    _Opening, hop.host, hop.port or (443 if hop_tls else 80), ssl=hop_tls
                )
                if self.egress and tls:
                    await opening.tunnel(self.egress.tunnel_request(origin), tls)
        except TimeoutError:
            raise httpx.ConnectTimeout("") from None
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        return opening.hand_over(self._pools[origin], self._read_timeout)


async def await_reply(connection: ServerConnection) -> Reply:
    """The reply to the request that was written last."""
    try:
        while not connection.status:
            await connection.more()
    except BaseException:
        connection.close()
        raise
    return ServerReply(connection)


async def _await_forwarded(connection: ServerConnection, forwarder: EgressProxy) -> Reply:
    try:
        reply = await await_reply(connection)
    except httpx.ReadError:
        forwarder.keeps_connections = False
        raise
    if reply.status_code == 407:
        reply.abandon()
        raise httpx.ProxyError("407 Proxy Authentication Required")
    return reply


class _Opening(BufferedConnection):
    """Holds a new connection, and what arrives on it, until the version of HTTP is known."""

    def __init__(self) -> None:
        super().__init__()
        self._received = b""
        self._lost: Exception | None = None

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = exc or ConnectionError("it closed the connection")
        self._wake()

    async def tunnel(self, request: UpstreamRequest, tls: ssl.SSLContext) -> None:
        try:
            self._write(request_head(request))
            while b"\r\n\r\n" not in self._received and len(self._received) < UNREAD_LIMIT and not self._lost:
                await self._more()
            status = _STATUS_LINE.match(self._received)
            if not (status and status[1].startswith(b"2")) or self._lost:
                raise httpx.ProxyError(status[1].decode().strip() if status else "it sent no HTTP reply")
            self._received = b""
            secure = await self._loop.start_tls(self._transport, self, tls, server_hostname=request.origin.host)
        except BaseException:
            self._transport.abort()
            raise
        assert secure
        self._transport = secure

    def hand_over(self, idle: IdlePool[ServerConnection], read_timeout: float | None) -> ServerConnection:
        if self._lost:
            raise httpx.ConnectError(str(self._lost)) from self._lost
        connection: ServerConnection
        if (tls := self._transport.get_extra_info("ssl_object")) and tls.selected_alpn_protocol() == "h2":
            from mcp_audit.relay.http.http2 import Http2Connection  # hpack's tables take a megabyte.

            connection = Http2Connection(idle, read_timeout)
        else:
            connection = Http1Connection(idle, read_timeout)
        self._transport.set_protocol(connection)
        connection.connection_made(self._transport)
        if self._received:
            connection.data_received(self._received)
        return connection
