"""package-lock.json as a graph."""

import posixpath
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

import msgspec

from mcp_audit.deps.folder import Folder, broken
from mcp_audit.deps.graph import FOREIGN, Gap, Graph, Node, Package

LOCKS = ("npm-shrinkwrap.json", "package-lock.json")  # In npm's order of precedence.


class Manifest(msgspec.Struct, rename="camel", omit_defaults=True):
    """The fields of package.json that decide what is installed. An entry of a lock has the same."""

    name: str = ""
    version: str = ""
    dependencies: dict[str, str] = {}
    dev_dependencies: dict[str, str] = {}
    optional_dependencies: dict[str, str] = {}
    peer_dependencies: dict[str, str] = {}
    peer_dependencies_meta: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    workspaces: Any = None  # npm copies it into the lock unchecked, from dependencies too.

    def patterns(self) -> list[str]:
        listed = self.workspaces.get("packages") if isinstance(self.workspaces, dict) else self.workspaces
        return [posixpath.normpath(str(pattern)) for pattern in listed] if isinstance(listed, list) else []

    def runtime(self) -> dict[str, str]:
        return self.peer_dependencies | self.dependencies | self.optional_dependencies

    def declared(self) -> dict[str, str]:
        return self.runtime() | self.dev_dependencies


class _Entry(Manifest):
    link: bool = False
    resolved: str | bool | None = None


class _OldEntry(msgspec.Struct):
    version: str = ""
    resolved: str | bool | None = None
    requires: dict[str, str] = {}
    dependencies: dict[str, "_OldEntry"] = {}


class _OldLock(msgspec.Struct):
    dependencies: dict[str, _OldEntry] = {}


class _Lock(msgspec.Struct, rename="camel"):
    lockfile_version: int
    name: str = ""
    packages: dict[str, _Entry] = {}


class NpmLock:
    """The entries of a lock, keyed by the path at which each is installed."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name = folder, name
        lock = folder.load(name, _Lock)
        self.entries = lock.packages
        if lock.lockfile_version == 1:
            self.entries = dict(_flatten(folder.load(name, _OldLock).dependencies, ""))
            self.entries[""] = folder.load("package.json", _Entry) if folder.has("package.json") else _Entry()
        if lock.lockfile_version not in (1, 2, 3) or self.entries.get("", _Entry(link=True)).link:
            raise broken(name, "it is not a lock of version 1, 2 or 3 with an entry for the project")
        self.entries[""].name = self.entries[""].name or lock.name or "project"
        self.nodes = {path: _node(path, entry) for path, entry in self.entries.items() if not entry.link}

    def graph(self, member: str = "") -> Graph:
        """The graph of the whole project, or of one workspace."""
        roots = [member] if member else self._workspaces()
        graph = Graph([self.nodes[path] for path in roots])
        developed = set(roots) if member else {path for path, node in self.nodes.items() if node.own}
        gaps = {node: list(self._connect(path, path in developed)) for path, node in self.nodes.items()}
        if not member:
            graph.keep(self.nodes.values())
            graph.folders = developed
        graph.gaps = {gap for node in graph.nodes() for gap in gaps[node]}
        graph.gaps.update(gap for path in roots for gap in self._compare(path))
        return graph

    def _workspaces(self) -> list[str]:
        patterns = ["", *self.entries[""].patterns()]
        return [path for path, node in self.nodes.items() if node.own and any(fnmatchcase(path, p) for p in patterns)]

    def _connect(self, path: str, dev: bool) -> Iterator[Gap]:
        entry, node = self.entries[path], self.nodes[path]
        if not node.own and not _from_registry(node.package, entry.resolved):
            yield Gap(str(node.package), FOREIGN)
        runtime = entry.runtime()
        for name, spec in (entry.declared() if dev else runtime).items():
            other = self._find(path, name)
            if other:
                node.need(other, dev=name not in runtime)
                if not other.own and spec.startswith(("git:", "git+", "github:", "http:", "https:", "file:")):
                    yield Gap(str(other.package), FOREIGN)
            elif name not in entry.optional_dependencies and name not in entry.peer_dependencies:
                yield Gap(name, f"is needed by {node.package}, but {self.name} does not lock it")

    def _find(self, path: str, name: str) -> Node | None:
        """Look in each enclosing node_modules, as Node does."""
        while True:
            place = f"{path}/node_modules/{name}" if path else f"node_modules/{name}"
            if entry := self.entries.get(place):
                return self.nodes.get(str(entry.resolved) if entry.link else place)
            if not path:
                return None
            path = path.rpartition("/")[0]

    def _compare(self, path: str) -> Iterator[Gap]:
        """Find what package.json has come to ask for since the lock was made."""
        name = posixpath.join(path, "package.json")
        if path.startswith("..") or not self.folder.has(name):
            return
        manifest, node = self.folder.load(name, Manifest), self.nodes[path]
        node.package = Package("npm", manifest.name or node.package.name, manifest.version or node.package.version)
        locked = self.entries[path].declared()
        for dependency, spec in manifest.declared().items():
            if locked.get(dependency) != spec:
                yield Gap(dependency, f"was added or changed in {name} after {self.name} was made")


def _node(path: str, entry: _Entry) -> Node:
    _, installed, name = f"/{path}".rpartition("/node_modules/")
    if not installed:  # A workspace is named after its folder unless the entry says otherwise.
        scope, name = posixpath.basename(posixpath.dirname(path)), posixpath.basename(path)
        name = f"{scope}/{name}" if scope.startswith("@") else name
    alias = name if installed and entry.name not in ("", name) else ""
    return Node(Package("npm", entry.name or name, entry.version), own=not installed, alias=alias)


def _from_registry(package: Package, resolved: str | bool | None) -> bool:
    """Whether an address is a registry's for this very release. npm installs the address, whatever the version says."""
    if not isinstance(resolved, str) or not resolved:
        return True
    address = unquote(resolved).partition("#")[0].partition("?")[0]
    named = address.endswith(f"/{package.name.rpartition('/')[2]}-{package.version}.tgz")
    return address.startswith("http") and (named or f"/{package.name}/{package.version}/" in address)


def _flatten(tree: dict[str, _OldEntry], below: str) -> Iterator[tuple[str, _Entry]]:
    """Version 1 nests its entries, and spells an alias in the version."""
    for name, old in tree.items():
        path = f"{below}node_modules/{name}"
        real, _, version = old.version[4:].rpartition("@") if old.version.startswith("npm:") else ("", "", old.version)
        version = "" if ":" in version else version
        yield path, _Entry(name=real, version=version, dependencies=old.requires, resolved=old.resolved)
        yield from _flatten(old.dependencies, f"{path}/")
