"""Turns journal events into rows. Nothing here does I/O or reads a clock."""

from collections.abc import Callable, Iterable
from typing import Any

from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.events import (
    CallNoted,
    Closed,
    Decided,
    Ending,
    Joined,
    Noted,
    Opened,
    Passed,
    Peer,
    Replaced,
    Replied,
    Verdict,
)
from mcp_audit.protocol.headers import header
from mcp_audit.protocol.jsontext import is_json, readable
from mcp_audit.protocol.messages import Message, is_batch
from mcp_audit.protocol.pairing import handles, overflow
from mcp_audit.protocol.pairing.batch import FULL_AT, Batch, ParsedFrame
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.protocol.pairing.endings import CallEnder, failure_of, session_end
from mcp_audit.protocol.pairing.frames import fill
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.pairing.ordering import OrderCheck
from mcp_audit.protocol.pairing.parsing import (
    HEAD_ONLY,
    FrameData,
    ParsedEvent,
    agent_of,
    head_text,
    http_method_of,
    parse_event,
)
from mcp_audit.protocol.pairing.plain_calls import PlainCalls
from mcp_audit.protocol.pairing.resumption import Resumption, resumes
from mcp_audit.protocol.pairing.sessions import SessionTracker, inferred_key, named_key
from mcp_audit.protocol.pairing.set_aside import SetAside
from mcp_audit.protocol.pairing.state import HOLD, Channel, Item, State
from mcp_audit.protocol.pairing.step_events import StepEvents
from mcp_audit.protocol.rows import FrameRow, SessionRow

UNKNOWN_PEER = Peer("unknown", "http")
_LARGEST_HELD = 2**16
_LARGEST_UNHASHED = 2**12
_NO_MESSAGE = Message()
_ROUTINE = {"GET": (404, 405), "DELETE": (404, 405)}
"""Statuses that only say that a server does not offer this method. They are not failures."""


