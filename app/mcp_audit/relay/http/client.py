"""The client's end of an exchange. Our listener, the ASGI application and callers in this process each have one."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct

from mcp_audit.relay.http.headers import Fields


class RequestHead(Struct, gc=False):
    method: str
    path: bytes
    """As the client spelt it, like the query."""
    query: bytes
    fields: Fields
    scheme: str
    address: str


class Client(Protocol):
    async def read(self) -> tuple[bytes, bool]:
        """The next part of the request's body, and whether it is the last. Raises CancelledError if the client left."""

    def start(self, status: int, fields: Fields) -> None:
        """Set the reply's head. It goes out with the next `write`."""

    async def write(self, chunk: bytes, last: bool) -> None: ...


Handler = Callable[[RequestHead, Client], Awaitable[object]]
