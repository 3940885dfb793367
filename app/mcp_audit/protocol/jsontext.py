"""JSON as text: for work that must keep every byte, or cope with a document that is not whole."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate

import msgspec

STRING = rb'"(?:[^"\\]++|\\[\s\S]?)*+"?'
"""A string token, also one that the end of the text cuts short."""

UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
"""All that decoding untrusted JSON can raise."""

_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = re.compile(rb'(\\(?:["\\/bfnrt]|%b|u[0-9a-fA-F]{4}))' % _PAIR[2:])
_LONE_SURROGATE = re.compile(rb"(\\\\|" + _PAIR + rb")|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_SHORT = {b"\\b": b"\b", b"\\f": b"\f", b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t"}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MOST_INDENTS = 50_000_000
_skip = msgspec.json.Decoder(msgspec.Raw).decode


@lru_cache(4096)
def _character(escape: bytes) -> bytes:
    if len(escape) == 2:
        return _SHORT.get(escape) or escape[1:]
    return bytes.fromhex(escape.replace(b"\\u", b"").decode()).decode("utf-16-be", "replace").encode()


def _unescaped(pieces: list[bytes]) -> list[bytes]:
    """Every second piece is an escape."""
    plain = pieces.copy()
    plain[1::2] = map(_character, pieces[1::2])
    return plain


def unescape(text: bytes) -> bytes:
    """Undo one level of JSON escapes."""
    return b"".join(_unescaped(_ESCAPE.split(text))) if b"\\" in text else text


def escape_ends(text: bytes) -> tuple[list[int], list[int]]:
    """0, then where each escape in `text` ends: in the unescaped text, and in `text`."""
    pieces = _ESCAPE.split(text)
    plain, raw = (list(accumulate(map(len, each), initial=0))[::2] for each in (_unescaped(pieces), pieces))
    return plain, raw


def mend(text: bytes) -> bytes:
    """A copy that msgspec can read. JavaScript peers send half a surrogate pair when they cut a string."""
    return _LONE_SURROGATE.sub(lambda found: found[1] or rb"\ufffd", text) if b"\\u" in text else text


def is_json(text: bytes) -> bool:
    try:
        _skip(text)
    except UNREADABLE:
        return False
    return True


def indented(document: bytes) -> str:
    """A valid document for people to read, with every value as it was sent. One that nests too deep stays as it is."""
    marks = re.sub(STRING, b"", document)
    depth = max(accumulate(1 if mark in b"[{" else -1 for mark in marks.translate(None, _NOT_BRACKETS)), default=0)
    with suppress(RecursionError):
        if depth * sum(map(marks.count, b",[]{}")) < _MOST_INDENTS:
            return msgspec.json.format(mend(document)).decode()
    return document.decode()


def one_line(document: bytes) -> bytes:
    """A valid document without line breaks, which it can hold only between tokens."""
    return document.replace(b"\n", b" ").replace(b"\r", b" ")
