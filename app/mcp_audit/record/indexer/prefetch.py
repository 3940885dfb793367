"""Fetches what pairing a batch needs from the database, so that the pairing itself does no I/O."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from mcp_audit.protocol.pairing import needs
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.parsing import ParsedEvent
from mcp_audit.protocol.pairing.sessions import stored_key
from mcp_audit.protocol.rows import VERIFIED, SessionRow
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames, sessions

_RECENT_FRAMES = 10_000
"""How far back in a session a resumed stream's repeated events are recognised."""


def fetch_for(connection: Connection, pairing: Pairer, events: list[ParsedEvent]) -> None:
    wanted = {stored_key(key): key for key in needs.unknown_session_keys(pairing, events)}
    for session in _latest_sessions(connection, wanted):
        pairing.sessions.remember(session, wanted[session.key or ""])
    for session in sessions_by_id(connection, needs.finished_session_ids(events)):
        pairing.sessions.remember(session)
    for session_id, event_ids in needs.resumed_event_ids(pairing, events).items():
        columns = frames.c["event_id", "call_id", "method"]
        recent = select(*columns).where(frames.c.session_id == session_id).order_by(frames.c.id.desc())
        inner = recent.limit(_RECENT_FRAMES).subquery()
        repeated = select(inner).where(sql.among(connection, inner.c.event_id, event_ids))
        for event_id, call_id, method in connection.execute(repeated).all():
            pairing.resumption.remember(session_id, event_id, call_id, method)


def sessions_by_id(connection: Connection, ids: Collection[str]) -> list[SessionRow]:
    if not ids:
        return []
    query = select(sessions).where(sql.among(connection, sessions.c.id, ids))
    return [SessionRow(*row) for row in connection.execute(query)]


def _latest_sessions(connection: Connection, keys: Collection[str]) -> list[SessionRow]:
    if not keys:
        return []
    wanted, same_key = sql.listed(connection, sessions.c.key, keys), sessions.alias()
    latest = select(same_key.c.id).where(same_key.c.key == wanted.c.value).order_by(same_key.c.started_at.desc())
    ids = select(latest.limit(1).scalar_subquery()).select_from(wanted)
    return [SessionRow(*row) for row in connection.execute(select(sessions).where(sessions.c.id.in_(ids))).all()]


def session_owner(connection: Connection, server: str, fingerprint: str) -> str | None:
    """The verified caller who first used a session id."""
    prefix = stored_key((server, fingerprint))[:20]
    quoting = select(sessions.c.caller).where(
        sessions.c.key.between(prefix, prefix + "g"), sessions.c.identity.in_(VERIFIED)
    )
    caller: str | None = connection.scalar(quoting.order_by(sessions.c.started_at + 0).limit(1))
    return caller
