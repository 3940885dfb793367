"""Decides whether the traffic that a filter picks passes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mcp_audit import filters
from mcp_audit.base import text, times
from mcp_audit.features.checks import baseline_file, file_comparison
from mcp_audit.features.checks.problems import MOST_PROBLEMS, CheckReport, Gate, GateProblem
from mcp_audit.filters import Filter
from mcp_audit.protocol.constants import FAILURES
from mcp_audit.protocol.rows import IMPORTED
from mcp_audit.record.findings import gate_queries, older_frames, unchecked
from mcp_audit.record.findings.gate_queries import MUST_BE_ANSWERED, NOT_RETRIED_HANDSHAKE
from mcp_audit.record.findings.queries import findings
from mcp_audit.record.findings.rules.across_servers import NOTE
from mcp_audit.record.findings.rules.registry import KINDS, RULES
from mcp_audit.record.findings.tools.baselines import baseline_states
from mcp_audit.record.findings.tools.stored_lists import distinct_listings, read_lists
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.sql import Condition

GATES = ("error", "invalid", "protocol", "pending", *(kind for kind in KINDS if kind not in ("protocol", "unchecked")))
"""Those that `--fail-on` chooses among."""
NOT_IN_ALL = ("risk", "lint")
"""The gates that `all` leaves out. They judge wording and style, so they apply only where they are named."""
_RISK_RULES = [rule.name for rule in RULES.values() if rule.kind == "risk" and rule.name != NOTE]
_LIST_KEYS = ("server", "session", "caller", "client", "since", "until")
"""The filter keys that say which tool lists count. A term about calls would match none."""


class CheckOptions(Struct, frozen=True):
    fail_on: Sequence[str] = ()
    max_duration: int | None = None
    """Microseconds."""
    expect_tools: Sequence[str] = ()
    forbid_tools: Sequence[str] = ()
    """Each as the value of a `tool:` term."""
    baseline: Path | None = None
    needs_tool_lists: bool = False
    """The drift gate was asked for by name, so it fails where it has nothing to compare."""


async def check(record: Queries, query: str, options: CheckOptions) -> CheckReport:
    file = baseline_file.load(options.baseline) if options.baseline else None
    run = _GateRunner(record, record.filter(query), options)
    servers = await run.servers()
    gates = [Gate("traffic", [] if servers else [_no_traffic_problem(query)])]
    notes: list[str] = []
    if servers:
        not_compared: list[GateProblem] = []
        gates += [await run.gate(name) for name in options.fail_on if not (name == "drift" and file is not None)]
        if file is not None:
            compare = partial(file_comparison.compare, run.lists, file, set(servers))
            gates.append(Gate("drift", await read_lists(record.database, compare)))
            not_compared = await run.removed_lists(set(servers), file)
        elif "drift" in options.fail_on:
            notes, not_compared = await run.drift_caveats(set(servers))
        if "risk" in options.fail_on:
            notes.append("The risk gate knows a few patterns. It is no guarantee against prompt injection.")
            not_compared += await run.unlisted(set(servers), "checked for risks")
        if "lint" in options.fail_on:
            not_compared += await run.unlisted(set(servers), "linted")
        gates += await run.limits()
        skipped = await run.unchecked({gate.name for gate in gates})
        if problems := skipped.problems + not_compared:
            gates.insert(1, Gate("unchecked", problems, skipped.more))
    passed = not any(gate.problems for gate in gates)
    return CheckReport(
        passed, query, sum(servers.values()), gates, notes, options.baseline.as_posix() if options.baseline else None
    )


def _no_traffic_problem(query: str) -> GateProblem:
    if query.strip():
        return GateProblem("traffic", f"No call matches the filter {query!r}, so nothing was checked.")
    return GateProblem(
        "traffic", "The record holds no call, so nothing was checked. Is this the right --db or state folder?"
    )


class _GateRunner:
    def __init__(self, record: Queries, query: Filter, options: CheckOptions) -> None:
        self._record, self._query, self._options = record, query, options
        self._read = record.database.read
        self._tool_calls: dict[str, int] | None = None
        self.lists = Filter(tuple(term for term in query.terms if term.key in _LIST_KEYS))

    async def servers(self) -> dict[str, int]:
        return await gate_queries.calls_per_server(self._record.database, self._query)

    async def gate(self, name: str) -> Gate:
        if name == "error":
            # With both gates, an unanswered call is listed once.
            statuses = FAILURES - {"unanswered"} if "pending" in self._options.fail_on else FAILURES
            statuses |= {"unsupported"}  # A probe fails if the client did not fall back.
            return Gate(name, await self._calls(name, f"status:{','.join(statuses)}", NOT_RETRIED_HANDSHAKE))
        if name == "pending":
            return Gate(name, await self._calls(name, "status:pending,unanswered", MUST_BE_ANSWERED))
        if name == "invalid":
            return Gate(name, await self._frames(self._and("kind:invalid"), None, _frame_problem))
        if name == "protocol":
            return await self._with_older(await self._findings(name, self._query), self._query)
        if name not in ("drift", "risk", "lint"):
            return await self._findings(name, self._query)
        tools = [term for term in self._query.terms if term.key == "tool"]
        scope = Filter((*self.lists.terms, *tools))
        if name == "risk":
            return await self._with_older(await self._findings(name, scope, _RISK_RULES), self.lists)
        found = await self._findings(name, scope)
        return await self._with_older(found, self.lists) if name == "lint" else found

    async def limits(self) -> list[Gate]:
        options, gates = self._options, []
        if options.max_duration is not None:
            slow = await self._calls(
                "max-duration", f"duration:>{options.max_duration / 1000:.3f}ms", NOT_RETRIED_HANDSHAKE
            )
            gates.append(Gate("max-duration", slow))
        if options.expect_tools:
            absent = [
                tool
                for tool in options.expect_tools
                if not await self._record.count_calls(self._and(f"tool:{tool} -status:denied"))
            ]
            gates.append(
                Gate(
                    "expect-tool",
                    [GateProblem("expect-tool", f"{tool} was never called.", tool=tool) for tool in absent],
                )
            )
        if options.forbid_tools:
            gates.append(
                Gate("forbid-tool", await self._calls("forbid-tool", f"tool:{','.join(options.forbid_tools)}"))
            )
        return gates

    async def unchecked(self, gates: set[str]) -> Gate:
        """What the given gates could not look at. Each looks in its own scope."""
        without_tools = Filter(tuple(term for term in self._query.terms if term.key != "tool"))
        scopes = {"drift": self.lists, "risk": self.lists, "lint": self.lists, "forbid-tool": without_tools}
        problems: list[GateProblem] = []
        more = False
        for names, scope in [(gates - scopes.keys(), self._query), *(({name}, scopes[name]) for name in scopes)]:
            if names := names & gates:
                found = await self._findings("unchecked", scope, unchecked.rules_for(names))
                unread = await self._frames(scope, unchecked.frames_for(names), _unread_problem)
                problems += [each for each in (*found.problems, *unread) if each not in problems]
                more = more or found.more
        if "drift" in gates:
            problems += await self._frames(self.lists, older_frames.is_unfinished_list(), _older_list_problem)
        period = [term for term in self._query.terms if term.key in ("since", "until")]
        problems += await self._frames(Filter(tuple(period)), unchecked.IS_SET_ASIDE, _set_aside_problem)
        if gates - {"traffic", "expect-tool"}:
            events = Filter((*period, *filters.parse("kind:event").terms))
            problems += await self._frames(events, unchecked.IS_LOSS, _loss_problem)
        return Gate("unchecked", problems, more)

    async def removed_lists(self, servers: set[str], file: dict[str, baseline_file.Definitions]) -> list[GateProblem]:
        """A list that was deleted or pruned has left either open drift or its definitions in the record's baseline."""
        drift = await self._findings("drift", self.lists)
        affected = {each.server for each in drift.problems if each.frame_id is None}
        for server, state in (await self._read(baseline_states)).items():
            if server in file and file_comparison.removed_list_may_differ(self.lists, state, file[server]):
                affected.add(server)
        message = (
            "A tool list that may differ from the file was removed from the record, so it cannot be compared. "
            "Review it with: mcp-audit baseline SERVER, and --accept it. To check later traffic, add since:."
        )
        return [GateProblem("list-removed", message, server) for server in sorted(servers) if server in affected]

    async def drift_caveats(self, servers: set[str]) -> tuple[list[str], list[GateProblem]]:
        """Where the drift gate had nothing to compare, as notes and as problems."""
        lists = [row for row in await self._read(distinct_listings, self.lists) if row.method == "tools/list"]
        imported = {row.server for row in lists if row.identity == IMPORTED}
        lists = [row for row in lists if row.identity != IMPORTED]
        latest, complete = {row.server: row for row in lists}, {row.server for row in lists if row.pages}
        known, notes, problems = await self._read(baseline_states), [], []
        for server in sorted(servers):
            if server in imported and server not in latest:
                message = "An imported tool list is not compared with the record's baseline. Use --baseline FILE."
                if self._options.needs_tool_lists:
                    problems.append(GateProblem("no-tool-list", message, server))
                else:
                    notes.append(f"Drift of {server} is unknown. {message}")
                continue
            if server not in latest or server not in known:
                if self._options.needs_tool_lists and (not lists or await self._calls_tools_of(server)):
                    message = "No tool list matches, so drift was not checked. Have the client list the tools."
                    problems.append(GateProblem("no-tool-list", message, server))
                else:
                    notes.append(f"Drift of {server} is unknown: no tool list matches.")
                continue
            if server not in complete:
                notes.append(f"No tool list of {server} was read to its end. Only the tools that were seen count.")
            if latest[server].started_at <= (known[server].set_at or 0):
                notes.append(f"{server} got its baseline from this traffic. To compare runs, use --baseline FILE.")
        return notes, problems

    async def unlisted(self, servers: set[str], judged: str) -> list[GateProblem]:
        """The servers whose tools were called, but whose definitions a gate has not seen."""
        listed = {row.server for row in await self._read(distinct_listings, self.lists) if row.method == "tools/list"}
        message = f"No tool list matches, so the tools were not {judged}. Have the client list them."
        return [
            GateProblem("no-tool-list", message, server)
            for server in sorted(servers - listed)
            if await self._calls_tools_of(server)
        ]

    async def _calls_tools_of(self, server: str) -> bool:
        if self._tool_calls is None:
            query = self._and("method:tools/call")
            self._tool_calls = await gate_queries.calls_per_server(self._record.database, query)
        return server in self._tool_calls

    async def _with_older(self, gate: Gate, query: Filter) -> Gate:
        """Add what today's rules find in traffic that 0.1.0 indexed."""
        stored = {(each.rule, each.server, each.tool) for each in gate.problems}
        older = await older_frames.violations(self._record.database, query, gate.name, MOST_PROBLEMS + 1)
        problems = [
            GateProblem(*violation, count, frame.call_id, frame.session_id, frame.id)
            for violation, (count, frame) in older.items()
            if (violation.rule, violation.server, violation.tool) not in stored
        ]
        return Gate(gate.name, gate.problems + problems, gate.more)

    def _and(self, terms: str) -> Filter:
        return Filter(self._query.terms + filters.parse(terms).terms)

    async def _calls(self, rule: str, terms: str, condition: Condition | None = None) -> list[GateProblem]:
        groups = await gate_queries.call_groups(self._record.database, self._and(terms), condition, MOST_PROBLEMS + 1)
        return [_call_problem(rule, group.latest, group.size) for group in groups]

    async def _frames(
        self, query: Filter, condition: Condition | None, describe: Callable[[Any, str | None, int], GateProblem]
    ) -> list[GateProblem]:
        groups = await gate_queries.frame_groups(self._record.database, query, condition, MOST_PROBLEMS + 1)
        return [describe(group.latest, group.server, group.size) for group in groups]

    async def _findings(self, kind: str, query: Filter, rules: Collection[str] | None = None) -> Gate:
        page = await findings(self._record, query, MOST_PROBLEMS, kind=kind, rules=rules)
        problems = [msgspec.convert(each, GateProblem, from_attributes=True) for each in page.items]
        return Gate(kind, problems, page.next_cursor is not None)


