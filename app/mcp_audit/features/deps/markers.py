"""Whether a lock must hold a dependency that has an environment marker."""

import re
from typing import NamedTuple

from packaging.markers import InvalidMarker, Marker, UndefinedComparison

from mcp_audit.features.deps.graph import Package
from mcp_audit.features.deps.pyproject import Direct
from mcp_audit.features.deps.specifiers import allows

_COMPARISON = re.compile(r'(?:\w+|"[^"]*") (?:[<>=!~]+|in|not in) (?:\w+|"[^"]*")')
_TRUE, _FALSE = 'python_version >= "0"', 'python_version < "0"'
_PYTHONS = ["2.7.18", *(f"3.{minor}.{patch}" for minor in range(30) for patch in (0, 99))]


class Target(NamedTuple):
    """What a lock was made for."""

    python: str = ""
    """A range. It defaults to the project's."""
    all_platforms: bool = True

    def may_need(self, dependency: Direct) -> bool:
        return any(self._applies(dependency, _TRUE))

    def must_hold(self, dependency: Direct) -> bool:
        """A lock for one platform may leave out what only another needs."""
        return self.all_platforms or all(self._applies(dependency, _FALSE))

    def _applies(self, dependency: Direct, otherwise: str) -> list[bool]:
        """For each Python. `otherwise` stands for the comparisons that are about something else, such as the system."""
        named = re.findall(r"\d+\.\d+\.\d+", f"{self.python} {dependency.python} {dependency.marker}")
        pythons = [each for each in _PYTHONS + named if _is_within(each, self.python)]
        if not pythons:  # The range is too narrow to hold any that we try.
            return [True]
        try:
            text = str(Marker(dependency.marker or _TRUE))
            marker = Marker(_COMPARISON.sub(lambda found: found[0] if _is_of_python(found[0]) else otherwise, text))
            return [
                _is_within(each, dependency.python)
                and marker.evaluate({"python_full_version": each, "python_version": each.rpartition(".")[0]})
                for each in pythons
            ]
        except (InvalidMarker, UndefinedComparison):
            return [True]


def _is_of_python(comparison: str) -> bool:
    return "python_version" in comparison or "python_full_version" in comparison


def _is_within(python: str, versions: str) -> bool:
    return allows(Package("PyPI", "python", python), versions) is not False
