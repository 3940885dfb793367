"""What every reader of a file gives: each session as the journal events that would have recorded it."""

from datetime import UTC, datetime
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.constants import FILE_ENDS, Kind, Status
from mcp_audit.protocol.events import Body, Ending, Event, Noted, Passed, Peer, Verdict
from mcp_audit.protocol.pairing.parsing import LATEST_TIME

ENDINGS: Final[dict[Status | None, Ending]] = {"transport_error": "broken", "cancelled": "client_left"}
"""How an exchange ended that left its call with this status."""
WITH_GAPS: Final = "what its recorder did not lose"
"""Given as the filter of an incomplete session, so that rules about the order of messages do not apply."""
NAMED: Final = "named"
"""Stands for the session id in a reader's events. Each capture gets an id of its own when it is stored."""

Milliseconds = Annotated[float, Meta(le=10**11)] | None


class Capture(Struct):
    """One session of a file. Its channels are numbered from 1."""

    source: str
    """The file's name."""
    peer: Peer
    events: list[Event]
    incomplete: bool = False
    """Its recorder lost frames that may have been this session's."""
    fingerprint_check: str | None = None
    utc_offset: int | None = None
    part: int = 0
    """Tells apart the exports that were joined into one file."""


class FileError(AuditError):
    """`place` is a line or an entry."""

    def __init__(self, source: str, place: str, problem: str) -> None:
        super().__init__(f"{source}, {place}: {problem}")


def microseconds(moment: datetime) -> int:
    """A time without a zone is in UTC. Raises ValueError for one that the record cannot hold."""
    at = times.from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    if not 0 <= at <= LATEST_TIME:
        raise ValueError(f"The time {moment.isoformat()} is impossible")
    return at


def verdict_of(status: Status | None) -> Verdict | None:
    """For the answer of a call with this status: whether its recorder wrote that in the server's place."""
    return status if status == "denied" or status == "transport_error" else None


def lacks_answer(status: Status | None, was_interrupted: bool) -> bool:
    """Whether a call got no answer that its client could use, even if the file holds one.

    `was_interrupted` says that the file has a cancellation or a `call/end` event for it.
    """
    return status in ("pending", "unanswered") or (was_interrupted and status in ENDINGS)


def reply_end(at: int, channel: int) -> Passed:
    """The proper end of a reply. After `Closed`, the answers in a JSON reply do not count."""
    return Passed(at, channel, "s2c", [], True)


def length(milliseconds: float | None) -> int:
    """In microseconds."""
    return round(max(milliseconds or 0, 0) * 1000)


def stand_in(kind: Kind, rpc_id: Raw, method: str | None, tool: str | None, status: Status | None) -> bytes:
    """The outline of a message that was cut or erased, so that it still pairs."""
    message: dict[str, object] = {"jsonrpc": "2.0"} if kind == "notif" else {"jsonrpc": "2.0", "id": rpc_id}
    if kind != "resp":
        message |= {"method": method, "params": {"name": tool} if tool else {}}
    elif status in ("rpc_error", "denied", "transport_error"):
        message["error"] = {}
    else:
        message["result"] = {"isError": status == "tool_error"}
    return msgspec.json.encode(message)


def recorded_kind(kind: Kind) -> Literal["stderr", "invalid", "http"] | None:
    """A frame that its recorder did not take for a message is none in a file either."""
    return kind if kind == "stderr" or kind == "invalid" or kind == "http" else None


def as_batch(members: list[Body]) -> Body:
    data = b"[%b]" % b",".join(each.data for each in members)
    return Body(data, len(data), any(each.redacted for each in members))


def session_end(at: int, peer: Peer) -> Noted:
    """Ends an HTTP session that has an id."""
    reason = b'{"reason":"%b"}' % FILE_ENDS.encode()
    return Noted(at, 0, "session/end", Body(reason, len(reason)), peer, NAMED, True)
