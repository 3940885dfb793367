"""What a client is told in the server's place."""

from typing import Final

import msgspec

from mcp_audit.protocol import messages

PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
INTERNAL_ERROR: Final = -32603
HEADER_MISMATCH: Final = -32020
# Ours lie outside -32768..-32000, which JSON-RPC and MCP keep for themselves.
DENIED: Final = -31010
RATE_LIMITED: Final = -31011

LARGEST_BATCH: Final = 1000

_STATUS_WITHOUT_ANSWER: Final = {DENIED: 403, RATE_LIMITED: 429, INTERNAL_ERROR: 403}
_NULL: Final = msgspec.Raw(b"null")


class Refusal(msgspec.Struct, frozen=True):
    http_status: int
    """200 for a request that a rule or limit stopped: only then does every client read the error and carry on."""
    reason: str
    body: bytes
    """The JSON-RPC answer, on one line. Empty if nothing that was refused takes an answer."""
    retry_after: int | None = None
    """Whole seconds."""
    is_cancelled: bool = False
    """The client has withdrawn the request, so nothing may answer it."""


def refuse(request: bytes, code: int, reason: str, retry_after: int | None = None) -> Refusal:
    """Answer each request in `request`, or the whole with a null id if it holds no message."""
    error: dict[str, object] = {"code": code, "message": reason}
    if retry_after is not None:
        error["data"] = {"retryAfterSeconds": retry_after}
    found = [message for _, message in messages.split(request, LARGEST_BATCH + 1) if message]
    ids = [_echoed(message.id) for message in found if message.kind in ("req", "invalid")] if found else [_NULL]
    answers = [{"jsonrpc": "2.0", "id": rpc_id, "error": error} for rpc_id in ids]
    body = msgspec.json.encode(answers if found and messages.is_batch(request) else answers[0]) if answers else b""
    status = _STATUS_WITHOUT_ANSWER.get(code, 400)
    return Refusal(200 if body and status != 400 else status, reason, body, retry_after)


def unreadable_reason(cause: str) -> str:
    """`cause` follows "because", as in "its encoding is unknown"."""
    return f"mcp-audit has rules to apply, and refused the message because {cause}."


def refuse_unreadable(request: bytes, cause: str) -> Refusal:
    """For a request that the steps cannot be shown."""
    return refuse(request, INVALID_REQUEST, unreadable_reason(cause))


def error_response(rpc_id: msgspec.Raw, code: int, reason: str) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", "id": _echoed(rpc_id), "error": {"code": code, "message": reason}})


def _echoed(rpc_id: msgspec.Raw) -> msgspec.Raw:
    text = bytes(rpc_id).decode(errors="replace").encode()
    return msgspec.Raw(text) if text and text[0] in b'"-0123456789' else _NULL
