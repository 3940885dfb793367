"""A replay's options, and its plan and outcome as the interfaces show them, with secrets redacted."""

from typing import Literal

from msgspec import Struct

from mcp_audit.protocol.constants import Status
from mcp_audit.protocol.difference import Change


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    target: str | None = None
    """A URL, or the name of a configured server."""
    set: tuple[str, ...] = ()
    """Edits of a call's arguments, each as `PATH=VALUE`."""
    secrets: dict[str, str] = {}
    """The value for each redaction marker, by its fingerprint."""
    headers: dict[str, str] = {}
    ignore: tuple[str, ...] = ()
    timeout: float | None = None
    """Seconds to wait for each answer."""


class ReplayStep(Struct):
    call_id: int
    method: str
    name: str | None
    """The tool, prompt or resource."""
    params: str
    """JSON text of what will be sent, without `_meta`."""
    answers: list[str]
    """The recorded answers that are sent if the server repeats its questions."""


class Missing(Struct):
    what: str
    remedy: str
    fingerprint: str | None = None
    """Set if a value under this key in `secrets` supplies it."""


class Plan(Struct):
    """What a replay will send, and where. It can run only if nothing is missing."""

    id: str
    server: str
    transport: Literal["stdio", "http", "sse"]
    destination: str
    """A URL or a command line."""
    cwd: str | None
    protocol_version: str
    headers: list[str]
    """The names of the headers that are added."""
    steps: list[ReplayStep]
    notes: list[str]
    missing: list[Missing]
    digest: str
    """Changes if the session gains calls."""
    command_from_file: bool = False
    """A file chose the command. It runs only after a yes that was typed for it."""


class Side(Struct):
    call_id: int
    status: Status
    error: str | None
    duration_ms: float | None


class Pair(Struct):
    """One call in two runs. A side is null if that run did not make the call."""

    method: str
    name: str | None
    arguments: str
    before: Side | None
    after: Side | None
    differs: list[Literal["presence", "status", "result", "latency"]]
    changes: list[Change]
    notes: list[str]


class Outcome(Struct):
    id: str
    session_id: str | None
    """The session as which the replay was recorded."""
    differs: bool
    calls: list[Pair]
    stderr: list[str]
    notes: list[str]


class ToolChange(Struct):
    name: str
    kind: Literal["added", "removed", "changed"]
    changes: list[Change]


class SessionDiff(Struct):
    before: str
    after: str
    differs: bool
    tools: list[ToolChange]
    calls: list[Pair]
    """Only those that differ, or could not be compared in full."""
    same: int
    notes: list[str]
