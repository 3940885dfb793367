"""Reads sessions, calls, frames and statistics."""

import copy
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, and_, exists, func, literal, select, true, tuple_

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError, ForbiddenError, NotFoundError
from mcp_audit.base.settings import Settings
from mcp_audit.filters import Filter
from mcp_audit.filters.groups import with_members
from mcp_audit.filters.scope import Scope
from mcp_audit.protocol.group_sets import read as read_group_set
from mcp_audit.protocol.rows import SessionRow
from mcp_audit.record.store import projection, sql, statistics
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.projection import CALL_COLUMNS, FRAME_COLUMNS, FRAME_SOURCE
from mcp_audit.record.store.schema import calls, frames, group_sets, sessions
from mcp_audit.record.store.selection import Key, Selection
from mcp_audit.record.store.sql import Condition
from mcp_audit.record.store.views import (
    Call,
    CallDetail,
    Frame,
    Page,
    Server,
    Session,
    SessionDetail,
    Stats,
    Timeline,
)

if TYPE_CHECKING:
    from mcp_audit.record.search.secret_values import SecretSearch

T = TypeVar("T", Session, Call)
Query = Filter | str

BATCH = 1000
_BATCH_BYTES = 16 * 2**20
_OF_SESSIONS = frozenset({"server", "session", "caller", "client", "since", "until"})


