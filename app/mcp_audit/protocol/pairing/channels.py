"""Follows each HTTP exchange and stdio process from its opening to its end."""

from mcp_audit.protocol.events import (
    CallNoted,
    Closed,
    Decided,
    Ending,
    Joined,
    Opened,
    Passed,
    Peer,
    Replaced,
    Replied,
)
from mcp_audit.protocol.headers import header
from mcp_audit.protocol.messages import Message
from mcp_audit.protocol.pairing import handles
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.protocol.pairing.endings import CallEnder, failure_of, session_end
from mcp_audit.protocol.pairing.frame_pairing import FramePairer
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.pairing.parsing import (
    HEAD_ONLY,
    FrameData,
    ParsedEvent,
    agent_of,
    head_text,
    http_method_of,
    is_json_reply,
    parse_event,
)
from mcp_audit.protocol.pairing.resumption import Resumption, resumes
from mcp_audit.protocol.pairing.sessions import SessionTracker, inferred_key, named_key
from mcp_audit.protocol.pairing.set_aside import SetAside
from mcp_audit.protocol.pairing.state import Channel, State
from mcp_audit.protocol.pairing.step_events import StepEvents
from mcp_audit.protocol.rows import FrameRow, SessionRow

UNKNOWN_PEER = Peer("unknown", "http")
_LARGEST_HELD = 2**16
_NO_MESSAGE = Message()
_ROUTINE = {"GET": (404, 405), "DELETE": (404, 405)}
"""Statuses that only say that a server does not offer this method. They are not failures."""


