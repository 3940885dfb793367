"""HTTP Archive 1.2: an entry for each request of each call."""

from collections.abc import AsyncGenerator
from datetime import datetime
from functools import lru_cache
from http.client import responses
from importlib.metadata import version
from typing import Any
from urllib.parse import parse_qsl, quote

from msgspec import UNSET, Raw, Struct, UnsetType, field
from msgspec.json import encode

from mcp_audit.base.times import to_datetime
from mcp_audit.features.exports.formats import Tally
from mcp_audit.filters import Filter
from mcp_audit.protocol.constants import ANSWERED, MESSAGE_KINDS
from mcp_audit.protocol.headers import header
from mcp_audit.record.store.call_frames import CallFrames, TextFrame, calls_with_texts
from mcp_audit.record.store.lookups import sessions_of
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import Call, SessionDetail

_NO_PAIRS = Raw(b"[]")
_ENDED_BY_REPLY = frozenset({*ANSWERED, "transport_error"})


class _Object(Struct, gc=False, rename="camel"):
    """An object of the HAR format. The fields with defaults are required by it, and not recorded."""


class _Part(_Object):
    """What the text of a body does not tell about one of its frames."""

    kind: str
    size: int
    rpc_id: str | None
    is_cut: bool


class _PostData(_Object):
    mime_type: str
    text: str
    parts: list[_Part] | UnsetType = field(name="_parts")


class _Content(_Object):
    size: int
    mime_type: str
    text: str
    parts: list[_Part] | UnsetType = field(name="_parts")


class _Request(_Object):
    method: str
    url: str
    headers: Raw
    query_string: Raw
    body_size: int
    post_data: _PostData | UnsetType
    http_version: str = ""
    cookies: tuple[()] = ()
    headers_size: int = -1


class _Response(_Object):
    status: int
    status_text: str
    headers: Raw
    content: _Content
    redirect_url: str = field(name="redirectURL")
    body_size: int = -1
    http_version: str = ""
    cookies: tuple[()] = ()
    headers_size: int = -1


class _Timings(_Object):
    send: float
    wait: float
    receive: float


class _Entry(_Object):
    started_date_time: datetime
    time: float
    request: _Request
    response: _Response
    timings: _Timings
    comment: str
    call: Call = field(name="_call")
    other_frames: list[dict[str, Any]] = field(name="_otherFrames")
    cache: Raw = Raw(b"{}")
    resource_type: str = field(name="_resourceType", default="fetch")


class _Head(Struct, gc=False):
    """What an entry takes from a recorded HTTP head."""

    first_word: str
    headers: Raw
    media_type: str
    is_stream: bool
    location: str


class _Round(Struct, gc=False):
    request: TextFrame
    replies: list[TextFrame]
    others: list[TextFrame]
    """The requester's notifications and the recorder's own events."""
    is_last: bool = False


async def write(record: Queries, query: Filter, tally: Tally) -> AsyncGenerator[bytes]:
    creator = encode({"name": "mcp-audit", "version": version("mcp-audit")})
    yield b'{"log":{"version":"1.2","creator":%b,"entries":[' % creator
    separator = b"\n"
    async for batch in calls_with_texts(record, query):
        sessions = await record.database.read(sessions_of, [detail.call for detail in batch])
        entries = [
            encode(_entry(detail, each, sessions.get(detail.call.session_id)))
            for detail in batch
            for each in _rounds(detail)
        ]
        tally.done += len(batch)
        if entries:
            yield separator
            yield b",\n".join(entries)
            separator = b",\n"
    yield b"\n]}}\n"


def _rounds(detail: CallFrames[TextFrame]) -> list[_Round]:
    rounds: list[_Round] = []
    by_id: dict[str | None, _Round] = {}
    for frame in detail.frames:
        if not rounds or frame.kind == "req":
            rounds.append(_Round(frame, [], []))
            by_id[frame.rpc_id] = rounds[-1]
        else:
            owner = by_id.get(frame.rpc_id, rounds[-1])
            is_reply = frame.direction and frame.direction != detail.call.direction
            (owner.replies if is_reply else owner.others).append(frame)
    if rounds and not detail.left_out:
        rounds[-1].is_last = True
    return rounds


def _entry(detail: CallFrames[TextFrame], each: _Round, session: SessionDetail | None) -> _Entry:
    call, request, replies = detail.call, each.request, each.replies
    # A server's request travels in an HTTP reply and is answered in an HTTP request, so it has no heads of its own.
    over_http = call.direction == "c2s" and request.exchange_id is not None
    response, rest = _response(replies, over_http)
    other_frames = []
    if rest or each.others:
        other_frames = [
            {"at": to_datetime(frame.at), "direction": frame.direction, "kind": frame.kind, "text": frame.payload or ""}
            for frame in sorted(rest + each.others, key=lambda frame: frame.id)
        ]
    ended_by_reply = call.status in _ENDED_BY_REPLY or (call.status == "cancelled" and _has_only_events(each.others))
    ends_call = each.is_last and replies and ended_by_reply
    ended_at = detail.frames[0].at + round((call.duration_ms or 0) * 1000) if ends_call else 0
    whole, timings = _timings(request, replies or each.others, ended_at)
    sent = _request(call, request, session, over_http)
    return _Entry(to_datetime(request.at), whole, sent, response, timings, _comment(detail, each), call, other_frames)


