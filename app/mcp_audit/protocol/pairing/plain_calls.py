"""Pairs the commonest exchange with half the work: one tool call in a known session, answered in its own reply.

Nothing else needs to know of such a call while it is open, so its channel and request are kept out of `State`.
Before any other event is paired, `move_to_state` puts them there. Unless that event changes the call, its reply is
still paired here. The rows are the same either way, which a property test checks.
"""

from typing import Final

from msgspec import Struct

from mcp_audit.protocol import outcome
from mcp_audit.protocol.constants import Kind
from mcp_audit.protocol.events import Opened, Passed, Replied
from mcp_audit.protocol.messages import NO_RESULT, Message
from mcp_audit.protocol.pairing import handles
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.protocol.pairing.frames import fill
from mcp_audit.protocol.pairing.names import clean_id
from mcp_audit.protocol.pairing.parsing import HEAD_ONLY, ParsedEvent, head_text, is_json_reply
from mcp_audit.protocol.pairing.sessions import SessionTracker, learn_from_response
from mcp_audit.protocol.pairing.state import Channel, ChannelKey, PendingRequest, State
from mcp_audit.protocol.rows import IDLE_GAP, CallRow, FrameRow, SessionRow

_METHOD: Final = "tools/call"
_NOTIFICATIONS: Final = ("notifications/progress", "notifications/message")


class _OpenCall(Struct, gc=False):
    channel: Channel
    session: SessionRow
    call: CallRow
    frame: FrameRow
    message: Message
    request: PendingRequest | None = None
    """Set while `State` has it."""


