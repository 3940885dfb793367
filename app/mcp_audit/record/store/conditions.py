"""Filter terms as SQL.

Names are matched in Python against the few distinct values in `names`, and reach SQL as a list. So wildcards and
letter case work as they do in memory, on both databases and in any script, and indexes still apply.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, case, exists, false, func, literal_column, or_, select, true

from mcp_audit.base import times
from mcp_audit.filters.groups import groups_of
from mcp_audit.filters.pattern import Pattern
from mcp_audit.filters.scope import InCall
from mcp_audit.filters.terms import NameTerm, Ranges, Statuses, Tags, Term
from mcp_audit.protocol.constants import KINDS
from mcp_audit.protocol.group_sets import read as read_group_set
from mcp_audit.record.store import sql
from mcp_audit.record.store.projection import FRAME_CALLER, FRAME_STATUS
from mcp_audit.record.store.schema import calls, frames, group_sets, names, rollups, sessions
from mcp_audit.record.store.schema.checks import baselines
from mcp_audit.record.store.schema.secrets import secret_sightings
from mcp_audit.record.store.schema.traffic import LONG, LONG_US, NOT_A_TOOL, NOT_OK, ODD_HTTP, ODD_KIND
from mcp_audit.record.store.sql import Condition

NAMED = ("server", "method", "tool", "caller", "client")
"""The fields whose distinct values are kept in `names`."""

_COMMON_STATUSES = {"ok", "tool_error", "rpc_error"}
_MANY_SESSIONS = 200
_SELECTIVITY = {
    "server": "0.5",
    "status": "0.04",
    "rare status": "0.001",
    "tool": "0.02",
    "caller": "0.01",
    "session_id": "0.0001",
}
"""About how many calls one value picks. SQLite keeps no statistics by itself, and would take any of these indexes."""

Column = ColumnElement[Any]


@cache
def _baseline_decoder() -> "msgspec.msgpack.Decoder[Any]":
    """For the part of a stored baseline that `hint:` needs. No other key needs these modules."""
    from mcp_audit.relay.policy.definitions import Definition

    class AcceptedTools(msgspec.Struct):
        accepted: dict[str, Definition] = {}

    return msgspec.msgpack.Decoder(AcceptedTools)


class Conditions:
    def __init__(self, connection: Connection, few_calls: bool = False) -> None:
        """`few_calls` says that the terms are known to match few, however many sessions they match."""
        self._few_calls = few_calls
        self._connection = connection
        self._now = times.now()

    def on_calls(self, terms: Iterable[Term]) -> Condition:
        return _all(terms, self._call)

    def on_frames(self, terms: Iterable[Term]) -> Condition:
        """For `projection.FRAME_SOURCE`."""
        return _all(terms, self._frame)

    def on_sessions(self, terms: Iterable[Term]) -> Condition:
        return _all(terms, self._session)

    def on_rollups(self, terms: Iterable[Term]) -> Condition:
        return _all(terms, self._rollup)

    def on_sightings(self, terms: Iterable[Term]) -> Condition:
        return _all(terms, self._sighting)

    def known(self, field: str, accepts: Callable[[str], bool]) -> list[str]:
        return list(filter(accepts, self._connection.scalars(select(names.c.name).where(names.c.field == field))))

    def _call(self, term: Term) -> Condition:
        if isinstance(term, InCall):
            return calls.c.id.is_not(None)
        if isinstance(term, Tags):
            return self._in_group(term) if term.key == "group" else self._has_hint(term)
        if isinstance(term, Statuses):
            found = [self._long(term.slow, None)] if term.slow is not None else []
            if term.statuses:
                field = "status" if term.statuses & _COMMON_STATUSES else "rare status"
                has_status = self._with_selectivity(field, calls.c.status.in_(term.statuses))
                found.append(and_(has_status, _hint(calls, NOT_OK, "ok" not in term.statuses)))
            if term.codes:
                found.append(and_(calls.c.http_status.in_(term.codes), _hint(calls, ODD_HTTP, 200 not in term.codes)))
            return or_(*found)
        if isinstance(term, Ranges):
            if term.field == "at":
                return _within(calls.c.started_at, *term.ranges[0])
            return or_(*(self._long(*bounds) for bounds in term.ranges))
        assert isinstance(term, NameTerm)
        if term.field == "client":
            matching = select(sessions.c.id).where(self._names(sessions.c.client, term)).correlate(None)
            # With many sessions, walking the calls by time fills a page sooner.
            many = not self._few_calls and self._connection.scalar(matching.offset(_MANY_SESSIONS).limit(1))
            return (calls.c.session_id.concat("") if many else calls.c.session_id).in_(matching)
        if term.field == "kind":
            inner = frames.alias()
            if not any(map(term.accepts, KINDS[:3])):  # Few frames are of the other kinds: start from those.
                return calls.c.id.in_(select(frames.c.call_id).where(self._frame(term)).correlate(None))
            return exists().where(inner.c.call_id == calls.c.id, self._names(inner.c.kind, term))
        no_tool = term.field == "method" and not term.accepts("tools/call")
        return and_(
            self._with_selectivity(term.field, self._names(calls.c[term.field], term)),
            _hint(calls, NOT_A_TOOL, no_tool),
        )

    def _in_group(self, term: Tags) -> Condition:
        """The caller was in the group at the time, or is in it by today's settings."""
        stored = {number: read_group_set(text) for number, text in self._connection.execute(select(group_sets))}
        sets = [number for number, groups in stored.items() if term.accepts(groups.settings + groups.token)]
        return or_(sql.among(self._connection, calls.c.group_set, sets), self._is_member(calls.c.caller, term))

    def _is_member(self, caller: Column, term: Tags) -> Condition:
        members = self.known("caller", lambda name: bool(groups_of(name, {"": term.members})))
        return sql.among(self._connection, caller, members)

    def _has_hint(self, term: Tags) -> Condition:
        found = []
        for server, value in self._connection.execute(select(baselines)).all():
            accepted = _baseline_decoder().decode(value).accepted
            tools = [name for name, definition in accepted.items() if term.accepts(definition.hints or ())]
            found.append(and_(calls.c.server == server, sql.among(self._connection, calls.c.tool, tools)))
        return or_(false(), *found)

    def _with_selectivity(self, field: str, condition: Condition) -> Condition:
        if field in _SELECTIVITY and sql.is_sqlite(self._connection):
            return func.likelihood(condition, literal_column(_SELECTIVITY[field])).as_comparison(1, 2)
        return condition

    def _long(self, low: int | None, high: int | None) -> Condition:
        """A pending call counts with how long it has run, unless it is a subscription."""
        began = _within(calls.c.started_at + 0, high and self._now - high + 1, low and self._now - low + 1)
        lasted = or_(_within(calls.c.duration_us, low, high), and_(calls.c.duration_us.is_(None), began))
        return and_(lasted, _hint(calls, LONG, (low or 0) >= LONG_US), calls.c.method != "subscriptions/listen")

    def _frame(self, term: Term) -> Condition:
        if isinstance(term, Tags | InCall):
            return self._call(term)
        if isinstance(term, Statuses):
            slow = self._long(term.slow, None) if term.slow is not None else false()
            return or_(
                FRAME_STATUS.in_(term.statuses),
                _call_column_or(frames.c.http_status, calls.c.http_status).in_(term.codes),
                slow,
            )
        if isinstance(term, Ranges):
            # Not by the index on time, which would need a sort. `index_hints` turns the period into ids.
            return _within(frames.c.at + 0, *term.ranges[0]) if term.field == "at" else self._call(term)
        assert isinstance(term, NameTerm)
        if term.field == "kind":
            return and_(
                self._names(frames.c.kind, term), _hint(frames, ODD_KIND, not any(map(term.accepts, KINDS[:3])))
            )
        joined = {
            "server": sessions.c.server,
            "client": sessions.c.client,
            "caller": FRAME_CALLER,
            "trace_id": _call_column_or(sessions.c.trace_id, calls.c.trace_id),
        }
        if term.field in joined:
            return self._names(joined[term.field], term)
        return self._names(frames.c[term.field] if term.field in frames.c else calls.c[term.field], term)

    def _session(self, term: Term) -> Condition:
        if isinstance(term, InCall):
            return false()
        if isinstance(term, Tags):
            return self._is_member(sessions.c.caller, term)
        if isinstance(term, Ranges):
            since, until = term.ranges[0]
            return and_(_within(sessions.c.last_at, since, None), _within(sessions.c.started_at, None, until))
        assert isinstance(term, NameTerm)
        return self._names(sessions.c[term.field.removeprefix("session_")], term)

    def _rollup(self, term: Term) -> Condition:
        if isinstance(term, Statuses):
            return rollups.c.status.in_(term.statuses)
        assert isinstance(term, NameTerm)
        return self._names(rollups.c[term.field], term)

    def _sighting(self, term: Term) -> Condition:
        assert isinstance(term, NameTerm)
        return self._names(secret_sightings.c[term.field], term)

    def _names(self, column: Column, term: NameTerm) -> Condition:
        if term.field in NAMED:
            return sql.among(self._connection, column, self.known(term.field, term.accepts))
        patterns = list(term.patterns)
        if term.field == "rpc_id":  # Ids are stored as JSON text: `id:7` means 7 and "7".
            patterns += map(_as_json_string, term.patterns)
        exact = [pattern.pieces[0] for pattern in patterns if len(pattern.pieces) == 1]
        wild = [self._wildcard(column, pattern) for pattern in patterns if len(pattern.pieces) > 1]
        return or_(sql.among(self._connection, column, exact), *wild)

    def _wildcard(self, column: Column, pattern: Pattern) -> Condition:
        if sql.is_sqlite(self._connection):  # Its LIKE ignores letter case.
            literal = str.maketrans({character: f"[{character}]" for character in "*?["})
            return column.bool_op("GLOB")("*".join(piece.translate(literal) for piece in pattern.pieces))
        return column.like("%".join(map(like_literal, pattern.pieces)), escape="/")


