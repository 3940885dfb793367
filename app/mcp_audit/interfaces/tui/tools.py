"""Calls, errors and latency for each tool."""

from collections.abc import Callable, Hashable, Sequence

from mcp_audit.base import text
from mcp_audit.filters import quote
from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.calls import Calls
from mcp_audit.interfaces.tui.listing import TableScreen
from mcp_audit.interfaces.tui.paint import Spans
from mcp_audit.interfaces.tui.table import Column
from mcp_audit.interfaces.tui.view import View, keys
from mcp_audit.record.store.views import Stats, ToolStats

_ORDERS: dict[str, Callable[[ToolStats], float]] = {
    "calls": lambda row: row.calls,
    "errors": lambda row: row.errors,
    "pending": lambda row: row.pending,
    "p95": lambda row: row.p95_ms or 0,
    "results": lambda row: row.response_bytes,
}


class Tools(TableScreen[ToolStats]):
    BINDINGS = keys({"tab": "order"})

    breadcrumb = "tools"
    item_name = "calls"
    hints = "enter its calls,esc back,/ filter,tab order,p pause,e export"

    _stats: Stats | None = None
    _order = "calls"

    def columns(self) -> Sequence[Column[ToolStats]]:
        return [
            Column("SERVER", lambda row: cells.plain(row.server)),
            Column("CALL", lambda row: cells.name(row.method, row.tool), 40),
            Column("CALLS", lambda row: cells.count(row.calls), right=True),
            Column("ERRORS", lambda row: cells.count(row.errors, "bad"), right=True),
            Column("PENDING", lambda row: cells.count(row.pending, "warn"), right=True),
            Column("P50", lambda row: self._latency(row.p50_ms), right=True),
            Column("P95", lambda row: self._latency(row.p95_ms), right=True),
            Column("P99", lambda row: self._latency(row.p99_ms), right=True, drop_order=1),
            Column("RESULTS", lambda row: _size(row.response_bytes), right=True, drop_order=2),
            Column("EST. TOKENS", lambda row: _tokens(row.response_tokens_estimate), right=True, drop_order=3),
            Column("DEFINITION", lambda row: _size(row.definition_bytes), right=True, drop_order=4),
            Column("", self._bar, 16, drop_order=5),
        ]

    def identity(self, row: ToolStats) -> Hashable:
        return row.server, row.method, row.tool

    async def fill(self) -> None:
        self._stats = await self.record.stats(self.terms)
        self._arrange()

    def screen_for(self, row: ToolStats) -> View:
        which = f"tool:{_word(row.tool)}" if row.tool else f"method:{_word(row.method or '')}"
        return Calls(self.viewer, f"{self.terms} server:{_word(row.server or '')} {which}".strip())

    def summary(self) -> Spans:
        if not (self._stats and self._stats.items):
            return ()
        total, about = self._stats.total, "" if self._stats.exact else "about "
        counts = f"{cells.plural(total.calls, 'call')}, {cells.plural(total.errors, 'error')}"
        if total.p95_ms is not None:
            counts += f", p95 {about}{text.duration(total.p95_ms)}"
        return [(counts, "muted")]

    def state(self) -> Spans:
        return [(f"by {self._order} ", "muted"), *super().state()]

    def action_order(self) -> None:
        names = list(_ORDERS)
        self._order = names[(names.index(self._order) + 1) % len(names)]
        self.window.go("top")
        self._arrange()
        self.paint()

    def _arrange(self) -> None:
        if self._stats:
            self.window.load_all(sorted(self._stats.items, key=_ORDERS[self._order], reverse=True))

    def _latency(self, ms: float | None) -> Spans:
        return cells.plain(text.duration(ms), "warn" if (ms or 0) >= self.clock.slow_ms else "plain")

    def _bar(self, row: ToolStats) -> Spans:
        measure = _ORDERS[self._order]
        return cells.plain("━" * round(16 * measure(row) / (measure(self.window.rows[0]) or 1)), "key")


def _size(count: int | None) -> Spans:
    return cells.plain(text.size(count) if count else "", "muted")


def _tokens(count: int) -> Spans:
    return cells.plain(f"{count:,}" if count else "", "muted")


def _word(name: str) -> str:
    return name if name.replace("_", "").replace("-", "").replace("/", "").isalnum() else quote(name)
