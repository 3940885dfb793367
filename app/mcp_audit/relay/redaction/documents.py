"""Documents whose type says which fields are secret: Kubernetes Secrets, JSON Web Keys and Terraform's state."""

from collections.abc import Generator, Iterator
from itertools import takewhile
from typing import Final

from mcp_audit.protocol.jsontext import unescape
from mcp_audit.relay.redaction import members, tokens, values
from mcp_audit.relay.redaction.lines import Line, line_before, lines_after
from mcp_audit.relay.redaction.spans import Span, in_order, linear, regex, span_of

HINT: Final = (
    rb"kind\\*\"?: ?\\*\"?Secret\b|kty\\*[\"']?:|random_password\\*\",|bcrypt_hash\\*\":|sensitive\\*\": ?true"
)
_REACH: Final = 2**14
"""How far from the field that gives its type a document is read."""
_PRIVATE_PART: Final = regex(rb"""\b(?:[dpqk]|d[pq]|qi)["']?: ?["']([\w+/=-]{20,})["']""")
_JSON_DATA: Final = regex(rb'"(?:data|stringData)"\s*:\s*(?=\{)')
_YAML_DATA: Final = regex(rb"\b(?:data|stringData):(?=\r?\n)")
_BETWEEN_DOCUMENTS: Final = regex(rb"[-{]")
_YAML_VALUE: Final = regex(rb"""(?:[\w.-]+: +)?["']?(.*?)["']?\Z""")
_LONGEST_OUTPUT: Final = 1024
_STRING: Final = rb'"((?:[^"\\]|\\.){1,900}+)"'
_NEXT: Final = rb',[^"{}]{0,80}+'
"""Between two members, with room for a line's number."""
_GENERATED_PASSWORD: Final = regex(rb'"result": ?%b%b"special"' % (_STRING, _NEXT))
_SENSITIVE_OUTPUT: Final = regex(
    rb'"value": ?%b%b"type": ?"string"%b"sensitive": ?true|"sensitive": ?true%b(?:"type": ?"string"%b)?"value": ?%b'
    % (_STRING, _NEXT, _NEXT, _NEXT, _NEXT, _STRING)
)


def find(text: bytes) -> Iterator[Span]:
    return in_order(_find(text, HINT))


def in_json(text: bytes) -> Iterator[Span]:
    """Only in the members of this JSON text. Its strings are decoded and searched by themselves."""
    return in_order(_find(text, rb'kind": ?"Secret"|kty":|random_password",|bcrypt_hash":|sensitive": ?true'))


def _find(text: bytes, hint: bytes) -> Iterator[Span]:
    done = 0
    while hit := linear(hint).search(text, done):
        place, earliest = hit.start(), max(done, hit.start() - _REACH)
        if hit[0].startswith(b"kty"):
            start, done = _between(text, earliest, place, b"{", b"}")
            yield from (span_of(text, *key.span(1), "private-key") for key in _PRIVATE_PART.finditer(text, start, done))
            continue
        if not hit[0].startswith(b"kind"):
            done = yield from _in_terraform(text, earliest, place, hit.end())
            continue
        done = hit.end()
        # A document starts at `apiVersion`, unless `kind` comes just before that.
        version = text.find(b"apiVersion", done, done + 40)
        is_first = version >= 0 and not _BETWEEN_DOCUMENTS.search(text, done, version)
        start, end = _between(text, earliest, version if is_first else place, b"apiVersion", b"apiVersion")
        start = place if is_first else start
        end = min(end, _between(text, earliest, place, b"kind", b"kind")[1])
        if b'"' in hit[0][:5]:
            for data in _JSON_DATA.finditer(text, start, end):
                if entries := tokens.shallow().match(text, data.end(), end):
                    yield from members.leaves(text, *entries.span(), "secret")
        else:
            for data in _YAML_DATA.finditer(text, start, end):
                yield from _in_yaml(text, line_before(text, data.start()), data.end(), end)


def _in_terraform(text: bytes, earliest: int, place: int, after: int) -> Generator[Span, None, int]:
    """The value of a sensitive output, or the results of a `random_password`. Returns how far the text was read."""
    if text.startswith(b"sensitive", place):
        near = _SENSITIVE_OUTPUT.finditer(text, max(earliest, place - _LONGEST_OUTPUT), after + _LONGEST_OUTPUT)
        found = [output for output in near if output.start() <= place < output.end()]
    else:
        after = _between(text, earliest, place, b'"mode"', b'"mode"')[1]
        found = list(_GENERATED_PASSWORD.finditer(text, place, after))
    for each in found:
        start, end = each.span(each.lastindex or 0)
        if not values.is_placeholder(text[start:end]):
            yield Span(start, end, unescape(text[start:end]), "secret")
    return after


def _between(text: bytes, earliest: int, place: int, opening: bytes, closing: bytes) -> tuple[int, int]:
    start, end = text.rfind(opening, earliest, place), text.find(closing, place + 1, place + _REACH)
    return place if start < 0 else start, min(len(text), place + _REACH) if end < 0 else end


def _in_yaml(text: bytes, key: Line, start: int, end: int) -> Iterator[Span]:
    lines = lines_after(text, start, key.numbered)
    for line in takewhile(lambda line: line.indent > key.indent and line.start < end, lines):
        value = _YAML_VALUE.match(text, line.start, line.end)
        if value and not value[1].startswith(b"#") and not values.is_placeholder(value[1][: values.MAX_EXAMINED]):
            yield span_of(text, *value.span(1), "secret")
