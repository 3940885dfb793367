"""One transaction's removal of frames, with the rows that depend on them, in such a way that the chain still holds."""

from collections.abc import Collection, Iterable

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, and_, bindparam, delete, exists, select, update

from mcp_audit.base import times
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import CallRow, FrameRow, SessionRow
from mcp_audit.record.evidence import entries, links, mutable_rows, seal
from mcp_audit.record.evidence.entries import Amendment, ChainStart
from mcp_audit.record.evidence.links import Amendments, Rows
from mcp_audit.record.evidence.seal import Link
from mcp_audit.record.findings.removal import erase_definitions, forget_frames, forget_sessions
from mcp_audit.record.search import index, sightings
from mcp_audit.record.store import rollups, sql
from mcp_audit.record.store.marks import set_mark
from mcp_audit.record.store.schema import blobs, calls, frames, names, sessions
from mcp_audit.record.store.schema.evidence import chain_links

CONNECTED = and_(sessions.c.ended_at.is_(None), sessions.c.transport.in_(("stdio", "sse")))


class Removal(Struct):
    sessions: int = 0
    calls: int = 0
    frames: int = 0

    def __add__(self, other: "Removal") -> "Removal":
        return Removal(self.sessions + other.sessions, self.calls + other.calls, self.frames + other.frames)

    def __str__(self) -> str:
        return f"{counted(self.sessions, 'session')}, {counted(self.calls, 'call')} and {counted(self.frames, 'frame')}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def remove(connection: Connection, batch: Batch, ids: Collection[int], entry: Amendment) -> Removal:
    """It is a pruning if `entry` has a start, and else a deletion on request."""
    entry = msgspec.structs.replace(entry, frames=entries.id_ranges(ids))
    entry_frame = batch.add_event(times.now(), entries.PRUNE if entry.start else entries.DELETE, entry)
    rows = Rows.load(connection, ids)
    gone = list(rows.frames.values())
    touched = {frame.session_id for frame in gone if frame.session_id}
    faults = _keep_leaves(connection, set(ids), entry_frame.id) + mutable_rows.altered_sessions(
        connection, touched, sealed_only=True
    )
    entries.report_altered(batch, faults)
    connection.execute(delete(frames).where(sql.among(connection, frames.c.id, ids)))
    drop_unused_blobs(connection, gone)
    sightings.forget(connection, ids)
    index.forget(connection, ids)
    forget_frames(connection, gone)
    if not entry.start:
        erase_definitions(connection, ids)
    senders = load_sessions(connection, touched)
    removed_calls = _remove_calls(connection, rows)
    removal = Removal(
        _remove_sessions(connection, batch, touched, keep_connected=bool(entry.start)),
        removed_calls,
        sum(frame.run_id is not None or frame.method not in entries.BOOKKEEPING for frame in gone),
    )
    _forget_unused_names(connection, senders, rows.calls.values())
    if entry.start:
        connection.execute(delete(chain_links).where(chain_links.c.first_frame <= entry.start.after))
        set_mark(connection, "last_prune", entry_frame.id)
    set_mark(connection, "last_amendment", entry_frame.id)
    return removal


def drop_unused_blobs(connection: Connection, former_users: Iterable[FrameRow]) -> None:
    if ids := {frame.blob_id for frame in former_users if frame.blob_id}:
        unused = ~exists().where(frames.c.blob_id == blobs.c.id)
        connection.execute(delete(blobs).where(sql.among(connection, blobs.c.id, ids), unused))


def clear_calls(connection: Connection, column: str, ids: Collection[int | None]) -> None:
    if ids:
        holding = sql.among(connection, calls.c.id, ids), calls.c[column].is_not(None)
        connection.execute(update(calls).where(*holding).values({column: None}))


def store_amendments(connection: Connection, amended: list[tuple[Link, Amendments]]) -> None:
    if amended:
        change = update(chain_links).where(chain_links.c.first_frame == bindparam("first"))
        rows = [{"first": link.first_frame, "amended": msgspec.msgpack.encode(each)} for link, each in amended]
        connection.execute(change, rows)


