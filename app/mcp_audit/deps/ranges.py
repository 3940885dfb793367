"""Which versions advisories affect."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import packaging.version
import semver

from mcp_audit.deps.advisories import Affected, Range
from mcp_audit.deps.graph import Package


@lru_cache(maxsize=1 << 16)
def ordered(ecosystem: str, version: str) -> Any:
    """A version that compares by its ecosystem's rules, or None if it does not follow them."""
    try:
        if ecosystem == "PyPI":  # `2.1+cpu` is a build of release 2.1.
            return packaging.version.Version(version.partition("+")[0])
        return semver.Version.parse(version.lstrip("v="), optional_minor_and_patch=True)
    except ValueError:
        return None


class Point(NamedTuple):
    """A place on the line of versions: just before or just after one, or at either end of the line."""

    place: tuple[Any, ...]
    version: str = ""
    after: bool = False

    @classmethod
    def at(cls, ecosystem: str, version: str, after: bool = False) -> "Point":
        return cls((1, ordered(ecosystem, version), after), version, after)


_FIRST, _LAST = Point((0,)), Point((2,))


class Span(NamedTuple):
    start: Point
    end: Point

    def holds(self, point: Point) -> bool:
        return self.start.place <= point.place < self.end.place

    def __str__(self) -> str:
        if self.end.after and self.start.version == self.end.version:
            return f"={self.start.version}"
        lower = self.start.version and f">={self.start.version}"
        upper = self.end.version and f"{'<=' if self.end.after else '<'}{self.end.version}"
        return f"{lower} {upper}".strip() or "*"


class Versions:
    """The union of what several records say about one package."""

    def __init__(self, ecosystem: str, entries: Iterable[Affected]) -> None:
        self._ecosystem = ecosystem
        self.doubtful = False  # A range could not be ordered, and no list of versions makes up for it.
        spans: list[Span] = []
        listed: set[str] = set()
        for entry in entries:
            listed.update(entry.versions or ())
            for each in entry.ranges or ():
                if each.type not in ("SEMVER", "ECOSYSTEM"):
                    continue
                if all(ordered(ecosystem, version) is not None for event in each.events for version in event.values()):
                    spans += _spans(ecosystem, each)
                elif not entry.versions:
                    self.doubtful = True
        points = (Point.at(ecosystem, version) for version in sorted(listed) if ordered(ecosystem, version) is not None)
        spans += [Span(point, Point.at(ecosystem, point.version, after=True)) for point in points]
        self.spans = _merge(spans)

    def around(self, package: Package) -> Span | None:
        point = Point.at(self._ecosystem, package.version)
        return next((span for span in self.spans if span.holds(point)), None)

    def fix(self, package: Package) -> str | None:
        """The first later version that a record names as fixed and none says is affected."""
        span = self.around(package)
        return span.end.version if span and span.end.version and not span.end.after else None


def _spans(ecosystem: str, source: Range) -> Iterator[Span]:
    """Pair starts and ends in the order of their versions. Events come in any order, and real spans overlap."""
    starts: list[Point] = []
    spare: list[Point] = []  # Starts inside a span that has ended. Each waits for an end that has no other.
    for point, kind in sorted(_events(ecosystem, source), key=lambda event: (event[0].place, event[1] != "introduced")):
        if kind == "introduced":
            starts.append(point)
        elif starts:
            if starts[0].place < point.place:
                yield Span(starts[0], point)
            spare = [start for start in starts[1:] if start.place < point.place]
            starts = [start for start in starts[1:] if start.place == point.place]
        elif spare:
            yield Span(spare.pop(0), point)
    if starts:
        yield Span(starts[0], _LAST)


def _events(ecosystem: str, source: Range) -> Iterator[tuple[Point, str]]:
    for event in source.events:
        for kind, version in event.items():
            if (kind, version) == ("introduced", "0"):
                yield _FIRST, kind
            elif kind in ("introduced", "fixed", "last_affected"):
                yield Point.at(ecosystem, version, after=kind == "last_affected"), kind


def _merge(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start.place):
        if not merged or span.start.place > merged[-1].end.place:
            merged.append(span)
        elif span.end.place > merged[-1].end.place:
            merged[-1] = Span(merged[-1].start, span.end)
    return merged
