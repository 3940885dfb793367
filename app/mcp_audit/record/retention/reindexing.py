"""Indexes the events that were set aside, once whatever stopped them has been fixed."""

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.events import Event, Noted, Opened, Peer
from mcp_audit.protocol.pairing import set_aside
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.parsing import parse_event
from mcp_audit.protocol.pairing.state import Channel
from mcp_audit.protocol.rows import CallRow, FrameRow
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.indexer import prefetch
from mcp_audit.record.retention import outcomes
from mcp_audit.record.retention.payload_erasure import erase_payloads
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.database import RejectedDataError
from mcp_audit.record.store.health import SET_ASIDE
from mcp_audit.record.store.schema import frames

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_STEP = 500


class Reindexed(Struct):
    indexed: int = 0
    failed: list[int] = []
    """The frames that are still set aside."""
    probes: int = 0
    """Those that were stored as failures, and are now `unsupported`."""


async def reindex(record: "OpenRecord", by: str) -> Reindexed:
    """Each exchange is indexed in one transaction, which also erases its set-aside copy."""
    result = Reindexed()
    for ids in await record.database.read(_by_exchange):
        try:
            answered = await record.indexer.amend(partial(_index, record, ids, by))
        except Exception as error:
            if isinstance(error, AuditError) and not isinstance(error, RejectedDataError):
                raise
            result.failed += ids
        else:
            result.indexed += len(ids)
            await _correct(record, answered, Amendment(by, "Its answer has been indexed."))
    probes = await record.database.read(outcomes.refused_probes)
    await _correct(record, probes, Amendment(by, "A refused probe is no error."))
    result.probes = len(probes)
    return result


async def _correct(record: "OpenRecord", corrected: list[CallRow], entry: Amendment) -> None:
    for start in range(0, len(corrected), _STEP):
        await record.indexer.amend(partial(outcomes.correct, corrected[start : start + _STEP], entry))


def _by_exchange(connection: Connection) -> list[list[int]]:
    exchanges = defaultdict[tuple[object, ...], list[int]](list)
    query = select(*frames.c["id", "run_id", "head"]).select_from(SET_ASIDE).order_by(frames.c.id)
    for frame_id, run_id, head in connection.execute(query):
        event = set_aside.restore(head, b"")
        exchanges[(frame_id,) if isinstance(event, Noted) else (run_id, event.channel)].append(frame_id)
    return list(exchanges.values())


def _index(record: "OpenRecord", ids: list[int], by: str, connection: Connection, batch: Batch) -> list[CallRow]:
    """Gives the calls whose outcomes are to be corrected."""
    query = select(frames).select_from(SET_ASIDE).where(sql.among(connection, frames.c.id, ids)).order_by(frames.c.id)
    if not (rows := [FrameRow(*row) for row in connection.execute(query)]):
        return []
    events = [set_aside.restore(row.head or "", _payload(connection, row)) for row in rows]
    erase_payloads(
        connection, batch, [row.id for row in rows], Amendment(by, "Its event has been indexed."), expiry=True
    )
    _pair(connection, record.indexer.pairing, rows[0], events)
    return list(outcomes.answered_late(connection, batch))


def _pair(connection: Connection, pairing: Pairer, first: FrameRow, events: list[Event]) -> None:
    """On a channel of their own, as the original one may still be open."""
    key = run_id, number = first.run_id or 0, -1
    for session in prefetch.sessions_by_id(connection, [first.session_id] if first.session_id else []):
        pairing.sessions.remember(session)
        if not isinstance(events[0], Opened):
            peer = Peer(session.server, "stdio" if session.transport == "stdio" else "http", session.caller)
            channel = Channel(*key, peer, "" if session.transport == "stdio" else "POST", not session.inferred)
            channel.session_id, channel.call_id, channel.reindexed = session.id, first.call_id, True
            pairing.state.channels[key] = channel
    parsed = [parse_event(run_id, replace(event, channel=number)) for event in events]
    prefetch.fetch_for(connection, pairing, parsed)
    for each in parsed:
        pairing.feed(each)
    if channel_left := pairing.state.channels.get(key):
        pairing.abandon(channel_left, times.now(), "The rest of its exchange was indexed without it.")
    pairing.end()


def _payload(connection: Connection, row: FrameRow) -> bytes:
    blob = payloads.fetch(connection, [row.blob_id]).get(row.blob_id) if row.blob_id else None
    text = row.payload if isinstance(row.payload, str) else None
    return payloads.whole(text, blob and payloads.expand(blob), row.blob_at) or b""
