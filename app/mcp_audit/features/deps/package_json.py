"""package.json, and the workspaces that it or pnpm-workspace.yaml lists."""

import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from mcp_audit.features.deps.folder import Folder, broken
from mcp_audit.features.deps.graph import Edge
from mcp_audit.features.deps.syntax import parse_yaml


class Manifest(msgspec.Struct, rename="camel", omit_defaults=True):
    """The fields of package.json that decide what is installed. An entry of a lock has the same."""

    name: str = ""
    version: str = ""
    private: Any = None
    publish_config: Any = None
    dependencies: dict[str, str] = {}
    dev_dependencies: dict[str, str] = {}
    optional_dependencies: dict[str, str] = {}
    peer_dependencies: dict[str, str] = {}
    peer_dependencies_meta: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    workspaces: Any = None  # npm copies it into the lock unchecked, from dependencies too.

    def __post_init__(self) -> None:
        """A package with restricted access is private. `publishConfig` is then dropped, so that npm never gets it."""
        config, self.publish_config = self.publish_config, None
        if isinstance(config, dict) and config.get("access") == "restricted":
            self.private = True

    @classmethod
    def of(cls, folder: Folder, member: str = "") -> "Manifest | None":
        name = posixpath.join(member, "package.json")
        return folder.load(name, cls) if not member.startswith(("..", "/")) and folder.has(name) else None

    def patterns(self) -> list[str]:
        listed = self.workspaces.get("packages") if isinstance(self.workspaces, dict) else self.workspaces
        return [posixpath.normpath(str(pattern)) for pattern in listed] if isinstance(listed, list) else []

    def runtime(self) -> dict[str, str]:
        return self.peer_dependencies | self.dependencies | self.optional_dependencies

    def declared(self) -> dict[str, str]:
        return self.runtime() | self.dev_dependencies

    def edges(self, dev: bool = True) -> dict[str, Edge]:
        runtime = self.runtime()
        return {name: Edge(name not in runtime, spec) for name, spec in (self.declared() if dev else runtime).items()}

    def requires(self, name: str) -> bool:
        """Whether a lock must hold this dependency."""
        return name not in self.optional_dependencies and (name in self.dependencies or name in self.dev_dependencies)


class PnpmWorkspace(msgspec.Struct):
    packages: Any = None
    overrides: dict[str, Any] = {}
    catalog: dict[str, str] = {}
    catalogs: dict[str, dict[str, str]] = {}

    @classmethod
    def of(cls, folder: Folder) -> "PnpmWorkspace":
        name = "pnpm-workspace.yaml"
        return folder.load(name, cls, parse_yaml) if folder.has(name) else cls()

    def expand(self, name: str, spec: str) -> str:
        """The range that a `catalog:` specifier stands for. Any other is returned as it is."""
        if not spec.startswith("catalog:"):
            return spec
        catalogs = {"default": self.catalog} | self.catalogs
        return catalogs.get(spec.removeprefix("catalog:") or "default", {}).get(name, spec)


def overrides(folder: Folder) -> list[tuple[str, str]]:
    """The name and range of each override, in the fields of any package manager."""
    root = folder.load("package.json", dict[str, Any]) if folder.has("package.json") else {}
    pnpm = root["pnpm"].get("overrides") if isinstance(root.get("pnpm"), dict) else None
    tables = root.get("overrides"), root.get("resolutions"), pnpm, PnpmWorkspace.of(folder).overrides
    return [rule for table in tables for rule in _override_rules("", table)]


def _override_rules(selector: str, rule: object) -> Iterator[tuple[str, str]]:
    if isinstance(rule, dict):
        for key, nested in rule.items():
            yield from _override_rules(selector if key == "." else key, nested)
    elif isinstance(rule, str):
        # pnpm writes `PARENT>NAME@RANGE`, and Yarn `PARENT/NAME@RANGE`.
        names = re.findall(r"(?:^|/|(?<=[^ |@])>)((?:@[^/@]+/)?[^/@>]+)", selector)
        yield from ((name, rule) for name in names[-1:])


def workspace_manifests(folder: Folder) -> dict[str, Manifest]:
    """The root's manifest and those of its workspaces, by their folders."""
    root = Manifest.of(folder) or Manifest()
    root.workspaces = PnpmWorkspace.of(folder).packages or root.workspaces
    manifests = {"": root}
    excluded = [posixpath.normpath(pattern[1:]) for pattern in root.patterns() if pattern.startswith("!")]
    for pattern in (each for listed in root.patterns() for each in _expand_braces(listed)):
        if ".." in pattern.split("/") or Path(pattern).anchor or re.search(r"[^/]\*\*|\*\*[^/]|[\\{]", pattern):
            raise broken("package.json", f"the workspace pattern '{pattern}' is not a plain one inside the project")
        for found in sorted(folder.path.glob(f"{pattern}/package.json")):
            path = found.parent.relative_to(folder.path).as_posix()
            is_excluded = "node_modules" in path.split("/") or any(fnmatchcase(path, each) for each in excluded)
            if path != "." and not is_excluded:
                manifests[path] = folder.load(f"{path}/package.json", Manifest)
                manifests[path].workspaces = []
    root.workspaces = list(manifests)[1:]
    return manifests


def _expand_braces(pattern: str) -> list[str]:
    found = re.fullmatch(r"([^{]*)\{([^{}]*)\}(.*)", pattern)
    return [found[1] + choice + found[3] for choice in found[2].split(",")] if found else [pattern]


def split_name(text: str) -> tuple[str, str]:
    """Split `NAME@REST`, where the name may have a scope and the rest may hold another `@`."""
    name, _, rest = text[1:].partition("@")
    return text[:1] + name, rest
