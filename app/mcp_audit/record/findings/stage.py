"""Runs the checks on each chunk of traffic, as it is indexed."""

import logging
from collections import defaultdict

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from mcp_audit.base.settings import Settings
from mcp_audit.protocol.messages import SalvagedMessage
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.record.findings.finding_writer import FindingWriter
from mcp_audit.record.findings.history import History
from mcp_audit.record.findings.inspector import FrameInspector
from mcp_audit.record.findings.risks.detector import RiskDetector
from mcp_audit.record.findings.rules.base import UncheckedError
from mcp_audit.record.findings.rules.registry import CHECKS
from mcp_audit.record.findings.session_state import SessionState
from mcp_audit.record.findings.state_table import StateTable
from mcp_audit.record.findings.tools.drift import DriftDetector
from mcp_audit.record.findings.tools.list_tracker import ToolListTracker
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.store.schema.checks import session_notes

log = logging.getLogger("mcp_audit")

_START = "event", "session/start"


class FindingsStage(Stage):
    def __init__(self, settings: Settings) -> None:
        self._checks, self._checks_if_salvaged = defaultdict(list), defaultdict(list)
        for check in CHECKS:
            for kind in check.frames:
                self._checks_if_salvaged[kind].append(check.run)
                if not check.only_salvaged:
                    self._checks[kind].append(check.run)
        self._logged: set[type] = set()
        self.reset()

    def reset(self) -> None:
        self._states = StateTable(session_notes, SessionState)
        self._writer = FindingWriter()
        self._drift = DriftDetector(self._writer)
        self._lists = ToolListTracker(self._writer, self._drift)
        self._risks = RiskDetector(self._writer)

    def inspect(self, connection: Connection, batch: Batch) -> None:
        events = batch.events[batch.inspected_events :]
        starts = [each.session_id for each in events if each.session_id and (each.kind, each.method) == _START]
        states = self._states.take(connection, {seen.session.id for seen in batch.parsed}.union(starts))
        for session_id in starts:
            states[session_id].from_start = batch.sessions[session_id].transport == "stdio"
        history = History(connection, batch)
        self._writer.begin(connection, batch)
        self._drift.begin(connection)
        self._lists.begin(history)
        self._risks.begin(connection)
        inspect = FrameInspector(batch, history, self._writer, self._lists, self._risks).inspect
        for seen in batch.parsed:
            state = states[seen.session.id]
            try:
                inspect(seen, state)
            except BaseException as error:
                self._failed(seen, error)
            checks = self._checks_if_salvaged if type(seen.message) is SalvagedMessage else self._checks
            for run in () if seen.own else checks[seen.frame.kind]:
                try:
                    for rule, message in run(seen, state):
                        self._writer.report(seen, rule, message)
                except BaseException as error:
                    self._failed(seen, error)
        self._writer.store()
        self._drift.store()

    def store(self, connection: Connection) -> None:
        self._states.store(connection)
        self._risks.store(connection)

    def _failed(self, seen: ParsedFrame, error: BaseException) -> None:
        """A failing check costs its own findings only. A failing database, or a shutdown, ends the batch."""
        name = type(error).__name__
        # A panic in a Rust library is a BaseException, of a class that cannot be imported.
        if isinstance(error, DBAPIError) or not (isinstance(error, Exception) or name == "PanicException"):
            raise error
        if isinstance(error, UncheckedError):
            self._writer.report(seen, "check-failed", str(error))
            return
        self._writer.report(seen, "check-failed", f"A check failed with {name}. The frame is recorded all the same.")
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.error("Frame %d could not be checked. It is recorded all the same.", seen.frame.id, exc_info=error)
