"""From any source to its graph."""

import os
from pathlib import Path

from mcp_audit.deps import git, npm, python
from mcp_audit.deps.folder import Folder
from mcp_audit.deps.graph import Gap, Graph
from mcp_audit.deps.programs import scratch
from mcp_audit.deps.pyproject import Pyproject
from mcp_audit.deps.sources import Local, Published, Source
from mcp_audit.errors import AuditError

_UNREAD_LOCKS = ("pnpm-lock.yaml", "yarn.lock", "bun.lock", "bun.lockb", "poetry.lock", "pdm.lock", "pylock.toml")
_MANIFESTS = {"package.json", "pyproject.toml", "requirements.txt"}
_NOT_PROJECTS = {"node_modules", "venv", "site-packages", "dist", "build", "test", "tests", "fixtures", "docs"}
_SEARCH_DEPTH = 3


async def resolve(source: Source) -> Graph:
    if isinstance(source, Published):
        return await (npm.published if source.ecosystem == "npm" else python.published)(source.specs)
    if isinstance(source, Local):
        return await _local(source.path)
    with scratch() as folder:
        path, commit = await git.check_out(source, folder)
        graph = await _local(path)
    graph.notes.insert(0, f"The commit is {commit}.")
    return graph


async def _local(path: Path) -> Graph:
    if path.is_dir():
        return await _project(Folder.at(path))
    folder = Folder.at(path.parent)
    if path.suffix.lower() in (".txt", ".in"):
        return await python.listed(folder, {path.name: False}, Pyproject())
    if path.name in npm.FILES + python.FILES:
        return await _project(folder)
    raise AuditError(f"{path.name} is not a manifest or lock that can be audited. Give the project's folder.")


async def _project(folder: Folder) -> Graph:
    graph = Graph()
    if any(map(folder.has, npm.FILES)):
        graph.absorb(await npm.project(folder))
    if any(map(folder.has, python.FILES)):
        graph.absorb(await python.project(folder))
    others = _others(folder, graph)
    if not graph.roots and not graph.strays:
        if graph.gaps:
            raise AuditError(f"Nothing can be audited: {min(graph.gaps).name} {min(graph.gaps).reason}.")
        remedy = f"Give one of its folders: {', '.join(others[:10])}" if others else "Check the path"
        raise AuditError(f"The folder holds no npm or Python project. {remedy}.")
    graph.gaps |= {Gap(f"{other}/", "is a project of its own; audit that folder too") for other in others}
    if graph.afresh:
        graph.notes += [
            f"{name} is not read, and may lock other versions." for name in filter(folder.has, _UNREAD_LOCKS)
        ]
    return graph


def _others(folder: Folder, graph: Graph) -> list[str]:
    """The projects in subfolders that are no part of the graph."""
    found = []
    for place, children, files in os.walk(folder.path):
        path = Path(place).relative_to(folder.path)
        deeper = len(path.parts) < _SEARCH_DEPTH
        children[:] = sorted(name for name in children if deeper and name[0] != "." and name not in _NOT_PROJECTS)
        if path.parts and _MANIFESTS.intersection(files) and path.as_posix() not in graph.folders:
            found.append(path.as_posix())
    return found
