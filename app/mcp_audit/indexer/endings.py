"""What becomes of calls that are still waiting when their exchange, their session or their time ends."""

from http import HTTPStatus

from mcp_audit.capture.events import Ending
from mcp_audit.indexer import handles
from mcp_audit.indexer.calls import Calls
from mcp_audit.indexer.state import Ask, Channel, State
from mcp_audit.protocol.outcome import Outcome
from mcp_audit.store.rows import FrameRow, SessionRow

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def failure_of(channel: Channel, ending: Ending, detail: str | None) -> Outcome | None:
    """How the exchange itself went wrong, if it did."""
    if channel.failure:
        return channel.failure
    if (channel.http_status or 0) >= 300:
        return "http_error", f"HTTP {channel.http_status} {_PHRASES.get(channel.http_status or 0, '')}".rstrip()
    return ("transport_error", detail or "The connection broke.") if ending == "broken" else None


class Endings:
    def __init__(self, state: State, calls: Calls) -> None:
        self._state = state
        self._calls = calls

    def exchange(self, channel: Channel, at: int, ending: Ending, detail: str | None, last: FrameRow | None) -> None:
        """`last` is the frame that shows how the exchange ended, if one does."""
        failure = failure_of(channel, ending, detail)
        for frame_id in channel.asks:
            if ask := self._state.asks.get(frame_id):
                self._unanswered(ask, channel, at, ending, failure, last)
        if channel.call_id and not channel.asks:
            call = self._state.calls.get(channel.call_id)
            if call and call.rpc_id is None:  # It stands for a request that held no readable message.
                self._calls.give_up(call.id, at, failure or ("ok", None), last)

    def session(self, session: SessionRow, at: int, reason: str) -> None:
        session.ended_at = session.ended_at or at
        # A request whose own exchange is still open may yet be answered there.
        in_flight = set[int]()
        for ask in [ask for ask in self._state.asks.values() if ask.session_id == session.id]:
            channel = self._state.channels.get(ask.channel)
            if channel and ask.frame_id in channel.asks:
                in_flight.add(ask.call_id)
            else:
                self._state.remove(ask)
        for call in [call for call in self._state.calls.values() if call.session_id == session.id]:
            if call.id not in in_flight and call.rpc_id is not None:
                status = "cancelled" if call.waiting == "subscription" else "unanswered"
                self._calls.give_up(call.id, at, (status, reason))  # type: ignore[arg-type]

    def stream(self, channel: Channel, at: int) -> None:
        """What the server asked on a stream that has ended may still be answered, but not for ever."""
        key = channel.run_id, channel.number
        for ask in self._state.asks.values():
            if ask.channel == key and ask.direction == "s2c" and not ask.expires_at:
                ask.expires_at, ask.fate = at + handles.RESUME_WAIT, ("unanswered", "The client never answered.")

    def expire(self, now: int) -> None:
        for ask in [ask for ask in self._state.asks.values() if ask.is_due(now)]:
            self._state.remove(ask)
            if ask.fate:
                self._calls.give_up(ask.call_id, ask.expires_at or now, ask.fate)
        for handle in [handle for handle in self._state.handles.values() if handle.expires_at <= now]:
            del self._state.handles[handle.key]
            for call_id in handle.call_ids:
                self._calls.give_up(call_id, handle.expires_at, ("unanswered", "The client never came back for it."))

    def _unanswered(
        self, ask: Ask, channel: Channel, at: int, ending: Ending, failure: Outcome | None, last: FrameRow | None
    ) -> None:
        refused = channel.failure or (channel.http_status or 0) >= 300
        if channel.http_status == 202 and channel.named and not refused:
            ask.expires_at = ask.expires_at or at + handles.TASK_WAIT
            ask.fate = None if ask.polls else ("unanswered", "The server accepted the request and never answered.")
            return  # Legacy SSE: the answer comes on the session's stream.
        fate = failure or ("unanswered", "The reply ended without an answer.")
        if ending == "client_left" and not refused:
            fate = ("cancelled" if channel.stateless else "unanswered"), "The client disconnected."
        resumable = channel.resumable and channel.named and not refused
        if not resumable and not (ending == "client_left" and channel.named):
            self._state.remove(ask)
            if not ask.polls:
                self._calls.give_up(ask.call_id, at, fate, last)
            return
        # A client that gives up often hangs up a moment before it says so.
        ask.expires_at = at + (handles.RESUME_WAIT if resumable else handles.CANCEL_WAIT)
        ask.brief = not resumable
        ask.fate = None if ask.polls else fate
        if resumable and ask.fate and (call := self._state.calls.get(ask.call_id)):
            call.waiting = "resume"
            self._calls.event(call, at, "call/interrupted", {"reason": fate[1]})


def session_end(channel: Channel, session: SessionRow, detail: str | None) -> str | None:
    """Why the end of this channel is the end of its session, if it is."""
    if not channel.verb:
        return detail or "The server exited."
    if not channel.named or (channel.failure and channel.failure[0] == "denied"):
        return None
    status = channel.http_status or 0
    if session.transport == "sse":
        return detail or "The stream closed." if channel.verb == "GET" else None
    if channel.verb == "DELETE" and 200 <= status < 300:
        return "The client ended the session."
    unknown_method = channel.failure is not None and (channel.failure[1] or "").startswith("-32601")
    return (
        "The server no longer knows the session."
        if status == 404 and channel.verb != "GET" and not unknown_method
        else None
    )
