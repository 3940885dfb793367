"""One transaction of the indexer. It works in steps of three sizes, since each cost is lowest at another one.

A *chunk* of events is parsed, paired and checked while it is in the processor's cache. A *batch* holds the rows of a
few chunks, which are sealed and written together. The batches of a transaction share one commit.
"""

import asyncio
import logging
from functools import partial
from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.util import await_

from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.record.indexer import prefetch
from mcp_audit.record.indexer.attempts import Action, Attempts
from mcp_audit.record.indexer.chunks import CHUNK_BYTES, Chunk, Journals
from mcp_audit.record.indexer.writer import BatchWriter
from mcp_audit.record.store import sql

log = logging.getLogger("mcp_audit")

_MOST_CHUNKS, _MOST_FRAMES, _MOST_BYTES = 80, 12_000, 2**26
_BURST_FRAMES, _BURST_BYTES = 800, 2**23
_SQLITE_BATCH, _POSTGRES_BATCH, _LARGEST_BATCH, _FRAMES_PER_SESSION = 1000, 1500, 4000, 10


class Transaction:
    def __init__(
        self,
        connection: Connection,
        folder: Path,
        writer: BatchWriter,
        batch: Batch,
        attempts: Attempts,
        settled_until: int | None,
    ) -> None:
        """`batch` is its first. Other nodes have indexed all their events before `settled_until`."""
        self._connection, self._writer, self._batch, self._attempts = connection, writer, batch, attempts
        self._settled_until = settled_until
        self._first_frame, self._size = batch.ids.frame, 0
        self._text_size = 0
        """About how many bytes the batch's rows hold. Blobs are stored with each chunk."""
        self._was_full = False
        self._most_events = attempts.batch_size()
        self._chunks_left = 1 if self._most_events else _MOST_CHUNKS
        self.journals = Journals(connection, folder, batch.node_id)
        self.chunk = Chunk(self.journals, batch, self._most_events)
        """The one that was read last."""
        self._plan = attempts.begin(len(self.chunk.events) * self._chunks_left, self.chunk.position)

    @property
    def deadline(self) -> int:
        return self._batch.ids.deadline

    @property
    def has_more(self) -> bool:
        """Whether there is further work to do at once."""
        return not self.chunk.waiting and (self.chunk.has_more or self._was_full or self.deadline == 1)

    @property
    def is_burst(self) -> bool:
        return self._frames >= _BURST_FRAMES or self._size >= _BURST_BYTES

    def run(self) -> None:
        """Store a few batches, and then how far they got."""
        self._index_batch()
        while self.has_more and self._has_room:
            await_(asyncio.sleep(0))  # A batch may not have let other tasks run.
            self._batch = self._writer.begin_next(self._batch)
            self.chunk = Chunk(self.journals, self._batch, None)
            self._index_batch()
        self._writer.store_state(self._connection, self._batch)
        self.journals.store_positions(self._connection)
        if self._plan is not Action.INDEX and self._batch.set_aside:
            log.error("An event could not be indexed (%s), and is set aside.", self._attempts.cause)

    @property
    def _frames(self) -> int:
        return self._batch.ids.frame - self._first_frame

    @property
    def _has_room(self) -> bool:
        return self._chunks_left > 0 and self._frames < _MOST_FRAMES and self._size < _MOST_BYTES

    def _index_batch(self) -> None:
        batch, pairing, self._text_size = self._batch, self._writer.pairing, 0
        self._pair_chunk()
        while self.chunk.has_more and self._has_room and not self._is_large(batch):
            self._writer.inspect(self._connection, batch)
            self.chunk = Chunk(self.journals, batch, None)
            self._pair_chunk()
        if self._may_end_calls():
            until, settled = self.chunk.until, self._settled_until
            pairing.expire(until if settled is None else min(until, settled))
        pairing.end()
        if batch.set_aside:
            batch.counts["set_aside", ()] += len(batch.set_aside)
        self._writer.store_rows(self._connection, batch)
        self._was_full = batch.is_full
        batch.release()

    def _pair_chunk(self) -> None:
        chunk, pairing = self.chunk, self._writer.pairing
        if self._plan is Action.INDEX:
            chunk.pair(pairing, partial(prefetch.fetch_for, self._connection, pairing), self._settled_until)
        else:
            chunk.set_aside(pairing, self._attempts.cause, alone=self._plan is Action.SET_ASIDE_ALONE)
        chunk.advance()
        if self._may_end_calls():
            chunk.end_runs(pairing)
        chunk.finish()
        self._size += chunk.size
        self._text_size += chunk.size - sum([len(frame.payload or "") for frame in self._batch.blob_frames])
        self._chunks_left -= 1

    def _may_end_calls(self) -> bool:
        """While a failure is being narrowed down, only the events themselves may be to blame for the next one."""
        return self._plan is Action.INDEX and not (self._most_events and self.chunk.taken)

    def _is_large(self, batch: Batch) -> bool:
        """Each batch writes the rows of its sessions again, so one with many sessions takes more frames."""
        fewest = _SQLITE_BATCH if sql.is_sqlite(self._connection) else _POSTGRES_BATCH
        wanted = max(fewest, min(_LARGEST_BATCH, _FRAMES_PER_SESSION * len(batch.sessions)))
        return len(batch.frames) >= wanted or batch.is_full or self._text_size >= CHUNK_BYTES
