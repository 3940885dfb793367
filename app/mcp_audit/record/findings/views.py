"""Findings and baselines as the API, the command line and the viewers show them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Side = Literal["server", "client"]


class Finding(Struct):
    """One fault, however often it came. `at` and the ids are those of its latest occurrence that the filter picks."""

    id: int
    kind: str
    rule: str
    side: Side
    server: str
    tool: str | None
    message: str
    count: int
    first_at: datetime
    at: datetime
    frame_id: int | None
    """Null for open drift whose frames have all been removed."""
    call_id: int | None
    session_id: str | None
    accepted: bool
    """This version became the baseline."""
    dismissed: bool
    """A risk that a person dismissed, or drift that had been undone or replaced when the tools were accepted."""
    diff: list[str]
    """For drift: each path that changed, then its old value after `- ` and its new one after `+ `.

    For a risk: where the evidence stands, then its text after `+ `. For lint: the places in the definition.
    """


class Drift(Struct):
    rule: str
    tool: str | None
    message: str
    diff: list[str]


class Baseline(Struct):
    server: str
    set_at: datetime | None
    """When the first tool list was seen."""
    accepted_at: datetime | None
    tools: list[str]
    changes: list[Drift]
    """How the server, as it was last seen, differs from its baseline."""
    superseded: list[Drift]
    """Open drift that the server has since undone or replaced. Accepting dismisses it."""
    open_findings: int
    """Drift that is not accepted, including changes that the server has since undone."""
    digest: str
    """Stands for `changes` and `superseded`. Pass it when accepting, so that nothing unseen is accepted."""
