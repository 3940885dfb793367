"""Puts captures into a record's journal, from where the ordinary indexer stores them."""

import os
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from mcp_audit.base import times
from mcp_audit.base.settings import Settings, state
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.protocol.events import Body, Event, Joined, Noted, Opened, Replied
from mcp_audit.record.search.key_checks import IMPORTED_KEY
from mcp_audit.record.search.time_zones import IMPORTED_ZONE
from mcp_audit.relay.journal.writer import write_imported_run


def append(settings: Settings, captures: list[Capture], identity: str, notes: list[Noted]) -> None:
    """They appear whole or not at all. They must be redacted already."""
    write_imported_run(state.journal_folder(settings), _events(captures, identity, notes))


def note(topic: str, data: object) -> Noted:
    payload = msgspec.json.encode(data)
    return Noted(times.now(), 0, topic, Body(payload, len(payload)))


def _events(captures: list[Capture], identity: str, notes: list[Noted]) -> Iterator[Event]:
    channels = 0
    for capture in captures:
        # A random id keeps the session apart from every other, whatever the file claims.
        session = os.urandom(12).hex()
        peer = replace(capture.peer, identity=identity, instance=session)
        for event in capture.events:
            changes: dict[str, object] = {"channel": channels + event.channel}
            if isinstance(event, Opened | Noted):
                changes["peer"] = peer
            if isinstance(event, Opened | Replied | Joined | Noted) and event.session:
                changes["session"] = session
            yield replace(event, **changes)
        channels += max(event.channel for event in capture.events)
    if len(checks := {capture.fingerprint_check for capture in captures}) == 1 and (check := checks.pop()):
        yield note(IMPORTED_KEY, {"fingerprint_check": check})
    if len(offsets := {capture.utc_offset for capture in captures}) == 1 and (offset := offsets.pop()) is not None:
        yield note(IMPORTED_ZONE, {"utc_offset": offset})
    yield from notes
    yield replace(note("recorder/stop", {}), end=True)
