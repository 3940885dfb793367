"""What `inspect` and `call` report."""

from msgspec import Raw, Struct

from mcp_audit.base import tokens
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.jsontext import has_non_finite


class Cost(Struct):
    bytes: int
    """Of the compact JSON, in UTF-8."""
    tokens_estimate: int


class Entry(Cost):
    """A tool, prompt, resource or resource template."""

    name: str
    definition: Raw


class Remark(Struct):
    """A finding of this connection."""

    kind: str
    rule: str
    tool: str | None
    message: str
    diff: list[str]


class Inspection(Struct):
    server: str
    """Its name in the record."""
    session_id: str | None
    server_name: str | None
    server_version: str | None
    protocol_version: str
    transport: str
    capabilities: Raw
    instructions: str | None
    tools: list[Entry]
    prompts: list[Entry]
    resources: list[Entry]
    resource_templates: list[Entry]
    totals: dict[str, Cost]
    """Of the instructions, and of each list."""
    findings: list[Remark]
    errors: list[str]
    """Why a list is missing or incomplete."""


class CallOutcome(Struct):
    call_id: int | None
    session_id: str | None
    status: str
    duration_ms: float | None
    result: Raw | None
    error: Raw | None
    bytes: int
    tokens_estimate: int
    """Of the result or error, without images, audio and blobs."""
    unanswered: list[str]
    """The server's questions that were cancelled."""


def cost_of(text: str) -> Cost:
    return Cost(len(text.encode(errors="replace")), tokens.in_text(text))


def as_json(value: object) -> Raw:
    """Numbers stay as they were sent. A value with `NaN` is not JSON, so it is given as a string, as in the API."""
    text = dump(value)
    return Raw(dump(text) if has_non_finite(text.encode()) else text)
