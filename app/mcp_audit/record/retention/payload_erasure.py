"""One transaction's erasure of payloads, and of what was derived from them. The frames themselves stay."""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, select

from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.state import Channel, Item, PendingRequest
from mcp_audit.protocol.rows import FrameRow, SessionRow
from mcp_audit.record.evidence import entries, mutable_rows, resealing, seal
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.evidence.links import Rows
from mcp_audit.record.findings.removal import erase_definitions
from mcp_audit.record.retention import removal, text_copies
from mcp_audit.record.search import sightings
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import set_mark
from mcp_audit.record.store.schema import open_items
from mcp_audit.record.store.schema.checks import session_notes

_HANDSHAKES = "initialize", "server/discover"


def erase_payloads(
    connection: Connection, batch: Batch, ids: Collection[int], entry: Amendment, expiry: bool = False
) -> list[FrameRow]:
    """Gives the frames as they were. With `expiry`, retention removes the payloads, and derived text may stay."""
    rows = Rows.load(connection, ids)
    before = list(rows.frames.values())
    erased = {
        frame.id: seal.erased(frame, rows.blobs.get(frame.blob_id), rows.calls.get(frame.call_id)) for frame in before
    }
    # A seal covers the event id apart from the content, so a frame that loses its id needs a new seal.
    with_event_id = [] if expiry else [frame.id for frame in before if frame.event_id is not None]
    for number in with_event_id:
        erased[number].event_id = None
    bare_calls = {number: replace(call, subject=None, error=None) for number, call in rows.calls.items()}
    after = Rows(erased, bare_calls, {})
    entry_frame = resealing.store(connection, batch, entries.ERASE, entry, rows, after, with_event_id)
    sightings.forget(connection, ids)
    for column, flag in (("subject", seal.OPENS), ("error", seal.ENDS)):
        sources = {frame.call_id for frame in before if frame.seal is None or seal.flags_of(frame) & flag}
        removal.clear_calls(connection, column, sources - {None})
    _erase_in_sessions(connection, batch, before, expiry)
    if not expiry:
        erase_definitions(connection, ids)
        _erase_in_open_items(connection, before)
        _erase_session_states(connection, before)
        set_mark(connection, "last_erasure", entry_frame.id)
    return before


def _erase_in_sessions(connection: Connection, batch: Batch, erased: list[FrameRow], expiry: bool) -> None:
    stored = removal.load_sessions(connection, {frame.session_id for frame in erased if frame.session_id})
    cleared = {session.id: replace(session) for session in stored}
    for frame in erased:
        if session := cleared.get(frame.session_id or ""):
            _erase_in_session(session, frame, expiry)
    if changed := [session.id for session in stored if cleared[session.id] != session]:
        entries.report_altered(batch, mutable_rows.altered_sessions(connection, changed, sealed_only=True))
        for name in changed:
            removal.reseal(batch, cleared[name], cleared[name].last_at)


def _erase_in_session(session: SessionRow, frame: FrameRow, expiry: bool) -> None:
    if frame.method == "session/start":
        session.command = None
    elif frame.kind == "resp" and frame.method in _HANDSHAKES:
        session.server_capabilities = None
    elif frame.kind == "req" and (capabilities := session.client_capabilities) not in (None, "{}"):
        # Without a handshake, a client repeats its capabilities in each request.
        repeats = not expiry and (frame.blob_id is not None or str(capabilities) in str(frame.payload))
        if repeats or frame.method in _HANDSHAKES or frame.at == session.started_at:
            session.client_capabilities = None


def _erase_session_states(connection: Connection, erased: list[FrameRow]) -> None:
    """A session's state does not say which frame each of its texts came from, so all of them are removed."""
    touched = sql.among(connection, session_notes.c.session_id, {frame.session_id for frame in erased} - {None})
    states = connection.execute(select(session_notes).where(touched)).all()
    sql.upsert(connection, session_notes, [(name, text_copies.without_text(state)) for name, state in states])


def _erase_in_open_items(connection: Connection, erased: list[FrameRow]) -> None:
    """What the pairing remembers of exchanges that are still open would otherwise come back in later rows."""
    call_ids = {frame.call_id for frame in erased} - {None}
    exchanges = {frame.exchange_id for frame in erased} - {None}
    started = {frame.session_id for frame in erased if frame.method == "session/start"}
    changed = []
    for key, value in connection.execute(select(open_items)).all():
        item = msgspec.msgpack.decode(value, type=Item)
        if isinstance(item, PendingRequest) and item.call_id in call_ids:
            item.end_outcome, item.progress_token = item.end_outcome and (item.end_outcome[0], None), None
        elif isinstance(item, Channel):
            if item.failure and item.exchange_id in exchanges:
                item.failure = item.failure[0], None
            if item.session_id in started:
                item.peer = replace(item.peer, command=None)
        if (encoded := msgspec.msgpack.encode(item)) != value:
            changed.append((key, encoded))
    sql.upsert(connection, open_items, changed)
