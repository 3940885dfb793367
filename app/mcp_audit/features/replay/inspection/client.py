"""A client of either era, over any transport."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.features.replay.conversation import NoAnswerError
from mcp_audit.features.replay.destinations import HttpDestination, Process
from mcp_audit.features.replay.inspection.questions import AnsweringConversation, Answers
from mcp_audit.features.replay.link import ServerLink
from mcp_audit.features.replay.planning import OutgoingCall
from mcp_audit.features.replay.recording import VERSION_KEY, Object, object_at
from mcp_audit.protocol.constants import STATELESS_VERSION
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.eras import HANDSHAKE_VERSIONS, META_PREFIX
from mcp_audit.record.findings.limits import MOST_PAGES

Destination = Process | HttpDestination

_PROBE_SECONDS: Final = 5.0
"""The longest wait for an attempt that a server of another kind may ignore."""
_CAPABILITIES: Final[Object] = {"elicitation": {"form": {}, "url": {}}}
"""Not roots, with which a server would give up its own folders, nor sampling, which needs a model."""


class RefusedError(NoAnswerError):
    """The server answered with an error."""

    def __init__(self, method: str, error: Object) -> None:
        self.code = dump(error.get("code"))
        super().__init__(f"It answered {method} with the error {self.code}: {error.get('message')}")


class Listing(Struct):
    items: list[Object] = []
    error: NoAnswerError | None = None
    """Why it is incomplete."""


class Client:
    def __init__(
        self, destination: Destination, open_link: Callable[[Destination], ServerLink], answers: Answers, timeout: float
    ) -> None:
        self.destination, self._open_link, self._answers, self._timeout = destination, open_link, answers, timeout
        self._link: ServerLink | None = None
        self._info: Object = {"name": "mcp-audit", "version": version("mcp-audit")}
        self._short_wait = min(timeout, _PROBE_SECONDS)
        self.protocol_version = ""
        self.greeting: Object = {}
        """The result of the handshake."""

    async def connect(self, protocol: str | None) -> None:
        """Without a `protocol`, finds the newest that the server speaks. Raises NoAnswerError."""
        if protocol == STATELESS_VERSION:
            await self._reopen()
            await self._discover(self._timeout)
        elif isinstance(self.destination, Process):
            await self._handshake(protocol)
        else:
            await self._over_either_transport(self.destination, protocol)

    async def request(self, method: str, params: Object) -> Object:
        """The last response, after any further rounds or polls."""
        return await self._send(method, params, self._timeout, self.protocol_version == STATELESS_VERSION)

    async def list_all(self, method: str, field: str) -> Listing:
        listing, params, pages = Listing(), Object(), set[str]()
        try:
            while len(pages) < MOST_PAGES:
                result = _result(method, await self.request(method, params))
                if not isinstance(items := result.get(field), list):
                    raise NoAnswerError(f"Its answer has no array of {field}, or is over 16 MiB.")
                if (page := dump([items, cursor := result.get("nextCursor")])) in pages:
                    raise NoAnswerError("Its nextCursor leads back to an earlier page.")
                pages.add(page)
                listing.items += map(object_at, items)
                if cursor is None:
                    return listing
                params = {"cursor": cursor}
            raise NoAnswerError(f"It has more than {MOST_PAGES:,} pages.")
        except NoAnswerError as error:
            # An empty cursor is a valid one, but some servers mean by it that the list has ended.
            listing.error = None if params.get("cursor") == "" and not error.server_gone else error
        return listing

    async def close(self) -> None:
        if link := self._link:
            self._link = None
            await asyncio.shield(link.close())

    async def _over_either_transport(self, endpoint: HttpDestination, protocol: str | None) -> None:
        """If both fail, the error is that of the transport which the URL suggests."""
        failures: list[NoAnswerError] = []
        for legacy in (endpoint.legacy, not endpoint.legacy):
            self.destination = replace(endpoint, legacy=legacy)
            try:
                if not legacy:
                    return await self._handshake(protocol)
                await self._reopen()
                return await self._initialize(protocol, self._short_wait if failures else self._timeout)
            except NoAnswerError as error:
                if error.server_gone and not legacy:
                    raise
                failures.append(error)
        raise failures[0]

    async def _handshake(self, protocol: str | None) -> None:
        await self._reopen()
        if protocol:
            return await self._initialize(protocol, self._timeout)
        try:
            return await self._discover(self._short_wait)
        except NoAnswerError as error:
            probe = error
        if isinstance(self.destination, Process):
            return await self._initialize_probed_process(probe)
        if probe.server_gone:
            raise probe
        await self._reopen()  # An older server may have given the probe a session of its own.
        return await self._initialize_or_discover(probe)

    async def _initialize_probed_process(self, probe: NoAnswerError) -> None:
        """Some older servers exit on a first request other than `initialize`, so those are started again."""
        try:
            if not probe.server_gone:
                return await self._initialize_or_discover(probe)
        except NoAnswerError as error:
            if not error.server_gone:
                raise
        await self._reopen()
        return await self._initialize(None, self._timeout)

    async def _initialize_or_discover(self, probe: NoAnswerError) -> None:
        try:
            await self._initialize(None, self._timeout)
        except RefusedError:
            if isinstance(probe, RefusedError):
                raise
            await self._discover(self._timeout)  # It may have been too slow to start for the probe.

    async def _discover(self, timeout: float) -> None:
        result = _result("server/discover", await self._send("server/discover", {}, timeout, stateless=True))
        if not isinstance(versions := result.get("supportedVersions"), list) or STATELESS_VERSION not in versions:
            raise NoAnswerError(f"It does not offer {STATELESS_VERSION}.")
        self.greeting, self.protocol_version = result, STATELESS_VERSION

    async def _initialize(self, protocol: str | None, timeout: float) -> None:
        wanted = protocol or HANDSHAKE_VERSIONS[-1]
        params = {"protocolVersion": wanted, "capabilities": _CAPABILITIES, "clientInfo": self._info}
        self.greeting = _result("initialize", await self._send("initialize", params, timeout, stateless=False))
        self.protocol_version = str(self.greeting.get("protocolVersion") or wanted)

    async def _send(self, method: str, params: Object, timeout: float, stateless: bool) -> Object:
        if stateless:
            meta = {
                VERSION_KEY: STATELESS_VERSION,
                META_PREFIX + "clientInfo": self._info,
                META_PREFIX + "clientCapabilities": _CAPABILITIES | {"extensions": {META_PREFIX + "tasks": {}}},
            }
            params = params | {"_meta": meta}
        return await self._conversation.call(OutgoingCall(method, params), timeout)

    async def _reopen(self) -> None:
        await self.close()
        self._link = self._open_link(self.destination)
        self._conversation = AnsweringConversation(self._link, self._answers)


def _result(method: str, response: Object) -> Object:
    if response.get("error") is not None:
        raise RefusedError(method, object_at(response, "error"))
    return object_at(response, "result")
