"""A connection to a server, in either version of HTTP. It carries one exchange at a time."""

import asyncio
from typing import Final

import httpx

from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.relay.http.connection import BufferedConnection
from mcp_audit.relay.http.transport import IdlePool, Reply, UpstreamRequest

UNREAD_LIMIT: Final = 2**19
"""The most bytes of a reply that wait for the client. A reply's headers may be no larger."""


class ServerConnection(BufferedConnection):
    __slots__ = ("_read_timeout", "chunks", "complete", "failure", "fields", "idle", "reusable", "status", "unread")

    def __init__(self, idle: "IdlePool[ServerConnection]", read_timeout: float | None) -> None:
        super().__init__()
        self.idle = idle
        self.status = self.unread = 0
        self.fields: AnyFields = []
        self.chunks: list[bytes] = []
        self.complete = True
        self.reusable = False
        self.failure: httpx.TransportError | None = None
        self._read_timeout = read_timeout

    def write(self, request: UpstreamRequest) -> None:
        """Begin an exchange."""
        raise NotImplementedError

    def more(self) -> asyncio.Future[None]:
        if self.failure:
            raise self.failure
        waiter = self._more()
        if self._read_timeout:
            timer = self._loop.call_later(self._read_timeout, self._fail, httpx.ReadTimeout(""))
            waiter.add_done_callback(lambda _: timer.cancel())
        return waiter

    def taken(self) -> None:
        """Call it once `chunks` are read. After the last of them, the connection is free for another exchange."""
        self.chunks.clear()
        self.unread = 0
        if self.complete and self.reusable:
            self.idle.put(self)
        elif self.complete:
            self.close()

    def close(self) -> None:
        self._transport.abort()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        failure = httpx.ReadError("")
        failure.__cause__ = exc
        self._fail(failure)

    def _fail(self, failure: httpx.TransportError) -> None:
        self.failure = self.failure or failure
        self.close()
        self._wake()


class ServerReply(Reply):
    def __init__(self, connection: ServerConnection) -> None:
        self.status_code = connection.status
        self.fields = connection.fields
        self.done = False
        self._connection = connection

    def take(self) -> bytes:
        connection = self._connection
        chunk, self.done = b"".join(connection.chunks), connection.complete
        connection.taken()
        return chunk

    async def more(self) -> None:
        connection = self._connection
        while not (connection.chunks or connection.complete):
            await connection.more()

    def abandon(self) -> None:
        if not self.done:
            self._connection.close()
