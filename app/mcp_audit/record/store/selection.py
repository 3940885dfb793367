"""The calls or frames that a filter picks, in order, read in short transactions."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import ColumnElement, Connection, FromClause, Select, and_, func, literal, or_, select, true

from mcp_audit.filters import Filter
from mcp_audit.filters.pattern import Pattern
from mcp_audit.filters.terms import Term, Text
from mcp_audit.filters.text import Needle
from mcp_audit.record.store import sql
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.index_hints import index_hints, request_id_hints
from mcp_audit.record.store.projection import FRAME_SOURCE
from mcp_audit.record.store.schema import calls, frames
from mcp_audit.record.store.sql import Condition

if TYPE_CHECKING:  # Searching text loads redaction, so it is imported only for a filter that has text.
    from mcp_audit.record.search.text import Search

T = TypeVar("T")
Key = tuple[int, ...]
"""A place in the order: a call's start and id, or a frame's id."""

_FIRST_WINDOW, _WIDEST_WINDOW = 256, 16384
_AT_ONCE = 3
_FIRST_INDEXED_WINDOW = 1024
"""Common text fills a page from the windows before this one, in less time than the search index takes to read."""


class Selection:
    def __init__(
        self,
        database: Database,
        source: FromClause,
        order: Sequence[ColumnElement[int]],
        where: Condition,
        searches: list["Search"],
    ) -> None:
        self.database = database
        self.source = source
        self.order = order
        self.where = where
        self._searches = searches
        self.is_whole_search = True
        """False for one of several steps of a search, whose empty result must not raise MissingKeyError."""

    @classmethod
    async def of_calls(cls, database: Database, query: Filter, also: Condition | None = None) -> "Selection":
        texts = await _texts(database, query)

        def plan(connection: Connection) -> "Selection":
            where = and_(Conditions(connection).on_calls(_keyed(query)), true() if also is None else also)
            where = and_(where, *request_id_hints(connection, query, where))
            return cls(database, calls, tuple(calls.c["started_at", "id"]), where, _searches(connection, texts, calls))

        return await database.read(plan)

    @classmethod
    async def of_frames(cls, database: Database, query: Filter, also: Condition | None = None) -> "Selection":
        """The recorder's own events, which belong to no session, are left out unless a `kind:` term asks for them."""
        texts = await _texts(database, query)

        def plan(connection: Connection) -> "Selection":
            where = [Conditions(connection).on_frames(_keyed(query))]
            where += index_hints(connection, query) if also is None else [also]
            if not any(term.key == "kind" and not term.negated for term in query.terms):
                where.append(or_(frames.c.kind != "event", frames.c.session_id.is_not(None)))
            return cls(database, FRAME_SOURCE, (frames.c.id,), and_(*where), _searches(connection, texts, frames))

        return await database.read(plan)

    def select(self, *columns: Any) -> Select[Any]:
        return select(*columns).select_from(self.source)

    async def windows(self, after: Key | None = None, newest_first: bool = False) -> AsyncGenerator[Condition]:
        """Conditions that together pick the whole selection, in order. There is only one unless text is searched."""
        if not self._searches:
            yield and_(self.where, self._beyond(after, newest_first))
            return
        from_start, where = after is None, self.where
        size, ahead, more = _FIRST_WINDOW, deque[asyncio.Task[Condition]](), True
        try:
            while more or ahead:
                # A search that goes far runs on several connections at once.
                while more and len(ahead) < (_AT_ONCE if size == _WIDEST_WINDOW else 1):
                    if size == _FIRST_INDEXED_WINDOW:
                        for search in self._searches:
                            where = and_(where, await self.database.read(search.use_index))
                    window, after = await self.database.read(self._window, where, after, newest_first, size)
                    ahead.append(asyncio.create_task(self.database.read(self._search, window)))
                    size, more = min(size * 2, _WIDEST_WINDOW), after is not None
                window = await ahead.popleft()
                if from_start and self.is_whole_search:
                    for search in self._searches:
                        await search.report_missing_key(finished=not (more or ahead))
                yield window
        finally:
            await asyncio.gather(*ahead, return_exceptions=True)

    async def batches(
        self,
        columns: Sequence[Any],
        convert: Callable[[Connection, Sequence[Any]], tuple[list[T], Key]],
        size: int,
        after: Key | None = None,
        newest_first: bool = False,
    ) -> AsyncGenerator[list[T]]:
        """`convert` gets up to `size` rows. It gives the items for as many as it likes, and the key of the last."""

        def read(connection: Connection, window: Condition, after: Key | None) -> tuple[list[T], Key | None]:
            query = self._ordered(self.select(*columns).where(self._beyond(after, newest_first), window), newest_first)
            rows = sql.many_rows(connection, query.limit(size))
            if not rows:
                return [], None
            items, last = convert(connection, rows)
            return items, last if len(rows) == size or len(items) < len(rows) else None

        async with aclosing(self.windows(after, newest_first) if self._searches else self.windows()) as windows:
            async for window in windows:
                place = None if self._searches else after
                while True:
                    items, place = await self.database.read(read, window, place)
                    if items:
                        yield items
                    if place is None:
                        break

    async def count(self) -> int:
        total = 0
        async for window in self.windows():
            query = self.select(func.count()).where(window)
            total += await self.database.read(Connection.scalar, query) or 0
        return total

    def _window(
        self, connection: Connection, where: Condition, after: Key | None, newest_first: bool, size: int
    ) -> tuple[Condition, Key | None]:
        # Bounds come first: SQLite takes the first of two that limit the same index.
        window = and_(self._beyond(after, newest_first), where)
        edge = connection.execute(
            self._ordered(self.select(*self.order).where(window), newest_first).offset(size).limit(1)
        ).first()
        if edge is not None:
            window = and_(self._beyond(tuple(edge), not newest_first, inclusive=True), window)
        return window, None if edge is None else tuple(edge)

    def _search(self, connection: Connection, window: Condition) -> Condition:
        for search in self._searches:
            window = and_(window, search.narrow(connection, self.source, window))
        return window

    def _ordered(self, query: Select[Any], newest_first: bool) -> Select[Any]:
        return query.order_by(*(column.desc() if newest_first else column for column in self.order))

    def _beyond(self, key: Key | None, newest_first: bool, inclusive: bool = False) -> Condition:
        if key is None:
            return true()
        sign = "<" if newest_first else ">"
        past = self.order[-1].bool_op(f"{sign}=" if inclusive else sign)(literal(key[-1], self.order[-1].type))
        if len(key) == 1:
            return past
        first, value = self.order[0], literal(key[0], self.order[0].type)
        return and_(first.bool_op(sign + "=")(value), or_(first != value, past))


def _keyed(query: Filter) -> list[Term]:
    return [term for term in query.terms if not isinstance(term, Text)]


async def _texts(database: Database, query: Filter) -> list[tuple[Text, list[str]]]:
    """Each term of plain text, with the markers that stand for it in the record."""
    texts = [term for term in query.terms if isinstance(term, Text)]
    if not texts:
        return []
    from mcp_audit.record.search.secret_values import RecordText

    if negated := next((term for term in texts if isinstance(term, RecordText) and term.negated), None):
        await negated.secrets.refuse_negated_secrets(query, partial(_is_in_clear, database))
    return [(term, await term.markers() if isinstance(term, RecordText) else []) for term in texts]


async def _is_in_clear(database: Database, text: str) -> bool:
    query = Filter((Text((Needle(Pattern((text,))),)),))
    return bool(await (await Selection.of_frames(database, query)).count())


def _searches(connection: Connection, texts: list[tuple[Text, list[str]]], owner: FromClause) -> list["Search"]:
    if not texts:
        return []
    from mcp_audit.record.search.text import ArgumentSearch, Search

    return [
        (ArgumentSearch if term.key == "arg" else Search)(connection, term, markers, owner) for term, markers in texts
    ]
