"""`--filter`: decides before the journal, so that what does not match reaches no file.

It pairs messages with the indexer's own code, so the two agree on what belongs to a call and on how the call ended.
"""

from collections import deque
from collections.abc import Iterator
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit import filters
from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.filters import Facts, Filter
from mcp_audit.protocol.events import CallNoted, Closed, Decided, Event, Opened, Passed, Peer, Replaced
from mcp_audit.protocol.pairing.batch import Batch, Ids, ParsedFrame
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.parsing import parse_event
from mcp_audit.protocol.pairing.state import State
from mcp_audit.protocol.rows import CallRow
from mcp_audit.relay.pipeline import steps

_MOST_CALLS: Final = 10_000
_MOST_HELD: Final = 32 * 2**20
_OUTCOME_KEYS: Final = ("", "word", "status", "duration")
_HANDSHAKE: Final = ("initialize", "notifications/initialized", "server/discover")
"""Kept whatever the filter: it says who the session's two sides are."""


class _FilteredCall(Struct):
    facts: Facts
    keep: bool | None
    """None while that depends on how the call ends."""
    held: list[Event] = []


def read_filter(settings: Settings) -> Filter:
    wanted = filters.parse(settings.filter or "", slow=settings.slow.microseconds)
    if "session" in wanted.keys:
        raise AuditError("--filter cannot use session:, as a session gets its id only in the record. Remove that term.")
    if "hint" in wanted.keys:
        raise AuditError("--filter cannot use hint:, as a baseline is made from what is recorded. Use tool: instead.")
    if steps.asks(settings):
        raise AuditError("--filter cannot be used with an ask rule, as approvers read the call in the record.")
    return wanted


class RecordFilter:
    def __init__(self, wanted: Filter, peer: Peer) -> None:
        self._wanted = wanted
        self._known_at_start = Filter(tuple(term for term in wanted.terms if term.key not in _OUTCOME_KEYS))
        self._may_change = any(
            term.key not in ("", "word") or term.negated for term in wanted.terms if term.key in _OUTCOME_KEYS
        )
        self._pairing, self._ids = Pairer(State([], [])), Ids()
        self._calls: dict[int, _FilteredCall] = {}
        self._undecided: dict[int, _FilteredCall] = {}
        self._finished: deque[int] = deque()
        """Remembered for a while, since a late answer belongs to its call."""
        self._held_bytes = 0
        self._pair(Opened(times.now(), 0, peer))

    def select(self, event: Passed) -> Iterator[Event]:
        """What to record now, one message each: of this event, and earlier ones that waited for it."""
        batch = self._pair(event)
        for parsed in batch.parsed:
            [body] = event.bodies
            own = replace(body, data=parsed.data, size=len(parsed.data)) if len(batch.parsed) > 1 else body
            yield from self._select_frame(parsed, replace(event, bodies=[own]), batch)
        yield from self._decide_finished(batch)
        # Past the limits, undecided calls are recorded: that is safer than losing them.
        while self._held_bytes > _MOST_HELD or len(self._undecided) > _MOST_CALLS:
            yield from self._release(next(iter(self._undecided)), keep=True)
        while len(self._finished) > _MOST_CALLS:
            self._calls.pop(self._finished.popleft(), None)

    def select_with_call(self, event: Replaced | Decided | CallNoted) -> list[Event]:
        """What a step did to a call is kept if the call is."""
        batch = self._pair(event)
        call_ids = [*batch.calls, *(frame.call_id for frame in batch.frames if frame.call_id)]
        if (call := self._calls.get(call_ids[0]) if call_ids else None) is None:
            return []
        if call.keep is None:
            call.held.append(event)
        return [event] if call.keep else []

    def rest(self) -> Iterator[Event]:
        """What to record when the server has exited."""
        return self._decide_finished(self._pair(Closed(times.now(), 0, "complete")))

    def _pair(self, event: Event) -> Batch:
        self._pairing.begin(batch := Batch(0, self._ids))
        self._pairing.feed(parse_event(0, replace(event, channel=0)))
        self._pairing.expire(event.at)
        self._pairing.take_changes()
        return batch

    def _select_frame(self, parsed: ParsedFrame, event: Passed, batch: Batch) -> Iterator[Event]:
        call_id = parsed.frame.call_id or 0
        if call_id not in self._calls and parsed.frame.kind == "req" and call_id in batch.calls:
            facts = _facts(parsed, batch.calls[call_id])
            self._calls[call_id] = _FilteredCall(replace(facts, payloads=()), self._decide_at_start(facts))
            if self._calls[call_id].keep is None:
                self._undecided[call_id] = self._calls[call_id]
        if (call := self._calls.get(call_id)) is None:
            if parsed.frame.method in _HANDSHAKE or self._wanted.matches(_facts(parsed, None)):
                yield event
        elif call.keep:
            yield event
        elif call.keep is None:
            call.held.append(event)
            self._held_bytes += len(parsed.data)

    def _decide_at_start(self, facts: Facts) -> bool | None:
        if facts.method in _HANDSHAKE or (not self._may_change and self._wanted.matches(facts)):
            return True
        return None if self._known_at_start.matches(facts) else False

    def _decide_finished(self, batch: Batch) -> Iterator[Event]:
        for row in batch.finished:
            self._finished.append(row.id)
            if call := self._undecided.get(row.id):
                payloads = _payloads(call.held)
                facts = replace(call.facts, status=row.status, duration=row.duration_us, payloads=payloads)
                yield from self._release(row.id, keep=self._wanted.matches(facts))

    def _release(self, call_id: int, keep: bool) -> list[Event]:
        call = self._undecided.pop(call_id)
        held, call.held, call.keep = call.held, [], keep
        self._held_bytes -= sum(map(len, _payloads(held)))
        return held if keep else []


def _payloads(events: list[Event]) -> list[bytes]:
    return [event.bodies[0].data for event in events if isinstance(event, Passed)]


def _facts(parsed: ParsedFrame, call: CallRow | None) -> Facts:
    frame, session = parsed.frame, parsed.session
    return Facts(
        server=session.server,
        caller=session.caller,
        groups=parsed.channel.peer.all_groups,
        client=session.client,
        method=frame.method,
        tool=call.tool if call else None,
        rpc_id=frame.rpc_id,
        kind=frame.kind,
        direction=frame.direction,
        trace_id=call.trace_id if call else None,
        at=frame.at,
        payloads=(parsed.data,),
    )
