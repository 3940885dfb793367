"""Takes the messages in a reply through the pipeline. Only a reply that some step reads comes here."""

import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from typing import Final

import httpx

from mcp_audit.protocol.jsontext import one_line, readable, values
from mcp_audit.relay.http.encoding import Decoder, UndecodableError

_EVENT_END: Final = re.compile(rb"(?>\r\n|\n|\r){2}")
_COMMENTS: Final = re.compile(rb"(?:(?::[^\r\n]*+)?[\r\n])*+")
_STREAM_START: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:data|event|id|retry|):")
_JSON_START: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?=[{\[])")


class ReplyEditor:
    """Holds each message back until it is whole. What no step replaces keeps its bytes, apart from being decoded."""

    def __init__(
        self, edit: Callable[[bytes], Awaitable[bytes | None]], encodings: bytes, limit: int, is_stream: bool
    ) -> None:
        self._is_stream = is_stream
        self._edit = edit
        self._decoder = Decoder(encodings, limit)
        self._limit = limit
        self._held = bytearray()

    async def forward(self, chunk: bytes, ends_message: bool, last: bool) -> bytes:
        """What the client gets for this chunk. Raises httpx.TransportError for a reply that cannot be read."""
        try:
            for piece in self._decoder.feed(chunk):
                self._held += piece
            if len(self._held) > self._limit:
                raise OverflowError
        except (UndecodableError, OverflowError):
            raise httpx.ReadError("it sent a message that cannot be decoded or is larger than max_body") from None
        self._decoder.renew()
        if not (ends_message or last):
            comments = _COMMENTS.match(self._held)
            return self._take(comments.end() if comments else 0)  # They keep the connection alive.
        ready = b""
        if start := _JSON_START.match(self._held):  # Servers mislabel both formats.
            ready = await self._documents(start.end())
        if self._is_stream or _STREAM_START.match(self._held):
            ready += await self._events()
        if last and (rest := self._take(len(self._held))):
            ready += await self._edit(rest) or rest
        return ready

    async def _documents(self, start: int) -> bytes:
        ready = [self._take(start)]
        for begin, end in list(values(readable(bytes(self._held)))):
            text = self._take(end - begin)
            message = text.rstrip()
            ready.append((await self._edit(message) or message) + text[len(message) :])
        return b"".join(ready)

    async def _events(self) -> bytes:
        ready = []
        while end := _EVENT_END.search(self._held):
            text = self._take(end.end())
            lines = text.removeprefix(BOM_UTF8).splitlines()
            fields = [_field(line) for line in lines]
            data = b"\n".join(value for name, value in fields if name == b"data")
            new = await self._edit(data) if data and dict(fields).get(b"event") in (None, b"", b"message") else None
            if new is not None:
                others = [
                    line + b"\n"
                    for line, (name, _) in zip(lines, fields, strict=True)
                    if line.strip() and name != b"data"
                ]
                text = b"data: %b\n%b\n" % (one_line(new), b"".join(others))
            ready.append(text)
        return b"".join(ready)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._held[:size])
        del self._held[:size]
        return taken


def _field(line: bytes) -> tuple[bytes, bytes]:
    name, _, value = line.partition(b":")
    return name, value.removeprefix(b" ")
