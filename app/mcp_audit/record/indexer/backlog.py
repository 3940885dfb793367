"""What the journals hold that the database does not."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from mcp_audit.base import times
from mcp_audit.protocol.rows import RunRow
from mcp_audit.relay.journal import reader
from mcp_audit.relay.journal.reader import Run
from mcp_audit.relay.journal.writer import IMPORT, launch_time


def is_done(run: Run, row: RunRow | None) -> bool:
    """Whether all that the run had written when it was listed is in the database."""
    if row is None:
        return False
    return row.finished or (run.alive and (row.segment, row.position) >= run.end and row.missed >= run.missed)


class Backlog(Struct):
    folder: Path
    rows: dict[str, RunRow]
    """How far each run is known to be indexed."""

    def lag(self) -> float:
        """The age in seconds of the oldest event that is not indexed yet."""
        oldest = now = times.now()
        for run in reader.traffic_runs(self.folder):
            if is_done(run, row := self.rows.get(run.name)):
                continue
            if IMPORT in run.name:  # Its events may be years old, but they have waited only since they were imported.
                oldest = min(oldest, launch_time(run.name))
            else:
                with suppress(OSError):
                    events = run.read((row.segment, row.position) if row else reader.START, 1024).events
                    oldest = min([oldest, *(event.at for event in events[:1] if event.at > 0)])
        return (now - oldest) / times.SECOND

    def is_indexed(self, runs: list[Run]) -> bool:
        return all(is_done(run, self.rows.get(run.name)) for run in runs)

    def size(self, runs: list[Run]) -> int:
        """The bytes that these runs had written when they were listed, and that are not indexed yet."""
        left = [(run, row) for run in runs if not is_done(run, row := self.rows.get(run.name))]
        return sum(run.size_from((row.segment, row.position) if row else reader.START) for run, row in left)

    def uncounted_gap(self) -> int:
        """Frames that passed unrecorded, and that a full disk keeps from being counted in the database too."""
        counted = {name: row.missed for name, row in self.rows.items()}
        return sum(max(0, run.missed - counted.get(run.name, 0)) for run in reader.runs(self.folder))