def load_sessions(connection: Connection, ids: Collection[str]) -> list[SessionRow]:
    query = select(sessions).where(sql.among(connection, sessions.c.id, ids))
    return [SessionRow(*row) for row in connection.execute(query).all()]


def reseal(batch: Batch, session: SessionRow, at: int) -> None:
    batch.sessions[session.id] = session
    batch.add_event(at, entries.SESSION_AMENDED, {}, session_id=session.id)


def _keep_leaves(connection: Connection, ids: set[int], entry_frame: int) -> list[str]:
    """Verify frames before removing them. Otherwise an attacker could have one pruned by making it look old."""
    problems = list[str]()
    for window in links.windows(iter(links.containing(connection, ids))):
        rows, results = links.examine(connection, window)
        amended = []
        for result in results:
            link = result.link
            problems += [fault.problem for fault in result.faults[:1]]
            staying = {number for number in link.ids if number in rows.frames} - ids
            leaves = {number: leaf for number, leaf in result.leaves.items() if staying and number not in staying}
            amended.append((link, Amendments([*Amendments.of(link).entries, entry_frame], leaves)))
        store_amendments(connection, amended)
    return problems


def _forget_unused_names(connection: Connection, senders: list[SessionRow], made: Iterable[CallRow]) -> None:
    callers = {row.caller for row in senders} | {call.caller for call in made}
    for field, values in (("caller", callers), ("client", {session.client for session in senders})):
        unused = [names.c.field == field, sql.among(connection, names.c.name, values - {None})]
        if field == "caller":
            unused.append(~exists().where(calls.c.caller == names.c.name))
        connection.execute(delete(names).where(*unused, ~exists().where(sessions.c[field] == names.c.name)))


def _remove_calls(connection: Connection, rows: Rows) -> int:
    """A call goes with the frame that ends it or, while it is pending, with the last that it has."""
    ended = [call for call in rows.calls.values() if call.end_frame_id in rows.frames]
    rollups.remove(connection, ended)
    pending = [call.id for call in rows.calls.values() if call.end_frame_id is None]
    bare = select(calls.c.id).where(
        sql.among(connection, calls.c.id, pending), ~exists().where(frames.c.call_id == calls.c.id)
    )
    removed_ids = {call.id for call in ended}.union(connection.scalars(bare) if pending else ())
    connection.execute(delete(calls).where(sql.among(connection, calls.c.id, removed_ids)))
    opened = {frame.call_id for frame in rows.frames.values() if seal.flags_of(frame) & seal.OPENS}
    clear_calls(connection, "subject", opened - removed_ids)
    return len(removed_ids)


def _remove_sessions(connection: Connection, batch: Batch, ids: set[str], keep_connected: bool) -> int:
    """A session goes with its last frame. One that stays and has lost the frame that sealed its row gets a new one."""
    which, bare = sql.among(connection, sessions.c.id, ids), ~exists().where(frames.c.session_id == sessions.c.id)
    emptied = set(connection.scalars(select(sessions.c.id).where(which, bare)))
    removed_ids = (
        set(connection.scalars(select(sessions.c.id).where(which, bare, ~CONNECTED))) if keep_connected else emptied
    )
    # A task may have ended in another session, and so outlast its own.
    rollups.change_clients(connection, rollups.stored_clients(connection, removed_ids), {})
    connection.execute(delete(sessions).where(sql.among(connection, sessions.c.id, removed_ids)))
    forget_sessions(connection, removed_ids)
    for session in load_sessions(connection, mutable_rows.session_faults(connection, which)):
        reseal(batch, session, times.now() if session.id in emptied else session.last_at)
    return len(removed_ids)


def next_start(connection: Connection, due: int, kept: int) -> ChainStart:
    """Where the chains can begin if frame `kept` is the first to stay, and all up to the time `due` may go.

    Only the oldest links are dropped: each frame that is left must stay tied to later signatures by hashes alone.
    """
    start = entries.start(connection)
    for link in links.read(connection):
        if not links.well_formed(link) or link.last_frame >= kept or link.at > due:
            kept = min(kept, link.first_frame)
            break
        start.hashes[link.node_id] = link.last_frame, link.after(start.of(link.node_id)[1])
    start.after = max(start.after, kept - 1)
    return start
