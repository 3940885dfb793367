"""Works out all that a replay will send, without sending any of it."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings.proxy import ServerSettings
from mcp_audit.features.replay import destinations, recording, report
from mcp_audit.features.replay.comparing import check_tolerance
from mcp_audit.features.replay.destinations import HttpDestination, Process
from mcp_audit.features.replay.overrides import Overrides
from mcp_audit.features.replay.recording import (
    HANDSHAKES,
    VERSION_KEY,
    Object,
    RecordedCall,
    RecordedQuestion,
    key_of,
    object_at,
    significant_params,
)
from mcp_audit.features.replay.views import Options, Plan, ReplayStep
from mcp_audit.protocol.constants import ASSUMED_VERSION
from mcp_audit.protocol.difference import dump, load
from mcp_audit.protocol.eras import MAY_ASK
from mcp_audit.record.search.key_checks import SessionKeys
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import CallDetail, SessionDetail
from mcp_audit.relay.redaction.redactor import MARKER, Redactor

_TRACING: Final = ("traceparent", "tracestate", "baggage")


class NothingToReplayError(AuditError):
    def __init__(self, name: str, viewer: str) -> None:
        super().__init__(f"{name} has no call to replay. See it with: mcp-audit {viewer} {name}")


class OutgoingCall(Struct):
    """A request with its secrets put back."""

    method: str
    params: Object
    original: RecordedCall | None = None
    questions: list[RecordedQuestion] = []
    headers: dict[str, str] = {}


class Ready(Struct):
    """A plan, with all that is needed to run it. Only `plan` is redacted, so show nothing else."""

    plan: Plan
    options: Options
    local: bool
    destination: Process | HttpDestination
    handshake: OutgoingCall | None
    calls: list[OutgoingCall]
    roots: RecordedQuestion | None
    """A server may ask for these at any time."""
    secrets: set[str]
    same_key: bool
    """Whether the original's fingerprints were made with the key that the replay will use."""


async def plan(
    record: Queries, some_id: str, options: Options | None = None, *, local: bool = False, command: Sequence[str] = ()
) -> Ready:
    """`local` says that the user is at a terminal of this machine, and so may run a command or name any URL."""
    options = options or Options()
    found = await record.call_or_session(some_id.strip())
    if isinstance(found, CallDetail):
        session, calls = await record.session(found.session_id), await recording.read_call(record, found)
    else:
        session, calls = found, await recording.read_session(record, found)
    planner = _Planner(record, str(found.id), session, calls, options, local)
    return await planner.ready(command)


