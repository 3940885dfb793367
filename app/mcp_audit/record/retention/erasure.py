"""Erasure on request: finds what a filter matches, and erases it in steps."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from mcp_audit import filters
from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.users import local_user
from mcp_audit.filters.pattern import Pattern
from mcp_audit.filters.terms import Term, Text
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.record import erased_texts
from mcp_audit.record.evidence import entries
from mcp_audit.record.evidence.entries import HAS_TEXT, IS_ACCESS_ENTRY, Amendment
from mcp_audit.record.retention import journals, space, text_copies
from mcp_audit.record.retention.payload_erasure import erase_payloads
from mcp_audit.record.retention.pruning import PAUSE, count
from mcp_audit.record.retention.removal import counted
from mcp_audit.record.search.secret_values import RecordText, literals
from mcp_audit.record.store import sql
from mcp_audit.record.store.conditions import PENDING
from mcp_audit.record.store.marks import mark, set_mark
from mcp_audit.record.store.queries import Query
from mcp_audit.record.store.schema import blobs, calls, frames
from mcp_audit.record.store.selection import Key, Selection
from mcp_audit.record.store.sql import Condition
from mcp_audit.relay.http.settings_changes import forget_names
from mcp_audit.relay.journal import reader

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_STEP = 500


class Erased(Struct):
    frames: int = 0
    calls: int = 0
    """Those that were erased whole."""
    pending: int = 0
    """Those of them that may yet get an answer."""
    shared: int = 0
    """Large payloads that frames outside the filter have too."""

    other_rows: int = 0
    """Where no frame matches: the rows that hold a copy of the text all the same."""
    kept_in: list[str] = []
    """The columns of names that still hold the text."""

    def __str__(self) -> str:
        if self.other_rows and not self.frames:
            return f"copies of the text in {counted(self.other_rows, 'row')}"
        calls = f" ({counted(self.calls, 'call')})" if self.calls else ""
        return f"the payloads of {counted(self.frames, 'frame')}{calls}"


class TextEraser:
    """Drops each value that holds all of a filter's plain texts, or markers that stand for them."""

    def __init__(self, texts: list[tuple[Text, list[str]]]) -> None:
        self._texts = texts

    def holds(self, text: str) -> bool:
        data = text.encode()
        return bool(self._texts) and all(
            any(needle.may_be_in(data) and needle.in_text(data) for needle in term.needles)
            or any(marker in text for marker in markers)
            for term, markers in self._texts
        )

    def text(self, text: str) -> str | None:
        return None if self.holds(text) else text

    def command(self, words: tuple[str, ...]) -> tuple[str, ...] | None:
        return None if self.holds(" ".join(words)) else words

    head = text


class Erasure:
    """Covers what the record held when it was first counted or run."""

    def __init__(self, record: "OpenRecord", query: Query, by: str | None = None, reason: str | None = None) -> None:
        asked = record.filter(query)
        if not asked.terms:
            raise AuditError("The filter is empty. Say what to erase, such as a text, caller:NAME or session:ID.")
        if all(term.negated and term.key in ("", "word") for term in asked.terms):
            raise AuditError(
                "The filter only leaves out a text, so it would erase everything else. If you mean that, add a term "
                "such as server:NAME. To erase a text that starts with a minus, quote it. In a shell: '\"-text\"'."
            )
        self._record, self._filter = record, replace(asked, terms=tuple(map(_for_erasure, asked.terms)))
        self._texts = [term for term in self._filter.terms if isinstance(term, RecordText) and term.erasing]
        self._is_only_text = len(self._texts) == len(asked.terms)
        if reason and any(term.in_name(reason) and not term.in_name("") for term in self._texts):
            raise AuditError("The reason is kept, and it repeats the text to erase. Give a ticket's number instead.")
        reason = reason and record.secret_search.keys.redact(reason)
        self._entry = Amendment(by or local_user(), reason, sorted(key or "text" for key in self._filter.keys))
        self._newest: tuple[int, int] | None = None

    async def count(self) -> Erased:
        total, eraser = Erased(), await self._eraser()
        async for column, owners in self._steps():
            await self._record.database.read(_count_erasable, column, owners, total)
        if self._is_only_text and not total.frames:
            total.other_rows = len(await self._record.database.read(text_copies.find, eraser))
        for term in self._texts:
            await term.secrets.report_missing_key(literals(term), bool(total.frames or total.other_rows))
        total.kept_in = await self._kept_in(eraser)
        return total

    async def run(self, scrubs: bool = True) -> Erased:
        """Each call is erased in one transaction, so that the same filter finds the rest after an interruption."""
        total, blob_ids, eraser = Erased(), set[int](), await self._eraser()
        async for column, owners in self._steps():
            if await self._record.database.read(_erasable, column, owners):
                blob_ids |= await self._record.indexer.amend(partial(self._erase, column, owners, total, eraser))
                await asyncio.sleep(PAUSE)
        if self._is_only_text:
            texts = [text for term in self._texts for text in literals(term)]
            await self._record.database.write(erased_texts.remember, self._record.settings, texts)
            forget_names(self._record.settings, eraser.holds)
            swept = await sweep(self._record, eraser, entries.ERASE, self._entry)
            total.other_rows = 0 if total.frames else swept
        total.shared = await self._record.database.read(_existing, blob_ids)
        if scrubs:
            await scrub(self._record)
        total.kept_in = await self._kept_in(eraser)
        return total

    async def _eraser(self) -> TextEraser:
        return TextEraser([(term, await term.markers()) for term in self._texts])

    async def _kept_in(self, eraser: TextEraser) -> list[str]:
        return await self._record.database.read(text_copies.names_holding, eraser.holds) if self._texts else []

    def _erase(
        self, column: Any, owners: list[int], total: Erased, eraser: TextEraser, connection: Connection, batch: Batch
    ) -> set[int]:
        if not (ids := _count_erasable(connection, column, owners, total)):
            return set()
        erased = erase_payloads(connection, batch, ids, self._entry)
        if self._texts and not self._is_only_text:
            touched = {frame.session_id for frame in erased if frame.session_id}
            text_copies.apply(connection, batch, text_copies.find(connection, eraser, touched))
        return {frame.blob_id for frame in erased if frame.blob_id}

    async def _steps(self) -> AsyncIterator[tuple[Any, list[int]]]:
        """Ids for a column of `frames`. Calls are taken whole, unless the filter picks frames by kind or direction."""
        database, indexer = self._record.database, self._record.indexer
        if not self._newest:
            await indexer.catch_up(wanted=[run for run in reader.runs(indexer.folder) if run.is_access_log])
        self._newest = self._newest or await database.read(lambda c: (mark(c, "call"), mark(c, "frame")))
        stored, taken_whole = frames.c.id + 0 <= self._newest[1], set[int]()
        single: Condition = HAS_TEXT & stored
        if not self._filter.keys & {"kind", "dir"}:
            single &= calls.c.id.is_(None) | (frames.c.kind == "event") if self._texts else calls.c.id.is_(None)
            whole = await Selection.of_calls(database, self._filter, calls.c.id + 0 <= self._newest[0])
            whole.is_whole_search = False
            async for owners in whole.batches(whole.order, _ids, _STEP):
                taken_whole.update(owners if self._texts else ())
                yield frames.c.call_id, owners
        selections = [await Selection.of_frames(database, self._filter, single)]
        if self._texts:
            of_events = replace(self._filter, terms=(*self._filter.terms, *filters.parse("kind:event").terms))
            selections.append(await Selection.of_frames(database, of_events, IS_ACCESS_ENTRY & stored))
        for selection in selections:
            selection.is_whole_search = False
            async for owners in selection.batches(selection.order, _ids, _STEP):
                yield frames.c.id, await database.read(_outside, owners, taken_whole)


