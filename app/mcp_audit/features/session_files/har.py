"""Reads the MCP traffic in an HTTP archive: a browser's, mitmproxy's or our own."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Final
from urllib.parse import SplitResult, urljoin, urlsplit

import msgspec
from msgspec import Meta, Raw, Struct, field

from mcp_audit.base.errors import AuditError
from mcp_audit.features.session_files.capture import (
    ENDINGS,
    NAMED,
    Capture,
    FileError,
    Milliseconds,
    lacks_answer,
    length,
    microseconds,
    recorded_kind,
    reply_end,
    session_end,
    stand_in,
    verdict_of,
)
from mcp_audit.protocol.constants import FILE_ENDS, MESSAGE_KINDS, METHODS, OPPOSITE, Direction, Kind, Status
from mcp_audit.protocol.events import Body, Closed, Event, Joined, Opened, Passed, Peer, Replied
from mcp_audit.protocol.jsontext import UNREADABLE, replace_lone_surrogates
from mcp_audit.protocol.messages import Message, id_text, is_rpc, members, split
from mcp_audit.protocol.payloads import Events

_OUR_FILTER: Final = "the calls of a HAR export"
"""Our export leaves out the notifications outside calls, so rules about the order of messages must not apply."""


class _Header(Struct):
    name: str
    value: str


class _OurPart(Struct, rename="camel"):
    kind: Kind
    size: Annotated[int, Meta(ge=0, le=2**40)]
    rpc_id: str | None
    is_cut: bool


class _Content(Struct, rename="camel"):
    text: str | None = None
    encoding: str | None = None
    mime_type: str | None = None
    parts: list[_OurPart] = field(default_factory=list, name="_parts")

    def data(self) -> bytes:
        return base64.b64decode(self.text or "") if self.encoding == "base64" else (self.text or "").encode()


class _Request(Struct, rename="camel"):
    method: str
    url: str
    headers: list[_Header] = []
    post_data: _Content | None = None


class _Response(Struct):
    status: Annotated[int, Meta(le=999)] = 0
    headers: list[_Header] = []
    content: _Content = field(default_factory=_Content)
    error: str | None = field(default=None, name="_error")


class _Timings(Struct):
    receive: Milliseconds = None


class _StreamEvent(Struct, rename="camel"):
    data: str = ""
    """Chrome leaves it out of a sanitized archive."""
    event_name: str = "message"


class _OurCall(Struct):
    session_id: str
    server: str
    status: Status
    id: int | None = None
    direction: Direction = "c2s"
    method: str | None = None
    tool: str | None = None
    caller: str | None = None
    error: str | None = None


class _OurFrame(Struct):
    at: datetime
    direction: Direction | None
    kind: str
    text: str


class _Entry(Struct, rename="camel"):
    started_date_time: datetime
    request: _Request
    response: _Response = field(default_factory=_Response)
    time: Milliseconds = None
    timings: _Timings = field(default_factory=_Timings)
    stream: list[_StreamEvent] = field(default_factory=list, name="_eventSourceMessages")
    """Chrome keeps an event stream here, and not as the response's content."""
    call: _OurCall | None = field(default=None, name="_call")
    other_frames: list[_OurFrame] = field(default_factory=list, name="_otherFrames")


class _Creator(Struct):
    name: str = ""


class _Log(Struct):
    entries: list[Raw]
    creator: _Creator | None = None


class _Archive(Struct):
    log: _Log


