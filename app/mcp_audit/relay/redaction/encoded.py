"""The commonest providers' tokens in base64 or hex. Their encoded prefixes are the hint, so little is ever decoded."""

import binascii
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from typing import Final

import re2

from mcp_audit.relay.redaction import providers
from mcp_audit.relay.redaction.spans import Span, linear, regex

_PREFIXES: Final = (
    b"ghp_ gho_ ghs_ ghu_ github_pat_ glpat- AKIA ASIA AIza sk-ant- sk-proj- sk_live_ xoxb- xoxp- npm_".split()
)
_LONGEST: Final = 1024
"""Encoded characters that are read after a prefix."""
_BASE64_RUN: Final = regex(rb"[\w+/-]*")
_HEX_RUN: Final = regex(rb"(?:[0-9a-fA-F]{2})*")


def _in_base64(prefix: bytes, offset: int) -> bytes:
    """The characters that depend only on the prefix, if it starts `offset` bytes into a group of three."""
    end = (offset + len(prefix)) * 4 // 3
    own = binascii.b2a_base64(bytes(offset) + prefix)[-(-offset * 4 // 3) : end]
    # A group that encodes letters or digits starts with one of few characters. That rules out most images.
    return rb"%b%b(?:[L-Za-e][\w+/-]{3}){3}" % (re2.escape(own), rb"[\w+/-]" * (-end % 4))


_BY_OFFSET: Final = [b"|".join(_in_base64(prefix, offset) for prefix in _PREFIXES) for offset in range(3)]
_IN_HEX: Final = b"(?i:%b)" % b"|".join(map(binascii.hexlify, _PREFIXES))
HINT: Final = b"(%b)|(%b)|(%b)|(%b)" % (*_BY_OFFSET, _IN_HEX)


def find(text: bytes) -> Iterator[Span]:
    """A span's secret is the decoded token, so that it has the same fingerprint as the plain one."""
    for found in linear(HINT).finditer(text):
        start, offset = found.start(), found.lastindex - 1
        if offset == 3:
            run = _HEX_RUN.findall(text[start : start + _LONGEST])[0]
            if token := _leading_token(binascii.a2b_hex(run)):
                yield Span(start, start + 2 * len(token), token, "secret")
        elif start >= bool(offset):
            start -= bool(offset)  # This character holds bits of the prefix and of the byte before it.
            run = b"A" * offset + _BASE64_RUN.findall(text[start : start + _LONGEST])[0]
            decoded = urlsafe_b64decode(run + b"A" * (-len(run) % 4))
            if token := _leading_token(decoded[offset:]):
                length = min(len(run), -(-(offset + len(token)) * 4 // 3)) - offset
                yield Span(start, start + length, token, "secret")


def _leading_token(decoded: bytes) -> bytes | None:
    first = next(providers.find(decoded), None)
    return first.secret if first and not first.start else None
