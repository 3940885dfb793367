"""The client's end of an exchange. Our listener, the ASGI application and callers in this process each have one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec import Struct

from mcp_audit.protocol.layouts import AnyFields


class RequestHead(Struct, gc=False):
    method: str
    path: bytes
    """As the client spelt it, like the query."""
    query: bytes
    fields: AnyFields
    scheme: str
    address: str
    body: bytes | None = None
    """Set if all of it came with the head."""


class Client(Protocol):
    task: asyncio.Task[Any]
    """The one that runs the exchange. Cancelling it ends the exchange."""

    async def read(self) -> tuple[bytes, bool]:
        """The next part of the request's body, and whether it is the last. Raises CancelledError if the client left."""

    def start(self, status: int, fields: AnyFields) -> None:
        """Set the reply's head. It goes out with the next `write`."""

    async def write(self, chunk: bytes, last: bool) -> None: ...


Handler = Callable[[RequestHead, Client], Awaitable[object]]
