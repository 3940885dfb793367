"""A connection to a server over any transport. The shim's or the proxy's relay carries and records the traffic."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from mcp_audit.features.replay.recording import Object
from mcp_audit.protocol import messages
from mcp_audit.protocol.difference import load
from mcp_audit.protocol.outline import outline


class NoMoreAnswers(Struct):
    """No answer can come any more: to the request with this id or, without one, to any."""

    reason: str
    rpc_id: Any = None


class ServerLink(ABC):
    def __init__(self) -> None:
        self.inbox = asyncio.Queue[Object | NoMoreAnswers]()
        self.needs_credentials = False
        """A request was answered with HTTP 401 or 403."""

    @abstractmethod
    async def send(self, message: Object, headers: Mapping[str, str]) -> None:
        """What comes back arrives in the inbox."""

    async def on_initialized(self, version: str) -> None:  # noqa: B027
        """`initialize` was answered."""

    async def close_request(self) -> bool:
        """Give up the latest request by closing its connection. False if it has none of its own."""
        return False

    @abstractmethod
    async def close(self) -> None: ...


def messages_in(data: bytes, size: int) -> list[Object]:
    """The messages in a line, a body or an event. Of one that is too large or deep to read, only the outline."""
    found = []
    for text, message in messages.split(data if len(data) == size else outline(data)):
        for attempt in (bytes, outline) if message else ():
            with suppress(ValueError):
                found.append(load(attempt(text)))
                break
    return found
