"""Reads our own `jsonl` export. Which call a message belongs to, and how the call ended, is worked out anew."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import takewhile
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from mcp_audit.features.session_files.capture import (
    ENDINGS,
    NAMED,
    WITH_GAPS,
    Capture,
    FileError,
    Milliseconds,
    as_batch,
    lacks_answer,
    length,
    microseconds,
    recorded_kind,
    reply_end,
    session_end,
    stand_in,
    verdict_of,
)
from mcp_audit.protocol.constants import ANSWERED, FILE_ENDS, MESSAGE_KINDS, Direction, Kind, Status
from mcp_audit.protocol.events import (
    Body,
    Closed,
    Event,
    Joined,
    Opened,
    Passed,
    Peer,
    Replaced,
    Replied,
    Verdict,
)
from mcp_audit.protocol.headers import header
from mcp_audit.protocol.jsontext import UNREADABLE, replace_lone_surrogates
from mcp_audit.protocol.messages import Part, part
from mcp_audit.protocol.pairing.parsing import is_json_reply
from mcp_audit.protocol.session_file import FORMAT, SessionHeader

_NULL: Final = Raw(b"null")
_EXPORT_AGAIN: Final = "Export the session again."


class _Line(Struct, kw_only=True, gc=False):
    session_id: str | None
    at: datetime
    direction: Direction | None
    kind: Kind
    payload: Raw
    call_id: int | None = None
    exchange_id: int | None = None
    method: str | None = None
    tool: str | None = None
    status: Status | None = None
    rpc_id: Raw = _NULL
    redacted: bool = False
    truncated: bool = False
    size: Annotated[int, Meta(ge=0, le=2**40)] = 0
    server: str | None = None
    caller: str | None = None
    http_status: Annotated[int, Meta(ge=0, le=999)] | None = None
    head: str | None = None
    duration_ms: Milliseconds = None
    format: int | None = None
    session: SessionHeader | None = None
    end: bool = False


class _Frame(Struct, gc=False):
    number: int
    """Its line in the file."""
    at: int
    line: _Line
    body: Body


class _EventPayload(Part, frozen=True):
    reason: str | None = None
    command: tuple[str, ...] | None = None


_decode = msgspec.json.Decoder(_Line).decode


def read(source: str, lines: Iterable[tuple[int, bytes]]) -> list[Capture]:
    """The file may be several exports, joined. Each has its own session ids."""
    sessions = defaultdict[tuple[int, str], list[_Frame]](list)
    part, is_open, number = 0, False, 0
    for number, text in lines:
        frame = _frame(source, number, text)
        line = frame.line
        if line.format is not None:
            if line.format > FORMAT:
                raise FileError(source, f"line {number}", "A newer mcp-audit wrote this file. Upgrade to read it.")
            if is_open:
                raise FileError(source, f"line {number}", f"The export before this line is cut short. {_EXPORT_AGAIN}")
            part, is_open = part + 1, True
        if line.end and not is_open:
            raise FileError(source, f"line {number}", f"The export that ends here lacks its start. {_EXPORT_AGAIN}")
        is_open &= not line.end
        if line.session_id and line.kind != "trail":
            sessions[part, line.session_id].append(frame)
    if is_open:
        raise FileError(source, f"line {number}", f'The file is cut short: no line has "end":true. {_EXPORT_AGAIN}')
    for (part, _), frames in sessions.items():
        if not part:
            _require_answers(source, frames)
    return [
        replace(_capture(source, frames), part=part)
        for (part, _), frames in sessions.items()
        if any(each.line.direction for each in frames)
    ]


def _frame(source: str, number: int, text: bytes) -> _Frame:
    try:
        line = _decode(text)
        if line.kind in MESSAGE_KINDS and not (line.direction and line.session_id):
            raise ValueError("A message lacks its direction or session_id")
        if line.session and line.session.transport not in ("http", "sse", "stdio", "trail"):
            raise ValueError("Its transport is not http, sse or stdio")
        return _Frame(number, microseconds(line.at), line, _body(line))
    except (*UNREADABLE, ValueError) as error:
        raise FileError(source, f"line {number}", f"It is not a frame of a session file. {error}.") from None


def _body(line: _Line) -> Body:
    data = bytes(line.payload)
    if data[:1] == b'"':
        data = msgspec.json.decode(replace_lone_surrogates(data), type=str).encode()
    elif data == b"null":
        data = b""
    is_erased = line.payload == _NULL and line.kind != "http"
    kind = recorded_kind(line.kind)
    if line.truncated or is_erased:
        outline = stand_in(line.kind, line.rpc_id, line.method, line.tool, line.status)
        return Body(data, max(line.size, len(data)), line.redacted, True, outline, kind=kind)
    may_differ = line.redacted or (kind and line.size)  # Bytes that were not UTF-8 are stored as escapes.
    return Body(data, line.size if may_differ else len(data), line.redacted, kind=kind)


def _require_answers(source: str, frames: list[_Frame]) -> None:
    """Log files and the exports of 0.1.0 do not mark their end. Only a missing answer shows that one was cut."""
    answered = {each.line.call_id for each in frames if each.line.kind != "req"}
    for each in frames:
        if each.line.kind == "req" and each.line.status in ANSWERED and each.line.call_id not in answered:
            problem = f"This request was answered, but the file lacks the answer: it is cut short. {_EXPORT_AGAIN}"
            raise FileError(source, f"line {each.number}", problem)


def _capture(source: str, frames: list[_Frame]) -> Capture:
    first = frames[0].line
    about = first.session or _guess_header(frames)
    server = first.server or "unknown"
    was_set_aside = any(each.line.kind == "invalid" and not each.line.direction for each in frames)
    incomplete = about.incomplete or was_set_aside
    kept = about.filter or (WITH_GAPS if incomplete else None)
    peer = Peer(server, "http", first.caller, target=about.target, command=about.command, filter=kept)
    check = about.fingerprint_check if re.fullmatch("[0-9a-f]{12}", about.fingerprint_check or "") else None
    offset = about.utc_offset if abs(about.utc_offset or 0) < 86_400 else None
    if about.transport != "stdio":
        return Capture(source, peer, list(_HttpSession(peer, about, frames).events()), incomplete, check, offset)
    # Rules about the order of messages apply only to a session that is there from its start.
    is_whole = _event(frames, "session/start") is not None
    peer = replace(peer, transport="stdio", filter=peer.filter or (None if is_whole else "the export's filter"))
    return Capture(source, peer, list(_stdio_events(peer, frames)), incomplete, check, offset)


def _guess_header(frames: list[_Frame]) -> SessionHeader:
    """For log files and the exports of 0.1.0, which say nothing of a session but what its frames show."""
    lines = [each.line for each in frames]
    if all(line.exchange_id is None for line in lines):
        start = _event(frames, "session/start")
        return SessionHeader("stdio", command=_payload(start).command if start else None)
    requests = {line.exchange_id for line in lines if line.kind == "req" and line.direction == "c2s"}
    if any(line.http_status == 202 and line.exchange_id in requests for line in lines):
        return SessionHeader("sse")
    return SessionHeader("http", inferred=not any(header(line.head or "", "mcp-session-id") for line in lines))


def _stdio_events(peer: Peer, frames: list[_Frame]) -> Iterator[Event]:
    yield Opened(frames[0].at, 1, peer)
    last_of_call = {each.line.call_id: each for each in frames if each.line.direction}
    for each in frames:
        if each.line.direction:
            yield _passed(each, 1, each.line.direction, _verdict(each, last_of_call))
    end = _event(frames, "session/end")
    yield Closed(frames[-1].at, 1, "complete", _payload(end).reason if end else FILE_ENDS)


class _HttpSession:
    def __init__(self, peer: Peer, about: SessionHeader, frames: list[_Frame]) -> None:
        self._peer, self._about, self._frames = peer, about, frames
        self._session = None if about.inferred else NAMED
        self._end = _event(frames, "session/end")
        self._traffic = list(_without_repeats(each for each in frames if each.line.direction))
        self._call_ends = {each.line.call_id: each for each in frames if _is_event(each, "call/end")}
        self._last_of_call = {each.line.call_id: each for each in self._traffic} | self._call_ends
        self._cancellations = {
            each.line.call_id: each for each in reversed(self._traffic) if each.line.method == "notifications/cancelled"
        }
        self._latest = {each.line.call_id: each.line for each in frames}
        """A log file shows a call as pending in the lines that were written before its end."""
        self._requests = defaultdict[int | None, list[_Frame]](list)
        self._exchanges = defaultdict[int | None, list[_Frame]](list)
        for each in self._traffic:
            self._exchanges[each.line.exchange_id].append(each)
            if each.line.kind == "req":
                self._requests[each.line.call_id].append(each)

    def events(self) -> Iterator[Event]:
        """Exchanges overlap, so each event is placed by the line that it comes from."""
        placed = list[tuple[int, Event]]()
        for channel, frames in enumerate(self._exchanges.values(), 1):
            placed += self._exchange(channel, frames)
            placed.append(self._closed(channel, frames))
        yield from (event for _, event in sorted(placed, key=lambda pair: (pair[0], _is_end(pair[1]))))
        if self._session and not self._end:
            yield session_end(self._frames[-1].at, self._peer)

    def _exchange(self, channel: int, frames: list[_Frame]) -> Iterator[tuple[int, Event]]:
        first, request = frames[0], _first_body(frames, "c2s")
        head = request[0].line.head if request else None
        opened = Opened(first.at, channel, self._peer, (head or "POST /").encode(), _join(request), self._session)
        yield first.number, opened
        if self._is_legacy_stream(first):
            yield first.number, Joined(first.at, channel, NAMED)
        if reply := _first_body(frames, "s2c"):
            start, body = reply[0], _join(reply)
            status, verdict = start.line.http_status or 200, _verdict(start, self._last_of_call)
            head = start.line.head or str(status)
            bodies = [body] if body else []
            yield start.number, Replied(start.at, channel, status, head.encode(), bodies, verdict=verdict)
        placed = {each.number for each in request + reply}
        for each in frames:
            if each.number not in placed and each.line.direction:
                yield each.number, _passed(each, channel, each.line.direction, _verdict(each, self._last_of_call))

    def _closed(self, channel: int, frames: list[_Frame]) -> tuple[int, Event]:
        """An exchange stays open for as long as its call does, since the answer may come on a resumed stream."""
        first, last = frames[0].line, frames[-1]
        if self._is_legacy_stream(frames[0]):
            end, last = self._end, self._frames[-1]
            return last.number + 1, Closed(last.at, channel, "complete", _payload(end).reason if end else FILE_ENDS)
        replies = [each.line for each in frames if each.line.direction == "s2c"]
        if any(line.kind == "resp" for line in replies) and is_json_reply(replies[0].head or ""):
            return self._json_reply_end(channel, frames)
        if first.call_id is None or first.direction != "c2s" or first.kind not in ("req", "http", "invalid"):
            return last.number, Closed(last.at, channel, "complete")
        if end := self._call_ends.get(first.call_id):
            return end.number, Closed(end.at, channel, ENDINGS.get(end.line.status, "complete"), _payload(end).reason)
        if not any(each.line.kind == "resp" for each in frames):
            last = max(last, self._last_of_call[first.call_id], key=lambda each: each.number)
        is_subscription = first.method == "subscriptions/listen"
        return last.number, Closed(last.at, channel, "client_left" if is_subscription else "complete")

    def _json_reply_end(self, channel: int, frames: list[_Frame]) -> tuple[int, Event]:
        """Only its calls show whether and when it ended properly. One that went on had its answer."""
        requests = [each for each in frames if each.line.kind == "req" and each.line.direction == "c2s"]
        final = [each.line.call_id for each in requests if self._requests[each.line.call_id][-1] is each]
        stops = {call: stop for call in final if (stop := self._call_ends.get(call) or self._cancellations.get(call))}
        answered = [call for call in final if not lacks_answer(self._latest[call].status, call in stops)]
        last = max([frames[-1], *stops.values()], key=lambda each: each.number)
        if requests and len(final) == len(requests) and not answered:
            end = next((self._call_ends[call] for call in final if call in self._call_ends), None)
            ending = ENDINGS.get(end.line.status, "complete") if end else "complete"
            return last.number, Closed(last.at, channel, ending, _payload(end).reason if end else None)
        ends = [self._requests[call][0].at + length(self._latest[call].duration_ms) for call in answered]
        return last.number, reply_end(max([last.at, *ends]), channel)

    def _is_legacy_stream(self, first: _Frame) -> bool:
        return self._about.transport == "sse" and (first.line.head or "").startswith("GET ")


def _without_repeats(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    """A resumed stream may send events again. The file lacks their ids, so they would count as new messages."""
    resumed, seen = set[int | None](), set[tuple[int | None, bytes]]()
    for each in frames:
        line = each.line
        if header(line.head or "", "last-event-id"):
            resumed.add(line.exchange_id)
        if line.direction == "s2c" and line.call_id and line.kind in MESSAGE_KINDS:
            if line.exchange_id in resumed and (line.call_id, each.body.data) in seen:
                continue
            seen.add((line.call_id, each.body.data))
        yield each


def _passed(frame: _Frame, channel: int, direction: Direction, verdict: Verdict | None) -> Event:
    if frame.line.kind == "event":
        return Replaced(frame.at, channel, direction, frame.body, header(frame.line.head or "", "step") or "")
    return Passed(frame.at, channel, direction, [frame.body], False, verdict)


def _verdict(frame: _Frame, last_of_call: dict[int | None, _Frame]) -> Verdict | None:
    """Whether the recorder refused the frame, or wrote it in the server's place."""
    line = frame.line
    ends_call = line.kind == "resp" and last_of_call[line.call_id] is frame
    return verdict_of(line.status) if line.call_id is None or ends_call else None


def _first_body(exchange: list[_Frame], direction: Direction) -> list[_Frame]:
    """The frames of a request's or reply's body. Each member of a batch has a line of its own, with the same time."""
    frames = [each for each in exchange if each.line.direction == direction and each.line.kind != "event"]
    if not frames or "event-stream" in (header(frames[0].line.head or "", "content-type") or ""):
        return frames[:1]
    batch = list(takewhile(lambda each: each.at == frames[0].at, frames))
    return batch if all(each.line.kind in MESSAGE_KINDS and not each.body.truncated for each in batch) else frames[:1]


def _join(members: list[_Frame]) -> Body | None:
    if len(members) > 1:
        return as_batch([each.body for each in members])
    return next((each.body for each in members if each.body.size or each.line.kind != "http"), None)


def _is_end(event: Event) -> bool:
    return isinstance(event, Closed) or (isinstance(event, Passed) and event.end)


def _is_event(frame: _Frame, topic: str) -> bool:
    return frame.line.kind == "event" and frame.line.method == topic


def _event(frames: list[_Frame], topic: str) -> _Frame | None:
    return next((each for each in frames if _is_event(each, topic)), None)


def _payload(event: _Frame) -> _EventPayload:
    return part(event.body.data, _EventPayload)
