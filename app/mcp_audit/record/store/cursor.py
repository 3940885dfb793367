"""Follows the frames of one launch, for the log file and for spans. The position is saved, to survive a restart."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, func, select, text

from mcp_audit.base.files import replacing
from mcp_audit.base.settings import Settings, state
from mcp_audit.base.tasks import wait
from mcp_audit.record.store.projection import CALL_COLUMNS, call_views
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.schema import calls, frames, runs
from mcp_audit.record.store.schema.traffic import ODD_KIND
from mcp_audit.record.store.sql import Condition
from mcp_audit.record.store.views import Call, Frame
from mcp_audit.relay.journal import reader

_POLL_SECONDS = 0.1
_KEPT_SECONDS = 24 * 3600


class Cursor:
    def __init__(self, settings: Settings, launch: str, follower: str) -> None:
        journals = state.journal_folder(settings)
        folder = state.folder(state.folder(settings.home / "cursors") / journals.name)
        _remove_old_cursors(folder, journals)
        self.path = folder / f"{launch}.{follower}"
        self._runs = select(runs.c.id).where(runs.c.name.startswith(launch, autoescape=True))
        # The event that ends an unanswered call comes from no run. It belongs to the run that saw the request.
        others = frames.alias()
        first = select(others.c.run_id).where(others.c.call_id == frames.c.call_id).order_by(others.c.id + 0).limit(1)
        run_id = func.coalesce(frames.c.run_id, first.correlate(frames).scalar_subquery())
        self._of_launch: Condition = run_id.in_(self._runs)

    async def new_ranges(self, record: Queries, stopping: asyncio.Event) -> AsyncIterator[tuple[int, int]]:
        """Each range of new frame ids as `(after, newest)`. After a stop, the rest comes in one last range."""
        after = int(self.path.read_bytes()) if self.path.exists() else await record.database.read(self._start_position)
        while True:
            last_round = stopping.is_set()
            if (newest := await record.last_frame_id()) > after:
                yield after, newest
                after = newest
            if last_round:
                return
            await wait(stopping, _POLL_SECONDS)

    def frames_in(self, record: Queries, after: int, newest: int) -> AsyncIterator[list[Frame]]:
        return record.all_frames(after=after, also=self._of_launch & (frames.c.id <= newest))

    def finished_calls(self, connection: Connection, after: int, newest: int, limit: int) -> tuple[list[Call], int]:
        """The next calls that ended in this range, and the last frame that was looked at."""
        ending = frames.join(calls, (calls.c.id == frames.c.call_id) & (calls.c.end_frame_id == frames.c.id))
        wanted = select(frames.c.id, *CALL_COLUMNS).select_from(ending).order_by(frames.c.id).limit(limit)
        rows = connection.execute(wanted.where(frames.c.id > after, frames.c.id <= newest, self._of_launch)).all()
        return call_views([row[1:] for row in rows]), rows[-1][0] if len(rows) == limit else newest

    def _start_position(self, connection: Connection) -> int:
        """Another process may have indexed some of the launch already. Each run's first frame is an event."""
        newest = connection.scalar(select(func.max(frames.c.id))) or 0
        if connection.scalar(self._runs.limit(1)) is None:
            return newest
        events = text(ODD_KIND), frames.c.kind == "event", frames.c.run_id.in_(self._runs)
        started = frames.c.method == "recorder/start"
        return connection.scalar(select(func.min(frames.c.id + 0)).where(*events, started)) or 0


def save(path: Path, frame_id: int) -> None:
    with replacing(path) as file:
        file.write(b"%d" % frame_id)


def _remove_old_cursors(folder: Path, journals: Path) -> None:
    """A follower cannot tell its last stop from a restart, so the cursors of past launches are removed later."""
    present = [run.name for run in reader.runs(journals)]
    for path in folder.iterdir():
        with suppress(OSError):
            is_old = time.time() - path.stat().st_mtime > _KEPT_SECONDS
            if is_old and not any(name.startswith(path.stem) for name in present):
                path.unlink()
