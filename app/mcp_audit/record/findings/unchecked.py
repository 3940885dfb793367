"""Traffic that the gates could not look at. `check` fails for it, whenever it affects a gate that was asked for."""

from collections.abc import Collection

from sqlalchemy import Connection, and_, exists, false, func, or_, select, text

from mcp_audit.protocol.constants import MESSAGE_KINDS
from mcp_audit.record.store.health import SET_ASIDE
from mcp_audit.record.store.schema import calls, frames
from mcp_audit.record.store.schema.traffic import ODD_KIND
from mcp_audit.record.store.sql import Condition

IS_SET_ASIDE = frames.c.id.in_(select(frames.c.id).select_from(SET_ASIDE).correlate(None))
IS_LOSS = and_(
    frames.c.session_id.is_(None), frames.c.method.in_(("recorder/gap", "recorder/damage", "recorder/unpaired"))
)
"""The recorder's notes of traffic that it could not store as calls. It may have been any server's."""
_DEFINING = ("tools/list", "initialize", "server/discover")
_OF_DRIFT = ("check-failed", "list-unchecked")
_OF_CALLS = ("error", "pending", "max-duration", "forbid-tool")
_NOT_BY_RULES = {*_OF_CALLS, "invalid", "drift", "expect-tool", "traffic"}


def times_of_losses(connection: Connection) -> list[int]:
    """In order."""
    return sorted(connection.scalars(select(frames.c.at).where(text(ODD_KIND), frames.c.kind == "event", IS_LOSS)))


def rules_for(gates: Collection[str]) -> Collection[str] | None:
    """The `unchecked` rules that affect the gates; None for all."""
    if not _NOT_BY_RULES.issuperset(gates):
        return None
    return _OF_DRIFT if "drift" in gates else ()


def frames_for(gates: Collection[str]) -> Condition:
    """Cut and unreadable frames that affect the gates."""
    cut, unreadable = frames.c.truncated, frames.c.kind == "invalid"
    wanted: list[Condition] = [false()]
    if not _NOT_BY_RULES.issuperset(gates):
        wanted.append(and_(cut, frames.c.kind.in_((*MESSAGE_KINDS, "invalid"))))
    if "drift" in gates:
        call = calls.alias()
        defines = exists().where(call.c.id == frames.c.call_id, call.c.method.in_(_DEFINING))
        succeeded = func.coalesce(frames.c.http_status, 200) < 300
        wanted.append(and_(frames.c.direction == "s2c", or_(cut, unreadable), succeeded, defines))
    if "forbid-tool" in gates:
        call, reply = calls.alias(), frames.alias()
        nameless = exists().where(call.c.id == frames.c.call_id, call.c.method == "tools/call", call.c.tool.is_(None))
        refused = exists().where(reply.c.call_id == frames.c.call_id, reply.c.http_status.between(400, 499))
        # The server may have read what we could not, unless it was refused.
        may_have_run = and_(unreadable, frames.c.size > 0, frames.c.status.is_(None), ~refused)
        without_id = and_(frames.c.kind == "notif", frames.c.method == "tools/call", frames.c.status.is_(None))
        wanted.append(and_(frames.c.direction == "c2s", or_(may_have_run, without_id, and_(cut, nameless))))
    return or_(*wanted)
