"""Counts and percentiles for any filter: from rollups where they can answer, and from the calls for the rest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Double, Text, and_, case, cast, func, literal_column, or_, select

from mcp_audit.base import times, tokens
from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.filters import Filter
from mcp_audit.filters.scope import Scope
from mcp_audit.filters.terms import Ranges, Statuses, Term
from mcp_audit.protocol.constants import FAILURES
from mcp_audit.record.store import histogram, sql
from mcp_audit.record.store.conditions import PENDING, Column, Conditions
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.rollups import ALL_TIME, PER_CLIENT, PER_SERVER, PER_TOOL, RECENT, SPANS, cover
from mcp_audit.record.store.schema import calls, rollups, sessions, tools
from mcp_audit.record.store.selection import Selection
from mcp_audit.record.store.sql import Condition
from mcp_audit.record.store.views import Figures, Point, Server, Stats, Timeline, ToolStats

EXACT_UP_TO = 5000
_QUANTILES = (0.5, 0.95, 0.99)
_STEPS = (
    *(seconds * times.SECOND for seconds in (1, 5, 15)),
    *(minutes * times.MINUTE for minutes in (1, 5, 15)),
    *(hours * times.HOUR for hours in (1, 6)),
    *(days * times.DAY for days in (1, 7, 30, 365, 36500)),
)
_MOST_POINTS = 100
GROUPINGS = ("server", "method", "tool", "caller", "client", "day", "month")

_numbers = msgspec.json.Decoder(list[int]).decode
_Groups = defaultdict[tuple[Any, ...], "_Tally"]


class _Tally(Struct):
    statuses: Counter[str]
    durations: list[int]
    histogram: int = 0
    request_bytes: int = 0
    response_bytes: int = 0

    @classmethod
    def of(cls, parts: Iterable["_Tally"] = ()) -> "_Tally":
        total = cls(Counter(), [])
        for part in parts:
            total.statuses.update(part.statuses)
            total.durations += part.durations
            total.histogram += part.histogram
            total.request_bytes += part.request_bytes
            total.response_bytes += part.response_bytes
        return total

    def figures(self) -> tuple[Any, ...]:
        """The fields of `Figures`."""
        percentiles: list[float | None] = [None] * len(_QUANTILES)
        if self.histogram:
            merged = self.histogram + histogram.of(self.durations)
            percentiles = [round(value / 1000, 3) for value in histogram.quantiles(merged, _QUANTILES)]
        elif ordered := self.durations:
            ordered.sort()  # In place, so that a total of many tallies only has to merge them.
            percentiles = [ordered[math.ceil(share * len(ordered)) - 1] / 1000 for share in _QUANTILES]
        errors = sum(count for status, count in self.statuses.items() if status in FAILURES)
        counts = self.statuses.total(), errors, self.statuses["pending"]
        return *counts, *percentiles, self.request_bytes, self.response_bytes, tokens.in_bytes(self.response_bytes)


async def stats(database: Database, query: Filter) -> Stats:
    groups = await _tallies(database, query, ("server", "method", "tool"), ALL_TIME)
    defined = await database.read(_definitions)
    items = [
        ToolStats(*tally.figures(), server, method, tool, defined.get((server, tool)))  # type: ignore[call-arg]
        for (server, method, tool), tally in groups.items()
    ]
    items.sort(key=lambda item: (-item.calls, item.server, item.method, item.tool or ""))
    total = _Tally.of(groups.values())
    return Stats(items, Figures(*total.figures()), dict(total.statuses.most_common()), exact=not total.histogram)


async def report(database: Database, query: Filter, grouping: str) -> Stats:
    """`grouping` has the names of fields, separated by commas. Days and months are those of UTC."""
    by = list(dict.fromkeys(word.strip().lower() for word in grouping.split(",")))
    if unknown := [name for name in by if name not in GROUPINGS]:
        raise AuditError(f"Statistics cannot be grouped by {unknown[0]!r}. {suggestion(unknown[0], GROUPINGS)}")
    step = times.DAY if "day" in by or "month" in by else ALL_TIME
    groups = await _tallies(database, query, tuple("start" if name == "day" else name for name in by), step)
    items = []
    for key in sorted(groups, key=lambda key: ["" if value is None else value for value in key]):
        values = dict(zip(by, key, strict=True))
        if "day" in values:
            values["day"] = f"{times.to_datetime(values['day']):%Y-%m-%d}"
        items.append(ToolStats(*groups[key].figures(), **values))
    total = _Tally.of(groups.values())
    return Stats(
        items, Figures(*total.figures()), dict(total.statuses.most_common()), not total.histogram, by=tuple(by)
    )


async def timeline(database: Database, query: Filter, scope: Scope) -> Timeline:
    """Figures for equal steps of the filter's period or, without one, of all that is in scope."""
    start, end = _period(query)
    now = times.now()
    first = await database.read(_first_start, scope)
    start, end = start or min(first or now, now - times.MINUTE), min(end, now)
    step = next(step for step in _STEPS if (end - start) / step <= _MOST_POINTS)
    groups = await _tallies(database, query, ("start",), step)
    starts = range(start // step * step, end, step)
    points = [Point(*groups[(at,)].figures(), times.to_datetime(at)) for at in starts]  # type: ignore[call-arg]
    return Timeline(step // times.SECOND, points)


def _first_start(connection: Connection, scope: Scope) -> int | None:
    in_scope = Conditions(connection).on_calls(scope.terms)
    first: int | None = connection.scalar(select(func.min(calls.c.started_at)).where(in_scope))
    return first


async def servers(database: Database, scope: Scope) -> list[Server]:
    def describe(connection: Connection, groups: _Groups) -> list[Server]:
        listed = Counter(server for server, _ in _definitions(connection))
        found, in_scope = [], Conditions(connection).on_calls(scope.terms)
        for name in sorted(Conditions(connection).known("server", bool)):
            last = connection.scalar(select(func.max(calls.c.started_at)).where(calls.c.server == name, in_scope))
            if last is not None:
                found.append(Server(*groups[(name,)].figures(), name, listed[name], times.to_datetime(last)))  # type: ignore[call-arg]
        return found

    return await database.read(describe, await _tallies(database, Filter(scope.terms), ("server",), ALL_TIME))


def _definitions(connection: Connection) -> dict[tuple[str, str | None], int | None]:
    return {(server, name): size for server, name, size in connection.execute(select(tools)).all()}


async def _tallies(database: Database, query: Filter, by: tuple[str, ...], step: int) -> _Groups:
    groups: _Groups = defaultdict(_Tally.of)
    if all(map(_is_rolled_up, query.terms)) and "caller" not in by:
        await database.read(_add_rolled_up, groups, query, by, step)
    else:
        async for window in (await Selection.of_calls(database, query)).windows():
            await database.read(_add_calls, groups, window, by, step)
    return groups


def _is_rolled_up(term: Term) -> bool:
    if isinstance(term, Statuses):
        return not term.codes and term.slow is None
    return term.key in ("server", "method", "tool", "client") or (term.key in ("since", "until") and not term.negated)


def _period(query: Filter) -> tuple[int, int]:
    bounds = [
        term.ranges[0] for term in query.terms if isinstance(term, Ranges) and term.field == "at" and not term.negated
    ]
    starts, ends = [low for low, _ in bounds if low is not None], [high for _, high in bounds if high is not None]
    return max([0, *starts]), min([ALL_TIME, *ends])


def _add_rolled_up(connection: Connection, groups: _Groups, query: Filter, by: tuple[str, ...], step: int) -> None:
    conditions = Conditions(connection)
    timeless = [term for term in query.terms if not isinstance(term, Ranges)]
    wanted = conditions.on_calls(timeless)
    fields = {*by, *(term.key for term in timeless)}
    level = PER_CLIENT if "client" in fields else PER_TOOL if fields & {"tool", "method"} else PER_SERVER
    tiles = list(cover(*_period(query), tuple(span for span in SPANS[level] if step % span == 0)))
    spans = [
        and_(tier, rollups.c.start.between(low, high - 1))
        for span, low, high in tiles
        if span
        for tier in (and_(rollups.c.level == level, rollups.c.span == span), RECENT)
    ]
    figures = rollups.c["status", "calls", "request_bytes", "response_bytes", "durations"]
    computed = _time_keys(connection, rollups.c.start, by, step)
    keys = [computed[name] if name in computed else func.nullif(rollups.c[name], "") for name in by]
    rows = (
        connection.execute(select(*figures, *keys).where(or_(*spans), conditions.on_rollups(timeless))).all()
        if spans
        else []
    )
    if sum(row[1] for row in rows) <= EXACT_UP_TO:
        _add_calls(connection, groups, Conditions(connection, few_calls=bool(spans)).on_calls(query.terms), by, step)
        return
    for status, count, request_bytes, response_bytes, durations, *key in rows:
        tally = groups[tuple(key)]
        tally.statuses[status] += count
        tally.request_bytes += request_bytes
        tally.response_bytes += response_bytes
        tally.histogram += histogram.unpack(durations)
    if pending := connection.scalars(select(calls.c.id).where(PENDING)).all():
        _add_calls(
            connection,
            groups,
            and_(sql.among(connection, calls.c.id, pending), conditions.on_calls(query.terms)),
            by,
            step,
        )
    for low, high in ((low, high) for span, low, high in tiles if not span):
        edge = and_(calls.c.started_at >= low, calls.c.started_at < high, calls.c.status != "pending", wanted)
        _add_calls(connection, groups, edge, by, step)


def _time_keys(connection: Connection, at: Column, by: tuple[str, ...], step: int) -> dict[str, Column]:
    keys: dict[str, Column] = {"start": at - at % literal_column(str(step))}
    if "month" in by:  # Comparing with each month's start is several times as quick as SQL's date functions.
        ends = (connection.scalar(select(end(calls.c.started_at))) or 0 for end in (func.min, func.max))
        first, day = map(times.to_datetime, ends)
        months: list[tuple[Condition, Column]] = []
        while not months or day >= first:
            start = day.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
            months.append((at >= literal_column(str(times.from_datetime(start))), literal_column(f"'{start:%Y-%m}'")))
            day = start - timedelta(microseconds=1)
        keys["month"] = case(*months)
    return keys


def _add_calls(connection: Connection, groups: _Groups, where: Condition, by: tuple[str, ...], step: int) -> None:
    # Grouping by an expression keeps SQLite from walking a whole index only to spare itself a sort.
    client = select(sessions.c.client).where(sessions.c.id == calls.c.session_id).scalar_subquery().label("client")
    computed = _time_keys(connection, calls.c.started_at, by, step) | {"client": client}
    keys = [computed[name] if name in computed else calls.c[name].concat(literal_column("''")) for name in by]
    duration = case((calls.c.method != "subscriptions/listen", cast(calls.c.duration_us, Text)))
    # As floats, because version 0.1.0 stored the sizes that clients claimed, and two of them can overflow an integer.
    sums = [func.sum(cast(size, Double)) for size in calls.c["request_bytes", "response_bytes"]]
    query = select(calls.c.status, func.count(), *sums, func.aggregate_strings(duration, ","), *keys)
    for status, count, request_bytes, response_bytes, durations, *key in connection.execute(
        query.where(where).group_by(*keys, calls.c.status)
    ).all():
        tally = groups[tuple(key)]
        tally.statuses[status] += count
        tally.request_bytes += int(request_bytes)
        tally.response_bytes += int(response_bytes)
        if durations:
            tally.durations += _numbers(f"[{durations}]")
