"""Reads links with their frames, and works out whether they still agree."""

from collections.abc import Collection, Iterator, Sequence
from itertools import starmap
from typing import Any

import msgspec
import zstandard
from msgspec import Struct
from sqlalchemy import Connection, func, select

from mcp_audit.protocol.rows import CallRow, FrameRow
from mcp_audit.record.evidence import entries, seal
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.seal import HASH, Link, Resealed
from mcp_audit.record.store import payloads, sql, whole_frames
from mcp_audit.record.store.database import StoreError
from mcp_audit.record.store.schema import blobs, calls, frames
from mcp_audit.record.store.schema.evidence import chain_links
from mcp_audit.record.store.sql import Condition

WINDOW = 2048
"""About how many frames are held in memory at once."""
_BLOB_BYTES = 8 * 2**20
_LARGEST_BLOB = 2**27


class Amendments(Struct, array_like=True):
    """What `Link.amended` holds."""

    entries: list[int] = []
    """The entries that log what was erased, redacted or removed."""
    leaves: dict[int, bytes] = {}
    """Those of the removed frames, for as long as any other is left."""

    @classmethod
    def of(cls, link: Link) -> "Amendments":
        try:
            return cls() if link.amended is None else msgspec.msgpack.decode(link.amended, type=cls)
        except (msgspec.DecodeError, TypeError):
            return cls()  # Changes to its frames are then reported as faults.


class Rows(Struct):
    """Some frames, with all else that their seals cover."""

    frames: dict[int, FrameRow]
    calls: dict[int | None, CallRow]
    blobs: dict[int | None, bytes]
    """Their digests."""

    @classmethod
    def load(cls, connection: Connection, ids: Collection[int], deep: bool = False) -> "Rows":
        """With `deep`, blobs are expanded and hashed, and damaged ones left out."""
        stored = whole_frames.read(connection, FrameRow, _ids(connection, frames.c.id, ids))
        found = {frame.id: frame for frame in stored}
        for frame in found.values():  # The seals cover booleans, which SQLite stores as numbers.
            frame.redacted, frame.truncated = bool(frame.redacted), bool(frame.truncated)
        call_ids = {frame.call_id for frame in found.values() if isinstance(frame.call_id, int)}
        owners = sql.many_rows(connection, select(calls).where(_ids(connection, calls.c.id, call_ids)))
        blob_ids = {frame.blob_id for frame in found.values() if isinstance(frame.blob_id, int)}
        digests = dict(_digests(connection, blob_ids, deep)) if blob_ids else {}
        return cls(found, {call.id: call for call in starmap(CallRow, owners)}, digests)


class ExaminedLink(Struct):
    link: Link
    leaves: dict[int, bytes]
    """By frame id, those of removed frames included."""
    faults: list[Fault]
    erased: int = 0
    removed: int = 0
    resealed: dict[int, Resealed] = {}


def well_formed(link: Link) -> bool:
    numbers = all(isinstance(value, int) for value in (link.frames, link.node_id, link.at))
    return numbers and 0 < link.frames <= seal.LINK_FRAMES and abs(link.at) < 2**57 and isinstance(link.digest, bytes)


def read(connection: Connection, *where: Condition) -> Iterator[Link]:
    """In the order of their frames, a page at a time."""
    query = select(chain_links).where(*where).order_by(chain_links.c.first_frame).limit(WINDOW)
    page = connection.execute(query).all()
    while page:
        yield from (Link(*row) for row in page)
        beyond = select(chain_links).where(chain_links.c.first_frame > page[-1][0], *where)
        if len(page) < WINDOW:
            return
        page = connection.execute(beyond.order_by(chain_links.c.first_frame).limit(WINDOW)).all()


def containing(connection: Connection, ids: Collection[int]) -> list[Link]:
    """The links that these frames are in."""
    start = select(func.max(chain_links.c.first_frame)).where(chain_links.c.first_frame <= frames.c.id)
    starts = select(start.correlate(frames).scalar_subquery()).where(_ids(connection, frames.c.id, ids))
    firsts = set(connection.scalars(starts)) - {None}
    wanted = set(ids)
    found = read(connection, sql.among(connection, chain_links.c.first_frame, firsts))
    return [link for link in found if well_formed(link) and not wanted.isdisjoint(link.ids)]


