"""Which columns each view needs, and how a row becomes that view."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw
from sqlalchemy import Connection, func, literal_column, null

from mcp_audit.base import times
from mcp_audit.base.times import to_datetime
from mcp_audit.protocol.constants import MESSAGE_KINDS
from mcp_audit.protocol.jsontext import has_non_finite
from mcp_audit.protocol.rows import FROM_FILE, IDLE_GAP, IMPORTED, VERIFIED, SessionRow
from mcp_audit.record.store import payloads
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.views import NULL, Call, Frame, Session, SessionDetail

# Joining on expressions keeps frames the outer table, so that they come in order and a page is done once it is full.
FRAME_SOURCE = frames.outerjoin(calls, calls.c.id == frames.c.call_id + literal_column("0")).outerjoin(
    sessions, sessions.c.id == frames.c.session_id.concat(literal_column("''"))
)
FRAME_STATUS = func.coalesce(calls.c.status, frames.c.status)
FRAME_CALLER = func.coalesce(calls.c.caller, sessions.c.caller)
FRAME_COLUMNS = (
    *frames.c["id", "session_id", "call_id", "at", "direction", "kind", "method"],
    calls.c.tool,
    FRAME_STATUS,
    *frames.c["payload", "redacted", "truncated", "size", "rpc_id"],
    sessions.c.server,
    FRAME_CALLER,
    calls.c.duration_us,
    *frames.c["exchange_id", "http_status", "head", "blob_at", "blob_id"],
)
CALL_COLUMNS = tuple(calls.c[name.replace("_ms", "_us")] for name in Call.__struct_fields__)

_FROM_PAYLOADS = frozenset({"payload", "head", "blob_id", "error", "subject"})
_COPIED = [
    name for name in Session.__struct_fields__ if name not in ("verified", "imported") and not name.endswith("_at")
]
_JSON_KINDS = frozenset({*MESSAGE_KINDS, "event", "trail"})
_encode = msgspec.json.encode


def without_payloads(columns: Sequence[Any]) -> tuple[Any, ...]:
    """The columns of calls or frames, with null for each that holds a part of a message."""
    return tuple(null().label(column.name) if column.name in _FROM_PAYLOADS else column for column in columns)


def call_views(rows: Sequence[Any]) -> list[Call]:
    views = [Call(*row) for row in rows]
    view: Any  # Its fields hold the columns' values until each is converted.
    for view in views:
        view.rpc_id = Raw(view.rpc_id) if view.rpc_id else NULL
        view.started_at = to_datetime(view.started_at)
        view.duration_ms = view.duration_ms and view.duration_ms / 1000
        view.first_byte_ms = view.first_byte_ms and view.first_byte_ms / 1000
    return views


def frame_views(connection: Connection, rows: Sequence[Any], preview: int | None = None) -> list[Frame]:
    """With `preview`, a longer payload is given as a string of its first bytes, and marked as truncated."""
    blobs = payloads.fetch(connection, {row[-1] for row in rows if row[-1]})
    views = []
    for *columns, blob_at, blob_id in rows:
        view: Any = Frame(*columns)
        payload, view.redacted, view.truncated = view.payload, bool(view.redacted), bool(view.truncated)
        if blob_id in blobs:
            payload = payloads.whole(
                payload, payloads.expand(blobs[blob_id], None if preview is None else preview + 1), blob_at
            )
        if payload and preview is not None and len(payload) > preview:
            payload, view.truncated = payload[:preview], True
        if payload is None:
            view.payload = NULL
        elif view.kind in _JSON_KINDS and not view.truncated and _is_strict_json(payload):
            view.payload = Raw(payload)
        else:
            view.payload = Raw(
                _encode(payload if isinstance(payload, str) else payload.decode(errors="backslashreplace"))
            )
        view.at = to_datetime(view.at)
        view.rpc_id = Raw(view.rpc_id) if view.rpc_id else NULL
        view.duration_ms = view.duration_ms and view.duration_ms / 1000
        views.append(view)
    return views


def _is_strict_json(message: str | bytes) -> bool:
    """A message with `NaN` cannot stand inside another JSON document."""
    return not has_non_finite(message.encode() if isinstance(message, str) else message)


def session_view(row: SessionRow) -> Session:
    ended, imported = row.ended_at, row.identity in (IMPORTED, FROM_FILE)
    if ended is None and (imported or (row.inferred and times.now() - row.last_at > IDLE_GAP)):
        ended = row.last_at
    return Session(
        **{name: getattr(row, name) for name in _COPIED},
        verified=row.identity in VERIFIED,
        imported=imported,
        started_at=to_datetime(row.started_at),
        last_at=to_datetime(row.last_at),
        ended_at=None if ended is None else to_datetime(ended),
    )


def session_detail(row: SessionRow) -> SessionDetail:
    return SessionDetail(
        **msgspec.structs.asdict(session_view(row)),
        client_version=row.client_version,
        server_name=row.server_name,
        server_version=row.server_version,
        client_capabilities=Raw(row.client_capabilities or "null"),
        server_capabilities=Raw(row.server_capabilities or "null"),
        address=row.address,
        target=row.target,
        command=msgspec.json.decode(row.command) if row.command else None,
        cwd=row.cwd,
        host_pid=row.host_pid,
    )
