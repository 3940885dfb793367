"""With several workers, the first one has all the processes. The others forward to it over loopback.

A session's requests may then land on any worker, and the limits count every process.
"""

import asyncio
import hmac
import secrets
import socket
from typing import Final

import msgspec

from mcp_audit.protocol.events import Peer
from mcp_audit.relay.http.client import Client, RequestHead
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

    async def _handle(self, head: RequestHead, client: Client) -> None:
        named = dict(head.fields)
        if not hmac.compare_digest(named.get(_TOKEN, b""), self.address.token):
            return await _send_empty(client, 403, [(b"connection", b"close")])
        body, complete = bytearray(), False
        while not complete:
            chunk, complete = await client.read()
            body += chunk
        peer = msgspec.json.decode(bytes.fromhex(named[_PEER].decode()), type=Peer)
        request = UpstreamRequest(head.method, Origin("", "", None), head.path, head.fields, bytes(body), peer)
        try:
            reply = await self._endpoint.send(request)
        except ProxyError as error:
            fields = [*error.fields, (_ERROR, error.reason.encode().hex().encode())]
            return await _send_empty(client, error.status, fields)
        try:
            client.start(reply.status_code, reply.fields)
            async for chunk in ReplyStream(reply):
                await client.write(chunk, reply.done)
        finally:
            reply.abandon()


async def _send_empty(client: Client, status: int, fields: Fields) -> None:
    client.start(status, [(b"content-length", b"0"), *fields])
    await client.write(b"", True)
