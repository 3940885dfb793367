"""The record, put together: its queries, and the indexer that keeps it current."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, closing, suppress
from typing import Final

from sqlalchemy import Connection

from mcp_audit.base import text
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.access_log import AccessLog
from mcp_audit.record.approvals.stage import ApprovalsStage
from mcp_audit.record.evidence.stage import ChainStage
from mcp_audit.record.indexer.indexer import Indexer
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.store import health, migrate
from mcp_audit.record.store.database import BusyError, Database, StoreError, UnavailableError
from mcp_audit.record.store.queries import Queries, Query
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.views import Frame
from mcp_audit.relay.journal import reader

log = logging.getLogger("mcp_audit")

READ_PATIENCE: Final = 10.0
"""The seconds that a read may wait for the journals. It does not wait so long if it can tell that more are needed."""
GATE_PATIENCE: Final = 30.0
"""The seconds without any progress after which a gate gives up."""
_ESTIMATE_AFTER: Final = 2.5
_STEP: Final = 0.5
_FOLLOW_EVERY: Final = 0.25


class OpenRecord(Queries):
    def __init__(self, database: Database, settings: Settings, indexer: Indexer) -> None:
        super().__init__(database, settings)
        self.indexer = indexer
        self.access_log = AccessLog(database, settings, lambda: self.secret_search)
        self.lag = 0.0
        """The seconds of traffic that were missing after the last attempt to catch up; 0 if it succeeded."""
        self._obstacle = ""

    async def refresh(self) -> None:
        """Take in what has been recorded since, if that can be done quickly."""
        current = False
        if not self.indexer.problem:
            with suppress(UnavailableError):
                current = await self.indexer.catch_up(_STEP)
        self.lag = 0.0 if current else self.indexer.backlog.lag()
        if current:
            await self.index_access_log()

    async def index_access_log(self) -> None:
        """Take in its new entries, unless that means waiting for the database. They then stay in the journal."""
        runs = [run for run in reader.runs(self.indexer.folder) if run.is_access_log]
        with suppress(AuditError):
            if not self.indexer.backlog.is_indexed(runs):
                await self.indexer.read_positions(runs)
                if not self.indexer.backlog.is_indexed(runs) and await self.database.is_free():
                    await self.indexer.catch_up(_STEP, runs)

    async def measure_lag(self) -> None:
        """Set `lag` while another process does the indexing."""
        await self.indexer.read_positions(reader.runs(self.indexer.folder))
        self.lag = self.indexer.backlog.lag()

    async def catch_up(self) -> None:
        """For a read: index what the journals hold if that takes seconds, and log what its answer may lack."""
        started = time.monotonic()
        async with aclosing(self._index_backlog(reader.traffic_runs(self.indexer.folder))) as steps:
            async for done, total in steps:
                waited = time.monotonic() - started
                if waited > _ESTIMATE_AFTER and (waited > READ_PATIENCE or waited * total > READ_PATIENCE * done):
                    log.warning("%s", f"{behind(self.lag)} {self._obstacle}".rstrip())
                    break
            else:
                await self.index_access_log()
        if count := await self.database.read(health.count_set_aside):
            log.warning("%s", health.set_aside_notice(count))

    async def wait_until_indexed(self, progress: Callable[[int, int], object] | None = None) -> None:
        """For a gate: index all that the journals hold now, however long that takes. `progress` gets bytes."""
        runs = reader.runs(self.indexer.folder)
        await self._wait_for([run for run in runs if not run.is_access_log], progress)
        try:
            await self._wait_for([run for run in runs if run.is_access_log], progress)
        except StoreError as error:  # Whoever may only read the database, or finds its disk full, can still check it.
            log.warning("Entries of the access log are still in the journal, and are left out. %s", error)

    async def _wait_for(self, wanted: list[reader.Run], progress: Callable[[int, int], object] | None) -> None:
        best, moved_at = 0, time.monotonic()
        async with aclosing(self._index_backlog(wanted)) as steps:
            async for done, total in steps:
                if progress:
                    progress(done, total)
                if done > best:
                    best, moved_at = done, time.monotonic()
                elif time.monotonic() - moved_at > GATE_PATIENCE:
                    lag = f"{text.duration(self.lag * 1000)} behind" if self.lag else "behind"
                    raise AuditError(f"The record is {lag} and is not catching up. {self._obstacle}".rstrip())

    async def _index_backlog(self, wanted: list[reader.Run]) -> AsyncGenerator[tuple[int, int]]:
        """Yields the bytes done and their total, each time that a step has not been enough."""
        total = 0
        while True:
            try:
                if await self.indexer.catch_up(_STEP, wanted):
                    self.lag = 0.0
                    return
                await asyncio.sleep(0.01)
            except BusyError as error:  # The holder may be another indexer, at work on the same journals.
                self._obstacle = str(error)
            left, self.lag = self.indexer.backlog.size(wanted), self.indexer.backlog.lag()
            if left < total:
                self._obstacle = ""
            total = max(total, left)
            yield total - left, total

    async def follow(self, query: Query = "", *, after: int, preview: int | None = None) -> AsyncIterator[list[Frame]]:
        """Batches of the frames after an id, for ever. An empty one says that all is told for now."""
        while True:
            await self.refresh()
            newest = await self.last_frame_id()
            if newest > after:
                async for batch in self.all_frames(query, after=after, also=frames.c.id <= newest, preview=preview):
                    yield batch
                after = newest
            yield []
            await asyncio.sleep(_FOLLOW_EVERY)


class _FindingsOnDemand(Stage):
    """Loads the checks for the first batch that needs them. Most commands index only their entry in the access log."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stage: Stage | None = None

    def reset(self) -> None:
        if self._stage:
            self._stage.reset()

    def inspect(self, connection: Connection, batch: Batch) -> None:
        if not self._stage:
            if batch.frames and not batch.sessions and all(map(_is_access_entry, batch.frames)):
                return
            from mcp_audit.record.findings.stage import FindingsStage

            self._stage = FindingsStage(self._settings)
        self._stage.inspect(connection, batch)

    def store(self, connection: Connection) -> None:
        if self._stage:
            self._stage.store(connection)


def _is_access_entry(frame: FrameRow) -> bool:
    return frame.kind == "event" and (frame.method or "").startswith("access/")


def behind(lag: float) -> str:
    return f"The record is {text.duration(lag * 1000)} behind: newer traffic is still in the journal, and is left out."


@asynccontextmanager
async def open_store(settings: Settings, *, catch_up: bool = True) -> AsyncIterator[OpenRecord]:
    """Open the record, creating or migrating its database. Journals are indexed first, a crashed run's too."""
    database = Database(state.database(settings))
    try:
        await migrate.prepare(database)
        record = OpenRecord(
            database,
            settings,
            Indexer(database, settings, [ApprovalsStage(), _FindingsOnDemand(settings), ChainStage(settings)]),
        )
        if catch_up:
            await record.catch_up()
        with closing(record.access_log):
            yield record
    finally:
        await database.close()
