"""The objects that the API, the command line, the viewers and the library all show."""

import json
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from mcp_audit.base import text, tokens
from mcp_audit.protocol.constants import MESSAGE_KINDS, Direction, Kind, Status
from mcp_audit.protocol.jsontext import indented, one_line, replace_lone_surrogates
from mcp_audit.protocol.messages import members
from mcp_audit.protocol.rows import Waiting

T = TypeVar("T")

NULL = Raw(b"null")


class Page(Struct, Generic[T]):
    items: list[T]
    next_cursor: str | None = None


class Session(Struct):
    """One conversation."""

    id: str
    server: str
    transport: str
    protocol_version: str | None
    client: str | None
    caller: str | None
    identity: str | None
    verified: bool
    inferred: bool
    started_at: datetime
    last_at: datetime
    ended_at: datetime | None
    calls: int
    errors: int
    filter: str | None
    replay_of: str | None
    trace_id: str | None
    imported: bool
    """It came from a file."""


class SessionDetail(Session):
    client_version: str | None
    server_name: str | None
    server_version: str | None
    client_capabilities: Raw
    server_capabilities: Raw
    address: str | None
    target: str | None
    command: list[str] | None
    cwd: str | None
    host_pid: int | None


class Frame(Struct, gc=False):
    """One message, line of stderr or unreadable output. `tool`, `status` and `duration_ms` are those of its call."""

    id: int
    session_id: str | None
    call_id: int | None
    at: datetime
    direction: Direction | None
    kind: Kind
    method: str | None
    tool: str | None
    status: Status | None
    payload: Raw
    """A message as it was sent. Anything else is a string, also a cut message or one with `NaN`. Null if absent."""
    redacted: bool
    truncated: bool
    size: int
    rpc_id: Raw
    server: str | None
    caller: str | None
    duration_ms: float | None
    exchange_id: int | None
    http_status: int | None
    head: str | None
    """The redacted HTTP head that came with this frame: `POST /mcp` or `200`, then one header a line."""

    @property
    def data(self) -> Any:
        """The payload, decoded."""
        value = msgspec.json.decode(replace_lone_surrogates(bytes(self.payload)), strict=False)
        is_message = self.kind in MESSAGE_KINDS and not self.truncated
        return json.loads(value) if is_message and isinstance(value, str) else value

    def as_sent(self) -> bytes:
        """The payload's own bytes, whether or not they are JSON."""
        payload = bytes(self.payload)
        if payload[:1] == b'"':
            return msgspec.json.decode(replace_lone_surrogates(payload), type=str).encode()
        return b"" if payload == b"null" else payload

    def pretty(self) -> str:
        """The payload for people to read: JSON indented with every value as it was sent, or the plain text."""
        payload = bytes(self.payload)
        if payload[:1] == b'"' or payload == b"null":
            return self.as_sent().decode()
        return indented(payload)

    def gist(self) -> str:
        """The part of the payload that says most, for a line in a list."""
        message = members(self.payload)
        body = next((message[name] for name in ("params", "result", "error") if name in message), None)
        if body is None:
            whole = "" if "method" in message else self.as_sent().decode()
            return whole or ("" if message else (self.head or "").partition("\n")[0])
        fields = members(body)
        telling = next((fields[name] for name in ("arguments", "structuredContent", "content") if name in fields), body)
        return one_line(bytes(telling)).decode()


class Call(Struct, gc=False):
    """A request with its answer, including further rounds or the task that it became."""

    id: int
    session_id: str
    server: str
    caller: str | None
    method: str
    tool: str | None
    rpc_id: Raw
    status: Status
    http_status: int | None
    error: str | None
    started_at: datetime
    duration_ms: float | None
    first_byte_ms: float | None
    request_bytes: int
    response_bytes: int
    direction: Direction
    subject: str | None
    """The resource's URI or the prompt's name."""
    waiting: Waiting | None
    parent_id: int | None
    """The call during which the server asked this of the client."""
    trace_id: str | None
    rule: str | None
    """The rule that decided, if one did."""

    @property
    def prompt(self) -> str | None:
        return self.subject if self.method == "prompts/get" else None

    @property
    def uri(self) -> str | None:
        return None if self.prompt else self.subject

    @property
    def label(self) -> str:
        """What lists call it."""
        return self.tool or " ".join(filter(None, (self.method, self.prompt)))


class TextMatch(Struct):
    """The text that a search found, between what stands before and after it."""

    before: str
    text: str
    after: str


class MatchedCall(Call):
    match: TextMatch | None = None
    """Given by a search for text. Null if only the name of the tool or method matched."""


class MatchedFrame(Frame):
    match: TextMatch | None = None


class MatchedSession(Session):
    match: TextMatch | None = None


class CallDetail(Call):
    frames: list[Frame]
    response_tokens_estimate: int = 0

    def __post_init__(self) -> None:
        self.response_tokens_estimate = tokens.in_bytes(self.response_bytes)

    def common_facts(self) -> dict[str, object]:
        """The labelled values that `show` and the terminal viewer both end a call's summary with."""
        return {
            "Size": f"{text.size(self.request_bytes)} sent, {text.size(self.response_bytes)} received",
            "Est. tokens": f"{self.response_tokens_estimate:,} received" if self.response_bytes else None,
            "During call": self.parent_id,
            "Rule": self.rule,
            "Trace": self.trace_id,
        }


class Figures(Struct):
    calls: int
    errors: int
    pending: int
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    request_bytes: int
    response_bytes: int
    response_tokens_estimate: int


class ToolStats(Figures):
    """The figures of one group of calls. The fields that the calls are not grouped by are null."""

    server: str | None = None
    method: str | None = None
    tool: str | None = None
    definition_bytes: int | None = None
    caller: str | None = None
    client: str | None = None
    day: str | None = None
    month: str | None = None


class Stats(Struct):
    items: list[ToolStats]
    total: Figures
    statuses: dict[str, int]
    exact: bool
    """False when percentiles come from histograms. They are then within 4.5%; counts are always exact."""
    next_cursor: None = None
    by: tuple[str, ...] = ("server", "method", "tool")


class Point(Figures):
    start: datetime


class Timeline(Struct):
    step_seconds: int
    items: list[Point]


class Server(Figures):
    name: str
    tools: int
    last_call_at: datetime | None


def json_line(value: object) -> bytes:
    """An API object on one line."""
    return one_line(msgspec.json.encode(value)) + b"\n"
