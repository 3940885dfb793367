"""Reads mcpsnoop's session logs. They hold each message with its time and connection, but no URL or HTTP head."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from mcp_audit.features.session_files.capture import (
    NAMED,
    WITH_GAPS,
    Capture,
    FileError,
    as_batch,
    microseconds,
    session_end,
)
from mcp_audit.protocol.constants import FILE_ENDS
from mcp_audit.protocol.events import Body, Closed, Event, Opened, Passed, Peer, Replied
from mcp_audit.protocol.jsontext import UNREADABLE
from mcp_audit.protocol.messages import Part, id_text, parse, part
from mcp_audit.protocol.outline import outline

_PLACEHOLDER: Final = re.compile(rb"\[REDACTED\]")
_NOT_OFFERED: Final = (404, 405)


class _Envelope(Struct, gc=False):
    session_id: str
    seq: int
    ts: datetime
    direction: Literal["c2s", "s2c", "stderr", "meta"]
    server_label: str = ""
    transport: Literal["stdio", "http"] = "stdio"
    raw: Raw = Raw()
    text: str = ""
    conn_id: str = ""
    status: Annotated[int, Meta(ge=0, le=999)] = 0
    batch: bool = False
    truncated: bool = False
    redacted: bool = False


class _Frame(Struct, gc=False):
    at: int
    envelope: _Envelope
    body: Body


class _Meta(Part, frozen=True):
    command: tuple[str, ...] | None = None


class _Exchange(Struct):
    channel: int
    awaited: set[str]
    """The ids of its requests that have no answer yet."""
    replied: bool = False
    is_post: bool = True


_decode = msgspec.json.Decoder(_Envelope).decode


def read(source: str, lines: Iterable[tuple[int, bytes]]) -> list[Capture]:
    sessions, current = list[dict[int, _Frame]](), dict[str, dict[int, _Frame]]()
    for number, text in lines:
        try:
            envelope = _decode(text)
            frame = _Frame(microseconds(envelope.ts), envelope, _body(envelope))
        except (*UNREADABLE, ValueError) as error:
            raise FileError(source, f"line {number}", f"It is not a line of an mcpsnoop log. {error}.") from None
        session = current.get(envelope.session_id)
        if session is None or envelope.seq in session:  # A later run may have the same id.
            session = current[envelope.session_id] = {}
            sessions.append(session)
        session[envelope.seq] = frame
    captures = (_capture(source, list(frames.values()), max(frames) > len(frames)) for frames in sessions)
    return [each for each in captures if each]


def _body(envelope: _Envelope) -> Body:
    data = bytes(envelope.raw) or envelope.text.encode()
    if envelope.redacted:
        # Replay must not send a placeholder. Nothing says which of them hide one value, so each gets its own marker.
        def marker(found: re.Match[bytes]) -> bytes:
            place = f"{envelope.ts} {envelope.seq} {found.start()}"
            return b"[redacted:%b]" % hashlib.sha256(place.encode()).hexdigest()[:12].encode()

        data = _PLACEHOLDER.sub(marker, data)
    if envelope.direction == "stderr":
        return Body(data, len(data), envelope.redacted, envelope.truncated, kind="stderr")
    return Body(data, len(data), envelope.redacted, envelope.truncated, outline(data) if envelope.truncated else b"")


def _capture(source: str, frames: list[_Frame], incomplete: bool) -> Capture | None:
    traffic = [each for each in frames if each.envelope.direction != "meta"]
    if not traffic:
        return None
    first = traffic[0].envelope
    server, kept = first.server_label or "unknown", WITH_GAPS if incomplete else None
    if first.transport == "http":
        peer = Peer(server, "http", filter=kept)
        events = list(_http_events(peer, traffic))
    else:
        meta = next((each.body.data for each in frames if each.envelope.direction == "meta"), b"")
        peer = Peer(server, "stdio", command=part(meta, _Meta).command, filter=kept)
        passed = (
            Passed(each.at, 1, "c2s" if each.envelope.direction == "c2s" else "s2c", [each.body]) for each in traffic
        )
        events = [Opened(frames[0].at, 1, peer), *passed, Closed(frames[-1].at, 1, "complete", FILE_ENDS)]
    return Capture(source, peer, events, incomplete) if events else None


def _http_events(peer: Peer, frames: list[_Frame]) -> Iterator[Event]:
    """A log holds all the clients of one proxy. With one handshake it is one session; else sessions are inferred."""
    handshakes = sum(_method(each) == "initialize" for each in frames)
    session, channels = NAMED if handshakes == 1 else None, 0
    latest, by_id, unfinished = dict[str, _Exchange](), dict[tuple[str, str], _Exchange](), set[int]()
    for frame, members in _bodies(frames):
        connection, status = frame.envelope.conn_id, frame.envelope.status or 200
        body = _joined(members)
        if frame.envelope.direction == "c2s":
            channels += 1
            exchange = latest[connection] = _Exchange(channels, _ids(members, "req"))
            by_id |= {(connection, each): exchange for each in exchange.awaited}
            unfinished.add(channels)
            yield Opened(frame.at, channels, peer, b"POST /", body, session)
            continue
        answered = _ids(members, "resp")
        asking = next((by_id[connection, each] for each in answered if (connection, each) in by_id), None)
        found = asking if asking and asking.channel in unfinished else latest.get(connection)
        if not (found and found.channel in unfinished):  # mcpsnoop does not log a GET or a DELETE, only its reply.
            if not body.data and (status < 400 or status in _NOT_OFFERED):
                continue
            channels += 1
            found = latest[connection] = _Exchange(channels, set(), is_post=False)
            unfinished.add(channels)
            yield Opened(frame.at, channels, peer, b"GET /", None, session)
        found.awaited -= answered
        if ends := status != 200 or (found.is_post and not found.awaited):
            unfinished.remove(found.channel)
        if found.replied:
            yield Passed(frame.at, found.channel, "s2c", [body], ends)
        else:
            yield Replied(frame.at, found.channel, status, b"%d" % status, [body] if body.data else [], None, ends)
        found.replied = True
    yield from (Closed(frames[-1].at, channel, "complete") for channel in sorted(unfinished))
    if session:
        yield session_end(frames[-1].at, peer)


def _bodies(frames: list[_Frame]) -> Iterator[tuple[_Frame, list[_Frame]]]:
    """Each body's first frame and all its frames. The members of a batch have a line each."""

    def body_of(frame: _Frame) -> object:
        envelope = frame.envelope
        return (envelope.conn_id, envelope.direction) if envelope.batch else envelope.seq

    for _, group in groupby(frames, body_of):
        members = list(group)
        yield members[0], members


def _joined(members: list[_Frame]) -> Body:
    return as_batch([each.body for each in members]) if members[0].envelope.batch else members[0].body


def _method(frame: _Frame) -> str | None:
    message = parse(frame.body.data) if frame.envelope.direction == "c2s" else None
    return message.method if message else None


def _ids(frames: list[_Frame], kind: str) -> set[str]:
    messages = (parse(each.body.outline or each.body.data) for each in frames)
    return {id_text(message.id) for message in messages if message and message.kind == kind}
