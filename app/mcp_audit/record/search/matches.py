"""Says why a search lists a row: the text that matched, with what stands around it."""

import re
from collections.abc import Iterable, Sequence
from typing import Final

from msgspec.structs import astuple

from mcp_audit.filters.terms import Filter, Text
from mcp_audit.record.store.queries import Queries, Query
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.views import (
    Call,
    Frame,
    MatchedCall,
    MatchedFrame,
    MatchedSession,
    Page,
    Session,
    TextMatch,
)

_BEFORE: Final = 24
_AFTER: Final = 60
_LONGEST_MATCH: Final = 200
_ROWS_AT_ONCE: Final = 100


async def in_calls(record: Queries, query: Query, page: Page[Call]) -> Page[Call]:
    """The page, with a `match` in each call if the filter looks for text."""
    if not (terms := await _terms(record, query)):
        return page
    found: dict[int | None, TextMatch] = {}
    for ids in _chunks([call.id for call in page.items]):
        async for batch in record.all_frames("kind:*", also=frames.c.call_id.in_(ids)):
            for frame in batch:
                if frame.call_id not in found and (match := _in_frame(terms, frame)):
                    found[frame.call_id] = match
    return Page([MatchedCall(*astuple(call), found.get(call.id)) for call in page.items], page.next_cursor)  # type: ignore[call-arg]


async def in_frames(record: Queries, query: Query, page: Page[Frame]) -> Page[Frame]:
    """Likewise. The frames of the page may be previews, so they are read again."""
    if not (terms := await _terms(record, query)):
        return page
    found: dict[int, TextMatch | None] = {}
    for ids in _chunks([frame.id for frame in page.items]):
        async for batch in record.all_frames("kind:*", also=frames.c.id.in_(ids)):
            found |= {frame.id: _in_frame(terms, frame) for frame in batch}
    return Page([MatchedFrame(*astuple(frame), found.get(frame.id)) for frame in page.items], page.next_cursor)  # type: ignore[call-arg]


async def in_sessions(record: Queries, query: Query, page: Page[Session]) -> Page[Session]:
    """Likewise, from each session's first frame that holds the filter's first text."""
    if not (terms := await _terms(record, query)):
        return page
    items: list[Session] = []
    for session in page.items:
        wanted = Filter((terms[0][0], *record.filter(f"session:{session.id}").terms))
        first = (await record.frames(wanted, 1)).items
        items.append(MatchedSession(*astuple(session), _in_frame(terms, first[0]) if first else None))  # type: ignore[call-arg]
    return Page(items, page.next_cursor)


async def _terms(record: Queries, query: Query) -> list[tuple[Text, list[str]]]:
    """Each with the markers that stand for its text."""
    wanted = [term for term in record.filter(query).terms if isinstance(term, Text) and not term.negated]
    if not wanted:
        return []
    from mcp_audit.record.search.secret_values import RecordText

    return [
        (term, await term.markers() if isinstance(term, RecordText) else []) for term in wanted if term.key != "arg"
    ]


def _chunks(ids: Sequence[int]) -> Iterable[Sequence[int]]:
    return (ids[start : start + _ROWS_AT_ONCE] for start in range(0, len(ids), _ROWS_AT_ONCE))


def _in_frame(terms: list[tuple[Text, list[str]]], frame: Frame) -> TextMatch | None:
    payload, rpc_id = frame.as_sent(), bytes(frame.rpc_id).decode()
    for term, markers in terms:
        for needle in term.needles:
            if place := needle.locate(payload):
                return _excerpt(*place)
        for marker in markers:
            if (start := (text := payload.decode(errors="replace")).find(marker)) >= 0:
                return _excerpt(text, start, start + len(marker))
        if term.reads_names and rpc_id != "null" and term.in_name(rpc_id):
            return TextMatch("JSON-RPC id ", rpc_id, "")
    return None


def _excerpt(text: str, start: int, end: int) -> TextMatch:
    end = min(end, start + _LONGEST_MATCH)
    before = ("…" if start > _BEFORE else "") + text[max(0, start - _BEFORE) : start]
    after = text[end : end + _AFTER] + ("…" if len(text) > end + _AFTER else "")
    return TextMatch(*(re.sub(r"\s+", " ", part) for part in (before, text[start:end], after)))
