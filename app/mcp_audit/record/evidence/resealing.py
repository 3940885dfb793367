"""Stores frames whose text was rewritten on request, in such a way that earlier checkpoints still hold."""

from collections.abc import Collection

import msgspec
from msgspec.structs import astuple, replace
from sqlalchemy import Connection, delete

from mcp_audit.base import times
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import CallRow, FrameRow
from mcp_audit.record.evidence import entries, links, seal
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.evidence.links import Amendments, Rows
from mcp_audit.record.evidence.seal import Resealed
from mcp_audit.record.retention import removal
from mcp_audit.record.search import index
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import set_mark
from mcp_audit.record.store.schema import frames


def store(
    connection: Connection,
    batch: Batch,
    topic: str,
    entry: Amendment,
    before: Rows,
    after: Rows,
    reseal: Collection[int],
) -> FrameRow:
    """Replace the frames, and give the entry that logs the change. Those in `reseal` no longer fit their seals.

    Call it before their calls' rows are changed: what is stored is checked before it is sealed anew.
    """
    ids = list(after.frames)
    entry_frame = batch.add_event(times.now(), topic, None)
    resealed = _reseal(connection, batch, before, after, set(reseal)) if reseal else []
    entry_frame.payload = msgspec.json.encode(replace(entry, frames=entries.id_ranges(ids), resealed=resealed)).decode()
    amended = [(link, Amendments.of(link)) for link in links.containing(connection, ids)]
    for _, amendments in amended:
        amendments.entries.append(entry_frame.id)
    removal.store_amendments(connection, amended)
    # SQLite merges pages when rows are deleted, but not when they shrink.
    connection.execute(delete(frames).where(sql.among(connection, frames.c.id, ids)))
    sql.insert(connection, frames, sorted(map(astuple, after.frames.values())))
    index.forget(connection, ids)
    removal.drop_unused_blobs(connection, before.frames.values())
    set_mark(connection, "last_amendment", entry_frame.id)
    return entry_frame


def _reseal(connection: Connection, batch: Batch, before: Rows, after: Rows, ids: set[int]) -> list[Resealed]:
    """Frames that were recorded with the chain turned off are in no link, and stay without a seal."""
    found, problems = [], []
    for window in links.windows(iter(links.containing(connection, ids))):
        for result in links.examine(connection, window)[1]:
            problems += [fault.problem for fault in result.faults[:1]]
            for number in sorted(ids.intersection(result.leaves)):
                old, new = before.frames[number], after.frames[number]
                blob, call = after.blobs.get(new.blob_id), after.calls.get(new.call_id)
                new.seal = seal.new_seal(new, blob, call)
                leaf = seal.check(new, blob, call)
                old_call = before.calls.get(old.call_id)
                if _beside_content(new, call) != _beside_content(old, old_call):
                    found.append(Resealed(number, leaf, first_leaf=result.leaves[number]))
                elif earlier := result.resealed.get(number):
                    found.append(replace(earlier, leaf=leaf))
                else:
                    content = seal.content_of(old, before.blobs.get(old.blob_id), old_call)
                    found.append(Resealed(number, leaf, content, old.redacted))
    entries.report_altered(batch, problems)
    return found


def _beside_content(frame: FrameRow, call: CallRow | None) -> bytes:
    """A digest of all that the frame's leaf covers, other than its content and whether that is redacted."""
    return seal.leaf(replace(frame, redacted=False), seal.marks_of(frame), b"", call)
