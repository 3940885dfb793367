"""What the record holds to notify of, and how far each receiver has been told.

The record is the queue. A receiver has four marks for each topic. Frames up to `sent` are delivered. Those up to
`until` are the current batch, which stays the same until it succeeds. The node `holder` is sending it until `lease`.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, FromClause, Select, exists, func, select, text

from mcp_audit.base import times
from mcp_audit.base.settings.notify import Topic
from mcp_audit.protocol.rows import IMPORTED
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import calls, frames, marks, sessions
from mcp_audit.record.store.schema.checks import findings, occurrences
from mcp_audit.record.store.schema.traffic import ODD_KIND
from mcp_audit.record.store.sql import Condition

_APPROVALS: Final = ("approval/requested", "approval/granted", "approval/refused")
_TROUBLE: Final = {
    "recorder/gap": "Traffic was forwarded without being recorded.",
    "recorder/damage": "Part of a journal was damaged, and could not be read.",
    "recorder/crash": "A recording process ended without shutting down.",
    "recorder/set_aside": "An event could not be indexed, and is set aside. Try: mcp-audit reindex",
}


class NotifiableEvent(Struct):
    """One thing to notify of. It holds names and our own reasons, and never a payload."""

    type: str
    at: int
    frame_id: int | None = None
    call_id: int | None = None
    server: str | None = None
    caller: str | None = None
    method: str | None = None
    tool: str | None = None
    rule: str | None = None
    reason: str | None = None
    finding_id: int | None = None
    approval_id: str | int | None = None
    by: str | None = None
    expires_at: str | int | float | None = None
    node: str | None = None


class Position(Struct):
    sent: int
    until: int = 0
    holder: int = 0
    lease: int = 0


def position(connection: Connection, name: str) -> Position | None:
    fields = {f"notify.{name}.{field}": field for field in Position.__struct_fields__}
    rows = connection.execute(select(marks.c.name, marks.c.value).where(marks.c.name.in_(fields))).all()
    return Position(**{fields[mark]: value for mark, value in rows}) if rows else None


def replace(connection: Connection, name: str, old: Position, new: Position) -> bool:
    """False if another node has changed the position since `old` was read."""
    if unchanged := position(connection, name) == old:
        _save(connection, name, new)
    return unchanged


def _save(connection: Connection, name: str, new: Position) -> None:
    sql.upsert(connection, marks, [(f"notify.{name}.{field}", value) for field, value in asdict(new).items()])


def begin(connection: Connection, name: str, since: int) -> None:
    """Have a new receiver start with the first frame from the time `since` on."""
    if position(connection, name) is None:
        _save(connection, name, Position(last_frame_before(connection, since)))


def last_frame_before(connection: Connection, at: int) -> int:
    """The id just below those of all frames from that time until now."""
    # Adding 0 makes the database search the index of times, and not all ids.
    first = connection.scalar(select(func.min(frames.c.id + 0)).where(frames.c.at.between(at, times.now())))
    return first - 1 if first else connection.scalar(select(func.max(frames.c.id))) or 0


def events(connection: Connection, topic: Topic, after: int, until: int) -> list[NotifiableEvent]:
    """The topic's events in the frames after one id and up to another, oldest first."""
    source = frames.outerjoin(calls, calls.c.id == frames.c.call_id)
    source = source.outerjoin(sessions, sessions.c.id == frames.c.session_id)
    query = select(frames.c.at, frames.c.id.label("frame_id"), frames.c.call_id, calls.c.method).select_from(source)
    query = query.add_columns(func.coalesce(calls.c.caller, sessions.c.caller).label("caller"))
    query = query.where(frames.c.id > after, frames.c.id <= until, _is_live(sessions)).order_by(frames.c.id)
    if topic in ("drift", "finding"):
        return list(_new_findings(connection, query, topic))
    query = query.add_columns(sessions.c.server, calls.c.tool, calls.c.rule)
    if topic == "denied":
        query = query.add_columns(calls.c.error.label("reason")).where(frames.c.status == "denied")
        return [NotifiableEvent("call.denied", **row) for row in _rows(connection, query)]
    return list(_approvals(connection, query) if topic == "approval" else _trouble(connection, query))


def _is_live(session: FromClause) -> Condition:
    """An imported session raises no event, and does not make a live one look like a repeat."""
    return func.coalesce(session.c.identity, "") != IMPORTED


def _new_findings(connection: Connection, query: Select[Any], topic: Topic) -> Iterator[NotifiableEvent]:
    earlier, frame, session = occurrences.alias(), frames.alias(), sessions.alias()
    source = earlier.outerjoin(frame, frame.c.id == earlier.c.frame_id)
    seen_before = (
        exists()
        .select_from(source.outerjoin(session, session.c.id == frame.c.session_id))
        .where(earlier.c.finding_id == findings.c.id, earlier.c.frame_id < frames.c.id, _is_live(session))
    )
    query = (
        query.join(occurrences, occurrences.c.frame_id == frames.c.id)
        .join(findings, findings.c.id == occurrences.c.finding_id)
        .add_columns(findings.c.id.label("finding_id"), findings.c.message.label("reason"))
        .add_columns(*findings.c["kind", "server", "tool", "rule"])
        .where(findings.c.kind == "drift" if topic == "drift" else findings.c.kind.not_in(("drift", "lint")))
        .where(~seen_before)
        .order_by(findings.c.id)
    )
    for row in _rows(connection, query):
        kind = row.pop("kind")
        yield NotifiableEvent("drift.detected" if kind == "drift" else f"finding.{kind}", **row)


def _approvals(connection: Connection, query: Select[Any]) -> Iterator[NotifiableEvent]:
    query = query.add_columns(frames.c.method.label("name"), frames.c.payload)
    for row in _rows(connection, query.where(frames.c.kind == "event", frames.c.method.in_(_APPROVALS))):
        payload, details = row.pop("payload"), {}
        with suppress(msgspec.DecodeError):  # Its payload may have been erased.
            details = msgspec.json.decode(payload or "", type=dict[str, Any])
        row |= {key: details[key] for key in ("rule", "reason", "by", "expires_at") if key in details}
        yield NotifiableEvent(row.pop("name").replace("/", "."), approval_id=details.get("id"), **row)


def _trouble(connection: Connection, query: Select[Any]) -> Iterator[NotifiableEvent]:
    # A client can give its messages any method, but only our own frames have no direction.
    kinds = frames.c.kind.in_(("event", "invalid"))
    ours = text(ODD_KIND), kinds, frames.c.direction.is_(None), frames.c.method.in_(_TROUBLE)
    for row in _rows(connection, query.add_columns(frames.c.method.label("name")).where(*ours)):
        name = row.pop("name")
        yield NotifiableEvent(name.replace("/", "."), reason=_TROUBLE[name], **row)


def _rows(connection: Connection, query: Select[Any]) -> list[dict[str, Any]]:
    return [row._asdict() for row in connection.execute(query)]
