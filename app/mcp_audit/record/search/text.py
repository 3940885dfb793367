"""Plain-text terms. SQL rules out what cannot match, and Python searches the rest, compressed payloads included."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    and_,
    case,
    false,
    func,
    or_,
    select,
    true,
)
from sqlalchemy.util import await_

from mcp_audit.filters.arguments import Argument
from mcp_audit.filters.terms import Text
from mcp_audit.filters.text import ESCAPED_ASCII
from mcp_audit.record.search import index
from mcp_audit.record.search.secret_values import RecordText, literals
from mcp_audit.record.search.sightings import contains
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.conditions import Conditions, like_literal, negated_if
from mcp_audit.record.store.schema import calls, frames, sessions
from mcp_audit.record.store.schema.search import BLOCK
from mcp_audit.record.store.sql import Condition
from mcp_audit.relay.redaction.redactor import MARKER

_BYTES_AT_ONCE = 16 * 2**20
_FEW_BLOCKS = 128


class Search:
    """One term, applied to one window of calls or frames after another."""

    def __init__(self, connection: Connection, term: Text, markers: list[str], owner: FromClause) -> None:
        """`markers` stand for the text where it was redacted. `owner` is the table, calls or frames, to pick from."""
        self._term = term
        self._markers = markers
        self._owner = owner
        self._erasing = isinstance(term, RecordText) and term.erasing
        self._reported = False
        self._blob_matches: dict[int, bool] = {}
        self._clues = {clue for needle in term.needles for clue in needle.clues}
        in_payload = sql.reading_once(connection, frames.c.payload, partial(self._may_match, connection))
        self._likely = or_(frames.c.blob_id.is_not(None), in_payload)
        self._not_ruled_out: Condition = true()
        known = Conditions(connection).known
        methods, tools = (known(field, term.in_name) if term.reads_names else [] for field in ("method", "tool"))
        # Without an empty list, since SQLite uses no index for `id IN (…) OR false`.
        named = (owner.c.method, methods), (calls.c.tool, tools)
        self._named = [sql.among(connection, column, names) for column, names in named if names]
        self._found_any = bool(methods or tools)

    def use_index(self, connection: Connection) -> Condition:
        """From now on, skip the blocks that the index rules out. Gives a condition that every matching row meets."""
        # The index knows neither heads, where erasure and markers look too, nor how arguments are compared.
        if self._markers or self._erasing or self._term.key == "arg":
            return true()
        if not (ruled_out := index.ruled_out(connection, self._term.needles)):
            return true()
        left = [block for block in index.all_blocks(connection) if block not in ruled_out]
        if self._term.negated or len(left) > min(_FEW_BLOCKS, len(ruled_out)):
            self._not_ruled_out = ~sql.among(connection, frames.c.id // BLOCK, ruled_out)
            return true()
        within = or_(false(), *(frames.c.id.between(block * BLOCK, (block + 1) * BLOCK - 1) for block in left))
        owner_id = frames.c.call_id if self._owner is calls else frames.c.id
        likely = set(connection.scalars(select(owner_id).where(within, self._likely)).all()) - {None}
        return or_(sql.among(connection, self._owner.c.id, likely), *self._named)

    def narrow(self, connection: Connection, source: FromClause, window: Condition) -> Condition:
        """The condition that picks the window's matching rows."""
        if self._owner is calls:
            source = calls.join(frames, frames.c.call_id == calls.c.id)
        rows = select(self._owner.c.id).select_from(source).where(window)
        searched = rows.where(self._not_ruled_out)
        if self._erasing and self._owner is calls:  # An event, such as an approval, is erased without its call.
            searched = searched.where(frames.c.kind != "event")
        hits = self._in_payloads(connection, searched)
        if self._markers:
            hits.update(connection.scalars(rows.where(self._marked(connection))))
        if self._erasing:
            hits.update(self._beside_payloads(connection, rows))
        self._found_any |= bool(hits)
        return negated_if(self._term.negated, or_(sql.among(connection, self._owner.c.id, hits), *self._named))

    async def report_missing_key(self, finished: bool) -> None:
        """Once something is found or the search is `finished`, say so if redacted secrets could not be searched."""
        term, found_any = self._term, self._found_any or self._term.negated
        if isinstance(term, RecordText) and (finished or found_any) and not self._reported:
            self._reported = True
            await term.secrets.report_missing_key(literals(term), found_any)

    def _may_match(self, connection: Connection, payload: ColumnElement[str]) -> Condition:
        clues = (may_hold(connection, payload, clue) for clue in self._clues)
        return or_(_has_escaped_ascii(connection, payload), *clues)

    def _in_payloads(self, connection: Connection, rows: Select[Any]) -> set[int]:
        likely = rows.add_columns(*frames.c["rpc_id", "payload", "blob_id", "blob_at", "size"]).where(self._likely)
        hits, rows_by_blob = set[int](), defaultdict[int, list[Any]](list)
        for row in connection.execute(likely).all():
            if row[3]:
                rows_by_blob[row[3]].append(row)
            if row[0] in hits:
                continue
            in_id = row[1] and self._term.reads_names and self._term.in_name(row[1])
            if in_id or (not row[3] and self._in_payload(row[2].encode())):
                hits.add(row[0])
        self._search_blobs(
            connection, [rows[0] for blob_id, rows in rows_by_blob.items() if blob_id not in self._blob_matches]
        )
        hits.update(row[0] for blob_id, rows in rows_by_blob.items() if self._blob_matches.get(blob_id) for row in rows)
        return hits

    def _in_payload(self, payload: bytes) -> bool:
        if self._term.in_payload(payload) or any(marker.encode() in payload for marker in self._markers):
            return True
        return self._erasing and any(needle.in_metadata(payload) for needle in self._term.needles)

    def _marked(self, connection: Connection) -> Condition:
        """A secret counts wherever it was sent. One in a server's URL or command counts for the whole session."""

        def in_any(*columns: ColumnElement[str]) -> Condition:
            return or_(*(contains(connection, column, marker) for column in columns for marker in self._markers))

        in_frame = in_any(*frames.c["payload", "head", "event_id"], calls.c.error)
        if self._erasing:
            return in_frame
        ids = connection.scalars(select(sessions.c.id).where(in_any(sessions.c.target, sessions.c.command))).all()
        return or_(in_frame, sql.among(connection, frames.c.session_id, ids))

    def _beside_payloads(self, connection: Connection, rows: Select[Any]) -> Iterator[int]:
        """A call's error and subject may hold text that was cut from its payloads."""
        error = case((frames.c.id == calls.c.end_frame_id, calls.c.error))
        subject = case((frames.c.kind == "req", calls.c.subject))
        columns = frames.c.head, frames.c.event_id, error, subject
        likely = or_(*(may_hold(connection, column, clue) for column in columns for clue in self._clues))
        for owner, head, *texts in connection.execute(rows.add_columns(*columns).where(likely)):
            in_head = head and any(needle.in_head(MARKER.sub("", head)) for needle in self._term.needles)
            if in_head or any(self._term.in_name(text) for text in texts if text):
                yield owner

    def _search_blobs(self, connection: Connection, rows: list[Any]) -> None:
        while rows:
            chunk, size = [], 0
            while rows and size < _BYTES_AT_ONCE:
                chunk.append(rows.pop())
                size += chunk[-1].size
            blobs = payloads.fetch(connection, [row.blob_id for row in chunk])
            found = [(row, blobs[row.blob_id]) for row in chunk if row.blob_id in blobs]
            self._blob_matches |= await_(
                asyncio.to_thread(self._match_blobs, found)
            )  # zstd and RE2 let other threads run.

    def _match_blobs(self, blobs_by_row: list[tuple[Any, bytes]]) -> dict[int, bool]:
        return {
            row.blob_id: self._in_payload(payloads.whole(row.payload, payloads.expand(blob), row.blob_at) or b"")
            for row, blob in blobs_by_row
        }


