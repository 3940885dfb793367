"""Applies the risk rules to the few frames that they are about."""

from sqlalchemy import Connection

from mcp_audit.protocol.messages import Message, pick
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.protocol.pairing.names import digest, tool_key
from mcp_audit.record.findings.callers import caller_key
from mcp_audit.record.findings.finding_writer import FindingWriter
from mcp_audit.record.findings.rules import across_servers, risky_results
from mcp_audit.record.findings.rules.across_servers import CallerState
from mcp_audit.record.findings.rules.risky_results import Scan
from mcp_audit.record.findings.state_table import StateTable
from mcp_audit.record.store.schema.checks import audiences

_CARRY_DATA = ("tools/call", "resources/read", "prompts/get", "tasks/get", "tasks/result")
_MOST_CACHED = 50_000


def content(method: str, message: Message, data: bytes) -> bytes:
    """The part of a response that `risky_results.scan` reads."""
    if method == "tools/list":
        return bytes(message.result.tools)
    return bytes(pick(pick(data, "result")[0], risky_results.METHODS[method][0])[0])


class RiskDetector:
    def __init__(self, writer: FindingWriter) -> None:
        self._report = writer.report
        self._callers = StateTable(audiences, CallerState)  # Beside drift's rows, under keys of its own.
        self._scans: dict[tuple[str, int | str], Scan] = {}
        self._compared: set[tuple[str | None, str, int | str]] = set()
        """The lists whose names are noted, by caller and server."""
        self._cached = 0

    def begin(self, connection: Connection) -> None:
        self._connection = connection

    def store(self, connection: Connection) -> None:
        self._callers.store(connection)

    def texts(self, seen: ParsedFrame, method: str, message: Message) -> None:
        """A result that holds text for the model. One that was seen before is not read again."""
        if seen.frame.truncated:
            return
        if self._cached > _MOST_CACHED:
            self._scans, self._compared, self._cached = {}, set(), 0
        key = seen.frame.blob_id or digest(content(method, message, seen.data))
        if (scan := self._scans.get((method, key))) is None:
            scan = self._scans[method, key] = risky_results.scan(method, content(method, message, seen.data))
            self._cached += 1 + len(scan.tools) + len(scan.risks)
        for risk in scan.risks:
            self._report(seen, risk.rule, risk.message, tool=risk.tool)
        offer = seen.channel.peer.caller, seen.session.server, key
        if scan.tools and offer not in self._compared and not seen.session.replay_of:
            self._compared.add(offer)
            self._cached += 1
            self._compare_names(seen, scan.tools)

    def secrets(self, seen: ParsedFrame, tool: str | None) -> None:
        """A client's request or a server's response in which something was redacted."""
        if seen.frame.method not in _CARRY_DATA or seen.session.replay_of:
            return
        server, is_sent = seen.session.server, seen.frame.direction == "c2s"
        omitted = {fingerprint for fingerprint, kind in seen.secrets if kind == "omitted"}
        for fingerprint in sorted({each.decode() for each in across_servers.MARKER.findall(seen.data)} - omitted):
            origin = self._caller(seen).origin(fingerprint, "" if is_sent else server)
            if is_sent and origin not in ("", server):
                message = across_servers.secret_message(fingerprint)
                self._report(seen, "secret-crossed", message, tool=tool or seen.frame.method)

    def _compare_names(self, seen: ParsedFrame, tools: list[str]) -> None:
        caller = self._caller(seen)
        for tool in tools:
            if caller.adds_look_alike(tool, seen.session.server):
                message = "Another server offers the same caller a tool whose name is the same or looks alike."
                self._report(seen, across_servers.NOTE, message, tool=tool_key(tool))

    def _caller(self, seen: ParsedFrame) -> CallerState:
        return self._callers.one(self._connection, caller_key(seen.channel.peer.caller))
