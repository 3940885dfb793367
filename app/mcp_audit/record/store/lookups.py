"""Small queries that exports, spans and replay need beside the lists of `Queries`."""

from collections.abc import AsyncIterator, Collection, Sequence

from sqlalchemy import Connection, and_, func, select, text

from mcp_audit.filters import Filter
from mcp_audit.protocol.rows import SessionRow
from mcp_audit.record.store import sql
from mcp_audit.record.store.projection import CALL_COLUMNS, call_views, session_detail
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.schema import calls, frames, runs, sessions
from mcp_audit.record.store.schema.traffic import ODD_KIND
from mcp_audit.record.store.views import Call, Frame, SessionDetail


def sessions_of(connection: Connection, found: Sequence[Call]) -> dict[str, SessionDetail]:
    return sessions_by_id(connection, {call.session_id for call in found})


def sessions_by_id(connection: Connection, ids: Collection[str]) -> dict[str, SessionDetail]:
    wanted = select(sessions).where(sql.among(connection, sessions.c.id, ids))
    return {row[0]: session_detail(SessionRow(*row)) for row in connection.execute(wanted)}


def calls_by_id(connection: Connection, ids: Collection[int]) -> list[Call]:
    return call_views(connection.execute(select(*CALL_COLUMNS).where(sql.among(connection, calls.c.id, ids))).all())


async def first_frames(record: Queries, call_ids: Collection[int]) -> AsyncIterator[list[Frame]]:
    of_calls = await record.database.read(sql.among, frames.c.call_id, call_ids)
    firsts = select(func.min(frames.c.id)).where(of_calls).group_by(frames.c.call_id).correlate(None)
    async for batch in record.all_frames(also=frames.c.id.in_(firsts)):
        yield batch


def frames_of_run(record: Queries, query: str, run_name: str, after: int, preview: int) -> AsyncIterator[list[Frame]]:
    of_run = frames.c.run_id == select(runs.c.id).where(runs.c.name == run_name).scalar_subquery()
    return record.all_frames(query, after=after, also=of_run, preview=preview)


def output_outside_calls(record: Queries, query: Filter, preview: int) -> AsyncIterator[list[Frame]]:
    """Standard error and unreadable output."""
    wanted = and_(text(ODD_KIND), frames.c.kind.in_(("stderr", "invalid")), (frames.c.call_id + 0).is_(None))
    return record.all_frames(query, also=wanted, preview=preview)
