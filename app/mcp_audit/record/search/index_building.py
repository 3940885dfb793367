"""Builds the search index from the stored frames. The write lock is held only to store a finished bitmap."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from importlib import import_module
from typing import TYPE_CHECKING

from sqlalchemy import Connection, exists, func, select

from mcp_audit.base.tasks import wait
from mcp_audit.record.evidence import entries
from mcp_audit.record.search import index
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.schema import blobs, frames
from mcp_audit.record.store.schema.search import BLOCK, search_bits, search_blocks

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

log = logging.getLogger("mcp_audit")

_POLL_EVERY = 2.0
_REPORT_EVERY = 30.0
_MOST_LAG = 2.0
"""While the record is more seconds than this behind the journals, building waits."""
_PAUSE_AFTER_BURST = 10.0
"""Building also waits for so many seconds after traffic came faster than one batch at a time."""
_BYTES_AT_ONCE = 4 * 2**20
_FRAME_OVERHEAD = 100
"""The least that a frame takes in the database, beside its payload."""
_SHARE = 0.12
"""The most that a bitmap may take of what its frames take."""


async def build(database: Database) -> AsyncGenerator[tuple[int, int]]:
    """Index each full block that has no bitmap. After each small step, yields the blocks done and their total."""
    if not (missing := await database.read(_missing_blocks)):
        return
    await asyncio.to_thread(import_module, "numpy")
    from mcp_audit.record.search.bitmap import Bitmap

    for done, block in enumerate(missing):
        bitmap = Bitmap()
        amendment, texts, blob_sizes, stored_bytes = await database.read(_read_block, block)
        await asyncio.to_thread(bitmap.add, texts)
        try:
            for blob_ids in _chunks(blob_sizes):
                compressed = await database.read(payloads.fetch, blob_ids)
                await asyncio.to_thread(bitmap.add, map(payloads.expand, compressed.values()))
                yield done, len(missing)
        except payloads.DamagedError:
            continue  # The block stays without a bitmap, and a search that reads it reports the damage.
        await database.write(_store_block, block, amendment, bitmap.parts(int(stored_bytes * _SHARE)))
        yield done + 1, len(missing)


async def keep_built(record: "OpenRecord", stopping: asyncio.Event) -> None:
    built_for = None
    while not await wait(stopping, _POLL_EVERY):
        if _is_busy(record) or built_for == (state := await record.database.read(_state)):
            continue
        reported = time.monotonic()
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


def _is_busy(record: "OpenRecord") -> bool:
    indexer = record.indexer
    return time.monotonic() - indexer.last_busy < _PAUSE_AFTER_BURST or indexer.backlog.lag() > _MOST_LAG


def _state(connection: Connection) -> tuple[int, int]:
    """There is nothing new to index until this changes."""
    return entries.mark(connection, "frame") // BLOCK, entries.mark(connection, "last_amendment")


def _missing_blocks(connection: Connection) -> list[int]:
    """The newest first, since searches start there."""
    return sorted(set(index.all_blocks(connection)[:-1]) - index.indexed_blocks(connection), reverse=True)


def _read_block(connection: Connection, block: int) -> tuple[int, list[bytes], dict[int, int], int]:
    """The last amendment, the block's texts, the sizes of its blobs by id, and the least that it takes on disk."""
    first = block * BLOCK
    query = select(*frames.c["payload", "rpc_id", "blob_id"]).where(frames.c.id.between(first, first + BLOCK - 1))
    rows = connection.execute(query).all()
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
            blob_sizes[blob_id] = size
            stored_bytes += 0 if is_shared else compressed
    return entries.mark(connection, "last_amendment"), texts, blob_sizes, stored_bytes


def _chunks(blob_sizes: dict[int, int]) -> Iterator[list[int]]:
    chunk, total = list[int](), 0
    for blob_id, size in blob_sizes.items():
        chunk.append(blob_id)
        total += size
        if total >= _BYTES_AT_ONCE:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def _store_block(connection: Connection, block: int, amendment: int, parts: list[bytes]) -> None:
    """Not if something was erased since the block was read, or another process has stored it."""
    is_stored = connection.scalar(select(exists().where(search_blocks.c.block == block)))
    if not is_stored and entries.mark(connection, "last_amendment") == amendment:
        sql.insert(connection, search_blocks, [(block, len(parts))])
        sql.insert(connection, search_bits, [(block, number, bits) for number, bits in enumerate(parts)])
