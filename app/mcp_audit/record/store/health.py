"""The current health figures of one node."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from sqlalchemy import Connection, and_, case, func, or_, select

from mcp_audit.base import times
from mcp_audit.protocol.rows import IDLE_GAP
from mcp_audit.record.store import counters
from mcp_audit.record.store.conditions import PENDING
from mcp_audit.record.store.schema import calls, frames, sessions, set_aside

SET_ASIDE = set_aside.join(frames, and_(frames.c.id == set_aside.c.frame_id + 0, frames.c.head.is_not(None)))
"""The frames whose events could not be indexed, and have been neither indexed since nor erased.
The `+ 0` keeps SQLite from starting with the frames, and reading them all."""


class Health(Struct):
    counters: dict[str, dict[tuple[str, ...], int]]
    in_flight: dict[str, int]
    oldest_pending: dict[str, float]
    sessions: dict[str, int]
    store_bytes: int
    set_aside: int


def read(connection: Connection, node_id: int, path: Path | None) -> Health:
    now = times.now()
    # Neither an open subscription nor a call that waits for a person or a task is stuck.
    running = and_(PENDING, calls.c.node_id == node_id, func.coalesce(calls.c.waiting, "") != "subscription")
    began = func.min(case((func.coalesce(calls.c.waiting, "resume") == "resume", calls.c.started_at)))
    server = calls.c.server.concat("")
    pending = connection.execute(select(server, func.count(), began).where(running).group_by(server)).all()
    recent = and_(sessions.c.ended_at.is_(None), sessions.c.transport == "http", sessions.c.last_at > now - IDLE_GAP)
    connected = and_(sessions.c.ended_at.is_(None), sessions.c.transport.in_(("stdio", "sse")))
    active = select(sessions.c.server, func.count()).where(or_(recent, connected), sessions.c.node_id == node_id)
    return Health(
        counters.read(connection, node_id),
        {name: count for name, count, _ in pending},
        {name: max(0, now - started) / times.SECOND for name, _, started in pending if started},
        dict(connection.execute(active.group_by(sessions.c.server)).all()),
        store_bytes(connection, path),
        count_set_aside(connection),
    )


def count_set_aside(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(SET_ASIDE)) or 0


def set_aside_notice(count: int) -> str:
    events = "1 event is" if count == 1 else f"{count:,} events are"
    return f"{events} set aside and not indexed, so calls may be missing or incomplete. Try: mcp-audit reindex"


def store_bytes(connection: Connection, path: Path | None) -> int:
    """What the database takes on disk. `path` is its file, for SQLite."""
    if path is None:
        return int(connection.scalar(select(func.pg_database_size(func.current_database()))) or 0)
    total = 0
    for suffix in ("", "-wal"):
        with suppress(FileNotFoundError):
            total += path.with_name(path.name + suffix).stat().st_size
    return total
