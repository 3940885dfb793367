"""Keeps the work for one large message from delaying other callers.

Threads would share the interpreter lock with the event loop, so long work runs in a helper process. Work that has to
stay on the loop is done in short steps, with `take_turn` between them.
"""

import asyncio
import logging
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, PriorityQueue
from typing import Any, Final, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")
log = logging.getLogger("mcp_audit")

TURN_SECONDS: Final = 0.002
"""How long work may run on the event loop before it calls `take_turn`."""
_SMALL: Final = 2**15
_MEDIUM: Final = 2**18
_BYTES_A_SECOND: Final = 2**20
"""A job's place in the queue is its arrival plus its size at this rate. Small jobs go first, and none starves."""
_IDLE_SECONDS: Final = 30.0

_Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]


class _Helper:
    """One process that does one job at a time. It starts with the first job, and ends when idle or when we do."""

    def __init__(self, idle_seconds: float | None = None) -> None:
        self._idle_seconds = idle_seconds
        self._jobs: PriorityQueue[tuple[float, int, _Job]] = PriorityQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self, size: int, job: _Job) -> None:
        self._jobs.put((time.monotonic() + size / _BYTES_A_SECOND, id(job), job))
        with self._starting:
            if not (self._thread and self._thread.is_alive()):
                self._process = None
                self._thread = threading.Thread(target=self._serve, name="mcp-audit-offload", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while True:
            try:
                self._do(*self._jobs.get(timeout=(self._idle_seconds or _IDLE_SECONDS) if self._process else None)[2])
            except Empty:
                self._stop()

    def _do(self, future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._call(function, arguments))
            except Exception as error:
                future.set_exception(error)

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            self._process = process = self._process or _start()
            assert process.stdin and process.stdout
            pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            log.warning("The helper process for large messages failed. This message is handled without it.")
            self._stop()
        return function(*arguments)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


def _start(own_session: bool = True) -> "subprocess.Popen[bytes]":
    command, pipe = [sys.executable, "-P", "-m", "mcp_audit.base.helper_process"], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=own_session)


_medium, _large, _short_lived = _Helper(), _Helper(), _Helper(idle_seconds=1)
_this_thread = threading.local()


def keep_in_this_thread() -> None:
    """Make `run` call functions directly in this thread, without a helper process."""
    _this_thread.keeps_jobs = True


def run_once(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a new process that then ends, and wait. Raises OSError if it fails."""
    with _start(own_session=False) as process:  # Linux weighs priorities only within a session.
        output, _ = process.communicate(pickle.dumps((function, arguments)))
    if process.returncode:
        raise ChildProcessError("The helper process failed.")
    result: T = pickle.loads(output)
    return result


async def run(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a helper process. Smaller jobs go first, and the smallest have a helper of their own."""
    if getattr(_this_thread, "keeps_jobs", False):
        return function(*arguments)
    return await _run_in(_medium if size <= _MEDIUM else _large, size, function, arguments)


async def run_in_short_lived_helper(function: Callable[..., T], *arguments: Any) -> T:
    """Like `run`, in a helper that ends a second after its last job, and so gives back all that it imported."""
    return await _run_in(_short_lived, 0, function, arguments)


async def _run_in(helper: _Helper, size: int, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    future = Future[T]()
    helper.submit(size, (future, function, arguments))
    return await asyncio.wrap_future(future)


async def run_if_large(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Like `run`, but a small job is done at once, on the event loop."""
    return function(*arguments) if size <= _SMALL else await run(size, function, *arguments)


_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[asyncio.Lock, asyncio.Lock]] = WeakKeyDictionary()


async def take_turn() -> None:
    """Wait before the next step of long work. However many wait, the loop serves all sockets between two steps."""
    async with _loop_locks()[0]:
        await asyncio.sleep(0)


def one_at_a_time() -> asyncio.Lock:
    """For work that takes much more memory than its input."""
    return _loop_locks()[1]


def _loop_locks() -> tuple[asyncio.Lock, asyncio.Lock]:
    return _locks.setdefault(asyncio.get_running_loop(), (asyncio.Lock(), asyncio.Lock()))