class Queries:
    """No method holds a transaction open while its caller runs, and none gives anything outside `scope`."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self.settings = settings
        self.scope = Scope()
        self._call_columns: Sequence[Any] = CALL_COLUMNS
        self._frame_columns: Sequence[Any] = FRAME_COLUMNS

    @cached_property
    def secret_search(self) -> "SecretSearch":
        """Imported at its first use, since it loads redaction, which a read without a filter does not need."""
        from mcp_audit.record.search.secret_values import SecretSearch

        return SecretSearch(self.database, self.settings)

    def restricted(self, scope: Scope, groups: dict[str, tuple[str, ...]]) -> Self:
        """The same record, as a reader with this scope sees it."""
        from mcp_audit.record.search.scoped_secrets import ScopedSecretSearch

        view = copy.copy(self)
        view.settings = replace(self.settings, groups=groups)
        view.scope = replace(scope, terms=with_members(Filter(scope.terms), groups).terms)
        view.secret_search = ScopedSecretSearch(self.database, self.settings, view._shows_text)
        if not scope.payloads:
            view._call_columns = projection.without_payloads(CALL_COLUMNS)
            view._frame_columns = projection.without_payloads(FRAME_COLUMNS)
        return view

    def filter(self, query: Query) -> Filter:
        if isinstance(query, str):
            query = self.secret_search.parse(query) if query else Filter()
        bound = self.secret_search.bind(query) if query.terms else query
        return self.scope.restrict(with_members(bound, self.settings.groups))

    def calls_in_scope(self, connection: Connection) -> Condition:
        return Conditions(connection).on_calls(self.scope.terms)

    async def sessions(
        self, query: Query = "", limit: int = 50, cursor: str | None = None, *, newest_first: bool = True
    ) -> Page[Session]:
        """A term that is not about sessions picks those with a matching call or frame."""
        where, order = await self._sessions_matching(self.filter(query)), sessions.c["started_at", "id"]
        if cursor:
            at, number = _key(cursor, 2)
            place = tuple_(literal(at, calls.c.id.type), literal(f"s{number}"))
            where &= tuple_(*order) < place if newest_first else tuple_(*order) > place
        ordered = (
            select(sessions).where(where).order_by(*(column.desc() if newest_first else column for column in order))
        )
        rows = await self.database.read(_all, ordered.limit(limit + 1))
        return _page([projection.session_view(self._session_row(row)) for row in rows], limit)

    async def session(self, session_id: str) -> SessionDetail:
        if re.fullmatch(r"[sS]\d+", session_id):
            where = sessions.c.id == session_id.lower()
            if self.scope.terms:
                where &= await self._sessions_matching(self.filter(f"session:{session_id.lower()}"))
            if rows := await self.database.read(_all, select(sessions).where(where)):
                return projection.session_detail(self._session_row(rows[0]))
        raise NotFoundError(f"There is no session {session_id!r}. List them with: mcp-audit sessions")

    async def whole_session(self, session_id: str) -> SessionDetail:
        """For what covers all of a session's frames, such as a proof or a deletion."""
        session = await self.session(session_id)
        if not self.scope.has_whole_servers:
            every_frame = select(func.count()).where(frames.c.session_id == session.id)
            if await self.count_frames(f"session:{session.id}") < await self.database.read(_count, every_frame):
                raise ForbiddenError(f"Your scope does not cover the whole of {session.id}.")
        return session

    async def calls(
        self, query: Query = "", limit: int = 50, cursor: str | None = None, *, newest_first: bool = True
    ) -> Page[Call]:
        selection = await Selection.of_calls(self.database, self.filter(query))
        after = _key(cursor, 2) if cursor else None
        batches = selection.batches(self._call_columns, _calls, min(limit + 1, BATCH), after, newest_first)
        return _page(await _first(batches, limit + 1), limit)

    async def call(self, call_id: int | str, preview: int | None = None) -> CallDetail:
        if re.fullmatch(r"\d{1,18}", str(call_id), re.ASCII):
            wanted = select(*self._call_columns).where(calls.c.id == int(call_id))
            if rows := await self.database.read(lambda db: _all(db, wanted.where(self.calls_in_scope(db)))):
                return (await self.with_frames(projection.call_views(rows), preview))[0]
        raise NotFoundError(f"There is no call {str(call_id)!r}. List them with: mcp-audit calls")

    async def call_or_session(self, some_id: str) -> CallDetail | SessionDetail:
        return await (self.session(some_id) if some_id[:1] in "sS" else self.call(some_id))

    async def with_frames(self, found: Sequence[Call], preview: int | None = None) -> list[CallDetail]:
        def read(connection: Connection) -> list[CallDetail]:
            details = {call.id: CallDetail(**msgspec.structs.asdict(call), frames=[]) for call in found}
            for frame in self.frames_where(connection, sql.among(connection, frames.c.call_id, details), preview):
                details[frame.call_id or 0].frames.append(frame)
            return [details[call.id] for call in found]

        return await self.database.read(read)

    def frames_where(self, connection: Connection, where: Condition, preview: int | None = None) -> list[Frame]:
        """In order. `where` must pick only frames of calls that are in scope."""
        rows = _all(connection, select(*self._frame_columns).select_from(FRAME_SOURCE).where(where))
        return projection.frame_views(connection, sorted(rows, key=itemgetter(0)), preview)

    async def senders(self, found: Sequence[Call]) -> dict[int, tuple[str | None, tuple[str, ...]]]:
        """For each call, the name of its client and the groups that its token gave."""

        def read(connection: Connection) -> dict[int, tuple[str | None, tuple[str, ...]]]:
            source = calls.join(sessions, sessions.c.id == calls.c.session_id)
            source = source.outerjoin(group_sets, group_sets.c.id == calls.c.group_set)
            query = select(calls.c.id, sessions.c.client, group_sets.c.names).select_from(source)
            rows = connection.execute(query.where(sql.among(connection, calls.c.id, [call.id for call in found])))
            return {number: (client, read_group_set(names).token if names else ()) for number, client, names in rows}

        return await self.database.read(read)

    async def frames(
        self,
        query: Query = "",
        limit: int = 50,
        cursor: str | None = None,
        *,
        newest_first: bool = False,
        preview: int | None = None,
    ) -> Page[Frame]:
        """A page may end early to bound its size. `preview` cuts each payload to about that many bytes."""
        selection = await Selection.of_frames(self.database, self.filter(query))
        after, convert = _key(cursor, 1) if cursor else None, partial(_frames, preview=preview)
        found, size = list[Frame](), 0
        async with aclosing(
            selection.batches(self._frame_columns, convert, min(limit + 1, BATCH), after, newest_first)
        ) as batches:
            async for batch in batches:
                for frame in batch:
                    if len(found) == limit or size > 4 * _BATCH_BYTES:
                        return Page(found, cursor_of(found[-1]))
                    found.append(frame)
                    size += len(frame.payload)
        return Page(found)

    async def frame(self, frame_id: int | str, preview: int | None = None) -> Frame:
        if re.fullmatch(r"[0-9]{1,18}", str(frame_id)):
            only_this = frames.c.id == int(frame_id)
            if batches := [batch async for batch in self.all_frames("kind:*", also=only_this, preview=preview)]:
                return batches[0][0]
        raise NotFoundError(f"There is no frame {frame_id!r}.")

    async def all_frames(
        self, query: Query = "", *, after: int = 0, also: Condition | None = None, preview: int | None = None
    ) -> AsyncIterator[list[Frame]]:
        """Oldest first, in batches of bounded size, up to the newest frame there was at the start."""
        newest = frames.c.id <= await self.last_frame_id()
        if after:
            also = and_(frames.c.id > after, true() if also is None else also)
        selection = await Selection.of_frames(self.database, self.filter(query), also)
        selection.where &= newest
        selection.is_whole_search = not after
        async for batch in selection.batches(self._frame_columns, partial(_frames, preview=preview), BATCH):
            yield batch

    async def all_calls(self, query: Query = "", *, newest_first: bool = False) -> AsyncIterator[list[Call]]:
        """In batches, up to the newest call there was at the start."""
        newest = await self.database.read(Connection.scalar, select(func.max(calls.c.id)))
        selection = await Selection.of_calls(self.database, self.filter(query), calls.c.id + 0 <= (newest or 0))
        async for batch in selection.batches(self._call_columns, _calls, BATCH, None, newest_first):
            yield batch

    async def all_call_details(self, query: Query = "") -> AsyncIterator[list[CallDetail]]:
        """Oldest first, in batches of bounded size."""
        async for batch in self.all_calls(query):
            while batch:
                count = _fitting([call.request_bytes + call.response_bytes for call in batch])
                yield await self.with_frames(batch[:count])
                batch = batch[count:]

    async def count_calls(self, query: Query = "") -> int:
        return await (await Selection.of_calls(self.database, self.filter(query))).count()

    async def count_frames(self, query: Query = "") -> int:
        return await (await Selection.of_frames(self.database, self.filter(query))).count()

    async def last_frame_id(self) -> int:
        return await self.database.read(Connection.scalar, select(func.max(frames.c.id))) or 0

    async def last_visible_frame_id(self) -> int:
        """Unlike `last_frame_id`, it does not move with traffic outside the scope."""
        if not self.scope.terms:
            return await self.last_frame_id()
        newest = (await self.frames("", 1, newest_first=True, preview=0)).items
        return newest[0].id if newest else 0

    async def stats(self, query: Query = "") -> Stats:
        return await statistics.stats(self.database, self.filter(query))

    async def report(self, query: Query, by: str) -> Stats:
        return await statistics.report(self.database, self.filter(query), by)

    async def timeline(self, query: Query = "") -> Timeline:
        return await statistics.timeline(self.database, self.filter(query), self.scope)

    async def servers(self) -> list[Server]:
        return await statistics.servers(self.database, self.scope)

    async def names(self, field: str) -> list[str]:
        """The values seen so far for `server`, `method`, `tool`, `caller` or `client`."""

        def read(connection: Connection) -> list[str]:
            if not self.scope.terms:
                return Conditions(connection).known(field, bool)
            of_calls = sessions.c.id == calls.c.session_id
            name = calls.c.get(field, sessions.c.client).concat("")  # Or SQLite reads every call, by the name's index.
            wanted = select(name).where(of_calls) if field == "client" else select(name)
            return list(filter(None, connection.scalars(wanted.where(self.calls_in_scope(connection)).distinct())))

        return sorted(await self.database.read(read))

    def _session_row(self, row: Sequence[Any]) -> SessionRow:
        session = SessionRow(*row)
        if not self.scope.payloads:
            session.client_capabilities = session.server_capabilities = None
            session.command = session.cwd = session.filter = None
        return session

    async def _shows_text(self, text: str) -> bool:
        return self.scope.payloads and bool((await self.frames(text, 1, preview=0)).items)

    async def _sessions_matching(self, query: Filter) -> Condition:
        own = [term for term in query.terms if term.key in _OF_SESSIONS]
        where = await self.database.read(lambda connection: Conditions(connection).on_sessions(own))
        if len(own) == len(query.terms):
            return and_(where, sessions.c.transport != "trail" if "session" not in query.keys else true())
        table, plan = (frames, Selection.of_frames) if "kind" in query.keys else (calls, Selection.of_calls)
        selection, found = await plan(self.database, query), set[str]()
        if table is calls and not query.reads_payloads and await self._many(selection):
            return and_(where, exists().where(calls.c.session_id == sessions.c.id, selection.where))
        async for window in selection.windows():
            rows = await self.database.read(
                _all, selection.select(table.c.session_id.concat("")).where(window).distinct()
            )
            found.update(row[0] for row in rows if row[0])
        return await self.database.read(sql.among, sessions.c.id, found)

    async def _many(self, selection: Selection) -> bool:
        return bool(await self.database.read(_all, selection.select(1).where(selection.where).offset(5000).limit(1)))


