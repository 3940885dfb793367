"""Rules that depend on what came before in a session. They fire only if that is on record."""

from msgspec import Raw

from mcp_audit.protocol.messages import NO_ERROR, Message, Params, Result
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.protocol.pairing.names import clean, clean_id
from mcp_audit.record.findings.finding_writer import RECEIVER, FindingWriter
from mcp_audit.record.findings.history import History
from mcp_audit.record.findings.rules import request_state
from mcp_audit.record.findings.rules.envelope import keys_among
from mcp_audit.record.findings.rules.stateless import CLIENT_FEATURES
from mcp_audit.record.findings.rules.streamable import STRICT_VERSION
from mcp_audit.record.findings.session_state import MOST_OPEN, Progress, SessionState, UsedIds

_SERVER_FEATURES = {
    **dict.fromkeys(("tools/list", "tools/call"), "tools"),
    **dict.fromkeys(("prompts/list", "prompts/get"), "prompts"),
    **dict.fromkeys(("resources/list", "resources/templates/list", "resources/read"), "resources"),
    "resources/subscribe": "resources",
    "logging/setLevel": "logging",
    "completion/complete": "completions",
}
_CAPABILITIES = tuple(sorted({*_SERVER_FEATURES.values(), *CLIENT_FEATURES.values()}))
_ANY_TIME = ("ping", "server/discover")