class _Exchange:
    """An entry, with its times and bodies worked out."""

    def __init__(self, entry: _Entry, by_mitmproxy: bool) -> None:
        self.entry, self.call, self.method = entry, entry.call, entry.request.method.upper()
        self.url = urlsplit(entry.request.url)
        self.start = microseconds(entry.started_date_time)
        self.end = self.start + length(entry.time)
        self.first_byte = max(self.start, self.end - length(entry.timings.receive))
        data = entry.request.post_data.data() if entry.request.post_data else b""
        self.body = Body(data, len(data)) if data else None
        if entry.request.post_data and entry.request.post_data.parts:
            self.body = self._our_body(data, entry.request.post_data.parts[0])
        self.messages = [message for message in _messages(data) if message.jsonrpc]
        self.others = [(microseconds(each.at), each) for each in entry.other_frames]
        response = entry.response
        media_type = _value(response.headers, "content-type") or response.content.mime_type or ""
        self.is_stream = "text/event-stream" in media_type.lower()
        content = response.content.data()
        if by_mitmproxy and self.is_stream and not response.content.encoding and "charset" not in media_type.lower():
            content = _undo_latin_1(content)
        self.replies = list(self._replies(content))
        self.announced_url = self._announced_url()
        self.is_continued = False
        """Whether a later entry belongs to the same call."""

    @property
    def endpoint(self) -> str:
        return f"{self.url.scheme}://{self.url.netloc}{self.url.path}"

    @property
    def session_id(self) -> str | None:
        entry = self.entry
        return _value(entry.request.headers, "mcp-session-id") or _value(entry.response.headers, "mcp-session-id")

    @property
    def has_mcp_header(self) -> bool:
        return any(each.name.lower().startswith("mcp-") for each in self.entry.request.headers)

    def lacks_answer(self) -> bool:
        """Whether this request is the last of a call that got no answer which its client could use."""
        if not self.call or self.is_continued:
            return False
        return lacks_answer(self.call.status, any(_interrupts(frame) for _, frame in self.others))

    def shows_mcp(self) -> bool:
        """Other protocols use JSON-RPC too."""
        methods = [message.method or "" for message in self.messages]
        return self.has_mcp_header or any(each in METHODS or each.startswith("notifications/") for each in methods)

    def _announced_url(self) -> str | None:
        """Where the stream of an HTTP+SSE session tells the client to post."""
        first = self.replies[0] if self.method == "GET" and self.is_stream and self.replies else None
        return urljoin(self.url.geturl(), first.data.decode(errors="replace")) if first and first.kind else None

    def _replies(self, data: bytes) -> Iterator[Body]:
        response = self.entry.response
        if parts := response.content.parts:
            events = (each[6:].replace(b"\ndata: ", b"\n") for each in data.split(b"\n\n")[:-1])
            for text, part in zip(events if self.is_stream else [data], parts, strict=True):
                yield self._our_body(text, part)
        elif not data and self.entry.stream:
            for event in self.entry.stream:
                data = event.data.encode()
                is_message = event.event_name in ("", "message")
                yield Body(data, len(data), truncated=not data, kind=None if is_message else "http")
        elif data and self.is_stream:
            for text, size, _, kind in Events().feed(data.rstrip(b"\r\n") + b"\n\n", True):
                if text:
                    yield Body(text, size, truncated=size > len(text), kind=kind)
        elif data:
            yield Body(data, len(data), kind=None if response.status == 200 or is_rpc(data) else "http")
        elif response.content.text is None and response.status == 200 and self.method == "POST":
            yield Body(b"", 0, truncated=True)  # The browser did not keep it.

    def _our_body(self, data: bytes, part: _OurPart) -> Body:
        outline = b""
        if part.is_cut and (call := self.call):
            outline = stand_in(part.kind, Raw(part.rpc_id or "null"), call.method, call.tool, call.status)
        return Body(data, part.size, False, part.is_cut, outline, kind=recorded_kind(part.kind))


def read(source: str, text: bytes) -> list[Capture]:
    exchanges = sorted(_exchanges(source, text), key=lambda each: each.start)
    endpoints = {each.endpoint for each in exchanges if each.shows_mcp()}
    streams = {url: each for each in exchanges if (url := each.announced_url) and url.partition("?")[0] in endpoints}
    sessions = defaultdict[object, list[_Exchange]](list)
    for each in exchanges:
        if each.call:
            sessions[each.call.session_id].append(each)
        elif each.method != "OPTIONS" and (stream := streams.get(each.announced_url or each.url.geturl())):
            sessions[stream].append(each)
        elif each.endpoint in endpoints and (each.messages or each.has_mcp_header or each.is_stream):
            sessions[each.endpoint, each.session_id].append(each)
    return [_capture(source, session) for session in sessions.values()]


