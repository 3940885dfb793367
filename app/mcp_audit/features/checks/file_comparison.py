"""Compares the recorded tool lists with a baseline file."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from mcp_audit.features.checks.baseline_file import Definitions
from mcp_audit.features.checks.problems import MOST_PROBLEMS, GateProblem
from mcp_audit.filters import Filter
from mcp_audit.filters.terms import Facts
from mcp_audit.record.findings.tools import definitions
from mcp_audit.record.findings.tools.definitions import changed_fields
from mcp_audit.record.findings.tools.drift import BaselineState
from mcp_audit.record.findings.tools.stored_lists import StoredLists
from mcp_audit.relay.policy.definitions import INSTRUCTIONS, Definition


def compare(scope: Filter, expected: dict[str, Definitions], called: set[str], lists: StoredLists) -> list[GateProblem]:
    """`called` are the servers of the calls under check. One that cannot be compared fails: it could hide anything."""
    by_server = defaultdict[str, list[Any]](list)
    for row in lists.distinct(scope):
        by_server[row.server].append(row)
    problems: list[GateProblem] = []
    for server in sorted(called):
        if server in expected:
            problems += _server(lists, server, by_server[server], expected[server])
        elif any(row.method == "tools/list" for row in by_server[server]) or called.isdisjoint(expected):
            held = ", ".join(sorted(expected)) or "no server"
            problems.append(
                GateProblem("no-baseline", f"The baseline file lacks this server. It holds {held}.", server)
            )
    return problems


def removed_list_may_differ(scope: Filter, state: BaselineState, expected: Definitions) -> bool:
    """Whether a removed list that the filter may pick could have held a definition other than the file's."""
    if not state.removed_lists or any(term.key == "session" and not term.negated for term in scope.terms):
        return False
    period = [Filter((term,)) for term in scope.terms if term.key in ("since", "until")]
    if not all(any(bound.matches(Facts(at=at)) for at in state.removed_lists) for bound in period):
        return False
    state.upgrade()
    return any(_differs(name, expected.get(name), held) for name, held in state.accepted.items())


def _differs(name: str, old: Definition | None, new: Definition) -> bool:
    return bool(changed_fields(old, new)) if old else name != INSTRUCTIONS


def _server(lists: StoredLists, server: str, rows: list[Any], expected: Definitions) -> Iterator[GateProblem]:
    found: dict[tuple[str, str], GateProblem] = {}
    latest: dict[str, tuple[Any, set[str]]] = {}
    unseen = set(expected) - {INSTRUCTIONS}
    any_list = False
    for row in rows:
        listed = lists.read(row.method, row.frame_id)
        any_list = any_list or (listed is not None and row.method == "tools/list")
        if listed is None and (row.method == "tools/list" or INSTRUCTIONS in expected):
            message = (
                "A tool list or handshake was erased, so it cannot be compared. To check later traffic, add since:."
            )
            found["", "erased"] = GateProblem(
                "list-removed", message, server, call_id=row.call_id, frame_id=row.frame_id
            )
        for name, each in (listed or {}).items():
            unseen.discard(name)
            old, new = expected.get(name), replace(each, revisions=[row.revision])
            if len(found) <= MOST_PROBLEMS and _differs(name, old, new):
                found[name, repr(new.digests)] = _problem(row, name, old, new)
        if row.pages and (names := lists.names(row.pages)) is not None:
            latest[row.audience] = row, names
    yield from found.values()
    if not latest:
        if unseen or not any_list:
            message = "No complete tool list matches the filter, and not every tool was seen. Have the client list all."
            yield GateProblem("no-tool-list", message, server)
        return
    last = max((row for row, _ in latest.values()), key=lambda row: row.frame_id)
    removed = set(expected).difference({INSTRUCTIONS}, *(names for _, names in latest.values()))
    for name in sorted(removed)[: MOST_PROBLEMS + 1]:
        yield _problem(last, name, expected[name], None)


def _problem(row: Any, name: str, old: Definition | None, new: Definition | None) -> GateProblem:
    drift = definitions.explained(name, old, new)
    return GateProblem(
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
