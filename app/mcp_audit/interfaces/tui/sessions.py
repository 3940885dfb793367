"""The first screen: every session, newest first."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.frames import Frames
from mcp_audit.interfaces.tui.listing import TableScreen
from mcp_audit.interfaces.tui.paint import Span, Spans
from mcp_audit.interfaces.tui.pending import oldest_of_each
from mcp_audit.interfaces.tui.table import Column
from mcp_audit.interfaces.tui.view import Target, View
from mcp_audit.record.store.queries import cursor_of
from mcp_audit.record.store.views import Call, Page, Session

_WAYS_TO_RECORD = {
    "A stdio server": "mcp-audit -- COMMAND",
    "An HTTP server": "mcp-audit http --target URL",
    "Sample traffic": "mcp-audit demo",
}
_ACTIVE = timedelta(seconds=5)


class Sessions(TableScreen[Session]):
    breadcrumb = item_name = "sessions"
    follows = "top"
    hints = "enter open,/ filter,a calls,s tools,c capabilities,e export,r replay,^d delete,! findings,: command"

    _waiting: Mapping[str, Call] = {}

    def columns(self) -> Sequence[Column[Session]]:
        return [
            Column("ID", lambda row: cells.plain(row.id, "key")),
            Column("STARTED", lambda row: self.clock.when(row.started_at), drop_order=1),
            Column("SERVER", lambda row: cells.plain(row.server, "strong")),
            Column("CLIENT", lambda row: cells.plain(row.client)),
            Column("CALLER", lambda row: cells.plain(row.caller), drop_order=2),
            Column("VIA", lambda row: cells.plain(row.transport, "muted"), drop_order=3),
            Column("PROTOCOL", lambda row: cells.plain(row.protocol_version, "muted"), drop_order=4),
            Column("CALLS", lambda row: cells.count(row.calls), right=True),
            Column("ERRORS", lambda row: cells.count(row.errors, "bad"), right=True),
            Column("STATE", self._state, None, min_width=21),
        ]

    async def fill(self) -> None:
        await self.window.read(self._fetch)
        self._waiting = await oldest_of_each(self.record, [row.id for row in self.window.rows])

    def screen_for(self, row: Session) -> View:
        return Frames(self.viewer, self.query_text, row.id)

    @property
    def target(self) -> Target:
        return Target(row.id if (row := self.window.selected) else None)

    @property
    def scope(self) -> str:
        return f"session:{row.id} {self.query_text}".strip() if (row := self.window.selected) else self.query_text

    def empty_message(self) -> Sequence[Spans]:
        ways: list[Spans] = [[(f"  {what}   ", "muted"), (command, "key")] for what, command in _WAYS_TO_RECORD.items()]
        return [
            [("Nothing has been recorded yet.", "strong")],
            [],
            [("Start one of these elsewhere, and its session appears here:", "plain")],
            [],
            *ways,
            [],
            [("Then point the client at that command, or at the proxy's URL.", "muted")],
        ]

    async def _fetch(self, row: Session | None, limit: int, upwards: bool) -> Page[Session]:
        return await self.record.sessions(self.terms, limit, cursor_of(row) if row else None, newest_first=not upwards)

    def _state(self, row: Session) -> Spans:
        if call := self._waiting.get(row.id):
            waited = self.clock.since(call.started_at)
            words = f"pending {cells.timer(waited)} {call.tool or call.method}"
            return [(words, "warn" if waited >= self.clock.slow_ms else "good")]
        state: Span = ("idle", "plain")
        if row.ended_at:
            state = ("ended", "muted")
        elif self.clock.now - row.last_at < _ACTIVE:
            state = ("active", "good")
        notes = {
            "imported": row.imported,
            "inferred": row.inferred,
            "filtered": row.filter,
            f"replay of {row.replay_of}": row.replay_of,
        }
        return [state, *((f", {note}", "muted") for note, applies in notes.items() if applies)]
