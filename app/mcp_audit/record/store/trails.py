"""Queries for trails. Each trail is a session with the transport `trail`, and each of its entries is a frame."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, func, select

from mcp_audit.base.errors import NotFoundError
from mcp_audit.filters import Filter
from mcp_audit.filters.scope import Scope
from mcp_audit.filters.terms import Term
from mcp_audit.protocol.rows import SessionRow
from mcp_audit.protocol.trail_topics import ENDS, EVENT, START
from mcp_audit.record.evidence import entries
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.selection import Selection
from mcp_audit.record.store.sql import Condition
from mcp_audit.record.store.trail_calls import LinkedCall, calls_of

_IS_TRAIL = (sessions.c.transport == "trail") & sessions.c.trace_id.is_not(None)
_OF_SESSIONS = frozenset({"server", "session", "caller", "trace", "since", "until"})


class StoredEntry(NamedTuple):
    session_id: str
    topic: str
    at: int
    payload: str | bytes | None


class StoredTrail(NamedTuple):
    session: SessionRow
    start: str | bytes | None
    """The payload of the entry that began it."""
    outcome: str | None
    event_count: int


class WholeTrail(NamedTuple):
    summary: StoredTrail
    events: list[StoredEntry]
    calls: list[LinkedCall]
    calls_complete: bool
    removals: int


async def newest(record: Queries, query: Filter, limit: int, before: str | None) -> list[StoredTrail]:
    """Newest first, and older than the trail whose id is `before`."""
    where = _IS_TRAIL & await _matching(record, query)
    if before:
        where &= sessions.c.trace_id < _trace_id(before)

    def read(connection: Connection) -> list[StoredTrail]:
        rows = connection.execute(select(sessions).where(where).order_by(sessions.c.trace_id.desc()).limit(limit))
        return _summaries(connection, [SessionRow(*row) for row in rows])

    return await record.database.read(read)


def summary(connection: Connection, some_id: str, scope: Scope) -> StoredTrail:
    return _summaries(connection, [find_trail(connection, some_id, scope.terms)])[0]


def whole(connection: Connection, some_id: str, ignored_tools: Sequence[str], scope: Scope) -> WholeTrail:
    found = summary(connection, some_id, scope)
    events = _entries(connection, (frames.c.session_id == found.session.id) & (frames.c.method == EVENT))
    events.sort(key=lambda entry: entry.at)
    linked, complete = calls_of(connection, found.session, ignored_tools, Conditions(connection).on_calls(scope.terms))
    removals = 0 if scope.terms else _removals_during(connection, found.session)
    return WholeTrail(found, events, linked, complete, removals)


def find_trail(connection: Connection, some_id: str, terms: Sequence[Term] = ()) -> SessionRow:
    """A trail's session, by the id of either."""
    is_session = re.fullmatch(r"[sS][0-9]+", some_id)
    named = sessions.c.id == some_id.lower() if is_session else sessions.c.trace_id == _trace_id(some_id)
    named &= Conditions(connection).on_sessions(terms)
    if row := connection.execute(select(sessions).where(named, _IS_TRAIL).order_by(sessions.c.started_at)).first():
        return SessionRow(*row)
    raise _unknown(some_id)


def _trace_id(given: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", trace_id := given.strip().lower()):
        raise _unknown(given)
    return trace_id


def _unknown(some_id: str) -> NotFoundError:
    return NotFoundError(f"There is no trail {some_id[:80]!r}. List them with: mcp-audit trails")


async def _matching(record: Queries, query: Filter) -> Condition:
    own = [term for term in query.terms if term.key in _OF_SESSIONS or term in record.scope.terms]
    where = await record.database.read(lambda connection: Conditions(connection).on_sessions(own))
    for term in query.terms:
        if term not in own:
            having = await _traces_with(record, record.filter(Filter((msgspec.structs.replace(term, negated=False),))))
            among = await record.database.read(sql.among, sessions.c.trace_id, having)
            where &= ~among if term.negated else among
    return where


async def _traces_with(record: Queries, query: Filter) -> set[str]:
    trail_ids = select(sessions.c.trace_id).where(_IS_TRAIL).correlate(None)
    trail_sessions = select(sessions.c.id).where(_IS_TRAIL).correlate(None)
    of_entries = await Selection.of_frames(record.database, query, frames.c.session_id.in_(trail_sessions))
    of_calls = await Selection.of_calls(record.database, query, calls.c.trace_id.in_(trail_ids))
    found = set[str]()
    for selection, column in ((of_entries, sessions.c.trace_id), (of_calls, calls.c.trace_id)):
        async for window in selection.windows():
            wanted = selection.select(column).where(window).distinct()
            found.update(await record.database.read(_values, wanted))
    return found


def _values(connection: Connection, query: Any) -> Sequence[Any]:
    return connection.scalars(query).all()


def _entries(connection: Connection, where: Condition) -> list[StoredEntry]:
    rows = connection.execute(select(*frames.c["session_id", "method", "at", "payload", "blob_id"]).where(where)).all()
    blobs = payloads.fetch(connection, {row[-1] for row in rows if row[-1]})
    return [
        StoredEntry(session_id, topic, at, payloads.expand(blobs[blob_id]) if blob_id in blobs else payload)
        for session_id, topic, at, payload, blob_id in rows
    ]


def _summaries(connection: Connection, found: list[SessionRow]) -> list[StoredTrail]:
    of_trails = sql.among(connection, frames.c.session_id, [session.id for session in found])
    counted = select(frames.c.session_id, func.count()).where(of_trails, frames.c.method == EVENT)
    counts = dict(connection.execute(counted.group_by(frames.c.session_id)).all())
    bounds = _entries(connection, of_trails & frames.c.method.in_([START, *ENDS]))
    starts = {entry.session_id: entry.payload for entry in bounds if entry.topic == START}
    outcomes = {entry.session_id: ENDS[entry.topic] for entry in bounds if entry.topic in ENDS}
    return [StoredTrail(each, starts.get(each.id), outcomes.get(each.id), counts.get(each.id, 0)) for each in found]


def _removals_during(connection: Connection, trail: SessionRow) -> int:
    """How many removals took frames from the trail's time. The record does not say whose frames they were."""
    own = select(func.min(frames.c.id), func.max(frames.c.id)).where(frames.c.session_id == trail.id)
    first, last = connection.execute(own).one()
    if first is None or mark(connection, "last_amendment") < first:
        return 0
    removing = frames.c.method.in_((entries.DELETE, entries.PRUNE))
    later = connection.scalars(select(frames.c.id).where(entries.IS_ENTRY, removing, frames.c.id > first)).all()
    return sum(
        any(start < last and end > first for start, end in entry.frames)
        for _, entry in entries.load(connection, later).values()
    )