async def sweep(record: "OpenRecord", cleaner: text_copies.Cleaner, topic: str, entry: Amendment) -> int:
    """Clean the copies of text outside frames, throughout the record. Gives the number of rows that changed."""

    def work(connection: Connection, batch: Batch) -> int:
        entry_frame, changes = batch.add_event(times.now(), topic, entry), text_copies.find(connection, cleaner)
        text_copies.apply(connection, batch, changes)
        for name in ("last_amendment", "last_erasure"):
            set_mark(connection, name, entry_frame.id)
        return len(changes)

    return await record.indexer.amend(work) if await record.database.read(text_copies.find, cleaner) else 0


async def scrub(record: "OpenRecord") -> None:
    """Leave no copy of what has been erased or removed, in the database's files or in this node's journals."""
    newest = await record.database.read(mark, "last_amendment")
    if newest > await record.database.read(mark, "last_scrubbed"):
        await journals.scrub(record)
        await asyncio.to_thread(journals.drop_log_intents, record.settings)
        try:
            await space.rewrite(record.database)
        except AuditError as error:
            raise AuditError(f"{error} Copies of what was erased remain until you run this command again.") from error
        await record.database.write(set_mark, "last_scrubbed", newest)


def _for_erasure(term: Term) -> Term:
    """Text to erase is looked for in all of a frame, and also as a URL spells it."""
    if not isinstance(term, RecordText) or term.negated:
        return term
    encoded = {quote(needle.text, safe="*") for needle in term.needles} - {needle.text for needle in term.needles}
    in_urls = tuple(type(term.needles[0])(Pattern(tuple(text.split("*")))) for text in sorted(encoded))
    return replace(term, needles=term.needles + in_urls, erasing=True)


def _ids(_connection: Connection, rows: Sequence[Any]) -> tuple[list[int], Key]:
    return [row[-1] for row in rows], tuple(rows[-1])


def _outside(connection: Connection, frame_ids: list[int], call_ids: set[int]) -> list[int]:
    rows = connection.execute(select(*frames.c["id", "call_id"]).where(sql.among(connection, frames.c.id, frame_ids)))
    return [number for number, call_id in rows if call_id not in call_ids]


def _erasable(connection: Connection, column: Any, owners: list[int]) -> Sequence[Any]:
    return connection.execute(
        select(frames.c.id, column).where(sql.among(connection, column, owners), HAS_TEXT | IS_ACCESS_ENTRY)
    ).all()


def _count_erasable(connection: Connection, column: Any, owners: list[int], total: Erased) -> list[int]:
    rows = _erasable(connection, column, owners)
    total.frames += len(rows)
    if column is frames.c.call_id:
        total.calls += len(call_ids := {row[1] for row in rows})
        total.pending += count(connection, calls, PENDING, sql.among(connection, calls.c.id, call_ids))
    return [row[0] for row in rows]


def _existing(connection: Connection, blob_ids: set[int]) -> int:
    return count(connection, blobs, sql.among(connection, blobs.c.id, blob_ids))
