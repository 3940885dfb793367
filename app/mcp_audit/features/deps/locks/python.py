"""What the locks of Poetry, PDM, Pipenv and pylock.toml have in common: a flat list of packages beside a manifest."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from mcp_audit.features.deps.folder import Folder
from mcp_audit.features.deps.graph import NOT_FROM_REGISTRY, Edge, Gap, Graph, Node, Package, canonical
from mcp_audit.features.deps.markers import Target
from mcp_audit.features.deps.pyproject import Direct, Pyproject
from mcp_audit.features.deps.requirements import Requirements
from mcp_audit.features.deps.specifiers import allows

_EVERYWHERE = Target()


@dataclass
class Locked:
    name: str
    version: str
    needs: list[tuple[str, str | None]] = field(default_factory=list)  # Names, each with its range if known.
    dev: bool | None = None
    from_registry: bool = True
    path: str = ""  # Of a local folder or archive.


def build(
    folder: Folder,
    file: str,
    manager: str,
    locked: list[Locked],
    direct: list[Direct] | None = None,
    target: Target = _EVERYWHERE,
) -> Graph:
    """Link the packages to each other, and to the project by `direct`, which defaults to pyproject.toml's."""
    pyproject = Pyproject.of(folder)
    root = pyproject.node()
    graph = Graph([root])
    nodes: dict[Package, Node] = {}
    for each in locked:
        package = Package("PyPI", canonical("PyPI", each.name), each.version)
        is_folder = bool(each.path) and not each.path.endswith((".whl", ".zip", ".tar.gz"))
        node = nodes.setdefault(package, Node(package, own=is_folder, local=is_folder, dev=each.dev))
        node.dev = node.dev and each.dev
        node.linked, node.uploaded = is_folder, not each.path
        if is_folder:
            node.folder = folder.path / each.path
            graph.folders.add(posixpath.normpath(each.path))
        elif not each.from_registry:
            graph.gaps.add(Gap(str(package), NOT_FROM_REGISTRY))
    by_name: dict[str, list[Node]] = defaultdict(list)
    for package, node in nodes.items():
        by_name[package.name].append(node)

    def connect(node: Node, name: str, edge: Edge) -> None:
        named = by_name[canonical("PyPI", name)]
        allowed = len(named) > 1 and [each for each in named if allows(each.package, edge.range)]
        for other in allowed or named:
            node.need(other, edge)

    for each in locked:
        for name, versions in each.needs:
            connect(nodes[Package("PyPI", canonical("PyPI", each.name), each.version)], name, Edge(range=versions))
    direct = pyproject.direct() if direct is None else direct
    for dependency in direct:
        connect(root, dependency.name, dependency.edge)
    graph.add_unreferenced(nodes.values())
    compare(
        graph, root, direct, file, pyproject.overridden(), target._replace(python=target.python or pyproject.python())
    )
    if not locked and not folder.has("pyproject.toml") and not folder.has("Pipfile"):
        graph.failures.append(f"{file} lists no packages")
    return graph.set_origin(folder.path / file, manager)


def compare(graph: Graph, project: Node, direct: list[Direct], file: str, overridden: set[str], target: Target) -> None:
    """Record the dependencies that were added to the manifest, or changed there, after the lock was made."""
    by_name: dict[str, list[Package]] = defaultdict(list)
    for node in graph.nodes():
        by_name[node.package.name].append(node.package)
    unmet = [each for each in direct if all(allows(held, each.edge.range) is False for held in by_name[each.name])]
    for each in unmet:
        if each.name in overridden or not target.may_need(each):
            continue
        graph.gaps.add(Gap(each.name, f"is not locked in {file} as the project asks for it"))
        # PDM and pylock.toml may lock only some of the groups and extras.
        is_optional = file.startswith(("pdm", "pylock")) and (each.edge.group or each.edge.extra)
        if target.must_hold(each) and (by_name[each.name] or not is_optional):
            pin = re.fullmatch(r"=*\s*(\d[\w.!+]*)", each.edge.range or "")
            graph.add_stale(project, each.name, each.edge, Package("PyPI", each.name, pin[1]) if pin else None, file)


def parse_needs(texts: Iterable[str], file: str) -> list[tuple[str, str | None]]:
    parsed = (Requirements().add(text, file) for text in texts if not text.startswith("-e"))
    return [(each.name, str(each.requirement.specifier)) for each in parsed]
