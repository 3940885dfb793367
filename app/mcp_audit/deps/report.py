"""The result of an audit. The JSON report is these fields as they stand."""

import json
from collections.abc import Iterable

import msgspec

from mcp_audit.deps.graph import Gap


class Occurrence(msgspec.Struct):
    """One affected version of a package."""

    ecosystem: str
    name: str
    version: str
    affected_ranges: list[str]
    fixed_version: str | None
    dev_only: bool
    is_project: bool
    direct_dependencies: list[str]
    chains: list[list[str]]
    chains_complete: bool

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class Vulnerability(msgspec.Struct):
    id: str
    aliases: list[str]
    ghsa: list[str]
    cve: list[str]
    summary: str
    severity: str
    cvss_score: float | None
    cvss_vector: str | None
    cwe: list[str]
    dev_only: bool
    packages: list[Occurrence]


class Report(msgspec.Struct):
    source: str
    audited_at: str
    advisories: str
    projects: list[str]
    packages_audited: int
    resolved_afresh: bool
    counts: dict[str, int]
    vulnerabilities: list[Vulnerability]
    unaudited: list[Gap]
    notes: list[str]

    def headline(self) -> str:
        packages = counted(self.packages_audited, "audited package", "audited packages")
        levels = ", ".join(f"{count} {level}" for level, count in self.counts.items() if count)
        found = counted(len(self.vulnerabilities), "known vulnerability", "known vulnerabilities")
        line = f"{found} in {packages}: {levels}." if levels else f"No known vulnerabilities in {packages}."
        if self.unaudited:
            line += f" {counted(len(self.unaudited), 'item', 'items')} could not be audited in full."
        return line

    def occurrences(self) -> Iterable[tuple[Vulnerability, Occurrence]]:
        """The most severe first."""
        return ((vulnerability, each) for vulnerability in self.vulnerabilities for each in vulnerability.packages)

    def as_json(self) -> str:
        """Escaped down to ASCII, so that no advisory can put a control character on a terminal."""
        return json.dumps(msgspec.to_builtins(self), indent=2) + "\n"


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