class PlainCalls:
    def __init__(self, state: State, sessions: SessionTracker, calls: CallTracker) -> None:
        self._state, self._sessions, self._calls = state, sessions, calls
        self._open: dict[ChannelKey, _OpenCall] = {}
        self._moved: dict[ChannelKey, _OpenCall] = {}
        """Those that are in `State` by now."""

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    def take(self, parsed: ParsedEvent) -> bool:
        """Pair the event if it is part of a plain call. If not, it gives False, and may have moved the open calls."""
        event = parsed.event
        key = parsed.run_id, event.channel
        if type(event) is Opened:
            return self._request(parsed, event, key)
        plain = self._open.get(key) or self._unchanged_in_state(key)
        if not (plain and (type(event) is Replied or type(event) is Passed) and _is_plain(parsed, event, plain)):
            self.move_to_state()
            self._moved.pop(key, None)  # The rest of this exchange is left to the general code.
            return False
        self._reply(parsed, event, plain)
        if not event.end:
            return True
        if answered := plain.channel.answered:
            self._calls.deliver(plain.call.id, plain.frame.id, answered[plain.frame.id], event.at)
            if plain.request:
                self._state.remove(plain.request)
        if key in self._open:
            del self._open[key]
        else:
            self._state.close(self._moved.pop(key).channel)
        return True

    def _request(self, parsed: ParsedEvent, event: Opened, key: ChannelKey) -> bool:
        session, at = self._sessions.find(parsed.session_key or ()), event.at
        if not (session and session.protocol_version and 0 <= at - session.last_at <= IDLE_GAP):
            return False
        if len(parsed.pieces) != 1 or key in self._open or key in self._state.channels:
            return False
        [(data, message, body)] = parsed.pieces
        if not (message and message.method == _METHOD and message.id and data is body.data):
            return False
        params, head, batch = message.params, head_text(event.head), self._batch
        is_stateless = bool(params.meta.protocol_version)
        if params.request_state is not None or params.raw_input_responses or params.task_id:
            return False
        if head[:5] != "POST " or (is_stateless and session.client_capabilities is None):
            return False
        batch.ids.frame = number = batch.ids.frame + 1
        frame = FrameRow(number, batch.node_id, parsed.run_id, session.id, number, at, "c2s", "req", body.size)
        frame.method, frame.rpc_id, frame.head = _METHOD, clean_id(message.id), head
        is_named = event.session is not None
        channel = Channel(
            parsed.run_id, event.channel, event.peer, "POST", is_named, session.id, number, None, [number]
        )
        call = self._calls.start(channel, session, frame, "c2s", _METHOD, message)
        frame.call_id, channel.call_id, channel.stateless = call.id, call.id, is_stateless
        if "\ntraceparent: " in head:
            call.trace_id = call.trace_id or handles.trace_id_in(head)
        if event.secrets:
            batch.secrets.append((number, event.secrets))
        session.last_at, batch.sessions[session.id] = at, session
        fill(frame, data, body, batch)
        batch.frames.append(frame)
        batch.parsed.append(ParsedFrame(frame, data, message, session, channel, False, False, body.secrets))
        self._open[key] = _OpenCall(channel, session, call, frame, message)
        return True

    def _reply(self, parsed: ParsedEvent, event: Replied | Passed, plain: _OpenCall) -> None:
        """The head of the reply, its messages, or both."""
        at, head = event.at, None
        channel, session, call, batch = plain.channel, plain.session, plain.call, self._batch
        if type(event) is Replied:
            channel.http_status, channel.replied_at, head = 200, at, head_text(event.head)
            if not event.end and is_json_reply(head):
                channel.answered = {}
            if event.secrets:
                batch.secrets.append((batch.ids.frame + 1, event.secrets))
        elif event.end and not channel.answered:
            channel.answered = None
        if event.bodies and event.bodies[-1].event_id:
            channel.resumable = True
        if head or parsed.pieces:
            batch.sessions[session.id] = session
            if at > session.last_at:
                session.last_at = at
        for data, message, body in parsed.pieces or (HEAD_ONLY if head else ()):
            batch.ids.frame = number = batch.ids.frame + 1
            kind: Kind = "http" if message is None else "notif" if message.method else "resp"
            frame = FrameRow(
                number, batch.node_id, parsed.run_id, session.id, channel.exchange_id, at, "s2c", kind, body.size
            )
            frame.http_status, frame.call_id, frame.head = 200, call.id, head
            if head or call.id not in batch.calls:  # The reply may have begun in an earlier batch.
                self._calls.attach(frame, call.id, channel)
                channel.last_call_id, head = call.id, None
            if message and message.method:
                frame.method = message.method
            elif message:
                frame.method, frame.rpc_id, call.response_bytes = _METHOD, call.rpc_id, body.size
                learn_from_response(session, _METHOD, message)
                result = outcome.of_response(message)
                if channel.answered is not None:
                    self._calls.hold(channel, plain.frame.id, frame, (result, None, None))
                else:
                    self._calls.finish(call, frame, result)
                    if plain.request:
                        self._state.remove(plain.request)
                        plain.request = None
            fill(frame, data, body, batch)
            batch.frames.append(frame)
            batch.parsed.append(ParsedFrame(frame, data, message, session, channel, False, False, body.secrets))

    def move_to_state(self) -> None:
        for key, plain in self._open.items():
            self._state.channels[key], self._moved[key] = plain.channel, plain
            if plain.call.status == "pending":
                plain.request = self._calls.add_pending(plain.channel, plain.frame, plain.message)
        self._open.clear()

    def forget_moved(self) -> None:
        """Call it when the state is stored. The general code then pairs the rest of those calls."""
        self._moved.clear()

    def _unchanged_in_state(self, key: ChannelKey) -> _OpenCall | None:
        """A call that was moved there, unless other events have answered, cancelled or ended it."""
        if not (plain := self._moved.get(key)) or self._state.channels.get(key) is not plain.channel:
            return None
        if not (request := plain.request):
            return plain
        is_open = request.frame_id in self._state.requests and request.expires_at is None
        return plain if is_open and plain.call.status == "pending" else None


def _is_plain(parsed: ParsedEvent, event: Replied | Passed, plain: _OpenCall) -> bool:
    """Whether it holds only progress, logs and the final result, in that order, and does not end before the result."""
    if type(event) is Replied:
        is_in_turn = event.status == 200 and plain.channel.http_status is None and bool(event.head)
    else:
        is_in_turn = type(event) is Passed and event.direction == "s2c" and plain.channel.http_status == 200
    is_answered = True if plain.channel.answered else plain.call.status != "pending"
    for data, message, body in parsed.pieces:
        if is_answered or not (message and data is body.data):
            return False
        if message.method is None:
            result = message.result
            is_final = result is not NO_RESULT and result.result_type in (None, "complete") and not result.task
            if not (is_answered := is_final and message.id == plain.message.id):
                return False
        elif message.id or message.method not in _NOTIFICATIONS or message.params.task_id:
            return False
    return is_in_turn and not event.verdict and (is_answered or not event.end)
