"""Shares the checks of a large record with worker processes."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import islice
from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.util import await_

from mcp_audit.base.errors import AuditError
from mcp_audit.base.tuning import tune_for_throughput
from mcp_audit.record.evidence import frame_checks
from mcp_audit.record.evidence.frame_checks import Window
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.store.database import Database

Check = Callable[[Connection], VerificationReport]
Reports = Future[list[VerificationReport]]

PROCESSES = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 4)
"""This one, and the workers."""
WORTH_SPAWNING, WORTH_FORKED = 150_000, 30_000
"""So many frames take longer to check than a worker takes to get ready. A forked one has little left to import."""
_WINDOWS_PER_TASK = 2


@contextmanager
def fork() -> Iterator[Executor | None]:
    """Workers for a command that has not opened its database yet. None where forking is unsafe or of no use."""
    if PROCESSES == 1 or sys.platform != "linux" or threading.active_count() > 1:
        yield None
        return
    with _pool("fork") as pool:
        pool.submit(int)  # The first task makes it fork.
        yield pool


def pool_for(frames: int, forked: Executor | None) -> AbstractContextManager[Executor | None]:
    if forked:
        return nullcontext(forked if frames >= WORTH_FORKED else None)
    return _pool("spawn") if PROCESSES > 1 and frames >= WORTH_SPAWNING else nullcontext()


class Checker:
    """Runs checks here or in a pool.

    Workers read later snapshots, where an erasure since ours looks like a fault. So only their passes count.
    """

    def __init__(self, connection: Connection, place: Path | str, pool: Executor | None) -> None:
        self._connection, self._place, self._pool = connection, place, pool

    def start(self, check: Check) -> Callable[[], VerificationReport]:
        """Gives a function that waits for the report."""
        if not self._pool:
            return partial(check, self._connection)
        future = self._pool.submit(_run_task, self._place, [check])
        return lambda: self._confirmed([check], future)[0]

    def check_frames(self, windows: Iterator[Window]) -> Iterator[tuple[Window, VerificationReport]]:
        """In order. This process takes a task whenever each worker has one and another waiting."""
        waiting = deque[tuple[list[Window], Reports]]()
        while task := list(islice(windows, _WINDOWS_PER_TASK)):
            if self._pool and sum(not future.done() for _, future in waiting) < 2 * (PROCESSES - 1):
                future = self._pool.submit(_run_task, self._place, _checks(task))
            else:
                future = Reports()
                future.set_result([frame_checks.check(self._connection, window) for window in task])
            waiting.append((task, future))
            while waiting and waiting[0][1].done():
                task, future = waiting.popleft()
                yield from zip(task, self._confirmed(_checks(task), future), strict=True)
        for task, future in waiting:
            yield from zip(task, self._confirmed(_checks(task), future), strict=True)

    def _confirmed(self, checks: list[Check], future: Reports) -> list[VerificationReport]:
        reports = await_(asyncio.wrap_future(future))
        return [each if each.ok else check(self._connection) for check, each in zip(checks, reports, strict=True)]


def _checks(windows: list[Window]) -> list[Check]:
    return [partial(frame_checks.check, window=window) for window in windows]


@contextmanager
def _pool(start_method: str) -> Iterator[Executor]:
    with ProcessPoolExecutor(PROCESSES - 1, multiprocessing.get_context(start_method), _prepare_worker) as pool:
        try:
            yield pool
        except BrokenExecutor:
            raise AuditError("A worker process was killed, so the record is not verified. Try again.") from None


_database = cache(Database)  # It keeps its compiled statements from one task to the next.


def _run_task(place: Path | str, checks: list[Check]) -> list[VerificationReport]:
    async def run(database: Database) -> list[VerificationReport]:
        try:
            return await database.read(lambda connection: [check(connection) for check in checks])
        finally:
            await database.close()

    return asyncio.run(run(_database(place)))


def _prepare_worker() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    tune_for_throughput()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
