"""A replay's options, and its plan and outcome as the interfaces show them, with secrets redacted."""

from typing import Literal

from msgspec import Struct

from mcp_audit.protocol.constants import Status
from mcp_audit.protocol.difference import Change

Reason = Literal["presence", "status", "arguments", "result", "questions", "latency", "unchecked"]
MaskKind = Literal["time", "uuid", "issued", "secret", "pattern"]


class Tolerance(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What may differ between two runs."""

    ignore: tuple[str, ...] = ()
    """Paths that are left out."""
    mask: tuple[str, ...] = ()
    """RE2 expressions for parts of text that may vary."""
    strict: bool = False
    """Whether current times, fresh UUIDs and issued values count as differences."""
    carry: tuple[str, ...] = ()
    """Names of arguments that hold values which the server issued, beyond those that are recognised."""


class Options(Tolerance, frozen=True, kw_only=True):
    target: str | None = None
    """A URL, or the name of a configured server."""
    set: tuple[str, ...] = ()
    """Edits of a call's arguments, each as `PATH=VALUE`."""
    secrets: dict[str, str] = {}
    """The value for each redaction marker, by its fingerprint."""
    headers: dict[str, str] = {}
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
    withheld_headers: list[str] = []
    """The original's headers that are not sent unless `headers` gives their values."""


class Side(Struct):
    call_id: int
    status: Status
    error: str | None
    duration_ms: float | None


class Masked(Struct, frozen=True):
    """Two values, or parts of text, that differ and count as equal."""

    path: str
    kind: MaskKind
    before: str
    after: str


class Pair(Struct):
    """One call in two runs. A side is null if that run did not make the call."""

    method: str
    name: str | None
    arguments: str
    before: Side | None
    after: Side | None
    differs: list[Reason]
    changes: list[Change]
    notes: list[str]
    masked: list[Masked] = []
    carried: list[Masked] = []
    """Values in the request that the server had issued anew."""
    recorded_as: str = ""
    """The call's name and arguments in the first run. Unlike `arguments`, it is the same in every replay."""


class Outcome(Struct):
    id: str
    session_id: str | None
    """The session as which the replay was recorded."""
    differs: bool
    """Also true if a call could not be compared."""
    calls: list[Pair]
    stderr: list[str]
    notes: list[str]
    needs_credentials: bool = False
    """The server answered a call with HTTP 401 or 403."""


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
    """Only those that differ, or have notes or masked values."""
    same: int
    notes: list[str]
    masked: list[Masked] = []
    """In the definitions of tools."""
    unchecked: bool = False
    """Nothing could be compared, or a tool list could not. `differs` is then true."""