def windows(links: Iterator[Link], frames_each: int | None = None) -> Iterator[list[Link]]:
    window, size = list[Link](), 0
    for link in links:
        window.append(link)
        if (size := size + link.frames) >= (frames_each or WINDOW):
            yield window
            window, size = [], 0
    if window:
        yield window


def examine(connection: Connection, links: Sequence[Link], deep: bool = False) -> tuple[Rows, list[ExaminedLink]]:
    rows = Rows.load(connection, {number for link in links for number in link.ids}, deep)
    amendments = {link.first_frame: Amendments.of(link) for link in links if link.amended}
    known = entries.load(connection, {number for each in amendments.values() for number in each.entries})
    resealed = {(each.frame, each.leaf): each for _, entry in known.values() for each in entry.resealed}
    untouched = Amendments()
    return rows, [_examine(link, rows, amendments.get(link.first_frame, untouched), known, resealed) for link in links]


def _examine(
    link: Link,
    rows: Rows,
    amendments: Amendments,
    known: dict[int, tuple[str, Amendment]],
    resealed: dict[tuple[int, bytes], Resealed],
) -> ExaminedLink:
    result = ExaminedLink(link, {}, [])
    link_entries = [known[number] for number in amendments.entries if number in known]
    leaves, frame_of, blob_of, call_of = result.leaves, rows.frames.get, rows.blobs.get, rows.calls.get
    for number in link.ids:
        try:
            if (frame := frame_of(number)) is None:
                if not any(
                    topic in (entries.PRUNE, entries.DELETE) and entry.names(number) for topic, entry in link_entries
                ):
                    raise seal.MismatchError("was removed, and no entry accounts for that")
                result.removed += 1
                leaves[number] = amendments.leaves.get(number, b"")
                continue
            leaves[number] = seal.check(frame, blob_of(frame.blob_id), call_of(frame.call_id))
            if resealed and (rewrite := resealed.get((number, leaves[number]))):
                leaves[number], result.resealed[number] = rewrite.linked_leaf(frame, call_of(frame.call_id)), rewrite
            if frame.seal[0] & seal.ERASED:  # type: ignore[index]
                if not any(topic == entries.ERASE and entry.names(number) for topic, entry in link_entries):
                    raise seal.MismatchError("was erased, and no entry accounts for that")
                result.erased += 1
        except seal.MismatchError as error:
            result.faults.append(Fault(number, f"Frame {number} {error}."))
    if not result.faults and result.removed < link.frames and not agrees(link, list(leaves.values())):
        problem = (
            f"One of frames {link.first_frame} to {link.last_frame} was changed along with its seal, or their link."
        )
        result.faults.append(Fault(link.first_frame, problem))
    return result


def agrees(link: Link, leaves: list[bytes]) -> bool:
    return list(map(len, leaves)) == [HASH] * link.frames and seal.link_digest(leaves) == link.digest


def _ids(connection: Connection, column: Any, ids: Collection[int]) -> Condition:
    if ids and max(ids) - min(ids) + 1 == len(ids):
        return column.between(min(ids), max(ids))  # type: ignore[no-any-return]
    return sql.among(connection, column, ids)


def _digests(connection: Connection, ids: Collection[int], deep: bool) -> Iterator[tuple[int | None, bytes]]:
    listed = select(blobs.c.id, blobs.c.digest, blobs.c.size, func.length(blobs.c.data))
    rows = list(connection.execute(listed.where(sql.among(connection, blobs.c.id, ids))).all())
    if not deep:
        yield from (row[:2] for row in rows)
        return
    while rows:
        chunk, size = [], 0
        while rows and size < _BLOB_BYTES:
            chunk.append(rows.pop())
            size += chunk[-1][3]
        stored = payloads.fetch(connection, [row[0] for row in chunk])
        yield from (
            (number, digest) for number, digest, length, _ in chunk if _blob_matches(stored[number], digest, length)
        )


def _blob_matches(compressed: bytes, digest: bytes, size: int) -> bool:
    try:
        if not 0 <= zstandard.frame_content_size(compressed) == size <= _LARGEST_BLOB:
            return False
        return payloads.digest_of(payloads.expand(compressed), payloads.algorithm_of(digest)) == digest
    except (StoreError, zstandard.ZstdError, TypeError):
        return False
