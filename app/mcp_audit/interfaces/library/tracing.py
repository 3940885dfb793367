"""Trails: an agent's own log of a task. A failure to record never raises."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Final, Literal, Self

from mcp_audit.base.errors import AuditError
from mcp_audit.base.text import printable
from mcp_audit.features.trails import entries
from mcp_audit.features.trails.context import current_trace
from mcp_audit.interfaces.library import trail_queue
from mcp_audit.interfaces.library.locations import StrPath
from mcp_audit.interfaces.library.trail_queue import Ticket, warn_once

Phase = Literal["INPUT_SNAPSHOT", "REASONING", "DECISION", "EXECUTION", "VERIFICATION"]
Level = Literal["debug", "info", "warn", "error"]
Outcome = Literal["completed", "failed"]
Metadata = Mapping[str, Any] | None

_MAX_PART_BYTES: Final = entries.LARGEST // 8

_active: dict[str, "Trace"] = {}
_process_trails: dict[int, "Trace"] = {}
"""By process id: the trail of events that are recorded outside any other."""


class Trace:
    """A trail. It starts with `with`, `async with` or its first event, and may be shared between threads."""

    def __init__(
        self,
        agent: str,
        intent: str = "",
        context: Any = None,
        *,
        home: StrPath | None = None,
        db: StrPath | None = None,
        config: StrPath | None = None,
    ) -> None:
        self.id = entries.new_trace_id()
        self.agent = entries.agent_name(agent)
        self._opening = str(intent), context
        self._trail_queue = trail_queue.queue_for((home, db, config))
        self._lock = threading.RLock()
        self._owner_pid: int | None = None
        self._ended = self._entered = False

    @property
    def traceparent(self) -> str:
        """For the header or `_meta` key of a call that is not made through `connect`."""
        return f"00-{self.id}-{os.urandom(8).hex()}-01"

    def record(self, phase: Phase, message: str, metadata: Metadata = None, *, level: Level = "info") -> str | None:
        """Add an event. Gives its id, or None if it was refused."""
        event_id, ticket = self._event(phase, level, message, metadata)
        self._trail_queue.wait(ticket)
        return event_id

    async def record_async(
        self, phase: Phase, message: str, metadata: Metadata = None, *, level: Level = "info"
    ) -> str | None:
        """Like `record`, but a slow disk holds up only this task."""
        event_id, ticket = self._event(phase, level, message, metadata)
        await self._trail_queue.wait_async(ticket)
        return event_id

    def end(self, outcome: Outcome = "completed") -> None:
        """Only the first end counts, so `end("failed")` within a `with` block stands."""
        self._trail_queue.wait(self._end(outcome))

    def __enter__(self) -> Self:
        self._trail_queue.wait(self._enter())
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._trail_queue.wait(self._exit(error))

    async def __aenter__(self) -> Self:
        try:
            await self._trail_queue.wait_async(self._enter())
        except BaseException as error:
            self._exit(error)
            raise
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        await self._trail_queue.wait_async(self._exit(error))

    def _enter(self) -> Ticket | None:
        self._entered, self._outer = True, current_trace.get()
        current_trace.set(self.id)
        return self._submit(None)[1]

    def _exit(self, error: BaseException | None) -> Ticket | None:
        current_trace.set(self._outer)
        if self._ended or self._owner_pid != os.getpid():
            return None
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self._end("completed")
        self._event("EXECUTION", "error", f"The task stopped with {describe_error(error)}", {"status": "error"})
        return self._end("failed")

    def _end(self, outcome: str) -> Ticket | None:
        with self._lock:
            if self._ended:
                return None
            entry, ticket = self._submit(lambda: entries.end(self.id, outcome))
            if entry:
                self._ended = True
                _active.pop(self.id, None)
            return ticket

    def _event(self, phase: str, level: str, message: str, metadata: Metadata) -> tuple[str | None, Ticket | None]:
        def make(message: str, metadata: Metadata) -> entries.Entry:
            known_phase, phase_note = _or_default("phase", phase, entries.PHASES, "EXECUTION")
            known_level, level_note = _or_default("level", level, entries.LEVELS, "warn")
            return entries.event(self.id, known_phase, known_level, phase_note + level_note + str(message), metadata)

        entry, ticket = self._submit(lambda: _build_storable(make, message, metadata))
        return entries.event_id(self.id, entry.at) if entry else None, ticket

    def _submit(self, make: Callable[[], entries.Entry] | None) -> tuple[entries.Entry | None, Ticket | None]:
        ticket = None
        try:
            with self._lock:
                if self._ended:
                    warn_once("ended", "An event came after the end of its trail. Start another trail for it.")
                    return None, None
                if self._owner_pid is None:
                    self._owner_pid, _active[self.id] = os.getpid(), self
                    ticket = self._trail_queue.submit(self.agent, self._first_entry())
                entry = make() if make else None
                return entry, self._trail_queue.submit(self.agent, entry) if entry else ticket
        except Exception as error:
            warn_once(type(error), error)
            return None, ticket

    def _first_entry(self) -> entries.Entry:
        def make(intent: str, context: Any) -> entries.Entry:
            return entries.start(self.id, self.agent, intent, context)

        return _build_storable(make, *self._opening)


trace = Trace
"""For `with mcp_audit.trace(...)`."""


def current() -> Trace:
    """The trail that this code is inside. Outside any, the process has one of its own, which ends when it exits."""
    if found := _active.get(current_trace.get() or ""):
        return found
    if (pid := os.getpid()) not in _process_trails:
        program = printable(Path(sys.argv[0] if sys.argv else "").stem)[: entries.LONGEST_NAME].strip("- ")
        _process_trails.setdefault(pid, Trace(program if len(program) > 1 else "python", "Not stated."))
    return _process_trails[pid]


def record_event(phase: Phase, message: str, metadata: Metadata = None, *, level: Level = "info") -> str | None:
    """Add an event to the current trail, starting one if there is none."""
    return _enter_current().record(phase, message, metadata, level=level)


async def record_event_async(
    phase: Phase, message: str, metadata: Metadata = None, *, level: Level = "info"
) -> str | None:
    """Like `record_event`, but a slow disk holds up only this task."""
    return await _enter_current().record_async(phase, message, metadata, level=level)


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return type(error).__name__


def _enter_current() -> Trace:
    """Make the current trail the context's trace, so that later calls carry its id even if it has just begun."""
    found = current()
    current_trace.set(found.id)
    return found


