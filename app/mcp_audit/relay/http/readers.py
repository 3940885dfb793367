"""Reads a reply's body for the record: decoded, in its real format, and with a limit on the work for each chunk."""

import re
from collections.abc import Iterator
from time import monotonic
from typing import Final

from mcp_audit.protocol.messages import MOST_MESSAGES
from mcp_audit.protocol.payloads import Documents, Events, Payload, usual_events
from mcp_audit.relay.http.encoding import Decoder, UndecodableError

DECODED_LIMIT: Final = 2**28
MESSAGES_A_SECOND: Final = 2000
"""After a burst of MOST_MESSAGES, a reply's messages are taken apart at this rate. The others are kept in blocks."""

_STEP: Final = 2**12
"""So many bytes of the shortest events take a few milliseconds."""
_MANY_LINES: Final = 256
_SNIFFED: Final = 2**12
_SSE_START: Final = re.compile(rb"(?:\xef\xbb\xbf)?(?:(?:(?:event|id|retry)?:[^\r\n]*+)?[\r\n])*+data: ?[{\[\r\n]")
_ANSWER: Final = re.compile(rb'"(?:result|error)"\s*+:')
_EVENT_END: Final = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def whole_body(body: bytes, is_stream: bool) -> list[Payload] | None:
    """What a `ReplyReader` would give for a short body of the usual form that came in one piece. None for any other."""
    if len(body) > _STEP:
        return None
    if is_stream:
        return usual_events(body)
    return [(body, len(body), None, None)] if body[:1] == b"{" else None


class ReplyReader:
    __slots__ = ("_allowance", "_answers_left", "_decoder", "_encoded", "_renewed_at", "_start", "_undecoded", "format")

    def __init__(self, is_stream: bool, encodings: bytes = b"") -> None:
        self.format: Documents | Events = Events() if is_stream else Documents()
        self._start: bytes | None = None if is_stream else b""
        """The body so far, for as long as it may yet turn out to be an event stream."""
        self._encoded = bool(encodings)
        self._decoder = Decoder(encodings, DECODED_LIMIT) if encodings else None
        self._undecoded = 0
        self._allowance, self._renewed_at = MOST_MESSAGES, monotonic()
        self._answers_left = MOST_MESSAGES

    def feed_inline(self, chunk: bytes, last: bool) -> list[Payload] | None:
        """The payloads whose last byte is in this chunk. None if that could take long: use `steps` then."""
        if self._encoded or (len(chunk) > _STEP and _has_many_lines(chunk)):
            return None
        if self._start is not None:
            chunk = self._sniff(chunk)
        return self.format.feed(chunk, last)

    def steps(self, chunk: bytes, last: bool) -> Iterator[list[Payload]]:
        """The payloads whose last byte is in this chunk, with little work between one list and the next."""
        for piece in self._decoded(chunk) if self._encoded else (chunk,):
            for payloads in self._read(piece if self._start is None else self._sniff(piece)):
                if payloads and self._decoder:
                    self._decoder.renew()
                yield payloads
        if last:
            yield self.format.feed(b"", True) + self._left_out()

    def rest(self) -> list[Payload]:
        """What has passed of a payload that will never be finished."""
        return self.format.rest() + self._left_out()

    def _decoded(self, chunk: bytes) -> Iterator[bytes]:
        try:
            yield from self._decoder.feed(chunk) if self._decoder else ()
        except (UndecodableError, OverflowError):
            self._decoder = None
        if not self._decoder:
            self._undecoded += len(chunk)

    def _left_out(self) -> list[Payload]:
        """What cannot be decoded cannot be redacted, so only its size is kept."""
        size, self._undecoded = self._undecoded, 0
        return [(b"", size, None, "invalid")] if size else []

    def _sniff(self, piece: bytes) -> bytes:
        """Switch to events if the body is an event stream under another label. Gives what to feed next."""
        earlier = self._start or b""
        start = earlier + piece[:_SNIFFED]
        self._start = start if len(start) < _SNIFFED and start[:1] != b"{" else None
        if start[:1] != b"{" and _SSE_START.match(start):
            self.format, self._start = Events(), None
            return earlier + piece
        return piece

    def _read(self, piece: bytes) -> Iterator[list[Payload]]:
        if isinstance(self.format, Documents):
            payloads = self.format.feed(piece, False)
            self._allowance -= max(piece.count(b"\n"), len(payloads)) if len(payloads) > 1 else len(payloads)
            yield payloads if len(payloads) < 3 or self._may_take_apart() else self._lines_in_blocks(payloads)
            return
        start, size = 0, _STEP if _has_many_lines(piece) else len(piece)
        while start < len(piece):
            end = resume = start + size
            in_blocks = not self._may_take_apart()
            if in_blocks:
                end, resume = self._block_of_events(piece, start) or (end, resume)
            payloads = self.format.feed(piece[start:end], False)
            self._allowance -= len(payloads)
            self._answers_left -= len(_ANSWER.findall(piece, start, end)) if in_blocks else 0
            yield [*payloads, (piece[end:resume], resume - end, None, "invalid")] if resume > end else payloads
            start = resume

    def _block_of_events(self, piece: bytes, start: int) -> tuple[int, int] | None:
        """The span of the whole events after the next one, up to the first that may be an answer."""
        if not (first := _EVENT_END.search(piece, start, start + _STEP)):
            return None
        answer = _ANSWER.search(piece, first.end()) if self._answers_left > 0 else None
        last = piece.rfind(first[0], first.end(), answer.start() if answer else len(piece))
        return first.end(), last + len(first[0]) if last >= 0 else first.end()

    def _lines_in_blocks(self, payloads: list[Payload]) -> list[Payload]:
        """Join lines of JSON into payloads that are not taken apart. Those that may be answers stay apart."""
        lines, found, start = b"".join(data for data, *_ in payloads[1:]), payloads[:1], 0
        while self._answers_left > 0 and (answer := _ANSWER.search(lines, start)):
            begin = max(start, lines.rfind(b"\n", start, answer.start()) + 1)
            end = lines.find(b"\n", answer.end()) + 1 or len(lines)
            found += (lines[start:begin], begin - start, None, "invalid"), (lines[begin:end], end - begin, None, None)
            start, self._answers_left = end, self._answers_left - 1
        found.append((lines[start:], len(lines) - start, None, "invalid"))
        return [payload for payload in found if payload[1]]

    def _may_take_apart(self) -> bool:
        if self._allowance <= 0 and (waited := monotonic() - self._renewed_at) >= 1:
            self._allowance = min(MOST_MESSAGES, int(waited * MESSAGES_A_SECOND))
            self._renewed_at += waited
        return self._allowance > 0


def _has_many_lines(chunk: bytes) -> bool:
    for line_end in (b"\n", b"\r"):
        position = lines = 0
        while position := chunk.find(line_end, position) + 1:
            if (lines := lines + 1) > _MANY_LINES:
                return True
    return False
