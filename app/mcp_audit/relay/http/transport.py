"""The interface of a transport to a server.

Building httpx's URL and header objects costs as much as all the rest of a call, so these carry plain bytes.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Final, Generic, NamedTuple, Protocol, TypeVar

import httpx
from msgspec import Struct

from mcp_audit.protocol.events import Peer
from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.relay.http.headers import without

IDLE_SECONDS: Final = 4.0
"""Most servers close an idle connection after five. A request that met that close could not be sent again."""


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None


_LINE_BREAK: Final = re.compile(rb"[\r\n\0]")


class UpstreamRequest(Struct, gc=False):
    method: str
    origin: Origin
    target: bytes
    """The path and the query, as the client spelt them."""
    fields: AnyFields
    body: bytes
    peer: Peer | None = None
    """Who sends it. Only a stdio server's transport is told, as it keeps callers apart."""


class Reply(ABC):
    """A reply whose body is taken as it arrives: `take`, and until `done`, `more` and `take` again."""

    status_code: int
    fields: AnyFields
    done: bool
    """Whether the latest `take` gave the end of the body."""

    @abstractmethod
    def take(self) -> bytes:
        """What has arrived since the last time, without waiting."""

    @abstractmethod
    async def more(self) -> None:
        """Wait for more of the body, or for its end. Raises httpx.TransportError."""

    @abstractmethod
    def abandon(self) -> None:
        """Close the connection, unless the reply is done."""


class Transport(httpx.AsyncBaseTransport, ABC):
    """The proxy calls `send`. An `httpx.AsyncClient` can use it too."""

    @abstractmethod
    async def send(self, request: UpstreamRequest) -> Reply:
        """Send a request once, and never again. Raises httpx.TransportError."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, body = request.url, await request.aread()
        fields = [(name.lower(), value) for name, value in request.headers.raw]
        if "transfer-encoding" in request.headers:
            fields = [*without(fields, b"transfer-encoding"), (b"content-length", b"%d" % len(body))]
        if any(_LINE_BREAK.search(name + value) for name, value in fields):
            raise httpx.LocalProtocolError("A header holds a line break.")
        seconds = request.extensions.get("timeout", {}).get("read")
        async with _read_timeout(seconds):
            reply = await self.send(UpstreamRequest(request.method, origin_of(url), url.raw_path, fields, body))
        return httpx.Response(reply.status_code, headers=list(reply.fields), stream=ReplyStream(reply, seconds))


class ReplyStream(httpx.AsyncByteStream):
    def __init__(self, reply: Reply, read_timeout: float | None = None) -> None:
        self._reply = reply
        self._read_timeout = read_timeout

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._reply.take()
        while not self._reply.done:
            async with _read_timeout(self._read_timeout):
                await self._reply.more()
            yield self._reply.take()

    async def aclose(self) -> None:
        self._reply.abandon()


@asynccontextmanager
async def _read_timeout(seconds: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise httpx.ReadTimeout("The server was silent for too long.") from None


def origin_of(url: httpx.URL) -> Origin:
    return Origin(url.scheme, url.raw_host.decode(), url.port)


def authority(origin: Origin) -> bytes:
    host = f"[{origin.host}]" if ":" in origin.host else origin.host
    return (f"{host}:{origin.port}" if origin.port else host).encode()


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class IdlePool(Generic[C]):
    """A stack of idle connections: taking one costs the same however many others are open."""

    def __init__(self) -> None:
        self._stack: deque[tuple[float, C]] = deque()
        self._sweeping = False

    def put(self, connection: C) -> None:
        self._stack.append((monotonic() + IDLE_SECONDS, connection))
        if not self._sweeping:
            self._sweep()

    def take(self) -> C | None:
        if self._stack and self._stack[-1][0] > monotonic():
            return self._stack.pop()[1]
        return None

    def take_rested(self, seconds: float) -> C | None:
        """The one that has been idle longest, if that is at least so long."""
        if self._stack and 0 < self._stack[0][0] - monotonic() <= IDLE_SECONDS - seconds:
            return self._stack.popleft()[1]
        return None

    def close(self) -> None:
        while self._stack:
            self._stack.pop()[1].close()

    def _sweep(self) -> None:
        while self._stack and self._stack[0][0] <= monotonic():
            self._stack.popleft()[1].close()
        self._sweeping = bool(self._stack)
        if self._sweeping:
            asyncio.get_running_loop().call_later(0.25, self._sweep)
