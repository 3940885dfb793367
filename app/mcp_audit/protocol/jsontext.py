"""JSON as text: for work that must keep every byte, or cope with a document that is not whole."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate

import msgspec

STRING = rb'"(?:[^"\\]++|\\[\s\S]?)*+"?'
"""A string token, also one that the end of the text cuts short."""

ESCAPE_LEVELS = 3
"""How deep a search unescapes JSON within strings."""

UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
"""All that decoding untrusted JSON can raise."""

_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_PAIR_OF_HALVES = re.compile(_PAIR)
_PIECE = 8192
ESCAPE = re.compile(rb'(\\(?:["\\/bfnrt]|%b|u[0-9a-fA-F]{4}))' % _PAIR[2:])
_SURROGATE = rb"u[dD][89a-fA-F][0-9a-fA-F]{2}"
_UP_TO_LONE_SURROGATE = re.compile(rb"(?:[^\\]++|%b|\\(?!%b)[\s\S])*+\\%b" % (_PAIR, _SURROGATE, _SURROGATE))
_UP_TO_NON_FINITE = re.compile(rb'(?:[^"NI]++|%b)*+(NaN|Infinity)' % STRING)
_FINITE = {b"NaN": b"0.0", b"Infinity": b"1.79e308"}
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_SHORT = {b"\\b": b"\b", b"\\f": b"\f", b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t"}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MOST_INDENTS = 50_000_000
_string = msgspec.json.Decoder(str).decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode


@lru_cache(4096)
def _character(escape: bytes) -> bytes:
    if len(escape) == 2:
        return _SHORT.get(escape) or escape[1:]
    return bytes.fromhex(escape.replace(b"\\u", b"").decode()).decode("utf-16-be", "replace").encode()


def pieces(text: bytes) -> Iterator[bytes]:
    """A few kilobytes at a time, cut between escapes."""
    start = 0
    while len(text) - start > _PIECE:
        end = start + _PIECE
        if (last := text.rfind(b"\\", end - 6, end)) >= 0:
            end = last if _begins_escape(text, start, last) else last + 1
            if _PAIR_OF_HALVES.match(text, end - 6) and _begins_escape(text, start, end - 6):
                end -= 6
        yield text[start:end]
        start = end
    yield text[start:]


def _begins_escape(text: bytes, start: int, backslash: int) -> bool:
    before = text[start:backslash]
    return (len(before) - len(before.rstrip(b"\\"))) % 2 == 0


def _unescape_piece(piece: bytes) -> bytes:
    try:
        return _string(b'"%b"' % piece).encode()
    except UNREADABLE:  # It is more or less than the inside of one valid string.
        parts = ESCAPE.split(piece)
        parts[1::2] = map(_character, parts[1::2])
        return b"".join(parts)


def unescape(text: bytes) -> bytes:
    """Undo one level of JSON escapes."""
    if b"\\" not in text:
        return text
    return _unescape_piece(text) if len(text) <= _PIECE else b"".join(map(_unescape_piece, pieces(text)))


def replace_lone_surrogates(text: bytes) -> bytes:
    """Replace each half of a surrogate pair, which JavaScript peers send when they cut a string. Offsets are kept."""
    if (b"\\ud" not in text and b"\\uD" not in text) or not (found := _UP_TO_LONE_SURROGATE.match(text)):
        return text
    mended = bytearray(text)
    while found:
        mended[found.end() - 4 : found.end()] = b"fffd"
        found = _UP_TO_LONE_SURROGATE.match(text, found.end())
    return bytes(mended)


def has_non_finite(text: bytes) -> bool:
    """Whether `NaN` or `Infinity` stands outside a string. JSON has neither, but Python writes and accepts both."""
    return (b"NaN" in text or b"Infinity" in text) and _UP_TO_NON_FINITE.match(text) is not None


def readable(text: bytes) -> bytes:
    """A copy that msgspec reads whenever a peer would. Non-finite numbers become finite ones. Offsets are kept."""
    if has_non_finite(text):
        finite, position = bytearray(text), 0
        while found := _UP_TO_NON_FINITE.match(text, position):
            start, position = found.span(1)
            finite[start:position] = _FINITE[found[1]]
        text = bytes(finite)
    return replace_lone_surrogates(text)


def is_json(text: bytes) -> bool:
    try:
        _skip(text)
    except UNREADABLE:
        return False
    return True


def value_end(text: bytes, start: int) -> int | None:
    """Where the JSON value at `start` and the white space after it end. None if no whole value stands there."""
    try:
        _skip(memoryview(text)[start:])
    except UNREADABLE as error:
        # msgspec reports the position only in its message.
        found = _TRAILING.search(str(error)) if type(error) is msgspec.DecodeError else None
        return start + int(found[1]) - 1 if found else None
    return len(text)


def values(text: bytes, start: int = 0, separator: bytes = b"") -> Iterator[tuple[int, int]]:
    """The spans of the JSON values that follow each other from `start` on. No value is built in memory."""
    while end := value_end(text, start):
        yield start, end
        if not text.startswith(separator, end):
            return
        start = end + len(separator)


def indented(document: bytes) -> str:
    """A valid document for people to read, with every value as it was sent. One that nests too deep stays as it is."""
    marks = re.sub(STRING, b"", document)
    depth = max(accumulate(1 if mark in b"[{" else -1 for mark in marks.translate(None, _NOT_BRACKETS)), default=0)
    with suppress(RecursionError):
        if depth * sum(map(marks.count, b",[]{}")) < _MOST_INDENTS:
            return msgspec.json.format(replace_lone_surrogates(document)).decode()
    return document.decode()


def one_line(document: bytes) -> bytes:
    """A valid document without line breaks, which it can hold only between tokens."""
    return document.replace(b"\n", b" ").replace(b"\r", b" ")


def loose_key(key: str) -> str:
    """As lenient parsers see a key: Go's ignore letter case and may ignore `_` and `-`; C's stop at a NUL."""
    if key.isalpha() and key.islower() and key.isascii():
        return key
    return key.partition("\0")[0].replace("İ", "i").upper().casefold().replace("_", "").replace("-", "")
