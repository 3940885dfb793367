"""Conditions that change no result, but let an index avoid a scan of all frames.

Frames are listed by id, with their call and session joined on. That is quick when matches are common. These find the
rare ones.
"""

from collections.abc import Iterator

from sqlalchemy import Connection, false, func, or_, select, true

from mcp_audit.filters import Filter
from mcp_audit.filters.terms import Ranges, Term
from mcp_audit.record.store import sql
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.sql import Condition

_FEW_CALLS = 1000
_FEW_SESSIONS = 20
_ALSO_WITHOUT_A_CALL = {"status", "caller", "trace"}


def index_hints(connection: Connection, query: Filter) -> list[Condition]:
    wanted = [term for term in query.terms if not term.negated]
    periods = [term.ranges[0] for term in wanted if isinstance(term, Ranges) and term.field == "at"]
    since = max((start for start, _ in periods if start is not None), default=None)
    until = min((end for _, end in periods if end is not None), default=None)
    found = list(_ids(connection, since, until)) if periods else []
    return found if any(term.key == "session" for term in wanted) else [*found, *_owners(connection, wanted)]


def request_id_hints(connection: Connection, query: Filter, where: Condition) -> list[Condition]:
    """For calls. `id:` has no index, and looking for a rare one in the table's own order is quicker than by time."""
    if any(term.key == "id" and not term.negated for term in query.terms):
        found = connection.scalars(select(calls.c.id).where(where).limit(_FEW_CALLS)).all()
        if len(found) < _FEW_CALLS:
            return [sql.among(connection, calls.c.id, found)]
    return []


def _ids(connection: Connection, since: int | None, until: int | None) -> Iterator[Condition]:
    """Ids rise with time, except for frames that were indexed late. The mark `lateness` is the longest such delay.

    An import can make it months, so only frames within the period count.
    """
    lateness = mark(connection, "lateness")
    at, number = frames.c.at, frames.c.id + 0
    first = connection.scalar(select(func.min(at)).where(true() if since is None else at >= since))
    last = connection.scalar(select(func.max(at)).where(true() if until is None else at < until))
    if first is None or last is None or first > last:
        yield false()
        return
    if since is not None:
        earliest = at.between(first, min(first + lateness, last))
        yield frames.c.id >= connection.scalar(select(func.min(number)).where(earliest))
    if until is not None:
        latest = at.between(max(last - lateness, first), last)
        yield frames.c.id <= connection.scalar(select(func.max(number)).where(latest))


def _owners(connection: Connection, wanted: list[Term]) -> Iterator[Condition]:
    conditions = Conditions(connection)
    if of_calls := [term for term in wanted if term.key in ("tool", "duration", *_ALSO_WITHOUT_A_CALL)]:
        found = connection.scalars(select(calls.c.id).where(conditions.on_calls(of_calls)).limit(_FEW_CALLS)).all()
        if len(found) < _FEW_CALLS:
            alone = all(term.key in _ALSO_WITHOUT_A_CALL for term in of_calls)
            yield or_(sql.among(connection, frames.c.call_id, found), frames.c.call_id.is_(None) if alone else false())
            return
    if of_sessions := [term for term in wanted if term.key in ("server", "client")]:
        matching = select(sessions.c.id).where(conditions.on_sessions(of_sessions))
        if len(found := connection.scalars(matching.limit(_FEW_SESSIONS)).all()) < _FEW_SESSIONS:
            yield sql.among(connection, frames.c.session_id, found)
