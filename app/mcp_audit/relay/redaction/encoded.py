"""Providers' tokens in base64 or hex. A fixed part of each, encoded, is the hint, so little is ever decoded."""

import binascii
import string
from base64 import urlsafe_b64decode
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from mcp_audit.relay.redaction import providers
from mcp_audit.relay.redaction.spans import Span, in_order, linear, regex

_FIXED_PARTS: Final = b"""
    ops_eyJ AGE-SECRET pat LTAI sk- apify_api_ ATAT ATCT ATBB AKIA ASIA 7Q~ 8Q~ ABSK bedrock-api xkeysib- bkua_ CCIPAT_
    cfat_ cfut_ cfk_ CFPAT- dapi doo_v1_ dop_v1_ dor_v1_ dckr_ dp. sl. dt0 figd_ fc- fm2_ fo1_ ghp_ gho_ ghu_ ghs_ ghr_
    github_pat_ glpat- glrt gldt- gloas- glptt- glcbt- glft- glimt- glagent- glsoat- glffct- glwt- AIza GOCSPX- ya29.
    1//0 glsa_ glc_ gsk_ HRKU- hf_ lsv2_ lin_ napi_ npg_ nfp_ nfc_ nfo_ nfu_ nfb_ NRAK- NRII- ntn_ secret_ npm_ pplx-
    pcsk_ pscale_ phx_ phs_ pha_ phr_ PMAK- pul- pypi-AgE rnd_ r8_ re_ rubygems_ 00D SG. sntry shp xox xapp- sqa_ sqp_
    squ_ sq0 sk_live_ sk_test_ rk_live_ rk_test_ whsec_ sbp_ sb_secret_ tskey- tvly- :AA .atlasv1. hvs. hvb. hvr. vcp_
    vci_ vca_ vcr_ vck_ xai- eyJ LS0tLS1CRUdJTiB
""".split()
"""Each shape in `providers` has one of these at or near its start. Twilio's `SK` is too short to scan for."""
_BEFORE: Final = 15
"""Bytes that are decoded before a fixed part: five groups of base64."""
_LONGEST: Final = 4096
"""Encoded characters that are read after it."""
_BASE64_RUN: Final = regex(rb"[\w+/-]*")
_HEX_RUN: Final = regex(rb"(?:[0-9a-fA-F]{2})*")
_ASCII_GROUP: Final = rb"[I-Za-f][C-HS-Xi-ny-z0-3][ABEFIJMNQRUVYZcdghklopstwx014589][\w+/-]"
"""Three printable characters in base64. One random group in seventeen looks so, which rules out images."""
_ASCII_IN_HEX: Final = rb"[2-7][0-9a-fA-F]"


