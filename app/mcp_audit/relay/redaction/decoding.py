"""A text with one layer of escapes undone, and the way back from places in it to places in the original."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Final
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from mcp_audit.protocol import jsontext
from mcp_audit.relay.redaction.spans import Span, regex

_PIECE: Final = 8192

COLOUR_HINT: Final = rb"\x1b|\\(?:u001[bB]|x1[bB]|033|e)\["
_COLOUR: Final = regex(rb"((?:\x1b|\\{1,16}(?:u001[bB]|x1[bB]|033|e))(?:\[[0-9;:?]{0,48}[A-Za-z]|\(B))")


class Encoding(Struct, frozen=True):
    escape: re.Pattern[bytes]
    """Has one group, around the whole escape."""
    decode: Callable[[bytes], bytes]
    pieces: Callable[[bytes], Iterable[bytes]]
    """Cuts a text between escapes, so that no step takes long or needs much memory."""

    def plain(self, text: bytes) -> bytes:
        return b"".join(map(self.decode, self.pieces(text)))


def _pieces_before(*openers: bytes) -> Callable[[bytes], Iterator[bytes]]:
    def pieces(text: bytes) -> Iterator[bytes]:
        start = 0
        while len(text) - start > _PIECE:
            end = start + _PIECE
            last = max(text.rfind(opener, end - 64, end) for opener in openers)
            end = end if last < 0 else last
            yield text[start:end]
            start = end
        yield text[start:]

    return pieces


JSON: Final = Encoding(jsontext.ESCAPE, jsontext.unescape, jsontext.pieces)
COLOURS: Final = Encoding(_COLOUR, lambda text: _COLOUR.sub(b"", text), _pieces_before(b"\x1b", b"\\"))
PERCENT: Final = Encoding(regex(rb"(%[0-9A-Fa-f]{2})"), unquote_to_bytes, _pieces_before(b"%"))
FORM: Final = Encoding(PERCENT.escape, lambda text: unquote_to_bytes(text.replace(b"+", b" ")), PERCENT.pieces)
"""As in a form or a query, where a plus sign stands for a space."""
_CHARACTERS: Final = {
    **dict.fromkeys((b"&quot;", b"&#34;", b"&#034;", b"&#x22;"), b'"'),
    **dict.fromkeys((b"&apos;", b"&#39;", b"&#039;", b"&#x27;"), b"'"),
    b"&amp;": b"&",
    b"&lt;": b"<",
    b"&gt;": b">",
}
_ENTITY: Final = regex(b"(%b)" % b"|".join(_CHARACTERS))
ENTITIES: Final = Encoding(
    _ENTITY, lambda text: _ENTITY.sub(lambda found: _CHARACTERS[found[0]], text), _pieces_before(b"&")
)


class Decoded:
    def __init__(self, raw: bytes, encoding: Encoding) -> None:
        self._raw, self._encoding = raw, encoding
        self._raw_starts, self._plain_starts = [0], [0]
        plain = []
        for piece in encoding.pieces(raw):
            plain.append(encoding.decode(piece))
            self._raw_starts.append(self._raw_starts[-1] + len(piece))
            self._plain_starts.append(self._plain_starts[-1] + len(plain[-1]))
        self.text = b"".join(plain)
        self._piece = -1
        self._raw_ends: list[int] = []
        self._plain_ends: list[int] = []

    def restore(self, span: Span, offset: int) -> Span:
        """The span in the text that holds the original at `offset`. Colour codes around it stay outside."""
        span.start, span.end = offset + self._raw_place(span.start), offset + self._raw_place(span.end, True)
        if span.quote and self._encoding is JSON:
            span.quote = span.quote.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
        return span

    def _raw_place(self, place: int, is_end: bool = False) -> int:
        bisect = bisect_left if is_end else bisect_right
        piece = min(max(bisect(self._plain_starts, place) - 1, 0), len(self._raw_starts) - 2)
        if piece != self._piece:
            self._measure(piece)
        # Runs of plain bytes and escapes alternate. Only a place in a plain run has a counterpart for each byte.
        index = max(bisect(self._plain_ends, place) - 1, 0)
        if index % 2:
            return self._raw_ends[index + is_end]
        return self._raw_ends[index] + place - self._plain_ends[index]

    def _measure(self, piece: int) -> None:
        start, end = self._raw_starts[piece : piece + 2]
        parts = self._encoding.escape.split(self._raw[start:end])
        self._piece, self._raw_ends = piece, list(accumulate(map(len, parts), initial=start))
        decoded = {escape: self._encoding.decode(escape) for escape in set(parts[1::2])}
        parts[1::2] = map(decoded.__getitem__, parts[1::2])
        self._plain_ends = list(accumulate(map(len, parts), initial=self._plain_starts[piece]))
