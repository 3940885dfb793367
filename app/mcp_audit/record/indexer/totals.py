"""Keeps the totals that are derived from each batch: counters, rollups and the names seen."""

from bisect import bisect_right
from collections import Counter, defaultdict

from sqlalchemy import Connection, select

from mcp_audit.base import times
from mcp_audit.protocol.constants import METHODS
from mcp_audit.protocol.messages import Implementation, elements, part
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.rows import IMPORTED, Counts
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.store import counters, rollups, sql
from mcp_audit.record.store.schema import names, tools

TOOL_LABELS = 200
"""How many tools of one server get a metric label of their own."""
_TOOLS_READ = 10_000
_BOUNDS = [round(bound * times.SECOND) for bound in counters.BUCKETS]

ToolSizes = dict[tuple[str, str], int | None]
"""By server and name, the size of each tool's definition if that is known."""


class TotalsStage(Stage):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._recent: rollups.Recent | None = None
        self._clients: dict[str, str | None] = {}
        self._names: set[tuple[str, str]] = set()
        self._tools: defaultdict[str, dict[str, int | None]] | None = None
        self._lists: set[tuple[str, int | None]] = set()
        self._node_id = 0
        self._groups: list[rollups.Series] = []
        self._imported: set[str] = set()
        self._counts: Counts = Counter()

    def inspect(self, connection: Connection, batch: Batch) -> None:
        sizes, lists = defaultdict[tuple[str, str | None, str], list[int]](list), []
        for seen in batch.parsed:
            frame, session = seen.frame, seen.session
            if session.identity != IMPORTED:  # Alerts are built on the metrics.
                sizes[session.server, frame.direction, frame.kind].append(frame.size)
                if frame.method == "tools/list":
                    lists.append(seen)
        for (server, direction, kind), found in sizes.items():
            self._counts["frames", (server, direction or "", kind)] += len(found)
            self._counts["bytes", (server, direction or "")] += sum(found)
        self._add_tools(connection, self._listed_tools(lists))

    def apply(self, connection: Connection, batch: Batch) -> None:
        self._node_id = batch.node_id
        self._learn_clients(connection, batch)
        self._imported |= {session.id for session in batch.sessions.values() if session.identity == IMPORTED}
        self._groups += rollups.group(batch.finished, self._clients)
        self._counts.update(batch.counts)
        self._learn_names(connection, batch)

    def store(self, connection: Connection) -> None:
        groups = self._groups
        live = [series for series in groups if series.first.session_id not in self._imported]
        served = [series.first for series in live if series.first.status == "ok"]
        self._add_tools(connection, {(call.server, call.tool): None for call in served if call.tool})
        self._count_calls(live)
        counters.add(connection, self._node_id, self._counts)
        if groups:
            self._recent = self._recent or rollups.Recent(connection)
            self._recent.add(connection, groups)
        self._groups, self._imported, self._counts = [], set(), Counter()

    def _learn_clients(self, connection: Connection, batch: Batch) -> None:
        """A session may name its client only after some of its calls were counted."""
        clients = self._clients = self._clients if len(self._clients) < 10_000 else {}
        needed = {call.session_id for call in batch.finished}.union(batch.sessions)
        clients |= rollups.stored_clients(connection, needed - clients.keys())
        current = {session.id: session.client for session in batch.sessions.values()}
        if before := {key: clients[key] for key, client in current.items() if clients.get(key, client) != client}:
            self.store(connection)
            rollups.change_clients(connection, before, current)
            self._recent = None
        clients |= current

    def _learn_names(self, connection: Connection, batch: Batch) -> None:
        calls = batch.calls.values()
        found: dict[str, set[str | None]] = {
            "method": {frame.method for frame in batch.frames} | {call.method for call in calls},
            "tool": {call.tool for call in calls},
            "caller": {call.caller for call in calls} | {session.caller for session in batch.sessions.values()},
            "server": {session.server for session in batch.sessions.values()},
            "client": {session.client for session in batch.sessions.values()},
        }
        new = {(field, name) for field, values in found.items() for name in values if name} - self._names
        sql.upsert(connection, names, list(new), "keep")
        self._names = (self._names if len(self._names) < 50_000 else set()) | new if new else self._names

    def _listed_tools(self, lists: list[ParsedFrame]) -> ToolSizes:
        found: ToolSizes = {}
        for seen in lists:
            listing = seen.session.server, seen.frame.blob_id
            if seen.message and seen.message.result.tools and listing not in self._lists:
                for tool in elements(seen.message.result.tools, _TOOLS_READ):
                    found[seen.session.server, clean(part(tool, Implementation).name or "")] = len(tool)
                self._lists = {known for known in self._lists if known[0] != listing[0]} | (
                    {listing} if listing[1] else set()
                )
        return found

    def _add_tools(self, connection: Connection, found: ToolSizes) -> None:
        """A tool earns a label by being listed or served, so that clients cannot make labels up."""
        if self._tools is None:
            self._tools = defaultdict(dict)
            for server, name, size in connection.execute(select(tools)).all():
                self._tools[server][name] = size
        rows = []
        for (server, name), size in found.items():
            known = self._tools[server]
            if name and ((size and known[name] != size) if name in known else len(known) < TOOL_LABELS):
                known[name] = size
                rows.append((server, name, size))
        sql.upsert(connection, tools, rows)

    def _count_calls(self, groups: list[rollups.Series]) -> None:
        assert self._tools is not None
        counts, timed = self._counts, defaultdict[tuple[str, str, str], list[int]](list)
        for series in groups:
            call = series.first
            tool = "" if call.tool is None else call.tool if call.tool in self._tools[call.server] else "other"
            labels = call.server, call.method if call.method in METHODS else "other", tool
            counts["calls", (*labels, call.status)] += series.calls
            if series.durations:
                timed[labels] += series.durations
        for labels, durations in timed.items():
            counts["duration_sum", labels] += sum(durations)
            for bucket, count in Counter([bisect_right(_BOUNDS, duration - 1) for duration in durations]).items():
                counts["duration_bucket", (*labels, str(bucket))] += count
