"""Finds drift and violations in each batch, as it is indexed."""

import logging

from sqlalchemy import Connection

from mcp_audit.checks.drift import Drift
from mcp_audit.checks.history import History
from mcp_audit.checks.inspector import Inspector
from mcp_audit.checks.ledger import Ledger
from mcp_audit.checks.listing import Lists
from mcp_audit.checks.notes import Note
from mcp_audit.checks.shelf import Shelf
from mcp_audit.indexer.batch import Batch
from mcp_audit.settings import Settings
from mcp_audit.store.database import StoreError
from mcp_audit.store.schema.checks import session_notes

log = logging.getLogger("mcp_audit")


class Findings:
    def __init__(self, settings: Settings) -> None:
        self.reset()

    def reset(self) -> None:
        self._notes = Shelf(session_notes, Note)
        self._ledger = Ledger()
        self._drift = Drift(self._ledger)
        self._lists = Lists(self._ledger, self._drift)

    def apply(self, connection: Connection, batch: Batch) -> None:
        history, notes = History(connection, batch), self._notes.take(connection, batch.sessions)
        self._ledger.begin(connection, batch)
        self._drift.begin(connection)
        self._lists.begin(history)
        for frame in batch.frames:
            if frame.kind == "event" and frame.method == "session/start" and frame.session_id:
                notes[frame.session_id].from_start = batch.sessions[frame.session_id].transport == "stdio"
        inspect = Inspector(batch, history, self._ledger, self._lists).inspect
        for seen in batch.seen:
            try:
                inspect(seen, notes[seen.session.id])
            except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError, StoreError):
                log.exception("Frame %d could not be checked. It is recorded all the same.", seen.frame.id)
        self._ledger.store()
        self._drift.store()
        self._notes.store(connection)