class ArgumentSearch(Search):
    """An argument belongs to the whole call, so each of the call's frames matches."""

    def narrow(self, connection: Connection, source: FromClause, window: Condition) -> Condition:
        in_window = select(calls.c.id).select_from(source).where(window).correlate(None)
        requests = select(frames.c.call_id).where(frames.c.call_id.in_(in_window), frames.c.kind == "req")
        hits = self._in_payloads(connection, requests)
        return negated_if(self._term.negated, sql.among(connection, calls.c.id, hits))

    def _may_match(self, connection: Connection, payload: ColumnElement[str]) -> Condition:
        assert isinstance(self._term, Argument)
        may_have_name, clues = super()._may_match(connection, payload), [test.clue() for test in self._term.tests]
        if not all(clues):
            return may_have_name
        is_not_ascii = func.length(payload) < sql.byte_length(connection, payload)
        holds_clue = (may_hold(connection, payload, clue) for clue in (*clues, "\\u"))
        return and_(or_(is_not_ascii, *holds_clue), may_have_name)


def _has_escaped_ascii(connection: Connection, payload: ColumnElement[str]) -> Condition:
    if sql.is_sqlite(connection):
        return payload.bool_op("GLOB")(f"*{ESCAPED_ASCII[1:]}*")
    return and_(func.strpos(payload, "\\u00") > 0, payload.regexp_match(ESCAPED_ASCII))


def may_hold(connection: Connection, column: ColumnElement[str], clue: str) -> Condition:
    if sql.is_sqlite(connection):
        return column.like(f"%{like_literal(clue)}%", escape="/")
    # In the C collation, only ASCII is lowered: as in SQLite, and many times faster than ILIKE.
    return func.strpos(func.lower(column.collate("C")), clue.encode().lower().decode()) > 0