class _Planner:
    def __init__(
        self,
        record: Queries,
        some_id: str,
        session: SessionDetail,
        calls: list[RecordedCall],
        options: Options,
        local: bool,
    ) -> None:
        self._record, self._id, self._session, self._calls = record, some_id, session, calls
        self._options, self._local = options, local
        self._single = some_id != session.id
        self._overrides = Overrides(options.secrets)
        self._notes: list[str] = []
        self._withheld_headers: list[str] = []
        self._issued_markers = set[str]()
        # What is shown, and what counts as a credential, does not depend on whether the record is redacted.
        settings = record.settings
        self._strict = replace(settings, redact=replace(settings.redact, enabled=True), omit=type(settings.omit)())

    async def ready(self, command: Sequence[str]) -> Ready:
        self._check_options(command)
        chosen = self._one_call() if self._single else self._whole_session()
        destination = await self._destination(chosen, command)
        calls = [self._sending(each) for each in chosen]
        handshake, roots = self._handshake(chosen), self._roots()
        if isinstance(destination, HttpDestination):
            from mcp_audit.relay.http.upstream import Upstream  # As in `destinations`.

            self._overrides.values.update(Upstream(None, destination.server, self._record.settings).secrets)
            self._carry_headers(destination, [*calls, *filter(None, [handshake])])
        self._overrides.refuse_unused()
        shown = self._plan(destination, calls, handshake, roots)
        shown.command_from_file = self._session.imported and isinstance(destination, Process) and not command
        same_key = await self._record.database.read(SessionKeys(self._record.settings).is_own, self._session.id)
        secrets = self._overrides.values
        return Ready(shown, self._options, self._local, destination, handshake, calls, roots, secrets, same_key)

    def _check_options(self, command: Sequence[str]) -> None:
        options = self._options
        check_tolerance(options)
        if options.set and not self._single:
            raise AuditError(f"--set edits one call. Pick one from: mcp-audit calls session:{self._id}")
        if command and (options.target or not self._local):
            raise AuditError("A command takes the place of --target, and runs only from a terminal. Give one of them.")
        if any(map(MARKER.search, (options.target or "", *command))):
            raise AuditError("The target or command holds a redaction marker. Give the value itself.")
        if options.timeout is not None and not 0 < options.timeout <= 86_400:
            raise AuditError("The timeout must be more than nothing and at most a day.")

    def _one_call(self) -> list[RecordedCall]:
        call = self._calls[0].call
        if call.direction == "s2c":
            other = f"call {call.parent_id}" if call.parent_id else f"its session, {call.session_id}"
            raise AuditError(f"Call {call.id} is a question that the server asked. Replay {other}.")
        if call.method.startswith("HTTP ") or call.method == "subscriptions/listen":
            raise AuditError(f"Call {call.id} ({call.method}) has no result to compare. Replay another.")
        if call.status == "denied":
            self._notes.append("The original was denied and never reached the server. This one may.")
        return self._calls[:1]

    def _whole_session(self) -> list[RecordedCall]:
        operations = [each for each in self._calls if each.is_operation and each.call.method not in HANDSHAKES]
        keys = [key_of(each.call.method, each.params) for each in operations]
        latest = dict(zip(keys, operations, strict=True))
        reasons = [_reason_to_skip(each, latest[key] is not each) for key, each in zip(keys, operations, strict=True)]
        for reason, count in Counter(filter(None, reasons)).items():
            self._notes.append(f"Left out: {report.count(count, 'call')} {reason}.")
        if self._session.filter:
            self._notes.append(f"Only the calls that matched {self._session.filter!r} were recorded.")
        if chosen := [each for each, reason in zip(operations, reasons, strict=True) if not reason]:
            if sum(each.call.method in MAY_ASK for each in chosen) > 1:
                self._notes.append("If the server issues new ids, later calls get those in place of the recorded ones.")
            return chosen
        raise NothingToReplayError(self._id, "show")

    async def _destination(self, chosen: list[RecordedCall], command: Sequence[str]) -> Process | HttpDestination:
        settings, session, options = self._record.settings, self._session, self._options
        if options.target:
            endpoint = destinations.named_endpoint(settings, session, options.target, self._local)
        elif command or session.transport == "stdio" or (session.command and session.imported):
            return self._process(command)
        elif session.command:
            server = settings.servers.get(session.server)
            if not (server and server.command):
                process = self._process(command)
                if self._overrides.missing:
                    return process
                server = ServerSettings(command=tuple(process.command), cwd=Path(process.cwd) if process.cwd else None)
                self._notes.append(f"The settings have no server {session.server}, so its process gets no env.")
            endpoint = destinations.bridged(session.server, server)
        else:
            endpoint = destinations.recorded_endpoint(settings, session, await self._head(chosen), self._overrides)
            if session.imported:
                endpoint = destinations.imported_endpoint(settings, endpoint, options, self._local)
        return destinations.with_headers(endpoint, options, self._local)

    def _process(self, command: Sequence[str]) -> Process:
        if self._options.headers:
            raise AuditError("A stdio server takes no --header. It gets this shell's environment.")
        if not self._local:
            remedy = f"Run this in a terminal: mcp-audit replay {self._id}"
            self._overrides.add_missing("A recorded command is never run from the web page or the API.", remedy)
        if command:
            return Process(self._session.server, command, None)
        if not self._session.command:
            self._overrides.add_missing("The record no longer holds the server's command.", "Give it after --.")
        return destinations.process_of(self._session, self._overrides)

    async def _head(self, chosen: list[RecordedCall]) -> str:
        if self._session.transport != "sse":
            return _head_of(chosen[0])
        page = await self._record.frames(f"session:{self._session.id} kind:http dir:c2s", 5, preview=0)
        return next((frame.head for frame in page.items if frame.head and frame.head.startswith("GET ")), "")

    def _sending(self, each: RecordedCall) -> OutgoingCall:
        where, params = f"call {each.call.id}", _untraced(each.params)
        if each.request is None:
            cause = "was cut short" if any(frame.truncated for frame in each.call.frames[:1]) else "was erased"
            remedy = "Make the call again from its client." if self._single else "Replay the other calls one by one."
            self._overrides.add_missing(f"The request of {where} {cause}, or cannot be read.", remedy)
        for edit in self._options.set:
            self._overrides.edit(params, edit)
        questions = [self._question(question, where) for question in each.questions]
        params = self._overrides.document(params, where, self._single, self._issued_markers)
        if any(b"[redacted:" in bytes(frame.payload) for frame in each.call.frames[1:]):
            self._issued_markers.update(MARKER.findall(dump(each.answer())))
        return OutgoingCall(each.call.method, params, each, questions)

    def _question(self, question: RecordedQuestion, where: str) -> RecordedQuestion:
        reply = question.reply and self._overrides.document(question.reply, f"an answer during {where}")
        return replace(question, reply=reply)

    def _roots(self) -> RecordedQuestion | None:
        asked = [each for each in self._calls if each.call.method == "roots/list" and each.call.status == "ok"]
        return self._question(recording.as_question(asked[0]), "the session") if asked else None

    def _handshake(self, chosen: list[RecordedCall]) -> OutgoingCall | None:
        if chosen[0].call.method in HANDSHAKES:
            return None
        method = "server/discover" if all(each.stateless for each in chosen if each.request) else "initialize"
        for each in self._calls:
            if each.call.method == method and each.call.status == "ok" and each.request:
                return OutgoingCall(
                    method, self._overrides.document(_untraced(each.params), f"call {each.call.id}"), each
                )
        return OutgoingCall(method, self._default_initialize()) if method == "initialize" else None

    def _default_initialize(self) -> Object:
        """For a session whose own `initialize` is not in the record."""
        session = self._session
        params = {
            "protocolVersion": session.protocol_version or ASSUMED_VERSION,
            "capabilities": object_at(load(session.client_capabilities)),
            "clientInfo": {"name": session.client or "mcp-audit", "version": session.client_version or "0"},
        }
        return self._overrides.document(params, "the handshake")

    def _carry_headers(self, endpoint: HttpDestination, sendings: list[OutgoingCall]) -> None:
        """The client's own headers go to the server that got them then. Its credentials go nowhere."""
        withheld, redactor = set[str](), Redactor(self._strict)
        for sending in sendings:
            head = _head_of(sending.original or sendings[0].original)
            for name, value in destinations.own_headers(self._record.settings, head, redactor):
                if value is not None and endpoint.is_original:
                    sending.headers[name] = value
                elif name != "authorization" or self._session.identity not in ("key", "jwt"):
                    withheld.add(name)
        self._withheld_headers = sorted(withheld - endpoint.server.headers.keys())

    def _plan(
        self,
        destination: Process | HttpDestination,
        calls: list[OutgoingCall],
        handshake: OutgoingCall | None,
        roots: RecordedQuestion | None,
    ) -> Plan:
        redactor = Redactor(self._strict, self._overrides.values)
        steps = [_step(each, redactor) for each in calls]
        first = (handshake or calls[0]).params
        version = object_at(first, "_meta").get(VERSION_KEY) or self._session.protocol_version or ASSUMED_VERSION
        if roots:
            self._notes.append(f"If asked for roots, it answers {redactor.text(_reply_text(roots))}.")
        shown = destination.shown(redactor)
        digest = hashlib.sha256(dump([self._id, [step.call_id for step in steps]]).encode()).hexdigest()[:16]
        found = Plan(self._id, destination.name, "stdio", shown, None, str(version), [], steps, self._notes, [], digest)
        if isinstance(destination, Process):
            found.cwd = destination.cwd and redactor.text(destination.cwd)
        else:
            found.transport = "sse" if destination.legacy else "http"
            found.headers = sorted({*destination.server.headers, *(name for each in calls for name in each.headers)})
        found.missing, found.withheld_headers = self._overrides.missing, self._withheld_headers
        return found


