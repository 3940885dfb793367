"""The report for people. Every name and sentence in it comes from strangers, and is kept as text."""

from collections import defaultdict
from collections.abc import Iterator
from urllib.parse import quote

from mcp_audit.deps import mermaid
from mcp_audit.deps.chains import PER_DIRECT
from mcp_audit.deps.ranges import ordered
from mcp_audit.deps.report import Occurrence, Report, Vulnerability
from mcp_audit.markup import bullets, code, codes, plain, table

MARK = "<!-- mcp-audit dependency report -->"  # The first line, by which a report is known to be ours.

_AFRESH = "Versions were resolved afresh: they are what an install would choose today, not what is installed."


def render(report: Report) -> str:
    blocks = [
        f"{MARK}\n# Dependency audit of {code(report.source)}",
        f"**{report.headline()}**",
        table([[level.title() for level in report.counts], [str(count) for count in report.counts.values()]]),
        bullets(_circumstances(report)),
    ]
    if report.unaudited:
        blocks += [
            "## Not audited in full",
            bullets(f"{code(gap.name)} {plain(gap.reason)}" for gap in report.unaudited),
        ]
    if report.vulnerabilities:
        blocks += ["## What to upgrade", table(_upgrades(report)), "## Vulnerabilities"]
        traced: dict[str, str] = {}
        for vulnerability in report.vulnerabilities:
            blocks += _vulnerability(vulnerability, traced)
        blocks += ["## Graph", *mermaid.blocks(report)]
    return "\n\n".join(blocks) + "\n"


def _circumstances(report: Report) -> Iterator[str]:
    if report.projects:
        yield f"Project: {codes(report.projects)}"
    yield f"Advisories: {code(report.advisories)}, read at {report.audited_at}"
    if report.resolved_afresh:
        yield _AFRESH
    yield from map(plain, report.notes)


def _upgrades(report: Report) -> Iterator[list[str]]:
    """A row for each direct dependency, with the vulnerable packages that it brings in."""
    brought: dict[str, list[tuple[Vulnerability, Occurrence]]] = defaultdict(list)
    for vulnerability, each in report.occurrences():
        for direct in each.direct_dependencies or [str(each)]:
            brought[direct].append((vulnerability, each))
    yield ["Upgrade", "Worst", "Vulnerabilities", "To get"]
    for direct, found in brought.items():
        packages: dict[str, list[Occurrence]] = defaultdict(list)
        for _, each in found:
            packages[str(each)].append(each)
        dev = " (development only)" if all(each.dev_only for _, each in found) else ""
        count = len({vulnerability.id for vulnerability, _ in found})
        yield [code(direct) + dev, found[0][0].severity, str(count), ", ".join(map(_goal, packages.values()))]


def _goal(occurrences: list[Occurrence]) -> str:
    """The latest of the fixes for one package."""
    name, ecosystem = occurrences[0].name, occurrences[0].ecosystem
    fixes = [each.fixed_version for each in occurrences if each.fixed_version]
    if not fixes:
        return f"{code(name)} (no fix known)"
    goal = code(f"{name}@{max(fixes, key=lambda version: ordered(ecosystem, version))}")
    return goal if len(fixes) == len(occurrences) else f"{goal} (fixes {len(fixes)} of {len(occurrences)})"


def _vulnerability(vulnerability: Vulnerability, traced: dict[str, str]) -> Iterator[str]:
    names = codes(dict.fromkeys(each.name for each in vulnerability.packages))
    yield f"### {vulnerability.severity.title()}: {plain(vulnerability.id)} in {names}"
    if vulnerability.summary:
        yield f"> {plain(vulnerability.summary)}"
    link = f"[{plain(vulnerability.id)}](https://osv.dev/vulnerability/{quote(vulnerability.id, safe='')})"
    vector = vulnerability.cvss_vector
    lines = [
        f"Ids: {', '.join([link, *map(plain, vulnerability.aliases)])}",
        f"CVSS: {vulnerability.cvss_score} ({code(vector)})" if vector else "CVSS: not scored",
        f"CWE: {plain(', '.join(vulnerability.cwe)) or 'not classified'}",
    ]
    for each in vulnerability.packages:
        first = traced.setdefault(f"{each.ecosystem} {each}", vulnerability.id)
        lines.append("\n  - ".join(_occurrence(each, None if first == vulnerability.id else first)))
    yield bullets(lines)


def _occurrence(each: Occurrence, traced_under: str | None) -> Iterator[str]:
    role = "development only" if each.dev_only else "the project itself" if each.is_project else "needed at run time"
    yield f"Package: {code(str(each))} ({each.ecosystem}, {role})"
    yield f"Affected: {codes(each.affected_ranges) or 'not stated'}"
    yield f"Fixed in: {code(each.fixed_version) if each.fixed_version else 'no known version'}"
    if not each.chains:
        yield "Chains: none; it is locked, but nothing is known to need it"
    if not each.direct_dependencies:
        return
    yield f"Direct dependency to upgrade: {codes(each.direct_dependencies)}"
    if traced_under and len(each.chains) > PER_DIRECT:
        yield f"Chains: as under {plain(traced_under)}"
    else:
        heading = (
            "Chains:" if each.chains_complete else f"Chains (the shortest {PER_DIRECT} for each direct dependency):"
        )
        yield "\n    - ".join([heading, *(code(" > ".join(chain)) for chain in each.chains)])
