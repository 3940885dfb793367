"""The calls that wait for approval. What an approver sees is read from the call's own frames."""

from contextlib import suppress
from datetime import datetime
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct
from sqlalchemy import Connection, and_, select

from mcp_audit.base import times
from mcp_audit.protocol import messages
from mcp_audit.protocol.approvals import request_digest
from mcp_audit.record.approvals.stage import ApprovalRow
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.schema import approvals, calls, frames

_NOT_SHOWN: Final = "The record does not hold this request as it was sent, so it cannot be approved."


class Approval(Struct):
    """A call that waits for a person."""

    id: str
    call_id: int
    session_id: str
    caller: str | None
    server: str
    method: str
    tool: str | None
    arguments: Raw
    """Redacted, and whole. Null if there are none."""
    other_params: Raw
    """What else the request's `params` hold, apart from `_meta`. Null if nothing."""
    rule: str | None
    reason: str | None
    requested_at: datetime
    expires_at: datetime
    client_waiting: bool
    """If not, an approval serves one identical retry."""
    problem: str | None
    """Why it cannot be approved, as when its request has been erased."""

    def sections(self) -> list[tuple[str, str]]:
        """The titles and indented JSON of what would be sent."""
        parts = {"Arguments": bytes(self.arguments), "Other parameters": bytes(self.other_params)}
        return [(title, msgspec.json.format(text).decode()) for title, text in parts.items() if text != b"null"]

    def facts(self) -> list[tuple[str, str | None]]:
        return [
            ("Approval", self.id),
            ("Caller", self.caller),
            ("Server", self.server),
            ("Tool", self.tool) if self.tool else ("Method", self.method),
            ("Reason", self.reason),
            ("Expires", f"{self.expires_at:%Y-%m-%d %H:%M:%S} UTC"),
            ("Client", "is waiting" if self.client_waiting else "has left; an approval serves one identical retry"),
            ("Problem", self.problem),
        ]


def is_open() -> sql.Condition:
    return and_(approvals.c.status == "open", approvals.c.expires_at > times.now())


def open_rows(connection: Connection, record: Queries) -> list[ApprovalRow]:
    """Those in the reader's scope, the oldest first."""
    in_scope = approvals.c.call_id == calls.c.id, record.calls_in_scope(connection)
    rows = connection.execute(select(approvals).where(is_open(), *in_scope).order_by(approvals.c.frame_id))
    return [ApprovalRow(*row) for row in rows]


async def waiting(record: Queries) -> list[Approval]:
    """The oldest first."""

    def read(connection: Connection) -> list[Approval]:
        return [shown for row in open_rows(connection, record) if (shown := view(connection, row))]

    return await record.database.read(read)


async def count_waiting(record: Queries) -> int:
    return len(await record.database.read(open_rows, record))


def view(connection: Connection, row: ApprovalRow) -> Approval | None:
    """None if its call has been deleted."""
    if not (call := connection.execute(select(calls).where(calls.c.id == row.call_id)).first()):
        return None
    request, event = _request(connection, row), event_of(connection, row)
    params = messages.members(messages.pick(request or b"{}", "params")[0])
    arguments = params.pop("arguments", Raw(b"null"))
    params.pop("_meta", None)
    if bytes(params.get("name", b"")) == msgspec.json.encode(call.tool or ""):
        del params["name"]
    return Approval(
        *(row.id, call.id, call.session_id, call.caller, call.server, call.method, call.tool),
        arguments=arguments,
        other_params=Raw(msgspec.json.encode(params or None)),
        rule=event.get("rule"),
        reason=event.get("reason"),
        requested_at=times.to_datetime(call.started_at),
        expires_at=times.to_datetime(row.expires_at),
        client_waiting=row.holder is not None,
        problem=None if request else _NOT_SHOWN,
    )


def event_of(connection: Connection, row: ApprovalRow) -> dict[str, Any]:
    """Empty if its payload has been erased."""
    payload = connection.scalar(select(frames.c.payload).where(frames.c.id == row.frame_id))
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(payload or "", type=dict[str, Any])
    return {}


def _request(connection: Connection, row: ApprovalRow) -> bytes | None:
    """Only if it is the very request that is held: a client may give two requests one id."""
    asked = frames.c.call_id == row.call_id, frames.c.kind == "req", frames.c.id < row.frame_id
    frame_id = connection.scalar(select(frames.c.id).where(*asked).order_by(frames.c.id.desc()).limit(1))
    request = payloads.stored_payload(connection, frame_id) if frame_id else b""
    with suppress(msgspec.DecodeError):
        if request.lstrip().startswith(b"{") and request_digest(request) == row.request_digest:
            return request
    return None