def _build_storable(make: Callable[[str, Any], entries.Entry], text: str, details: Any) -> entries.Entry:
    """Replace the parts that are too large or not JSON by placeholders. Truncating could expose half a secret."""
    try:
        return make(text, details)
    except Exception as error:
        make("", None)  # Raises if neither part is at fault.
        warn_once(type(error), error)
    parts = (
        {str(key): _or_placeholder(value) for key, value in details.items()} if isinstance(details, Mapping) else None
    )
    try:
        return make(_or_placeholder(text), parts)
    except Exception:
        return make(_or_placeholder(text), None)


def _or_default(what: str, given: str, known: tuple[str, ...], default: str) -> tuple[str, str]:
    """A known phase or level, and a prefix for the message that keeps an unknown one."""
    try:
        return entries.choice(what, given, known), ""
    except AuditError as error:
        warn_once(what, error)
        return default, f"[{what}: {given}] "


def _or_placeholder(value: Any) -> Any:
    try:
        size = len(entries.encode(value))
    except Exception:
        return "[left out: it has no JSON form]"
    return value if size <= _MAX_PART_BYTES else f"[left out: {size:,} bytes]"


@atexit.register
def _finish() -> None:
    """End the trails that no `with` block is there to end."""
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for each in list(_active.values()):
        if not each._entered and each._owner_pid == os.getpid():
            each._end("failed" if crashed else "completed")
    trail_queue.close_all()


def _after_fork() -> None:
    for each in _active.values():
        each._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
