"""Look-ups in what was stored before."""

from sqlalchemy import Connection, select

from mcp_audit.indexer.sessions import stored_key
from mcp_audit.store.projection import VERIFIED
from mcp_audit.store.rows import SessionRow
from mcp_audit.store.schema import frames, sessions

_RECENT_FRAMES = 10_000


class StoredPast:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def session(self, session_id: str) -> SessionRow | None:
        row = self._connection.execute(select(sessions).where(sessions.c.id == session_id)).first()
        return SessionRow(*row) if row else None

    def latest_session(self, key: str) -> SessionRow | None:
        latest = select(sessions).where(sessions.c.key == key).order_by(sessions.c.started_at.desc()).limit(1)
        row = self._connection.execute(latest).first()
        return SessionRow(*row) if row else None

    def earlier_event(self, session_id: str, event_id: str) -> tuple[int | None, str | None] | None:
        columns = frames.c["call_id", "method", "event_id"]
        recent = select(*columns).where(frames.c.session_id == session_id).order_by(frames.c.id.desc())
        inner = recent.limit(_RECENT_FRAMES).subquery()
        row = self._connection.execute(select(inner).where(inner.c.event_id == event_id).limit(1)).first()
        return (row[0], row[1]) if row else None


def session_owner(connection: Connection, server: str, fingerprint: str) -> str | None:
    """The verified caller who first used a session id."""
    prefix = stored_key((server, fingerprint))[:20]
    quoting = select(sessions.c.caller).where(
        sessions.c.key.between(prefix, prefix + "g"), sessions.c.identity.in_(VERIFIED)
    )
    caller: str | None = connection.scalar(quoting.order_by(sessions.c.started_at + 0).limit(1))
    return caller
