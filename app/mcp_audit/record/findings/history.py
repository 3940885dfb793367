"""Earlier frames, for the rare one that cannot be judged alone. They are in the chunk, the batch or the database."""

from bisect import bisect_left
from collections import defaultdict
from functools import cached_property

from sqlalchemy import Connection, func, select

from mcp_audit.protocol.messages import Message, parse
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.store.payloads import payload_of, stored_payload
from mcp_audit.record.store.schema import calls, frames, nodes, runs

_GAPS = ("recorder/gap", "recorder/damage", "recorder/set_aside")
_CACHED_BYTES = 2**22


class History:
    def __init__(self, connection: Connection, batch: Batch) -> None:
        self._connection, self._batch = connection, batch
        self._stored_requests: dict[int, list[int]] = {}
        self._messages: dict[tuple[int, bool], Message | None] = {}
        self._size = 0

    def message(self, frame_id: int, *, intact: bool = False) -> Message | None:
        if found := self._in_chunk(frame_id):
            return None if found.frame.truncated or (intact and found.frame.redacted) else found.message
        if (frame_id, intact) not in self._messages:
            if self._size > _CACHED_BYTES:
                self._messages, self._size = {}, 0
            payload = self._earlier_payload(frame_id, intact)
            self._messages[frame_id, intact] = parse(payload) if payload else None
            self._size += len(payload)
        return self._messages[frame_id, intact]

    def payload(self, frame_id: int) -> bytes:
        found = self._in_chunk(frame_id)
        return found.data if found else self._earlier_payload(frame_id)

    def request(self, frame: FrameRow, *, intact: bool = False) -> Message | None:
        """The latest request of the frame's call before it."""
        if frame.call_id is None:
            return None
        requests = self._requests.get(frame.call_id, [])
        if place := bisect_left(requests, frame.id):
            return self.message(requests[place - 1], intact=intact)
        if frame.call_id not in self._stored_requests:
            latest = select(frames.c.id).where(frames.c.call_id == frame.call_id, frames.c.kind == "req")
            self._stored_requests[frame.call_id] = sorted(self._connection.scalars(latest))
        requests = self._stored_requests[frame.call_id]
        return self.message(requests[-1], intact=intact) if requests else None

    def status(self, call_id: int, at: int) -> str:
        """The status that a call had at this time."""
        stored = select(calls.c.status, calls.c.started_at, calls.c.duration_us).where(calls.c.id == call_id)
        call = self._batch.calls.get(call_id) or self._connection.execute(stored).first()
        return call.status if call and call.started_at + (call.duration_us or 0) <= at else "pending"

    def session_has_no_gaps(self, seen: ParsedFrame) -> bool:
        """Whether all that came before on its session is on record, in order."""
        shared = bool(seen.channel.http_method) and self._node_count > 1
        return not shared and self.run_has_no_gaps(seen)

    def run_has_no_gaps(self, seen: ParsedFrame) -> bool:
        return seen.session.filter is None and seen.frame.run_id not in self._runs_with_gaps

    def _in_chunk(self, frame_id: int) -> ParsedFrame | None:
        seen = self._batch.parsed
        if not seen or frame_id < seen[0].frame.id:
            return None
        return seen[bisect_left(seen, frame_id, key=lambda each: each.frame.id)]

    def _earlier_payload(self, frame_id: int, intact: bool = False) -> bytes:
        unwritten = self._batch.frames
        if unwritten and frame_id >= unwritten[0].id:
            return payload_of(self._connection, unwritten[frame_id - unwritten[0].id], intact)
        return stored_payload(self._connection, frame_id, intact)

    @cached_property
    def _requests(self) -> dict[int | None, list[int]]:
        found = defaultdict[int | None, list[int]](list)
        for frame in self._batch.frames:
            if frame.kind == "req":
                found[frame.call_id].append(frame.id)
        return found

    @cached_property
    def _runs_with_gaps(self) -> set[int | None]:
        return {
            *self._connection.scalars(select(runs.c.id).where(runs.c.missed > 0)),
            *(frame.run_id for frame in self._batch.events if frame.kind == "event" and frame.method in _GAPS),
        }

    @cached_property
    def _node_count(self) -> int:
        return self._connection.scalar(select(func.count()).select_from(nodes)) or 0
