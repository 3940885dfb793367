"""Sessions and pending calls still change, so the seal of their newest frame holds the digest of their row."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, Select, exists, func, select

from mcp_audit.protocol.rows import CallRow, SessionRow
from mcp_audit.record.evidence import seal
from mcp_audit.record.evidence.entries import FLAGS
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.sql import Condition


class Fault(Struct, frozen=True, order=True):
    frame: int
    """The first frame that it concerns; 0 if there is none."""
    problem: str


def flagged(flag: int) -> Condition:
    return FLAGS.in_([bytes([low | high]) for low in range(16) if low & flag for high in (0, seal.ERASED)])


def _newest_of_session() -> Select[Any]:
    found = select(frames.c.id).where(frames.c.session_id == sessions.c.id, flagged(seal.SESSION))
    return found.order_by(frames.c.id.desc()).limit(1)


def _newest_of_call() -> Select[Any]:
    """Without the `+ 0`, PostgreSQL may walk all frames in the order of their ids, once for each call."""
    return select(func.max(frames.c.id + 0)).where(frames.c.call_id == calls.c.id, flagged(seal.PENDING | seal.ENDS))


def outdated(connection: Connection, flag: int, which: Condition) -> list[int]:
    """The frames that hold the digest of an earlier state of these sessions or, with PENDING, of these calls."""
    owners, owner = (sessions, frames.c.session_id) if flag == seal.SESSION else (calls, frames.c.call_id)
    newest = (_newest_of_session() if flag == seal.SESSION else _newest_of_call()).correlate(owners)
    current = set(connection.scalars(select(newest.scalar_subquery()).select_from(owners).where(which)))
    sealing = select(frames.c.id).where(owner.in_(select(owners.c.id).where(which)), flagged(flag))
    return sorted(set(connection.scalars(sealing)) - current)


def session_faults(connection: Connection, which: Condition) -> dict[Any, Fault]:
    found = _with_sealing_frames(connection, sessions, which, _newest_of_session())
    return _faults("session", seal.SESSION, [(at, held, SessionRow(*row)) for at, held, *row in found])


def pending_faults(connection: Connection, which: Condition) -> dict[Any, Fault]:
    found = _with_sealing_frames(connection, calls, which, _newest_of_call())
    return _faults("call", seal.PENDING, [(at, held, CallRow(*row)) for at, held, *row in found])


def _with_sealing_frames(connection: Connection, table: Any, which: Condition, sealing_frame: Select[Any]) -> Any:
    frame = frames.alias()
    source = table.outerjoin(frame, frame.c.id == sealing_frame.correlate(table).scalar_subquery())
    return connection.execute(select(frame.c.id, frame.c.seal, table).select_from(source).where(which)).all()


def _faults(noun: str, flag: int, rows: list[tuple[int | None, bytes, SessionRow | CallRow]]) -> dict[Any, Fault]:
    """By the id of the row. Their frame is 0, so that a frame that was changed or removed is listed before them."""
    faults = {}
    for frame_id, stored_seal, row in rows:
        if not frame_id or seal.sealed_row_digest(stored_seal, flag) != seal.row_digest(row):
            frame = f"frame {frame_id}" if frame_id else "any frame"
            faults[row.id] = Fault(0, f"The row of {noun} {row.id} is not as {frame} sealed it.")
    return faults


def altered_sessions(connection: Connection, ids: Collection[str], sealed_only: bool = False) -> list[str]:
    """With `sealed_only`, those that were recorded with the chain turned off are passed over."""
    which = sql.among(connection, sessions.c.id, ids)
    if sealed_only:
        which &= exists().where(frames.c.session_id == sessions.c.id, flagged(seal.SESSION))
    return [fault.problem for fault in session_faults(connection, which).values()]
