"""Traffic that 0.1.0 indexed. It lacked some of today's rules, so `check` applies those when it runs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, and_, exists, select

from mcp_audit.filters import Filter
from mcp_audit.protocol.jsontext import has_non_finite
from mcp_audit.protocol.messages import NO_ERROR, parse
from mcp_audit.record.findings.risks.evidence import risks_of
from mcp_audit.record.findings.rules import lint, non_finite, results, risky_results
from mcp_audit.record.findings.rules.base import UncheckedError
from mcp_audit.record.findings.tools.pages import PageCache, ToolFault
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.payloads import stored_payload
from mcp_audit.record.store.schema import frames, marks, sessions
from mcp_audit.record.store.schema.checks import listings
from mcp_audit.record.store.selection import Selection
from mcp_audit.record.store.sql import Condition

_LAST_OLDER_FRAME = "last_older_frame"
"""The mark that migration 0005 sets."""


class Violation(NamedTuple):
    rule: str
    message: str
    server: str
    tool: str | None
    side: str


Occurrences = dict[Violation, tuple[int, Any]]
"""How often each occurred, and its latest frame."""


def is_unfinished_list() -> Condition:
    """A page of tools that 0.1.0 did not compare in full, because no later page of its session ended the list."""
    page, last_page, last_frame = listings.alias(), listings.alias(), frames.alias()
    finished = exists().where(
        last_frame.c.session_id == frames.c.session_id,
        last_frame.c.id >= frames.c.id,
        last_page.c.frame_id == last_frame.c.id,
        last_page.c.pages.is_not(None),
    )
    last_older = select(marks.c.value).where(marks.c.name == _LAST_OLDER_FRAME).scalar_subquery()
    older_pages = select(page.c.frame_id).where(page.c.frame_id <= last_older)
    return and_(frames.c.id.in_(older_pages), frames.c.method == "tools/list", ~finished)


async def violations(database: Database, query: Filter, kind: str, most: int) -> Occurrences:
    """`kind` is `protocol`, `risk` or `lint`."""
    found: Occurrences = {}
    if last_older := await database.read(mark, _LAST_OLDER_FRAME):
        wanted = and_(frames.c.id <= last_older, frames.c.kind != "event", ~frames.c.truncated)
        if kind == "risk":
            wanted &= and_(frames.c.kind == "resp", frames.c.method.in_(risky_results.METHODS))
        faults = {"protocol": _faults, "risk": _risks, "lint": _lint}[kind]
        selection = await Selection.of_frames(database, query, wanted)
        columns = frames.c["id", "kind", "direction", "method", "call_id", "session_id", "payload", "blob_id"]
        async for window in selection.windows():
            await database.read(
                _collect, selection.select(*columns, sessions.c.server).where(window), faults, found, most
            )
    return found


def _collect(
    connection: Connection,
    query: Select[Any],
    faults: Callable[[Any, bytes, PageCache], Iterator[ToolFault]],
    found: Occurrences,
    most: int,
) -> None:
    pages = PageCache()
    for frame in connection.execute(query):
        data = stored_payload(connection, frame.id) if frame.blob_id else (frame.payload or "").encode()
        side = "client" if frame.direction == "c2s" else "server"
        for rule, tool, message in faults(frame, data, pages):
            violation = Violation(rule, f"Tool {tool}: {message}" if tool else message, frame.server, tool, side)
            if violation in found or len(found) < most:
                count, latest = found.get(violation, (0, frame))
                found[violation] = count + 1, frame if frame.id > latest.id else latest


def _risks(frame: Any, data: bytes, _pages: PageCache) -> Iterator[ToolFault]:
    try:
        yield from ((risk.rule, risk.tool, risk.message) for risk in risks_of(frame.method, data))
    except UncheckedError as limit:
        yield "check-failed", None, str(limit)


def _lint(frame: Any, data: bytes, pages: PageCache) -> Iterator[ToolFault]:
    if frame.kind != "resp":
        if fault := lint.DEPRECATED_METHODS.get(frame.method):
            yield fault[0], None, fault[1]
    elif frame.method == "tools/list" and (message := parse(data)):
        yield from pages.read(message, data, frame.id, frame.blob_id).lint
    elif frame.method == "tools/call" and (message := parse(data)) and lint.is_large(message.result):
        yield lint.LARGE_RESULT[0], None, lint.LARGE_RESULT[1]


def _faults(frame: Any, data: bytes, pages: PageCache) -> Iterator[ToolFault]:
    if has_non_finite(data) and parse(data):
        yield non_finite.FAULT[0], None, non_finite.FAULT[1]
    if frame.kind != "resp" or (message := parse(data)) is None or message.error is not NO_ERROR:
        return
    try:
        for rule, fault in results.faults(frame.method, message, data, ""):
            yield rule, None, fault
        if frame.method == "tools/list":
            yield from pages.read(message, data, frame.id, frame.blob_id).faults(bool(message.result.result_type))
    except UncheckedError as limit:
        yield "check-failed", None, str(limit)
