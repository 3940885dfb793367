"""The stream of frames, of one session or of all."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from mcp_audit.base import text
from mcp_audit.base.errors import NotFoundError
from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.inspector import stored_frame
from mcp_audit.interfaces.tui.listing import TableScreen
from mcp_audit.interfaces.tui.paint import Span, Spans, Tone
from mcp_audit.interfaces.tui.table import Column
from mcp_audit.interfaces.tui.view import Target
from mcp_audit.protocol.constants import ANSWERED, FAILURES
from mcp_audit.record.search import matches
from mcp_audit.record.store.queries import cursor_of
from mcp_audit.record.store.views import Frame, Page, Session

if TYPE_CHECKING:
    from mcp_audit.interfaces.tui.app import Viewer

_PREVIEW = 16_000
_ANSWERED = (*ANSWERED, "unsupported")
_TONES: dict[str, Tone] = {"stderr": "warn", "invalid": "bad", "req": "key", "resp": "plain", "notif": "accent"}


class Frames(TableScreen[Frame]):
    item_name = "frames"
    follows = "bottom"
    hints = "enter inspect,esc back,/ filter,p pause,f follow,s tools,c capabilities,y copy,e export,r replay"

    def __init__(
        self, viewer: Viewer, query: str = "", session_id: str | None = None, at: Target | None = None
    ) -> None:
        self._at = at
        self._session_id = session_id
        self._session: Session | None = None
        self.breadcrumb = session_id or "frames"
        self.fixed_filter = f"session:{session_id}" if session_id else ""
        super().__init__(viewer, query)

    def columns(self) -> Sequence[Column[Frame]]:
        origin: list[Column[Frame]] = [
            Column("SESSION", lambda row: cells.plain(row.session_id, "key"), drop_order=1),
            Column("SERVER", lambda row: cells.plain(row.server), drop_order=2),
        ]
        return [
            Column("TIME", lambda row: self.clock.when(row.at, precise=True)),
            *(() if self._session_id else origin),
            Column("KIND", lambda row: cells.plain(f"{cells.ARROWS[row.direction]} {row.kind}", _tone(row))),
            Column("CALL", _name, 26, full_row=_output),
            Column("STATUS", lambda row: cells.status(row) if _shows_status(row) else ()),
            Column("TOOK", lambda row: self.clock.took(row, row.at) if _shows_status(row) else (), right=True),
            Column("SIZE", lambda row: cells.plain(text.size(row.size) if row.size else "", "muted"), 9, True, 3),
            Column("DETAIL", _detail, None, min_width=16),
        ]

    async def fill(self) -> None:
        if self._at and (frame := await self._first_frame(self._at)):
            self.window.center_on(frame)
        self._at = None
        await self.window.read(self._fetch)
        if self._session_id:
            self._session = await self.record.session(self._session_id)

    @property
    def target(self) -> Target:
        row = self.window.selected
        return Target(row.session_id, row.call_id, row.id) if row else Target(self._session_id)

    def summary(self) -> Spans:
        if not (session := self._session):
            return ()
        errors: Span = (f", {cells.plural(session.errors, 'error')}" if session.errors else "", "bad")
        parties = f"{session.client or 'client'} → {session.server}"
        return [(parties, "plain"), (f"  {cells.plural(session.calls, 'call')}", "muted"), errors]

    async def _first_frame(self, of: Target) -> Frame | None:
        with suppress(NotFoundError):
            if of.frame_id:
                return await stored_frame(self.record, of.frame_id, _PREVIEW)
            if of.call_id:
                return next(iter((await self.record.call(of.call_id, _PREVIEW)).frames), None)
        return None

    async def _fetch(self, row: Frame | None, limit: int, upwards: bool) -> Page[Frame]:
        query, found = self.record.filter(self.terms), Page[Frame]([], cursor_of(row) if row else None)
        while True:
            page = await self.record.frames(query, limit, found.next_cursor, newest_first=upwards, preview=_PREVIEW)
            found.items += (frame for frame in page.items if "kind" in query.keys or not _is_routine(frame))
            found.next_cursor = page.next_cursor
            if page.next_cursor is None or len(found.items) >= limit:
                return await matches.in_frames(self.record, query, found)


def _is_routine(frame: Frame) -> bool:
    """A bare HTTP success that only accepts a message, or opens the stream of a call's answer."""
    accepted = frame.http_status == 202 or (frame.http_status == 200 and frame.call_id is not None)
    return frame.kind == "http" and accepted and not frame.size


def _shows_status(frame: Frame) -> bool:
    """Whether this row shows the call's status. The response does, or the request if there is no response."""
    if frame.kind == "resp":
        return frame.status != "pending"
    return frame.status not in _ANSWERED if frame.kind == "req" else frame.call_id is None


def _tone(frame: Frame) -> Tone:
    return "bad" if frame.kind == "http" and (frame.http_status or 0) >= 400 else _TONES.get(frame.kind, "muted")


def _name(frame: Frame) -> Spans:
    return (
        cells.plain(frame.tool or frame.method, "muted")
        if frame.kind == "http"
        else cells.name(frame.method, frame.tool)
    )


def _output(frame: Frame) -> Spans:
    return _detail(frame) if frame.kind == "stderr" or (frame.kind == "invalid" and not frame.status) else ()


def _detail(frame: Frame) -> Spans:
    tone = "bad" if frame.kind == "resp" and frame.status in FAILURES else _tone(frame)
    if tone not in ("warn", "bad"):
        tone = "plain" if frame.kind == "req" else "muted"
    return cells.matched_text(frame) or [(cells.gist(frame), tone)]
