"""What `import` asks of the record."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames


def sessions_with_frames_at(connection: Connection, moments: Collection[int]) -> list[str]:
    """Oldest first."""
    wanted = select(frames.c.session_id).where(sql.among(connection, frames.c.at, moments)).distinct()
    return sorted(filter(None, connection.scalars(wanted)), key=lambda name: int(name[1:]))
