"""Plans, outcomes and diffs as lines for a terminal. Control characters in recorded text are escaped."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final, Literal, NamedTuple

from mcp_audit.base.text import duration, printable
from mcp_audit.features.replay.views import Masked, Outcome, Pair, Plan, SessionDiff, Side
from mcp_audit.protocol.difference import Change

Line = tuple[str, str | None]
"""Text, and the name of its colour."""

_WIDEST: Final = 300
_MOST_CHANGES: Final = 50
_MOST_MASKED: Final = 5
_CONTEXT: Final = 40
_MASKS: Final = {
    "time": "current time",
    "uuid": "fresh UUID",
    "issued": "issued value",
    "secret": "secret's fingerprint",
    "pattern": "--mask text",
}
_SIGNS: Final = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_TRANSPORTS: Final = {"stdio": "stdio", "http": "Streamable HTTP", "sse": "HTTP+SSE"}


class Wanted(NamedTuple):
    option: Literal["secrets", "headers"]
    name: str
    question: str


def plan_lines(plan: Plan) -> list[Line]:
    return _safe(_plan(plan))


def outcome_lines(outcome: Outcome) -> list[Line]:
    return _safe(_outcome(outcome))


def diff_lines(diff: SessionDiff) -> list[Line]:
    return _safe(_diff(diff))


def pair_lines(found: Pair) -> list[Line]:
    return _safe(_pair(found, "not sent"))


def accepted_lines(file: str, accepted: int, left: int) -> list[Line]:
    done = f"Wrote {count(accepted, 'new result')} into {file}." if accepted else f"{file} is unchanged."
    rest = f"{count(left, 'call')} could not be accepted, for lack of a result or because one may reveal a secret."
    return _safe([(done, None), (rest, "red")] if left else [(done, "green")])


def wanted_values(plan: Plan) -> list[Wanted]:
    """What to ask the user for. Nothing, if the plan also lacks what nobody can type."""
    if not all(each.fingerprint for each in plan.missing):
        return []
    secrets = [Wanted("secrets", each.fingerprint or "", f"{each.what} Its value") for each in plan.missing]
    headers = [Wanted("headers", name, f"The {name} header (empty to leave it out)") for name in plan.withheld_headers]
    return [each._replace(question=printable(each.question)) for each in secrets + headers]


def _title(found: Pair) -> str:
    arguments = "" if found.arguments == "{}" else _cut(found.arguments, 100)
    return " ".join(filter(None, (found.method, found.name, arguments)))


def is_unchecked(found: Pair) -> bool:
    return found.differs == ["unchecked"]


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
    for name in plan.withheld_headers:
        yield f"The original's {name} header is not sent. Supply it with --header '{name}: VALUE'.", "yellow"
    yield from ((f"{each.what} {each.remedy}", "red") for each in plan.missing)


def _outcome(outcome: Outcome) -> Iterator[Line]:
    for each in outcome.calls:
        yield from _pair(each, "not sent")
    if outcome.stderr:
        yield "The server's stderr:", None
        yield from ((f"  {line}", None) for line in outcome.stderr)
    yield from ((note, "yellow") for note in outcome.notes)
    yield from _masked_summary([masked for each in outcome.calls for masked in each.masked])
    total, unchecked = count(len(outcome.calls), "call"), sum(map(is_unchecked, outcome.calls))
    differing = sum(bool(each.differs) for each in outcome.calls) - unchecked
    verdicts = [f"{unchecked} of {total} could not be compared"] if unchecked else []
    verdicts += [f"{differing} of {total} differed"] if differing else []
    verdict = "; ".join(verdicts) or f"No difference in {total}"
    kept = f" The replay is session {outcome.session_id}." if outcome.session_id else ""
    yield f"{verdict}.{kept}", "red" if outcome.differs else "green"


def _diff(diff: SessionDiff) -> Iterator[Line]:
    for tool in diff.tools:
        yield f"{tool.kind:8} tool {tool.name}", _SIGNS[tool.kind][1]
        yield from _changes(tool.changes)
    for each in diff.calls:
        yield from _pair(each, f"only in {diff.after if each.after else diff.before}")
    yield from ((note, "yellow") for note in diff.notes)
    yield from _masked(diff.masked, "=")
    yield from _masked_summary([*diff.masked, *(masked for each in diff.calls for masked in each.masked)])
    unchecked = sum(map(is_unchecked, diff.calls))
    differing = sum(bool(each.differs) for each in diff.calls) - unchecked
    verdicts = ["Not all could be compared"] if unchecked or diff.unchecked else []
    if diff.tools or differing:
        verdicts.append(f"{count(len(diff.tools), 'tool')} and {count(differing, 'call')} differed")
    verdict = "; ".join(verdicts) or "No difference"
    yield f"{verdict}; {count(diff.same, 'call')} did not change.", "red" if diff.differs else "green"


def _masked(masked: list[Masked], sign: str) -> Iterator[Line]:
    for each in masked[:_MOST_MASKED]:
        values = f"{_cut(each.before, 80)} -> {_cut(each.after, 80)}"
        yield f"  {sign} {_cut(each.path)}: {values} ({_MASKS[each.kind]})", "bright_black"
    if len(masked) > _MOST_MASKED:
        yield f"  {sign} and {len(masked) - _MOST_MASKED:,} more, which --json lists", "bright_black"


def _masked_summary(masked: list[Masked]) -> Iterator[Line]:
    if kinds := Counter(each.kind for each in masked):
        counts = ", ".join(count(number, _MASKS[kind]) for kind, number in kinds.items())
        advice = " --strict counts times, UUIDs and issued values." if kinds.keys() - {"secret", "pattern"} else ""
        yield f"Masked, and counted as equal: {counts}.{advice}", None


def _pair(found: Pair, absent: str) -> Iterator[Line]:
    before, after = found.before, found.after
    ids = " -> ".join(str(side.call_id) for side in (before, after) if side)
    if not (before and after):
        yield f"differs  {_title(found)}: {absent} (call {ids})", "red"
    else:
        times = f"{duration(before.duration_ms) or 'no end'} -> {duration(after.duration_ms) or 'no end'}"
        word, colour = ("differs", "red") if found.differs else ("same", None)
        yield f"{'unknown' if is_unchecked(found) else word:8} {_title(found)} (calls {ids}, {times})", colour
        if "status" in found.differs:
            yield f"  ~ status: {_status(before, found)} -> {_status(after, found)}", "yellow"
        if "latency" in found.differs:
            yield f"  ~ latency: {times}", "yellow"
        yield from _changes(found.changes)
        yield from _masked(found.carried, "sent")
        yield from _masked(found.masked, "=")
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
