"""Applies today's redaction to what is stored, in steps that each leave a record that verifies."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select, update

from mcp_audit.base.errors import AuditError
from mcp_audit.base.users import local_user
from mcp_audit.protocol.events import Kinds
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import CallRow, FrameRow
from mcp_audit.record.evidence import entries, resealing, seal
from mcp_audit.record.evidence.entries import HAS_TEXT, IS_ACCESS_ENTRY, Amendment
from mcp_audit.record.evidence.links import Rows
from mcp_audit.record.retention import erasure, text_copies
from mcp_audit.record.retention.pruning import PAUSE
from mcp_audit.record.retention.removal import counted
from mcp_audit.record.retention.stored_text import StoredTextRedactor
from mcp_audit.record.search import sightings
from mcp_audit.record.store import payloads
from mcp_audit.record.store.marks import set_mark
from mcp_audit.record.store.schema import calls, frames

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_STEP_FRAMES, _STEP_BYTES = 1000, 16 * 2**20


class Redacted(Struct):
    frames: int = 0
    other_rows: int = 0
    """Rows outside the frames that held a copy."""
    kept_in: list[str] = []
    """The columns of names that still hold a secret."""

    def __str__(self) -> str:
        return f"{counted(self.frames, 'frame')} and {counted(self.other_rows, 'other row')}"


class Redaction:
    """`known` are values that are secret wherever they turn up."""

    def __init__(self, record: "OpenRecord", known: Iterable[str] = (), by: str | None = None) -> None:
        if not record.settings.redact.enabled:
            raise AuditError("Redaction is turned off. Set redact.enabled to true first.")
        self._record, self._redactor = record, StoredTextRedactor(record.settings, known)
        self._entry = Amendment(by or local_user(), fingerprint_check=self._redactor.fingerprint_check)
        self._steps: list[list[int]] = []

    async def count(self, progress: Callable[[int, int], object]) -> Redacted:
        """Read the whole record, and note the frames that `run` is to change."""
        database, passed, self._steps = self._record.database, 0, []
        newest = await self._record.last_frame_id()
        while passed < newest and (ids := await database.read(_next_ids, passed)):
            _, changed, _ = await database.read(self._redacted, ids)
            self._steps += [list(changed.frames)] if changed.frames else []
            progress(min(passed := ids[-1], newest), newest)
        return Redacted(sum(map(len, self._steps)), len(await database.read(text_copies.find, self._redactor)))

    async def run(self, progress: Callable[[int, int], object]) -> Redacted:
        """Call `count` first."""
        total = Redacted()
        for number, ids in enumerate(self._steps, 1):
            total.frames += await self._record.indexer.amend(partial(self._store, ids))
            progress(number, len(self._steps))
            await asyncio.sleep(PAUSE)
        total.other_rows = await erasure.sweep(self._record, self._redactor, entries.REDACT, self._entry)
        await erasure.scrub(self._record)
        total.kept_in = await self._record.database.read(
            text_copies.names_holding, lambda name: self._redactor.text(name) != name
        )
        return total

    def _store(self, ids: list[int], connection: Connection, batch: Batch) -> int:
        before, after, kinds = self._redacted(connection, ids)
        if not after.frames:
            return 0

        def new_blob_id() -> int:
            batch.ids.blob += 1
            return batch.ids.blob

        bulky = [frame for frame in after.frames.values() if isinstance(frame.payload, bytes)]
        after.blobs |= payloads.move_to_blobs(connection, bulky, new_blob_id).items()
        entry_frame = resealing.store(connection, batch, entries.REDACT, self._entry, before, after, after.frames)
        for call in after.calls.values():
            if call != before.calls[call.id]:
                change = update(calls).where(calls.c.id == call.id)
                connection.execute(change.values(subject=call.subject, error=call.error))
        sightings.forget(connection, after.frames, keep_kinds=True)
        batch.secrets += kinds
        set_mark(connection, "last_erasure", entry_frame.id)
        return len(after.frames)

    def _redacted(self, connection: Connection, ids: list[int]) -> tuple[Rows, Rows, list[tuple[int, Kinds]]]:
        """The rows as they are, those frames that change with all the calls, and the kinds of the new markers."""
        before = Rows.load(connection, ids)
        after = Rows({}, {number: replace(call) for number, call in before.calls.items()}, dict(before.blobs))
        stored = payloads.fetch(connection, {frame.blob_id for frame in before.frames.values() if frame.blob_id})
        found_kinds = []
        for old in before.frames.values():
            blob = payloads.expand(stored[old.blob_id]) if old.blob_id in stored else None
            new, kinds = self._frame(old, blob)
            call = after.calls.get(old.call_id)
            if (call and self._redact_call(call, old)) or new != old:
                after.frames[old.id] = new
                found_kinds.append((old.id, kinds))
        return before, after, found_kinds

    def _frame(self, old: FrameRow, blob: bytes | None) -> tuple[FrameRow, Kinds]:
        """A copy. A payload that belongs in a blob is left as bytes."""
        new, redactor = replace(old), self._redactor
        data = payloads.whole(old.payload if isinstance(old.payload, str) else None, blob, old.blob_at) or b""
        kept, kinds = redactor.frame_payload(data, old.method, old.direction)
        if kept != data:
            new.redacted, new.blob_id, new.blob_at = True, None, None
            new.payload = kept if old.blob_id else kept.decode(errors="replace")
        new.head = old.head and redactor.head(old.head, hide_mirrors=new.redacted and not old.redacted)
        new.event_id = old.event_id and redactor.event_id(old.event_id)
        return new, kinds

    def _redact_call(self, call: CallRow, frame: FrameRow) -> bool:
        """Redact those of a call's texts that the frame's seal covers. Whether any changed."""
        texts = call.subject, call.error
        if frame.seal is None or seal.flags_of(frame) & seal.OPENS:
            call.subject = call.subject and self._redactor.text(call.subject)
        if frame.id == call.end_frame_id:
            call.error = call.error and self._redactor.text(call.error)
        return texts != (call.subject, call.error)


def _next_ids(connection: Connection, after: int) -> list[int]:
    rows = (
        select(frames.c.id, frames.c.size).where(frames.c.id > after, HAS_TEXT | IS_ACCESS_ENTRY).order_by(frames.c.id)
    )
    ids, total = [], 0
    for number, size in connection.execute(rows.limit(_STEP_FRAMES)):
        ids.append(number)
        if (total := total + size) >= _STEP_BYTES:
            break
    return ids
