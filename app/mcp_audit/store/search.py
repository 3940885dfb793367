"""Plain-text terms. SQL passes over what cannot match, and Python decides on the rest, compressed payloads included."""

import asyncio
from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, and_, func, or_, select
from sqlalchemy.util import await_

from mcp_audit.filters.terms import Text
from mcp_audit.filters.text import ESCAPED_ASCII
from mcp_audit.store import payloads, sql
from mcp_audit.store.conditions import Conditions, like_literal, negated_if
from mcp_audit.store.schema import calls, frames
from mcp_audit.store.sql import Condition

_BYTES_AT_ONCE = 16 * 2**20


class Search:
    """One term, applied to one window of calls or frames after another."""

    def __init__(self, connection: Connection, term: Text, owner: FromClause) -> None:
        """`owner` is the table, calls or frames, whose rows are wanted."""
        self._term = term
        self._owner = owner
        self._verdicts: dict[int, bool] = {}
        clues = {clue for needle in term.needles for clue in needle.clues}
        self._likely = or_(
            frames.c.blob_id.is_not(None),
            _has_escaped_ascii(connection),
            *(_holds(connection, frames.c.payload, clue) for clue in clues),
        )
        known = Conditions(connection).known
        self._named = or_(
            sql.among(connection, owner.c.method, known("method", term.in_name)),
            sql.among(connection, calls.c.tool, known("tool", term.in_name)),
        )

    def narrow(self, connection: Connection, source: FromClause, window: Condition) -> Condition:
        """The condition that picks the window's matching rows."""
        owner = self._owner
        if owner is calls:
            source = calls.join(frames, frames.c.call_id == calls.c.id)
        columns = owner.c.id, *frames.c["rpc_id", "payload", "blob_id", "blob_at", "size"]
        hits, users = set[int](), defaultdict[int, list[Any]](list)
        for row in connection.execute(select(*columns).select_from(source).where(window, self._likely)).all():
            if row[3]:
                users[row[3]].append(row)
            if row[0] in hits:
                continue
            if (row[1] and self._term.in_name(row[1])) or (not row[3] and self._term.in_payload(row[2].encode())):
                hits.add(row[0])
        self._judge_blobs(connection, [rows[0] for blob_id, rows in users.items() if blob_id not in self._verdicts])
        hits.update(row[0] for blob_id, rows in users.items() if self._verdicts.get(blob_id) for row in rows)
        return negated_if(self._term.negated, or_(sql.among(connection, owner.c.id, hits), self._named))

    def _judge_blobs(self, connection: Connection, rows: list[Any]) -> None:
        while rows:
            chunk, size = [], 0
            while rows and size < _BYTES_AT_ONCE:
                chunk.append(rows.pop())
                size += chunk[-1].size
            blobs = payloads.fetch(connection, [row.blob_id for row in chunk])
            found = [(row, blobs[row.blob_id]) for row in chunk if row.blob_id in blobs]
            self._verdicts |= await_(asyncio.to_thread(self._judge, found))  # zstd and RE2 let other threads run.

    def _judge(self, share: list[tuple[Any, bytes]]) -> dict[int, bool]:
        return {
            row.blob_id: self._term.in_payload(payloads.whole(row.payload, payloads.expand(blob), row.blob_at) or b"")
            for row, blob in share
        }


def _has_escaped_ascii(connection: Connection) -> Condition:
    if sql.is_sqlite(connection):
        return frames.c.payload.bool_op("GLOB")(f"*{ESCAPED_ASCII[1:]}*")
    return and_(func.strpos(frames.c.payload, "\\u00") > 0, frames.c.payload.regexp_match(ESCAPED_ASCII))


def _holds(connection: Connection, column: ColumnElement[str], clue: str) -> Condition:
    if sql.is_sqlite(connection):
        return column.like(f"%{like_literal(clue)}%", escape="/")
    # In the C collation, only ASCII is lowered: as in SQLite, and many times faster than ILIKE.
    return func.strpos(func.lower(column.collate("C")), clue.encode().lower().decode()) > 0
