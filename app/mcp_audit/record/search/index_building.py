"""Builds the search index from the stored frames. The write lock is held only to store a finished bitmap."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING

from msgspec import Struct
from sqlalchemy import Connection, exists, func, select

from mcp_audit.base import offload
from mcp_audit.base.tasks import wait
from mcp_audit.record.search import bitmap, index
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema import blobs, frames
from mcp_audit.record.store.schema.search import BLOCK, PART, search_bits, search_blocks

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

log = logging.getLogger("mcp_audit")

_POLL_EVERY = 2.0
_BUILD_EVERY = 60.0
"""Each round starts a helper process. A search soon scans what has come since the last."""
_REPORT_EVERY = 30.0
_MOST_LAG = 2.0
"""While the record is more seconds than this behind the journals, building waits."""
_PAUSE_AFTER_BURST = 10.0
"""Building also waits for so many seconds after a burst of traffic."""
_BYTES_AT_ONCE = 2**20
_LIKELY_RATIO = 32
"""So that a step is short too, a blob counts as if it were compressed at most this much."""
_BLOCKS_AT_ONCE = 8
_FRAME_OVERHEAD = 100
"""The least that a frame takes in the database, beside its payload."""
_SHARE = 0.12
"""The most that a bitmap may take of what its frames take."""


class _Block(Struct):
    number: int
    amendment: int
    """The last one when the block was read."""
    size: int
    """The most bytes that its bitmap may take."""
    blob_sizes: dict[int, int]
    bits: int = 0


async def build(database: Database) -> AsyncGenerator[tuple[int, int]]:
    """Index each full block that has no bitmap. After each small step, yields the blocks done and their total."""
    missing, finished = await database.read(_missing_blocks), list[_Block]()
    for done, number in enumerate(missing):
        block, texts = await database.read(_read_block, number)
        for blob_ids in _chunks(block.blob_sizes):
            compressed = await database.read(payloads.fetch, blob_ids) if blob_ids else {}
            bits = await offload.run_in_short_lived_helper(
                bitmap.of_payloads, block.size, texts, list(compressed.values())
            )
            if bits is None:
                break  # The block stays without a bitmap, and a search that reads it reports the damage.
            block.bits |= int.from_bytes(bits, "little")
            texts = []
            yield done, len(missing)
        else:
            finished.append(block)
        if len(finished) == _BLOCKS_AT_ONCE or number == missing[-1]:
            await database.write(_store_blocks, finished)
            finished = []
            yield done + 1, len(missing)


async def keep_built(record: "OpenRecord", stopping: asyncio.Event) -> None:
    built_for = None
    while not await wait(stopping, _POLL_EVERY):
        if _is_busy(record) or built_for == (state := await record.database.read(_state)):
            continue
        reported, total = time.monotonic(), 0
        async with aclosing(build(record.database)) as steps:
            async for done, total in steps:
                while not stopping.is_set() and _is_busy(record):
                    await wait(stopping, _POLL_EVERY)
                if stopping.is_set():
                    return
                if time.monotonic() - reported > _REPORT_EVERY:
                    log.info("Building the search index: %d%%.", 100 * done // total)
                    reported = time.monotonic()
        built_for = state
        if total:
            await wait(stopping, _BUILD_EVERY)


def _is_busy(record: "OpenRecord") -> bool:
    indexer = record.indexer
    return time.monotonic() - indexer.last_busy < _PAUSE_AFTER_BURST or indexer.backlog.lag() > _MOST_LAG


def _state(connection: Connection) -> tuple[int, int]:
    """There is nothing new to index until this changes."""
    return mark(connection, "frame") // BLOCK, mark(connection, "last_amendment")


def _missing_blocks(connection: Connection) -> list[int]:
    """The newest first, since searches start there."""
    return sorted(set(index.all_blocks(connection)[:-1]) - index.indexed_blocks(connection), reverse=True)


def _read_block(connection: Connection, number: int) -> tuple[_Block, list[bytes]]:
    """Also gives the texts that are in no blob."""
    first = number * BLOCK
    query = select(*frames.c["payload", "rpc_id", "blob_id"]).where(frames.c.id.between(first, first + BLOCK - 1))
    rows = sql.many_rows(connection, query)
    texts = [payload.encode() for payload, _, _ in rows if payload]
    stored_bytes = sum(map(len, texts)) + _FRAME_OVERHEAD * len(rows)
    texts += [rpc_id.encode() for rpc_id in {rpc_id for _, rpc_id, _ in rows} if rpc_id]
    blob_sizes = {}
    if blob_ids := {blob_id for _, _, blob_id in rows if blob_id}:
        used_earlier = exists().where(frames.c.blob_id == blobs.c.id, frames.c.id + 0 < first)
        about_blobs = select(blobs.c.id, blobs.c.size, func.length(blobs.c.data), used_earlier)
        for blob_id, size, compressed, is_shared in connection.execute(
            about_blobs.where(sql.among(connection, blobs.c.id, blob_ids))
        ).all():
            blob_sizes[blob_id] = max(compressed, size // _LIKELY_RATIO)
            stored_bytes += 0 if is_shared else compressed
    size = bitmap.MOST_BYTES
    while size > max(PART, stored_bytes * _SHARE):
        size //= 2
    return _Block(number, mark(connection, "last_amendment"), size, blob_sizes), texts


def _chunks(blob_sizes: dict[int, int]) -> Iterator[list[int]]:
    """There is always one, which may be empty."""
    chunk, total = list[int](), 0
    for blob_id, size in blob_sizes.items():
        if total >= _BYTES_AT_ONCE:
            yield chunk
            chunk, total = [], 0
        chunk.append(blob_id)
        total += size
    yield chunk


def _store_blocks(connection: Connection, blocks: list[_Block]) -> None:
    """Not those that were read before an erasure, or that another process has stored."""
    amendment = mark(connection, "last_amendment")
    these = sql.among(connection, search_blocks.c.block, [block.number for block in blocks])
    stored = set(connection.scalars(select(search_blocks.c.block).where(these)))
    counts, parts = [], []
    for block in blocks:
        if block.number not in stored and block.amendment == amendment:
            bits = bitmap.shrunk(block.bits, block.size, PART)
            counts.append((block.number, len(bits) // PART))
            parts += [(block.number, start // PART, bits[start : start + PART]) for start in range(0, len(bits), PART)]
    sql.insert(connection, search_blocks, counts)
    sql.insert(connection, search_bits, parts)
