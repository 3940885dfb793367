"""Finds the markers of redacted secrets in stored frames.

Frames are read on demand, so recording costs nothing more and old records need no migration. What a full block of
frames holds is then cached in `secret_sightings`. Whatever changes or removes a frame calls `forget`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, delete, func, or_, select

from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.database import Database, StoreError
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.projection import FRAME_CALLER, FRAME_SOURCE
from mcp_audit.record.store.schema import frames, sessions
from mcp_audit.record.store.schema.secrets import BLOCK, secret_blocks, secret_kinds, secret_sightings
from mcp_audit.record.store.sql import Condition
from mcp_audit.relay.redaction.redactor import MARKER

OMITTED = "omitted"
"""The kind of a marker that stands for no secret, but for what a setting leaves out or a header repeats."""
UNKNOWN_KIND = "secret"

_OPENING = "[redacted:"
_NAME = re.compile(r"([\w.-]+)[\\\"'\]\s]*[:=,>\s][\\\"'\s]*(?:\w+ )?$")
_NUMBER = re.compile("[0-9]+")
_KINDS_BY_NAME = {
    OMITTED: "^(arguments|content|structuredcontent|contents|messages|mcp-param-.*)$",
    "session-id": "session",
    "password": "pass|pwd",
    "cookie": "cookie",
    "private-key": "private",
    "token": "token|auth|bearer|jwt",
    "api-key": "key",
}


class Source(NamedTuple):
    """Who sent or got a frame, and which run recorded it."""

    direction: str | None
    server: str | None
    caller: str | None
    node_id: int
    run_id: int | None


class Sighting(NamedTuple):
    """Frames that held one secret in the same way. The fields are columns of `secret_sightings`."""

    fingerprint: str
    kind: str
    place: str
    direction: str | None
    server: str | None
    caller: str | None
    node_id: int
    run_id: int | None
    first_at: int
    last_at: int
    frames: int


def contains(connection: Connection, column: ColumnElement[Any], text: str) -> Condition:
    return (func.instr if sql.is_sqlite(connection) else func.strpos)(column, text) > 0


def scan(connection: Connection, where: Condition) -> list[Sighting]:
    """The sightings in the frames that a condition on `FRAME_SOURCE` picks."""
    marked = or_(
        frames.c.redacted,
        contains(connection, frames.c.head, _OPENING),
        contains(connection, frames.c.event_id, _OPENING),
        and_(frames.c.kind == "event", contains(connection, frames.c.payload, _OPENING)),
    )
    source = frames.c.direction, sessions.c.server, FRAME_CALLER, frames.c.node_id, frames.c.run_id
    columns = frames.c["id", "at", "method", "redacted", "head", "event_id", "payload", "blob_id"]
    rows = connection.execute(select(*columns, *source).select_from(FRAME_SOURCE).where(where, marked)).all()
    if not rows:
        return []
    finder = _MarkerFinder(connection, [row[0] for row in rows])
    moments = defaultdict[tuple[Any, ...], list[int]](list)
    for _, at, method, redacted, head, event_id, payload, blob_id, *origin in rows:
        found = finder.in_text(head, "header") + finder.in_text(event_id, "header")
        if redacted or origin[0] is None:
            found += finder.in_text(payload, "command" if method == "session/start" else "payload")
            found += finder.in_blob(blob_id)
        seen = set()
        for secret in found:  # A frame counts once for each secret, in however many places it holds it.
            moments[*secret, secret[0] not in seen, *origin].append(at)
            seen.add(secret[0])
    return [
        Sighting(fingerprint, kind, place, *Source(*origin), min(times), max(times), len(times) * counts)
        for (fingerprint, kind, place, counts, *origin), times in moments.items()
    ]


def in_targets(connection: Connection, where: Condition) -> list[Sighting]:
    """A key in a server's URL is in no frame, but was sent throughout the session. `where` is on `sessions`."""
    columns = sessions.c["target", "server", "caller", "node_id", "started_at", "last_at"]
    rows = connection.execute(select(*columns).where(contains(connection, sessions.c.target, _OPENING), where)).all()
    return [
        Sighting(fingerprint, kind, "url", "c2s", server, caller, node_id, None, first_at, last_at, 0)
        for target, server, caller, node_id, first_at, last_at in rows
        for fingerprint, kind in _guessed_kinds(target).items()
    ]


async def update(database: Database) -> list[Sighting]:
    """Bring the cache up to date, and give the sightings in frames that it does not cover."""
    uncached = list[Sighting]()
    writable = True
    missing, newest_block = await database.read(_missing_blocks)
    for block in missing:
        amendment, found = await database.read(_scan_block, block)
        if writable and block < newest_block:
            writable = False
            with suppress(StoreError):  # A busy or read-only database only makes the next search slower.
                writable = await database.try_write(_store_block, block, amendment, found)
            if writable:
                continue
        uncached += found
    return uncached


