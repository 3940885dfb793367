"""Removing the oldest traffic, or its payloads, or one session, in steps that each leave a record that verifies."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING

from sqlalchemy import CompoundSelect, Connection, FromClause, and_, exists, func, not_, or_, select, true, union_all

from mcp_audit.base import times
from mcp_audit.base.users import local_user
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.record.evidence import entries
from mcp_audit.record.evidence.entries import IS_BOOKKEEPING, IS_ENTRY, IS_ERASABLE, Amendment
from mcp_audit.record.retention import journals, space
from mcp_audit.record.retention.payload_erasure import erase_payloads
from mcp_audit.record.retention.removal import CONNECTED, Removal, next_start, remove
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import mark, set_mark
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.sql import Condition

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

PAUSE = 0.02
"""Seconds between steps, in which other writers get their turn."""
EARLIEST = -(2**62)
_STEP_FRAMES, _STEP_BYTES = 2000, 64 * 2**20
_SESSION_STEP = 400
"""Smaller, as a session's frames may each be in another link."""
_GRACE = times.HOUR
"""How long a call that reaches past the cut is kept whole."""

ShouldStop = Callable[[], bool]
"""Asked between steps: whether to leave the rest for another time."""


async def delete_session(
    record: "OpenRecord", session_id: str, *, dry_run: bool = False, by: str | None = None
) -> Removal:
    """Remove a session with its calls and frames. If it is still going on, its later traffic starts a new one."""
    name = (await record.session(session_id)).id
    if dry_run:
        return await record.database.read(_count_session, name)
    total, step = Removal(), partial(_session_step, name, Amendment(by or local_user(), session=name))
    while (done := await record.indexer.amend(step)) is not None:
        total += done
        if done.sessions:
            break
        await asyncio.sleep(PAUSE)
    await tidy(record)
    return total


async def remove_until(record: "OpenRecord", cut: int, by: str, should_stop: ShouldStop = bool) -> Removal:
    total = Removal()
    async for edge in _edges(record, EARLIEST, cut, should_stop):
        if await record.database.read(_any, _due(edge) & ~IS_BOOKKEEPING):
            total += await record.indexer.amend(partial(_remove_step, edge, by))
    return total


async def expire_until(record: "OpenRecord", cut: int, by: str, should_stop: ShouldStop = bool) -> Removal:
    """Erase the payloads of old calls and frames, and keep the frames."""
    total, (floor, seen) = Removal(), await record.database.read(expired_until)
    reached = floor
    async for edge in _edges(record, floor, cut, should_stop):
        due = expiring(reached, edge)
        if await record.database.read(count, due.subquery()):
            total.frames += await record.indexer.amend(partial(_expire_step, due, edge, seen, by))
        reached = edge
    return total


def expiring(after: int, until: int) -> CompoundSelect[int]:
    """The frames that lose their payloads in this period. Those of a call go together, with its last frame.

    A subscription may never end, so its frames go by their own times, as do frames outside calls.
    """
    own, later = frames.alias(), frames.alias()
    stays_whole = calls.c.method != "subscriptions/listen"
    over = select(calls.c.id).where(
        calls.c.id.in_(select(own.c.call_id).where(own.c.at > after, own.c.at <= until)),
        stays_whole,
        calls.c.duration_us.is_not(None),
        ~exists().where(later.c.call_id == calls.c.id, later.c.at + 0 > until).correlate(calls),
    )
    is_alone = ~exists().where(calls.c.id == frames.c.call_id, stays_whole).correlate(frames)
    erasable = select(frames.c.id).where(IS_ERASABLE).correlate(None)
    return union_all(
        erasable.where(frames.c.call_id.in_(over)), erasable.where(frames.c.at > after, frames.c.at <= until, is_alone)
    )


async def tidy(record: "OpenRecord") -> None:
    await journals.scrub(record)
    await space.shrink_files(record.database)


def expired_until(connection: Connection) -> tuple[int, int]:
    """A time up to which payloads have expired, and the newest frame's id. It spares each pass a scan of them all."""
    until, seen = mark(connection, "expired_until"), mark(connection, "expired_seen")
    newest = mark(connection, "frame")
    if not seen:
        return EARLIEST, newest
    # A journal that is indexed late adds frames with old times and new ids.
    late = connection.scalar(select(func.min(frames.c.at + 0)).where(frames.c.id > seen, IS_ERASABLE))
    return (until if late is None else min(until, late - 1)), newest


