"""Frames as typed events: a timestamp, a direction, a type, data, and the server and caller."""

from typing import Any

from msgspec import Raw

from mcp_audit.features.exports.payloads import is_whole
from mcp_audit.protocol.constants import FAILURES, MESSAGE_KINDS, REPLY_END
from mcp_audit.protocol.jsontext import replace_lone_surrogates
from mcp_audit.protocol.messages import members
from mcp_audit.record.store.views import NULL, Frame, json_line

_TYPES = {
    "resources/list": "resource_list",
    "resources/templates/list": "resource_list",
    "resources/read": "resource_read",
    "prompts/list": "prompt_list",
    "prompts/get": "prompt_get",
}
_NOTHING = Raw(b"{}")
Event = tuple[str, dict[str, Any]]


def line(frame: Frame) -> bytes:
    """Nothing for a frame that is neither a message nor a fault, such as a line of stderr."""
    if frame.kind in MESSAGE_KINDS:
        kind, data = _of_message(frame)
    elif _is_fault(frame):
        kind, data = _error(frame, {"message": frame.payload, "kind": frame.kind, "httpStatus": frame.http_status})
    else:
        return b""
    if frame.truncated:
        data["truncated"] = True
    direction = "input" if frame.direction == "c2s" else "output"
    event = {"timestamp": frame.at, "direction": direction, "type": kind, "data": data}
    return json_line(event | {"server": frame.server, "caller": frame.caller})


def _is_fault(frame: Frame) -> bool:
    if frame.kind == "http":
        return frame.direction == "s2c" and (frame.http_status or 0) >= 400
    return frame.kind == "invalid" or (frame.kind == "event" and frame.status in FAILURES and frame.method != REPLY_END)


def _of_message(frame: Frame) -> Event:
    whole = is_whole(frame) and bytes(frame.payload).lstrip()[:1] == b"{"  # A message with NaN is held as a string.
    answer = frame.kind == "resp"
    if answer and whole and (error := _member(frame.payload, "error", NULL)) != NULL:
        return _error(frame, error)
    if answer and not whole and frame.status == "rpc_error":
        return _error(frame, frame.payload)
    name = "result" if answer else "params"
    body = _member(frame.payload, name, _NOTHING) if whole else frame.payload
    if frame.method != "tools/call":
        kind = _TYPES.get(frame.method or "", "server_response" if answer else "server_request")
        return kind, {"method": frame.method, name: body}
    if answer:
        return "tool_result", {"toolName": frame.tool, "result": body}
    return "tool_call", {"toolName": frame.tool, "params": _member(body, "arguments", _NOTHING) if whole else body}


def _error(frame: Frame, error: object) -> Event:
    return "error", {"method": frame.method, "toolName": frame.tool, "error": error}


def _member(raw: Raw, name: str, default: Raw) -> Raw:
    """As it was sent. The repair keeps every offset, so the member can be cut from the original text."""
    text = bytes(raw)
    if (value := members(mended := replace_lone_surrogates(text)).get(name)) is None:
        return default
    return value if mended == text else Raw(text[mended.index(value) :][: len(value)])
