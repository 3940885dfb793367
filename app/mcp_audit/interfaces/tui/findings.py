"""Changed tools and broken protocol rules."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mcp_audit.base.text import printable
from mcp_audit.features import checks
from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.inspector import Inspector
from mcp_audit.interfaces.tui.layout import GAP, Block, fields, heading
from mcp_audit.interfaces.tui.listing import TableScreen
from mcp_audit.interfaces.tui.paint import Spans, Tone
from mcp_audit.interfaces.tui.reader import TextScreen
from mcp_audit.interfaces.tui.table import Column
from mcp_audit.interfaces.tui.view import Target, View, keys
from mcp_audit.record.findings.views import Finding

if TYPE_CHECKING:
    from mcp_audit.interfaces.tui.app import Viewer

_MAX_FINDINGS = 1000
_DIFF_TONES: dict[str, Tone] = {"- ": "bad", "+ ": "good"}


class Findings(TableScreen[Finding]):
    breadcrumb = item_name = "findings"
    hints = "enter details,esc back,/ filter,o session,p pause"

    _more = False

    def columns(self) -> Sequence[Column[Finding]]:
        return [
            Column("LAST SEEN", lambda row: self.clock.when(row.at), drop_order=1),
            Column("KIND", lambda row: cells.plain(row.kind, "warn" if row.kind in ("drift", "lint") else "bad")),
            Column("RULE", lambda row: cells.plain(row.rule, "strong"), drop_order=2),
            Column("SERVER", lambda row: cells.plain(row.server)),
            Column("AT FAULT", lambda row: cells.plain(row.side, "muted"), drop_order=3),
            Column("TIMES", lambda row: cells.count(row.count), right=True),
            Column("FINDING", lambda row: cells.plain(row.message), None, min_width=48),
        ]

    async def fill(self) -> None:
        page = await checks.findings(self.record, self.terms, _MAX_FINDINGS)
        self._more = page.next_cursor is not None
        self.window.load_all(page.items)

    def screen_for(self, row: Finding) -> View:
        return FindingText(self.viewer, row)

    @property
    def target(self) -> Target:
        return _evidence(row) if (row := self.window.selected) else Target()

    def summary(self) -> Spans:
        return [(f"the latest {_MAX_FINDINGS:,}; filter to see others", "muted")] if self._more else ()

    def empty_message(self) -> Sequence[Spans]:
        return [[("No findings.", "strong")], [], [("Changed tools and broken protocol rules appear here.", "muted")]]


class FindingText(TextScreen):
    BINDINGS = keys({"enter": "open"})

    hints = "enter the frame,esc back,/ search,o session,y copy"

    def __init__(self, viewer: Viewer, finding: Finding) -> None:
        super().__init__(viewer, _evidence(finding))
        self.breadcrumb = finding.rule
        about = {
            "Server": finding.server,
            "Tool": finding.tool,
            "At fault": f"the {finding.side}",
            "Seen": f"{cells.plural(finding.count, 'time')} since {finding.first_at:%Y-%m-%d %H:%M:%S} UTC",
            "Last in": finding.session_id or "traffic that has been removed",
        }
        blocks = [GAP, Block(printable(finding.message), "strong"), GAP, fields(about.items())]
        if finding.diff:
            title = "From the baseline (-) to this version (+)" if finding.kind == "drift" else "Where"
            blocks += GAP, heading(title, "key")
            blocks += map(_diff_line, finding.diff)
        if finding.kind == "drift":
            advice = (
                f"To review and accept its latest tools: mcp-audit baseline {shlex.quote(printable(finding.server))}"
            )
            blocks += GAP, Block(advice, "muted")
        self.document.blocks = blocks

    def action_open(self) -> None:
        if self.about.frame_id:
            self.viewer.push_screen(Inspector(self.viewer, self.about))


def _diff_line(line: str) -> Block:
    tone = _DIFF_TONES.get(line[:2], "strong")
    return Block(printable(line), tone, label=2, label_tone=tone)


def _evidence(finding: Finding) -> Target:
    return Target(finding.session_id, finding.call_id, finding.frame_id)
