"""The outcome of a replay or a diff as JUnit XML, with a test case for each call or changed tool."""

from collections import Counter
from collections.abc import Iterable
from xml.etree import ElementTree

from mcp_audit.base.text import printable
from mcp_audit.features.replay import report
from mcp_audit.features.replay.views import Outcome, Pair, SessionDiff


class _Suite:
    def __init__(self, command: str, subject: str) -> None:
        self._group = f"mcp-audit.{command}"
        self._element = ElementTree.Element("testsuite", name=_text(f"mcp-audit {command} {subject}"))
        self._names = Counter[str]()

    def add(self, name: str, lines: Iterable[str], problem: str | None = None, kind: str = "", ms: float = 0) -> None:
        """`problem` is `failure` or `error`. CI systems merge cases that have one name, so repeats are numbered."""
        self._names[name] += 1
        unique = name if self._names[name] == 1 else f"{name} ({self._names[name]})"
        attributes = {"classname": self._group, "name": _text(unique), "time": f"{ms / 1000:.3f}"}
        case = ElementTree.SubElement(self._element, "testcase", attributes)
        texts = list(map(_text, lines))
        details = {"type": kind, "message": next(iter(texts[1:] or texts), "").strip()} if problem else {}
        ElementTree.SubElement(case, problem or "system-out", details).text = "\n".join(texts)

    def add_call(self, found: Pair) -> None:
        problem = "error" if report.is_unchecked(found) else "failure" if found.differs else None
        lines = (text for text, _ in report.pair_lines(found))
        ms = found.after.duration_ms if found.after else None
        self.add(found.recorded_as.removesuffix(" {}"), lines, problem, ",".join(found.differs), ms or 0)

    def document(self, summary: Iterable[report.Line]) -> bytes:
        tags = {"tests": "testcase", "failures": "testcase/failure", "errors": "testcase/error"}
        totals = {name: str(len(self._element.findall(path))) for name, path in tags.items()}
        self._element.attrib |= totals
        ElementTree.SubElement(self._element, "system-out").text = "\n".join(_text(text) for text, _ in summary)
        root = ElementTree.Element("testsuites", totals)
        root.append(self._element)
        ElementTree.indent(root)
        document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
        return document + b"\n"


def of_replay(outcome: Outcome) -> bytes:
    suite = _Suite("replay", outcome.id)
    for found in outcome.calls:
        suite.add_call(found)
    return suite.document(report.outcome_lines(outcome))


def of_diff(diff: SessionDiff) -> bytes:
    suite = _Suite("diff", f"{diff.before} {diff.after}")
    for tool in diff.tools:
        suite.add(f"tool {tool.name}", [f"{tool.kind} tool {tool.name}", *map(str, tool.changes)], "failure", tool.kind)
    for found in diff.calls:
        if found.differs:
            suite.add_call(found)
    lines = [f"{report.count(diff.same, 'call')} did not change.", *diff.notes]
    suite.add("all else", lines, "error" if diff.unchecked else None, "unchecked")
    return suite.document(report.diff_lines(diff))


def of_error(command: str, subject: str, message: str) -> bytes:
    """For a run that did not get as far as comparing, so that no earlier report is left to stand for it."""
    suite = _Suite(command, subject)
    suite.add(command, [message], "error", "unchecked")
    return suite.document([])


def _text(text: str) -> str:
    """XML 1.0 has no way to write control characters, half a surrogate pair, U+FFFE or U+FFFF."""
    escaped = printable(text).encode(errors="backslashreplace").decode()
    return escaped.replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
