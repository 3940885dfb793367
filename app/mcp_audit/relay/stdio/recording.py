"""One server process in the record."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from mcp_audit.base import times
from mcp_audit.base.settings import Settings
from mcp_audit.base.users import local_user
from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.events import Body, CallNoted, Decided, Ending, Event, Passed, Peer, Replaced, Verdict
from mcp_audit.relay.journal.recorder import Recorder, RecordingError
from mcp_audit.relay.redaction.known import known_secrets
from mcp_audit.relay.redaction.redactor import Redactor
from mcp_audit.relay.stdio.naming import server_name

if TYPE_CHECKING:
    from mcp_audit.relay.stdio.record_filter import RecordFilter


def recorder_for(settings: Settings, command: Sequence[str], environment: Mapping[str, str], launch: str) -> Recorder:
    return Recorder(settings, list(known_secrets(command, environment, settings)), launch)


def peer_for(settings: Settings, redactor: Redactor, command: Sequence[str], cwd: str | None, host_pid: int) -> Peer:
    words = redactor.command(command)
    with suppress(FileNotFoundError):
        cwd = os.path.abspath(cwd or ".")
    name, cwd, kept = (text and redactor.text(text) for text in (settings.name, cwd, settings.filter))
    name, user = name or server_name(words, cwd), local_user()
    return Peer(
        name,
        "stdio",
        user,
        "user",
        command=words,
        cwd=cwd,
        host_pid=host_pid,
        filter=kept,
        groups=_groups_of(user, settings),
        strict_baseline=settings.uses_hints or settings.blocks_drift(name),
    )


def _groups_of(user: str, settings: Settings) -> tuple[str, ...]:
    if not settings.groups:
        return ()
    from mcp_audit.filters.groups import groups_of  # Most shims start sooner without the filter language.

    return groups_of(user, settings.groups)


class Recording:
    """May be called from any thread. What comes after `close` is refused."""

    def __init__(self, recorder: Recorder, peer: Peer, record_filter: "RecordFilter | None") -> None:
        self.body = recorder.body
        self.redact = recorder.redactor.payload
        self._channel = recorder.open(peer)
        self._record_filter = record_filter
        self._lock = threading.Lock()
        self._closed = False

    def record(self, direction: Direction, bodies: list[Body], verdict: Verdict | None = None) -> None:
        """Raises RecordingError if the bodies must not be forwarded."""
        with self._lock:
            if self._closed:
                raise RecordingError("The server has exited.")
            if self._record_filter is None:
                self._channel.passed(direction, bodies, False, verdict)
                return
            for body in bodies:
                self._write(self._record_filter.select(Passed(times.now(), 0, direction, [body], False, verdict)))

    def replaced(self, direction: Direction, data: bytes, step: str) -> None:
        self._add_to_call(Replaced(times.now(), 0, direction, self.body(data), step))

    def decided(self, rpc_id: bytes, rule: str) -> None:
        self._add_to_call(self._channel.decision(rpc_id, rule))

    def noted(self, rpc_id: bytes, topic: str, data: bytes) -> None:
        self._add_to_call(self._channel.note(rpc_id, topic, data))

    def close(self, ending: Ending, detail: str) -> None:
        with self._lock:
            self._closed = True
            with suppress(RecordingError):
                self._write(self._record_filter.rest() if self._record_filter else ())
            self._channel.close(ending, detail)

    def _add_to_call(self, event: Replaced | Decided | CallNoted) -> None:
        with self._lock:
            if self._closed:
                raise RecordingError("The server has exited.")
            self._write(self._record_filter.select_with_call(event) if self._record_filter else [event])

    def _write(self, events: Iterable[Event]) -> None:
        for event in events:
            self._channel.write(event)
