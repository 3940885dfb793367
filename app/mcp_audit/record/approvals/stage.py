"""Settles approvals under the database's write lock, so that each is used once across workers, replicas and shims."""

from contextlib import suppress
from typing import Final, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, delete, select

from mcp_audit.base import times
from mcp_audit.protocol.approvals import OVER_LIMIT, REFUSED, REQUESTED, RESUMED, UNUSED, USED, Note, Question
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import approvals, calls

_NOTES: Final = frozenset((REQUESTED, USED, UNUSED))


class ApprovalRow(Struct):
    id: str
    server_digest: str
    caller_digest: str
    request_digest: str
    status: Literal["open", "granted", "maybe_used", "refused", "over_limit"]
    """`maybe_used` if the client left after the grant. Only the relay knows whether it had sent the call by then."""
    frame_id: int
    """The event that asked or, later, the one that answered."""
    expires_at: int
    holder: str | None
    """The id of the call that waits. None once its client has left."""
    call_id: int
    session_id: str | None


def add_answer(
    connection: Connection, batch: Batch, row: ApprovalRow, topic: str, by: str | None, reason: str | None
) -> None:
    frame = batch.add_event(times.now(), topic, {"id": row.id, "by": by, "reason": reason})
    is_in_memory = row.call_id in batch.calls or row.call_id in batch.unwritten_calls
    if is_in_memory or connection.scalar(select(calls.c.id).where(calls.c.id == row.call_id)):
        frame.call_id, frame.session_id = row.call_id, row.session_id
    row.frame_id = frame.id


class ApprovalsStage(Stage):
    """Runs before the frames are sealed, since it completes the events that relays noted."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._may_have_rows = True

    def apply(self, connection: Connection, batch: Batch) -> None:
        if not (self._may_have_rows or any(frame.method == REQUESTED for frame in batch.events)):
            return
        stored = [tuple(row) for row in connection.execute(select(approvals))]
        table = _Approvals(connection, batch, [ApprovalRow(*row) for row in stored])
        table.follow_frames()
        if (rows := list(map(astuple, table.rows))) != stored:
            connection.execute(delete(approvals))
            sql.insert(connection, approvals, rows)
        self._may_have_rows = bool(rows)


class _Approvals:
    def __init__(self, connection: Connection, batch: Batch, rows: list[ApprovalRow]) -> None:
        self._connection = connection
        self._batch = batch
        self.rows = rows

    def follow_frames(self) -> None:
        frames = list(self._batch.frames)
        ends = {call.end_frame_id: call.id for call in self._batch.finished}
        held = {row.call_id for row in self.rows}
        for frame in frames:
            if frame.kind == "event" and frame.method in _NOTES:
                self._expire(frame.at)
                with suppress(msgspec.DecodeError):  # The call then gets no answer, which means no.
                    self._noted(frame)
                held = {row.call_id for row in self.rows}
            elif frame.kind == "event" and frame.method == "session/end":
                self._clients_left([row for row in self.rows if row.session_id == frame.session_id])
            elif (call_id := ends.get(frame.id)) in held:
                self._clients_left([row for row in self.rows if row.call_id == call_id])
        if frames:
            self._expire(frames[-1].at)

    def _noted(self, frame: FrameRow) -> None:
        if frame.method == REQUESTED:
            self._asked(frame, msgspec.json.decode(frame.payload or "", type=Question))
            return
        holder = msgspec.json.decode(frame.payload or "", type=Note).id
        for row in [row for row in self.rows if row.holder == holder]:
            _rewrite(frame, frame.method, Note(row.id))
            if frame.method == USED or row.status in ("refused", "over_limit"):
                self.rows.remove(row)
            else:
                row.holder, row.status = None, "open" if row.status == "open" else "granted"

    def _asked(self, frame: FrameRow, question: Question) -> None:
        """The digests are left out of the stored event, so that they do not outlast erased arguments."""
        digests = question.server_digest, question.caller_digest, question.request_digest
        expires_at, call_id = frame.at + question.timeout_us, frame.call_id or 0
        same = [row for row in self.rows if (row.server_digest, row.caller_digest, row.request_digest) == digests]
        if free := [row for row in same if row.holder is None]:
            row, topic = max(free, key=lambda each: each.status == "granted"), RESUMED
            row.holder, row.call_id, row.session_id = question.id, call_id, frame.session_id
            row.expires_at = max(row.expires_at, expires_at)
            if row.status == "open":
                row.frame_id = frame.id
        else:
            row = ApprovalRow(
                question.id, *digests, "open", frame.id, expires_at, question.id, call_id, frame.session_id
            )
            topic = REQUESTED
            if self._is_full(question):
                row.status, topic = "over_limit", OVER_LIMIT
            self.rows.append(row)
        until = times.to_datetime(row.expires_at)
        _rewrite(frame, topic, {"id": row.id, "rule": question.rule, "reason": question.reason, "expires_at": until})

    def _is_full(self, question: Question) -> bool:
        callers = [row.caller_digest for row in self.rows if row.status == "open"]
        return len(callers) >= question.most_in_all or callers.count(question.caller_digest) >= question.most_for_caller

    def _clients_left(self, rows: list[ApprovalRow]) -> None:
        for row in rows:
            if row.status == "open":
                row.holder = None
            elif row.status == "granted" and row.holder:
                row.status = "maybe_used"

    def _expire(self, now: int) -> None:
        for row in [row for row in self.rows if row.expires_at <= now]:
            self.rows.remove(row)
            if row.status == "open":
                add_answer(self._connection, self._batch, row, REFUSED, None, "Nobody answered in time.")


def _rewrite(frame: FrameRow, topic: str | None, data: object) -> None:
    payload = msgspec.json.encode(data)
    frame.method, frame.payload, frame.size = topic, payload.decode(), len(payload)
