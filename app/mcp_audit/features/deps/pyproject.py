"""What pyproject.toml declares."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from mcp_audit.features.deps.folder import Folder
from mcp_audit.features.deps.graph import NOT_FETCHED, Edge, Gap, Node, Package, canonical
from mcp_audit.features.deps.requirements import Requirements

# Extras that by convention hold tools for working on a project. Users may install any other.
DEV_EXTRAS = frozenset({"dev", "develop", "development", "test", "tests", "testing", "lint", "doc", "docs", "typing"})


class Direct(NamedTuple):
    """A dependency that the project declares."""

    name: str
    edge: Edge
    marker: str = ""
    python: str = ""  # Poetry's shorthand for a marker on Python's version.

    def is_conditional(self) -> bool:
        return bool(self.marker or self.python)


def table_range(value: object) -> str | None:
    """The range of a dependency in a table of Poetry's or Pipenv's, where it is a string or a table with `version`."""
    value = value.get("version") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


def is_plain(value: object) -> bool:
    """Whether a dependency in such a table has only a range, so that a command can write it again."""
    return isinstance(value, str) or (isinstance(value, dict) and value.keys() == {"version"})


class _Project(msgspec.Struct, rename="kebab"):
    name: str = ""
    version: str = ""
    requires_python: str = ""
    classifiers: list[str] = []
    dynamic: list[str] = []
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _Uv(msgspec.Struct, rename="kebab"):
    package: bool = True
    dev_dependencies: list[str] = []
    override_dependencies: list[Any] = []
    sources: dict[str, Any] = {}
    workspace: dict[str, list[str]] = {}


class _PoetryGroup(msgspec.Struct):
    dependencies: dict[str, Any] = {}


class _Poetry(msgspec.Struct, rename="kebab"):
    name: str = ""
    version: str = ""
    package_mode: bool = True
    classifiers: list[str] = []
    dependencies: dict[str, Any] = {}
    dev_dependencies: dict[str, Any] = {}
    group: dict[str, _PoetryGroup] = {}

    def direct(self) -> Iterator[Direct]:
        tables = [("main", self.dependencies), ("dev", self.dev_dependencies)]
        for group, table in tables + [(name, each.dependencies) for name, each in self.group.items()]:
            for name, value in table.items():
                if name != "python":
                    edge = Edge(group != "main", table_range(value), "" if group == "main" else group)
                    edge = edge._replace(edit_in="" if is_plain(value) else "pyproject.toml")
                    fields = value if isinstance(value, dict) else {}
                    yield Direct(
                        canonical("PyPI", name), edge, *(str(fields.get(key, "")) for key in ("markers", "python"))
                    )


class _Pdm(msgspec.Struct, rename="kebab"):
    distribution: bool = True
    dev_dependencies: dict[str, list[str]] = {}
    resolution: dict[str, Any] = {}


class _ToolTables(msgspec.Struct):
    uv: _Uv = msgspec.field(default_factory=_Uv)
    pdm: _Pdm = msgspec.field(default_factory=_Pdm)
    poetry: _Poetry | None = None


class Pyproject(msgspec.Struct, rename="kebab"):
    project: _Project = msgspec.field(default_factory=_Project)
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: _ToolTables = msgspec.field(default_factory=_ToolTables)

    @classmethod
    def of(cls, folder: Folder) -> "Pyproject":
        return folder.load("pyproject.toml", cls) if folder.has("pyproject.toml") else cls()

    def package(self) -> Package:
        poetry = self.tool.poetry or _Poetry()
        name = self.project.name or poetry.name or "project"
        return Package("PyPI", canonical("PyPI", name), self.project.version or poetry.version)

    def node(self) -> Node:
        return Node(self.package(), own=True, local=self.is_private())

    def is_private(self) -> bool:
        poetry = self.tool.poetry or _Poetry()
        classifiers = self.project.classifiers + poetry.classifiers
        is_package = poetry.package_mode and self.tool.uv.package and self.tool.pdm.distribution
        return not is_package or any(each.startswith("Private ::") for each in classifiers)

    def python(self) -> str:
        """The range of Python versions that the project supports."""
        return table_range((self.tool.poetry or _Poetry()).dependencies.get("python")) or self.project.requires_python

    def is_static(self) -> bool:
        """Whether the dependencies can be known without running a build."""
        return bool(self.project.name) and "dependencies" not in self.project.dynamic

    def requirements(self) -> Requirements:
        found = Requirements()
        for text in self.project.dependencies:
            found.add(text, "pyproject.toml")
        for extra, texts in self.project.optional_dependencies.items():
            for text in texts:
                found.add(text, "pyproject.toml", dev=extra.lower() in DEV_EXTRAS, optional=True).extra = extra
        groups: list[tuple[str, Sequence[object]]] = [
            ("dev", self.tool.uv.dev_dependencies),
            *self.tool.pdm.dev_dependencies.items(),
        ]
        groups += self.dependency_groups.items()
        for group, items in groups:
            for item in items:
                # A table includes another group, which is read anyway. PDM writes a local folder with `-e`.
                if isinstance(item, str) and not item.startswith("-e"):
                    found.add(item, "pyproject.toml", dev=True).group = group
        found.wanted = [each for each in found.wanted if each.name != self.package().name]
        return found

    def direct(self) -> list[Direct]:
        """The dependencies in the standard tables and in Poetry's."""
        standard = [
            Direct(each.name, each.edge(), str(each.requirement.marker or "")) for each in self.requirements().wanted
        ]
        found = [*standard, *(self.tool.poetry.direct() if self.tool.poetry else ())]
        counts = Counter(each.name for each in found)  # A command changes only one of several declarations.
        return [
            each._replace(edge=each.edge._replace(edit_in="pyproject.toml")) if counts[each.name] > 1 else each
            for each in found
        ]

    def overridden(self) -> set[str]:
        """The packages that may be locked outside their declared ranges."""
        texts = [*self.tool.uv.override_dependencies, *self.tool.pdm.resolution.get("overrides", ())]
        return {canonical("PyPI", found[0]) for text in texts if (found := re.match(r"[\w.-]+", str(text)))}

    def from_registry(self) -> Requirements:
        """The requirements without those in `tool.uv.sources`, whose names mean other packages on PyPI."""
        found = self.requirements()
        elsewhere = {canonical("PyPI", name) for name in self.tool.uv.sources}
        found.gaps |= {Gap(each.name, NOT_FETCHED) for each in found.wanted if each.name in elsewhere}
        found.wanted = [each for each in found.wanted if each.name not in elsewhere]
        return found
