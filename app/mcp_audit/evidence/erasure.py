"""Erasure on request: what a filter reaches, and the steps that take it away for good."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from sqlalchemy import Connection, func, select

from mcp_audit.errors import AuditError
from mcp_audit.evidence import entries, journals, space
from mcp_audit.evidence.blanking import blank
from mcp_audit.evidence.entries import IS_ERASABLE, Entry
from mcp_audit.evidence.pruning import PAUSE
from mcp_audit.evidence.removal import counted
from mcp_audit.filters.terms import Text
from mcp_audit.indexer.batch import Batch
from mcp_audit.store import sql
from mcp_audit.store.conditions import PENDING
from mcp_audit.store.queries import Query
from mcp_audit.store.schema import blobs, calls, frames
from mcp_audit.store.selection import Key, Selection
from mcp_audit.store.sql import Condition
from mcp_audit.users import local_user

if TYPE_CHECKING:
    from mcp_audit.record import Record

_STEP = 500


class Erased(Struct):
    frames: int = 0
    calls: int = 0
    """Those that were erased whole."""
    pending: int = 0
    """Those of them that may yet get an answer."""
    shared: int = 0
    """Large payloads that frames outside the filter have too."""

    def __str__(self) -> str:
        return f"the payloads of {counted(self.frames, 'frame')}" + f" ({counted(self.calls, 'call')})" * bool(
            self.calls
        )


class Erasure:
    """Covers what the record held when it was first counted or run."""

    def __init__(self, record: "Record", query: Query, by: str | None = None, reason: str | None = None) -> None:
        self._record, self._filter = record, record.filter(query)
        if not self._filter.terms:
            raise AuditError("The filter is empty. Say what to erase, such as a text, caller:NAME or session:ID.")
        texts = [term for term in self._filter.terms if isinstance(term, Text) and not term.negated]
        if reason and any(term.in_name(reason) and not term.in_name("") for term in texts):
            raise AuditError("The reason is kept, and it repeats the text to erase. Give a ticket's number instead.")
        self._entry = Entry(by or local_user(), reason, sorted(key or "text" for key in self._filter.keys))
        self._newest: tuple[int, int] | None = None

    async def count(self) -> Erased:
        total = Erased()
        async for column, owners in self._steps():
            await self._record.database.read(_tally, column, owners, total)
        return total

    async def run(self) -> Erased:
        """Each call is erased in one transaction, so that the same filter finds the rest after an interruption."""
        total, blob_ids = Erased(), set[int]()
        async for column, owners in self._steps():
            if await self._record.database.read(_erasable, column, owners):
                blob_ids |= await self._record.indexer.amend(partial(self._erase, column, owners, total))
                await asyncio.sleep(PAUSE)
        total.shared = await self._record.database.read(_existing, blob_ids)
        await scrub(self._record)
        return total

    def _erase(self, column: Any, owners: list[int], total: Erased, connection: Connection, batch: Batch) -> set[int]:
        if not (ids := _tally(connection, column, owners, total)):
            return set()
        return {frame.blob_id for frame in blank(connection, batch, ids, self._entry) if frame.blob_id}

    async def _steps(self) -> AsyncIterator[tuple[Any, list[int]]]:
        """Ids for a column of `frames`. Calls are taken whole, unless the filter picks frames by kind or direction."""
        database = self._record.database
        self._newest = self._newest or await database.read(
            lambda c: (entries.mark(c, "call"), entries.mark(c, "frame"))
        )
        loose: Condition = IS_ERASABLE & (frames.c.id + 0 <= self._newest[1])
        if not self._filter.keys & {"kind", "dir"}:
            loose &= calls.c.id.is_(None)
            whole = await Selection.of_calls(database, self._filter, calls.c.id + 0 <= self._newest[0])
            async for owners in whole.batches(whole.order, _ids, _STEP):
                yield frames.c.call_id, owners
        single = await Selection.of_frames(database, self._filter, loose)
        async for owners in single.batches(single.order, _ids, _STEP):
            yield frames.c.id, owners


async def scrub(record: "Record") -> None:
    """Leave no copy of what has been erased or removed, in the database's files or in this node's journals."""
    newest = await record.database.read(entries.mark, "last_amendment")
    if newest > await record.database.read(entries.mark, "last_scrubbed"):
        await journals.scrub(record)
        try:
            await space.rewrite(record.database)
        except AuditError as error:
            raise AuditError(f"{error} Copies of what was erased remain until you run this command again.") from error
        await record.database.write(entries.set_mark, "last_scrubbed", newest)


def _ids(_connection: Connection, rows: Sequence[Any]) -> tuple[list[int], Key]:
    return [row[-1] for row in rows], tuple(rows[-1])


def _erasable(connection: Connection, column: Any, owners: list[int]) -> Sequence[Any]:
    return connection.execute(
        select(frames.c.id, column).where(sql.among(connection, column, owners), IS_ERASABLE)
    ).all()


def _tally(connection: Connection, column: Any, owners: list[int], total: Erased) -> list[int]:
    rows = _erasable(connection, column, owners)
    total.frames += len(rows)
    if column is frames.c.call_id:
        total.calls += len(call_ids := {row[1] for row in rows})
        total.pending += len(
            connection.scalars(select(calls.c.id).where(PENDING, sql.among(connection, calls.c.id, call_ids))).all()
        )
    return [row[0] for row in rows]


def _existing(connection: Connection, blob_ids: set[int]) -> int:
    return (
        connection.scalar(select(func.count()).select_from(blobs).where(sql.among(connection, blobs.c.id, blob_ids)))
        or 0
    )
