"""The record, put together: its queries, and the indexer that keeps it current."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mcp_audit.checks.stage import Findings
from mcp_audit.evidence.stage import Chain
from mcp_audit.indexer.indexer import Indexer
from mcp_audit.settings import Settings, state
from mcp_audit.store import migrate
from mcp_audit.store.database import BusyError, Database, UnavailableError
from mcp_audit.store.queries import Queries, Query
from mcp_audit.store.schema import frames
from mcp_audit.store.views import Frame

log = logging.getLogger("mcp_audit")

_BUSY_TRIES = 3
_FOLLOW_EVERY = 0.25


class Record(Queries):
    def __init__(self, database: Database, settings: Settings, indexer: Indexer) -> None:
        super().__init__(database, settings)
        self.indexer = indexer

    async def refresh(self) -> None:
        """Take in what has been recorded since, if that can be done quickly."""
        if not self.indexer.problem:
            with suppress(UnavailableError):
                await self.indexer.catch_up(patience=0.5)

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


@asynccontextmanager
async def open_store(settings: Settings, *, catch_up: bool = True) -> AsyncIterator[Record]:
    """Open the record, creating or migrating its database. Journals are indexed first, a crashed run's too."""
    database = Database(state.database(settings))
    try:
        await migrate.prepare(database)
        indexer = Indexer(database, settings, [Findings(settings), Chain(settings)])
        if catch_up:
            await _catch_up(indexer)
        yield Record(database, settings, indexer)
    finally:
        await database.close()


async def _catch_up(indexer: Indexer) -> None:
    stalled, lag = 0, 0.0
    while True:
        try:
            await indexer.catch_up()
            return
        except BusyError as error:
            # The holder may be another indexer at work on the same journals. Wait for as long as it gets on.
            lag, before = indexer.backlog.lag(), lag
            stalled = stalled + 1 if lag >= before else 0
            if stalled >= _BUSY_TRIES:
                log.warning("%s The newest traffic is not shown.", error)
                return
