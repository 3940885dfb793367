"""Writes frames. In SQLite, the text that a session's frames begin and end with is stored once, as a *template*.

Each frame that uses a template holds all of the template's text. Erasing a text from every frame therefore removes
it from the templates too.
"""

from bisect import bisect_left
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection

from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.schema.templates import RPC_ID, frame_rows, templates

_MATCHES_BEFORE_STORING: Final = 4
_SHORTEST_FRAME, _SHORTEST_TEMPLATE = 120, 40
"""With fewer characters, sharing is not worth its time."""
_MOST_FRAMES, _MOST_CHARACTERS, _OVERHEAD = 2**17, 2**21, 300
"""After so much, all is learned again. That bounds the memory, and the effect of one unusual frame."""
_BEFORE_AN_ID: Final = ('"id":', '"id": ', '"progressToken":', '"progressToken": ')


class _Template(Struct, gc=False):
    head_start: str
    head_end: str
    payload_start: str
    payload_end: str
    matches: int = 0
    id: int = 0
    """0 until a frame uses it."""
    last_frame: int = 0

    def row(self) -> tuple[int | str, ...]:
        return self.id, self.last_frame, self.head_start, self.head_end, self.payload_start, self.payload_end

    def narrowed(self, head: str, payload: str) -> "_Template":
        """What it has in common with these texts."""
        return _Template(
            *_common_ends(self.head_start, self.head_end, head),
            *_common_ends(self.payload_start, self.payload_end, payload),
        )


class FrameWriter:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._new: list[_Template] = []
        self._used: dict[int, _Template] = {}
        self._forget_templates()

    def write(self, connection: Connection, rows: list[FrameRow]) -> None:
        if not sql.is_sqlite(connection):
            sql.insert(connection, frames, list(map(astuple, rows)))
            return
        if self._frames > _MOST_FRAMES or self._characters > _MOST_CHARACTERS:
            self._forget_templates()
        self._frames += len(rows)
        values: list[Any] = []
        for frame in rows:
            values += astuple(frame)
            if (frame.head or frame.size >= _SHORTEST_FRAME) and (own := self._own_text(frame)):
                values[-2:] = own  # The head and the payload are replaced, and the template's id is added.
            else:
                values.append(None)
        sql.insert_values(connection, frame_rows, values)
        new, self._new = self._new, []
        sql.insert(connection, templates, [each.row() for each in new])  # The next batch may read these frames.

    def store(self, connection: Connection) -> None:
        """Note each template's last frame. Call it before the transaction ends."""
        used, self._used = self._used.values(), {}
        sql.upsert(connection, templates, [each.row() for each in used])

    def _forget_templates(self) -> None:
        self._latest: dict[tuple[str | None, str, bool, bool], _Template] = {}
        self._frames = self._characters = 0

    def _own_text(self, frame: FrameRow) -> tuple[str | None, str | None, int] | None:
        """What is left of the head and the payload beside a template, and its id. None if the frame uses none."""
        head, rpc_id = frame.head or "", frame.rpc_id or ""
        payload: str = frame.payload or ""  # type: ignore[assignment]
        size = len(head) + len(payload)
        key = frame.session_id, frame.kind, not head, not payload
        if not (template := self._latest.get(key)):
            if frame.session_id:
                self._latest[key] = _Template(head, "", _with_id_marked(payload, rpc_id), "")
                self._characters += size + _OVERHEAD
            return None
        start, end = template.payload_start.replace(RPC_ID, rpc_id), template.payload_end.replace(RPC_ID, rpc_id)
        own_head = head.removeprefix(template.head_start).removesuffix(template.head_end)
        own_payload = payload.removeprefix(start).removesuffix(end)
        shared = len(template.head_start) + len(template.head_end) + len(start) + len(end)
        if shared + len(own_head) + len(own_payload) != size:
            self._latest[key] = template.narrowed(head, _with_id_marked(payload, rpc_id))
            return None
        if not template.id:
            template.matches += 1
            if template.matches < _MATCHES_BEFORE_STORING or shared < _SHORTEST_TEMPLATE:
                return None
            template.id = frame.id
            self._new.append(template)
        template.last_frame, self._used[template.id] = frame.id, template
        return None if frame.head is None else own_head, None if frame.payload is None else own_payload, template.id


def _with_id_marked(payload: str, rpc_id: str) -> str:
    """The id differs in each call, and the SDKs use it as the progress token too."""
    for name in _BEFORE_AN_ID if rpc_id else ():
        payload = payload.replace(name + rpc_id, name + RPC_ID, 1)
    return payload


def _common_ends(start: str, end: str, text: str) -> tuple[str, str]:
    """How both `start + end` and `text` begin, and how they end after that."""
    size = _common_length(start, text)
    rest = text[size:]
    return text[:size], rest[len(rest) - _common_length((start[size:] + end)[::-1], rest[::-1]) :]


def _common_length(first: str, second: str) -> int:
    return bisect_left(range(1, len(first) + 1), True, key=lambda size: not second.startswith(first[:size]))
