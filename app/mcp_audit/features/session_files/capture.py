"""What every reader of a file gives: each session as the journal events that would have recorded it."""

from datetime import UTC, datetime
from typing import Final

from msgspec import Struct

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.events import Event, Peer
from mcp_audit.protocol.pairing.parsing import LATEST_TIME

FILE_ENDS: Final = "The file ends here."
NAMED: Final = "named"
"""Stands for the session id in a reader's events. Each capture gets an id of its own when it is stored."""


class Capture(Struct):
    """One session of a file. Its channels are numbered from 1."""

    source: str
    """The file's name."""
    peer: Peer
    events: list[Event]
    missing: int = 0
    """How many frames its recorder is known to have lost."""
    fingerprint_check: str | None = None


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


def head(start: str, headers: list[tuple[str, str]]) -> bytes:
    """An HTTP head as the record keeps it. Browsers join the values of a repeated header with line breaks."""
    lines = [f"{name.lower()}: {line}" for name, value in headers for line in value.splitlines() or [""]]
    return "\n".join(" ".join(line.splitlines()) for line in (start, *lines)).encode(errors="replace")
