"""Compares two recorded sessions: their tools, and the calls that both made."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Final

from mcp_audit.features.replay.comparing import Comparison, notes_on_secrets, require_something_compared
from mcp_audit.features.replay.issued import map_texts
from mcp_audit.features.replay.masking import shape
from mcp_audit.features.replay.recording import (
    HANDSHAKES,
    Object,
    RecordedCall,
    key_of,
    object_at,
    read_session,
    significant_params,
)
from mcp_audit.features.replay.views import Pair, SessionDiff, Tolerance, ToolChange
from mcp_audit.protocol.constants import ANSWERED
from mcp_audit.protocol.difference import dump
from mcp_audit.record.search.key_checks import SessionKeys
from mcp_audit.record.store.queries import Queries

LATENCY_MS: Final = 100.0
"""By default a call's latency has changed if it moved by this much, and also doubled or halved."""

_SETUP_METHODS: Final = (*HANDSHAKES, "ping", "tools/list", "logging/setLevel", "subscriptions/listen")


async def diff(
    record: Queries, before: str, after: str, tolerance: Tolerance | None = None, latency_ms: float | None = LATENCY_MS
) -> SessionDiff:
    """Calls are matched by method, name and arguments; those that are alike, in their order."""
    sessions = [await record.session(each) for each in (before, after)]
    old, new = [await read_session(record, session) for session in sessions]
    checks = await record.database.read(SessionKeys(record.settings).checks, [each.id for each in sessions])
    same_key = sessions[0].id in checks and checks[sessions[0].id] == checks.get(sessions[1].id)
    comparison = Comparison(old, new, tolerance or Tolerance(), same_key)
    pairs = list(_pairs(comparison, list(filter(_is_compared, old)), list(filter(_is_compared, new)), same_key))
    found = SessionDiff(sessions[0].id, sessions[1].id, False, [], [], 0, [])
    tools_compared = _compare_tools(found, comparison, old, new)
    comparison.finish()
    for each in pairs:
        if _latency_changed(each, latency_ms):
            each.differs.append("latency")
    require_something_compared(pairs, comparison.compared + tools_compared)
    if not (pairs or tools_compared):
        found.notes.append("Nothing was compared: the sessions hold no call, and no two tool lists.")
        found.unchecked = True
    found.notes += notes_on_secrets([found, *pairs])
    found.same = sum(not each.differs for each in pairs)
    found.calls = [each for each in pairs if each.differs or each.notes or each.masked]
    found.differs = found.unchecked or bool(found.tools) or found.same < len(pairs)
    return found


def _compare_tools(found: SessionDiff, comparison: Comparison, *runs: list[RecordedCall]) -> int:
    """Gives the number of tools that were compared."""
    old, new = lists = [_tools(calls) for calls in runs]
    if old is None or new is None:
        lacking = [name for name, tools in zip((found.before, found.after), lists, strict=True) if tools is None]
        found.notes += (f"Tools are not compared: {name} holds no complete tool list." for name in lacking)
        # A client need not list tools, nor read every page. A list that failed or was cut may hide a change.
        listings = [[each for each in calls if each.call.method == "tools/list"] for calls in runs]
        failed = [
            tools is None and any("result" not in (each.answer() or {}) for each in calls)
            for tools, calls in zip(lists, listings, strict=True)
        ]
        found.unchecked = all(listings) and any(failed)
        return 0
    differing = {name: comparison.add_tool(name, old[name], new[name]) for name in old if name in new}
    for name in sorted(old | new):
        if name not in differing:
            found.tools.append(ToolChange(name, "added" if name in new else "removed", []))
        elif changes := comparison.changes(differing[name], found.masked, None, found.notes):
            found.tools.append(ToolChange(name, "changed", changes))
    return len(old | new)


def _tools(calls: list[RecordedCall]) -> Object | None:
    """The last list that was read from its first page to its last."""
    complete, under_way = None, dict[str, Object]()
    for each in calls:
        if each.call.method != "tools/list" or each.request is None:
            continue
        cursor, result = each.params.get("cursor"), object_at(each.answer(), "result")
        so_far = {} if cursor is None else under_way.pop(dump(cursor), None)
        if so_far is None or not isinstance(page := result.get("tools"), list):
            continue
        so_far |= {str(object_at(tool).get("name")): tool for tool in page}
        if result.get("nextCursor") is None:
            complete = so_far
        else:
            under_way[dump(result["nextCursor"])] = so_far
    return complete


def _pairs(comparison: Comparison, old: list[RecordedCall], new: list[RecordedCall], same_key: bool) -> Iterator[Pair]:
    """A call is paired with one that has its arguments or, failing that, with one that may have after masking."""
    recorded = {_key(each, each.params) for each in old}
    equal, alike = defaultdict[str, deque[RecordedCall]](deque), defaultdict[str, deque[RecordedCall]](deque)
    for each in new:
        equal[key := _key(each, each.params)].append(each)
        if key not in recorded:
            alike[_shape(each, each.params, same_key)].append(each)
    left = {each.call.id: each for each in new}

    def take(waiting: deque[RecordedCall]) -> RecordedCall | None:
        while waiting:
            if found := left.pop(waiting.popleft().call.id, None):
                return found
        return None

    for each in old:
        params = comparison.expected(each)
        if other := take(equal[_key(each, params)]):
            yield comparison.add(each, other)
        else:
            other = take(alike[_shape(each, params, same_key)]) or take(equal[_key(each, each.params)])
            yield comparison.add(each, other, with_arguments=True)
    for each in left.values():
        yield comparison.add(None, each)


def _latency_changed(found: Pair, least_ms: float | None) -> bool:
    sides = [side for side in (found.before, found.after) if side and side.status in ANSWERED]
    if least_ms is None or len(sides) < 2:
        return False
    quick, slow = sorted(side.duration_ms or 0 for side in sides)
    return slow >= max(2 * quick, quick + least_ms)


def _is_compared(each: RecordedCall) -> bool:
    return each.is_operation and each.call.method not in _SETUP_METHODS


def _key(each: RecordedCall, params: Object) -> str:
    if each.request is None:  # Its arguments are gone, so it is like no other call.
        return str(each.call.id)
    # A cursor is opaque and may differ each time, so pages are matched in their order.
    return key_of(each.call.method, params | {"cursor": "cursor" in significant_params(params) or None})


def _shape(each: RecordedCall, params: Object, same_key: bool) -> str:
    return _key(each, map_texts(params, lambda _, text: shape(text, markers=not same_key)))
