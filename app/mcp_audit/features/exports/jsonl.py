"""Each frame with all that the record knows of it. An export is also a session file, which other commands read."""

from bisect import bisect_left
from collections.abc import AsyncGenerator

from msgspec import Raw
from msgspec.json import encode

from mcp_audit.base import times
from mcp_audit.features.exports import lines
from mcp_audit.features.exports.formats import Tally
from mcp_audit.filters import Filter
from mcp_audit.protocol.jsontext import is_json
from mcp_audit.protocol.rows import IDLE_GAP
from mcp_audit.protocol.session_file import FORMAT, SessionHeader
from mcp_audit.record.findings.unchecked import times_of_losses
from mcp_audit.record.retention.stored_text import StoredTextRedactor
from mcp_audit.record.search.key_checks import SessionKeys
from mcp_audit.record.search.time_zones import utc_offsets
from mcp_audit.record.store.lookups import sessions_by_id
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import Frame, SessionDetail, json_line


def line(frame: Frame) -> bytes:
    return json_line(frame)


async def write(record: Queries, query: Filter, tally: Tally, by_frame: bool) -> AsyncGenerator[bytes]:
    """Marks the first line, each session's first line and the last line, which is held back until it is known."""
    described, last = set[str | None]([None]), b""
    keys = SessionKeys(record.settings)
    # A session is exported to be shared, so it must not hold what an earlier version or setting let through.
    redactor = StoredTextRedactor(record.settings, ()) if "session" in query.keys else None
    losses = await record.database.read(times_of_losses)
    async for frames in lines.frames(record, query, by_frame):
        if not frames:
            continue
        tally.done += len(frames)
        texts = [json_line(_redacted(frame, redactor) if redactor else frame) for frame in frames]
        firsts = {frames[place].session_id: place for place in reversed(range(len(frames)))}
        new = [name for name in firsts if name and name not in described]
        checks = await record.database.read(keys.checks, new) if new else {}
        sessions = await record.database.read(sessions_by_id, new) if new else {}
        offsets = await record.database.read(utc_offsets, sessions.values()) if new else {}
        for name, session in sessions.items():
            header = _header(session, checks.get(name), record.scope.payloads)
            header.utc_offset = offsets[name]
            header.incomplete = _spans_loss(session, losses)
            if redactor:
                header.target = header.target and redactor.text(header.target)
                header.command = header.command and redactor.command(header.command)
                header.filter = header.filter and redactor.text(header.filter)
            texts[firsts[name]] = _with_member(texts[firsts[name]], "session", header)
        described.update(new)
        if not last:
            texts[0] = _with_member(texts[0], "format", FORMAT)
        yield b"".join([last, *texts[:-1]])
        last = texts[-1]
    if last:
        yield _with_member(last, "end", True)


def _header(session: SessionDetail, check: str | None, shows_payloads: bool) -> SessionHeader:
    header = SessionHeader(session.transport, session.inferred, session.target, fingerprint_check=check)
    if shows_payloads:
        header.command, header.filter = tuple(session.command or ()) or None, session.filter
    return header


def _spans_loss(session: SessionDetail, losses: list[int]) -> bool:
    """A loss is noted when the recorder can write again, which may be after the session's last frame."""
    first = bisect_left(losses, times.from_datetime(session.started_at))
    return first < len(losses) and losses[first] <= times.from_datetime(session.last_at) + IDLE_GAP


def _redacted(frame: Frame, redactor: StoredTextRedactor) -> Frame:
    data = frame.as_sent()
    kept, _ = redactor.frame_payload(data, frame.method, frame.direction)
    frame.head = frame.head and redactor.head(frame.head, hide_mirrors=kept != data and not frame.redacted)
    if kept != data:
        is_text = bytes(frame.payload).startswith(b'"') or not is_json(kept)
        frame.payload, frame.redacted = Raw(encode(kept.decode(errors="replace")) if is_text else kept), True
    return frame


def _with_member(text: bytes, name: str, value: object) -> bytes:
    return b'%b,"%b":%b}\n' % (text[:-2], name.encode(), encode(value))
