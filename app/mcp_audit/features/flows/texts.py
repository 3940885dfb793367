"""The text that a call sent or got back, with what its base64, hex and URL encoding stand for."""

import binascii
import re
import string
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus

import msgspec

from mcp_audit.protocol.jsontext import UNREADABLE, unescape

_DIGITS = (string.ascii_letters + string.digits + "+/_-").encode()
_MASK = bytes(ord("x") if byte in _DIGITS else ord(" ") for byte in range(256))
_LONG_RUN = re.compile(b"x" * 16 + b"x*")
"""Searching a mask for a literal is many times faster than searching the text for a class of characters."""
_HEX = re.compile(rb"[0-9a-fA-F]{16,}")
_HEX_SEPARATORS = b" :,\n"
_HEX_MASK = bytes(
    ord("x" if chr(byte) in string.hexdigits else " " if byte in _HEX_SEPARATORS else ".") for byte in range(256)
)
_HEX_GROUPS = re.compile(rb"xx(?:(?: ++xx){7,}|xx(?: ++xxxx){3,}(?: xx)?)")
_FIELD_NAME = re.compile(r"(?=.{1,32}$)[$@]?[A-Za-z_.-]+(?:\d{1,3}[A-Za-z_.-]*)?")
_READABLE = re.compile(r"[^\x00-\x08\x0e-\x1f\x7f\ufffd]{8,}")
_PERCENT = re.compile(r"%[0-9A-Fa-f]{2}|\?\w+=\S{0,200}\+")
_NOT_DATA = frozenset({"_meta", "mimeType", "resultType", "requestState", "cacheScope", "ttlMs"})
_decode = msgspec.json.Decoder().decode


def arguments(requests: list[bytes]) -> str:
    return _text(requests, "params", ("name",))


def result(responses: list[bytes]) -> str:
    return _text(responses, "result", ())


def _text(payloads: list[bytes], field: str, skipped: tuple[str, ...]) -> str:
    values: list[str] = []
    for payload in payloads:
        try:
            message = _decode(payload)
        except UNREADABLE:  # A cut message still shows its start.
            values.append(payload.decode(errors="replace"))
            continue
        body = message.get(field, message.get("error")) if isinstance(message, dict) else None
        if isinstance(body, dict):
            values += _values([value for key, value in body.items() if key not in _NOT_DATA and key not in skipped])
    text = "\n".join(values)
    if ("%" in text or "+" in text) and _PERCENT.search(text):
        text += "\n" + unquote_plus(text)
    if "\\u" in text:
        text += "\n" + unescape(text.encode()).decode(errors="replace")
    data = text.encode()
    return "\n".join([text, *_decoded(b" ".join((data, *_joined_hex(data))))])


def _values(pending: list[Any]) -> Iterator[str]:
    """Strings and whole numbers, also from JSON inside a string, and the keys that are data and not names of fields."""
    for value in pending:  # The list grows as it is read.
        if isinstance(value, str):
            if value.startswith(("{", "[")):
                try:
                    pending.append(_decode(value))
                    continue
                except UNREADABLE:
                    pass
            yield value
        elif isinstance(value, dict):
            if value.get("type") not in ("image", "audio"):
                pending += [item for key, item in value.items() if key not in _NOT_DATA and key != "type"]
                yield from filter(_is_data, value)
        elif isinstance(value, list):
            pending += value
        elif type(value) is int:
            yield str(value)


@lru_cache(4096)
def _is_data(key: str) -> bool:
    return not _FIELD_NAME.fullmatch(key)


def _joined_hex(data: bytes) -> Iterator[bytes]:
    r"""The digits of hex that is written in groups: `48 65`, `48:65`, `4865 6c6c`, `0x48, 0x65` or `\x48\x65`."""
    data = data.replace(b"0x", b"").replace(b"\\x", b" ").replace(b", ", b" ")
    mask = data.translate(_HEX_MASK)
    for found in _HEX_GROUPS.finditer(mask) if b"xx xx xx xx" in mask or b"xxxx xxxx xxxx" in mask else ():
        yield data[found.start() : found.end()].translate(None, _HEX_SEPARATORS)


def _decoded(data: bytes) -> Iterator[str]:
    """An encoded part may start anywhere in a run of letters and digits, so each alignment is tried."""
    for found in _LONG_RUN.finditer(data.translate(_MASK)):
        run = data[found.start() : found.end()]
        attempts = [urlsafe_b64decode(run[start:] + b"A" * (-(len(run) - start) % 4)) for start in range(4)]
        for part in _HEX.findall(run):
            attempts += [binascii.a2b_hex(part[start : len(part) - (len(part) - start) % 2]) for start in range(2)]
        yield from _READABLE.findall(b"\0".join(attempts).decode(errors="replace"))
