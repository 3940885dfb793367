"""Calls of all sessions, one a row."""

from collections.abc import Sequence

from mcp_audit.base import text
from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.listing import TableScreen
from mcp_audit.interfaces.tui.paint import Spans
from mcp_audit.interfaces.tui.pending import PENDING
from mcp_audit.interfaces.tui.table import Column
from mcp_audit.interfaces.tui.view import Target
from mcp_audit.interfaces.tui.window import Edge
from mcp_audit.record.search import matches
from mcp_audit.record.store.queries import cursor_of
from mcp_audit.record.store.views import Call, Page


class Calls(TableScreen[Call]):
    breadcrumb = item_name = "calls"
    follows: Edge | None = "top"
    hints = "enter inspect,esc back,/ filter,o session,p pause,f follow,s tools,y copy,e export,r replay"
    newest_first = True

    def columns(self) -> Sequence[Column[Call]]:
        return [
            Column("ID", lambda row: cells.plain(row.id, "key"), right=True, drop_order=2),
            Column("STARTED", lambda row: self.clock.when(row.started_at)),
            Column("SESSION", lambda row: cells.plain(row.session_id, "key")),
            Column("SERVER", lambda row: cells.plain(row.server)),
            Column("CALLER", lambda row: cells.plain(row.caller), drop_order=3),
            Column("CALL", lambda row: cells.name(row.method, row.tool or row.prompt), 32),
            Column("STATUS", cells.status),
            Column("TOOK", lambda row: self.clock.took(row, row.started_at), right=True),
            Column("RESULT", _result_size, right=True, drop_order=4),
            Column("DETAIL", _detail, None, drop_order=1, min_width=16),
        ]

    async def fill(self) -> None:
        await self.window.read(self._fetch)

    @property
    def target(self) -> Target:
        return Target(row.session_id, row.id) if (row := self.window.selected) else Target()

    async def _fetch(self, row: Call | None, limit: int, upwards: bool) -> Page[Call]:
        cursor = cursor_of(row) if row else None
        page = await self.record.calls(self.terms, limit, cursor, newest_first=self.newest_first != upwards)
        return await matches.in_calls(self.record, self.terms, page)


class PendingCalls(Calls):
    breadcrumb = "pending"
    item_name = "pending calls"
    hints = "enter inspect,esc back,/ filter,o session,p pause,y copy,e export,r replay"
    fixed_filter = PENDING
    follows = None
    newest_first = False

    def summary(self) -> Spans:
        return [("all sessions, longest wait first", "muted")]

    def empty_message(self) -> Sequence[Spans]:
        return [
            [("No call is pending.", "strong")],
            [],
            [("For those that the client gave up on, or the server left:", "muted")],
            [(":calls status:cancelled,unanswered", "key")],
        ]


def _result_size(call: Call) -> Spans:
    return cells.plain(text.size(call.response_bytes) if call.response_bytes else "", "muted")


def _detail(call: Call) -> Spans:
    if found := cells.matched_text(call):
        return found
    if call.error:
        return cells.plain(call.error, cells.status_tone(call.status))
    return cells.plain(cells.WAITING[call.waiting] if call.waiting else call.uri, "muted")
