"""The journal of the access log. Writing to it waits for no database."""

import logging
from typing import Any

import msgspec

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.protocol.events import Body, Noted
from mcp_audit.relay.journal.writer import ACCESS_LOG, Journal, new_launch

log = logging.getLogger("mcp_audit")


class AccessJournal:
    """Its files are made at the first entry."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._journal: Journal | None = None
        self._failing = False

    def write(self, topic: str, entry: dict[str, Any]) -> bool:
        """Whether the entry was written. It must hold no secret."""
        data = msgspec.json.encode(entry)
        try:
            self._journal = self._journal or Journal(state.journal_folder(self._settings), new_launch() + ACCESS_LOG)
            self._journal.append(Noted(times.now(), 0, topic, Body(data, len(data))))
        except (OSError, AuditError) as error:
            if not self._failing:
                log.error("The access log cannot be written: %s", error)
            self._failing = True
        else:
            self._failing = False
        return not self._failing

    def close(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None
