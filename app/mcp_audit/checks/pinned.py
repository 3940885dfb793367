"""Holds the recorded tool lists to a baseline file."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from mcp_audit.checks import definitions, pages
from mcp_audit.checks.baseline_file import Definitions
from mcp_audit.checks.definitions import INSTRUCTIONS, Definition, changed_fields
from mcp_audit.checks.history import stored_message
from mcp_audit.checks.problems import Problem
from mcp_audit.filters import Filter
from mcp_audit.store.conditions import Conditions
from mcp_audit.store.projection import FRAME_SOURCE
from mcp_audit.store.schema import frames, sessions
from mcp_audit.store.schema.checks import listings


def distinct_listings(connection: Connection, scope: Filter) -> list[Any]:
    """The latest of each different list that each audience got, oldest first."""
    source = FRAME_SOURCE.join(listings, listings.c.frame_id == frames.c.id)
    latest = (
        select(func.max(listings.c.frame_id))
        .select_from(source)
        .where(frames.c.id.in_(select(listings.c.frame_id)), Conditions(connection).on_frames(scope.terms))
        .group_by(*listings.c["server", "audience", "revision", "digest"], listings.c.pages.is_(None))
        .correlate(None)
    )
    rows = select(listings, *frames.c["method", "call_id", "session_id"], sessions.c.started_at).select_from(source)
    return list(connection.execute(rows.where(listings.c.frame_id.in_(latest)).order_by(listings.c.frame_id)))


def compare(connection: Connection, scope: Filter, pinned: dict[str, Definitions], called: set[str]) -> list[Problem]:
    """`called` are the servers of the calls under check. One that cannot be compared fails: it could hide anything."""
    by_server = defaultdict[str, list[Any]](list)
    for row in distinct_listings(connection, scope):
        by_server[row.server].append(row)
    problems: list[Problem] = []
    for server in sorted(called):
        if server in pinned:
            problems += _server(connection, server, by_server[server], pinned[server])
        elif any(row.method == "tools/list" for row in by_server[server]) or called.isdisjoint(pinned):
            held = ", ".join(sorted(pinned)) or "no server"
            problems.append(Problem("no-baseline", f"The baseline file lacks this server. It holds {held}.", server))
    return problems


def _server(connection: Connection, server: str, rows: list[Any], pinned: Definitions) -> Iterator[Problem]:
    found: dict[tuple[str, str], Problem] = {}
    latest: dict[str, tuple[Any, set[str]]] = {}
    reader = _Reader(connection)
    for row in rows:
        listed = reader.read(row, row.frame_id) or {}
        for name, each in listed.items():
            old, new = pinned.get(name), replace(each, revisions=[row.revision])
            if changed_fields(old, new) if old else name != INSTRUCTIONS:
                found[name, repr(new.digests)] = _problem(row, name, old, new)
        if row.pages and (names := reader.names(row)) is not None:
            latest[row.audience] = row, names
    yield from found.values()
    if not latest:
        yield Problem(
            "no-tool-list", "No complete tool list matches the filter. Have the client list the tools.", server
        )
        return
    last = max((row for row, _ in latest.values()), key=lambda row: row.frame_id)
    for name in sorted(set(pinned).difference({INSTRUCTIONS}, *(names for _, names in latest.values()))):
        yield _problem(last, name, pinned[name], None)


class _Reader:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._pages = connection, pages.Pages()

    def read(self, row: Any, frame_id: int) -> Definitions | None:
        """None if retention has taken the payload."""
        if (message := stored_message(self._connection, frame_id)) is None or message.kind != "resp":
            return None
        if row.method != "tools/list":
            return pages.instructions(message.result.instructions)
        return self._pages.read(message).definitions

    def names(self, row: Any) -> set[str] | None:
        found = [self.read(row, int(frame_id)) for frame_id in row.pages.split(",")]
        return None if None in found else {name for page in found for name in page or ()}


def _problem(row: Any, name: str, old: Definition | None, new: Definition | None) -> Problem:
    drift = definitions.explained(name, old, new)
    return Problem(
        drift.rule,
        drift.message,
        row.server,
        drift.tool,
        "server",
        1,
        row.call_id,
        row.session_id,
        row.frame_id,
        drift.diff,
    )
