"""The graph of a Python project or package: from uv.lock, from pins, or from versions that uv chooses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from mcp_audit.deps import requirements, uv
from mcp_audit.deps.folder import Folder
from mcp_audit.deps.graph import Gap, Graph, Node, Package, canonical
from mcp_audit.deps.pyproject import Pyproject
from mcp_audit.deps.requirements import Requirements, Wanted
from mcp_audit.deps.uv_lock import UvLock
from mcp_audit.errors import AuditError

_DEV_FILES = ("requirements-dev.txt", "requirements_dev.txt", "dev-requirements.txt", "requirements-test.txt")
FILES = ("uv.lock", "pyproject.toml", "requirements.txt", "setup.py", "Pipfile", *_DEV_FILES)


async def project(folder: Folder) -> Graph:
    """The graph, which has a gap and no root if the dependencies are declared in a form that is not read."""
    declared = Pyproject.of(folder)
    for above, _, member in folder.locks("uv.lock"):
        lock = UvLock(above)
        if not member or member in lock.members:
            return _compare(lock.graph(member), declared)
    files = {name: name in _DEV_FILES for name in ("requirements.txt", *_DEV_FILES) if folder.has(name)}
    graph = await listed(folder, files, declared) if files or declared.is_static() else Graph()
    hidden = declared.project.name or declared.tool.poetry or folder.has("setup.py") or folder.has("Pipfile")
    if hidden and not declared.is_static() and "requirements.txt" not in files:
        reason = "are declared in a form that is not read; export them to requirements.txt"
        graph.gaps.add(Gap("the Python dependencies", reason))
    return graph


async def listed(folder: Folder, files: dict[str, bool], declared: Pyproject) -> Graph:
    """The graph of requirements files, each marked True if it is for development, and of pyproject.toml."""
    root = Node(declared.package(), own=True)
    graph, loose = Graph([root]), declared.from_registry()
    pins: list[Wanted] = []
    for name, dev in files.items():
        found = requirements.read(folder, name, dev)
        loose.gaps |= found.gaps
        loose.constraints += found.constraints
        if found.other_index:
            graph.notes.append(f"{name} names a package index of its own, which was not used.")
        if found.is_lock():
            pins += found.wanted
            _link(graph, _direct(found.wanted), found.wanted)
        else:
            loose.wanted += found.wanted
    graph.gaps |= loose.gaps
    _link(graph, loose.wanted, pins)
    loose.wanted = [each for each in loose.wanted if not any(_satisfies(pin.name, pin.pin, each) for pin in pins)]
    unmet = {each.name for each in loose.wanted}
    loose.constraints += [pin for pin in pins if pin.name not in unmet]
    if loose.wanted:
        await _complete(graph, loose, declared.project.requires_python)
    return graph


async def published(specs: Sequence[str]) -> Graph:
    wanted = [Wanted(Requirement(spec)) for spec in specs]
    if not wanted[0].pin and len(wanted) == 1:
        # Left to itself, uv would go back to an old release rather than use a dependency that has no wheel.
        choices = (await uv.resolve(wanted, deps=False)).wanted
        wanted[0].requirement.specifier = SpecifierSet(f"=={max(Version(each.pin) for each in choices)}")
    pins = await uv.resolve(wanted)
    graph = Graph([Node(Package("PyPI", "", ""))], gaps=pins.gaps, afresh=True)
    _link(graph, wanted, pins.wanted)
    graph.roots = list(graph.roots[0].needs)
    for root in graph.roots:
        root.own = True
    return graph


async def _complete(graph: Graph, loose: Requirements, requires_python: str) -> None:
    """Add requirements that no lock covers, with all that they need."""
    wanted = loose.wanted
    main = [each for each in wanted if not each.optional]
    try:
        pins = await uv.resolve(wanted, loose.constraints, requires_python)
    except AuditError as error:
        if all(each.pin for each in main) and (pinned := [each for each in wanted if each.pin]):
            pins = Requirements(pinned, gaps={Gap("what the pinned requirements need", f"is unknown, because {error}")})
        elif len(main) < len(wanted) and (main or graph.roots[0].needs):
            pins = await uv.resolve(main, loose.constraints, requires_python)
        else:
            raise
        left_out = {each.name for each in wanted} - {each.name for each in pins.wanted}
        graph.gaps |= {Gap(name, f"is optional and has no version, because {error}") for name in left_out}
    given = {(each.name, each.pin) for each in wanted + loose.constraints}
    graph.afresh |= any((each.name, each.pin) not in given for each in pins.wanted)
    graph.gaps |= pins.gaps
    _link(graph, wanted, pins.wanted)


def _direct(pins: list[Wanted]) -> list[Wanted]:
    """The pins that come from the project or its input files, not just from other pins or constraints."""
    names = {each.name for each in pins}
    return [
        each
        for each in pins
        if not each.via or any(canonical("PyPI", via) not in names and not via.startswith("-c") for via in each.via)
    ]


def _link(graph: Graph, direct: Iterable[Wanted], pins: list[Wanted]) -> None:
    """Hang pins that were resolved together below the first root."""
    nodes = {node.package: node for node in graph.nodes() if not node.own}
    named: dict[str, list[Node]] = defaultdict(list)
    pinned = []
    for each in pins:
        package = Package("PyPI", each.name, each.pin)
        pinned.append(nodes.setdefault(package, Node(package)))
        named[each.name].append(pinned[-1])
    for each, node in zip(pins, pinned, strict=True):
        for via in each.via:
            for parent in named[canonical("PyPI", via)]:
                parent.need(node)
    for each in direct:
        for node in named[each.name]:
            if _satisfies(each.name, node.package.version, each):
                graph.roots[0].need(node, each.dev)
    if graph.roots[0].own:
        graph.keep(pinned)


def _satisfies(name: str, version: str, wanted: Wanted) -> bool:
    return name == wanted.name and wanted.requirement.specifier.contains(version, prereleases=True)


def _compare(graph: Graph, declared: Pyproject) -> Graph:
    """Note what pyproject.toml has come to ask for since the lock was made."""
    locked = {node.package for node in graph.nodes()}
    for each in declared.requirements().wanted:
        versions = [package.version for package in locked if package.name == each.name]
        met = any(not version or _satisfies(each.name, version, each) for version in versions)
        if not met and not each.requirement.marker:  # uv leaves out a requirement whose marker can never hold.
            graph.gaps.add(Gap(each.name, "is not locked in uv.lock as pyproject.toml asks for it"))
    return graph