class ChannelTracker:
    def __init__(self, state: State, sessions: SessionTracker, calls: CallTracker, ender: CallEnder) -> None:
        self._state, self._sessions, self._calls, self._ender = state, sessions, calls, ender

    def begin(self, batch: Batch, resumption: Resumption, set_aside: SetAside) -> None:
        self._batch, self._set_aside = batch, set_aside
        self._frames = FramePairer(batch, self._sessions, self._calls, resumption)
        self._step_events = StepEvents(batch, self._state, self._calls)

    def abandon(self, channel: Channel, at: int, reason: str) -> None:
        if channel.held:
            self.release(channel)
        self._ender.abandon(channel, at, reason)

    def opened(self, parsed: ParsedEvent, event: Opened) -> None:
        peer, found, key, http_method = event.peer, parsed.pieces, (parsed.run_id, event.channel), http_method_of(event)
        if key in self._state.channels:
            self.abandon(self._state.channels[key], event.at, "The record has a gap.")
        is_named = not http_method or event.session is not None
        self._state.channels[key] = channel = Channel(parsed.run_id, event.channel, peer, http_method, is_named)
        if not http_method:
            channel.session_id = self._sessions.start(peer, event.at, None, inferred=False).id
            self._batch.add_event(event.at, "session/start", {"command": peer.command}, key[0], channel.session_id)
        elif found and (found[0][1] or any(message for _, message, _ in found)):
            self._request(channel, parsed, event)
        elif len(found) > 1 or (event.body and len(event.body.data) > _LARGEST_HELD):
            self._request_without_message(channel, parsed, event, failed=False)
        else:
            channel.held.append(event)
            self._state.holding[key] = channel

    def _request(self, channel: Channel, parsed: ParsedEvent, event: Opened) -> FrameRow:
        head, found = head_text(event.head), parsed.pieces
        if not channel.session_id:
            channel.session_id = self._select_session(channel, parsed, event, head).id
        channel.exchange_id = self._batch.ids.frame + 1
        if event.secrets:
            self._batch.secrets.append((channel.exchange_id, event.secrets))
        if channel.http_method == "GET":
            channel.resumes = resumes(event)
        frame = self._frames.add(channel, event.at, "c2s", found or HEAD_ONLY, head, None)
        if len(found) == 1:
            channel.call_id = frame.call_id
            if frame.call_id and "\ntraceparent: " in head and (call := self._batch.calls.get(frame.call_id)):
                call.trace_id = call.trace_id or handles.trace_id_in(head)
        return frame

    def _select_session(self, channel: Channel, parsed: ParsedEvent, event: Opened, head: str) -> SessionRow:
        found, key = parsed.pieces, parsed.session_key or ()
        if event.session:
            session = self._sessions.named(event.peer, key, event.at)
        elif found and found[0][1] and found[0][1].method == "initialize":
            channel.initializes, channel.agent = True, agent_of(event)
            return self._sessions.start(event.peer, event.at, None, inferred=True)
        else:
            session = self._sessions.inferred(event.peer, key, event.at)
        if session.protocol_version is None and (version := header(head, "mcp-protocol-version")):
            session.protocol_version = clean(version)
        return session

    def release(self, channel: Channel, failed: bool = False) -> None:
        """Store what was held back."""
        (opened, *replies), channel.held = channel.held, []
        del self._state.holding[key := (channel.run_id, channel.number)]
        self._state.touched_channels.add(key)
        assert isinstance(opened, Opened)
        self._request_without_message(channel, parse_event(channel.run_id, opened), opened, failed)
        for reply in replies:
            assert isinstance(reply, Replied)
            self._reply(channel, reply, [])

    def _request_without_message(self, channel: Channel, parsed: ParsedEvent, event: Opened, failed: bool) -> None:
        """If it failed or was unreadable, it becomes a call, so that it is listed."""
        frame = self._request(channel, parsed, event)
        if failed or frame.kind == "invalid":
            session, method = self._frames.session_of(channel, frame.at), f"HTTP {clean(channel.http_method, 20)}"
            call = self._calls.start(channel, session, frame, "c2s", method, _NO_MESSAGE)
            frame.call_id = channel.call_id = call.id
            call.subject = clean(head_text(event.head).partition("\n")[0].partition(" ")[2], 2000)

    def replied(self, parsed: ParsedEvent, event: Replied) -> None:
        if not (channel := self._channel(parsed)):
            return
        if channel.held:
            if (
                event.status == 200
                and channel.http_method == "GET"
                and not (channel.named or event.end or event.bodies)
            ):
                channel.held.append(event)  # A legacy stream is about to name its session.
                return
            failed = event.status >= 400 and event.status not in _ROUTINE.get(channel.http_method, ())
            self.release(channel, failed or event.verdict is not None)
        last = self._reply(channel, event, parsed.pieces)
        if event.end:
            self._close(channel, event.at, "complete", None, last, is_whole=True)

    def _reply(self, channel: Channel, event: Replied, found: list[FrameData]) -> FrameRow:
        channel.http_status, channel.replied_at = event.status, event.at
        if channel.initializes and event.status < 300:
            session = self._frames.session_of(channel, event.at)
            channel.named, session.inferred = event.session is not None, event.session is None
            peer = channel.peer
            self._sessions.rekey(
                session, named_key(peer, event.session) if event.session else inferred_key(peer, channel.agent)
            )
        if event.bodies and event.bodies[-1].event_id:
            channel.resumable = True
        found, head = found or HEAD_ONLY, head_text(event.head)
        if not _ends_cleanly(event, found) and event.status < 300 and not event.verdict and is_json_reply(head):
            channel.answered = {}
        if event.secrets:
            self._batch.secrets.append((self._batch.ids.frame + 1, event.secrets))
        last = self._frames.add(channel, event.at, "s2c", found, head, event.verdict)
        if event.verdict and not channel.failure:
            channel.failure = event.verdict, clean(found[0][0][:4096].decode(errors="replace"), 500) or None
        return last

    def passed(self, parsed: ParsedEvent, event: Passed) -> None:
        if not (channel := self._channel(parsed)):
            return
        if channel.held:
            self.release(channel)
        if event.bodies and event.bodies[-1].event_id:
            channel.resumable = True
        found = parsed.pieces
        if channel.answered == {} and not channel.has_junk and _ends_cleanly(event, found):
            channel.answered = None
        last = self._frames.add(channel, event.at, event.direction, found, None, event.verdict) if found else None
        if event.end:
            self._close(channel, event.at, "complete", None, last, is_whole=True)

    def joined(self, parsed: ParsedEvent, event: Joined) -> None:
        if not (channel := self._channel(parsed)):
            return
        started = channel.held[0].at if channel.held else event.at
        session = self._sessions.named(channel.peer, named_key(channel.peer, event.session), started)
        session.transport, session.ended_at = "sse", None
        channel.session_id, channel.named = session.id, True
        if channel.held:
            self.release(channel)
        else:
            self._batch.sessions[session.id] = session
            self._batch.add_event(event.at, "session/start", {}, parsed.run_id, session.id)

    def closed(self, parsed: ParsedEvent, event: Closed) -> None:
        if (parsed.run_id, event.channel) in self._state.channels and (channel := self._channel(parsed)):
            if channel.held:
                self.release(channel, event.ending == "broken" and len(channel.held) == 1)
            self._close(channel, event.at, event.ending, event.detail, None, is_whole=False)

    def _close(
        self, channel: Channel, at: int, ending: Ending, detail: str | None, last: FrameRow | None, is_whole: bool
    ) -> None:
        """`is_whole` says that the reply came to its own end."""
        self._state.close(channel)
        if channel.answered is not None:
            self._ender.json_reply(channel, at, is_whole)
        if (
            last
            and last.status == "ok"
            and len(channel.requests) == 1
            and channel.call_id == last.call_id
            and not (channel.asked_client or channel.answered)
        ):
            return  # The usual case: one call, answered.
        cause_frame = last if last and last.status is None and last.kind in ("http", "invalid", "resp") else None
        if ending == "broken" and channel.requests and channel.call_id and channel.call_id not in self._state.calls:
            self._note_late_break(channel, at, detail)
        self._ender.exchange(channel, at, ending, detail, cause_frame)
        failure = failure_of(channel, ending, detail)
        is_routine = not channel.failure and channel.http_status in _ROUTINE.get(channel.http_method, ())
        if cause_frame and cause_frame.call_id is None and failure and not is_routine:
            cause_frame.status = failure[0]
        session = self._frames.session_of(channel, at)
        if (reason := session_end(channel, session, detail)) and session.ended_at is None:
            self._ender.session(session, at, reason)
            self._batch.sessions[session.id] = session
            session.last_at = max(session.last_at, at)
            self._batch.add_event(at, "session/end", {"reason": reason}, channel.run_id, session.id)
        elif channel.asked_client:
            self._ender.stream(channel, at)

    def _note_late_break(self, channel: Channel, at: int, detail: str | None) -> None:
        """The call has ended already, but its client may have failed all the same."""
        session = self._frames.session_of(channel, at)
        event = self._batch.add_event(at, "reply/broken", {"reason": detail}, channel.run_id, session.id)
        event.call_id = channel.call_id

    def from_step(self, parsed: ParsedEvent, event: Replaced | Decided | CallNoted) -> None:
        if channel := self._channel(parsed):
            if channel.held:
                self.release(channel)
            self._step_events.add(parsed, event, channel, self._frames.session_of(channel, event.at))

    def _channel(self, parsed: ParsedEvent) -> Channel | None:
        """None if the event has been set aside with the rest of its exchange."""
        key = parsed.run_id, parsed.event.channel
        if (channel := self._state.channels.get(key)) is None:
            channel = self._state.channels[key] = Channel(*key, UNKNOWN_PEER, "POST", False)
        elif channel.is_stored:
            self._state.touched_channels.add(key)
        if channel.set_aside:
            self._set_aside.add(parsed.run_id, parsed.event, "its request is set aside")
            return None
        return channel


def _ends_cleanly(event: Replied | Passed, found: list[FrameData]) -> bool:
    """Whether it ends the reply and has no junk beside an answer, so that its answers need not be held."""
    return event.end and (len(found) < 2 or all(message for _, message, _ in found))
