"""pdm.lock."""

import msgspec

from mcp_audit.features.deps.folder import Folder
from mcp_audit.features.deps.graph import Graph
from mcp_audit.features.deps.locks.python import Locked, build, parse_needs
from mcp_audit.features.deps.markers import Target


class _PdmEntry(msgspec.Struct):
    """A package is listed again for each set of extras with which it is needed."""

    name: str
    version: str = ""
    groups: list[str] = []
    dependencies: list[str] = []
    path: str = ""
    url: str = ""
    git: str = ""


class _PdmTarget(msgspec.Struct):
    requires_python: str = ""
    platform: str = ""
    implementation: str = ""


class _PdmMetadata(msgspec.Struct):
    targets: list[_PdmTarget] = []


class _PdmFile(msgspec.Struct):
    metadata: _PdmMetadata
    package: list[_PdmEntry] = []


def read(folder: Folder, name: str) -> Graph:
    lock = folder.load(name, _PdmFile)
    locked = [
        Locked(
            entry.name,
            entry.version,
            needs=parse_needs(entry.dependencies, name),
            dev=False if "default" in entry.groups else None,  # Another group may be an extra for run time.
            from_registry=not (entry.path or entry.url or entry.git),
            path=entry.path,
        )
        for entry in lock.package
    ]
    python = "||".join(each.requires_python for each in lock.metadata.targets)
    is_limited = any(each.platform or each.implementation for each in lock.metadata.targets)
    return build(folder, name, "pdm", locked, target=Target(python, not is_limited))
