"""uv.lock."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from mcp_audit.features.deps.folder import Folder, broken
from mcp_audit.features.deps.graph import NOT_FROM_REGISTRY, Edge, Gap, Graph, Node, Package, canonical
from mcp_audit.features.deps.locks.python import compare
from mcp_audit.features.deps.markers import Target
from mcp_audit.features.deps.pyproject import DEV_EXTRAS, Pyproject


class _UvReference(msgspec.Struct):
    name: str
    version: str | None = None  # Given, like the source, only where the name is locked more than once.
    source: dict[str, Any] | None = None
    extra: list[str] = []


class _UvEntry(msgspec.Struct, rename="kebab", eq=False):
    name: str
    source: dict[str, Any]
    version: str = ""
    dependencies: list[_UvReference] = []
    optional_dependencies: dict[str, list[_UvReference]] = {}
    dev_dependencies: dict[str, list[_UvReference]] = {}
    metadata: dict[str, Any] = {}  # For a local package, what it declared when the lock was made.

    def folder(self) -> str | None:
        """The folder of a local package."""
        return next(
            (str(self.source[kind]) for kind in ("editable", "virtual", "directory") if kind in self.source), None
        )


class _Manifest(msgspec.Struct):
    members: list[str] = []


class _UvFile(msgspec.Struct):
    version: int
    package: list[_UvEntry] = []
    manifest: _Manifest = msgspec.field(default_factory=_Manifest)


class UvLock:
    def __init__(self, folder: Folder) -> None:
        lock = folder.load("uv.lock", _UvFile)
        if lock.version != 1 or not lock.package:
            raise broken("uv.lock", "it is not a lock of version 1 with at least one package")
        self._folder, self._entries = folder, lock.package
        self._named: dict[str, list[_UvEntry]] = defaultdict(list)
        for entry in lock.package:
            self._named[entry.name].append(entry)
        members = {*lock.manifest.members}
        self.members = {
            path: entry for entry in lock.package if (path := entry.folder()) and (path == "." or entry.name in members)
        }
        # A package has a node for each set of extras, so that an extra for tests does not count at run time.
        self._nodes: dict[tuple[_UvEntry, frozenset[str]], Node] = {}
        self._waiting: list[tuple[Node, _UvEntry, frozenset[str]]] = []
        self._roots: list[_UvEntry] = []

    def graph(self, member: str = "") -> Graph:
        """The graph of the whole project, or of one member of its workspace."""
        self._roots = [self.members[member]] if member else list(self.members.values())
        graph = Graph([self._node(entry) for entry in self._roots])
        self._connect(graph)
        if not member:
            graph.folders = {path for entry in self._entries if (path := entry.folder())}
            met = {entry for entry, _ in self._nodes}
            graph.unreferenced = [self._node(entry) for entry in self._entries if entry not in met]
            self._connect(graph)
        for entry, root in zip(self._roots, graph.roots, strict=True):
            self._add_declarations(graph, root, entry, audited=entry.folder() == (member or "."))
        return graph.set_origin(self._folder.path / "uv.lock", "uv")

    def _add_declarations(self, graph: Graph, root: Node, entry: _UvEntry, audited: bool) -> None:
        """Copy each direct dependency's range and group from the member's pyproject.toml."""
        path = str(entry.folder())
        if path.startswith(("..", "/")):
            return
        pyproject = Pyproject.of(Folder(self._folder.path / path, self._folder.top))
        root.local = not audited or pyproject.is_private()
        edges = {each.name: each.edge for each in reversed(pyproject.direct())}
        for other, edge in root.needs.items():
            root.needs[other] = edges.get(other.package.name, edge)._replace(dev=edge.dev)
        # uv can be told to lock for some environments only. A marker then explains what a recorded requirement lacks.
        recorded, direct = str(entry.metadata), pyproject.direct()
        declared = Counter(each.name for each in direct)
        explained = {name for name, times in declared.items() if times > 1 or not self._named[name]}
        direct = [
            each
            for each in direct
            if not (each.is_conditional() and each.name in explained and f"'{each.name}'" in recorded)
        ]
        compare(graph, root, direct, "uv.lock", Pyproject.of(self._folder).overridden(), Target(pyproject.python()))

    def _node(self, entry: _UvEntry, extras: frozenset[str] = frozenset()) -> Node:
        key = entry, frozenset() if entry in self._roots else extras
        if key not in self._nodes:
            package = Package("PyPI", canonical("PyPI", entry.name), entry.version)
            path = entry.folder()
            self._nodes[key] = Node(
                package, own=path is not None, local=path is not None, uploaded="path" not in entry.source
            )
            if path is not None:
                self._nodes[key].folder = self._folder.path / path
                self._nodes[key].linked = path not in self.members
            self._waiting.append((self._nodes[key], *key))
        return self._nodes[key]

    def _connect(self, graph: Graph) -> None:
        while self._waiting:
            node, entry, extras = self._waiting.pop()
            if not node.own and "registry" not in entry.source:
                graph.gaps.add(Gap(str(node.package), NOT_FROM_REGISTRY))
            for reference, dev in self._references(entry, extras):
                for other in self._find(reference):
                    node.need(self._node(other, frozenset(reference.extra)), Edge(dev))

    def _references(self, entry: _UvEntry, extras: frozenset[str]) -> Iterator[tuple[_UvReference, bool]]:
        root = entry in self._roots
        yield from ((reference, False) for reference in entry.dependencies)
        for extra, references in entry.optional_dependencies.items():
            if root or extra in extras:
                yield from ((reference, root and extra in DEV_EXTRAS) for reference in references)
        if root:
            yield from ((reference, True) for group in entry.dev_dependencies.values() for reference in group)

    def _find(self, reference: _UvReference) -> list[_UvEntry]:
        found = [
            entry
            for entry in self._named[reference.name]
            if reference.version in (None, entry.version) and reference.source in (None, entry.source)
        ]
        if not found:
            raise broken("uv.lock", f"it refers to {reference.name}, which it does not lock")
        return found
