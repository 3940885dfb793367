"""Takes a journal event apart into the pieces that become frames. No state is needed for that."""

from collections.abc import Sequence
from itertools import islice
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base import times
from mcp_audit.protocol.events import Body, CallNoted, Event, Noted, Opened, Passed, Replaced, Replied
from mcp_audit.protocol.headers import header
from mcp_audit.protocol.jsontext import readable, values
from mcp_audit.protocol.lines import PAYLOAD_LIMIT
from mcp_audit.protocol.messages import MOST_MESSAGES, NO_RESULT, Message, parse, parse_usual, split
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.pairing.sessions import Key, implementation, inferred_key, named_key

LATEST_TIME: Final = 400 * 365 * times.DAY
_LARGEST_SIZE: Final = 2**40

FrameData = tuple[bytes, Message | None, Body]
"""One frame's bytes, the JSON-RPC message in them if there is one, and the body that they came in."""
HEAD_ONLY: Final[list[FrameData]] = [(b"", None, Body(b"", 0, kind="http"))]


class ParsedEvent(Struct, gc=False):
    run_id: int
    event: Event
    pieces: list[FrameData]
    session_key: Key | None = None
    """The key of the session that an HTTP request or a note belongs to."""


def parse_event(run_id: int, event: Event) -> ParsedEvent:
    if not 0 <= event.at <= LATEST_TIME:
        raise ValueError("The event's time is impossible.")
    if type(event) is Opened:
        found = _pieces((event.body,)) if event.body else []
        return ParsedEvent(run_id, event, found, _session_key(event, found) if event.head else None)
    if type(event) is Replied or type(event) is Passed:
        return ParsedEvent(run_id, event, _pieces(event.bodies))
    if isinstance(event, Noted):
        key = named_key(event.peer, event.session) if event.peer and event.session else None
        return ParsedEvent(run_id, event, [(event.body.data, None, with_possible_size(event.body))], key)
    if isinstance(event, CallNoted):
        return ParsedEvent(run_id, event, [(event.body.data, None, with_possible_size(event.body))])
    if isinstance(event, Replaced):
        return ParsedEvent(run_id, event, _pieces([event.body]))
    return ParsedEvent(run_id, event, [])


def _pieces(bodies: Sequence[Body]) -> list[FrameData]:
    """At most about MOST_MESSAGES pieces, however many bodies and batch members there are."""
    found: list[FrameData] = []
    for body in bodies if len(bodies) <= MOST_MESSAGES else bounded(list(bodies)):
        if not 0 <= body.size <= _LARGEST_SIZE:
            body = with_possible_size(body)
        usual = None if body.kind or body.truncated else parse_usual(body.data)
        if usual and (usual.method or usual.result is not NO_RESULT):
            found.append((body.data, usual, body))
        elif body.kind:
            found.append((body.data, None, body))
        elif body.truncated or body.data:
            room = max(1, MOST_MESSAGES - len(found))
            for data, message in [(body.data, parse(body.outline))] if body.truncated else split(body.data, room):
                found.append((data, message if message and message.kind != "invalid" else None, body))
        elif not body.event_id:  # With an id, it only primes the client to resume.
            found.append((b"", None, body))
    return found


def bounded(bodies: list[Body]) -> list[Body]:
    """Join the bodies beyond the limit, line by line. The last stays apart, as it is usually the answer."""
    if len(bodies) <= MOST_MESSAGES:
        return bodies
    kept, lines, redacted = bodies[:MOST_MESSAGES], bytearray(), False
    for place in range(MOST_MESSAGES, len(bodies) - 1):
        lines += bodies[place].data + b"\n"
        redacted |= bodies[place].redacted
        if len(lines) >= PAYLOAD_LIMIT // 2 or place == len(bodies) - 2:
            kept.append(Body(bytes(lines), len(lines), redacted, kind="invalid"))
            lines, redacted = bytearray(), False
    return [*kept, bodies[-1]]


def with_possible_size(body: Body) -> Body:
    """The size of a refused request is only its sender's claim. One that would overflow the totals is dropped."""
    return body if 0 <= body.size <= _LARGEST_SIZE else replace(body, size=len(body.data))


def _session_key(event: Opened, found: list[FrameData]) -> Key:
    if event.session:
        return named_key(event.peer, event.session)
    info = found[0][1].params.meta.client_info if found and found[0][1] else None
    return inferred_key(event.peer, (info and implementation(info)[0]) or agent_of(event))


def http_method_of(event: Opened) -> str:
    """The HTTP method; empty for stdio."""
    return event.head.partition(b" ")[0].decode("latin-1")


def is_json_reply(head: str) -> bool:
    return "\ncontent-type: application/json" in head.lower()


def is_junk(data: bytes) -> bool:
    """Whether it is anything but JSON values that follow each other."""
    ends = [end for _, end in islice(values(readable(data)), MOST_MESSAGES)]
    return not ends or (ends[-1] < len(data) and len(ends) < MOST_MESSAGES)


def agent_of(event: Opened) -> str | None:
    return clean(header(head_text(event.head), "user-agent") or "")


def head_text(head: bytes) -> str:
    return head.decode("utf-8", "replace").replace("\0", "\ufffd")
