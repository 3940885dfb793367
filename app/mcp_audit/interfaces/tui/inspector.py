"""A call with all its frames, or a frame that belongs to no call."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from mcp_audit.base import text
from mcp_audit.base.errors import NotFoundError
from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.layout import GAP, Block, fields, heading
from mcp_audit.interfaces.tui.paint import Spans, Tone
from mcp_audit.interfaces.tui.reader import TextScreen
from mcp_audit.interfaces.tui.view import Target
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import CallDetail, Frame

if TYPE_CHECKING:
    from mcp_audit.interfaces.tui.app import Viewer

_TONES: dict[str, Tone] = {"stderr": "warn", "invalid": "bad"}
_STATUS_BLOCK = 1


class Inspector(TextScreen):
    hints = "esc back,tab next frame,/ search,y copy,o session,r replay,c capabilities,e export"

    def __init__(self, viewer: Viewer, about: Target) -> None:
        super().__init__(viewer, about)
        self.breadcrumb = f"call {about.call_id}" if about.call_id else f"frame {about.frame_id}"
        self.document.marks_section = bool(about.call_id)
        self._call: CallDetail | None = None
        self._starts: dict[int, int] = {}
        """The block with which each frame begins."""

    @property
    def target(self) -> Target:
        marked = next((frame for frame, block in self._starts.items() if block == self.document.section), None)
        return self.about._replace(frame_id=marked) if self._call else self.about

    def summary(self) -> Spans:
        if not (call := self._call):
            return ()
        gap: Spans = [("  ", "plain")]
        took = self.clock.took(call, call.started_at)
        return [*cells.name(call.method, call.tool), *gap, *cells.status(call), *gap, *took]

    async def load(self) -> None:
        if self.about.call_id:
            try:
                await self._load_call(self.about.call_id)
            except NotFoundError:  # Pruning can take a call and leave its later frames.
                if self._call or not self.about.frame_id:
                    raise
                self.about = self.about._replace(call_id=None)
        if not self.about.call_id and self.about.frame_id and not self.document.blocks:
            frame = await stored_frame(self.record, self.about.frame_id)
            self.document.show([_about_frame(frame), *await asyncio.to_thread(_frame_blocks, frame, None)])

    def paint_body(self) -> None:
        if self._call and self._call.status == "pending":
            blocks = list(self.document.blocks)
            blocks[_STATUS_BLOCK] = self._outcome(self._call)
            self.document.blocks = blocks
        super().paint_body()

    async def _load_call(self, call_id: int) -> None:
        # A call that has ended can still gain a frame, such as an answer after its cancellation.
        if self._call and len((await self.record.call(call_id, 0)).frames) == len(self._starts):
            return
        call = await self.record.call(call_id)
        parts = await asyncio.to_thread(lambda: [_frame_blocks(frame, call.started_at) for frame in call.frames])
        what = " ".join(filter(None, (call.method, call.tool, call.subject)))
        blocks = [fields([("Call", what)], "strong"), self._outcome(call), _about_call(call)]
        for frame, part in zip(call.frames, parts, strict=True):
            self._starts[frame.id] = len(blocks) + 1
            blocks += part
        if not self._call and (start := self._starts.get(self.about.frame_id or 0)):
            is_first = self.about.frame_id == call.frames[0].id
            self.document.section, self.document.top = start, (0 if is_first else start, 0)
        call.frames = []
        self._call, self.about = call, self.about._replace(session_id=call.session_id)
        self.document.show(blocks)

    def _outcome(self, call: CallDetail) -> Block:
        status = "".join(words for words, _ in cells.status(call)) + (f": {call.error}" if call.error else "")
        status += f" ({cells.WAITING[call.waiting]})" if call.waiting else ""
        took = "".join(words for words, _ in self.clock.took(call, call.started_at))
        return fields(
            [("Status", status), ("Waiting" if call.status == "pending" else "Took", took)],
            cells.status_tone(call.status),
        )


async def stored_frame(record: Queries, frame_id: int, preview: int | None = None) -> Frame:
    try:
        return await record.frame(frame_id, preview)
    except NotFoundError:
        raise NotFoundError("The frame is no longer in the record.") from None


def _moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"


def _about_call(call: CallDetail) -> Block:
    return fields(
        {
            "First byte": text.duration(call.first_byte_ms),
            "HTTP status": call.http_status,
            "Started": _moment(call.started_at),
            "Server": f"{call.server}, session {call.session_id}",
            "Caller": call.caller,
            **call.common_facts(),
        }.items()
    )


def _about_frame(frame: Frame) -> Block:
    server = frame.server and f"{frame.server}, session {frame.session_id}"
    return fields({"At": _moment(frame.at), "Status": frame.status, "Server": server, "Caller": frame.caller}.items())


def _frame_blocks(frame: Frame, start: datetime | None) -> Sequence[Block]:
    facts = (
        f"{cells.ARROWS[frame.direction]} {frame.kind} {frame.method or ''}".strip(),
        start and f"+{text.duration((frame.at - start).total_seconds() * 1000)}",
        frame.size and text.size(frame.size),
        frame.redacted and "redacted",
        frame.truncated and "not stored whole",
    )
    blocks = [GAP, heading("   ".join(fact for fact in facts if fact), _TONES.get(frame.kind, "key"))]
    if body := frame.pretty():
        is_json = bytes(memoryview(frame.payload)[:1]) != b'"'
        blocks.append(Block(body, _TONES.get(frame.kind, "plain"), json=is_json))
    elif frame.size:
        blocks.append(Block("The payload is not in the record.", "muted"))
    return [*blocks, Block(frame.head, "muted")] if frame.head else blocks
