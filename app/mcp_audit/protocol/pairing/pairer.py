"""Turns journal events into rows. Nothing here does I/O or reads a clock."""

from collections.abc import Callable, Iterable
from typing import Any

from mcp_audit.protocol.constants import FILE_ENDS
from mcp_audit.protocol.events import (
    CallNoted,
    Closed,
    Decided,
    Joined,
    Noted,
    Opened,
    Passed,
    Replaced,
    Replied,
)
from mcp_audit.protocol.jsontext import is_json, readable
from mcp_audit.protocol.pairing import overflow
from mcp_audit.protocol.pairing.batch import FULL_AT, Batch
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.protocol.pairing.channels import ChannelTracker
from mcp_audit.protocol.pairing.endings import CallEnder
from mcp_audit.protocol.pairing.frames import fill
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.pairing.ordering import OrderCheck
from mcp_audit.protocol.pairing.parsing import ParsedEvent, parse_event
from mcp_audit.protocol.pairing.plain_calls import PlainCalls
from mcp_audit.protocol.pairing.resumption import Resumption
from mcp_audit.protocol.pairing.sessions import SessionTracker
from mcp_audit.protocol.pairing.set_aside import SetAside
from mcp_audit.protocol.pairing.state import HOLD, Channel, Item, State
from mcp_audit.protocol.rows import IMPORTED, SessionRow

_LARGEST_UNHASHED = 2**12


class Pairer:
    def __init__(self, state: State, stored_sessions: Iterable[SessionRow] = ()) -> None:
        self.state = state
        self.sessions = SessionTracker()
        for session in stored_sessions:
            self.sessions.remember(session)
        self._calls = CallTracker(state, self.sessions)
        self._plain = PlainCalls(state, self.sessions, self._calls)
        self.ender = CallEnder(state, self._calls)
        self._is_out_of_order = OrderCheck(state, self.sessions, self._calls).is_out_of_order
        self._channels = channels = ChannelTracker(state, self.sessions, self._calls, self.ender)
        self._handlers: dict[type, Callable[[ParsedEvent, Any], None]] = {
            Opened: channels.opened,
            Replied: channels.replied,
            Passed: channels.passed,
            Joined: channels.joined,
            Closed: channels.closed,
            Noted: self._noted,
            Replaced: channels.from_step,
            Decided: channels.from_step,
            CallNoted: channels.from_step,
        }

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self.resumption = Resumption(batch)
        self.set_aside = SetAside(batch, self.state, self.sessions, self.ender)
        self.sessions.begin(batch, self.state.session_ids)
        self._calls.begin(batch)
        self._plain.begin(batch)
        self._channels.begin(batch, self.resumption, self.set_aside)

    def feed(self, parsed: ParsedEvent) -> None:
        self._handlers[type(parsed.event)](parsed, parsed.event)

    def feed_while_plain(self, events: Iterable[ParsedEvent]) -> tuple[int, ParsedEvent | None]:
        """Pair the plain calls at the start, which need nothing fetched. Gives their number, and the next event."""
        take, frames, taken = self._plain.take, self._batch.frames, 0
        for parsed in events:
            if len(frames) >= FULL_AT or not take(parsed):
                return taken, parsed
            taken += 1
        return taken, None

    def feed_until_full(self, events: list[ParsedEvent], settled_until: int | None) -> int:
        """Gives how many were taken. An event that may follow from another node's later traffic ends the batch too."""
        remaining, taken = iter(events), 0
        while True:
            count, parsed = self.feed_while_plain(remaining)
            taken += count
            if not parsed or self._batch.is_full:
                return taken
            self._plain.move_to_state()
            if settled_until is not None and parsed.event.at > settled_until and self._is_out_of_order(parsed):
                return taken
            self.feed(parsed)
            taken += 1

    def expire(self, now: int) -> None:
        """End what has run out of time by `now`, and what is open beyond the limit, until the batch is full."""
        self._plain.move_to_state()
        for channel in [channel for channel in self.state.holding.values() if channel.held[0].at + HOLD <= now]:
            if not self._batch.is_full:
                self._channels.release(channel)
        for item in self.state.due(now):
            if self._batch.is_full:
                break
            self.ender.expire(item)
        overflow.evict(self.state, self._calls, self.ender, now)

    def abandon(self, channel: Channel, at: int, reason: str) -> None:
        self._channels.abandon(channel, at, reason)

    def end(self) -> None:
        """Call it after each batch."""
        self._plain.move_to_state()
        self._calls.hash_arguments(longer_than=_LARGEST_UNHASHED)

    def take_changes(self) -> dict[str, Item | None]:
        """What is to be stored of the open state, by key. None stands for an item that is gone."""
        self._calls.hash_arguments(longer_than=-1)
        self._plain.forget_moved()
        return self.state.take_changes()

    def next_deadline(self) -> int:
        """When `expire` has work to do; 0 for never."""
        return 1 if overflow.is_over_limit(self.state) else self.state.next_deadline()

    def end_run(self, run_id: int, at: int) -> bool:
        """Close the channels of a run that has ended. False if the batch was full before the last."""
        self._plain.move_to_state()
        for number in [number for owner, number in self.state.channels if owner == run_id]:
            if self._batch.is_full:
                return False
            self.feed(parse_event(run_id, Closed(at, number, "broken", "The recorder stopped.")))
        return True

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
        elif event.end and not event.session:
            self._end_imported_sessions()
        [(data, _, body)] = parsed.pieces
        frame.size = body.size
        if not (body.truncated or is_json(readable(data))):
            frame.kind = "invalid"
        fill(frame, data, body, self._batch)

    def _end_imported_sessions(self) -> None:
        """Their calls may still wait for a task or for input, but nothing more will come."""
        for session in filter(None, map(self.sessions.get, sorted(self.state.session_ids()))):
            if session.identity == IMPORTED and session.node_id == self._batch.node_id:
                self.ender.session(session, session.last_at, FILE_ENDS)
                self._batch.sessions[session.id] = session
