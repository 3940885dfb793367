"""Copies a whole record into another database, of either kind, while traffic goes on.

Each run reads one snapshot of the source. A run after an earlier one, finished or not, copies only what is new. If
anything was erased, redacted or pruned in between, it compares every row instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from sqlalchemy import Column, Connection, Table, delete, func, select, tuple_
from sqlalchemy.util import await_

from mcp_audit.base.errors import AuditError
from mcp_audit.record.evidence import entries
from mcp_audit.record.retention import space
from mcp_audit.record.store import migrate, sql
from mcp_audit.record.store.conditions import PENDING
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.marks import mark, set_mark
from mcp_audit.record.store.migrate import COPYING
from mcp_audit.record.store.schema import blobs, calls, frames, marks, metadata, nodes
from mcp_audit.record.store.schema.checks import listings, occurrences
from mcp_audit.record.store.schema.evidence import chain_links

Progress = Callable[[int, int], object]
Rows = list[tuple[Any, ...]]

_APPENDED: Final = (blobs, calls, frames, chain_links, occurrences, listings)
"""The large tables. Their first column is an id that only rises. The others are copied whole at each run."""
_ROWS_AT_ONCE: Final = 2000
_BYTES_AT_ONCE: Final = 16 * 2**20
_IDENTITY: Final = frames.c["id", "node_id", "at", "kind", "size"]
"""What no erasure changes."""


async def copy(source: Database, target: Database, progress: Progress, hold: bool = False) -> int:
    """Returns the id of the last frame. With `hold`, the target stays closed to all but a further copy."""
    if (source.path, source.name) == (target.path, target.name):
        raise AuditError("That is the record itself. Give another database.")
    await migrate.prepare(target, for_copy=True)
    return await source.read(lambda connection: _Copy(connection, target, progress).run(hold))


class _Copy:
    def __init__(self, source: Connection, target: Database, progress: Progress) -> None:
        self._source = source
        self._target = target
        self._progress = progress
        self._last_frame = mark(source, "frame")

    def run(self, hold: bool) -> int:
        if not self._source.scalar(select(func.count()).select_from(nodes)):
            raise AuditError("The record is empty, so there is nothing to copy. Check --db.")
        since = await_(self._target.write(self._begin))
        amended = select(frames.c.id).where(frames.c.id > since, entries.IS_ENTRY).limit(1)
        compare_all = self._source.scalar(amended) is not None
        for table in _APPENDED:
            self._copy_appended(table, 0 if compare_all else await_(self._target.read(_first_to_copy, table)))
        for table in metadata.sorted_tables:
            if table not in (*_APPENDED, marks, nodes):
                self._copy_whole(table)
        if compare_all:  # The rows that were replaced would stay in the target's files.
            await_(space.rewrite(self._target))
        await_(self._target.write(self._finish, hold))
        return self._last_frame

    def _begin(self, target: Connection) -> int:
        """Close the target to others. Returns the last frame of the oldest snapshot that its rows are from."""
        own, theirs = (dict(side.execute(select(nodes.c.id, nodes.c.name)).all()) for side in (self._source, target))
        since = mark(target, COPYING)
        if not theirs.items() <= own.items() or not (since or self._continues(target)):
            raise AuditError(
                f"The database {self._target.name} holds another record, or one that has gone on by itself. "
                "Give an empty database."
            )
        since = since or mark(target, "frame") or self._last_frame
        set_mark(target, COPYING, since)
        _replace(target, nodes, _tuples(self._source.execute(select(nodes))))
        return since

    def _continues(self, target: Connection) -> bool:
        """Whether the source has all that the target has recorded."""
        last = target.execute(select(*_IDENTITY).order_by(frames.c.id.desc()).limit(1)).first()
        return last is None or last == self._source.execute(select(*_IDENTITY).where(frames.c.id == last.id)).first()

    def _copy_appended(self, table: Table, first: int) -> None:
        key = table.columns[0]
        while True:
            last = self._end_of_chunk(table, first)
            within = key >= first if last is None else key.between(first, last)
            rows = _tuples(self._source.execute(select(table).where(within).order_by(*table.primary_key)))
            await_(self._target.write(_make_equal, table, within, rows))
            if last is None:
                return
            if table is frames:
                self._progress(last, self._last_frame)
            first = last + 1

    def _end_of_chunk(self, table: Table, first: int) -> int | None:
        """The last id to copy together with `first`. None if no row is left."""
        key = table.columns[0]
        size: Column[Any] = blobs.c.size if table is blobs else key
        found = self._source.execute(select(key, size).where(key >= first).order_by(key).limit(_ROWS_AT_ONCE)).all()
        total = 0
        for number, length in found if table is blobs else ():
            if (total := total + length) > _BYTES_AT_ONCE:
                return int(number)
        return int(found[-1][0]) if found else None

    def _copy_whole(self, table: Table) -> None:
        await_(self._target.write(_replace, table, []))
        for rows in self._chunks(table):
            await_(self._target.write(sql.insert, table, rows))

    def _chunks(self, table: Table) -> Iterator[Rows]:
        keys = list(table.primary_key)
        query = first = select(table).order_by(*keys).limit(_ROWS_AT_ONCE)
        while rows := self._source.execute(query).all():
            yield _tuples(rows)
            query = first.where(tuple_(*keys) > tuple(rows[-1]._mapping[key] for key in keys))

    def _finish(self, target: Connection, hold: bool) -> None:
        _replace(target, marks, _tuples(self._source.execute(select(marks))))
        if hold:
            set_mark(target, COPYING, self._last_frame)


def _first_to_copy(target: Connection, table: Table) -> int:
    """A call changes until it ends. The last id is copied again, since several rows may have it."""
    pending = target.scalar(select(func.min(calls.c.id + 0)).where(PENDING)) if table is calls else None
    return pending or target.scalar(select(func.max(table.columns[0]))) or 0


def _make_equal(target: Connection, table: Table, within: sql.Condition, rows: Rows) -> None:
    if _tuples(target.execute(select(table).where(within).order_by(*table.primary_key).limit(len(rows) + 1))) != rows:
        target.execute(delete(table).where(within))
        sql.insert(target, table, rows)


def _replace(target: Connection, table: Table, rows: Rows) -> None:
    target.execute(delete(table))
    sql.insert(target, table, rows)


def _tuples(rows: Iterable[Sequence[Any]]) -> Rows:
    return list(map(tuple, rows))
