"""The graph of an npm project or package: from its lock, or from one that npm makes without installing."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from mcp_audit.deps.folder import Folder, broken
from mcp_audit.deps.graph import UNFETCHED, Gap, Graph
from mcp_audit.deps.npm_lock import LOCKS, Manifest, NpmLock
from mcp_audit.deps.programs import Outcome, locate, one_line, run, scratch
from mcp_audit.deps.sources import NPM_NAME, NPM_RANGE, public, split_npm
from mcp_audit.errors import AuditError

FILES = ("package.json", *LOCKS)

_REGISTRY_SPEC = re.compile(rf"npm:{NPM_NAME}(?:@{NPM_RANGE})?|\${NPM_NAME}|{NPM_RANGE}", re.ASCII)
_ARGUMENTS = (
    *(
        "install",
        "--package-lock-only",
        "--ignore-scripts",
        "--json",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
    ),
    # The user's own settings still apply, for their mirror and its login, but must not change what is written.
    *("--package-lock", "--lockfile-version=3", "--save", "--no-dry-run", "--no-global", "--prefix=."),
    "--force",  # A conflict between peers or another platform's package is no reason not to audit.
    # npm prepares a git dependency by running it with its own .npmrc. Older versions know only the second option.
    *("--allow-git=none", "--git=git-dependencies-are-not-fetched"),
)
_REFUSED = re.compile(rf'Refusing to fetch "({NPM_NAME})@')
_PLACEHOLDER = "mcp-audit-placeholder"  # An empty package that stands in for one that npm may not fetch.


async def project(folder: Folder) -> Graph:
    for above, name, member in folder.locks(*LOCKS):
        lock = NpmLock(above, name)
        if member in lock.nodes and lock.nodes[member].own:
            return lock.graph(member)
    manifests = _manifests(folder)
    own = {manifest.name for path, manifest in manifests.items() if path}
    gaps = {gap for manifest in manifests.values() for gap in _confine(manifest, own)}
    manifests[""].name = manifests[""].name or "project"
    graph = await _resolve(manifests)
    graph.gaps |= gaps
    return graph


async def published(specs: Sequence[str]) -> Graph:
    graph = await _resolve({"": Manifest(name="mcp-audit-request", dependencies=dict(map(split_npm, specs)))})
    graph.roots = list(graph.roots[0].needs)
    for root in graph.roots:
        root.own = True
    return graph


def _manifests(folder: Folder) -> dict[str, Manifest]:
    """package.json and those of its workspaces, by their folders."""
    root = folder.load("package.json", Manifest)
    manifests = {"": root}
    unwanted = [pattern[1:] for pattern in root.patterns() if pattern.startswith("!")]
    for pattern in root.patterns():
        if ".." in pattern.split("/") or Path(pattern).anchor or re.search(r"[^/]\*\*|\*\*[^/]|[\\{]", pattern):
            raise broken("package.json", f"the workspace pattern '{pattern}' is not a plain one inside the project")
        for found in sorted(folder.path.glob(f"{pattern}/package.json")):
            path = found.parent.relative_to(folder.path).as_posix()
            if (
                path != "."
                and "node_modules" not in path.split("/")
                and not any(fnmatchcase(path, p) for p in unwanted)
            ):
                manifests[path] = folder.load(f"{path}/package.json", Manifest)
                manifests[path].workspaces = []
    root.workspaces = list(manifests)[1:]
    return manifests


def _confine(manifest: Manifest, workspaces: set[str]) -> list[Gap]:
    """Take out whatever would send npm anywhere but to the registry."""
    gaps = []
    tables = (
        manifest.dependencies,
        manifest.dev_dependencies,
        manifest.optional_dependencies,
        manifest.peer_dependencies,
    )
    for table in tables:
        for name, spec in list(table.items()):
            if name in workspaces and spec.startswith(("workspace:", "file:", "link:")):
                table[name] = "*"
            elif not (re.fullmatch(NPM_NAME, name, re.ASCII) and _REGISTRY_SPEC.fullmatch(spec)):
                del table[name]
                gaps.append(Gap(name, UNFETCHED))
    for name in [name for name, rule in manifest.overrides.items() if not _is_plain(rule)]:
        del manifest.overrides[name]
        gaps.append(Gap(name, "has an override that does not come from a registry, which was not applied"))
    return gaps


def _is_plain(rule: Any) -> bool:
    if isinstance(rule, dict):
        return all(map(_is_plain, rule.values()))
    return isinstance(rule, str) and bool(_REGISTRY_SPEC.fullmatch(rule))


async def _resolve(manifests: dict[str, Manifest]) -> Graph:
    """Lock our own copies of the manifests, which hold no scripts and stand beside no .npmrc."""
    npm = locate("npm", "resolve a package that has no package-lock.json")
    overrides, refused = manifests[""].overrides, set()
    with scratch() as folder:
        while not (outcome := await _lock(npm, folder, manifests)).ok:
            cause = _cause(outcome)
            found = _REFUSED.search(cause)
            if not found or found[1] in refused:
                raise AuditError(f"npm could not resolve the dependencies: {one_line(public(cause))}")
            refused.add(found[1])
            overrides[found[1]] = f"file:{folder / _PLACEHOLDER}"
        graph = NpmLock(Folder(folder, folder), "package-lock.json").graph()
    for node in graph.nodes():
        node.needs = {other: dev for other, dev in node.needs.items() if other.package.name != _PLACEHOLDER}
    graph.gaps |= {Gap(name, UNFETCHED) for name in refused}
    graph.afresh = True
    return graph


async def _lock(npm: str, folder: Path, manifests: dict[str, Manifest]) -> Outcome:
    for path, manifest in {_PLACEHOLDER: Manifest(), **manifests}.items():
        (folder / path).mkdir(parents=True, exist_ok=True)
        (folder / path / "package.json").write_bytes(msgspec.json.encode(manifest))
    temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder))  # Node leaves a cache there.
    return await run(npm, *_ARGUMENTS, folder=folder, env=os.environ | temporary)


def _cause(outcome: Outcome) -> str:
    try:
        error = msgspec.json.decode(outcome.output, type=dict[str, dict[str, Any]])["error"]
        return f"{error['summary'].rstrip('.')}. {error['detail']}"
    except (msgspec.DecodeError, KeyError):
        return outcome.errors
