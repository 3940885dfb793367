"""Tells in which time zone a session was recorded, so that the local times in its payloads can be read."""

import time
from collections.abc import Iterable
from typing import Final

import msgspec
from sqlalchemy import Connection, select

from mcp_audit import filters
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.views import Session

IMPORTED_ZONE: Final = "import/zone"
"""The event in which an import notes the offset that its files gave."""


def utc_offsets(connection: Connection, sessions: Iterable[Session]) -> dict[str, int | None]:
    return {each.id: utc_offset(connection, each) for each in sessions}


def utc_offset(connection: Connection, session: Session) -> int | None:
    """In seconds: this machine's at the session's start or, for a session from a file, the file's if it gave one."""
    if not session.imported:
        return time.localtime(session.started_at.timestamp()).tm_gmtoff
    first_run = select(frames.c.run_id).where(frames.c.session_id == session.id).order_by(frames.c.id).limit(1)
    events = Conditions(connection).on_frames(filters.parse("kind:event").terms)
    notes = select(frames.c.payload).where(events, frames.c.method == IMPORTED_ZONE)
    payload = connection.scalar(notes.where(frames.c.run_id == connection.scalar(first_run)))
    return msgspec.json.decode(payload, type=dict[str, int])["utc_offset"] if payload else None
