"""What an answer means for the call that it answers."""

from typing import Final

from mcp_audit.protocol.constants import Status
from mcp_audit.protocol.messages import NO_ERROR, Failure, Message, Params, Part, Result, elements, part

Outcome = tuple[Status, str | None]
"""A final status, and the error's text."""

OK: Final[Outcome] = ("ok", None)
UNSUPPORTED: Final[Outcome] = ("unsupported", None)
_REAL_FAILURES: Final = ("-32020", "-32021", "-32603")
"""Of `server/discover`: the errors that only a 2026-07-28 server gives, and an internal error."""
_NOT_UNDERSTOOD: Final = (400, 404, 405, 406, 415, 422)
_BLOCKS_READ: Final = 100
"""How many content blocks of a failed result are searched for its text."""


class _Content(Part, frozen=True):
    text: str | None = None


def of_response(message: Message) -> Outcome:
    if message.error is not NO_ERROR:
        return _of_error(message.error)
    return _of_result(message.result)


def of_task(task: Params | Result) -> Outcome | None:
    """The outcome in a task's state, or None while it runs."""
    if task.status == "completed":
        return _of_result(part(task.result, Result))
    if task.status == "failed":
        return _of_error(part(task.error, Failure)) if task.error else ("tool_error", task.status_message)
    return ("cancelled", task.status_message) if task.status == "cancelled" else None


def of_probe(result: Outcome, http_status: int | None) -> Outcome:
    """A client learns a server's era by sending `server/discover`. An older server's refusal is no failure."""
    status, error = result
    if status == "rpc_error" and (error or "").partition(":")[0] not in _REAL_FAILURES:
        refused = http_status in (None, 200, 202, *_NOT_UNDERSTOOD)
    else:
        refused = status == "http_error" and http_status in _NOT_UNDERSTOOD
    return UNSUPPORTED if refused else result


def _of_error(error: Failure) -> Outcome:
    return "rpc_error", ": ".join(str(piece) for piece in (error.code, error.message) if piece is not None) or None


def _of_result(result: Result) -> Outcome:
    if not result.is_error:
        return OK
    if text := result.only_text:
        return "tool_error", part(b'{"text":%b}' % text, _Content).text or None
    blocks = (part(block, _Content) for block in elements(result.content, _BLOCKS_READ))
    return "tool_error", next((block.text for block in blocks if block.text), None)
