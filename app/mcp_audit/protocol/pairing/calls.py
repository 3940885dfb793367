"""Pairs messages into calls."""

from itertools import islice

from mcp_audit.protocol import group_sets, outcome
from mcp_audit.protocol.constants import FAILURES, OPPOSITE, REPLY_END, Direction
from mcp_audit.protocol.events import Verdict
from mcp_audit.protocol.messages import NO_ERROR, Message, Params
from mcp_audit.protocol.outcome import Outcome
from mcp_audit.protocol.pairing import handles
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.names import clean, clean_id
from mcp_audit.protocol.pairing.sessions import SessionTracker, learn_from_request, learn_from_response
from mcp_audit.protocol.pairing.state import Answer, Channel, ChannelKey, Handle, PendingRequest, State, other_type
from mcp_audit.protocol.rows import CallRow, FrameRow, SessionRow, Waiting

_TASK_METHODS = frozenset({"tasks/get", "tasks/result", "tasks/update", "tasks/cancel"})
_SUBSCRIPTION = "subscriptions/listen"
_PROBE = "server/discover"
_MOST_CANDIDATES = 16
"""How many open requests with one id are looked at to find the one that a response answers."""


class CallTracker:
    def __init__(self, state: State, sessions: SessionTracker) -> None:
        self._state = state
        self._sessions = sessions
        self._params: dict[int, Params] = {}

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._batch_members: dict[ChannelKey, dict[str, list[int]]] = {}
        self._held_frames: dict[int, FrameRow] = {}
        """The responses of this batch that wait for the end of their reply, by the frame of their request."""

    def hash_arguments(self, longer_than: int) -> None:
        """Those of open requests are needed if the server answers `input_required`. Only their hash can be stored."""
        unhashed, self._params = self._params, {}
        for frame_id, params in unhashed.items():
            if not (request := self._state.requests.get(frame_id)):
                continue
            if len(params.arguments) > longer_than:
                request.round_key = handles.arguments_key(params)
                self._state.changed(request)
            else:
                self._params[frame_id] = params

    def request(
        self, channel: Channel, session: SessionRow, frame: FrameRow, message: Message, direction: Direction
    ) -> None:
        method = frame.method = clean(message.method or "")
        frame.rpc_id = clean_id(message.id)
        key = self.handle_key(session, message)
        if not (key and self._continue_call(key, frame)):
            frame.call_id, key = self.start(channel, session, frame, direction, method, message).id, None
        self.add_pending(channel, frame, message, key if method in _TASK_METHODS else None)
        if direction == "c2s":
            learn_from_request(session, message)
            if message.params.meta.protocol_version:
                channel.stateless = True
            if channel.http_method:
                channel.requests.append(frame.id)
                if self._batch_members:
                    self._batch_members.pop((channel.run_id, channel.number), None)

    def add_pending(
        self, channel: Channel, frame: FrameRow, message: Message, task: str | None = None
    ) -> PendingRequest:
        """`frame` is a request that has its call. `task` is the key of the task that it polls."""
        assert frame.call_id and frame.session_id and frame.direction and frame.rpc_id and frame.method is not None
        meta, key = message.params.meta, (channel.run_id, channel.number)
        request = PendingRequest(
            frame.id, frame.call_id, frame.session_id, frame.direction, frame.rpc_id, frame.method, key
        )
        if task:
            request.polls_task, request.handle = True, task
        if meta.progress_token:
            request.progress_token = clean_id(meta.progress_token)
        self._state.add(request)
        if meta.protocol_version and frame.direction == "c2s":
            self._params[frame.id] = message.params
        return request

    def handle_key(self, session: SessionRow, message: Message) -> str | None:
        params = message.params
        has_inputs = params.raw_input_responses and params.input_responses is not None
        if params.request_state is not None or has_inputs or params.task_id:
            if message.method in _TASK_METHODS:
                return handles.task(session, params.task_id or "")
            if not params.task_id:
                subject = params.name or params.uri
                return handles.round_key_of_request(
                    session, message, subject and clean(subject, 200 if params.name else 2000)
                )
        return None

    def start(
        self,
        channel: Channel,
        session: SessionRow,
        frame: FrameRow,
        direction: Direction,
        method: str,
        message: Message,
    ) -> CallRow:
        batch, peer, params = self._batch, channel.peer, message.params
        batch.ids.call += 1
        caller = peer.caller and clean(peer.caller)
        call = CallRow(
            batch.ids.call,
            batch.node_id,
            session.id,
            session.server,
            caller,
            direction,
            method,
            frame.rpc_id,
            frame.at,
            frame.size,
        )
        if method == "tools/call":
            call.tool = clean(params.name) if params.name else None
        elif method == _SUBSCRIPTION:
            call.waiting = "subscription"
        else:
            call.subject = clean(params.name) if params.name else params.uri and clean(params.uri, 2000)
        if direction == "s2c":
            call.parent_id = channel.call_id
        if peer.groups or peer.token_groups:
            call.group_set, names = group_sets.row_of(peer.groups, peer.token_groups)
            batch.group_sets[call.group_set] = names
        traceparent = params.meta.traceparent
        call.trace_id = (traceparent and handles.trace_id(traceparent)) or peer.trace_id
        self._state.calls[call.id] = batch.calls[call.id] = call
        batch.opening_frames.append(frame.id)
        session.calls += 1
        return call

    def response(
        self,
        channel: Channel,
        session: SessionRow,
        frame: FrameRow,
        message: Message,
        direction: Direction,
        verdict: Verdict | None,
    ) -> None:
        rpc_id = frame.rpc_id = clean_id(message.id) if message.id else None
        result: Outcome = (verdict, message.error.message) if verdict else outcome.of_response(message)
        request = self.find_request(channel, session, OPPOSITE[direction], rpc_id, newest=verdict is not None)
        if request is None and direction == "s2c" and channel.http_method and message.error is not NO_ERROR:
            channel.failure = result
            request = self._state.requests.get(channel.requests[0]) if len(channel.requests) == 1 else None
        if request is None or (channel.answered and request.frame_id in channel.answered):
            return
        frame.method = request.method
        if direction == "s2c":
            learn_from_response(session, request.method, message)
        if call := self.attach(frame, request.call_id, channel):
            call.response_bytes += frame.size
            answer = self._read_answer(call, session, request, message, result)
            if channel.answered is not None and not verdict and request.channel == (channel.run_id, channel.number):
                self.hold(channel, request.frame_id, frame, answer)
                return
            self._apply(call, frame, answer, frame.at)
        self._state.remove(request)

    def hold(self, channel: Channel, request_frame: int, frame: FrameRow, answer: Answer) -> None:
        """Leave the call and its request open until the reply ends, since a call's status is sealed once it is set."""
        assert channel.answered is not None
        result, waiting, key = answer
        if result:
            frame.status, result = result[0], (result[0], result[1] and clean(result[1], 500))
        channel.answered[request_frame], self._held_frames[request_frame] = (result, waiting, key), frame

    def deliver(self, call_id: int, request_frame: int, answer: Answer, at: int) -> None:
        """The reply of a held answer has ended properly. If an earlier batch has sealed it, an event stands for it."""
        frame = self._held_frames.pop(request_frame, None)
        if (call := self._state.calls.get(call_id)) and (answer[0] or answer[1]):
            self._apply(call, frame or self.event(call, at, REPLY_END, {}), answer, at)
            if answer[0]:
                call.duration_us = max(0, at - call.started_at)

    def _read_answer(
        self, call: CallRow, session: SessionRow, request: PendingRequest, message: Message, ended: Outcome
    ) -> Answer:
        """An answer leaves its call open if it asks for input, starts a task or says that the task still runs."""
        result = message.result
        if request.polls_task:
            if request.method == "tasks/result" and ended[0] not in ("denied", "transport_error"):
                return ended, None, request.handle
            return outcome.of_task(result) if message.error is NO_ERROR else None, None, request.handle
        if ended is not outcome.OK:
            return ended, None, None
        if result.result_type == "input_required":
            params = self._params.get(request.frame_id)
            arguments = handles.arguments_key(params) if params else request.round_key
            return None, "input", handles.round_key_of_result(call, arguments, result)
        task = result if result.result_type == "task" else result.task
        if task is None or not task.task_id or not task.status:
            return ended, None, None
        is_whole = task is result and result.result
        return outcome.of_task(result) if is_whole else None, "task", handles.task(session, task.task_id)

    def _apply(self, call: CallRow, frame: FrameRow, answer: Answer, at: int) -> None:
        result, waiting, key = answer
        if waiting and key:
            self._wait(call, waiting, key, at + (handles.INPUT_WAIT if waiting == "input" else handles.TASK_WAIT))
        if result and key:
            self._finish_task(call, frame, result, self._state.handles.get(key))
        elif result:
            self.finish(call, frame, result)
            if call.method == "initialize" and result[0] == "ok":
                self._end_ignored_probes(call.session_id, at)

    def _end_ignored_probes(self, session_id: str, at: int) -> None:
        """Some older servers do not answer `server/discover` at all."""
        for call in self._state.calls_in_session(session_id):
            if call.method == _PROBE:
                self.end_unanswered(call.id, at, outcome.UNSUPPORTED)

    def find_request(
        self, channel: Channel, session: SessionRow, direction: Direction, rpc_id: str | None, newest: bool = False
    ) -> PendingRequest | None:
        """The request that a response answers: within its exchange first, then in the session if only one fits."""
        if rpc_id is None:
            return None
        if channel.requests and direction == "c2s":
            request = self._state.requests.get(channel.requests[0])
            if request and request.rpc_id == rpc_id and not channel.answered:
                return request
            if request := self._in_exchange(channel, rpc_id) or self._in_exchange(channel, other_type(rpc_id)):
                return request
            if not channel.named or rpc_id == "null":
                return None
        same_id = self._state.with_id(session.id, direction, rpc_id)
        found = list(islice(reversed(same_id.values()) if newest else same_id.values(), _MOST_CANDIDATES))
        if 1 < len(found) == len(same_id):
            found = [request for request in found if request.call_id in self._state.calls] or found
        return found[0] if len(found) == 1 or (found and session.transport != "http") else None

    def _in_exchange(self, channel: Channel, rpc_id: str) -> PendingRequest | None:
        """The first request of the exchange that has this id and no answer yet."""
        requests, key = self._state.requests, (channel.run_id, channel.number)
        if (members := self._batch_members.get(key)) is None:
            members = self._batch_members[key] = {}
            for frame_id in reversed(channel.requests):
                if request := requests.get(frame_id):
                    members.setdefault(request.rpc_id, []).append(frame_id)
        waiting = members.get(rpc_id, [])
        while waiting and (waiting[-1] not in requests or waiting[-1] in (channel.answered or ())):
            waiting.pop()
        return requests[waiting[-1]] if waiting else None

    def notification(
        self, channel: Channel, session: SessionRow, frame: FrameRow, message: Message, direction: Direction
    ) -> None:
        method, params = frame.method, message.params
        if method == "notifications/cancelled":
            self._cancelled(channel, session, frame, params, direction)
        elif params.task_id and (handle := self._state.handles.get(handles.task(session, params.task_id))):
            if (call := self.attach(frame, handle.call_ids[0], channel)) and (result := outcome.of_task(params)):
                self._finish_task(call, frame, result, handle)
        elif direction == "s2c" and channel.call_id:
            self.attach(frame, channel.call_id, channel)
        elif params.progress_token:
            found = self._state.with_token(session.id, OPPOSITE[direction], clean_id(params.progress_token))
            if len(found) == 1:
                self.attach(frame, next(iter(found.values())).call_id, channel)
        elif params.meta.subscription_id and (
            request := self.find_request(channel, session, "c2s", clean_id(params.meta.subscription_id))
        ):
            self.attach(frame, request.call_id, channel)

    def attach(self, frame: FrameRow, call_id: int, channel: Channel) -> CallRow | None:
        """Make `frame` part of a call. Gives the call if it is still pending."""
        frame.call_id = call_id
        if call := self._state.calls.get(call_id):
            self._batch.calls[call_id] = call
            if frame.direction != call.direction:
                in_exchange = channel.requests and frame.direction == "s2c"
                if in_exchange:
                    call.http_status = channel.http_status
                if call.first_byte_us is None and frame.direction:
                    call.first_byte_us = max(0, ((in_exchange and channel.replied_at) or frame.at) - call.started_at)
        return call

    def finish(self, call: CallRow, frame: FrameRow, result: Outcome) -> None:
        if call.method == _PROBE:
            result = outcome.of_probe(result, call.http_status)
        frame.call_id, call.end_frame_id = call.id, frame.id
        frame.status = call.status = result[0]
        call.error = result[1] and clean(result[1], 500)
        call.duration_us, call.waiting = max(0, frame.at - call.started_at), None
        self._state.remove_call(call)
        self._batch.calls[call.id] = call
        self._batch.finished.append(call)
        if call.status in FAILURES and (session := self._sessions.get(call.session_id)):
            session.errors += 1
            self._batch.sessions[session.id] = session

    def end_unanswered(self, call_id: int, at: int, result: Outcome, frame: FrameRow | None = None) -> None:
        """End a call that got no answer, with `frame` if that shows the cause, or else with a `call/end` event."""
        if call := self._state.calls.get(call_id):
            if frame is None or frame.call_id != call_id:
                frame = self.event(call, at, "call/end", {"status": result[0], "reason": result[1]})
            self.finish(call, frame, result)

    def set_rule(self, call: CallRow, at: int, rule: str) -> None:
        call.rule = clean(rule)
        if call.id not in self._batch.calls:  # Every change to a call needs a frame, which seals it.
            self.event(call, at, "call/decided", {"rule": call.rule})

    def event(self, call: CallRow, at: int, topic: str, data: object) -> FrameRow:
        frame = self._batch.add_event(at, topic, data, session_id=call.session_id)
        frame.call_id, self._batch.calls[call.id] = call.id, call
        return frame

    def _continue_call(self, key: str, frame: FrameRow) -> bool:
        """Give the request to the call that it continues, if there is just one."""
        handle = self._state.handles.get(key)
        if handle is None or len(handle.call_ids) > 1:
            return False
        frame.call_id, polls_task = handle.call_ids[0], frame.method in _TASK_METHODS
        if not polls_task:
            self._state.remove_handle(handle)
        if call := self._state.calls.get(frame.call_id):
            self._batch.calls[call.id] = call
            call.request_bytes += frame.size
            if polls_task:
                handle.expires_at = frame.at + handles.TASK_WAIT
                self._state.changed(handle)
            else:
                call.waiting = None
        return True

    def _wait(self, call: CallRow, waiting: Waiting, key: str, until: int) -> None:
        call.waiting = waiting
        handle = self._state.handles.setdefault(key, Handle(key, [], until))
        while handle.call_ids and handle.call_ids[-1] not in self._state.calls:
            handle.call_ids.pop()
        handle.call_ids.append(call.id)
        handle.expires_at = until
        self._state.changed(handle)

    def _finish_task(self, call: CallRow, frame: FrameRow, result: Outcome, handle: Handle | None) -> None:
        self.finish(call, frame, result)
        if handle:
            handle.expires_at = frame.at + handles.LATE_FRAME_WAIT
            self._state.changed(handle)

    def _cancelled(
        self, channel: Channel, session: SessionRow, frame: FrameRow, params: Params, direction: Direction
    ) -> None:
        rpc_id = clean_id(params.request_id) if params.request_id else None
        request = self.find_request(channel, session, direction, rpc_id)
        if request is None and direction == "s2c":  # A server may end a subscription.
            request = self.find_request(channel, session, "c2s", rpc_id)
            request = request if request and request.method == _SUBSCRIPTION else None
        if request is None:
            return
        request.expires_at = frame.at + handles.LATE_FRAME_WAIT
        self._state.changed(request)
        if (call := self.attach(frame, request.call_id, channel)) and not request.polls_task:
            self.finish(call, frame, ("cancelled", params.reason))
