"""What a rule is, and the rules of the checks that follow a session from frame to frame."""

from typing import Final

from msgspec import Struct

Fault = tuple[str, str]
"""A rule's name, and how it was broken."""


class Rule(Struct, frozen=True):
    name: str
    kind: str
    """Each kind is a filter of the findings list and a gate of `check`."""
    summary: str
    """What the rule asks for."""


class UncheckedError(Exception):
    """A check stopped at a limit. The message says which, and quotes no traffic."""


def of_kind(kind: str, summaries: dict[str, str]) -> list[Rule]:
    return [Rule(name, kind, summary) for name, summary in summaries.items()]


PROTOCOL: Final = {
    "not-a-message": "Everything on the wire is a JSON-RPC message in UTF-8.",
    "jsonrpc-version": 'Every message has "jsonrpc": "2.0".',
    "request-id": "A request's id is a string or an integer.",
    "reused-id": "A side uses each request id once in a session.",
    "notification-id": "A notification has no id.",
    "result-and-error": "A response has a result or an error, not both.",
    "error-shape": "An error has an integer code and a message.",
    "unknown-response": "A response answers an open request.",
    "batch": "There are no batches from 2025-06-18 on.",
    "progress-order": "Progress increases with each notification.",
    "progress-token": "Progress is reported only for an open request that asked for it.",
    "tool-definition": "A listed tool has the fields and types that its revision defines.",
    "header-annotation": "x-mcp-header is a distinct HTTP token on a string, integer or boolean property.",
    "output-schema": "A tool with an outputSchema returns structuredContent that meets it.",
    "initialize-first": "A session begins with initialize.",
    "initialized-missing": "The client sends notifications/initialized before further requests.",
    "undeclared-capability": "A side asks only for what the other has declared.",
    "missing-header": "A request carries the HTTP headers that its revision requires.",
    "header-mismatch": "Mcp-Method, Mcp-Name and MCP-Protocol-Version agree with the body.",
    "token-in-url": "An access token is never sent in the query string.",
    "accepted-status": "An accepted notification or response gets an empty 202.",
    "content-type": "A request is answered with JSON or an event stream.",
    "missing-meta": "A 2026-07-28 request declares its version and capabilities in _meta.",
    "result-type": "A 2026-07-28 result has a resultType.",
    "cache-fields": "A cacheable 2026-07-28 result has ttlMs and cacheScope.",
    "input-required": "input_required answers only the three methods that allow it, and says what is required.",
    "request-state": "A retry carries the requestState that the server issued, and no other.",
    "server-request": "A 2026-07-28 server sends no requests.",
    "unrequested-log": "A 2026-07-28 server logs only for a request that sets a log level.",
    "retired-code": "A 2026-07-28 server uses no retired or reserved error code.",
}

DRIFT: Final = {
    "tool-changed": "A tool's definition matches the baseline.",
    "tool-added": "Every listed tool is in the baseline.",
    "tool-removed": "Every tool in the baseline is still listed.",
    "instructions-changed": "The server's instructions match the baseline.",
}

UNCHECKED: Final = {
    "check-failed": "Every check runs to its end.",
    "list-unchecked": "A tool list is within the limits for comparing it.",
    "output-unchecked": "A result and its outputSchema are within the limits for validating it.",
    "session-unchecked": "A session has few enough open requests for the rules that follow them.",
}
