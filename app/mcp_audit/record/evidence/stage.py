"""Seals each batch of frames, and signs the new head, in the transaction that stores them."""

import os
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple
from sqlalchemy import Connection, select

from mcp_audit.base import times
from mcp_audit.base.settings import Settings
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.evidence import entries, mutable_rows, seal
from mcp_audit.record.evidence.seal import SALT, TAG, Link
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema import calls
from mcp_audit.record.store.schema.evidence import chain_heads, chain_links

if TYPE_CHECKING:
    from mcp_audit.record.evidence.keys import Signer

_REMEMBERED = 50_000
_BYTES = [bytes([flags]) for flags in range(16)]


class ChainStage(Stage):
    """Stored rows are checked before they are sealed again, so a change by SQL is never signed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._signer: Signer | None = None
        self.reset()

    def reset(self) -> None:
        self._hash: bytes | None = None
        self._kept_at = self._last_call = 0
        self._sealed_sessions: set[str] = set()
        self._sealed_calls: set[int] = set()
        self._links: list[Link] = []

    def apply(self, connection: Connection, batch: Batch) -> None:
        if not (batch.frames or batch.sessions or batch.calls):
            return
        if not self._settings.chain.enabled and not any(map(entries.is_entry, batch.frames)):
            self.store(connection)
            self.reset()
            return
        if self._signer is None:
            from mcp_audit.record.evidence.keys import Signer  # Commands that only read never need it.

            self._signer = Signer(self._settings)
        altered = self._resume(connection, batch, self._signer) if self._hash is None else []
        entries.report_altered(batch, altered + self._check_rows(connection, batch))
        leaves = _seal(batch, _marks(batch))
        self._extend(batch, leaves)
        self._last_call = batch.ids.call

    def _resume(self, connection: Connection, batch: Batch, signer: "Signer") -> list[str]:
        from mcp_audit.record.evidence.keys import heads

        self._hash, self._last_call = seal.GENESIS, mark(connection, "call")
        if batch.node_id not in (found := heads(connection)):
            return []  # If there are links all the same, the next one will not follow from them.
        if (head := found[batch.node_id]) is None:
            return ["The head of the chain was unreadable."]
        self._hash = bytes.fromhex(head.hash)
        kept_at = connection.scalar(select(chain_heads.c.kept_at).where(chain_heads.c.node_id == batch.node_id))
        self._kept_at = kept_at if isinstance(kept_at, int) else 0
        if signer.owns(head) and head.is_valid("head"):
            return []
        return [f"The head of the chain at frame {head.frame} was not signed with this node's key."]

    def _check_rows(self, connection: Connection, batch: Batch) -> list[str]:
        """Rows that the indexer read back from the database are compared with their seals before they get new ones."""
        if len(self._sealed_sessions) > _REMEMBERED:
            self._sealed_sessions = set()
        if batch.frames and entries.is_entry(batch.frames[0]):
            return []  # An erasure or a removal has checked its sessions itself, before it took their frames away.
        problems = []
        if unverified := batch.sessions.keys() - self._sealed_sessions:
            problems += mutable_rows.altered_sessions(connection, unverified)
            self._sealed_sessions |= unverified
        if older := {number for number in batch.calls if number <= self._last_call} - self._sealed_calls:
            faults = mutable_rows.pending_faults(connection, sql.among(connection, calls.c.id, older))
            problems += [fault.problem for fault in faults.values()]
        self._sealed_calls.update(batch.calls)
        self._sealed_calls.difference_update([call.id for call in batch.finished])
        return problems

    def _extend(self, batch: Batch, leaves: list[bytes]) -> None:
        assert self._hash is not None
        for start in range(0, len(leaves), seal.LINK_FRAMES):
            part = slice(start, start + seal.LINK_FRAMES)
            members = batch.frames[part]
            latest = max([frame.at for frame in members])
            link = Link(members[0].id, len(members), batch.node_id, latest, seal.link_digest(leaves[part]))
            self._hash = link.after(self._hash)
            self._links.append(link)

    def store(self, connection: Connection) -> None:
        if not (self._links and self._signer and self._hash):
            return
        links, self._links, signer, now = self._links, [], self._signer, times.now()
        last = links[-1]
        if abs(now - self._kept_at) >= self._settings.chain.sign_every.microseconds:
            last.signed, self._kept_at = self._hash + signer.sign("link", last.last_frame, self._hash, last.at), now
        signature = signer.sign("head", last.last_frame, self._hash, now)
        sql.insert(connection, chain_links, list(map(astuple, links)))
        head = last.node_id, last.last_frame, self._hash, now, signer.public_key, signature, self._kept_at
        sql.upsert(connection, chain_heads, [head])


def _marks(batch: Batch) -> dict[int, bytes]:
    """The marks of each frame that has any. A row that changed without a frame of its own is given one."""
    flags = dict.fromkeys(batch.opening_frames, seal.OPENS)
    pending = []
    for call in batch.calls.values():
        if call.end_frame_id:
            flags[call.end_frame_id] = flags.get(call.end_frame_id, 0) | seal.ENDS
        else:
            pending.append(call)
    rows: dict[int, bytes] = {}
    last = _last_frames(batch, "call_id", {call.id for call in pending})
    for call in pending:
        frame = last.get(call.id) or _add_change_event(batch, "call/changed", call.started_at, call.session_id, call.id)
        flags[frame.id], rows[frame.id] = flags.get(frame.id, 0) | seal.PENDING, seal.row_digest(call)
    latest = _last_frames(batch, "session_id", set(batch.sessions))
    for session in batch.sessions.values():
        frame = latest.get(session.id) or _add_change_event(batch, "session/changed", session.last_at, session.id, None)
        flags[frame.id] = flags.get(frame.id, 0) | seal.SESSION
        rows[frame.id] = seal.row_digest(session) + rows.get(frame.id, b"")
    marks = {frame_id: _BYTES[value] for frame_id, value in flags.items()}
    for frame_id, digests in rows.items():
        marks[frame_id] += digests
    return marks


def _last_frames(batch: Batch, column: str, wanted: set[Any]) -> dict[Any, FrameRow]:
    """For each wanted value, the last frame that has it in this column."""
    found = {}
    for frame in reversed(batch.frames):
        if not wanted:
            break
        if (value := getattr(frame, column)) in wanted:
            found[value] = frame
            wanted.remove(value)
    return found


def _add_change_event(batch: Batch, topic: str, at: int, session_id: str, call_id: int | None) -> FrameRow:
    frame = batch.add_event(at, topic, {}, session_id=session_id)
    frame.call_id = call_id
    return frame


def _seal(batch: Batch, marked: dict[int, bytes]) -> list[bytes]:
    salts, start, leaves = os.urandom(SALT * len(batch.frames)), 0, []
    content, leaf, marks_of, call_of, digests = seal.content, seal.leaf, marked.get, batch.calls.get, batch.digests
    for frame in batch.frames:
        salt = salts[start : start + SALT]
        start += SALT
        marks, call = marks_of(frame.id, b"\0"), call_of(frame.call_id or 0)
        blob = digests[frame.blob_id] if frame.blob_id else None
        found = leaf(frame, marks, content(frame, marks[0], salt, blob, call), call)
        frame.seal = marks + salt + found[:TAG]
        leaves.append(found)
    return leaves
