"""Rows as the indexer makes them. Fields stand in the order of the tables' columns."""

from collections import Counter
from typing import Final, Literal

from msgspec import Struct

from mcp_audit.base import times
from mcp_audit.protocol.constants import Direction, Kind, Status

IDLE_GAP: Final = 30 * times.MINUTE
"""An inferred session ends after so long without traffic."""
VERIFIED: Final = frozenset({"key", "jwt", "header", "user"})
"""The ways of establishing a caller that the caller cannot fake."""
IMPORTED: Final = "imported"
"""The identity of an imported session. This recorder saw neither its traffic nor its caller."""
FROM_FILE: Final = "file"
"""The identity of the sessions in a temporary record, which holds nothing but files."""
INLINE_LIMIT: Final = 8192
"""A longer payload is stored as a blob."""
LIST_LIMIT: Final = 1024
"""A longer answer to a `*/list` request is stored apart from its envelope, so that repeats under new ids share it."""

Counts = Counter[tuple[str, tuple[str, ...]]]
"""Amounts by metric and label values."""
Waiting = Literal["input", "task", "resume", "subscription"]
"""What a pending call waits for. A subscription stays pending for as long as it lasts."""


class SessionRow(Struct, gc=False):
    id: str
    node_id: int
    key: str | None
    server: str
    transport: str
    inferred: bool
    started_at: int
    last_at: int
    caller: str | None = None
    identity: str | None = None
    address: str | None = None
    target: str | None = None
    command: str | None = None
    cwd: str | None = None
    host_pid: int | None = None
    filter: str | None = None
    replay_of: str | None = None
    trace_id: str | None = None
    ended_at: int | None = None
    calls: int = 0
    errors: int = 0
    protocol_version: str | None = None
    client: str | None = None
    client_version: str | None = None
    server_name: str | None = None
    server_version: str | None = None
    client_capabilities: str | None = None
    server_capabilities: str | None = None


class CallRow(Struct, gc=False):
    """A call's row changes only when one of its frames is stored."""

    id: int
    node_id: int
    session_id: str
    server: str
    caller: str | None
    direction: Direction
    method: str
    rpc_id: str | None
    started_at: int
    request_bytes: int
    tool: str | None = None
    subject: str | None = None
    parent_id: int | None = None
    trace_id: str | None = None
    status: Status = "pending"
    waiting: Waiting | None = None
    http_status: int | None = None
    error: str | None = None
    duration_us: int | None = None
    first_byte_us: int | None = None
    response_bytes: int = 0
    end_frame_id: int | None = None
    rule: str | None = None
    group_set: int | None = None


class FrameRow(Struct, gc=False):
    """Once stored, a frame changes only by erasure."""

    id: int
    node_id: int
    run_id: int | None
    session_id: str | None
    exchange_id: int | None
    at: int
    direction: Direction | None
    kind: Kind
    size: int = 0
    redacted: bool = False
    truncated: bool = False
    event_id: str | None = None
    http_status: int | None = None
    call_id: int | None = None
    method: str | None = None
    rpc_id: str | None = None
    status: Status | None = None
    """Set on the frame that ends a call, and on a refused or failed one outside any call."""
    blob_id: int | None = None
    blob_at: int | None = None
    """Where in `payload` the blob belongs, if it holds only a part of the message."""
    seal: bytes | None = None
    head: str | None = None
    """The HTTP request line or status, and the headers."""
    payload: str | bytes | None = None
    """Holds bytes only until they move to a blob."""


class RunRow(Struct):
    id: int
    node_id: int
    name: str
    segment: int = 0
    position: int = 0
    missed: int = 0
    """How many frames passed unrecorded."""
    stopped: bool = False
    finished: bool = False
