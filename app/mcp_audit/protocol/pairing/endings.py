"""Ends the calls that are still pending when their exchange or session ends, or their deadline passes."""

from http import HTTPStatus

from mcp_audit.protocol.constants import Status
from mcp_audit.protocol.events import Ending
from mcp_audit.protocol.outcome import Outcome
from mcp_audit.protocol.pairing import handles
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.protocol.pairing.state import Channel, Handle, PendingRequest, State
from mcp_audit.protocol.rows import FrameRow, SessionRow

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def failure_of(channel: Channel, ending: Ending, detail: str | None) -> Outcome | None:
    """How the exchange itself went wrong, if it did."""
    if channel.failure:
        return channel.failure
    if (channel.http_status or 0) >= 300:
        return "http_error", f"HTTP {channel.http_status} {_PHRASES.get(channel.http_status or 0, '')}".rstrip()
    return ("transport_error", detail or "The connection broke.") if ending == "broken" else None


_NOT_CONTINUED = "The server asked for input, and no retry with its requestState and the same arguments followed."


class CallEnder:
    def __init__(self, state: State, calls: CallTracker) -> None:
        self._state = state
        self._calls = calls

    def json_reply(self, channel: Channel, at: int, is_whole: bool) -> None:
        """The answers of a JSON reply that came in parts count only if its client could read all of it."""
        if channel.has_junk or not is_whole:
            channel.failure = None
            return
        for frame_id, answer in (channel.answered or {}).items():
            if request := self._state.requests.get(frame_id):
                self._state.remove(request)
                self._calls.deliver(request.call_id, frame_id, answer, at)

    def exchange(self, channel: Channel, at: int, ending: Ending, detail: str | None, last: FrameRow | None) -> None:
        """`last` is the frame that shows how the exchange ended, if one does."""
        failure = failure_of(channel, ending, detail)
        for frame_id in channel.requests:
            if request := self._state.requests.get(frame_id):
                self._unanswered(request, channel, at, ending, failure, last, detail)
        if channel.call_id and not channel.requests:
            call = self._state.calls.get(channel.call_id)
            if call and call.rpc_id is None:  # It stands for a request that held no readable message.
                self._calls.end_unanswered(call.id, at, failure or ("ok", None), last)

    def session(self, session: SessionRow, at: int, reason: str) -> None:
        session.ended_at = session.ended_at or at
        # A request whose own exchange is still open may yet be answered there.
        in_flight = set[int]()
        for request in self._state.requests_in_session(session.id):
            channel = self._state.channels.get(request.channel)
            if channel and channel.http_method and request.direction == "c2s":
                in_flight.add(request.call_id)
            else:
                self._state.remove(request)
        for call in self._state.calls_in_session(session.id):
            if call.id not in in_flight and call.rpc_id is not None:
                status: Status = "cancelled" if call.waiting == "subscription" else "unanswered"
                self._calls.end_unanswered(call.id, at, (status, _NOT_CONTINUED if call.waiting == "input" else reason))

    def stream(self, channel: Channel, at: int) -> None:
        """Set a deadline for the server's open requests on a stream that has ended."""
        for request in self._state.requests_by_server(channel):
            if not request.expires_at:
                request.expires_at, request.end_outcome = (
                    at + handles.RESUME_WAIT,
                    ("unanswered", "The client never answered."),
                )
                self._state.changed(request)

    def expire(self, item: PendingRequest | Handle) -> None:
        end_outcome = (
            item.end_outcome
            if isinstance(item, PendingRequest)
            else ("unanswered", "The client never came back for it.")
        )
        self.drop(item, item.expires_at or 0, end_outcome)

    def drop(self, item: PendingRequest | Handle, at: int, end_outcome: Outcome | None) -> None:
        """Stop waiting for an answer or a next round. The waiting calls end with `end_outcome`, if given."""
        if isinstance(item, PendingRequest):
            self._state.remove(item)
        else:
            self._state.remove_handle(item)
        if end_outcome:
            for call_id in [item.call_id] if isinstance(item, PendingRequest) else item.call_ids:
                self._calls.end_unanswered(call_id, at, end_outcome)

    def abandon(self, channel: Channel, at: int, reason: str) -> None:
        """Stop following a channel whose end will not be seen. Its session goes on."""
        state, key = self._state, (channel.run_id, channel.number)
        del state.channels[key]
        state.holding.pop(key, None)
        state.touched_channels.add(key)
        if channel.http_method:
            requests = [state.requests[frame_id] for frame_id in channel.requests if frame_id in state.requests]
        else:
            requests = [request for request in state.requests_in_session(channel.session_id) if request.channel == key]
        for request in requests:
            self.drop(request, at, None if request.polls_task else ("unanswered", reason))
        if channel.call_id and not channel.requests:
            self._calls.end_unanswered(channel.call_id, at, ("unanswered", reason))
        self.stream(channel, at)

    def _unanswered(
        self,
        request: PendingRequest,
        channel: Channel,
        at: int,
        ending: Ending,
        failure: Outcome | None,
        last: FrameRow | None,
        detail: str | None,
    ) -> None:
        refused = channel.failure or (channel.http_status or 0) >= 300
        if channel.http_status == 202 and channel.named and not refused:
            request.expires_at = request.expires_at or at + handles.TASK_WAIT
            request.end_outcome = (
                None if request.polls_task else ("unanswered", "The server accepted the request and never answered.")
            )
            self._state.changed(request)
            return  # Legacy SSE: the answer comes on the session's stream.
        end_outcome = failure or ("unanswered", detail or "The reply ended without an answer.")
        if ending == "client_left" and not refused:
            end_outcome = ("cancelled" if channel.stateless else "unanswered"), "The client disconnected."
        resumable = channel.resumable and channel.named and not refused
        if not resumable and not (ending == "client_left" and channel.named):
            self._state.remove(request)
            if not request.polls_task:
                self._calls.end_unanswered(request.call_id, at, end_outcome, last)
            return
        # A client that times out often disconnects just before it sends `notifications/cancelled`.
        request.expires_at = at + (handles.RESUME_WAIT if resumable else handles.CANCEL_WAIT)
        request.short_wait = not resumable
        request.end_outcome = None if request.polls_task else end_outcome
        self._state.changed(request)
        if resumable and request.end_outcome and (call := self._state.calls.get(request.call_id)):
            call.waiting = "resume"
            self._calls.event(call, at, "call/interrupted", {"reason": end_outcome[1]})


def session_end(channel: Channel, session: SessionRow, detail: str | None) -> str | None:
    """Why the end of this channel is the end of its session, if it is."""
    if not channel.http_method:
        return detail or "The server exited."
    if not channel.named or (channel.failure and channel.failure[0] == "denied"):
        return None
    status = channel.http_status or 0
    if session.transport == "sse":
        return detail or "The stream closed." if channel.http_method == "GET" else None
    if channel.http_method == "DELETE" and 200 <= status < 300:
        return "The client ended the session."
    unknown_method = channel.failure is not None and (channel.failure[1] or "").startswith("-32601")
    if status == 404 and channel.http_method != "GET" and not unknown_method:
        return "The server no longer knows the session."
    return None
