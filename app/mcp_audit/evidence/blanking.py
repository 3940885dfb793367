"""One transaction's erasure of payloads, and of what was derived from them. The frames themselves stay."""

from collections.abc import Collection

import msgspec
from msgspec.structs import astuple, replace
from sqlalchemy import Connection, delete, select

from mcp_audit import checks, times
from mcp_audit.evidence import entries, links, removal, seal, vouching
from mcp_audit.evidence.entries import Entry
from mcp_audit.evidence.links import Amendments, Rows
from mcp_audit.indexer.batch import Batch
from mcp_audit.indexer.state import Ask, Channel, Item
from mcp_audit.store import sql
from mcp_audit.store.rows import FrameRow, SessionRow
from mcp_audit.store.schema import frames, open_items

_HANDSHAKES = "initialize", "server/discover"


def blank(
    connection: Connection, batch: Batch, ids: Collection[int], entry: Entry, expiry: bool = False
) -> list[FrameRow]:
    """Gives the frames as they were. With `expiry`, their time is up: nobody has asked for them to be forgotten."""
    account = batch.add_event(times.now(), entries.ERASE, replace(entry, frames=entries.stretches(ids)))
    rows = Rows.load(connection, ids)
    before = list(rows.frames.values())
    amended = [(link, Amendments.of(link)) for link in links.holding(connection, ids)]
    for _, amendments in amended:
        amendments.entries.append(account.id)
    removal.store_amendments(connection, amended)
    after = [seal.erased(frame, rows.blobs.get(frame.blob_id), rows.calls.get(frame.call_id)) for frame in before]
    # SQLite merges pages when rows are deleted, but not when they shrink.
    connection.execute(delete(frames).where(sql.among(connection, frames.c.id, ids)))
    sql.insert(connection, frames, sorted(map(astuple, after)))
    removal.drop_unused_blobs(connection, before)
    for column, flag in (("subject", seal.OPENS), ("error", seal.ENDS)):
        sources = {frame.call_id for frame in before if frame.seal is None or seal.flags_of(frame) & flag}
        removal.clear_calls(connection, column, sources - {None})
    _blank_sessions(connection, batch, before, expiry)
    entries.set_mark(connection, "last_amendment", account.id)
    if not expiry:
        checks.forget(connection, ids, erased=True)
        _blank_open_items(connection, before)
        entries.set_mark(connection, "last_erasure", account.id)
    return before


def _blank_sessions(connection: Connection, batch: Batch, erased: list[FrameRow], expiry: bool) -> None:
    stored = removal.load_sessions(connection, {frame.session_id for frame in erased if frame.session_id})
    blanked = {session.id: replace(session) for session in stored}
    for frame in erased:
        if session := blanked.get(frame.session_id or ""):
            _blank_session(session, frame, expiry)
    if changed := [session.id for session in stored if blanked[session.id] != session]:
        entries.report_altered(batch, vouching.altered_sessions(connection, changed, sealed_only=True))
        for name in changed:
            removal.reseal(batch, blanked[name], blanked[name].last_at)


def _blank_session(session: SessionRow, frame: FrameRow, expiry: bool) -> None:
    if frame.method == "session/start":
        session.command = None
    elif frame.kind == "resp" and frame.method in _HANDSHAKES:
        session.server_capabilities = None
    elif frame.kind == "req" and (told := session.client_capabilities) not in (None, "{}"):
        # Without a handshake, a client repeats its capabilities in each request.
        repeats = not expiry and (frame.blob_id is not None or str(told) in str(frame.payload))
        if repeats or frame.method in _HANDSHAKES or frame.at == session.started_at:
            session.client_capabilities = None


def _blank_open_items(connection: Connection, erased: list[FrameRow]) -> None:
    """What the pairing remembers of exchanges that are still open would otherwise come back in later rows."""
    call_ids = {frame.call_id for frame in erased} - {None}
    exchanges = {frame.exchange_id for frame in erased} - {None}
    started = {frame.session_id for frame in erased if frame.method == "session/start"}
    changed = []
    for key, value in connection.execute(select(open_items)).all():
        item = msgspec.msgpack.decode(value, type=Item)
        if isinstance(item, Ask) and item.call_id in call_ids:
            item.fate = item.fate and (item.fate[0], None)
        elif isinstance(item, Channel):
            if item.failure and item.exchange_id in exchanges:
                item.failure = item.failure[0], None
            if item.session_id in started:
                item.peer = replace(item.peer, command=None)
        if (encoded := msgspec.msgpack.encode(item)) != value:
            changed.append((key, encoded))
    sql.upsert(connection, open_items, changed)