class SessionRules:
    def __init__(self, writer: FindingWriter, history: History) -> None:
        self._report, self._history = writer.report, history

    def initialize(self, state: SessionState, params: Params) -> None:
        state.initialize_sent, state.awaits_initialized, state.version = True, True, ""
        state.client_capabilities, state.server_capabilities = _declared(params.capabilities), None
        state.client_ids, state.server_ids = UsedIds(), UsedIds()

    def initialized(self, seen: ParsedFrame, state: SessionState, result: Result) -> None:
        version = result.protocol_version or ""
        state.version = clean(version[:10]) if version.startswith("20") else ""
        state.server_capabilities = _declared(result.capabilities)
        state.streamable = bool(seen.channel.requests)
        state.from_start = state.from_start or not seen.session.inferred

    def client_request(self, seen: ParsedFrame, state: SessionState, method: str) -> None:
        """A request other than `initialize`, in a revision that has a handshake."""
        if method in _ANY_TIME or not state.from_start:
            return
        if not state.initialize_sent and not seen.frame.redacted:
            state.initialize_sent = True
            self._report_if_certain(seen, state, "initialize-first", "A request came before initialize.")
        elif state.awaits_initialized:
            state.awaits_initialized = False
            self._report_if_certain(
                seen, state, "initialized-missing", "A request came before notifications/initialized."
            )
        if _lacks(state, state.server_capabilities, needed := _SERVER_FEATURES.get(method)):
            self._report(seen, "undeclared-capability", f"The client used {needed}, which the server did not declare.")

    def server_request(self, seen: ParsedFrame, state: SessionState, method: str) -> None:
        is_stateless = (
            seen.channel.stateless if seen.channel.http_method else (state.is_stateless and not state.initialize_sent)
        )
        if is_stateless:
            self._report(seen, "server-request", "The server sent a request. It must answer with input_required.")
        elif state.from_start and _lacks(state, state.client_capabilities, needed := CLIENT_FEATURES.get(method)):
            message = f"The server asked for {needed}, which the client did not declare."
            self._report(seen, "undeclared-capability", message)

    def answered(self, seen: ParsedFrame, state: SessionState) -> None:
        """An id counts as used once it is answered: a client that was turned away sends the same request again."""
        frame = seen.frame
        if (
            state.from_start
            and not state.is_stateless
            and (frame.http_status or 200) == 200
            and not seen.channel.resumes
        ):
            used = state.client_ids if frame.direction == "s2c" else state.server_ids
            if frame.rpc_id and frame.rpc_id != "null" and not used.add(frame.rpc_id):
                message = "A request had an id that was used before in its session."
                self._report(seen, "reused-id", message, side=RECEIVER[frame.direction])

    def unpaired(self, seen: ParsedFrame, state: SessionState, message: Message) -> None:
        frame, channel = seen.frame, seen.channel
        failed = message.error is not NO_ERROR
        if frame.truncated or frame.redacted or (failed and (channel.http_method or frame.rpc_id in (None, "null"))):
            return  # An error may well say that no id could be read.
        if (frame.http_status or 0) >= 300:
            return  # The call counts as an `http_error`.
        if (frame.rpc_id or "").strip('"') in state.cancelled or channel.resumes:
            return
        if _in_order(seen, state):
            self._report_if_certain(seen, state, "unknown-response", "A response answers no open request.")

    def cancelled(self, seen: ParsedFrame, state: SessionState, params: Params) -> None:
        state.cancelled.append(clean_id(params.request_id).strip('"'))
        if len(state.cancelled) > MOST_OPEN:
            state.cancelled = []
            self._report_limit(seen, state, "were cancelled")

    def input_required(self, seen: ParsedFrame, state: SessionState, result: Result) -> None:
        if seen.frame.truncated or not (request := self._history.request(seen.frame)):
            state.has_gaps = True
            return
        state.open_rounds.append(request_state.round_of(request, result.request_state))
        if len(state.open_rounds) > MOST_OPEN:
            state.open_rounds = []
            self._report_limit(seen, state, "await input")

    def retry(self, seen: ParsedFrame, state: SessionState, message: Message) -> None:
        if fault := request_state.fault(state, message):
            self._report_if_certain(seen, state, "request-state", fault)

    def asks_progress(self, seen: ParsedFrame, state: SessionState, token: Raw) -> None:
        state.progress[seen.frame.call_id or 0] = Progress(seen.frame.direction or "", clean_id(token))
        if len(state.progress) > MOST_OPEN:
            del state.progress[next(iter(state.progress))]
            self._report_limit(seen, state, "await progress")

    def progress(self, seen: ParsedFrame, state: SessionState, params: Params) -> None:
        frame, channel = seen.frame, seen.channel
        if channel.resumes or frame.truncated or frame.redacted:
            return
        token, own = clean_id(params.progress_token), state.progress.get(frame.call_id or 0)
        found = [own] if own and own.token == token else _with_token(state, token, frame.direction)
        if len(found) == 1 and params.progress is not None:
            if found[0].last is not None and params.progress <= found[0].last:
                self._report(seen, "progress-order", "Progress did not increase.")
            found[0].last = params.progress
        elif not found and _in_order(seen, state):
            self._report_if_certain(seen, state, "progress-token", "Progress names a token that no open request has.")

    def _report_limit(self, seen: ParsedFrame, state: SessionState, what: str) -> None:
        if not state.has_gaps:
            message = f"More than {MOST_OPEN:,} requests {what}, so faults that depend on them go unnoticed."
            self._report(seen, "session-unchecked", message)
        state.has_gaps = True

    def _report_if_certain(self, seen: ParsedFrame, state: SessionState, rule: str, message: str) -> None:
        """Report only if no earlier frame that would explain it can be missing from the record."""
        in_one_exchange = seen.frame.direction == "s2c" and seen.channel.requests
        is_complete = self._history.run_has_no_gaps if in_one_exchange else self._history.session_has_no_gaps
        if not state.has_gaps and is_complete(seen):
            self._report(seen, rule, message)


def _in_order(seen: ParsedFrame, state: SessionState) -> bool:
    """Whether the frame shares a pipe or an exchange with its request. Across streams, one may overtake the other."""
    return (
        bool(seen.frame.direction == "s2c" and seen.channel.requests) if seen.channel.http_method else state.from_start
    )


def _with_token(state: SessionState, token: str, direction: str | None) -> list[Progress]:
    return [each for each in state.progress.values() if each.token == token and each.direction != direction]


def _declared(capabilities: Raw) -> list[str] | None:
    """None if they cannot be read."""
    if not bytes(capabilities).startswith(b"{"):
        return None
    return keys_among(capabilities, *_CAPABILITIES)


def _lacks(state: SessionState, declared: list[str] | None, needed: str | None) -> bool:
    return needed is not None and declared is not None and needed not in declared and state.version >= STRICT_VERSION