def _reason_to_skip(each: RecordedCall, repeated: bool) -> str | None:
    # Sending both a failed attempt and its retry would do twice what was meant to be done once.
    if repeated and (each.call.status in ("http_error", "transport_error") or (each.call.http_status or 0) >= 400):
        return "that failed in HTTP and that the client made again"
    if each.call.status == "denied":
        return "that the recorder denied"
    if each.call.method == "subscriptions/listen":
        return "of subscriptions/listen, which has no result"
    return "about tasks of the original" if each.call.method.startswith("tasks/") else None


def _untraced(params: Object) -> Object:
    """A copy that does not make the replay a part of the original's trace."""
    copy: Object = load(dump(params))
    for key in _TRACING:
        object_at(copy, "_meta").pop(key, None)
    return copy


def _head_of(each: RecordedCall | None) -> str:
    return (each.call.frames[0].head or "") if each and each.call.frames else ""


def _step(sending: OutgoingCall, redactor: Redactor) -> ReplayStep:
    assert sending.original
    params = significant_params(sending.params)
    # Wrapped as it is sent, so that the paths of `redact.paths` apply.
    shown = object_at(load(redactor.text(dump({"params": params}))), "params")
    answers = [redactor.text(f"{each.method}: {_reply_text(each)}") for each in sending.questions if each.reply]
    return ReplayStep(sending.original.call.id, sending.method, sending.original.name, dump(shown), answers)


def _reply_text(question: RecordedQuestion) -> str:
    return dump((question.reply or {}).get("result", question.reply))
