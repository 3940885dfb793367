"""JSON as text: for work that must keep every byte, or cope with a document that is not whole."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

import msgspec

STRING = rb'"(?:[^"\\]++|\\[\s\S]?)*+"?'
"""A string token, also one that the end of the text cuts short."""

UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
"""All that decoding untrusted JSON can raise."""

_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = re.compile(_PAIR + rb'|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]')
_LONE_SURROGATE = re.compile(rb"(\\\\|" + _PAIR + rb")|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_SHORT = {b"\\b": b"\b", b"\\f": b"\f", b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t"}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MOST_INDENTS = 50_000_000
_skip = msgspec.json.Decoder(msgspec.Raw).decode


def _character(escape: re.Match[bytes]) -> bytes:
    text = escape[0]
    if len(text) == 2:
        return _SHORT.get(text) or text[1:]
    return bytes.fromhex(text.replace(b"\\u", b"").decode()).decode("utf-16-be", "replace").encode()


def unescape(text: bytes) -> bytes:
    """Undo one level of JSON escapes."""
    return _ESCAPE.sub(_character, text) if b"\\" in text else text


def escapes(text: bytes) -> Iterator[tuple[int, int]]:
    """For each escape in `text`, where it ends in the unescaped text and where it ends in `text`."""
    shrunk = 0
    for escape in _ESCAPE.finditer(text):
        shrunk += len(escape[0]) - len(_character(escape))
        yield escape.end() - shrunk, escape.end()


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
