"""The words of a problem, which every format of report shares."""

import re

from mcp_audit.base.text import printable
from mcp_audit.features.checks.problems import Gate, GateProblem

_WIDEST = 2000
_INVISIBLE = re.compile("[\u00ad\u200b\u2060-\u2064\ufeff\ufffe\uffff\U000e0000-\U000e007f]")


def shown(line: str) -> str:
    """Recorded text on one line. Characters that a model reads and a person cannot see are spelt out."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], printable(line))


def diff_lines(diff: list[str], indent: str = "") -> list[str]:
    return [indent + ("  " if line.startswith(("- ", "+ ")) else "") + shown(line) for line in diff]


def headline(problem: GateProblem) -> str:
    where = f"{problem.server}: " if problem.server else ""
    return shown(where + problem.message[:_WIDEST])


def details(gate: Gate, problem: GateProblem) -> list[str]:
    facts = [f"{problem.rule}, {problem.side} at fault"] if gate.name == "protocol" else []
    if problem.count > 1:
        facts.append(f"{problem.count:,} times")
    if problem.in_file and (problem.call_id or problem.session_id):
        place = f"call {problem.call_id}" if problem.call_id else f"session {problem.session_id}"
        facts.append(f"{place} in: mcp-audit view FILE")
    elif problem.call_id or problem.session_id:
        facts.append(f"see: mcp-audit show {problem.call_id or problem.session_id}")
    lines = diff_lines(problem.diff)
    if facts:
        lines.append(f"({'; '.join(facts)})")
    return lines


def named(gate: Gate) -> dict[str, GateProblem]:
    """Names that differ within a run and stay the same between runs, so that CI can follow a failure."""
    named: dict[str, GateProblem] = {}
    for problem in gate.problems:
        name = stem = shown(" ".join(filter(None, (problem.rule, problem.server, problem.tool))))
        for number in range(2, len(gate.problems) + 1):
            name = f"{stem} ({number})" if name in named else name
        named[name] = problem
    return named
