"""Checks the whole record against its chains, as it stands at one moment."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, func, select

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.record.evidence import (
    entries,
    frame_checks,
    keys,
    links,
    name_checks,
    row_checks,
    schema_checks,
    workers,
)
from mcp_audit.record.evidence.keys import Signer, Statement
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.report import ChainWalk, Trust, VerificationReport, rewritten
from mcp_audit.record.evidence.seal import Link
from mcp_audit.record.store import health
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.sql import Condition

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

Progress = Callable[[int, int], object]
"""Told how much is done, and of how much."""


def own_key(settings: Settings) -> Signer | None:
    return Signer(settings) if (settings.home / keys.PRIVATE).exists() else None


def local_trust(settings: Settings) -> Trust:
    own = own_key(settings)
    return Trust(own=own, sole=own is not None and settings.db is None)


async def verify(
    record: "OpenRecord", trust: Trust | None = None, progress: Progress | None = None, forked: Executor | None = None
) -> VerificationReport:
    """`forked` is what `workers.fork` gave. Without it, workers are spawned if the record is large enough."""
    known = trust or local_trust(record.settings)

    def run(connection: Connection) -> VerificationReport:
        if (report := schema_checks.check(connection)).ok:
            with frame_checks.reporting_bad_utf8(report, 0, "A row holds text that is not UTF-8."):
                _Verification(connection, known, report).run(state.database(record.settings), progress, forked)
        return report

    return await record.database.read(run)


async def checkpoint(record: "OpenRecord") -> list[Statement]:
    """The signed head of each node's chain."""
    heads, own = list((await record.database.read(keys.heads)).values()), own_key(record.settings)
    if not heads:
        raise AuditError("The record has no chain yet. Record some traffic first, with chain.enabled left on.")
    good = [head for head in heads if head and head.is_valid("head")]
    if good != heads or any(own and head.node == own.node and not own.owns(head) for head in good):
        raise AuditError("The head of the chain is not properly signed. Find out why with: mcp-audit verify")
    return good


class _Verification:
    def __init__(self, connection: Connection, trust: Trust, report: VerificationReport) -> None:
        self._connection, self._report = connection, report
        self._start = entries.start(connection)
        self._covered = self._start.after
        self._checkpoints = trust.valid_checkpoints(self._report)
        self._heads = {node: head for node, head in keys.heads(connection).items() if head}
        self._walks: dict[int, ChainWalk] = {}
        self._headless = set[int]()
        for node, head in self._heads.items():
            trust.check_key(head, self._report)
            self._walks[node] = ChainWalk(self._report, head, self._checkpoints, *self._start.of(node))

    def run(self, place: Path | str, progress: Progress | None, forked: Executor | None) -> None:
        report, connection, first = self._report, self._connection, self._start.after
        last = max(mark(connection, "frame"), first)
        self._report_unlinked(frames.c.id <= first)
        with workers.pool_for(last - first, forked) as pool:
            checker = workers.Checker(connection, place, pool)
            wait_for_rows, wait_for_names = checker.start(row_checks.check), checker.start(name_checks.check)
            for window, found in checker.check_frames(links.windows(self._links(), 2 * links.WINDOW)):
                report.include(found)
                self._follow_links(window)
                if progress:
                    progress(self._covered - first, last - first)
            self._check_gap(last + 1)
            self._report_unlinked(frames.c.id > self._covered)
            self._check_heads()
            report.include(wait_for_rows())
            if report.ok:  # Or a name that was written into a row would be reported twice.
                report.include(wait_for_names())
        report.sessions = connection.scalar(select(func.count()).select_from(sessions)) or 0
        report.calls = connection.scalar(select(func.count()).select_from(calls)) or 0
        report.removed += first
        report.set_aside = health.count_set_aside(connection)
        if report.set_aside:
            report.warnings.append(health.set_aside_notice(report.set_aside))
        if entries.erasure_unfinished(connection):
            report.warnings.append(
                "An erasure or a redaction is under way, or was interrupted. To finish it, run the same command again."
            )

    def _links(self) -> Iterator[Link]:
        for link in links.read(self._connection):
            if links.well_formed(link):
                yield link
            else:
                self._report.add(Fault(link.first_frame, f"The link at frame {link.first_frame} was changed."))

    def _follow_links(self, window: list[Link]) -> None:
        for link in window:
            self._check_gap(link.first_frame)
            self._covered = max(self._covered, link.last_frame)
            if walk := self._walks.get(link.node_id):
                walk.step(link)
                if link.signed is not None:
                    walk.check_signature(link)
            elif link.node_id not in self._headless:
                self._headless.add(link.node_id)
                self._report.add(
                    Fault(link.first_frame, f"The chain from frame {link.first_frame} has no signed head.")
                )

    def _check_gap(self, following: int) -> None:
        """The links of all nodes together cover every id that was handed out."""
        first, last = self._covered + 1, following - 1
        if first > last:
            return
        if not self._report_unlinked(frames.c.id.between(first, last)):
            self._report.add(Fault(first, f"{_span(first, last)} removed, with no entry to account for that."))
        self._covered = last
        for walk in self._walks.values():
            walk.explained = True

    def _report_unlinked(self, where: Condition) -> bool:
        first, last = self._connection.execute(select(func.min(frames.c.id), func.max(frames.c.id)).where(where)).one()
        if first is not None:
            problem = f"{_span(first, last)} inserted, or recorded with the chain turned off: no link covers that."
            self._report.add(Fault(first, problem))
        return first is not None

    def _check_heads(self) -> None:
        report = self._report
        for node, walk in self._walks.items():
            head = self._heads[node]
            walk.compare(head, head.is_valid("head"))
            for each in (each for awaited in walk.awaited.values() for each in awaited):
                if each.frame < self._start.of(node)[0]:
                    report.warnings.append(
                        f"The checkpoint at frame {each.frame} proves nothing now: all that it covered is pruned."
                    )
                elif each.frame > walk.frame:
                    problem = (
                        f"The chain of node {head.node} ends at frame {walk.frame}, but reached frame {each.frame}"
                    )
                    report.add(Fault(walk.frame + 1, f"{problem} in the checkpoint. Its tail was cut."))
                else:
                    report.add(rewritten(each))
        del report.warnings[len(self._walks) + 3 :]
        for name in {each.node for each in self._checkpoints} - {head.node for head in self._heads.values()}:
            report.add(Fault(0, f"The record has no chain of node {name}, as the checkpoint has. It was replaced."))
        report.nodes = len(self._heads)
        report.signed_at = max((head.signed_at for head in self._heads.values()), default=None)


def _span(first: int, last: int) -> str:
    return f"Frame {first} was" if first == last else f"Frames {first} to {last} were"
