"""One batch's share of the journals, in the order in which things happened."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path

from msgspec import Struct
from sqlalchemy import Connection, func, select

from mcp_audit import times
from mcp_audit.capture.events import Event, Noted
from mcp_audit.capture.reader import Read, Run
from mcp_audit.capture.reader import runs as runs_in
from mcp_audit.indexer.backlog import is_done
from mcp_audit.indexer.batch import Batch
from mcp_audit.indexer.pairing import Pairing
from mcp_audit.store import sql
from mcp_audit.store.rows import RunRow
from mcp_audit.store.schema import runs

BATCH_BYTES = 12 * 2**20
SMALLEST_SHARE = 2**16


class Source(Struct):
    run: Run
    row: RunRow
    read: Read
    taken: int = 0


def stored_runs(connection: Connection, found: Iterable[Run]) -> dict[str, RunRow]:
    query = select(runs).where(sql.among(connection, runs.c.name, [run.name for run in found]))
    return {row.name: RunRow(*row) for row in connection.execute(query).all()}


class Intake:
    def __init__(self, connection: Connection, folder: Path, batch: Batch) -> None:
        self._batch = batch
        # Whatever caused an event before this moment is in the journals already, so one pass over them finds both.
        self.until = times.now()
        """Everything before this time is indexed once `feed` returns."""
        self.runs = found = runs_in(folder)
        self.rows = stored_runs(connection, found)
        if new := [run for run in found if run.name not in self.rows]:
            last = connection.scalar(select(func.max(runs.c.id))) or 0
            self.rows |= {run.name: RunRow(number, batch.node_id, run.name) for number, run in enumerate(new, last + 1)}
        self.waiting = False
        unfinished = [(run, self.rows[run.name]) for run in found if not self.rows[run.name].finished]
        share = BATCH_BYTES // max(1, sum(not is_done(run, row) for run, row in unfinished))
        self.sources = [
            Source(run, row, run.read((row.segment, row.position), max(share, SMALLEST_SHARE)))
            for run, row in unfinished
        ]
        self._read_at = times.now()

    @property
    def more(self) -> bool:
        return not self.waiting and not all(source.read.exhausted for source in self.sources)

    def feed(self, pairing: Pairing, settled_until: int | None) -> None:
        """Pair the events. One that may follow from another node's traffic waits until that node has got as far."""
        for at, index, event in self._in_order():
            source = self.sources[index]
            if settled_until is not None and at > settled_until and pairing.lacks_antecedent(source.row.id, event):
                self.until, self.waiting = at, True
                break
            pairing.feed(source.row.id, event)
            source.taken += 1
        for source in self.sources:
            self._advance(source, pairing)
        pairing.end(self.until if settled_until is None else min(self.until, settled_until))

    def _in_order(self) -> Iterator[tuple[int, int, Event]]:
        streams = [
            zip([event.at for event in source.read.events], repeat(index), source.read.events)
            for index, source in enumerate(self.sources)
            if source.read.events
        ]
        unread = [
            source.read.events[-1].at for source in self.sources if source.read.events and not source.read.exhausted
        ]
        horizon = self.until = min([self.until, *unread])
        if len(self.sources) == 1:
            yield from streams[0] if streams else ()
            return
        for count, entry in enumerate(heapq.merge(*streams, key=lambda entry: entry[0])):
            # A time that is still to come was stamped before the clock stepped back: waiting would not mend the order.
            if count and horizon < entry[0] <= self._read_at:
                return
            yield entry

    def _advance(self, source: Source, pairing: Pairing) -> None:
        run, row, read, batch = source.run, source.row, source.read, self._batch
        events = read.events[: source.taken]
        row.stopped |= bool(events) and isinstance(events[-1], Noted) and events[-1].topic == "recorder/stop"
        if source.taken < len(read.events):
            if events:
                row.segment, row.position = read.position[0], read.ends[source.taken - 1]
            return
        row.segment, row.position = read.position
        at = events[-1].at if events else self.until
        if read.damaged:
            batch.add_event(at, "recorder/damage", {"run": run.name, "bytes": read.damaged}, row.id)
        if run.missed > row.missed:
            batch.add_event(at, "recorder/gap", {"run": run.name, "frames": run.missed - row.missed}, row.id)
            batch.counts["unrecorded", ()] += run.missed - row.missed
            row.missed = run.missed
        if read.exhausted and not run.alive:
            pairing.end_run(row.id, at)
            row.finished = True
            if not row.stopped:
                batch.add_event(at, "recorder/crash", {"run": run.name}, row.id)
