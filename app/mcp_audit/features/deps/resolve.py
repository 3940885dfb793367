"""Build the dependency graph of a source: a folder with its nested projects, a file, a repository or a package."""

import glob
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from mcp_audit.base.errors import AuditError
from mcp_audit.features.deps import git, ignores, npm, python
from mcp_audit.features.deps.folder import Folder
from mcp_audit.features.deps.graph import Gap, Graph
from mcp_audit.features.deps.locks import cyclonedx, spdx
from mcp_audit.features.deps.programs import temporary_folder
from mcp_audit.features.deps.pyproject import Pyproject
from mcp_audit.features.deps.ranges import parse_version
from mcp_audit.features.deps.sources import Local, PublishedPackage, Source

_INSTALLED_FOLDERS = {"node_modules", "venv", "site-packages"}


@asynccontextmanager
async def resolve(source: Source, exclude: Sequence[str] = ()) -> AsyncIterator[tuple[Graph, Folder | None]]:
    """The graph, and the folder that it was read from. A checkout is removed when the block ends."""
    if isinstance(source, PublishedPackage):
        yield await (npm.published if source.ecosystem == "npm" else python.published)(source.specs), None
    elif isinstance(source, Local):
        yield await _local(source.path, exclude), Folder.of(source.path)
    else:
        with temporary_folder() as checkout:
            path, commit = await git.check_out(source, checkout)
            graph = await _local(path, exclude)
            graph.notes.insert(0, f"The commit is {commit}.")
            yield graph, Folder.of(path)


async def _local(path: Path, exclude: Sequence[str]) -> Graph:
    folder = Folder.of(path)
    if path.is_dir() or path.name in npm.MANIFESTS + python.MANIFESTS:
        return await _tree(folder, exclude)
    graph = await _file(folder, path.name)
    graph.failures += [f"{name} lists no packages" for name in graph.empty_files]
    _require_coverage(graph, path.name)
    return graph


async def _file(folder: Folder, name: str) -> Graph:
    if name.lower().endswith((".txt", ".in")):
        return await python.listed(folder, {name: False}, Pyproject())
    if name in npm.LOCKS:
        return npm.LOCKS[name](folder, name, "") or Graph()
    if name in python.locks(folder):
        return python.read_lock(folder, name)
    keys = folder.load(name, dict[str, Any]) if name.lower().endswith(".json") else {}
    if "bomFormat" in keys:
        return cyclonedx.read(folder, name)
    if "spdxVersion" in keys:
        return spdx.read(folder, name)
    raise AuditError(
        f"{name} is not a manifest, a lock, or a CycloneDX or SPDX 2 SBOM in JSON. Give the project's folder."
    )


async def _tree(top: Folder, exclude: Sequence[str]) -> Graph:
    """The projects in a folder and below it. A nested one that cannot be read does not stop the others."""
    graph = Graph()
    covered: set[tuple[object, Path]] = set()  # Workspaces that a project above has included, by ecosystem.
    for folder in _folders(top, exclude, graph.notes):
        relative = folder.path.relative_to(top.path).as_posix()
        prefix = "" if folder.path == top.path else f"{relative}/"
        if prefix and folder.has(ignores.FILE):
            graph.notes.append(f"{prefix}{ignores.FILE} applies only if that folder is audited on its own.")
        for ecosystem in (npm, python):
            has_manifest = ecosystem.manifests(folder)
            if not ecosystem.locks(folder) and (not has_manifest or (ecosystem, folder.path) in covered):
                continue
            try:
                project = await ecosystem.project(folder)
            except AuditError as error:
                if not prefix:
                    raise
                project = Graph(gaps={Gap(prefix, f"could not be audited: {error}")}, failures=[str(error).rstrip(".")])
            for root in project.roots:
                root.local |= bool(prefix)
            _require_coverage(project, "the project")
            project.failures = [f"in {prefix}, {each}" if prefix else each for each in project.failures]
            project.empty_files = [prefix + name for name in project.empty_files]
            covered.update((ecosystem, folder.path / member) for member in project.folders)
            graph.merge(project)
    has_packages = any(not node.own for node in graph.nodes())
    for name in graph.empty_files:
        if has_packages and name != "requirements.txt":
            graph.notes.append(f"{name} lists no packages.")
        else:
            graph.failures.append(f"{name} lists no packages")
    if not graph.nodes():
        if graph.failures:
            raise AuditError(f"Nothing can be audited: {graph.failures[0]}.")
        raise AuditError("The folder holds no npm or Python project. Check the path.")
    return graph


def _folders(top: Folder, exclude: Sequence[str], notes: list[str]) -> Iterator[Folder]:
    """The folders to audit, parents first. What is left out is added to `notes`."""
    members: set[Path] = set()
    excluded = tuple(Path(glob.escape(str(top.path)), each).as_posix() for each in exclude)
    if exclude:
        notes.append(f"Left out by --exclude: {', '.join(exclude)}.")
    for name, children, files in os.walk(top.path):
        folder = Folder(Path(name), top.top, excluded)
        path = folder.path
        for ecosystem in (npm, python):
            with suppress(AuditError):  # A broken manifest is reported when its project is read.
                members.update(path / member for member in ecosystem.members(folder))
        yield folder
        is_environment = "pyvenv.cfg" in files and path != top.path
        unwanted = {each for each in children if is_environment or each[0] == "." or each in _INSTALLED_FOLDERS}
        unwanted -= {each for each in unwanted if any(member.is_relative_to(path / each) for member in members)}
        children[:] = sorted(each for each in children if each not in unwanted and not folder.excludes(each))


def _require_coverage(graph: Graph, name: str) -> None:
    """Record a failure if a project has dependencies and none of them can be audited."""
    nodes, in_gaps = [node for node in graph.nodes() if not node.own], {gap.name for gap in graph.gaps}
    packages = (node.package for node in nodes if str(node.package) not in in_gaps)
    if graph.failures or any(parse_version(each.ecosystem, each.version) is not None for each in packages):
        return
    if graph.gaps or nodes:
        cause = f"{min(graph.gaps).name} {min(graph.gaps).reason}" if graph.gaps else "none has a version"
        graph.failures.append(f"no dependency of {name} could be audited in full ({cause})")