class Pairer:
    def __init__(self, state: State, stored_sessions: Iterable[SessionRow] = ()) -> None:
        self.state = state
        self.sessions = SessionTracker()
        for session in stored_sessions:
            self.sessions.remember(session)
        self._calls = CallTracker(state, self.sessions)
        self.ender = CallEnder(state, self._calls)
        self._is_out_of_order = OrderCheck(state, self.sessions, self._calls).is_out_of_order
        self._handlers: dict[type, Callable[[ParsedEvent, Any], None]] = {
            Opened: self._opened,
            Replied: self._replied,
            Passed: self._passed,
            Joined: self._joined,
            Closed: self._closed,
            Noted: self._noted,
            Replaced: self._from_step,
            Decided: self._from_step,
            CallNoted: self._from_step,
        }

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self.resumption = Resumption(batch)
        self._step_events = StepEvents(batch, self.state, self._calls)
        self.set_aside = SetAside(batch, self.state, self.sessions, self.ender)
        self.sessions.begin(batch, self.state.session_ids)
        self._calls.begin(batch)

    def feed(self, parsed: ParsedEvent) -> None:
        self._handlers[type(parsed.event)](parsed, parsed.event)

    def feed_until_full(self, events: list[ParsedEvent], settled_until: int | None) -> int:
        """Gives how many were taken. An event that may follow from another node's later traffic ends the batch too."""
        plain, frames, taken = PlainCalls(self._batch, self.state, self.sessions, self._calls), self._batch.frames, 0
        for parsed in events:
            if len(frames) >= FULL_AT:
                break
            event = parsed.event
            if type(event) is Opened:
                is_plain = plain.request(parsed, event)
            else:
                is_plain = (type(event) is Replied or type(event) is Passed) and plain.reply(parsed, event)
            if not is_plain:
                if plain.open:
                    plain.move_to_state()
                if settled_until is not None and event.at > settled_until and self._is_out_of_order(parsed):
                    break
                self.feed(parsed)
            taken += 1
        plain.move_to_state()
        return taken

    def expire(self, now: int) -> None:
        """End what has run out of time by `now`, and what is open beyond the limit, until the batch is full."""
        for channel in [channel for channel in self.state.holding.values() if channel.held[0].at + HOLD <= now]:
            if not self._batch.is_full:
                self._release(channel)
        for item in self.state.due(now):
            if self._batch.is_full:
                break
            self.ender.expire(item)
        overflow.evict(self.state, self._calls, self.ender, now)

    def abandon(self, channel: Channel, at: int, reason: str) -> None:
        if channel.held:
            self._release(channel)
        self.ender.abandon(channel, at, reason)

    def end(self) -> None:
        """Call it after each batch."""
        self._calls.hash_arguments(longer_than=_LARGEST_UNHASHED)

    def take_changes(self) -> dict[str, Item | None]:
        """What is to be stored of the open state, by key. None stands for an item that is gone."""
        self._calls.hash_arguments(longer_than=-1)
        return self.state.take_changes()

    def next_deadline(self) -> int:
        """When `expire` has work to do; 0 for never."""
        return 1 if overflow.is_over_limit(self.state) else self.state.next_deadline()

    def end_run(self, run_id: int, at: int) -> bool:
        """Close the channels of a run that has ended. False if the batch was full before the last."""
        for number in [number for owner, number in self.state.channels if owner == run_id]:
            if self._batch.is_full:
                return False
            self.feed(parse_event(run_id, Closed(at, number, "broken", "The recorder stopped.")))
        return True

    def _opened(self, parsed: ParsedEvent, event: Opened) -> None:
        peer, found, key, http_method = event.peer, parsed.pieces, (parsed.run_id, event.channel), http_method_of(event)
        if key in self.state.channels:
            self.abandon(self.state.channels[key], event.at, "The record has a gap.")
        is_named = not http_method or event.session is not None
        self.state.channels[key] = channel = Channel(parsed.run_id, event.channel, peer, http_method, is_named)
        if not http_method:
            channel.session_id = self.sessions.start(peer, event.at, None, inferred=False).id
            self._batch.add_event(event.at, "session/start", {"command": peer.command}, key[0], channel.session_id)
        elif found and (found[0][1] or any(message for _, message, _ in found)):
            self._request(channel, parsed, event)
        elif len(found) > 1 or (event.body and len(event.body.data) > _LARGEST_HELD):
            self._request_without_message(channel, parsed, event, failed=False)
        else:
            channel.held.append(event)
            self.state.holding[key] = channel

    def _request(self, channel: Channel, parsed: ParsedEvent, event: Opened) -> FrameRow:
        head, found = head_text(event.head), parsed.pieces
        if not channel.session_id:
            channel.session_id = self._select_session(channel, parsed, event, head).id
        channel.exchange_id = self._batch.ids.frame + 1
        if event.secrets:
            self._batch.secrets.append((channel.exchange_id, event.secrets))
        if channel.http_method == "GET":
            channel.resumes = resumes(event)
        frame = self._store(channel, event.at, "c2s", found or HEAD_ONLY, head, None)
        if len(found) == 1:
            channel.call_id = frame.call_id
            if frame.call_id and "\ntraceparent: " in head and (call := self._batch.calls.get(frame.call_id)):
                call.trace_id = call.trace_id or handles.trace_id_in(head)
        return frame

    def _select_session(self, channel: Channel, parsed: ParsedEvent, event: Opened, head: str) -> SessionRow:
        found, key = parsed.pieces, parsed.session_key or ()
        if event.session:
            session = self.sessions.named(event.peer, key, event.at)
        elif found and found[0][1] and found[0][1].method == "initialize":
            channel.initializes, channel.agent = True, agent_of(event)
            return self.sessions.start(event.peer, event.at, None, inferred=True)
        else:
            session = self.sessions.inferred(event.peer, key, event.at)
        if session.protocol_version is None and (version := header(head, "mcp-protocol-version")):
            session.protocol_version = clean(version)
        return session

    def _release(self, channel: Channel, failed: bool = False) -> None:
        """Store what was held back."""
        (opened, *replies), channel.held = channel.held, []
        del self.state.holding[key := (channel.run_id, channel.number)]
        self.state.touched_channels.add(key)
        assert isinstance(opened, Opened)
        self._request_without_message(channel, parse_event(channel.run_id, opened), opened, failed)
        for reply in replies:
            assert isinstance(reply, Replied)
            self._reply(channel, reply, [])

    def _request_without_message(self, channel: Channel, parsed: ParsedEvent, event: Opened, failed: bool) -> None:
        """If it failed or was unreadable, it becomes a call, so that it is listed."""
        frame = self._request(channel, parsed, event)
        if failed or frame.kind == "invalid":
            session, method = self._session(channel, frame.at), f"HTTP {clean(channel.http_method, 20)}"
            call = self._calls.start(channel, session, frame, "c2s", method, _NO_MESSAGE)
            frame.call_id = channel.call_id = call.id
            call.subject = clean(head_text(event.head).partition("\n")[0].partition(" ")[2], 2000)

    def _replied(self, parsed: ParsedEvent, event: Replied) -> None:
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
            self._release(channel, failed or event.verdict is not None)
        last = self._reply(channel, event, parsed.pieces)
        if event.end:
            self._close(channel, event.at, "complete", None, last)

    def _reply(self, channel: Channel, event: Replied, found: list[FrameData]) -> FrameRow:
        channel.http_status, channel.replied_at = event.status, event.at
        if channel.initializes and event.status < 300:
            session = self._session(channel, event.at)
            channel.named, session.inferred = event.session is not None, event.session is None
            peer = channel.peer
            self.sessions.rekey(
                session, named_key(peer, event.session) if event.session else inferred_key(peer, channel.agent)
            )
        if event.bodies and event.bodies[-1].event_id:
            channel.resumable = True
        found = found or HEAD_ONLY
        if event.secrets:
            self._batch.secrets.append((self._batch.ids.frame + 1, event.secrets))
        last = self._store(channel, event.at, "s2c", found, head_text(event.head), event.verdict)
        if event.verdict and not channel.failure:
            channel.failure = event.verdict, clean(found[0][0][:4096].decode(errors="replace"), 500) or None
        return last

    def _passed(self, parsed: ParsedEvent, event: Passed) -> None:
        if not (channel := self._channel(parsed)):
            return
        if channel.held:
            self._release(channel)
        if event.bodies and event.bodies[-1].event_id:
            channel.resumable = True
        found = parsed.pieces
        last = self._store(channel, event.at, event.direction, found, None, event.verdict) if found else None
        if event.end:
            self._close(channel, event.at, "complete", None, last)

    def _joined(self, parsed: ParsedEvent, event: Joined) -> None:
        if not (channel := self._channel(parsed)):
            return
        started = channel.held[0].at if channel.held else event.at
        session = self.sessions.named(channel.peer, named_key(channel.peer, event.session), started)
        session.transport, session.ended_at = "sse", None
        channel.session_id, channel.named = session.id, True
        if channel.held:
            self._release(channel)
        else:
            self._batch.sessions[session.id] = session
            self._batch.add_event(event.at, "session/start", {}, parsed.run_id, session.id)

    def _closed(self, parsed: ParsedEvent, event: Closed) -> None:
        if (parsed.run_id, event.channel) in self.state.channels and (channel := self._channel(parsed)):
            if channel.held:
                self._release(channel, event.ending == "broken" and len(channel.held) == 1)
            self._close(channel, event.at, event.ending, event.detail, None)

    def _close(self, channel: Channel, at: int, ending: Ending, detail: str | None, last: FrameRow | None) -> None:
        self.state.close(channel)
        if (
            last
            and last.status == "ok"
            and len(channel.requests) == 1
            and channel.call_id == last.call_id
            and not channel.asked_client
        ):
            return  # The usual case: one call, answered.
        cause_frame = last if last and last.status is None and last.kind in ("http", "invalid", "resp") else None
        self.ender.exchange(channel, at, ending, detail, cause_frame)
        failure = failure_of(channel, ending, detail)
        is_routine = not channel.failure and channel.http_status in _ROUTINE.get(channel.http_method, ())
        if cause_frame and cause_frame.call_id is None and failure and not is_routine:
            cause_frame.status = failure[0]
        session = self._session(channel, at)
        if (reason := session_end(channel, session, detail)) and session.ended_at is None:
            self.ender.session(session, at, reason)
            self._batch.sessions[session.id] = session
            session.last_at = max(session.last_at, at)
            self._batch.add_event(at, "session/end", {"reason": reason}, channel.run_id, session.id)
        elif channel.asked_client:
            self.ender.stream(channel, at)

    def _noted(self, parsed: ParsedEvent, event: Noted) -> None:
        frame = self._batch.add_event(event.at, clean(event.topic), None, parsed.run_id)
        if event.peer and parsed.session_key:
            session = self.sessions.named(event.peer, parsed.session_key, event.at)
            self._batch.sessions[session.id] = session
            session.last_at = max(session.last_at, event.at)
            session.ended_at = event.at if event.end else session.ended_at
            frame.session_id, frame.kind = session.id, "trail" if event.peer.transport == "trail" else "event"
        elif event.end and (finished := self.sessions.get(event.session or "")):
            self.ender.session(finished, event.at, "The client finished.")
            self._batch.sessions[finished.id], frame.session_id = finished, finished.id
        [(data, _, body)] = parsed.pieces
        frame.size = body.size
        if not (body.truncated or is_json(readable(data))):
            frame.kind = "invalid"
        fill(frame, data, body, self._batch)

    def _from_step(self, parsed: ParsedEvent, event: Replaced | Decided | CallNoted) -> None:
        if channel := self._channel(parsed):
            if channel.held:
                self._release(channel)
            self._step_events.add(parsed, event, channel, self._session(channel, event.at))

    def _store(
        self,
        channel: Channel,
        at: int,
        direction: Direction,
        found: list[FrameData],
        head: str | None,
        verdict: Verdict | None,
    ) -> FrameRow:
        """Store each frame, and return the last."""
        batch, session = self._batch, self._session(channel, at)
        batch.sessions[session.id] = session
        if at > session.last_at:
            session.last_at = at
        ids, status = batch.ids, channel.http_status if direction == "s2c" else None
        for data, message, body in found:
            ids.frame = number = ids.frame + 1
            kind, whole = message.kind if message else body.kind or "invalid", data is body.data
            size = body.size if whole else len(data)
            frame = FrameRow(
                number, batch.node_id, channel.run_id, session.id, channel.exchange_id, at, direction, kind, size
            )
            frame.http_status, frame.head, head = status, head, None
            batch.frames.append(frame)
            if message is None:
                self._unreadable(channel, frame)
            elif not (
                channel.resumes and body.event_id and self.resumption.attach_if_repeated(frame, message, body.event_id)
            ):
                self._pair(channel, session, frame, message, direction, verdict)
            fill(frame, data, body, batch)
            if verdict and frame.call_id is None:
                frame.status = verdict
            batched = not whole and message is not None and is_batch(body.data)
            batch.parsed.append(
                ParsedFrame(frame, data, message, session, channel, batched, verdict is not None, body.secrets)
            )
        if direction == "s2c" and verdict is None:
            channel.last_call_id = frame.call_id
        return frame

    def _pair(
        self,
        channel: Channel,
        session: SessionRow,
        frame: FrameRow,
        message: Message,
        direction: Direction,
        verdict: Verdict | None,
    ) -> None:
        if frame.kind == "req":
            self._calls.request(channel, session, frame, message, direction)
            if direction == "s2c":
                channel.asked_client = True
        elif frame.kind == "resp":
            if not (verdict and direction == "c2s"):
                self._calls.response(channel, session, frame, message, direction, verdict)
            if frame.call_id is None and not channel.requests:
                self._unreadable(channel, frame)
        else:
            frame.method = clean(message.method or "")
            if not verdict:
                self._calls.notification(channel, session, frame, message, direction)

    def _unreadable(self, channel: Channel, frame: FrameRow) -> None:
        """A reply that answers no request still belongs to the call of its exchange."""
        call = channel.call_id and frame.direction == "s2c" and self._calls.attach(frame, channel.call_id, channel)
        if call and (channel.requests or call.rpc_id is None):
            call.http_status = channel.http_status
            call.response_bytes += frame.size if frame.kind != "http" else 0

    def _session(self, channel: Channel, at: int) -> SessionRow:
        session = self.sessions.get(channel.session_id) if channel.session_id else None
        if session is None:  # Deleted while its traffic goes on, or begun during a gap in the record.
            session = self.sessions.start(channel.peer, at, None, inferred=not channel.named)
            channel.session_id = session.id
        return session

    def _channel(self, parsed: ParsedEvent) -> Channel | None:
        """None if the event has been set aside with the rest of its exchange."""
        key = parsed.run_id, parsed.event.channel
        if (channel := self.state.channels.get(key)) is None:
            channel = self.state.channels[key] = Channel(*key, UNKNOWN_PEER, "POST", False)
        elif channel.is_stored:
            self.state.touched_channels.add(key)
        if channel.set_aside:
            self.set_aside.add(parsed.run_id, parsed.event, "its request is set aside")
            return None
        return channel
