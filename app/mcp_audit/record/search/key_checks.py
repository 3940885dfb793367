"""Tells which key made a session's fingerprints. A key is known by its check: the fingerprint of nothing."""

from collections.abc import Collection
from typing import Final

import msgspec
from sqlalchemy import Connection, select

from mcp_audit import filters
from mcp_audit.base.settings import Settings, state
from mcp_audit.protocol.rows import FROM_FILE, IMPORTED
from mcp_audit.record.store import sql
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.schema import frames, nodes, sessions
from mcp_audit.relay.redaction.redactor import Redactor

IMPORTED_KEY: Final = "import/key"
"""The event in which an import notes the check that its files gave."""


class _KeyNote(msgspec.Struct):
    fingerprint_check: str | None = None


def noted_checks(connection: Connection, topic: str) -> list[tuple[int | None, str]]:
    """The run and the key's check of each event of this topic that notes one."""
    events = Conditions(connection).on_frames(filters.parse("kind:event").terms)
    rows = select(frames.c.run_id, frames.c.payload).where(events, frames.c.method == topic)
    notes = [
        (run_id, msgspec.json.decode(payload or "{}", type=_KeyNote)) for run_id, payload in connection.execute(rows)
    ]
    return [(run_id, note.fingerprint_check) for run_id, note in notes if note.fingerprint_check]


class SessionKeys:
    """Reads the checks of all runs once, however many sessions it is asked about."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._of_runs: dict[int | None, str] | None = None

    def own_check(self) -> str:
        return Redactor(self._settings).fingerprint(b"")

    def checks(self, connection: Connection, session_ids: Collection[str]) -> dict[str, str]:
        """A session whose key is unknown is left out."""
        if self._of_runs is None:
            self._of_runs = dict(noted_checks(connection, "recorder/start") + noted_checks(connection, IMPORTED_KEY))
        first_run = select(frames.c.run_id).where(frames.c.session_id == sessions.c.id).order_by(frames.c.id).limit(1)
        node = select(nodes.c.name).where(nodes.c.id == sessions.c.node_id)
        wanted = select(sessions.c.id, sessions.c.identity, first_run.scalar_subquery(), node.scalar_subquery())
        found = {}
        for session_id, identity, run_id, node_name in connection.execute(
            wanted.where(sql.among(connection, sessions.c.id, session_ids))
        ):
            # Version 0.1.0 did not note its key, which was that of its state folder.
            is_ours = identity not in (IMPORTED, FROM_FILE)
            if run_id not in self._of_runs and is_ours and node_name == state.node_name(self._settings):
                self._of_runs[run_id] = self.own_check()
            if run_id in self._of_runs:
                found[session_id] = self._of_runs[run_id]
        return found

    def is_own(self, connection: Connection, session_id: str) -> bool:
        """Whether the key of these settings made the session's fingerprints."""
        return self.checks(connection, [session_id]).get(session_id) == self.own_check()