def forget(connection: Connection, frame_ids: Collection[int], keep_kinds: bool = False) -> None:
    blocks = {frame_id // BLOCK for frame_id in frame_ids}
    for table in (secret_blocks, secret_sightings):
        connection.execute(delete(table).where(sql.among(connection, table.c.block, blocks)))
    if not keep_kinds:
        connection.execute(delete(secret_kinds).where(sql.among(connection, secret_kinds.c.frame_id, frame_ids)))


def _missing_blocks(connection: Connection) -> tuple[list[int], int]:
    """The blocks that are not cached, and the one that new frames go into."""
    newest = (mark(connection, "frame") + 1) // BLOCK
    oldest = connection.scalar(select(func.min(frames.c.id)))
    cached = set(connection.scalars(select(secret_blocks.c.block)))
    blocks = [] if oldest is None else range(oldest // BLOCK, newest + 1)
    return [block for block in blocks if block not in cached], newest


def _scan_block(connection: Connection, block: int) -> tuple[int, list[Sighting]]:
    within = frames.c.id.between(block * BLOCK, (block + 1) * BLOCK - 1)
    return mark(connection, "last_amendment"), scan(connection, within)


def _store_block(connection: Connection, block: int, amendment: int, found: list[Sighting]) -> bool:
    """False if something was erased since the scan, which must not come back."""
    if mark(connection, "last_amendment") != amendment:
        return False
    if connection.scalar(select(secret_blocks.c.block).where(secret_blocks.c.block == block)) is None:
        sql.insert(connection, secret_blocks, [(block,)])
        sql.insert(connection, secret_sightings, [(block, number, *row) for number, row in enumerate(found)])
    return True


class _MarkerFinder:
    """Gives the fingerprint, kind and place of each marker. Heads and blobs repeat, so each is read once."""

    def __init__(self, connection: Connection, frame_ids: Iterable[int]) -> None:
        self._connection = connection
        blocks = [frame_id // BLOCK for frame_id in frame_ids]
        nearby = secret_kinds.c.frame_id.between(min(blocks) * BLOCK, (max(blocks) + 1) * BLOCK)
        stored = select(*secret_kinds.c["fingerprint", "kind"]).where(nearby, secret_kinds.c.kind != UNKNOWN_KIND)
        self._kinds: dict[str, str] = dict(connection.execute(stored).all())
        self._found: dict[tuple[str | int, str], list[tuple[str, str, str]]] = {}

    def in_text(self, text: str | None, place: str) -> list[tuple[str, str, str]]:
        if not text:
            return []
        if (text, place) not in self._found:
            self._found[text, place] = list(self._markers(text, place))
        return self._found[text, place]

    def in_blob(self, blob_id: int | None) -> list[tuple[str, str, str]]:
        if not blob_id:
            return []
        if (blob_id, "blob") not in self._found:
            stored = payloads.fetch(self._connection, [blob_id]).values()
            text = b"".join(map(payloads.expand, stored)).decode("latin-1")
            self._found[blob_id, "blob"] = list(self._markers(text, "payload"))
        return self._found[blob_id, "blob"]

    def _markers(self, text: str, place: str) -> Iterator[tuple[str, str, str]]:
        seen = set()
        for found in MARKER.finditer(text):
            if (fingerprint := found[0][-13:-1]) not in seen:
                seen.add(fingerprint)
                yield fingerprint, self._kinds.get(fingerprint) or _guess_kind(text, found.start()), place


def _guessed_kinds(text: str) -> dict[str, str]:
    return {found[0][-13:-1]: _guess_kind(text, found.start()) for found in MARKER.finditer(text)}


def _guess_kind(text: str, start: int) -> str:
    """By the name in front of a marker, for one whose kind the recorder did not note."""
    if text[start - 1 : start] == ":" and text[start + 23 : start + 24] == "@":
        return "password"
    # Without the marker before it and without numbers, what precedes a marker repeats, so the cache answers.
    earlier = text.rfind(_OPENING, max(0, start - 71), start)
    before = text[max(0, start - 48) if earlier < 0 else earlier + 23 : start].rpartition("\n")[2]
    return _kind_after(_NUMBER.sub("0", before))


@lru_cache(4096)
def _kind_after(before: str) -> str:
    name = found[1].lower() if (found := _NAME.search(before)) else ""
    return next((kind for kind, pattern in _KINDS_BY_NAME.items() if re.search(pattern, name)), UNKNOWN_KIND)
