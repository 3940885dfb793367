"""A running recorder's journal still holds what has been indexed. That copy must go when the rows do."""

import asyncio
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from filelock import FileLock

from mcp_audit.base import files
from mcp_audit.base.settings import Settings, state
from mcp_audit.protocol.rows import RunRow
from mcp_audit.record.indexer.chunks import stored_runs
from mcp_audit.relay.journal import reader
from mcp_audit.relay.journal.reader import Run
from mcp_audit.relay.journal.writer import SIGNATURE, segment_path

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_BLOCK = 2**20


async def scrub(record: "OpenRecord") -> None:
    runs = reader.runs(record.indexer.folder)
    rows = await record.database.read(stored_runs, runs)
    for run in runs:
        if run.name in rows:
            try:
                await asyncio.to_thread(_zero_indexed, run, rows[run.name])
            except OSError as error:
                raise state.unwritable(run.folder, error) from None


def drop_log_intents(settings: Settings) -> None:
    """A writer of log files that was killed leaves the lines that it was about to append. They are read again."""
    for intent in (settings.home / "logs").glob("*.intent"):
        with FileLock(intent.with_suffix(".lock"), mode=0o600):
            intent.unlink(missing_ok=True)


def _zero_indexed(run: Run, row: RunRow) -> None:
    """Overwriting in place is safe, because the writer only appends and readers use offsets."""
    for number in [number for number in run.segments if number <= row.segment]:
        with suppress(FileNotFoundError), segment_path(run.folder, run.name, number).open("r+b") as file:
            end = row.position if number == row.segment else os.fstat(file.fileno()).st_size
            for offset in range(len(SIGNATURE), end, _BLOCK):
                file.seek(offset)
                if (block := file.read(min(_BLOCK, end - offset))) != (zeros := bytes(len(block))):
                    file.seek(offset)
                    file.write(zeros)
            file.flush()
            files.sync(file.fileno())
