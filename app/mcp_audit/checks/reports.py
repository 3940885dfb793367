"""A check's report as text, JUnit XML, SARIF or JSON."""

import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import msgspec

from mcp_audit.checks import rules
from mcp_audit.checks.problems import Gate, Problem, Report
from mcp_audit.indexer.names import digest
from mcp_audit.text import printable

_GATES = {
    "traffic": "The filter matches at least one call.",
    "error": "No call fails.",
    "invalid": "Every frame is a message.",
    "pending": "Every call is answered.",
    "max-duration": "No call takes longer than allowed.",
    "expect-tool": "Each expected tool is called.",
    "forbid-tool": "No forbidden tool is called.",
    "no-baseline": "The baseline file holds each server.",
    "no-tool-list": "Each server in the baseline file lists all its tools.",
}
_DESCRIPTIONS = _GATES | rules.PROTOCOL | rules.DRIFT
_WIDEST = 2000
_INVISIBLE = re.compile("[\u00ad\u200b\u2060-\u2064\ufeff\ufffe\uffff\U000e0000-\U000e007f]")


def shown(line: str) -> str:
    """Recorded text on one line. Characters that a model reads and a person cannot see are spelt out."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], printable(line))


def diff_lines(diff: list[str], indent: str = "") -> list[str]:
    return [indent + "  " * (line[:2] in ("- ", "+ ")) + shown(line) for line in diff]


def _headline(problem: Problem) -> str:
    where = f"{problem.server}: " if problem.server else ""
    return shown(where + problem.message[:_WIDEST])


def _details(gate: Gate, problem: Problem) -> list[str]:
    facts = [f"{problem.rule}, {problem.side} at fault"] if gate.name == "protocol" else []
    facts += [f"{problem.count:,} times"] * (problem.count > 1)
    if problem.call_id or problem.session_id:
        facts.append(f"see: mcp-audit show {problem.call_id or problem.session_id}")
    return diff_lines(problem.diff) + [f"({'; '.join(facts)})"] * bool(facts)


def _text_lines(report: Report) -> Iterator[str]:
    for gate in report.gates:
        if gate.problems or gate.name != "traffic":
            yield f"{'FAIL' if gate.problems else 'ok':<5} {gate.name}"
        for problem in gate.problems:
            # A line must not begin with recorded text: CI runners take `::name::` there as a command.
            yield f"      * {_headline(problem)}"
            yield from (f"        {line}" for line in _details(gate, problem))
        if gate.more:
            yield "      There are more. Narrow the filter to see them."
    yield from (f"note  {shown(note)}" for note in report.notes)
    failed = [gate.name for gate in report.gates if gate.problems]
    verdict = f"Failed: {', '.join(failed)}." if failed else "Passed."
    yield f"{verdict} Checked {report.calls:,} call{'s' * (report.calls != 1)}."


def text(report: Report) -> bytes:
    return "".join(f"{line}\n" for line in _text_lines(report)).encode()


def junit(report: Report) -> bytes:
    """A test case for each problem, and one for each gate that has none."""
    failures = sum(len(gate.problems) for gate in report.gates)
    totals = {"tests": str(failures + sum(not gate.problems for gate in report.gates)), "failures": str(failures)}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="mcp-audit check", errors="0")
    for gate in report.gates:
        group = f"mcp-audit.{gate.name}"
        if not gate.problems:
            ElementTree.SubElement(suite, "testcase", classname=group, name=gate.name)
        for name, problem in _named(gate).items():
            case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
            failure = ElementTree.SubElement(case, "failure", type=problem.rule, message=_headline(problem))
            failure.text = "\n".join([_headline(problem), *_details(gate, problem)])
    ElementTree.SubElement(suite, "system-out").text = text(report).decode()
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _named(gate: Gate) -> dict[str, Problem]:
    """Names that differ within a run and stay the same between runs, so that CI can follow a failure."""
    named: dict[str, Problem] = {}
    for problem in gate.problems:
        name = stem = shown(" ".join(filter(None, (problem.rule, problem.server, problem.tool))))
        for number in range(2, len(gate.problems) + 1):
            name = f"{stem} ({number})" if name in named else name
        named[name] = problem
    return named


def sarif(report: Report) -> bytes:
    results = [_result(report, gate, *each) for gate in report.gates for each in _named(gate).items()]
    used = sorted({result["ruleId"] for result in results})
    described = [{"id": rule, "shortDescription": {"text": _DESCRIPTIONS[rule]}} for rule in used]
    driver = {"name": "mcp-audit", "version": version("mcp-audit"), "rules": described}
    return _indented(
        {
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [{"tool": {"driver": driver}, "results": results}],
        }
    )


def _result(report: Report, gate: Gate, name: str, problem: Problem) -> dict[str, Any]:
    # Code scanning drops a result that has no file, and traffic has none.
    file = report.baseline if gate.name == "drift" and report.baseline else f"mcp/{problem.server or 'record'}"
    location = {
        "physicalLocation": {"artifactLocation": {"uri": quote(file)}, "region": {"startLine": 1}},
        "logicalLocations": [{"name": problem.tool or problem.server or "record"}],
    }
    facts = {key: getattr(problem, key) for key in ("server", "tool", "side", "call_id", "session_id", "frame_id")}
    message = "\n".join([_headline(problem), *_details(gate, problem)])
    return {
        "ruleId": problem.rule,
        "level": "error",
        "message": {"text": re.sub(r"\[([^\[\]]*)\]\(", r"\\[\1\\](", message)},  # Or it would be a link.
        "locations": [location],
        "partialFingerprints": {"problem/v1": digest(name)},
        "occurrenceCount": problem.count,
        "properties": {key: value for key, value in facts.items() if value is not None},
    }


def _indented(document: object) -> bytes:
    return printable(msgspec.json.format(msgspec.json.encode(document), indent=2).decode(), keep="\n").encode() + b"\n"


FORMATS: dict[str, Callable[[Report], bytes]] = {"text": text, "junit": junit, "sarif": sarif, "json": _indented}
