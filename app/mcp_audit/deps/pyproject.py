"""What pyproject.toml declares."""

from typing import Any

import msgspec

from mcp_audit.deps.folder import Folder
from mcp_audit.deps.graph import UNFETCHED, Gap, Package, canonical
from mcp_audit.deps.requirements import Requirements

# Extras that by convention hold tools for working on a project. Users may install any other.
DEV_EXTRAS = frozenset({"dev", "develop", "development", "test", "tests", "testing", "lint", "doc", "docs", "typing"})


class _Project(msgspec.Struct, rename="kebab"):
    name: str = ""
    version: str = ""
    requires_python: str = ""
    dynamic: list[str] = []
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _Uv(msgspec.Struct, rename="kebab"):
    dev_dependencies: list[str] = []
    sources: dict[str, Any] = {}


class _Tools(msgspec.Struct):
    uv: _Uv = msgspec.field(default_factory=_Uv)
    poetry: dict[str, Any] = {}


class Pyproject(msgspec.Struct, rename="kebab"):
    project: _Project = msgspec.field(default_factory=_Project)
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: _Tools = msgspec.field(default_factory=_Tools)

    @classmethod
    def of(cls, folder: Folder) -> "Pyproject":
        return folder.load("pyproject.toml", cls) if folder.has("pyproject.toml") else cls()

    def package(self) -> Package:
        name = self.project.name or str(self.tool.poetry.get("name", "project"))
        return Package(
            "PyPI", canonical("PyPI", name), self.project.version or str(self.tool.poetry.get("version", ""))
        )

    def is_static(self) -> bool:
        """Whether the dependencies can be known without running a build."""
        return bool(self.project.name) and "dependencies" not in self.project.dynamic

    def requirements(self) -> Requirements:
        found = Requirements()
        for text in self.project.dependencies:
            found.add(text, "pyproject.toml")
        for extra, texts in self.project.optional_dependencies.items():
            for text in texts:
                found.add(text, "pyproject.toml", dev=extra.lower() in DEV_EXTRAS, optional=True)
        # A table in a group includes another group, and every group is read anyway.
        grouped = [item for group in self.dependency_groups.values() for item in group if isinstance(item, str)]
        for text in self.tool.uv.dev_dependencies + grouped:
            found.add(text, "pyproject.toml", dev=True)
        found.wanted = [each for each in found.wanted if each.name != self.package().name]
        return found

    def from_registry(self) -> Requirements:
        """The requirements less those with a source of their own: PyPI's package of that name is another one."""
        found = self.requirements()
        elsewhere = {canonical("PyPI", name) for name in self.tool.uv.sources}
        found.gaps |= {Gap(each.name, UNFETCHED) for each in found.wanted if each.name in elsewhere}
        found.wanted = [each for each in found.wanted if each.name not in elsewhere]
        return found
