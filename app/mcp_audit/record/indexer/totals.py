"""Keeps the totals that are derived from each batch: counters, rollups and the names seen."""

from bisect import bisect_right
from collections import Counter, defaultdict

from sqlalchemy import Connection, select

from mcp_audit.base import times
from mcp_audit.protocol.constants import METHODS
from mcp_audit.protocol.messages import Implementation, elements, part
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.rows import IMPORTED
from mcp_audit.record.store import counters, rollups, sql
from mcp_audit.record.store.schema import names, tools

TOOL_LABELS = 200
"""How many tools of one server get a metric label of their own."""
_TOOLS_READ = 10_000
_BOUNDS = [round(bound * times.SECOND) for bound in counters.BUCKETS]


class TotalsStage:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._recent: rollups.Recent | None = None
        self._clients: dict[str, str | None] = {}
        self._names: set[tuple[str, str]] = set()
        self._tools: defaultdict[str, dict[str, int | None]] | None = None
        self._lists: set[tuple[str, int | None]] = set()

    def apply(self, connection: Connection, batch: Batch) -> None:
        groups = rollups.group(batch.finished, self._learn_clients(connection, batch))
        parsed, live = batch.parsed, groups
        # Alerts are built on the metrics, so what is imported stays out of them.
        if imported := {session.id for session in batch.sessions.values() if session.identity == IMPORTED}:
            parsed = [seen for seen in parsed if seen.session.id not in imported]
            live = [series for series in groups if series.first.session_id not in imported]
        self._learn_tools(connection, parsed, live)
        self._learn_names(connection, batch)
        self._count_frames(batch, parsed)
        self._count_calls(batch, live)
        counters.add(connection, batch.node_id, batch.counts)
        if groups:
            self._recent = self._recent or rollups.Recent(connection)
            self._recent.add(connection, groups)

    def _learn_clients(self, connection: Connection, batch: Batch) -> rollups.Clients:
        """A session may name its client only after some of its calls were counted."""
        clients = self._clients = self._clients if len(self._clients) < 10_000 else {}
        needed = {call.session_id for call in batch.finished}.union(batch.sessions)
        clients |= rollups.stored_clients(connection, needed - clients.keys())
        current = {session.id: session.client for session in batch.sessions.values()}
        if before := {key: clients[key] for key, client in current.items() if clients.get(key, client) != client}:
            rollups.change_clients(connection, before, current)
            self._recent = None
        clients |= current
        return clients

    def _learn_names(self, connection: Connection, batch: Batch) -> None:
        calls = batch.calls.values()
        found: dict[str, set[str | None]] = {
            "method": {frame.method for frame in batch.frames},
            "tool": {call.tool for call in calls},
            "caller": {call.caller for call in calls} | {session.caller for session in batch.sessions.values()},
            "server": {session.server for session in batch.sessions.values()},
            "client": {session.client for session in batch.sessions.values()},
        }
        found["method"] |= {call.method for call in calls}
        new = {(field, name) for field, values in found.items() for name in values if name} - self._names
        sql.upsert(connection, names, list(new), "keep")
        self._names = (self._names if len(self._names) < 50_000 else set()) | new if new else self._names

    def _learn_tools(self, connection: Connection, parsed: list[ParsedFrame], groups: list[rollups.Series]) -> None:
        """A tool earns a label by being listed or served, so that clients cannot make labels up."""
        if self._tools is None:
            self._tools = defaultdict(dict)
            for server, name, size in connection.execute(select(tools)).all():
                self._tools[server][name] = size
        found: dict[tuple[str, str], int | None] = {
            (call.server, call.tool): None
            for call in (series.first for series in groups)
            if call.tool and call.status == "ok"
        }
        for seen in [seen for seen in parsed if seen.frame.method == "tools/list"]:
            listing = seen.session.server, seen.frame.blob_id
            if seen.message and seen.message.result.tools and listing not in self._lists:
                for tool in elements(seen.message.result.tools, _TOOLS_READ):
                    found[seen.session.server, clean(part(tool, Implementation).name or "")] = len(tool)
                self._lists = {known for known in self._lists if known[0] != listing[0]} | (
                    {listing} if listing[1] else set()
                )
        rows = []
        for (server, name), size in found.items():
            known = self._tools[server]
            if name and ((size and known[name] != size) if name in known else len(known) < TOOL_LABELS):
                known[name] = size
                rows.append((server, name, size))
        sql.upsert(connection, tools, rows)

    def _count_frames(self, batch: Batch, parsed: list[ParsedFrame]) -> None:
        sizes = defaultdict[tuple[str, str | None, str], list[int]](list)
        for seen in parsed:
            frame = seen.frame
            sizes[seen.session.server, frame.direction, frame.kind].append(frame.size)
        for (server, direction, kind), found in sizes.items():
            batch.counts["frames", (server, direction or "", kind)] += len(found)
            batch.counts["bytes", (server, direction or "")] += sum(found)

    def _count_calls(self, batch: Batch, groups: list[rollups.Series]) -> None:
        assert self._tools is not None
        counts, timed = batch.counts, defaultdict[tuple[str, str, str], list[int]](list)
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