def _has_only_events(frames: list[TextFrame]) -> bool:
    """A client's cancellation may come long after the last reply. Any other ends the call with that reply."""
    return all(frame.kind == "event" for frame in frames)


def _timings(request: TextFrame, later: list[TextFrame], ended_at: int) -> tuple[float, _Timings]:
    """The milliseconds from the request to the latest frame or `ended_at`, split at the first of the frames."""
    first = later[0].at if later and later[0].at > request.at else request.at
    latest = ended_at if ended_at > first else first
    for frame in later:
        if frame.at > latest:
            latest = frame.at
    return (latest - request.at) / 1000, _Timings(0, (first - request.at) / 1000, (latest - first) / 1000 or 0)


def _comment(detail: CallFrames[TextFrame], each: _Round) -> str:
    call = detail.call
    name = call.tool or call.subject
    comment = f"{call.method} {name}: {call.status}" if name else f"{call.method}: {call.status}"
    for frame in (each.request, *each.replies):
        if frame.truncated:
            comment += "; a payload was cut when it was recorded"
            break
    return f"{comment}; {detail.left_out} frames of this call are left out" if detail.left_out else comment


def _request(call: Call, frame: TextFrame, session: SessionDetail | None, over_http: bool) -> _Request:
    if over_http and session and session.target:
        url, query_string = _http_url(session.target)
    else:
        scheme = "stdio" if session and session.transport == "stdio" else "mcp"
        url, query_string = _made_up_url(scheme, call.server, call.method, call.tool), _NO_PAIRS
    head = _read_head(frame.head if over_http else None)
    post_data = _PostData(head.media_type, frame.payload or "", _parts([frame])) if frame.size else UNSET
    return _Request(head.first_word, url, head.headers, query_string, frame.size, post_data)


def _response(replies: list[TextFrame], over_http: bool) -> tuple[_Response, list[TextFrame]]:
    """Also gives the frames that are not in its body. In HAR, status 0 means no answer. Outside HTTP, any is 200."""
    recorded_head, http_status, assumed_status, size, filled = None, None, 0, 0, []
    for frame in replies:
        if frame.size:
            size += frame.size
            filled.append(frame)
        if frame.kind == "resp":
            assumed_status = 200
        if over_http:
            recorded_head, http_status = recorded_head or frame.head, http_status or frame.http_status
    head, status = _read_head(recorded_head), http_status or assumed_status
    if head.is_stream:
        in_body, rest = filled, list[TextFrame]()
        text = "".join("data: " + (frame.payload or "").replace("\n", "\ndata: ") + "\n\n" for frame in filled)
    else:
        in_body, rest = _body_and_rest(filled)
        text = (in_body[0].payload or "") if in_body else ""
    content = _Content(size, head.media_type, text, _parts(in_body))
    return _Response(status, responses.get(status, ""), head.headers, content, head.location), rest


def _body_and_rest(frames: list[TextFrame]) -> tuple[list[TextFrame], list[TextFrame]]:
    """The body is the last answer, else the last frame that is no message."""
    body = None
    for frame in frames:
        if frame.kind == "resp" or (frame.kind not in MESSAGE_KINDS and not (body and body.kind == "resp")):
            body = frame
    if body is None:
        return [], frames
    frames.remove(body)
    return [body], frames


def _parts(frames: list[TextFrame]) -> list[_Part] | UnsetType:
    """Left out if each frame is a whole message."""
    for frame in frames:
        if frame.truncated or frame.payload is None or frame.kind not in MESSAGE_KINDS:
            return [
                _Part(each.kind, each.size, each.rpc_id, bool(each.truncated) or not each.payload) for each in frames
            ]
    return UNSET


@lru_cache(1024)
def _read_head(head: str | None) -> _Head:
    start, *lines = (head := head or "POST").split("\n")
    media_type = header(head, "content-type") or "application/json"
    is_stream = media_type.lower().startswith("text/event-stream")
    headers = Raw(b"[%b]" % b",".join(map(_header_object, lines)))
    return _Head(start.partition(" ")[0], headers, media_type, is_stream, header(head, "location") or "")


@lru_cache(1024)
def _header_object(line: str) -> bytes:
    """Heads that differ still share most of their lines."""
    name, _, value = line.partition(": ")
    return encode({"name": name, "value": value})


@lru_cache(256)
def _http_url(target: str) -> tuple[str, Raw]:
    url = quote(target, safe="%/:?=&@+,;[]")
    pairs = parse_qsl(url.partition("?")[2], keep_blank_values=True)
    return url, Raw(encode([{"name": name, "value": value} for name, value in pairs]))


@lru_cache(1024)
def _made_up_url(scheme: str, server: str, method: str, tool: str | None) -> str:
    return f"{scheme}://{quote(server, '')}/{quote('/'.join(filter(None, (method, tool))))}"
