"""Moves journals into the database. Any process may do it: a position commits with the rows that it produced."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.base.tasks import wait
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.rows import RunRow
from mcp_audit.record.indexer import replicas
from mcp_audit.record.indexer.attempts import Attempts
from mcp_audit.record.indexer.backlog import Backlog
from mcp_audit.record.indexer.chunks import stored_runs
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.indexer.transaction import Transaction
from mcp_audit.record.indexer.writer import BatchWriter, stored_ids
from mcp_audit.record.store.database import BusyError, Database, RejectedDataError, UnavailableError
from mcp_audit.relay.journal import reader
from mcp_audit.relay.journal.reader import Run

T = TypeVar("T")
log = logging.getLogger("mcp_audit")

TICK = 0.5
"""Seconds between batches. Readers do not wait for the next: they index for themselves."""
_LOOKS_A_TICK = 10

_NOT_THE_EVENTS_FAULT = (AuditError, OSError, asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit)


class Indexer:
    def __init__(self, database: Database, settings: Settings, stages: Sequence[Stage] = ()) -> None:
        self.node_id = 0
        """0 until this state folder has added to the record. One that only reads it, say a copy, changes nothing."""
        self._node_name = state.node_name(settings)
        self.folder = state.journal_folder(settings)
        self.problem: str | None = None
        """Why the last batch failed, if it did."""
        self.batches = 0
        """How many transactions this indexer has committed."""
        self.last_busy = -math.inf
        """When, by `time.monotonic`, a burst of traffic was last indexed."""
        self._database = database
        self._writer = BatchWriter(stages)
        self._replicas = replicas.Replicas()
        self._lock = asyncio.Lock()
        self._rows: dict[str, RunRow] = {}
        self._deadline = 0
        self._attempts = Attempts(self.folder)
        self._runs_continuously = False

    async def catch_up(self, patience: float | None = None, wanted: list[Run] | None = None) -> bool:
        """Index all the traffic that the journals hold now, or all that they held when `wanted` was listed.

        False if that takes longer than `patience`, or must wait for another node.
        """
        await self._find_node()
        wanted, started = reader.traffic_runs(self.folder) if wanted is None else wanted, time.monotonic()
        while not self._has_indexed(wanted):
            if patience is not None and time.monotonic() - started > patience:
                return False
            async with self._lock:
                present = {run.name for run in reader.runs(self.folder)}
                wanted = [run for run in wanted if run.name in present]
                await self.read_positions(wanted)
                before = self._rows
                if self._has_indexed(wanted) or (done := await self._index()) is None:
                    continue
                if done.chunk.waiting or (self._rows == before and not done.has_more):
                    return self._has_indexed(wanted)
        return True

    async def read_positions(self, wanted: list[Run]) -> None:
        """Learn how far these runs are indexed, by whichever process."""
        self._rows |= await self._database.read(stored_runs, wanted)

    async def run(self, stopping: asyncio.Event) -> None:
        """Keep the database up to date until told to stop, through locks and outages."""
        self._runs_continuously, published = True, 0.0
        while not stopping.is_set():
            more = False
            try:
                await self._find_node()
                async with self._lock:
                    if not self._has_indexed(reader.runs(self.folder)):
                        done = await self._index()
                        more, published = done is None or done.has_more, time.monotonic()
                    elif self._database.path is None and time.monotonic() - published > TICK:
                        await self._database.bare(self._publish_if_idle)
                        published = time.monotonic()
                self._report(None)
            except (AuditError, OSError) as error:
                self._report(str(error))
            if more or self.problem:
                await wait(stopping, 0.001 if more else 1)
            else:
                await self._rest(stopping)
        self._runs_continuously = False

    async def retire(self) -> None:
        """Tell the other nodes not to wait for this one."""
        if self._database.path is None:
            await self._database.bare(replicas.publish, self.node_id, None)

    async def amend(self, work: Callable[[Connection, Batch], T]) -> T:
        """Change the record outside the flow of traffic. Events that `work` adds to the batch are stored too."""

        def run(connection: Connection) -> T:
            self._writer.forget()  # `work` may change rows that the stages hold copies of.
            batch = self._begin(connection)
            result = work(connection, batch)
            self._writer.store_rows(connection, batch)
            self._writer.store_state(connection, batch)
            return result

        async with self._lock:
            try:
                return await self._database.write(run)
            finally:
                self._writer.forget()

    @property
    def pairing(self) -> Pairer:
        """For use within `amend` only."""
        return self._writer.pairing

    @property
    def backlog(self) -> Backlog:
        return Backlog(self.folder, self._rows)

    async def _rest(self, stopping: asyncio.Event) -> None:
        """Wait for the next tick, or until a segment is begun, so that a burst does not pile up in memory."""
        before = reader.segment_names(self.folder)
        for _ in range(_LOOKS_A_TICK):
            await asyncio.sleep(TICK / _LOOKS_A_TICK)
            if stopping.is_set() or reader.segment_names(self.folder) - before:
                return

    async def _find_node(self) -> None:
        if not self.node_id and (found := await self._database.read(replicas.find_node, self._node_name)):
            self.node_id, self._deadline = found, (await self._database.read(stored_ids)).deadline

    def _begin(self, connection: Connection) -> Batch:
        return self._writer.begin(connection, self.node_id or replicas.add_node(connection, self._node_name))

    def _has_indexed(self, wanted: list[Run]) -> bool:
        overdue = 0 < self._deadline <= times.now()
        return not overdue and self.backlog.is_indexed(wanted)

    async def _index(self) -> Transaction | None:
        """Run one transaction. None if it failed, and a smaller one is to be tried."""
        try:
            done = await self._database.try_write(self._run_transaction)
        except BaseException as error:
            self._writer.forget()
            if isinstance(error, UnavailableError) and not isinstance(error, BusyError):
                self._replicas.forget()
            if isinstance(error, _NOT_THE_EVENTS_FAULT) and not isinstance(error, RejectedDataError):
                self._attempts.interrupted()
                raise
            if self._attempts.failed(error):
                return None
            raise AuditError(f"Indexing fails with {self._attempts.cause}. Please report that as a bug.") from error
        self._rows, self._deadline = done.journals.rows, done.deadline
        self.last_busy = time.monotonic() if done.is_burst else self.last_busy
        self.batches += 1
        await self._find_node()
        for run in done.journals.runs:
            row = done.journals.rows[run.name]
            run.discard(None if row.finished else (row.segment, row.position))
        return done

    def _run_transaction(self, connection: Connection) -> Transaction:
        batch, shared = self._begin(connection), self._database.path is None
        settled_until = self._replicas.settled_until(connection, batch.node_id) if shared else None
        transaction = Transaction(connection, self.folder, self._writer, batch, self._attempts, settled_until)
        transaction.run()
        last = transaction.chunk
        if shared and self._runs_continuously:
            # A waiting node adds the margin that the others subtract, so that two never wait for each other.
            replicas.publish(connection, batch.node_id, last.until + (replicas.SKEW if last.waiting else 0))
        self._attempts.succeeded(last.taken)
        return transaction

    def _publish_if_idle(self, connection: Connection) -> None:
        now = times.now()
        if self._has_indexed(reader.runs(self.folder)):
            replicas.publish(connection, self.node_id, now)

    def _report(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("%s Traffic is kept in the journal meanwhile.", problem)
        elif self.problem and not problem:
            log.warning("The database is back, and the record is catching up.")
        self.problem = problem
