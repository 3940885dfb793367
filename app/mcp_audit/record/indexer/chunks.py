"""Reads one chunk of events from the journals, in order of time."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, func, select

from mcp_audit.base import times
from mcp_audit.protocol.events import Event, Noted
from mcp_audit.protocol.pairing.batch import FULL_AT, Batch
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.parsing import LATEST_TIME, ParsedEvent, parse_event
from mcp_audit.protocol.rows import RunRow
from mcp_audit.record.indexer.backlog import is_done
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import runs
from mcp_audit.relay.journal.reader import EventsRead, Run
from mcp_audit.relay.journal.reader import runs as runs_in

CHUNK_BYTES = 2**21
SMALLEST_SHARE = 2**16
_EVENTS_FOR_SQLITE, _EVENTS_FOR_POSTGRES, _EVENTS_PER_RUN = 60, 1500, 10


class RunReader(Struct):
    run: Run
    row: RunRow
    read: EventsRead
    taken: int = 0


def stored_runs(connection: Connection, found: Iterable[Run]) -> dict[str, RunRow]:
    query = select(runs).where(sql.among(connection, runs.c.name, [run.name for run in found]))
    return {row.name: RunRow(*row) for row in connection.execute(query).all()}


class Journals:
    """The runs that one transaction indexes, each with its position."""

    def __init__(self, connection: Connection, folder: Path, node_id: int) -> None:
        # Whatever caused an event before this moment is in the journals already, so one pass over them finds both.
        self.listed_at = times.now()
        self.runs = runs_in(folder)
        self.rows = stored_runs(connection, self.runs)
        if new := [run for run in self.runs if run.name not in self.rows]:
            last = connection.scalar(select(func.max(runs.c.id))) or 0
            self.rows |= {run.name: RunRow(number, node_id, run.name) for number, run in enumerate(new, last + 1)}
        self._unfinished = [row for row in self.rows.values() if not row.finished]
        # A chunk opens every run's file, and on PostgreSQL it may wait for several round trips.
        fewest = _EVENTS_FOR_SQLITE if sql.is_sqlite(connection) else _EVENTS_FOR_POSTGRES
        self.events_to_read = fewest + _EVENTS_PER_RUN * len(self._unfinished)

    def store_positions(self, connection: Connection) -> None:
        sql.upsert(connection, runs, list(map(astuple, self._unfinished)))


class Chunk:
    def __init__(self, journals: Journals, batch: Batch, most_events: int | None) -> None:
        self._batch = batch
        self.until = journals.listed_at
        """Everything before this time is indexed once the batch is stored."""
        self.waiting = False
        unfinished = [(run, row) for run in journals.runs if not (row := journals.rows[run.name]).finished]
        share = CHUNK_BYTES // max(1, sum(not is_done(run, row) for run, row in unfinished))
        share = SMALLEST_SHARE if most_events else max(share, SMALLEST_SHARE)
        count = journals.events_to_read
        self.sources = [
            RunReader(run, row, run.read((row.segment, row.position), share, count)) for run, row in unfinished
        ]
        self.size = sum(source.read.size for source in self.sources)
        self._read_at = times.now()
        self.events, self._run_ids = self._in_order(most_events or FULL_AT)
        self._capped = len(self.events) == (most_events or FULL_AT)
        self.taken = 0
        self.has_more = False
        """Whether a further chunk has work to do at once."""

    @property
    def position(self) -> str:
        """Names the first event."""
        row = self._first_source().row if self.events else None
        return f"{row.name} {row.segment} {row.position}" if row else ""

    def pair(self, pairing: Pairer, fetch_for: Callable[[list[ParsedEvent]], None], settled_until: int | None) -> None:
        """An event that may follow from another node's traffic waits until that node has got as far."""
        unpaired = map(parse_event, self._run_ids, self.events)
        plain, following = pairing.feed_while_plain(unpaired)
        rest = _enough_for_a_batch(chain([following], unpaired)) if following else []
        if rest:
            fetch_for(rest)
        self.taken = plain + pairing.feed_until_full(rest, settled_until)
        self.waiting = self.taken < plain + len(rest) and not self._batch.is_full
        taken_from = Counter(self._run_ids[: self.taken])
        for source in self.sources:
            source.taken = taken_from[source.row.id]

    def set_aside(self, pairing: Pairer, cause: str, alone: bool) -> None:
        """Set the first event aside or, without one, what is left of exchanges that wait or whose run has ended."""
        if self.events:
            source, event = self._first_source(), self.events[0]
            (pairing.set_aside.add_alone if alone else pairing.set_aside.add)(source.row.id, event, cause)
            source.taken = self.taken = 1
        else:
            for channel in list(pairing.state.holding.values()):
                pairing.set_aside.add_held(channel, cause)
            ended = {source.row.id for source in self.sources if not source.run.alive and source.read.exhausted}
            for channel in [channel for channel in pairing.state.channels.values() if channel.run_id in ended]:
                pairing.abandon(channel, self.until, "The recorder stopped.")

    def advance(self) -> None:
        """Move each run's position past the events that were taken."""
        for source in self.sources:
            if source.taken < len(source.read.events):
                self.until = min(self.until, max(0, source.read.events[source.taken].at))
            self._advance(source)

    def end_runs(self, pairing: Pairer) -> None:
        """Close what is still open of the runs that have ended and are indexed to their end."""
        for source in self.sources:
            run, row, read = source.run, source.row, source.read
            if source.taken == len(read.events) and read.exhausted and not run.alive:
                at = self._last_time(source)
                row.finished = pairing.end_run(row.id, at)
                if row.finished and not (row.stopped or run.is_access_log):
                    self._batch.add_event(at, "recorder/crash", {"run": run.name}, row.id)

    def finish(self) -> None:
        """Let the events go, so that their memory is used again while it is in the processor's cache."""
        unread = self.taken < len(self.events) or self._capped or not all(each.read.exhausted for each in self.sources)
        ending = any(not (source.run.alive or source.row.finished) for source in self.sources)
        self.has_more = not self.waiting and (unread or ending)
        self.events, self.sources = [], []

    def _last_time(self, source: RunReader) -> int:
        at = source.read.events[-1].at if source.read.events else self.until
        return at if 0 <= at <= LATEST_TIME else self._read_at

    def _first_source(self) -> RunReader:
        return next(source for source in self.sources if source.row.id == self._run_ids[0])

    def _in_order(self, most: int) -> tuple[list[Event], list[int]]:
        """The first events, and the id of each one's run."""
        filled = [source for source in self.sources if source.read.events]
        unread = [source.read.events[-1].at for source in filled if not source.read.exhausted]
        horizon = self.until = max(0, min([self.until, *unread]))
        if len(self.sources) == 1:
            events = self.sources[0].read.events[:most]
            return events, [self.sources[0].row.id] * len(events)
        events, run_ids = [], []
        streams = [zip(source.read.events, repeat(source.row.id)) for source in filled]
        for event, run_id in islice(heapq.merge(*streams, key=lambda entry: entry[0].at), most):
            # A time that is still to come was stamped before the clock stepped back: waiting would not fix the order.
            if events and horizon < event.at <= self._read_at:
                break
            events.append(event)
            run_ids.append(run_id)
        return events, run_ids

    def _advance(self, source: RunReader) -> None:
        run, row, read, batch = source.run, source.row, source.read, self._batch
        events = read.events[: source.taken]
        row.stopped |= bool(events) and isinstance(events[-1], Noted) and events[-1].topic == "recorder/stop"
        if source.taken < len(read.events):
            if events:
                row.segment, row.position = read.position[0], read.ends[source.taken - 1]
            return
        row.segment, row.position = read.position
        at = self._last_time(source)
        if read.damaged:
            batch.add_event(at, "recorder/damage", {"run": run.name, "bytes": read.damaged}, row.id)
        if run.missed > row.missed:
            batch.add_event(at, "recorder/gap", {"run": run.name, "frames": run.missed - row.missed}, row.id)
            batch.counts["unrecorded", ()] += run.missed - row.missed
            row.missed = run.missed


def _enough_for_a_batch(events: Iterable[ParsedEvent]) -> list[ParsedEvent]:
    parsed, frames = [], 0
    for each in events:
        parsed.append(each)
        if (frames := frames + len(each.pieces)) >= FULL_AT:
            break
    return parsed
