"""Collects a batch's findings. A repeat adds only an occurrence, and variations past a limit share one finding."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, select

from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.protocol.rows import IMPORTED
from mcp_audit.record.findings.rules.across_servers import NOTE
from mcp_audit.record.findings.rules.registry import RULES
from mcp_audit.record.findings.views import Side
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema.checks import findings, occurrences

MOST_PER_TOOL, MOST_PER_FRAME, MOST_PER_SERVER = 10, 100, 1000
SENDER: dict[str | None, Side] = {"c2s": "client", "s2c": "server"}
RECEIVER: dict[str | None, Side] = {"c2s": "server", "s2c": "client"}
OVERFLOW_MESSAGE = "This holds for more tools than are listed one by one."


class FindingRow(Struct):
    """Fields stand in the order of the table's columns."""

    id: int
    server: str
    kind: str
    rule: str
    side: Side
    tool: str | None
    message: str
    before: str | None = None
    before_frame_id: int | None = None
    after: str | None = None
    after_frame_id: int | None = None
    accepted_at: int | None = None
    dismissed: bool | None = None


class _OpenFindings:
    """A server's findings of one kind that name a tool, and are not accepted."""

    def __init__(self, tools: dict[int, str | None]) -> None:
        self.ids, self.per_tool = set(tools), Counter(tools.values())


class FindingWriter:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str], _OpenFindings] = {}

    def begin(self, connection: Connection, batch: Batch) -> None:
        self._connection, self._batch = connection, batch
        self._rows: dict[int, FindingRow] = {}
        self._ids: dict[tuple[object, ...], int] = {}
        self._occurrences: set[tuple[int, int]] = set()
        self._per_frame = Counter[tuple[int, str]]()

    def report(
        self,
        seen: ParsedFrame,
        rule: str,
        message: str,
        *,
        side: Side | None = None,
        tool: str | None = None,
        frame_id: int | None = None,
    ) -> None:
        """`side` defaults to the frame's sender. `message` must quote no payload, so that repeats share one finding."""
        server, side, kind = seen.session.server, side or SENDER[seen.frame.direction], RULES[rule].kind
        quota = rule if rule == NOTE else kind  # Notes must not crowd out the risks that fail a gate.
        if tool and self.is_full(seen, quota):
            tool, message = None, OVERFLOW_MESSAGE
        if (finding_id := self._ids.get(key := (server, rule, side, tool, message))) is None:
            row = FindingRow(_finding_id(*key), server, kind, rule, side, tool, message)
            if tool:
                finding_id, _ = self._add_within_limits(row, 0)
            else:
                finding_id = self._rows.setdefault(row.id, row).id
            self._ids[key] = finding_id
        if tool:
            self._per_frame[seen.frame.id, quota] += 1
        self._occurrences.add((frame_id or seen.frame.id, finding_id))
        if seen.session.identity != IMPORTED:  # Alerts are built on the metrics.
            self._batch.counts["findings", (server, kind)] += 1

    def drift(self, seen: ParsedFrame, row: FindingRow, generation: int, variant: object) -> int:
        """Gives the finding's id. A change counts once, however often it is listed."""
        row.id = _finding_id(row.server, generation, row.rule, row.tool, variant)
        finding_id, new = self._add_within_limits(row, generation)
        self._per_frame[seen.frame.id, "drift"] += 1
        self._occurrences.add((seen.frame.id, finding_id))
        if new:
            self._batch.counts["findings", (row.server, "drift")] += 1
        return finding_id

    def is_full(self, seen: ParsedFrame, kind: str) -> bool:
        """Whether the frame has raised as many findings about single tools as it may."""
        return self._per_frame[seen.frame.id, kind] >= MOST_PER_FRAME

    def store(self) -> None:
        rows = self._rows.values()
        sql.upsert(self._connection, findings, [astuple(row) for row in rows if not _stays_dismissed(row)])
        sql.upsert(self._connection, findings, [astuple(row) for row in rows if _stays_dismissed(row)], "keep")
        sql.upsert(self._connection, occurrences, sorted(self._occurrences), "keep")

    def _add_within_limits(self, row: FindingRow, generation: int) -> tuple[int, bool]:
        """The id under which the finding is kept, and whether that is new."""
        known = self._known(row.server, row.kind)
        if row.id not in known.ids:
            shared = _finding_id(row.server, generation, row.rule, row.tool)
            if len(known.ids) >= MOST_PER_SERVER and shared not in known.ids:
                row = FindingRow(0, row.server, row.kind, row.rule, row.side, None, OVERFLOW_MESSAGE)
                row.id = _finding_id(row.server, generation, row.rule)
            elif known.per_tool[row.tool] >= MOST_PER_TOOL:
                row.id = shared
        self._rows[row.id] = row
        if new := row.id not in known.ids:
            known.ids.add(row.id)
            known.per_tool[row.tool] += 1
        return row.id, new

    def _known(self, server: str, kind: str) -> _OpenFindings:
        if (server, kind) not in self._open:
            wanted = select(findings.c.id, findings.c.tool).where(
                findings.c.server == server, findings.c.kind == kind, findings.c.accepted_at.is_(None)
            )
            if kind != "drift":
                wanted = wanted.where(findings.c.tool.is_not(None) | (findings.c.message == OVERFLOW_MESSAGE))
            self._open[server, kind] = _OpenFindings(dict(self._connection.execute(wanted).all()))
        return self._open[server, kind]


def _stays_dismissed(row: FindingRow) -> bool:
    """A risk that recurs stays dismissed, unless it is one that several share: those may be new."""
    if row.kind != "risk" or row.message == OVERFLOW_MESSAGE:
        return False
    return row.id == _finding_id(row.server, row.rule, row.side, row.tool, row.message)


def _finding_id(*parts: object) -> int:
    """An id that is the same on every indexer, and small enough for a JavaScript number."""
    return int(digest(*parts)[:13], 16)