def _exchanges(source: str, text: bytes) -> Iterator[_Exchange]:
    try:
        log = msgspec.json.decode(replace_lone_surrogates(text), type=_Archive).log
    except msgspec.ValidationError as error:
        raise AuditError(f"{source} is not an HTTP archive. {error}.") from None
    except UNREADABLE as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        line = text.count(b"\n", 0, int(byte[1]) if byte else len(text.rstrip())) + 1
        raise FileError(source, f"line {line}", f"The HTTP archive is broken here. {error}.") from None
    by_mitmproxy = log.creator is not None and log.creator.name.startswith("mitmproxy")
    for number, raw in enumerate(log.entries, 1):
        try:
            yield _Exchange(msgspec.json.decode(raw, type=_Entry, strict=False), by_mitmproxy)
        except (*UNREADABLE, ValueError) as error:
            if re.search(rb"(?i)jsonrpc|mcp-", bytes(raw)):  # Else it is some other traffic, and is left out anyway.
                raise FileError(source, f"entry {number}", f"It cannot be read. {error}.") from None


def _capture(source: str, exchanges: list[_Exchange]) -> Capture:
    first, call = exchanges[0], exchanges[0].call
    server, caller, kept = (call.server, call.caller, _OUR_FILTER) if call else (_host(first.url), None, None)
    last = max(at for each in exchanges for at in (each.end, *(at for at, _ in each.others)))
    if first.url.scheme == "stdio":
        peer = Peer(server, "stdio", caller, filter=kept)
        passed = sorted((event for each in exchanges for event in _messages_passed(each, 1)), key=_time)
        return Capture(source, peer, [Opened(first.start, 1, peer), *passed, Closed(last, 1, "complete", FILE_ENDS)])
    target = next((each.endpoint for each in exchanges if each.url.scheme != "mcp"), None)
    peer = Peer(server, "http", caller, target=target, filter=kept)
    session = NAMED if any(each.session_id or each.announced_url for each in exchanges) else None
    sent_at = defaultdict[tuple[str, str], list[int]](list)
    later_calls = set[int]()
    for each in reversed(exchanges):
        if each.call and each.call.id is not None:
            each.is_continued = each.call.id in later_calls
            later_calls.add(each.call.id)
        for message in each.messages:
            sent_at[message.kind, id_text(message.id)].append(each.start)
            sent_at["progress", id_text(message.params.meta.progress_token)] = [each.start]
    events = list[Event]()
    for channel, each in enumerate(exchanges, 1):
        events += _http_events(each, Opened(each.start, channel, peer, b"GET /", None, session), sent_at, last)
    events.sort(key=_time)
    has_ended = first.announced_url or any(
        each.method == "DELETE" and 200 <= each.entry.response.status < 300 for each in exchanges
    )
    return Capture(source, peer, [*events, session_end(last, peer)] if session and not has_ended else events)


def _messages_passed(exchange: _Exchange, channel: int) -> Iterator[Event]:
    """An entry of ours for a call that had no HTTP exchange of its own."""
    direction: Direction = exchange.call.direction if exchange.call else "c2s"
    if exchange.body:
        yield Passed(exchange.start, channel, direction, [exchange.body])
    yield from _other_frames(exchange, channel)
    if exchange.replies:
        verdict = verdict_of(exchange.call.status) if exchange.call else None
        yield Passed(exchange.end, channel, OPPOSITE[direction], exchange.replies, False, verdict)


def _other_frames(exchange: _Exchange, channel: int) -> Iterator[Event]:
    for at, frame in exchange.others:
        if frame.direction and frame.kind in MESSAGE_KINDS:
            yield Passed(at, channel, frame.direction, [Body(data := frame.text.encode(), len(data))])


