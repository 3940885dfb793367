"""Totals of finished calls for spans from a minute to all time, so that statistics need not read the calls.

A batch of calls changes only the *recent* rows, which have the finest level and span. Once there are many, those of
past minutes are merged into all the longer spans and coarser levels. So the total of a period is that of its spans at
one level, plus that of its recent rows.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, and_, bindparam, delete, select, true

from mcp_audit.base import times
from mcp_audit.protocol.rows import CallRow
from mcp_audit.record.store import histogram, sql
from mcp_audit.record.store.schema import calls, rollups, sessions
from mcp_audit.record.store.sql import Condition

PER_SERVER, PER_TOOL, PER_CLIENT = range(3)
"""The levels. Each tells apart what the one before it does, and more: server and status, tool and method, client."""
ALL_TIME = times.DAY * 2**25
SPANS = {
    PER_SERVER: (ALL_TIME, times.DAY, 6 * times.HOUR, times.HOUR, 15 * times.MINUTE, times.MINUTE),
    PER_TOOL: (ALL_TIME, times.DAY, times.HOUR, times.MINUTE),
    PER_CLIENT: (ALL_TIME, times.DAY),
}
RECENT = and_(rollups.c.level == PER_CLIENT, rollups.c.span == times.MINUTE)
MERGE_AT = 500
"""How many recent rows of past minutes may wait."""
_MOST_BYTES = 2**62
"""A total beyond this comes from a size that a client only claimed. It starts again instead of overflowing."""
_MINUTES_USED = 25 * times.HOUR
_MINUTES_KEPT = 26 * times.HOUR

Key = tuple[int, int, int, str, str, str, str, str]
"""Level, span, start, tool, server, method, status and client."""
Totals = dict[Key, list[int]]
"""Calls, request bytes, response bytes and the histogram of durations."""
Clients = Mapping[str, str | None]
"""The client of each session."""


class Series(Struct):
    """Calls of one minute, server, method, tool, status and client."""

    first: CallRow
    client: str | None
    calls: int
    request_bytes: int
    response_bytes: int
    durations: list[int]


def stored_clients(connection: Connection, session_ids: Collection[str]) -> dict[str, str | None]:
    if not session_ids:
        return {}
    query = select(sessions.c.id, sessions.c.client).where(sql.among(connection, sessions.c.id, session_ids))
    return dict(connection.execute(query).all())


def group(finished: Iterable[CallRow], clients: Clients) -> list[Series]:
    groups, client_of = defaultdict[tuple[object, ...], list[CallRow]](list), clients.get
    for call in finished:
        minute = call.started_at // times.MINUTE
        groups[minute, call.server, call.method, call.tool, call.status, client_of(call.session_id)].append(call)
    return [
        Series(
            alike[0],
            client_of(alike[0].session_id),
            len(alike),
            sum([call.request_bytes for call in alike]),
            sum([call.response_bytes for call in alike]),
            # How long a subscription stayed open says nothing of latency.
            [call.duration_us or 0 for call in alike] if alike[0].method != "subscriptions/listen" else [],
        )
        for alike in groups.values()
    ]


class Recent:
    """Adds finished calls. It holds a copy of the recent rows, so it lasts only until something else changes them."""

    def __init__(self, connection: Connection) -> None:
        self._rows = _recent_rows(connection, true())

    def add(self, connection: Connection, groups: Iterable[Series]) -> None:
        added, known = _by_minute(groups, 1), len(self._rows)
        for key, figures in added.items():
            _count(self._rows, key, figures)
        _store(connection, {key: self._rows[key] for key in added})
        if len(self._rows) > max(known, MERGE_AT):
            newest = max(key[2] for key in added)
            staying = {key: figures for key, figures in self._rows.items() if key[2] >= newest}
            if len(self._rows) - len(staying) > MERGE_AT:
                _merge(connection, rollups.c.start < newest, {})
                self._rows = staying


def remove(connection: Connection, finished: Collection[CallRow]) -> None:
    """Take out calls whose sessions are still stored."""
    if finished:
        clients = stored_clients(connection, {call.session_id for call in finished})
        _merge(connection, true(), _by_minute(group(finished, clients), -1))


def change_outcomes(connection: Connection, before: Collection[CallRow], after: Collection[CallRow]) -> None:
    remove(connection, before)
    clients = stored_clients(connection, {call.session_id for call in after})
    _merge(connection, true(), _by_minute(group(after, clients), 1))


def change_clients(connection: Connection, before: Clients, after: Clients) -> None:
    """Move the stored calls of the sessions in `before` to their clients in `after`, or to none."""
    query = select(calls).where(sql.among(connection, calls.c.session_id, before), calls.c.status != "pending")
    if moved := [CallRow(*row) for row in connection.execute(query)]:
        _merge(connection, true(), _by_minute(group(moved, before), -1))
        _merge(connection, true(), _by_minute(group(moved, after), 1))


def _by_minute(groups: Iterable[Series], sign: int) -> Totals:
    totals: Totals = {}
    for series in groups:
        call, start = series.first, series.first.started_at // times.MINUTE * times.MINUTE
        sums = series.calls, series.request_bytes, series.response_bytes, histogram.of(series.durations)
        names = call.tool or "", call.server, call.method, call.status, series.client or ""
        _count(totals, (PER_CLIENT, times.MINUTE, start, *names), [sign * figure for figure in sums])
    return totals


def _merge(connection: Connection, which: Condition, minutes: Totals) -> None:
    """Count these recent rows, and `minutes` besides, into every level and span."""
    for key, figures in _recent_rows(connection, which).items():
        _count(minutes, key, figures)
    connection.execute(delete(rollups).where(RECENT, which))
    totals: Totals = {}
    oldest_minute = times.now() - _MINUTES_KEPT
    for level in (PER_CLIENT, PER_TOOL, PER_SERVER):
        finer, minutes = minutes, {}
        for (_, span, start, tool, server, method, status, client), figures in finer.items():
            tool, method = (tool, method) if level >= PER_TOOL else ("", "")
            client = client if level == PER_CLIENT else ""
            _count(minutes, (level, span, start, tool, server, method, status, client), figures)
        for key, figures in minutes.items():
            for span in SPANS[level]:
                if span != times.MINUTE or key[2] > oldest_minute:
                    _count(totals, (level, span, key[2] // span * span, *key[3:]), figures)
    for key, figures in _stored(connection, totals.keys()).items():
        _count(totals, key, figures)
    _store(connection, totals)


def _store(connection: Connection, totals: Totals) -> None:
    rows, emptied = [], []
    for key, (count, sent, received, durations) in totals.items():
        if count > 0:
            sent, received = sent if 0 <= sent <= _MOST_BYTES else 0, received if 0 <= received <= _MOST_BYTES else 0
            rows.append((*key, count, sent, received, histogram.pack(max(0, durations))))
        else:
            emptied.append(dict(zip(rollups.c.keys(), key, strict=False)))
    sql.upsert(connection, rollups, rows)
    if emptied:
        by_key = (column == bindparam(column.name) for column in rollups.primary_key)
        connection.execute(delete(rollups).where(*by_key), emptied)


def _count(totals: Totals, key: Key, figures: list[int]) -> None:
    totals[key] = list(map(operator.add, totals[key], figures)) if key in totals else figures


def _stored(connection: Connection, keys: Set[Key]) -> Totals:
    found: Totals = {}
    for tier in {key[:2] for key in keys}:
        parts = zip(*(key[:4] for key in keys if key[:2] == tier), strict=True)
        wanted = [sql.among(connection, column, set(part)) for column, part in zip(rollups.c, parts, strict=False)]
        for row in connection.execute(select(rollups).where(*wanted)).all():
            if (key := row[:8]) in keys:
                found[key] = _figures(row)
    return found


def _recent_rows(connection: Connection, which: Condition) -> Totals:
    return {row[:8]: _figures(row) for row in connection.execute(select(rollups).where(RECENT, which)).all()}


def _figures(row: Sequence[Any]) -> list[int]:
    return [*row[8:11], histogram.unpack(row[11])]


def drop_old_minutes(connection: Connection) -> None:
    old = rollups.c.span == times.MINUTE, rollups.c.start < times.now() - _MINUTES_KEPT
    connection.execute(delete(rollups).where(rollups.c.level.in_((PER_SERVER, PER_TOOL)), *old))


def cover(start: int, end: int, spans: tuple[int, ...]) -> Iterator[tuple[int | None, int, int]]:
    """Tile a period with the longest spans that fit, as (span, from, to). None marks what must be read call by call."""
    if start >= end:
        return
    if not spans:
        yield None, start, end
        return
    span = spans[0]
    first, last = -(-start // span) * span, end // span * span
    if span == times.MINUTE:
        first = max(first, (times.now() - _MINUTES_USED) // span * span)
    if first >= last:
        yield from cover(start, end, spans[1:])
        return
    yield from cover(start, first, spans[1:])
    yield span, first, last
    yield from cover(last, end, spans[1:])
