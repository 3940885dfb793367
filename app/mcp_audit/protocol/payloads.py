"""Finds the payloads in an HTTP body as its chunks arrive: JSON documents, or server-sent events."""

import re
from codecs import BOM_UTF8
from itertools import islice
from typing import Final, Literal

from mcp_audit.protocol.jsontext import readable, values
from mcp_audit.protocol.lines import PAYLOAD_LIMIT, PayloadBuffer
from mcp_audit.protocol.sse import Event, SseParser

Payload = tuple[bytes, int, str | None, Literal["invalid", "http"] | None]
"""Data, true size, SSE id and kind. A size without data stands for a payload that is left out."""

_LARGEST_PARSED: Final = 2**18
_MOST_PARSES: Final = 32
_MOST_VALUES: Final = 256
_CR: Final = ord("\r")
_TAIL: Final = 64
_JSON_START: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[{\[]")
_USUAL_EVENT: Final = re.compile(
    rb"(?:event: message\n)?(?:id: ([!-~]++)\n)?(?:event: message\n)?data: ([^\n]++)\n\n|(?s:.)+"
)
"""An event's id and data, or else all that is left."""


class Documents:
    """A body that is one document, or JSON values that follow each other, as in JSON Lines."""

    __slots__ = ("_chunks", "_continues", "_one_line", "_parses", "_size", "_spool", "_tail", "may_be_whole")

    def __init__(self) -> None:
        self._continues = False
        self._clear()

    def _clear(self) -> None:
        self._chunks: list[bytes] = []
        self._spool: PayloadBuffer | None = None
        self._size = self._parses = 0
        self._tail, self._one_line = b"", True
        self.may_be_whole = False
        """Whether what has been fed may end in a whole message that has not been given yet."""

    def feed(self, chunk: bytes, last: bool) -> list[Payload]:
        """The payloads whose last byte is in this chunk."""
        if last:
            self._add(chunk)
            return self._take(None)
        return self._find_values(chunk) if chunk else []

    def rest(self) -> list[Payload]:
        """What has passed of a payload that will never be finished."""
        return self._take("invalid")

    def _find_values(self, chunk: bytes) -> list[Payload]:
        before, line_end = self._tail, chunk.find(b"\n") + 1
        self._tail = (before + chunk[-_TAIL:])[-_TAIL:]
        if not (line_end or _closes(self._tail)):
            self.may_be_whole = False
            self._add(chunk)
            return []
        ends_first_line, self._one_line = self._one_line and line_end > 0, self._one_line and not line_end
        if ends_first_line and self._size + line_end > _LARGEST_PARSED and _closes(before + chunk[:line_end][-_TAIL:]):
            self._add(chunk[:line_end])  # So long a line is taken for a whole message, unread.
            return self._take(None) + self.feed(chunk[line_end:], False)
        self._add(chunk)
        # Parsing starts from the beginning each time, so it is limited to keep the work linear.
        if self._size - len(chunk) > _LARGEST_PARSED or (self._parses >= _MOST_PARSES and not ends_first_line):
            self.may_be_whole = _closes(self._tail)
            return []
        self._parses += 1
        self.may_be_whole = False
        return self._take_values()

    def _take_values(self) -> list[Payload]:
        if self._spool or not _JSON_START.match(text := b"".join(self._chunks)):
            return []
        parsed = readable(text[:_LARGEST_PARSED]) + text[_LARGEST_PARSED:]
        first = len(BOM_UTF8) if text.startswith(BOM_UTF8) else 0
        spans = [span for span in islice(values(parsed, first), _MOST_VALUES) if _JSON_START.match(text, span[0])]
        if not spans:
            return []
        ends = [end for _, end in spans]
        if (last_line_end := text.rfind(b"\n") + 1) > ends[-1] and b"\n" not in text[: ends[0]].strip():
            ends.append(last_line_end)  # In JSON Lines, the other whole lines need no parsing here.
        self._clear()
        self._continues, rest = True, text[ends[-1] :]
        self._add(rest)
        self._tail, self._one_line, self.may_be_whole = rest[-_TAIL:], b"\n" not in rest, _closes(rest[-_TAIL:])
        return [(text[start:end], end - start, None, None) for start, end in zip([0, *ends], ends, strict=False)]

    def _add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > PAYLOAD_LIMIT:  # Below that, joining once saves a copy.
            self._spool = self._spool or PayloadBuffer()
            self._spool.add(b"".join(self._chunks))
            self._chunks.clear()

    def _take(self, kind: Literal["invalid"] | None) -> list[Payload]:
        data, size = self._spool.take() if self._spool else (b"".join(self._chunks), self._size)
        is_gap, self._continues = self._continues and data.isspace(), True
        self._clear()
        return [(data, size, None, kind)] if size and not is_gap else []


class Events:
    """A stream of server-sent events. Lines that are no SSE fields are read as documents, since servers mislabel."""

    __slots__ = ("_other", "_parser")
    may_be_whole = False

    def __init__(self) -> None:
        self._parser = SseParser()
        self._other: Documents | None = None

    def feed(self, chunk: bytes, last: bool) -> list[Payload]:
        payloads = list(map(_payload, self._parser.feed(chunk)))
        if last and (self._other or self._parser.other_lines or not chunk.endswith(b"\n\n")):
            return payloads + self._unfinished_event() + self._other_lines(last=True)
        return payloads + self._other_lines(last=False) if self._parser.other_lines else payloads

    def rest(self) -> list[Payload]:
        return self._unfinished_event() + self._other_lines(last=True)

    def _unfinished_event(self) -> list[Payload]:
        event = self._parser.rest()
        return [(event.data, event.size, None, "invalid")] if event and event.data else []

    def _other_lines(self, last: bool) -> list[Payload]:
        lines, self._parser.other_lines = self._parser.other_lines, []
        self._other = self._other or Documents()
        text = b"\n".join(line for line, size in lines if size == len(line))
        found = self._other.feed(text + b"\n" if text and not last else text, last)
        found += [(line, size, None, None) for line, size in lines if size > len(line)]
        return [(data, size, None, None if _JSON_START.match(data) else "http") for data, size, _, _ in found]


def usual_events(stream: bytes) -> list[Payload] | None:
    """The payloads of a whole stream, read in one step. None unless each event is written as the SDKs write it."""
    if _CR in stream and _CR in (stream := stream.replace(b"\r\n", b"\n")):
        return None
    events = _USUAL_EVENT.findall(stream)
    if not (events and events[-1][1]):
        return None
    return [(data, len(data), event_id.decode() if event_id else None, None) for event_id, data in events]


def _payload(event: Event) -> Payload:
    event_id = event.id.decode(errors="replace") if event.id else None
    return event.data, event.size, event_id, None if event.name == b"message" else "http"


def _closes(tail: bytes) -> bool:
    return tail.rstrip().endswith((b"}", b"]"))
