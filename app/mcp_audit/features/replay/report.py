"""Plans, outcomes and diffs as lines for a terminal. Control characters in recorded text are escaped."""

from collections.abc import Iterable, Iterator
from typing import Final

from mcp_audit.base.text import duration, printable
from mcp_audit.features.replay.views import Outcome, Pair, Plan, SessionDiff, Side
from mcp_audit.protocol.difference import Change

Line = tuple[str, str | None]
"""Text, and the name of its colour."""

_WIDEST: Final = 300
_MOST_CHANGES: Final = 50
_CONTEXT: Final = 40
_SIGNS: Final = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_TRANSPORTS: Final = {"stdio": "stdio", "http": "Streamable HTTP", "sse": "HTTP+SSE"}


def plan_lines(plan: Plan) -> list[Line]:
    return _safe(_plan(plan))


def outcome_lines(outcome: Outcome) -> list[Line]:
    return _safe(_outcome(outcome))


def diff_lines(diff: SessionDiff) -> list[Line]:
    return _safe(_diff(diff))


def _safe(lines: Iterable[Line]) -> list[Line]:
    return [(printable(text), colour) for text, colour in lines]


def _plan(plan: Plan) -> Iterator[Line]:
    yield f"Replay of {plan.id} on {plan.server} ({_TRANSPORTS[plan.transport]}, {plan.protocol_version})", None
    yield f"  {'Runs   ' if plan.transport == 'stdio' else 'To     '} {plan.destination}", None
    if plan.cwd:
        yield f"  In      {plan.cwd}", None
    if plan.headers:
        yield f"  Headers {', '.join(plan.headers)}", None
    for step in plan.steps:
        yield f"  Sends   {step.method} {_cut(step.params, _WIDEST if len(plan.steps) > 1 else 4000)}", None
        yield from ((f"    and answers {_cut(answer)}", None) for answer in step.answers)
    yield from ((note, "yellow") for note in plan.notes)
    yield from ((f"{each.what} {each.remedy}", "red") for each in plan.missing)


def _outcome(outcome: Outcome) -> Iterator[Line]:
    for each in outcome.calls:
        yield from _pair(each, "not sent")
    if outcome.stderr:
        yield "The server's stderr:", None
        yield from ((f"  {line}", None) for line in outcome.stderr)
    yield from ((note, "yellow") for note in outcome.notes)
    differing, total = sum(bool(each.differs) for each in outcome.calls), len(outcome.calls)
    verdict = (
        f"{differing} of {count(total, 'call')} differed" if differing else f"No difference in {count(total, 'call')}"
    )
    kept = f" The replay is session {outcome.session_id}." if outcome.session_id else ""
    yield f"{verdict}.{kept}", "red" if differing else "green"


def _diff(diff: SessionDiff) -> Iterator[Line]:
    for tool in diff.tools:
        yield f"{tool.kind:8} tool {tool.name}", _SIGNS[tool.kind][1]
        yield from _changes(tool.changes)
    for each in diff.calls:
        yield from _pair(each, f"only in {diff.after if each.after else diff.before}")
    yield from ((note, "yellow") for note in diff.notes)
    changed = f"{count(len(diff.tools), 'tool')} and {count(sum(bool(each.differs) for each in diff.calls), 'call')}"
    verdict = f"{changed} differed" if diff.differs else "No difference"
    yield f"{verdict}; {count(diff.same, 'call')} did not change.", "red" if diff.differs else "green"


def _pair(found: Pair, absent: str) -> Iterator[Line]:
    before, after = found.before, found.after
    title = " ".join(
        filter(None, (found.method, found.name, "" if found.arguments == "{}" else _cut(found.arguments, 100)))
    )
    ids = " -> ".join(str(side.call_id) for side in (before, after) if side)
    if not (before and after):
        yield f"differs  {title}: {absent} (call {ids})", "red"
    else:
        times = f"{duration(before.duration_ms) or 'no end'} -> {duration(after.duration_ms) or 'no end'}"
        word, colour = ("differs", "red") if found.differs else ("same", None)
        yield f"{word:8} {title} (calls {ids}, {times})", colour
        if "status" in found.differs:
            yield f"  ~ status: {_status(before, found)} -> {_status(after, found)}", "yellow"
        if "latency" in found.differs:
            yield f"  ~ latency: {times}", "yellow"
        yield from _changes(found.changes)
    yield from ((f"  {note}", "yellow") for note in found.notes)


def _status(side: Side, found: Pair) -> str:
    return f"{side.status} ({side.error})" if side.error and not found.changes else side.status


def _changes(changes: list[Change]) -> Iterator[Line]:
    for change in changes[:_MOST_CHANGES]:
        old, new = change.before or "", change.after or ""
        # Long texts are shown from shortly before their first difference.
        common = next((place for place, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
        start = max(0, common - _CONTEXT) if max(len(old), len(new)) > _WIDEST else 0
        prefix = "…" if start else ""
        old, new = prefix + _cut(old[start:]), prefix + _cut(new[start:])
        yield f"  {Change(change.path, change.kind, old, new)}", _SIGNS[change.kind][1]
    if len(changes) > _MOST_CHANGES:
        yield f"  and {len(changes) - _MOST_CHANGES:,} more, which --json lists", None


def _cut(text: str, most: int = _WIDEST) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
