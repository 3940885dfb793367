"""Checks frames against their links. A large record is shared with worker processes."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import await_

from mcp_audit.base.errors import AuditError
from mcp_audit.record.evidence import entries, links
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.evidence.seal import Link
from mcp_audit.record.store import sql
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.schema import sessions

Window = list[Link]
Checked = Generator[tuple[Window, VerificationReport]]

PROCESSES = min(os.cpu_count() or 1, 4)
"""This one, and the workers."""
WORTH_WORKERS = 150_000
"""So many frames take longer to check than workers take to start."""
_WINDOWS_PER_TASK = 8


def check(connection: Connection, window: Window) -> VerificationReport:
    """A report with the counts and faults of the window's frames alone."""
    report, first, last = VerificationReport(), window[0].first_frame, window[-1].last_frame
    with reporting_bad_utf8(
        report, first, f"One of frames {first} to {last}, or its call, holds text that is not UTF-8."
    ):
        rows, results = links.examine(connection, window, deep=True)
        for result in results:
            report.add(*result.faults)
            report.erased += result.erased
            report.removed += result.removed
            report.rewritten += len(result.resealed)
        report.frames = len(rows.frames)
        report.add(*_missing_sessions(connection, rows))
        noted = [frame.id for frame in rows.frames.values() if frame.method == entries.ALTERED]
        for number, (_, entry) in entries.load(connection, noted).items():
            report.add(Fault(number, f"Frame {number} reports a change made outside mcp-audit: {entry.reason}"))
    return report


def check_with_workers(connection: Connection, place: Path | str, windows: Iterator[Window]) -> Checked:
    """Workers read later snapshots, where an erasure since ours looks like a fault. So only their passes count."""
    workers, waiting = PROCESSES - 1, deque[tuple[list[Window], Future[list[VerificationReport]]]]()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        try:
            while task := list(islice(windows, _WINDOWS_PER_TASK)):
                if sum(not future.done() for _, future in waiting) < 2 * workers:
                    waiting.append((task, pool.submit(_check_task, place, task)))
                else:
                    waiting.append((task, Future()))
                    waiting[-1][1].set_result([check(connection, window) for window in task])
                while waiting and waiting[0][1].done():
                    yield from _confirmed(connection, *waiting.popleft())
            for task, future in waiting:
                yield from _confirmed(connection, task, future)
        except BrokenExecutor:
            raise AuditError("A worker process was killed, so the record is not verified. Try again.") from None


def _confirmed(connection: Connection, task: list[Window], future: Future[list[VerificationReport]]) -> Checked:
    for window, report in zip(task, await_(asyncio.wrap_future(future)), strict=True):
        yield window, report if report.ok else check(connection, window)


@contextmanager
def reporting_bad_utf8(report: VerificationReport, frame: int, problem: str) -> Iterator[None]:
    """SQLite stores any bytes as text. The recorder never does."""
    try:
        yield
    except DBAPIError as error:
        if "UTF-8" not in str(error.orig):
            raise
        report.add(Fault(frame, problem))


def _missing_sessions(connection: Connection, rows: links.Rows) -> Iterator[Fault]:
    named = {frame.session_id: frame.id for frame in reversed(rows.frames.values()) if frame.session_id}
    texts = [name for name in named if isinstance(name, str)]
    present = connection.scalars(select(sessions.c.id).where(sql.among(connection, sessions.c.id, texts)))
    for name in named.keys() - set(present):
        yield Fault(named[name], f"Frame {named[name]} is of session {name}, whose row is missing.")


def _check_task(place: Path | str, windows: list[Window]) -> list[VerificationReport]:
    async def run() -> list[VerificationReport]:
        database = Database(place)
        try:
            return await database.read(lambda connection: [check(connection, window) for window in windows])
        finally:
            await database.close()

    return asyncio.run(run())


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.set_threshold(250_000)  # As in the command itself: rows make no cycles.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
