"""Text as the search index sees it: in a normal form, cut into runs of four bytes, called grams, which are hashed.

If a needle matches a payload, each of the needle's grams is among the payload's. Stored bitmaps depend on all of this,
so a change here needs a migration that empties the index.
"""

import re
from collections.abc import Iterable, Iterator

from mcp_audit.protocol.jsontext import ESCAPE_LEVELS, unescape
from mcp_audit.protocol.messages import members

GRAM = 4
HASH_BITS = 22
MULTIPLIER = 0x9E3779B1
"""A gram's hash is the top `HASH_BITS` of its 32-bit product with this."""

_CONTROL = re.compile(rb"[\x00-\x1f]")
_ASCII = bytes(range(128))
_LOWER_CASE = bytes(range(256)).lower()
_has_u_escape = re.compile(rb"\\u").search
"""Twice as fast as `in`."""


def of_needle(pieces: Iterable[str]) -> set[int]:
    """The hashes of a needle's grams. A payload spells a control character as an escape, so no gram spans one."""
    runs = [run for piece in pieces for run in _CONTROL.split(_normal(piece.encode()))]
    found = {run[start : start + GRAM] for run in runs for start in range(len(run) - GRAM + 1)}
    return {(int.from_bytes(gram, "little") * MULTIPLIER % 2**32) >> (32 - HASH_BITS) for gram in found}


def normal_text(payloads: Iterable[bytes]) -> bytes:
    """One text that has every gram of these payloads."""
    plain, others = list[bytes](), list[bytes]()
    for payload in payloads:
        if payload.isascii() and (b"\\" not in payload or not _has_u_escape(payload)):
            plain.append(payload)
        else:
            others += map(_normal, _readings(payload))
    return b"\n".join([_normal(b"\n".join(plain)), *others])


def _readings(payload: bytes) -> Iterator[bytes]:
    """The normal form has no backslashes, so only `\\u` escapes make one level of unescaping differ from the next."""
    if not _has_u_escape(payload) or not members(payload):  # What is not JSON is also searched as it stands.
        yield payload
    for _ in range(ESCAPE_LEVELS):
        if not _has_u_escape(payload):
            return
        payload = unescape(payload)
        yield payload


def _normal(text: bytes) -> bytes:
    if not text.isascii():
        # Folding is slow, and most characters outside ASCII, such as dashes, have no need of it.
        decoded, foreign = text.decode(errors="replace"), text.translate(None, _ASCII).decode(errors="replace")
        if "\ufffd" in decoded or _folded(foreign) != foreign:
            text = _folded(decoded).encode()
    return text.translate(_LOWER_CASE, b"\\")


def _folded(text: str) -> str:
    # Whole words are matched by `re`, which takes the Turkish dotted and dotless i for a plain one.
    return text.casefold().replace("\u0131", "i").replace("\u0307", "")
