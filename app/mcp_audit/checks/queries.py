"""Reading findings."""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Executable, and_, func, select, true

from mcp_audit import times
from mcp_audit.checks import definitions
from mcp_audit.checks.views import Finding, Kind
from mcp_audit.errors import AuditError
from mcp_audit.filters import Filter
from mcp_audit.filters.terms import Names
from mcp_audit.store import sql
from mcp_audit.store.conditions import negated_if
from mcp_audit.store.projection import FRAME_SOURCE
from mcp_audit.store.queries import Queries, Query
from mcp_audit.store.schema import calls, frames
from mcp_audit.store.schema import names as known
from mcp_audit.store.schema.checks import findings as table
from mcp_audit.store.schema.checks import occurrences
from mcp_audit.store.selection import Selection
from mcp_audit.store.sql import Condition
from mcp_audit.store.views import Page

Span = tuple[int, int, int]
"""How often a finding occurred, and in which frames first and last."""

_SPANS = select(
    occurrences.c.finding_id, func.count(), func.min(occurrences.c.frame_id), func.max(occurrences.c.frame_id)
).group_by(occurrences.c.finding_id)


async def findings(
    record: Queries,
    query: Query = "",
    limit: int = 50,
    cursor: str | None = None,
    *,
    kind: Kind | None = None,
    accepted: bool = False,
) -> Page[Finding]:
    """The most recently seen come first. Accepted drift is left out unless it is asked for."""
    if cursor and not re.fullmatch(r"[0-9]{1,18}\.[0-9]{1,18}", cursor):
        raise AuditError(f"{cursor!r} is not a cursor of this list. Pass next_cursor as it was given.")
    where = and_(table.c.kind == kind if kind else true(), true() if accepted else table.c.accepted_at.is_(None))
    spans = await _spans(record, record.filter(query), where)
    order = sorted(((last, finding_id) for finding_id, (_, _, last) in spans.items()), reverse=True)
    if cursor:
        order = [key for key in order if key < tuple(map(int, cursor.split(".")))]
    items = await record.database.read(_views, {finding_id: spans[finding_id] for _, finding_id in order[:limit]})
    return Page(items, "{}.{}".format(*order[limit - 1]) if len(order) > limit else None)


async def _spans(record: Queries, query: Filter, where: Condition) -> dict[int, Span]:
    """A filter picks among the frames in which findings occurred."""
    source = occurrences.join(table, table.c.id == occurrences.c.finding_id)
    if not query.terms:
        rows = await record.database.read(all_rows, _SPANS.select_from(source).where(where))
        return {finding_id: (count, first, last) for finding_id, count, first, last in rows}
    tools = [term for term in query.terms if isinstance(term, Names) and term.key == "tool"]
    where &= await record.database.read(_about, tools)
    others = Filter(tuple(term for term in query.terms if term.key != "tool"))
    selection = await Selection.of_frames(record.database, others, frames.c.id.in_(select(occurrences.c.frame_id)))
    joined = FRAME_SOURCE.join(source, occurrences.c.frame_id == frames.c.id)
    spans: dict[int, Span] = {}
    async for window in selection.windows():
        rows = await record.database.read(all_rows, _SPANS.select_from(joined).where(where, window))
        for finding_id, count, first, last in rows:
            earlier, first, _ = spans.get(finding_id, (0, first, last))
            spans[finding_id] = earlier + count, first, last
    return spans


def _about(connection: Connection, terms: list[Names]) -> Condition:
    """`tool:` also means the tool that a finding names, which may never have been called."""
    if not terms:
        return true()
    named = select(table.c.tool).where(table.c.tool.is_not(None))
    names = set(connection.scalars(named.union(select(known.c.name).where(known.c.field == "tool"))))
    tool = func.coalesce(table.c.tool, calls.c.tool)
    return and_(
        *(negated_if(term.negated, sql.among(connection, tool, list(filter(term.accepts, names)))) for term in terms)
    )


def _views(connection: Connection, spans: dict[int, Span]) -> list[Finding]:
    rows = {row.id: row for row in all_rows(connection, select(table).where(sql.among(connection, table.c.id, spans)))}
    wanted = sql.among(connection, frames.c.id, {frame_id for span in spans.values() for frame_id in span[1:]})
    places = {
        row.id: row
        for row in all_rows(connection, select(*frames.c["id", "at", "call_id", "session_id"]).where(wanted))
    }
    return [
        _view(rows[finding_id], count, places.get(first, places[last]), places[last])
        for finding_id, (count, first, last) in spans.items()
        if finding_id in rows and last in places
    ]


def _view(row: Any, count: int, first: Any, last: Any) -> Finding:
    about_tool = row.kind == "protocol" and row.tool
    return Finding(
        id=row.id,
        kind=row.kind,
        rule=row.rule,
        side=row.side,
        server=row.server,
        tool=row.tool,
        message=f"Tool {row.tool}: {row.message}" if about_tool else row.message,
        count=count,
        first_at=times.to_datetime(first.at),
        at=times.to_datetime(last.at),
        frame_id=last.id,
        call_id=last.call_id,
        session_id=last.session_id,
        accepted=row.accepted_at is not None,
        diff=definitions.diff(row.before, row.after) if row.kind == "drift" else [],
    )


def all_rows(connection: Connection, query: Executable) -> Sequence[Any]:
    return connection.execute(query).all()