def like_literal(text: str) -> str:
    """`text` within a LIKE pattern whose escape is `/`."""
    return text.replace("/", "//").replace("%", "/%").replace("_", "/_")


def _as_json_string(pattern: Pattern) -> Pattern:
    pieces = [msgspec.json.encode(piece).decode()[1:-1] for piece in pattern.pieces]
    pieces[0] = '"' + pieces[0]
    pieces[-1] += '"'
    return Pattern(tuple(pieces))


def _all(terms: Iterable[Term], translate: Callable[[Term], Condition]) -> Condition:
    return and_(true(), *(negated_if(term.negated, translate(term)) for term in terms))


def negated_if(negated: bool, condition: Condition) -> Condition:
    """What is unknown matches no term, and so matches every negated one."""
    return ~func.coalesce(condition, false()) if negated else condition


def _call_column_or(without_a_call: Column, of_its_call: Column) -> Column:
    return case((frames.c.call_id.is_(None), without_a_call), else_=of_its_call)


def _within(column: Column, low: int | None, high: int | None) -> Condition:
    return and_(true() if low is None else column >= low, true() if high is None else column < high)


def _hint(table: Any, index_condition: str, implied: bool) -> Condition:
    """Repeat the condition of a partial index exactly, where the term implies it, so that the index is used."""
    if not implied:
        return true()
    qualified = re.sub(
        r"\w+", lambda word: f"{table.name}.{word[0]}" if word[0] in table.c else word[0], index_condition
    )
    return literal_column(f"({qualified})")


PENDING = and_(calls.c.status == "pending", _hint(calls, NOT_OK, True))