def _in_base64(part: bytes, offset: int) -> bytes:
    """The characters that depend only on the part, if it starts `offset` bytes into a group of three."""
    end = (offset + len(part)) * 4 // 3
    own = binascii.b2a_base64(bytes(offset) + part)[-(-offset * 4 // 3) : end]
    return own.replace(b"+", b"[+-]").replace(b"/", b"[/_]") + rb"[\w+/-]" * (-end % 4)


_IN_BASE64: Final = [[_in_base64(part, offset) for part in _FIXED_PARTS] for offset in range(3)]
_IN_HEX: Final = [b"(?i:%b)" % binascii.hexlify(part) for part in _FIXED_PARTS]
_FORMS: Final = [*((parts, _ASCII_GROUP * 3) for parts in _IN_BASE64), (_IN_HEX, _ASCII_IN_HEX * 9)]
HINT: Final = b"|".join(b"(%b)%b" % (b"|".join(parts), rest) for parts, rest in _FORMS)

_TEXT_GROUP: Final = rb"[A-Za-f][A-HQ-Xg-nw-z0-3][ABEFIJMNQRUVYZcdghklopstwx014589]"
"""The first three characters of a group that encodes ASCII."""
_BEFORE_LAST: Final = rb"(?:(?:%b[\w+/]){6}%b|(?:[0-7][0-9a-fA-F]){13}[0-7])" % (_TEXT_GROUP, _TEXT_GROUP)
_LINE_ENDS: Final = (rb"\\n", rb"\\r", rb"\\\\", rb"\n", rb"\r")
WRAPPED_HINT: Final = b"%b[[:alnum:]+/](?:%b)" % (_BEFORE_LAST, b"|".join(_LINE_ENDS))
"""The end of a line of encoded ASCII text."""

# Hyperscan is fast only if it finds a literal of a few bytes in each pattern.
PREFILTER: Final = [part + rest for parts, rest in _FORMS for part in parts]
WRAPPED_PREFILTER: Final = [
    b"%b[%c]%b" % (_BEFORE_LAST, last, end)
    for last in f"{string.ascii_letters}{string.digits}+/".encode()
    for end in _LINE_ENDS
]

_WRAPPED: Final = rb"(?:[\w+/-]{32,}\r?\n[ \t]*)+[\w+/-]+"
_LINE: Final = regex(rb"\S+")


def find(text: bytes) -> Iterator[Span]:
    """A span's secret is the decoded token, so that it has the same fingerprint as the plain one."""
    return in_order(_find(text))


def find_wrapped(text: bytes) -> Iterator[Span]:
    """In text that is broken into lines, as GitHub's API and the `base64` command give it."""
    for block in linear(_WRAPPED).finditer(text):
        lines = list(_LINE.finditer(text, *block.span()))
        starts = list(accumulate((len(line[0]) for line in lines), initial=0))
        for span in find(b"".join(line[0] for line in lines)):
            first, last = bisect_right(starts, span.start) - 1, bisect_right(starts, span.end - 1) - 1
            span.start += lines[first].start() - starts[first]
            span.end += lines[last].start() - starts[last]
            yield span


def _find(text: bytes) -> Iterator[Span]:
    position = 0
    while found := linear(HINT).search(text, position):
        start, offset = found.start(), found.lastindex - 1
        span = _in_hex(text, start) if offset == 3 else _in_groups(text, start, offset)
        position = max(start + 1, span.end if span else 0)
        if span:
            yield span


def _in_hex(text: bytes, place: int) -> Span | None:
    start = place - len(_HEX_RUN.findall(text[max(0, place - 2 * _BEFORE) : place][::-1])[0])
    decoded = binascii.a2b_hex(_HEX_RUN.match(text, start, place + _LONGEST)[0])  # type: ignore[index]
    token = _token_at(decoded, (place - start) // 2)
    return token and Span(start + 2 * token.start, start + 2 * token.end, token.secret, token.kind)


def _in_groups(text: bytes, place: int, offset: int) -> Span | None:
    """`place` is that of the first character that depends only on the fixed part."""
    before = _BASE64_RUN.findall(text[max(0, place - _BEFORE // 3 * 4 - 3) : place][::-1])[0]
    start, in_group = place - len(before), -(-offset * 4 // 3)
    padding = (in_group - len(before)) % 4
    run = b"A" * padding + _BASE64_RUN.match(text, start, place + _LONGEST)[0]  # type: ignore[index]
    decoded = urlsafe_b64decode(run + b"A" * (-len(run) % 4))[: len(run) * 3 // 4]
    if not (token := _token_at(decoded, (padding + len(before) - in_group) // 4 * 3 + offset)):
        return None
    first, end = max(padding, token.start * 4 // 3), -(-token.end * 4 // 3)
    return Span(start - padding + first, start - padding + end, token.secret, token.kind)


def _token_at(decoded: bytes, place: int) -> Span | None:
    """The bytes before a token may be no text at all, so one that starts at the place is looked for first."""
    if (token := providers.at_start(decoded[place:])) is not None:
        return Span(place, place + len(token), token, "secret")
    near = providers.find(decoded[: place + 128])
    return next((span for span in near if span.start < place < span.end), None)
