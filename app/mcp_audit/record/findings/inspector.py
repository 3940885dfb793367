"""Runs the rules that apply to each frame. Few apply to an ordinary call, which must stay cheap."""

from collections.abc import Iterable

from mcp_audit.protocol.headers import header
from mcp_audit.protocol.messages import NO_ERROR, Message, Result, part
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.pairing.parsing import is_json_reply
from mcp_audit.record.findings.finding_writer import FindingWriter
from mcp_audit.record.findings.history import History
from mcp_audit.record.findings.risks.detector import RiskDetector
from mcp_audit.record.findings.rules import envelope, lint, risky_results, stateless, streamable
from mcp_audit.record.findings.rules.base import Fault
from mcp_audit.record.findings.rules.conversation import SessionRules
from mcp_audit.record.findings.rules.stateless import CACHEABLE
from mcp_audit.record.findings.rules.streamable import NAMED_METHODS, STRICT_VERSION
from mcp_audit.record.findings.session_state import SessionState
from mcp_audit.record.findings.tools.list_tracker import ToolListTracker


class FrameInspector:
    def __init__(
        self, batch: Batch, history: History, writer: FindingWriter, lists: ToolListTracker, risks: RiskDetector
    ) -> None:
        self._calls, self._history, self._lists = batch.calls, history, lists
        self._report, self._risks = writer.report, risks
        self._conversation = SessionRules(writer, history)

    def inspect(self, seen: ParsedFrame, state: SessionState) -> None:
        frame, message = seen.frame, seen.message
        if seen.own:
            self._refused(seen, state)
            return
        if frame.head or not seen.channel.requests:
            if frame.direction == "s2c" and frame.http_status:
                self._reply(seen, state)
            elif frame.head and frame.kind != "req":
                self._report_http(seen, streamable.request_faults(frame.head, None, None, "", _agreed(state)))
        if message is None or frame.truncated or seen.batched or seen.channel.reindexed or frame.kind == "invalid":
            self._irregular(seen, state)
            if message is None:
                return
        if message.method is None:
            self._response(seen, state, message)
            return
        if message.method in lint.DEPRECATED_METHODS:
            self._report(seen, *lint.DEPRECATED_METHODS[message.method])
        if message.id:
            self._request(seen, state, message)
        else:
            self._notification(seen, state, message)

    def _irregular(self, seen: ParsedFrame, state: SessionState) -> None:
        """A frame that is not one whole message in its place."""
        frame, message = seen.frame, seen.message
        if seen.channel.reindexed:
            self._report(seen, "check-failed", "A message was indexed apart from its exchange, so it is not checked.")
        if frame.kind == "invalid" and (fault := envelope.unreadable(seen)):
            self._report(seen, "not-a-message", fault)
        if message is None:
            state.has_gaps |= frame.kind == "invalid" and (frame.truncated or b'"jsonrpc"' in seen.data)
            return
        if frame.truncated and (message.method or not message.id):
            state.has_gaps = True
        if seen.batched and (message.params.meta.protocol_version or state.version >= STRICT_VERSION):
            self._report(seen, "batch", "A message came in a batch.")

    def _refused(self, seen: ParsedFrame, state: SessionState) -> None:
        """The recorder refused the frame, so the other side never saw it. Its sender is not blamed for that."""
        if seen.frame.method == "notifications/initialized":
            state.awaits_initialized = False
        elif seen.frame.kind == "resp":
            state.progress.pop(seen.frame.call_id or 0, None)

    def _request(self, seen: ParsedFrame, state: SessionState, message: Message) -> None:
        frame, params, method = seen.frame, message.params, seen.frame.method or ""
        if message.jsonrpc != "2.0" or not (frame.rpc_id or "").isdecimal() or method.startswith("notifications/"):
            self._report_all(seen, envelope.faults(seen, message))
        meta = params.meta
        if meta.progress_token:
            self._conversation.asks_progress(seen, state, meta.progress_token)
        if frame.direction == "s2c":
            self._conversation.server_request(seen, state, method)
            return
        if frame.redacted:
            call = self._calls.get(frame.call_id or 0)
            self._risks.secrets(seen, call.tool if call else None)
        stated, altered = meta.protocol_version, frame.redacted or frame.truncated
        state.is_stateless = stated is not None
        if method in ("initialize", "server/discover"):
            self._lists.invalidate(state)
            state.discovered = method == "server/discover"
        elif (params.request_state is not None or params.raw_input_responses) and method in NAMED_METHODS:
            self._conversation.retry(seen, state, message)
        if method == "initialize":
            self._conversation.initialize(state, params)
        elif stated is None:
            state.has_gaps = state.has_gaps or (altered and b'"_meta"' in seen.data and not meta.progress_token)
            self._conversation.client_request(seen, state, method)
        elif not meta.client_capabilities:
            self._report(seen, "missing-meta", "A request's _meta lacks the client's capabilities.")
        if frame.head:
            name = (params.uri if method == "resources/read" else params.name) if method in NAMED_METHODS else None
            if not stated:
                stated = "" if altered else None
            if faults := streamable.request_faults(frame.head, method, name, stated, _agreed(state)):
                self._report_http(seen, faults)

    def _response(self, seen: ParsedFrame, state: SessionState, message: Message) -> None:
        frame, result, method = seen.frame, message.result, seen.frame.method
        failed = message.error is not NO_ERROR
        if failed or message.jsonrpc != "2.0":
            self._report_all(seen, envelope.faults(seen, message))
        if method is None:
            self._conversation.unpaired(seen, state, message)
            return
        if state.progress and not (result.task or result.task_id or method.startswith("tasks/")):
            state.progress.pop(frame.call_id or 0, None)
        if state.version:
            self._conversation.answered(seen, state)
        if frame.direction == "c2s":
            return
        if frame.redacted:
            self._risks.secrets(seen, None)
        is_stateless = seen.channel.stateless if seen.channel.http_method else state.is_stateless
        if is_stateless and (result.result_type != "complete" or method in CACHEABLE):
            self._stateless(seen, method, message)
        if result.result_type == "input_required":
            self._conversation.input_required(seen, state, result)
            self._report_all(seen, lint.of_input_requests(result.input_requests or {}))
        if failed:
            state.awaits_initialized = state.awaits_initialized and method != "initialize"
        elif method == "tools/call":
            self._tool_result(seen, state, result)
        else:
            self._other_result(seen, state, method, message)

    def _other_result(self, seen: ParsedFrame, state: SessionState, method: str, message: Message) -> None:
        result = message.result
        if method == "tools/list":
            self._lists.page(seen, state, message)
        elif method in ("initialize", "server/discover"):
            if method == "initialize":
                self._conversation.initialized(seen, state, result)
            self._lists.handshake(seen, state, result)
            self._report_all(seen, lint.of_handshake(seen.session.transport, result))
        elif method in ("tasks/get", "tasks/result") and seen.frame.status == "ok" and state.pages:
            self._task_result(seen, state, result if method == "tasks/result" else part(result.result, Result))
        if method in risky_results.METHODS:
            self._risks.texts(seen, method, message)

    def _task_result(self, seen: ParsedFrame, state: SessionState, result: Result) -> None:
        call = self._calls.get(seen.frame.call_id or 0)
        if call and call.tool and not seen.frame.truncated:
            self._lists.result(seen, state, call.tool, result)

    def _tool_result(self, seen: ParsedFrame, state: SessionState, result: Result) -> None:
        frame = seen.frame
        if frame.size > lint.LARGEST_RESULT and frame.status and (frame.truncated or lint.is_large(result)):
            self._report(seen, *lint.LARGE_RESULT, tool=self._calls[frame.call_id or 0].tool)
        # A frame has a status if it ends its call: a further round, a task and a late answer do not.
        if frame.status == "ok" and not (frame.truncated or result.task_id):
            call = self._calls[frame.call_id or 0]
            if call.tool:
                self._lists.result(seen, state, call.tool, result)

    def _stateless(self, seen: ParsedFrame, method: str, message: Message) -> None:
        frame, asked = seen.frame, message.result.input_requests
        if frame.redacted or frame.truncated:
            return
        faults = list(stateless.response_faults(method, message))
        if asked or (faults and not seen.channel.http_method):
            request = self._history.request(frame, intact=True)
            if request is None or not request.params.meta.protocol_version:
                return  # One process may serve both eras.
            faults += stateless.undeclared(asked or {}, request)
        self._report_all(seen, faults)

    def _notification(self, seen: ParsedFrame, state: SessionState, message: Message) -> None:
        method = seen.frame.method
        if message.jsonrpc != "2.0":
            self._report_all(seen, envelope.faults(seen, message))
        if method == "notifications/progress":
            self._conversation.progress(seen, state, message.params)
        elif method == "notifications/initialized":
            state.awaits_initialized = False
        elif method == "notifications/cancelled":
            self._conversation.cancelled(seen, state, message.params)
        elif method == "notifications/tools/list_changed":
            self._lists.invalidate(state)
        elif method == "notifications/message" and seen.channel.http_method and seen.channel.stateless:
            request = self._history.request(seen.frame, intact=True)
            if request and not request.params.meta.log_level:
                self._report(seen, "unrequested-log", "The server sent a log message to a request that set no level.")

    def _reply(self, seen: ParsedFrame, state: SessionState) -> None:
        frame, channel = seen.frame, seen.channel
        if channel.requests:
            head = frame.head or ""
            judged = frame.http_status == 200 and (channel.stateless or state.streamable) and "\n" in head
            if judged and not streamable.is_message_type(header(head, "content-type")):
                self._report_http(
                    seen, [("content-type", "A reply is neither application/json nor text/event-stream.")]
                )
            elif judged and frame.kind in ("notif", "req") and not seen.batched and is_json_reply(head):
                self._report_http(seen, [("content-type", "A JSON reply holds a message that is no response.")])
        elif channel.http_method == "POST" and state.streamable and (frame.http_status or 0) < 300:
            wrong = frame.size > 0 if frame.http_status == 202 else frame.head is not None
            if wrong and (sent := self._history.message(frame.exchange_id or 0)) and sent.kind in ("notif", "resp"):
                self._report_http(seen, [("accepted-status", "A notification or response did not get an empty 202.")])

    def _report_http(self, seen: ParsedFrame, faults: Iterable[Fault]) -> None:
        """The rules about heads are those of Streamable HTTP. Only the one about tokens also binds HTTP+SSE."""
        if seen.session.transport == "sse":
            faults = [fault for fault in faults if fault[0] == "token-in-url"]
        self._report_all(seen, faults)

    def _report_all(self, seen: ParsedFrame, faults: Iterable[Fault]) -> None:
        for rule, message in faults:
            self._report(seen, rule, message)


def _agreed(state: SessionState) -> str | None:
    return state.version if state.streamable and state.from_start else None
