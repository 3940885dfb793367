"""With several workers, the first one has all the processes. The others forward to it over loopback.

A session's requests may then land on any worker, and the limits count every process.
"""

import asyncio
import hmac
import secrets
import socket
from typing import Any, Final

import msgspec

from mcp_audit.protocol.events import Peer
from mcp_audit.relay.http.direct import DirectTransport
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.headers import Fields
from mcp_audit.relay.http.listener import ClientConnection
from mcp_audit.relay.http.transport import Origin, Reply, ReplyStream, Transport, UpstreamRequest

_TOKEN: Final = b"x-mcp-audit-worker"
_PEER: Final = b"x-mcp-audit-peer"
_ERROR: Final = b"x-mcp-audit-error"
_FORWARDED: Final = frozenset(
    b"accept content-encoding user-agent mcp-session-id mcp-method mcp-name mcp-protocol-version".split()
)


class ForwardingAddress(msgspec.Struct, frozen=True):
    port: int
    token: bytes
    """Other local programs can reach the port, and must not be able to name a caller."""


class Forwarder(Transport):
    def __init__(self, address: ForwardingAddress) -> None:
        self._address, self._direct = address, DirectTransport()

    async def send(self, request: UpstreamRequest) -> Reply:
        fields: Fields = [
            (b"host", b"localhost"),
            (b"content-length", b"%d" % len(request.body)),
            (_TOKEN, self._address.token),
            (_PEER, msgspec.json.encode(request.peer).hex().encode()),
            *(field for field in request.fields if field[0] in _FORWARDED),
        ]
        origin = Origin("http", "127.0.0.1", self._address.port)
        reply = await self._direct.send(UpstreamRequest(request.method, origin, request.target, fields, request.body))
        if reason := dict(reply.fields).get(_ERROR):
            reply.abandon()
            fields = [field for field in reply.fields if field[0] == b"retry-after"]
            raise ProxyError(reply.status_code, bytes.fromhex(reason.decode()).decode(), fields)
        return reply


class ForwardingListener:
    def __init__(self, endpoint: Transport) -> None:
        self._endpoint = endpoint
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.address = ForwardingAddress(self._socket.getsockname()[1], secrets.token_hex(32).encode())
        self.connections: set[ClientConnection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None

    async def serve(self) -> None:
        if not self._server:
            self._server = await asyncio.get_running_loop().create_server(
                lambda: ClientConnection(self._handle, self.connections, self.tasks), sock=self._socket, backlog=4096
            )

    async def _handle(self, scope: Any, receive: Any, send: Any) -> None:
        named = dict(scope["headers"])
        if not hmac.compare_digest(named.get(_TOKEN, b""), self.address.token):
            return await _send_empty(send, 403, [(b"connection", b"close")])
        chunks = [await receive()]
        while chunks[-1].get("more_body"):
            chunks.append(await receive())
        body = b"".join(chunk.get("body", b"") for chunk in chunks)
        peer = msgspec.json.decode(bytes.fromhex(named[_PEER].decode()), type=Peer)
        request = UpstreamRequest(
            scope["method"], Origin("", "", None), scope["raw_path"], scope["headers"], body, peer
        )
        try:
            reply = await self._endpoint.send(request)
        except ProxyError as error:
            return await _send_empty(
                send, error.status, [*error.fields, (_ERROR, error.reason.encode().hex().encode())]
            )
        try:
            await send({"type": "http.response.start", "status": reply.status_code, "headers": reply.fields})
            async for chunk in ReplyStream(reply):
                await send({"type": "http.response.body", "body": chunk, "more_body": not reply.done})
        finally:
            reply.abandon()


async def _send_empty(send: Any, status: int, fields: Fields) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0"), *fields]})
    await send({"type": "http.response.body", "body": b"", "more_body": False})
