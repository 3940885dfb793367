"""Sends what was planned, then compares the record of that with the original. Both are redacted alike."""

import asyncio
import time
from contextlib import closing
from typing import TYPE_CHECKING, Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError, CredentialsNeededError
from mcp_audit.base.settings import Settings
from mcp_audit.base.users import local_user
from mcp_audit.features.replay.clock import Clock
from mcp_audit.features.replay.comparing import Comparison, notes_on_secrets, require_something_compared
from mcp_audit.features.replay.conversation import Conversation, NoAnswerError
from mcp_audit.features.replay.destinations import HttpDestination
from mcp_audit.features.replay.issued import IssuedValues
from mcp_audit.features.replay.link import ServerLink
from mcp_audit.features.replay.over_stdio import StdioLink, environment
from mcp_audit.features.replay.overrides import fingerprint
from mcp_audit.features.replay.planning import OutgoingCall, Ready
from mcp_audit.features.replay.recording import RecordedCall, final_answer, object_at, recorded
from mcp_audit.features.replay.views import Outcome, Pair
from mcp_audit.protocol.difference import dump
from mcp_audit.record.approvals.answers import ANSWERS
from mcp_audit.record.findings.tools import publishing
from mcp_audit.record.store.lookups import frames_of_run
from mcp_audit.relay.journal.recorder import Recorder
from mcp_audit.relay.journal.writer import new_launch
from mcp_audit.relay.redaction.known import known_secrets
from mcp_audit.relay.redaction.redactor import MARKER, Redactor

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

DEFAULT_TIMEOUT: Final = 60.0
_HANDSHAKE_TIMEOUT: Final = 10.0
"""The least wait for a handshake, which includes the start of a process."""
_MOST_STDERR: Final = 200


class _Sent(Struct):
    rpc_id: int | None
    notes: list[str]
    unasked: int = 0
    """How many recorded elicitations the server left out."""


class Replayed(Struct):
    outcome: Outcome
    comparison: Comparison
    calls: list[tuple[RecordedCall, RecordedCall | None]]
    """The original and the repetition of each call of the outcome."""


class _RecordedReplay(Struct):
    """What the record holds of a replay."""

    session_id: str | None = None
    calls: dict[bytes, RecordedCall] = {}
    stderr: list[str] = []
    session_ids: set[str] = set()


class _Run:
    def __init__(self, ready: Ready) -> None:
        self._ready = ready
        self._issued = IssuedValues([each.original for each in ready.calls if each.original], ready.options.carry)
        self.sent: list[_Sent] = []
        self.stopped: str | None = None
        """Why the replay stopped early."""
        self.reached = False

    async def send_all(self, link: ServerLink) -> None:
        try:
            conversation = Conversation(link, self._ready.roots)
            if handshake := self._ready.handshake:
                await self._send_handshake(conversation, handshake)
            for sending in self._ready.calls:
                if not self.stopped:
                    await self._send(conversation, sending)
        finally:
            await asyncio.shield(link.close())

    async def _send_handshake(self, conversation: Conversation, handshake: OutgoingCall) -> None:
        try:
            response = await conversation.call(
                handshake, max(self._ready.options.timeout or DEFAULT_TIMEOUT, _HANDSHAKE_TIMEOUT)
            )
        except NoAnswerError as error:
            self.stopped = str(error)
            return
        if "error" in response and handshake.original:
            reason = object_at(response, "error").get("message")
            self.stopped = f"Its {handshake.method} for {self._ready.plan.protocol_version} failed: {reason}"
        else:
            self.reached = True

    async def _send(self, conversation: Conversation, sending: OutgoingCall) -> None:
        original, notes, begun, unasked = sending.original, [], False, 0
        assert original
        sending = replace(sending, params=self._issued.carry(original, sending.params))
        if marker := MARKER.search(dump(sending.params)):
            remedy = f"Supply it with --secret {fingerprint(marker[0])}=VALUE."
            self.sent.append(_Sent(None, [f"It needs a secret that the server did not issue again. {remedy}"]))
            return
        try:
            if self._needs_schema(sending):
                await conversation.learn_schemas(sending, DEFAULT_TIMEOUT)
            begun, start = True, time.time()
            response = await conversation.call(sending, self._timeout(sending))
            self._issued.learn(original, final_answer(response), Clock([(start, time.time())]))
            self.reached, unasked = True, conversation.unasked()
        except NoAnswerError as error:
            if error.server_gone:
                self.stopped = str(error)
            else:
                notes, self.reached = [str(error)], True
        self.sent.append(_Sent(conversation.first_id if begun else None, conversation.notes + notes, unasked))

    def _timeout(self, sending: OutgoingCall) -> float:
        """A call that its client cancelled is cancelled again after as long. Others get twice their time."""
        if self._ready.options.timeout:
            return self._ready.options.timeout
        assert sending.original
        call = sending.original.call
        seconds = (call.duration_ms or 0) / 1000
        if call.status == "cancelled":
            return max(round(seconds, 1), 2)
        if call.status == "unanswered":
            return DEFAULT_TIMEOUT
        return max(DEFAULT_TIMEOUT, 2 * round(seconds))

    def _needs_schema(self, sending: OutgoingCall) -> bool:
        ready, original = self._ready, sending.original
        if not (
            original and original.stateless and original.call.tool and isinstance(ready.destination, HttpDestination)
        ):
            return False
        head = original.call.frames[0].head
        return bool(ready.options.set) or head is None or "\nmcp-param-" in head