def count_until(connection: Connection, cut: int) -> Removal:
    staying = exists().where(frames.c.session_id == sessions.c.id, not_(_due(cut)))
    ended = or_(_end() <= cut, ~exists().where(frames.c.call_id == calls.c.id, frames.c.at > cut))
    return Removal(
        count(connection, sessions, sessions.c.started_at <= cut, ~CONNECTED, ~staying),
        count(connection, calls, calls.c.started_at <= cut, ~_spans_cut(cut), ended),
        count(connection, frames, _due(cut), ~IS_BOOKKEEPING),
    )


def count(connection: Connection, table: FromClause, *where: Condition) -> int:
    return connection.scalar(select(func.count()).select_from(table).where(*where)) or 0


def _end() -> Condition:
    return calls.c.started_at + calls.c.duration_us


def _spans_cut(cut: int) -> Condition:
    return and_(calls.c.started_at > cut - _GRACE, or_(calls.c.duration_us.is_(None), _end() > cut))


def _due(cut: int) -> Condition:
    return and_(frames.c.at <= cut, ~exists().where(calls.c.id == frames.c.call_id, _spans_cut(cut)).correlate(frames))


async def _edges(record: "OpenRecord", edge: int, cut: int, should_stop: ShouldStop) -> AsyncIterator[int]:
    """Rising times up to `cut`, with a step's worth of frames from each to the next."""
    while edge < cut and not should_stop():
        edge = await record.database.read(_next_edge, edge, cut)
        yield edge
        await space.release(record.database)
        await asyncio.sleep(PAUSE if edge < cut else 0)


def _next_edge(connection: Connection, after: int, cut: int) -> int:
    period = select(frames.c.at, frames.c.size).where(frames.c.at > after, frames.c.at <= cut)
    rows, total = connection.execute(period.order_by(frames.c.at).limit(_STEP_FRAMES)).all(), 0
    for number, (at, size) in enumerate(rows, 1):
        if (total := total + size) >= _STEP_BYTES or number == _STEP_FRAMES:
            return int(at)
    return cut


def _any(connection: Connection, where: Condition) -> bool:
    return connection.scalar(select(true()).select_from(frames).where(where).limit(1)) is not None


def _remove_step(edge: int, by: str, connection: Connection, batch: Batch) -> Removal:
    due = dict(connection.execute(select(frames.c.id, IS_ENTRY).where(_due(edge))).all())
    # An entry stays for as long as there are links whose changes it logs.
    due_entries = entries.load(connection, [number for number, is_entry in due.items() if is_entry])
    kept = connection.scalar(select(frames.c.id).where(not_(_due(edge))).order_by(frames.c.id).limit(1))
    start = next_start(connection, edge, kept or batch.ids.frame + 1)
    needed = {
        number for number, (_, entry) in due_entries.items() if entry.frames and entry.frames[-1][1] > start.after
    }
    if not (ids := due.keys() - needed):
        return Removal()
    return remove(connection, batch, ids, Amendment(by, before=times.to_datetime(edge), start=start))


def _expire_step(due: CompoundSelect[int], edge: int, seen: int, by: str, connection: Connection, batch: Batch) -> int:
    if ids := connection.scalars(due).all():
        erase_payloads(connection, batch, ids, Amendment(by, before=times.to_datetime(edge)), expiry=True)
    set_mark(connection, "expired_until", edge)
    set_mark(connection, "expired_seen", seen)
    return len(ids)


def _count_session(connection: Connection, name: str) -> Removal:
    own = frames.alias()
    involved = select(own.c.call_id).where(own.c.session_id == name, own.c.call_id.is_not(None))
    elsewhere = count(connection, frames, frames.c.call_id.in_(involved), frames.c.session_id != name)
    within = count(connection, frames, frames.c.session_id == name, ~IS_BOOKKEEPING)
    return Removal(1, count(connection, calls, calls.c.id.in_(involved)), within + elsewhere)


def _session_step(name: str, entry: Amendment, connection: Connection, batch: Batch) -> Removal | None:
    """Calls go whole, even a task that was fetched from another session."""
    oldest = select(frames.c.id, frames.c.call_id).where(frames.c.session_id == name).order_by(frames.c.id)
    rows = connection.execute(oldest.limit(_SESSION_STEP)).all()
    call_ids = {call_id for _, call_id in rows if call_id}
    ids = {number for number, _ in rows}
    ids.update(connection.scalars(select(frames.c.id).where(sql.among(connection, frames.c.call_id, call_ids))))
    return remove(connection, batch, ids, entry) if ids else None
