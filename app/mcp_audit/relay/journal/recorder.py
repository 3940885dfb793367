"""What the relay and the shim call for each thing that passes."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sized
from functools import lru_cache
from time import time_ns
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.events import (
    Body,
    CallNoted,
    Closed,
    Decided,
    Ending,
    Event,
    Joined,
    Noted,
    Opened,
    Passed,
    Peer,
    Replaced,
    Replied,
    Verdict,
)
from mcp_audit.relay.journal.bodies import make_body
from mcp_audit.relay.journal.writer import Journal, encode, new_launch
from mcp_audit.relay.redaction.echoes import Echoes
from mcp_audit.relay.redaction.redactor import Redactor

log = logging.getLogger("mcp_audit")

_HARD_LIMIT = 1.25
_FULL = (
    "The journal is full of traffic that is not indexed yet: it has reached journal_max_size, or the disk's free space."
)


class RecordingError(AuditError):
    """The journal cannot be written, so what was to be recorded must not be forwarded."""


class Recorder:
    """One run's journal. Every method may be called from any thread."""

    def __init__(
        self,
        settings: Settings,
        known_secrets: Iterable[str] = (),
        launch: str | None = None,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        """`origin` are fields of `Peer` that hold for all traffic of this run, such as the call that it replays."""
        self._origin = origin
        self.redactor = Redactor(settings, known_secrets)
        """May be replaced when settings are reloaded."""
        self._forwards = settings.on_record_failure == "forward"
        self._channels = itertools.count(1)
        self._echoes_of = lru_cache(4096)(lambda _server, _caller: Echoes())
        self._echoes_in_session = lru_cache(4096)(lambda _session: Echoes())
        self._failing = False
        self._unsent: Sized = ()
        self._deferred: list[bytes] = []
        self.deferring_channels: list[int] = []
        """Those with an event that waits for `write_deferred`."""
        self._folder = state.journal_folder(settings)
        try:
            state.journal_note(settings, state.RECORDED).touch(0o600)
            self._journal = Journal(self._folder, launch or new_launch(), settings.journal_max_size)
        except OSError as error:
            raise state.unwritable(self._folder, error) from None
        self.run = self._journal.run
        """The name under which the record knows this run."""
        # The fingerprint of nothing lets a search tell whether it has the key that this run used.
        self.note("recorder/start", {"run": self.run, "fingerprint_check": self.redactor.fingerprint(b"")})

    def body(
        self,
        data: bytes,
        size: int | None = None,
        event_id: str | None = None,
        kind: Literal["stderr", "invalid", "http"] | None = None,
    ) -> Body:
        return make_body(self.redactor, data, size, event_id, kind)

    def open(
        self, peer: Peer, head: bytes = b"", body: Body | None = None, session: str | None = None
    ) -> "ChannelWriter":
        """Begin an HTTP exchange with its request, or a stdio process."""
        if self._origin:
            peer = msgspec.structs.replace(peer, **self._origin)
        opened = Opened(time_ns() // 1000, next(self._channels), peer, head, body, session, self.redactor.kinds(head))
        echoes = self._echoes_of(peer.server, peer.caller)
        if opened.secrets or (body and body.secrets):
            echoes.follow(opened, self.redactor.recent)
        id_echoes = self.echoes_of_id(session, head) if session else None
        return ChannelWriter(self, opened.channel, None if self.append(opened, 1) else opened, echoes, id_echoes)

    def echoes_of_id(self, session: str, head: bytes) -> Echoes:
        """A session id is kept apart from its client's other secrets, which many sessions would push out."""
        echoes = self._echoes_in_session(session)
        if not echoes:
            echoes.learn(self.redactor.session_id(head), self.redactor.recent)
        return echoes

    def note(
        self, topic: str, data: Any, *, peer: Peer | None = None, session: str | None = None, end: bool = False
    ) -> None:
        """Record an event of our own or, with a peer and a session, of an agent's trail."""
        self.append(Noted(time_ns() // 1000, 0, topic, self.body(msgspec.json.encode(data)), peer, session, end), 1)

    def append(self, event: Event, frames: int, *, refusable: bool = True) -> bool:
        """Whether the event was written. Raises RecordingError if it was not and traffic is to be refused."""
        if (fill := self._journal.fill) >= 1 and refusable and (fill >= _HARD_LIMIT or _begins_work(event)):
            self._report(_FULL, frames, refusable)
            return False
        if self._unsent and not self._failing:
            self._deferred.append(encode(event))
            self.deferring_channels.append(event.channel)
            return True
        return self._write(encode(event), frames, refusable)

    def defer_while(self, unsent: Sized) -> None:
        """Collect events for one write while `unsent` is not empty. The recorder then belongs to one thread.

        Whoever forwards must call `write_deferred` first.
        """
        if not self._forwards:
            self._unsent = unsent

    def write_deferred(self) -> None:
        """Raises RecordingError. The events are then kept, and go with the next write that succeeds."""
        if self.deferring_channels:
            self._write(b"", 0, refusable=True)

    def close(self) -> None:
        self._unsent = ()
        self.append(
            Noted(time_ns() // 1000, 0, "recorder/stop", self.body(b'{"run":"%b"}' % self.run.encode())),
            0,
            refusable=False,
        )
        self._journal.close()

    def _write(self, record: bytes, frames: int, refusable: bool) -> bool:
        try:
            self._journal.write(b"".join([*self._deferred, record]))
        except OSError as error:
            cause = f"The journal cannot be written: {error.strerror}. Free space in the recorder's state folder."
            self._report(cause, frames, refusable)
            if not (refusable or self._forwards):  # Without its end, a call would stay pending.
                self._deferred.append(record)
            return False
        self._deferred, self.deferring_channels = [], []
        self._failing &= self._journal.fill >= 1
        return True

    def _report(self, cause: str, frames: int, refusable: bool) -> None:
        if not self._failing:
            self._failing = True
            effect = "Traffic passes unrecorded" if self._forwards else "Traffic is refused"
            log.error("%s %s until %s can be written again.", cause, effect, self._folder)
        if self._forwards:
            self._journal.count_missed(frames)
        elif refusable:
            raise RecordingError(cause)


def _begins_work(event: Event) -> bool:
    """Answers to calls that are running already are let through for longer."""
    if isinstance(event, Opened):
        return bool(event.head)
    return isinstance(event, Passed) and event.direction == "c2s"


@lru_cache(1024)
def _redacted(redactor: Redactor, rule: str) -> str:
    return redactor.text(rule)


class ChannelWriter(msgspec.Struct, gc=False, eq=False):
    """An HTTP exchange or a stdio process. It ends with `end=True` or `close`."""

    _recorder: Recorder
    number: int
    _unwritten: Opened | None
    _echoes: Echoes
    _id_echoes: Echoes | None

    def reply(
        self,
        status: int,
        head: bytes,
        bodies: list[Body],
        session: str | None = None,
        end: bool = False,
        verdict: Verdict | None = None,
    ) -> None:
        """The head of an HTTP reply, with the bodies that are complete so far."""
        if session and not self._id_echoes:
            self._id_echoes = self._recorder.echoes_of_id(session, head)
        secrets = self._recorder.redactor.kinds(head)
        at = time_ns() // 1000
        self._append(Replied(at, self.number, status, head, bodies, session, end, verdict, secrets), bodies)

    def passed(
        self, direction: Direction, bodies: list[Body], end: bool = False, verdict: Verdict | None = None
    ) -> None:
        self._append(Passed(time_ns() // 1000, self.number, direction, bodies, end, verdict), bodies)

    def replaced(self, direction: Direction, body: Body, step: str) -> None:
        self._append(Replaced(time_ns() // 1000, self.number, direction, body, step), [body])

    def decided(self, rpc_id: bytes, rule: str) -> None:
        self.write(self.decision(rpc_id, rule))

    def noted(self, rpc_id: bytes, topic: str, data: bytes) -> None:
        self.write(self.note(rpc_id, topic, data))

    def decision(self, rpc_id: bytes, rule: str) -> Decided:
        return Decided(time_ns() // 1000, self.number, self._id_text(rpc_id), _redacted(self._recorder.redactor, rule))

    def note(self, rpc_id: bytes, topic: str, data: bytes) -> CallNoted:
        return CallNoted(time_ns() // 1000, self.number, self._id_text(rpc_id), topic, self._recorder.body(data))

    def write(self, event: Event) -> None:
        """An event that was made earlier, for any channel."""
        bodies = event.bodies if isinstance(event, Passed) else []
        self._append(event if event.channel == self.number else replace(event, channel=self.number), bodies)

    def _id_text(self, rpc_id: bytes) -> str:
        return (rpc_id if rpc_id.isdigit() else self._recorder.redactor.payload(rpc_id)).decode(errors="replace")

    def join(self, session: str) -> None:
        self._append(Joined(time_ns() // 1000, self.number, session), [])

    def close(self, ending: Ending, detail: str | None = None) -> None:
        """Never raises: there is nothing left to refuse."""
        detail = detail and self._recorder.redactor.text(detail)
        self._recorder.append(Closed(time_ns() // 1000, self.number, ending, detail), 0, refusable=False)

    def _append(self, event: Event, bodies: list[Body]) -> None:
        # A channel that opened during a gap says who it is before anything else.
        if self._unwritten and self._recorder.append(self._unwritten, 0):
            self._unwritten = None
        if self._echoes or type(event) is Passed:
            event = self._echoes.follow(event, self._recorder.redactor.recent)
        if self._id_echoes:
            event = self._id_echoes.follow(event, {})
        self._recorder.append(event, len(bodies))
