"""What `check` reports."""

from msgspec import Struct

MOST_PROBLEMS = 100
"""For each gate."""


class GateProblem(Struct):
    rule: str
    message: str
    server: str | None = None
    tool: str | None = None
    side: str | None = None
    count: int = 1
    call_id: int | None = None
    session_id: str | None = None
    frame_id: int | None = None
    """The ids are those of the latest occurrence."""
    diff: list[str] = []
    in_file: bool = False
    """The ids are not the record's, but those that `view` shows for the files that were checked."""


class Gate(Struct):
    name: str
    problems: list[GateProblem]
    more: bool = False
    """Whether there are more than those listed."""

    def __post_init__(self) -> None:
        self.more = self.more or len(self.problems) > MOST_PROBLEMS
        self.problems = self.problems[:MOST_PROBLEMS]


class CheckReport(Struct):
    passed: bool
    filter: str
    calls: int
    gates: list[Gate]
    notes: list[str]
    baseline: str | None
    """The path of the baseline file."""
