"""What a project depends on, in the same shape for every ecosystem."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from packaging.utils import canonicalize_name

Ecosystem = Literal["npm", "PyPI"]


def canonical(ecosystem: str, name: str) -> str:
    """The spelling under which a registry knows a name. npm tells `JSONStream` from `jsonstream`."""
    return canonicalize_name(name) if ecosystem == "PyPI" else name


class Package(NamedTuple):
    ecosystem: Ecosystem
    name: str
    version: str  # Empty where none is declared.

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name


@dataclass(eq=False, slots=True)
class Node:
    """One copy of a package. Copies of one version may have different dependencies."""

    package: Package
    own: bool = False  # Part of the audited project, so chains start here.
    alias: str = ""  # The name under which it is installed, if that is not its own.
    needs: dict["Node", bool] = field(default_factory=dict, repr=False)  # True where only development needs it.

    def __str__(self) -> str:
        return f"{self.alias}@npm:{self.package}" if self.alias else str(self.package)

    def need(self, other: "Node", dev: bool = False) -> None:
        if other is not self:
            self.needs[other] = dev and self.needs.get(other, True)


@dataclass(frozen=True, order=True)
class Gap:
    """Something that the audit could not cover."""

    name: str
    reason: str


FOREIGN = "does not come from a registry, so only the name and version that it claims were checked"
UNFETCHED = "is not declared as a release in the registry, so it was not fetched"


@dataclass
class Graph:
    roots: list[Node] = field(default_factory=list)
    strays: list[Node] = field(default_factory=list)  # Locked, though nothing is known to need them.
    gaps: set[Gap] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)  # The subfolders whose projects are included.
    afresh: bool = False

    def absorb(self, other: "Graph") -> None:
        self.roots += other.roots
        self.strays += other.strays
        self.gaps |= other.gaps
        self.notes += other.notes
        self.folders |= other.folders
        self.afresh |= other.afresh

    def keep(self, locked: Iterable[Node]) -> None:
        """Audit these too, even those that no chain leads to."""
        reached = set(self.nodes())
        self.strays += [node for node in locked if node not in reached]

    def nodes(self, dev: bool = True) -> list[Node]:
        """Every node, or without `dev` those that are needed at run time."""
        found = list(dict.fromkeys(self.roots + self.strays))
        seen = set(found)
        for node in found:
            for other, only_dev in node.needs.items():
                if other not in seen and (dev or not only_dev):
                    seen.add(other)
                    found.append(other)
        return found
