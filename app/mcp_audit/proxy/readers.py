"""Finds the payloads in a reply's body as its chunks pass."""

from typing import Final, Literal, Protocol

from mcp_audit.protocol.lines import PAYLOAD_LIMIT, Spool
from mcp_audit.protocol.sse import Event, SseParser
from mcp_audit.proxy.encoding import Decoder, UndecodableError

Payload = tuple[bytes, int, str | None, Literal["invalid", "http"] | None]
"""The arguments of `Recorder.body`: data, true size, event id and kind. A size without data leaves it out."""

DECODED_LIMIT: Final = 2**28


class Reader(Protocol):
    def feed(self, chunk: bytes, last: bool) -> list[Payload]:
        """The payloads whose last byte is in this chunk."""

    def rest(self) -> list[Payload]:
        """What has passed of a payload that will never be finished."""


class Whole:
    """The body is one payload."""

    __slots__ = ("_chunks", "_size", "_spool")

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._spool: Spool | None = None

    def feed(self, chunk: bytes, last: bool) -> list[Payload]:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > PAYLOAD_LIMIT:  # Below that, joining once saves a copy.
            self._spool = self._spool or Spool()
            self._spool.add(b"".join(self._chunks))
            self._chunks.clear()
        return self._take(None) if last else []

    def rest(self) -> list[Payload]:
        return self._take("invalid")

    def _take(self, kind: Literal["invalid"] | None) -> list[Payload]:
        data, size = self._spool.take() if self._spool else (b"".join(self._chunks), self._size)
        self._chunks, self._size, self._spool = [], 0, None
        return [(data, size, None, kind)] if size else []


class Events:
    """Each server-sent event is one."""

    __slots__ = ("_parser",)

    def __init__(self) -> None:
        self._parser = SseParser()

    def feed(self, chunk: bytes, last: bool) -> list[Payload]:
        payloads = list(map(_payload, self._parser.feed(chunk)))
        return payloads + self.rest() if last and not chunk.endswith((b"\n\n", b"\r\n\r\n")) else payloads

    def rest(self) -> list[Payload]:
        event = self._parser.rest()
        return [(event.data, event.size, None, "invalid")] if event and event.data else []


def _payload(event: Event) -> Payload:
    event_id = event.id.decode(errors="replace") if event.id else None
    return event.data, event.size, event_id, None if event.name == b"message" else "http"


class Decoding:
    """Reads a decoded copy. What cannot be decoded cannot be redacted, so only its size is kept."""

    def __init__(self, inner: Reader, encodings: bytes) -> None:
        self._inner = inner
        self._decoder: Decoder | None = Decoder(encodings, DECODED_LIMIT)
        self._unread = 0

    def feed(self, chunk: bytes, last: bool) -> list[Payload]:
        payloads: list[Payload] = []
        try:
            for piece in self._decoder.feed(chunk) if self._decoder else ():
                payloads += self._inner.feed(piece, False)
        except (UndecodableError, OverflowError):
            self._decoder = None
        if not self._decoder:
            self._unread += len(chunk)
        elif payloads:
            self._decoder.renew()
        return payloads + self._inner.feed(b"", True) + self._left_out() if last else payloads

    def rest(self) -> list[Payload]:
        return self._inner.rest() + self._left_out()

    def _left_out(self) -> list[Payload]:
        unread, self._unread = self._unread, 0
        return [(b"", unread, None, "invalid")] if unread else []