def cursor_of(item: Session | Call | Frame) -> str:
    """The cursor that continues a list after this item, in either order."""
    if isinstance(item, Frame):
        return str(item.id)
    return f"{times.from_datetime(item.started_at)}.{str(item.id).removeprefix('s')}"


def _page(found: list[T], limit: int) -> Page[T]:
    return Page(found[:limit], cursor_of(found[limit - 1]) if len(found) > limit else None)


def _all(connection: Connection, query: Any) -> Sequence[Any]:
    return connection.execute(query).all()


def _count(connection: Connection, query: Any) -> int:
    return connection.scalar(query) or 0


def _key(cursor: str, length: int) -> Key:
    if not re.fullmatch(r"\.".join([r"\d{1,18}"] * length), cursor, re.ASCII):
        raise AuditError(f"{cursor!r} is not a cursor of this list. Pass next_cursor as it was given.")
    return tuple(map(int, cursor.split(".")))


def _calls(_connection: Connection, rows: Sequence[Any]) -> tuple[list[Call], Key]:
    found = projection.call_views(rows)
    return found, _key(cursor_of(found[-1]), 2)


def _frames(connection: Connection, rows: Sequence[Any], preview: int | None) -> tuple[list[Frame], Key]:
    found = projection.frame_views(connection, rows[: _fitting([row[12] for row in rows])], preview)
    return found, (found[-1].id,)


def _fitting(sizes: Sequence[int]) -> int:
    """How many of these go into one batch."""
    total = 0
    for count, size in enumerate(sizes, 1):
        if (total := total + size) > _BATCH_BYTES:
            return count
    return len(sizes)


async def _first(batches: Any, count: int) -> list[Any]:
    found: list[Any] = []
    async with aclosing(batches):
        async for batch in batches:
            found += batch
            if len(found) >= count:
                break
    return found