def _http_events(
    exchange: _Exchange, opened: Opened, sent_at: dict[tuple[str, str], list[int]], session_ends: int
) -> Iterator[Event]:
    channel, call, response = opened.channel, exchange.call, exchange.entry.response
    if exchange.url.scheme == "mcp":
        yield from (opened, *_messages_passed(exchange, channel), Closed(session_ends, channel, "complete"))
        return
    start = f"{exchange.method} {exchange.url._replace(scheme='', netloc='', fragment='').geturl() or '/'}"
    yield msgspec.structs.replace(opened, head=_head(start, exchange.entry.request.headers), body=exchange.body)
    if is_legacy := exchange.announced_url is not None:
        yield Joined(exchange.start, channel, NAMED)
    others = list(_other_frames(exchange, channel))
    yield from others
    at, head = exchange.first_byte, _head(str(response.status), response.headers)
    is_cut_short = exchange.lacks_answer()
    ends_call = exchange.replies and not (is_cut_short or exchange.is_continued)
    verdict = verdict_of(call.status) if call and ends_call else None
    if response.status > 0 and not exchange.is_stream:
        yield Replied(exchange.end, channel, response.status, head, exchange.replies, verdict=verdict)
    elif response.status > 0:
        yield Replied(at, channel, response.status, head, [])
        for body in exchange.replies:
            at = max(at, _earliest_time(exchange, body, sent_at))
            yield Passed(at, channel, "s2c", [body], False, verdict if body is exchange.replies[-1] else None)
    at = max(at, session_ends if is_legacy else exchange.end, *map(_time, others))
    if response.status > 0 and not (exchange.is_stream or is_cut_short):
        yield reply_end(at, channel)
    elif call:
        at = max([at, *(time for time, frame in exchange.others if _interrupts(frame))])
        yield Closed(at, channel, ENDINGS.get(call.status, "complete"), call.error)
    elif response.status > 0:
        yield Closed(at, channel, "complete")
    else:
        yield Closed(at, channel, "broken", response.error or "The archive holds no reply.")


def _interrupts(frame: _OurFrame) -> bool:
    """Whether it is a cancellation or a `call/end` event. The archive does not hold the names of events."""
    data = frame.text.encode()
    if frame.kind == "event":
        return members(data).keys() == {"status", "reason"}
    return any(message.method == "notifications/cancelled" for message in _messages(data))


def _earliest_time(exchange: _Exchange, body: Body, sent_at: dict[tuple[str, str], list[int]]) -> int:
    """HAR has no times within a stream. Answers and progress follow their request. A question precedes its answer."""
    for message in _messages(body.data):
        if message.kind == "resp" and exchange.method == "POST":
            return exchange.end
        if message.kind == "resp" and (times := sent_at.get(("req", id_text(message.id)))):
            return times.pop() + 1
        if message.kind == "req" and (times := sent_at.get(("resp", id_text(message.id)))):
            return times.pop() - 1
        if (token := message.params.progress_token) and (times := sent_at.get(("progress", id_text(token)))):
            return times[0] + 1
    return 0


def _undo_latin_1(text: bytes) -> bytes:
    """An event stream is always UTF-8, but mitmproxy reads one that does not say so as Latin-1."""
    with suppress(UnicodeError):
        return text.decode().encode("latin-1").decode().encode()
    return text


def _messages(data: bytes) -> list[Message]:
    return [message for _, message in split(data) if message and message.kind != "invalid"] if data else []


def _head(start: str, headers: list[_Header]) -> bytes:
    """Browsers list HTTP/2's pseudo-headers, and join the values of a repeated header with line breaks."""
    own = [each for each in headers if not each.name.startswith(":")]
    lines = [f"{each.name.lower()}: {value}" for each in own for value in each.value.split("\n")]
    return "\n".join(line.replace("\n", " ") for line in (start, *lines)).encode()


def _value(headers: list[_Header], name: str) -> str | None:
    return next((each.value for each in headers if each.name.lower() == name), None)


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2] or "unknown"


def _time(event: Event) -> int:
    return event.at
