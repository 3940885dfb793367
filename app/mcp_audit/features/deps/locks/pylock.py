"""pylock.toml, the standard lock of PEP 751."""

import re
from typing import Any

import msgspec

from mcp_audit.features.deps.folder import Folder, broken
from mcp_audit.features.deps.graph import Graph
from mcp_audit.features.deps.locks.python import Locked, build, parse_needs
from mcp_audit.features.deps.markers import Target

_GROUP = re.compile(r"""["']([^"']+)["']\s+in\s+(dependency_groups|extras)""")
_PLATFORM = re.compile("platform|os_name|implementation")


class _PylockReference(msgspec.Struct):
    name: str = ""


class _PdmExtension(msgspec.Struct):
    dependencies: list[str] = []


class _ToolExtensions(msgspec.Struct):
    pdm: _PdmExtension = msgspec.field(default_factory=_PdmExtension)


class _PylockEntry(msgspec.Struct):
    name: str
    version: str = ""
    marker: str = ""
    dependencies: list[_PylockReference] = []
    vcs: Any = None
    archive: Any = None
    directory: dict[str, Any] = {}
    tool: _ToolExtensions = msgspec.field(default_factory=_ToolExtensions)


class _PylockFile(msgspec.Struct, rename="kebab"):
    lock_version: str
    created_by: str = ""
    requires_python: str = ""
    environments: list[str] = []
    default_groups: list[str] = []
    packages: list[_PylockEntry] = []


def read(folder: Folder, name: str) -> Graph:
    lock = folder.load(name, _PylockFile)
    if lock.lock_version.partition(".")[0] != "1":
        raise broken(name, f"its lock-version is {lock.lock_version}, and only version 1 is read")
    locked = [
        Locked(
            entry.name,
            entry.version,
            needs=parse_needs(entry.tool.pdm.dependencies, name) + [(each.name, None) for each in entry.dependencies],
            dev=_is_dev(entry.marker, lock.default_groups),
            from_registry=not (entry.vcs or entry.archive),
            path=str(entry.directory.get("path", "")),
        )
        for entry in lock.packages
    ]
    # pip locks for the machine that it runs on, and does not say so.
    is_limited = lock.created_by == "pip" or any(map(_PLATFORM.search, lock.environments))
    return build(folder, name, "", locked, target=Target(lock.requires_python, not is_limited))


def _is_dev(marker: str, default_groups: list[str]) -> bool:
    """Whether only groups that are not installed by default select a package."""
    selectors = _GROUP.findall(marker)
    return bool(selectors) and all(kind != "extras" and name not in default_groups for name, kind in selectors)