async def run(record: "OpenRecord", ready: Ready, reader: str = "admin") -> Outcome:
    """Raises AuditError if something is missing, or if the server could not be reached.

    The calls are recorded as the local user's or, through the API, as those of `reader`.
    """
    return (await run_in_detail(record, ready, reader)).outcome


async def run_in_detail(record: "OpenRecord", ready: Ready, reader: str = "admin") -> Replayed:
    if missing := ready.plan.missing:
        more = f" ({len(missing) - 1} more are missing.)" if len(missing) > 1 else ""
        raise AuditError(f"Nothing was sent. {missing[0].what} {missing[0].remedy}{more}")
    since, running = await record.last_frame_id(), _Run(ready)
    settings = replace(record.settings, name=ready.destination.name, filter=None)
    caller = local_user() if ready.local else reader
    with closing(_recorder(settings, ready, caller)) as recorder:
        try:
            async with publishing.BASELINES.while_running(record), ANSWERS.while_running(record):
                link = _link(settings, recorder, ready, caller)
                await running.send_all(link)
        finally:
            await record.indexer.catch_up()
            replayed = await _read_back(record, recorder.run, since)
            await _end_sessions(record, recorder, replayed.session_ids)
    await record.indexer.catch_up()
    text = recorder.redactor.text
    if not running.reached:
        stderr_tail = f" Its stderr ends: {' | '.join(replayed.stderr[-3:])}" if replayed.stderr else ""
        error = CredentialsNeededError if link.needs_credentials else AuditError
        raise error(f"Could not replay to {ready.plan.destination}. {text(running.stopped or '')}{stderr_tail}")
    found = _compare(ready, running.sent, replayed, recorder.redactor)
    found.outcome.needs_credentials = link.needs_credentials
    if running.stopped:
        found.outcome.notes.append(f"The replay stopped early. {text(running.stopped)}")
    return found


def _recorder(settings: Settings, ready: Ready, caller: str) -> Recorder:
    """Records all traffic as the repetition of one call or session, by the user who asked for it."""
    secrets, launch = set(ready.secrets), new_launch()
    if not isinstance(ready.destination, HttpDestination):
        secrets.update(known_secrets(ready.destination.command, environment(), settings))
    identity = "user" if ready.local else "key"
    origin = {"replay_of": ready.plan.id, "caller": caller, "identity": identity, "instance": launch}
    return Recorder(settings, secrets, launch, origin)


def _link(settings: Settings, recorder: Recorder, ready: Ready, caller: str) -> ServerLink:
    if isinstance(ready.destination, HttpDestination):
        from mcp_audit.features.replay.over_http import HttpLink  # It loads the whole proxy, which takes 2 MB.

        return HttpLink(settings, recorder, ready.destination, caller)
    return StdioLink(settings, recorder, ready.destination)


async def _read_back(record: "OpenRecord", run_name: str, since: int) -> _RecordedReplay:
    replayed, rpc_ids, sessions = _RecordedReplay(), dict[int, bytes](), set[str]()
    async for batch in frames_of_run(record, "kind:req,stderr,http", run_name, after=since, preview=2000):
        for frame in batch:
            replayed.session_ids.update(filter(None, [frame.session_id]))
            if frame.kind == "stderr":
                replayed.stderr.append(frame.pretty())
            elif frame.kind == "req" and frame.direction == "c2s" and frame.call_id and frame.session_id:
                rpc_ids.setdefault(frame.call_id, bytes(frame.rpc_id))
                sessions.add(frame.session_id)
                replayed.session_id = frame.session_id
        del replayed.stderr[:-_MOST_STDERR]
    if sessions:  # After a redirect two calls have one id, and the later counts.
        async for details in record.all_call_details(f"session:{','.join(sessions)}"):
            replayed.calls |= {rpc_ids[call.id]: recorded(call) for call in details if call.id in rpc_ids}
    return replayed


async def _end_sessions(record: "OpenRecord", recorder: Recorder, session_ids: set[str]) -> None:
    """Nothing on the wire ends an HTTP session that is stateless, or whose handshake failed."""
    for session_id in session_ids:
        if (await record.session(session_id)).ended_at is None:
            recorder.note("session/end", {"reason": "The replay ended."}, session=session_id, end=True)


def _compare(ready: Ready, sent: list[_Sent], replayed: _RecordedReplay, redactor: Redactor) -> Replayed:
    sent = sent + [_Sent(None, [])] * (len(ready.calls) - len(sent))
    old = [each.original for each in ready.calls if each.original]
    new = [replayed.calls.get(b"%d" % (each.rpc_id or 0)) for each in sent]
    comparison = Comparison(old, list(filter(None, new)), ready.options, ready.same_key, redactor.text)
    pairs = list[Pair]()
    for before, after, each in zip(old, new, sent, strict=True):
        comparison.expected(before)
        pairs.append(found := comparison.add(before, after))
        found.notes += map(redactor.text, each.notes)
        if each.unasked and not found.differs:
            found.differs.append("questions")
            found.notes.append("The server no longer asks the user what it asked in the recording.")
    comparison.finish()
    require_something_compared(pairs, comparison.compared)
    differs = any(each.differs for each in pairs)
    outcome = Outcome(ready.plan.id, replayed.session_id, differs, pairs, replayed.stderr, notes_on_secrets(pairs))
    return Replayed(outcome, comparison, list(zip(old, new, strict=True)))
