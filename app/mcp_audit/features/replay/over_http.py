"""Streamable HTTP of either era, and HTTP+SSE, through a relay that runs in this process and listens on no port."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import closing, suppress
from typing import Any, Final
from urllib.parse import urlsplit

import httpx
from msgspec.structs import asdict

from mcp_audit.base.settings import Settings
from mcp_audit.features.replay.destinations import HttpDestination
from mcp_audit.features.replay.link import NoMoreAnswers, ServerLink, messages_in
from mcp_audit.features.replay.recording import Object, object_at
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.payloads import Documents, Events, Payload
from mcp_audit.relay.http.local import LocalProxy, LocalReply, config_for
from mcp_audit.relay.journal.recorder import Recorder

_OWN_HOST: Final = "localhost"
_ACCEPT: Final = "application/json, text/event-stream"
_RESUME_PAUSE: Final = 0.5
_CLOSING: Final = 2.0
_REFUSALS: Final = (401, 403)


class _Received:
    """What one reply held."""

    def __init__(self, reply: LocalReply) -> None:
        self.status, self.headers = reply.status, dict(reply.fields)
        self.event_id: str | None = None
        self.answer: Object | None = None

    def failure(self) -> str:
        if self.status in _REFUSALS:
            return f"It answered HTTP {self.status}, so it needs other credentials, such as an Authorization header."
        if reason := object_at(self.answer, "error").get("message"):
            return f"It answered HTTP {self.status}: {reason}"
        return f"It answered HTTP {self.status}." if self.status >= 300 else "Its reply ended without an answer."


class HttpLink(ServerLink):
    def __init__(self, settings: Settings, recorder: Recorder, endpoint: HttpDestination, caller: str | None) -> None:
        super().__init__()
        if endpoint.server.command:
            config = config_for(settings, caller, servers={endpoint.name: endpoint.server})
        else:
            fields = asdict(endpoint.server).items()
            own = {name: value for name, value in fields if value is not None and hasattr(settings, name)}
            config = config_for(settings, caller, **own | {"name": endpoint.name, "pass_paths": (endpoint.path,)})
        self._proxy, self._legacy = LocalProxy(config, recorder), endpoint.legacy
        self._address = f"{endpoint.path}?{endpoint.query}"
        self._common_headers: Mapping[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._latest: asyncio.Task[None] | None = None
        self.of_session: dict[str, str] = {}
        self.announced = asyncio.Future[str | None]()

    async def send(self, message: Object, headers: Mapping[str, str]) -> None:
        self._common_headers = {name: value for name, value in headers.items() if not name.startswith("mcp-")}
        if self._legacy and not self._tasks and not self.announced.done():
            self._start(self._listen())
        if self._legacy and not await asyncio.shield(self.announced):
            return
        posting = self._start(self._post(message, headers))
        if "id" in message and "method" in message:
            self._latest = posting
        else:  # What follows must not overtake it.
            await asyncio.wait([posting], timeout=_CLOSING)

    async def on_initialized(self, version: str) -> None:
        self.of_session["mcp-protocol-version"] = version
        if "mcp-session-id" in self.of_session and not self._legacy:
            self._start(self._listen())  # Servers may ask their questions here.

    async def close_request(self) -> bool:
        if self._latest:
            self._latest.cancel()
            await asyncio.wait([self._latest])
        return True

    async def close(self) -> None:
        if self._latest:  # A reply's stream ends just after its answer.
            await asyncio.wait([self._latest], timeout=0.2)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if "mcp-session-id" in self.of_session:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._exchange("DELETE", self._address, self._common_headers), _CLOSING)
        await self._proxy.aclose()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.inbox.put_nowait(NoMoreAnswers(f"The relay failed: {error!r}."))

    async def _listen(self) -> None:
        reply = await self._follow("GET", {**self._common_headers, "accept": "text/event-stream"})
        if self._legacy:
            opened = self.announced.done()
            self.needs_credentials |= reply.status in _REFUSALS
            self.inbox.put_nowait(NoMoreAnswers("The event stream closed." if opened else reply.failure()))
            if not opened:
                self.announced.set_result(None)

    async def _post(self, message: Object, headers: Mapping[str, str]) -> None:
        body, headers = dump(message).encode(), {**headers, "content-type": "application/json"}
        if self._legacy:
            reply = await self._exchange("POST", self.announced.result() or "", headers, body)
        else:
            reply = await self._follow("POST", headers, body)
        if (
            "id" not in message
            or "method" not in message
            or (reply.status == 202 and (self._legacy or self.of_session))
        ):
            return
        event_id = reply.event_id if "mcp-session-id" in self.of_session else None
        while (
            event_id and reply.status == 200 and not reply.answer
        ):  # A server may close the stream and expect a resume.
            await asyncio.sleep(_RESUME_PAUSE)
            reply = await self._exchange("GET", self._address, {**self._common_headers, "last-event-id": event_id})
            event_id = reply.event_id or event_id
        self.needs_credentials |= reply.status in _REFUSALS
        self.inbox.put_nowait(NoMoreAnswers(reply.failure(), message["id"]))

    async def _follow(self, verb: str, headers: Mapping[str, str], body: bytes = b"") -> _Received:
        """Follows a redirect within the server, such as to a trailing slash. Credentials go to no other."""
        reply = await self._exchange(verb, self._address, headers, body)
        moved = reply.headers.get(b"location", b"").decode("latin-1").removeprefix(f"http://{_OWN_HOST}/")
        if reply.status not in (307, 308) or not moved or "//" in moved.partition("?")[0]:
            return reply
        self._address = "/" + moved.removeprefix("/")
        return await self._exchange(verb, self._address, headers, body)

    async def _exchange(self, verb: str, address: str, headers: Mapping[str, str], body: bytes = b"") -> _Received:
        fields = {"host": _OWN_HOST, "accept": _ACCEPT, "user-agent": "mcp-audit", **self.of_session, **headers}
        encoded = [(name.encode(), value.encode(errors="replace")) for name, value in fields.items()]
        url = urlsplit(address)
        reply = await self._proxy.request(verb, f"{url.path}?{url.query}".encode(), encoded, body)
        with closing(reply):
            received = _Received(reply)
            if session := received.headers.get(b"mcp-session-id"):
                self.of_session.setdefault("mcp-session-id", session.decode("latin-1"))
            is_stream = received.headers.get(b"content-type", b"").lower().startswith(b"text/event-stream")
            reader = Events() if is_stream else Documents()
            with suppress(httpx.ReadError):
                async for chunk in reply:
                    if reply.connect_error:
                        self.inbox.put_nowait(NoMoreAnswers(reply.connect_error))
                    self._receive(received, reader.feed(chunk, False))
                self._receive(received, reader.feed(b"", True))
        return received

    def _receive(self, received: _Received, payloads: list[Payload]) -> None:
        for data, size, event_id, kind in payloads:
            received.event_id = event_id or received.event_id
            if kind == "http" and not self.announced.done():
                self.announced.set_result(data.decode("latin-1"))
            for message in messages_in(data, size) if kind is None else ():
                if "method" not in message:
                    received.answer = message
                self.inbox.put_nowait(message)
