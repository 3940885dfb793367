"""The keys by which a later request is tied to an earlier call."""

import re
from contextlib import suppress

import msgspec

from mcp_audit.base import times
from mcp_audit.protocol.headers import header
from mcp_audit.protocol.jsontext import UNREADABLE
from mcp_audit.protocol.messages import Message, Params, Result
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.protocol.rows import CallRow, SessionRow

INPUT_WAIT = 30 * times.MINUTE
TASK_WAIT = times.DAY
RESUME_WAIT = 5 * times.MINUTE
CANCEL_WAIT = times.SECOND
LATE_FRAME_WAIT = 5 * times.MINUTE
"""How long frames may still join a call that has ended: a late answer, or the fetching of a task's result."""

_MOST_VALUES = 100_000
"""Arguments with more values are compared as they were sent, since decoding takes many times their size."""
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")


def arguments_key(params: Params) -> str:
    """Equal for equal arguments, however they are ordered and spaced."""
    arguments = bytes(params.arguments)
    if sum(map(arguments.count, b",[{")) <= _MOST_VALUES:
        with suppress(*UNREADABLE):
            arguments = msgspec.json.encode(msgspec.json.decode(arguments), order="sorted")
    return digest(arguments)


def round_key_of_result(call: CallRow, arguments: str | None, result: Result) -> str:
    subject = call.tool or call.subject
    return _round(call.session_id, call.method, subject, arguments, result.request_state, result.input_requests)


def round_key_of_request(session: SessionRow, message: Message, subject: str | None) -> str:
    params = message.params
    return _round(
        session.id, message.method, subject, arguments_key(params), params.request_state, params.input_responses
    )


def _round(
    session_id: str, method: str | None, subject: str | None, arguments: str | None, state: str | None, keys: object
) -> str:
    if state is not None:
        return digest("state", session_id, method, subject, arguments, state)
    return digest("keys", session_id, method, subject, arguments, sorted(keys) if isinstance(keys, dict) else [])


def task(session: SessionRow, task_id: str) -> str:
    """A task outlives an inferred session's idle gap."""
    return digest("task", (session.server, session.caller) if session.inferred else session.id, task_id)


def trace_id(traceparent: str) -> str | None:
    found = _TRACEPARENT.match(traceparent)
    return found[1] if found else None


def trace_id_in(head: str) -> str | None:
    return trace_id(header(head, "traceparent") or "")