def _call_problem(rule: str, call: Any, count: int) -> GateProblem:
    what = f"{call.method} {call.tool or ''}".rstrip()
    if rule == "forbid-tool":
        message = f"The forbidden tool {call.tool} was called ({call.status})."
    elif call.status == "pending":
        message = f"{what} has been pending for {text.duration((times.now() - call.started_at) / 1000)}."
    elif rule == "error" and call.status == "unsupported":
        message = f"The server does not support {what}, and no other handshake with it succeeded."
    elif rule == "max-duration":
        message = f"{what} took {text.duration(call.duration_us / 1000)}."
    else:
        message = f"{what} ended in {call.status}{f': {call.error}' if call.error else '.'}"
    return GateProblem(rule, message, call.server, call.tool, None, count, call.id, call.session_id, call.end_frame_id)


def _frame_problem(frame: Any, server: str | None, count: int) -> GateProblem:
    side = "client" if frame.direction == "c2s" else "server"
    sample = f": {frame.payload[:120]}" if frame.payload else "."
    message = f"The {side} sent something that is no message{sample}"
    return GateProblem("invalid", message, server, None, side, count, frame.call_id, frame.session_id, frame.id)


def _unread_problem(frame: Any, server: str | None, count: int) -> GateProblem:
    side = "client" if frame.direction == "c2s" else "server"
    cause = "was too large to be stored whole" if frame.truncated else "could not be read"
    if frame.kind == "notif" and not frame.truncated:
        cause = "calls a tool without an id"
    message = f"A message from the {side} {cause}, so it was not checked."
    return GateProblem("message-unread", message, server, None, side, count, frame.call_id, frame.session_id, frame.id)


def _set_aside_problem(frame: Any, server: str | None, count: int) -> GateProblem:
    message = "An event could not be indexed, so it was not checked. Try: mcp-audit reindex"
    return GateProblem("message-unread", message, server, None, None, count, frame.call_id, frame.session_id, frame.id)


def _older_list_problem(frame: Any, server: str | None, count: int) -> GateProblem:
    after = f"{times.to_datetime(frame.at + times.SECOND):%Y-%m-%dT%H:%M:%SZ}"
    message = f"mcp-audit 0.1.0 did not compare a tool list that was not read to its end. To skip it, add since:{after}"
    return GateProblem("list-unchecked", message, server, None, None, count, frame.call_id, frame.session_id, frame.id)


def _loss_problem(frame: Any, _server: str | None, count: int) -> GateProblem:
    when = f"{times.to_datetime(frame.at):%Y-%m-%d %H:%M:%S} UTC"
    message = f"Traffic is missing from the record ({frame.method}, {when}). To check later traffic, add since:."
    return GateProblem("traffic-lost", message, count=count, frame_id=frame.id)
