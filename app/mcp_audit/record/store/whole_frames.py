"""Reads many frames as the view `frames` shows them. Python adds a template's text several times as fast as SQLite."""

from collections.abc import Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy import Connection, select
from sqlalchemy.sql.visitors import replacement_traverse

from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.schema.templates import RPC_ID, TEMPLATE_TEXTS, frame_rows, is_view_unchanged, templates
from mcp_audit.record.store.sql import Condition

F = TypeVar("F", bound=Struct)

_STORED_COLUMNS: dict[Any, Any] = {column: frame_rows.c[column.name] for column in frames.columns}


def read(connection: Connection, row_type: type[F], where: Condition) -> list[F]:
    """In order. The fields of `row_type` name columns, among them `id`, `rpc_id`, `head` and `payload`."""
    found = None
    if sql.is_sqlite(connection) and is_view_unchanged(connection):
        found = _from_tables(connection, row_type, where)
    if found is None:
        query = select(*frames.c[row_type.__struct_fields__]).where(where)
        found = list(starmap(row_type, sql.many_rows(connection, query)))
    found.sort(key=attrgetter("id"))
    return found


def _from_tables(connection: Connection, row_type: type[F], where: Condition) -> list[F] | None:
    """None if a template is missing, or a value is not text. Only SQLite knows what the view then shows."""
    stored_where = replacement_traverse(where, {}, _STORED_COLUMNS.get)  # type: ignore[call-overload]
    query = select(*frame_rows.c[*row_type.__struct_fields__, "template_id"]).where(stored_where)
    rows = sql.many_rows(connection, query)
    texts = _templates(connection, {row[-1] for row in rows})
    found = []
    try:
        for row in rows:
            frame: Any = row_type(*row[:-1])
            found.append(frame)
            if row[-1] is None:
                continue
            head_start, head_end, start, end = texts[row[-1]]
            if frame.head is not None:
                frame.head = head_start + frame.head + head_end
            if frame.payload is not None:
                rpc_id = "" if frame.rpc_id is None else frame.rpc_id
                frame.payload = start.replace(RPC_ID, rpc_id) + frame.payload + end.replace(RPC_ID, rpc_id)
    except (KeyError, TypeError):
        return None
    return found


def _templates(connection: Connection, ids: set[Any]) -> dict[int, Sequence[str]]:
    wanted = sql.among(connection, templates.c.id, [each for each in ids if isinstance(each, int)])
    rows = connection.execute(select(templates.c.id, *templates.c[TEMPLATE_TEXTS]).where(wanted))
    return {row[0]: row[1:] for row in rows if all(isinstance(text, str) for text in row[1:])}
