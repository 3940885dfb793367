"""The audit from end to end."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from mcp_audit.deps.advisories import Advisories
from mcp_audit.deps.findings import Findings
from mcp_audit.deps.graph import Gap, Graph, Package
from mcp_audit.deps.ranges import ordered
from mcp_audit.deps.report import Report, counted
from mcp_audit.deps.resolve import resolve
from mcp_audit.deps.severity import LEVELS
from mcp_audit.deps.sources import Source, public
from mcp_audit.settings import Settings, state

STEPS = 3

# Told how many of the `STEPS` are done, and what happens now.
Progress = Callable[[int, str], Awaitable[None]]


def advisories_for(settings: Settings, dumps: Sequence[Path] = ()) -> Advisories:
    cache = state.folder(settings.home) / "advisories"
    if dumps:
        from mcp_audit.deps.dumps import Dumps

        return Dumps(dumps, cache)
    from mcp_audit.deps.osv import Osv

    return Osv(settings.osv_url, cache)


async def audit(title: str, source: Source, advisories: Advisories, progress: Progress, dev: bool = True) -> Report:
    title = public(title)
    await progress(0, f"Resolving the dependencies of {title}")
    graph = await resolve(source)
    packages = _auditable(graph, dev)
    await progress(1, f"Looking up {counted(len(packages), 'package', 'packages')} in {advisories.origin}")
    matches = await advisories.affecting(packages)
    await progress(2, "Tracing the dependency chains")
    found = Findings(graph, dev).among(matches)
    return Report(
        source=title,
        audited_at=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        advisories=advisories.origin,
        projects=[str(root.package) for root in graph.roots],
        packages_audited=len(packages),
        resolved_afresh=graph.afresh,
        counts={level: sum(each.severity == level for each in found) for level in LEVELS},
        vulnerabilities=found,
        unaudited=sorted(graph.gaps),
        notes=graph.notes if dev else [*graph.notes, "Development-only dependencies were left out."],
    )


def _auditable(graph: Graph, dev: bool) -> list[Package]:
    """The packages whose versions can be looked up. The graph is told of the others."""
    packages, unversioned = set(), set()
    for node in graph.nodes(dev):
        package = node.package
        if ordered(package.ecosystem, package.version) is not None:
            packages.add(package)
        elif node.own:
            unversioned.add(package.name)
        else:
            graph.gaps.add(Gap(public(str(package)), "has no version that can be compared with advisories"))
    if unversioned:
        graph.notes.append(
            f"The project itself was not looked up where it states no version: {', '.join(sorted(unversioned))}."
        )
    return sorted(packages)
