"""Measures the disk space that the record takes, and releases unused space."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import add
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, exists, func, select
from sqlalchemy.util import await_

from mcp_audit.record.store import sql
from mcp_audit.record.store.database import BusyError, Database
from mcp_audit.record.store.schema import blobs, frames, metadata
from mcp_audit.record.store.schema.templates import TEMPLATE_TEXTS, frame_rows, templates

_PAGES_AT_ONCE = 2048
_SAMPLED_PAGES = 4000
_ROW_OVERHEAD, _INDEX_ENTRY = 28, 32


def used(connection: Connection) -> int:
    """The bytes that rows and indexes take, without the room that deleted ones have left."""
    if sql.is_sqlite(connection):
        pages, free, size = (_pragma(connection, name) for name in ("page_count", "freelist_count", "page_size"))
        return (pages - free) * size
    return sum(_estimate(connection, table) for table in metadata.tables.values())


def payload_bytes(connection: Connection) -> ColumnElement[int]:
    """What erasing a frame would free. A shared blob or template counts for the newest frame that uses it."""
    later = frames.alias()
    shared = exists().where(later.c.blob_id == frames.c.blob_id, later.c.id > frames.c.id).correlate(frames)
    blob = select(func.length(blobs.c.data)).where(blobs.c.id == frames.c.blob_id, ~shared).scalar_subquery()
    return _text_bytes(connection) + func.coalesce(blob, 0)


def _text_bytes(connection: Connection) -> ColumnElement[int]:
    def length(*columns: Any) -> ColumnElement[int]:
        return reduce(add, [func.coalesce(sql.byte_length(connection, column), 0) for column in columns])

    if not sql.is_sqlite(connection):
        return length(frames.c.head, frames.c.payload)
    is_last_user = and_(templates.c.id == frame_rows.c.template_id, templates.c.last_frame == frame_rows.c.id)
    stored = length(*frame_rows.c["head", "payload"], *templates.c[TEMPLATE_TEXTS])
    source = frame_rows.outerjoin(templates, is_last_user)
    return select(stored).select_from(source).where(frame_rows.c.id == frames.c.id).scalar_subquery()


async def release(database: Database) -> None:
    """Give SQLite's free pages back to the disk. If the database is busy, the next run does it."""
    with suppress(BusyError, sqlite3.OperationalError):
        while database.path is not None and await database.bare(_release_some):
            await asyncio.sleep(0)


async def shrink_files(database: Database) -> None:
    """After a removal: shrink SQLite's file and empty its write-ahead log, unless a reader is in the way."""
    if database.path:
        await release(database)
        with suppress(BusyError):
            await database.bare(_empty_log)


async def compact(database: Database) -> None:
    """PostgreSQL reuses the room of deleted rows, but gives it back only when a table is rewritten."""
    if database.path is None and await database.read(_mostly_free):
        await rewrite(database)


async def rewrite(database: Database) -> None:
    """Build the files anew. Zeroing deleted rows is not enough: moving a row between pages leaves a copy behind."""
    if database.path:
        await _retry_while_busy(database, lambda connection: connection.exec_driver_sql("VACUUM"))
        await _retry_while_busy(database, _empty_log)
        return
    horizon = await database.bare(lambda connection: _scalar(connection, "SELECT now()::text"))
    await _retry_while_busy(database, _require_no_older_readers, horizon)
    for name in metadata.tables:  # The planner's statistics quote rows too.
        await _retry_while_busy(database, Connection.exec_driver_sql, f"VACUUM (FULL, ANALYZE) {name}")


async def _retry_while_busy(database: Database, work: Callable[..., object], *arguments: object) -> None:
    deadline = time.monotonic() + database.patience
    while True:
        try:
            await database.bare(work, *arguments)
            return
        except BusyError:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.05)


def _empty_log(connection: Connection) -> None:
    if _pragma(connection, "wal_checkpoint(TRUNCATE)"):
        raise BusyError("A reader keeps the write-ahead log in use. End its transaction.")


def _require_no_older_readers(connection: Connection, began_before: str) -> None:
    """A rewrite copies the rows that an older transaction can still see."""
    older = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend' "
        "AND backend_xmin IS NOT NULL AND xact_start < $1::text::timestamptz"
    )
    if connection.exec_driver_sql(older, (began_before,)).scalar():
        raise BusyError("An older transaction can still see the rows. End it.")


def _release_some(connection: Connection) -> bool:
    """Whether there is more to release."""
    if not (before := _pragma(connection, "freelist_count")):
        return False
    driver: Any = connection.connection.driver_connection
    # Run as a statement, it would stop after one page.
    await_(driver.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})"))
    return 0 < _pragma(connection, "freelist_count") < before


def _mostly_free(connection: Connection) -> bool:
    on_disk = sum(_scalar(connection, f"SELECT pg_total_relation_size('{name}')") for name in metadata.tables)
    return bool(on_disk > 2 * used(connection) + 2**20)


def _estimate(connection: Connection, table: Table) -> int:
    pages = _scalar(connection, f"SELECT pg_relation_size('{table.name}') / 8192")
    share = min(1.0, _SAMPLED_PAGES / max(pages, 1))
    indexes = 1 + sum(index.dialect_options["postgresql"]["where"] is None for index in table.indexes)
    columns = " + ".join(f'coalesce(pg_column_size("{name}"), 0)' for name in table.columns.keys())  # noqa: SIM118
    row = f"{columns} + {_ROW_OVERHEAD + _INDEX_ENTRY * indexes}"
    total = _scalar(connection, f"SELECT sum({row}) FROM {table.name} TABLESAMPLE SYSTEM ({100 * share})")
    return round((total or 0) / share)


def _pragma(connection: Connection, name: str) -> int:
    return int(_scalar(connection, f"PRAGMA {name}"))


def _scalar(connection: Connection, statement: str) -> Any:
    return connection.exec_driver_sql(statement).scalar()
