"""From 2026-07-28 on, a client that retries a request with input sends back the server's `requestState` unchanged."""

from typing import Final

from mcp_audit.protocol.messages import Message
from mcp_audit.protocol.pairing.handles import arguments_key
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.record.findings.session_state import Round, SessionState

_MOST_RETRIED: Final = 32
_CHANGED: Final = "The client changed the requestState. It must send back the server's text exactly."
_DROPPED: Final = "The client dropped the requestState. It must send it back with its inputResponses."
_INVENTED: Final = "The client sent a requestState that the server had not issued. It must send none."


def round_of(request: Message, request_state: str | None) -> Round:
    params = request.params
    key = digest(request.method, params.name or params.uri, arguments_key(params))[:16]
    if request_state is None:
        return Round(key, None)
    return Round(key, digest(request_state)[:16], request_state.count("[redacted:"))


def fault(state: SessionState, request: Message) -> str | None:
    """Judges a retry, and closes the round that it answers."""
    sent = round_of(request, request.params.request_state)
    waiting = [each for each in state.open_rounds if each.request == sent.request]
    if sent in waiting:
        _close(state, sent)
        return None
    if not waiting:
        # It may be sent again after a lost answer, or stem from before the recording began.
        issued = {None, *(each.state for each in (*state.open_rounds, *state.retried_rounds))}
        return _INVENTED if sent.state not in issued and (state.from_start or state.discovered) else None
    if sent.state is None:
        return _DROPPED
    states = [each for each in waiting if each.state]
    if any(each.markers != sent.markers for each in states):
        return None  # Redaction treated the two differently, so what was sent may have been equal.
    return _CHANGED if states else _INVENTED


def _close(state: SessionState, answered: Round) -> None:
    state.open_rounds.remove(answered)
    state.retried_rounds = [*state.retried_rounds[1 - _MOST_RETRIED :], answered]
