"""Entries: the frames that log each erasure, redaction, correction and removal in the record."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, and_, func, or_, select

from mcp_audit.base import times
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.evidence.seal import ERASED, GENESIS, Resealed
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema import frames

ERASE, PRUNE, DELETE, ALTERED = "record/erase", "record/prune", "record/delete", "record/altered"
REDACT, CORRECT = "record/redact", "record/correct"
TOPICS = ERASE, PRUNE, DELETE, ALTERED, REDACT, CORRECT
SESSION_AMENDED = "session/amended"
"""Seals the row of a session again, after an erasure or a removal has changed it."""
BOOKKEEPING = (*TOPICS, SESSION_AMENDED)

# Whatever comes from a journal has a run, so neither a client nor a server can pass a frame off as an entry.
_OURS = and_(frames.c.kind == "event", frames.c.run_id.is_(None))
IS_ENTRY = and_(_OURS, frames.c.session_id.is_(None), frames.c.method.in_(TOPICS))
IS_BOOKKEEPING = and_(_OURS, frames.c.method.in_(BOOKKEEPING))
FLAGS = func.substr(frames.c.seal, 1, 1, type_=frames.c.seal.type)
_NOT_ERASED = or_(frames.c.seal.is_(None), bytes([ERASED]) > FLAGS)
IS_ERASABLE = and_(
    _NOT_ERASED,
    or_(frames.c.kind != "event", frames.c.session_id.is_not(None)),
    ~IS_BOOKKEEPING,
)
HAS_TEXT = or_(IS_ERASABLE, frames.c.event_id.is_not(None))
"""A frame whose payload has expired still has its event id."""
IS_ACCESS_ENTRY = and_(
    _NOT_ERASED,
    frames.c.kind == "event",
    frames.c.session_id.is_(None),
    or_(frames.c.method.startswith("access/"), frames.c.method == "settings/changed"),
)
"""It does not expire with payloads, and is erased only for a text that it holds."""


class ChainStart(Struct):
    """Where the chains begin, now that their oldest links are pruned."""

    after: int = 0
    """No frame up to this id is left."""
    hashes: dict[int, tuple[int, bytes]] = {}
    """For each node, the last frame of the last link that was dropped, and the chain's hash after it."""

    def of(self, node_id: int) -> tuple[int, bytes]:
        return self.hashes.get(node_id, (0, GENESIS))


class Amendment(Struct, omit_defaults=True):
    by: str
    reason: str | None = None
    filter_keys: list[str] = []
    """What the filter asked about. Its values are not kept: they may be the very text that was erased."""
    session: str | None = None
    before: datetime | None = None
    frames: list[tuple[int, int]] = []
    """The ids of the frames, as first and last of each range."""
    start: ChainStart | None = None
    resealed: list[Resealed] = []
    fingerprint_check: str | None = None
    """Identifies the key with which a redaction made its markers."""

    def names(self, frame_id: int) -> bool:
        place = bisect_right(self.frames, (frame_id, 2**63))
        return place > 0 and frame_id <= self.frames[place - 1][1]


def id_ranges(ids: Iterable[int]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for number in sorted(ids):
        if found and found[-1][1] == number - 1:
            found[-1] = found[-1][0], number
        else:
            found.append((number, number))
    return found


def is_entry(frame: FrameRow) -> bool:
    return frame.kind == "event" and frame.run_id is None and frame.session_id is None and frame.method in TOPICS


def load(connection: Connection, ids: Collection[int]) -> dict[int, tuple[str, Amendment]]:
    """Those of the frames that are entries, each with its topic. They are verified in their turn, like any frame."""
    found = {}
    query = select(*frames.c["id", "method", "payload"]).where(sql.among(connection, frames.c.id, ids), IS_ENTRY)
    for frame_id, topic, payload in connection.execute(query).all() if ids else ():
        with suppress(msgspec.DecodeError, TypeError):
            found[frame_id] = topic, msgspec.json.decode(payload, type=Amendment)
    return found


def start(connection: Connection) -> ChainStart:
    """Where each node's chain starts, as the newest pruning logged it."""
    newest = mark(connection, "last_prune")
    entry = load(connection, [newest] if newest else []).get(newest)
    return (entry and entry[1].start) or ChainStart()


def report_altered(batch: Batch, findings: list[str]) -> None:
    """Log signs of tampering in rows that are about to change, so that `verify` still reports them."""
    if findings:
        batch.add_event(times.now(), ALTERED, Amendment("mcp-audit", " ".join(findings[:5])))


def erasure_unfinished(connection: Connection) -> bool:
    return mark(connection, "last_erasure") > mark(connection, "last_scrubbed")
