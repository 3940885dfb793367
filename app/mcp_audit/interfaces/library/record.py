"""`open_record`: the record as Python objects, for plain and for async code."""

import functools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import Concatenate, Final, ParamSpec, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.features.trails import reading
from mcp_audit.features.trails.views import Trail, TrailDetail
from mcp_audit.interfaces.library.locations import StrPath, settings_at
from mcp_audit.record import opening
from mcp_audit.record.access_log import Visitor
from mcp_audit.record.store.views import Call, CallDetail, Frame, Page, Session, SessionDetail, Stats

P = ParamSpec("P")
T = TypeVar("T")

_PAGE: Final = 1000


class AsyncRecord:
    """Each method first indexes new traffic. `query` is in the filter language."""

    def __init__(self, store: opening.OpenRecord) -> None:
        self._store = store

    async def sessions(self, query: str = "", *, limit: int | None = None) -> list[Session]:
        """Newest first."""
        return await self._read_pages("sessions", self._store.sessions, query, limit)

    async def calls(self, query: str = "", *, limit: int | None = None) -> list[Call]:
        """Newest first."""
        return await self._read_pages("calls", self._store.calls, query, limit)

    async def frames(self, query: str = "", *, limit: int | None = None) -> list[Frame]:
        """Oldest first."""
        return await self._read_pages("frames", self._store.frames, query, limit)

    async def session(self, session_id: str) -> SessionDetail:
        """A session, with its command or URL and both sides' capabilities."""
        await self._begin(f"session {session_id}")
        return await self._store.session(session_id)

    async def call(self, call_id: int | str) -> CallDetail:
        """A call, with its frames."""
        await self._begin(f"call {call_id}")
        return await self._store.call(call_id)

    async def stats(self, query: str = "") -> Stats:
        """Counts and latencies, for each tool and in total."""
        await self._begin("stats", query)
        return await self._store.stats(query)

    async def trails(self, query: str = "", *, limit: int | None = None) -> list[Trail]:
        """Newest first."""
        return await self._read_pages("trails", functools.partial(reading.trails, self._store), query, limit)

    async def trail(self, trace_id: str) -> TrailDetail:
        """An agent's events, with the calls that were observed among them."""
        await self._begin(f"trail {trace_id}")
        return await reading.trail(self._store, trace_id)

    async def _begin(self, what: str, query: str = "") -> None:
        """Index new traffic, and enter the read in the access log."""
        await self._store.catch_up()
        if await self._store.last_frame_id():
            await self._store.access_log.add("access/read", Visitor.local("library"), {"what": what, "q": query})

    async def _read_pages(
        self, what: str, fetch: Callable[[str, int, str | None], Awaitable[Page[T]]], query: str, limit: int | None
    ) -> list[T]:
        if limit is not None and limit < 0:
            raise AuditError(f"The limit is {limit}. Give 0 or more, or None for all.")
        await self._begin(what, query)
        found, cursor = list[T](), None
        while wanted := (sys.maxsize if limit is None else limit) - len(found):
            page = await fetch(query, min(wanted, _PAGE), cursor)
            found += page.items
            if not (cursor := page.next_cursor):
                break
        return found


def _blocking(
    async_method: Callable[Concatenate[AsyncRecord, P], Awaitable[T]],
) -> Callable[Concatenate["Record", P], T]:
    @functools.wraps(async_method)
    def method(self: "Record", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._open is None:
            with Record(self._settings) as opened:
                return method(opened, *args, **kwargs)
        portal, inner = self._open
        return portal.call(lambda: async_method(inner, *args, **kwargs))

    return method


class Record:
    """`with` keeps the database open between queries; `async with` gives an AsyncRecord instead."""

    sessions = _blocking(AsyncRecord.sessions)
    calls = _blocking(AsyncRecord.calls)
    frames = _blocking(AsyncRecord.frames)
    session = _blocking(AsyncRecord.session)
    call = _blocking(AsyncRecord.call)
    stats = _blocking(AsyncRecord.stats)
    trails = _blocking(AsyncRecord.trails)
    trail = _blocking(AsyncRecord.trail)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._open: tuple[BlockingPortal, AsyncRecord] | None = None
        self._stack = ExitStack()
        self._async_stack = AsyncExitStack()

    def __enter__(self) -> Self:
        # The loop has a thread of its own, so this also works where one is running already, as in a notebook.
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            self._open = portal, stack.enter_context(portal.wrap_async_context_manager(self._opened()))
            self._stack.push(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._open = None
        self._stack.close()

    async def __aenter__(self) -> AsyncRecord:
        return await self._async_stack.enter_async_context(self._opened())

    async def __aexit__(self, *_: object) -> None:
        await self._async_stack.aclose()

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[AsyncRecord]:
        async with opening.open_store(self._settings, catch_up=False) as store:
            yield AsyncRecord(store)


def open_record(db: StrPath | None = None, *, home: StrPath | None = None, config: StrPath | None = None) -> Record:
    """The record that the `mcp-audit` command reads, or the one in another database or state folder."""
    return Record(settings_at(home, db, config))
