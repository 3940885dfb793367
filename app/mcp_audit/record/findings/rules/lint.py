"""Advice to authors: what MCP allows, but clients refuse, cut or will drop. `tools/lint.py` reads definitions."""

from collections.abc import Iterator
from typing import Final

import msgspec
from msgspec import Raw

from mcp_audit.protocol.jsontext import UNREADABLE
from mcp_audit.protocol.messages import Result, parse
from mcp_audit.record.findings.rules.base import Fault, of_kind
from mcp_audit.record.findings.rules.envelope import keys_among

OF_DEFINITIONS: Final = {
    "name-characters": "A tool's name has only ASCII letters, digits, _ and -.",
    "name-length": "A tool's name has at most 64 characters.",
    "duplicate-name": "Each tool of a server has a name of its own.",
    "missing-description": "A tool has a description.",
    "untyped-property": "Each property of an inputSchema has a type.",
    "dangling-ref": "Each $ref points at a schema that exists.",
    "external-ref": "Each $ref stays within its own schema.",
    "refused-schema": "An inputSchema has no construct that well-known clients refuse.",
    "large-definition": "A tool's definition is small enough to reach the model whole.",
}
RULES: Final = of_kind(
    "lint",
    OF_DEFINITIONS
    | {
        "large-list": "A server's tools leave room in the model's context.",
        "large-result": "A result is small enough to reach the model whole.",
        "deprecated-feature": "No feature that 2026-07-28 deprecates is used.",
    },
)

LARGEST_LIST: Final = 100_000
LARGE_LIST: Final[Fault] = (
    "large-list",
    "The tool list is over 100 kB, which is about 25,000 tokens. A client that loads every tool spends them before "
    "the conversation begins. Offer fewer tools, or let users choose sets of them.",
)
LARGEST_RESULT: Final = 50_000
LARGE_RESULT: Final[Fault] = (
    "large-result",
    "A result has over 50 kB of text. It fills the model's context, and by default Claude Code gives the model a file "
    "in its place. Return pages, a summary or a resource link.",
)


def _deprecation(feature: str, advice: str) -> Fault:
    return "deprecated-feature", f"2026-07-28 deprecates {feature}, so a later revision may remove it. {advice}"


_ROOTS: Final = _deprecation("the roots feature", "Take folders as tool arguments or as settings of the server.")
_LOGGING: Final = _deprecation("logging over MCP", "Log to stderr or through OpenTelemetry.")
DEPRECATED_METHODS: Final = {
    "roots/list": _ROOTS,
    "notifications/roots/list_changed": _ROOTS,
    "sampling/createMessage": _deprecation("sampling", "Have the server call a model's API itself."),
    "logging/setLevel": _LOGGING,
    "notifications/message": _LOGGING,
}


class _Block(msgspec.Struct, gc=False):
    text: Raw = Raw()
    resource: "_Block | None" = None


_decode_blocks: Final = msgspec.json.Decoder(list[_Block]).decode


def is_large(result: Result) -> bool:
    """Images, audio and blobs do not count: a model does not read them as text."""
    if len(result.structured_content) > LARGEST_RESULT:
        return True
    if text := result.only_text:
        return len(text) > LARGEST_RESULT
    try:
        return sum(len((block.resource or block).text) for block in _decode_blocks(result.content)) > LARGEST_RESULT
    except UNREADABLE:
        return False  # `result-shape` reports it.


def of_handshake(transport: str, result: Result) -> Iterator[Fault]:
    if transport == "sse":
        yield _deprecation("the HTTP+SSE transport", "Serve Streamable HTTP.")
    if keys_among(result.capabilities, "logging"):
        yield _deprecation("the capability logging", "Stop declaring it, and log to stderr or through OpenTelemetry.")


def of_input_requests(asked: dict[str, Raw]) -> list[Fault]:
    methods = {message.method for raw in asked.values() if (message := parse(bytes(raw)))}
    return [fault for method, fault in DEPRECATED_METHODS.items() if method in methods]
