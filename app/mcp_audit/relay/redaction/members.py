"""Secrets that JSON's structure indicates: under a key, beside a name, or after a flag in a list."""

import re
from collections.abc import Iterator
from typing import Final

from mcp_audit.protocol.jsontext import unescape
from mcp_audit.relay.redaction import commands, tokens, values
from mcp_audit.relay.redaction.decoding import COLOURS, JSON, Decoded
from mcp_audit.relay.redaction.names import Name, Names
from mcp_audit.relay.redaction.spans import Span, regex

_NEAR: Final = 4096
# An object with one of these keys describes a secret, or is a package that is named like one.
_DESCRIBES: Final = regex(
    rb'"(?:type"\s*:\s*(?:\[|"(?:string|object|array|integer|number|boolean|null|apiKey|http|oauth2)")'
    rb"|(?:description|title|anyOf|oneOf|allOf|\$ref|enum|items|properties|additionalProperties|format|minLength"
    rb'|default|const|version|resolved|method|secretName|secretKeyRef|valueFrom|file|external)"\s*:)'
)
_FIRST_MEMBERS: Final = regex(rb'\{(?:[^"\[\]{}]++|%b)*+\[?' % tokens.CLOSED)
_MEMBER: Final = regex(rb"[{,]\s*+(%b)\s*+:\s*+" % tokens.CLOSED)
_HOLDS_THE_VALUE: Final = (b'"default"', b'"const"', b'"examples"', b'"value"')
_ITEM: Final = regex(rb'(?:,\s*+"args"\s*+:\s*+\[|[\[,:])\s*+(%b)\s*+(?!:)' % tokens.CLOSED)
_NAMING_KEY: Final = regex(rb'(?i)(?:name|key|id|header|variable|field)"\s*:\s*\Z')
_SIBLINGS = rb'(?:\s*+,\s*+"[^"]*+"\s*+:\s*+(?:%b|[\w.+-]++|\[[^\[\]{}]*\]))*?' % tokens.CLOSED
_VALUE_KEY = rb'"(?i:\w*value|val|text|data)"\s*+:\s*+'
_VALUE_AFTER: Final = regex(rb'%b\s*+,\s*+%b(?=")' % (_SIBLINGS, _VALUE_KEY))
_VALUE_BEFORE: Final = regex(rb'%b(%b)%b\s*+,\s*+"\w+"\s*:\s*\Z' % (_VALUE_KEY, tokens.CLOSED, _SIBLINGS))
_LEAF: Final = regex(rb'("(?:[^"\\]++|\\[\s\S]?)*+"?|-?[0-9][0-9.eE+-]*+)(\s*+:)?')
_ABOUT_A_TOKEN = rb'"(?i:(?:valid)?(?:issuer|audience)|\w*(?:expir|lifetime)\w*|token_?type|scope|algorithm)"'
_LEAF_OF_TOKEN: Final = regex(rb"%b\s*+:\s*+(?:%b|[0-9]++)|%b" % (_ABOUT_A_TOKEN, tokens.CLOSED, _LEAF.pattern))
_LONGEST_SPLIT: Final = 2**16
"""A larger list or object under a strong name is replaced whole."""
_PAIR: Final = regex(rb"\s*+,\s*+(%b)\s*+\]" % tokens.CLOSED)


def whole_value(text: bytes, start: int, end: int, kind: str) -> Span:
    if text[start] != ord('"'):
        return Span(start, end, text[start:end], kind, b'"')
    if end > start + 1 and text[end - 1] == ord('"'):  # A string that is cut short has no closing quote.
        end -= 1
    return Span(start + 1, end, unescape(text[start + 1 : end]), kind)


def string_value(start: int, raw: bytes, name: Name) -> Span | None:
    """`raw` is what stands between the quotes, from `start` on."""
    end, value = start + len(raw), raw
    if b"\\" in raw:
        value = COLOURS.plain(unescape(raw))
    if b" " in value and (scheme := values.SCHEME.match(raw[:_NEAR])):
        start, value = start + scheme.end(), value[scheme.end() :]
    return Span(start, end, value, name.kind) if values.is_secret_data(value, name) else None


def under_key(text: bytes, start: int, name: Name) -> list[Span]:
    """The secrets in the value at `start`."""
    first = text[start : start + 1]
    if first in b"tfnNI]},":
        return []
    if first == b"{" and _is_description(text, start, name):
        return list(_in_description(text, start, name))
    if first in b"[{" and not name.strong:
        return [span for item in _items(text, start) if (span := string_value(item.start(1) + 1, item[1][1:-1], name))]
    span = whole_value(text, start, tokens.end_of_value(text, start), name.kind)
    if first == b'"':
        return [found] if (found := string_value(span.start, text[span.start : span.end], name)) else []
    if first in b"[{" and name.kind != "custom" and span.end - start <= _LONGEST_SPLIT:
        return leaves(text, start, span.end, name.kind)
    is_count = first not in b"[{" and len(span.secret) < 4 and name.kind not in ("password", "custom")
    return [span] if name.strong and not is_count and span.secret not in (b"[]", b"{}") else []


def leaves(text: bytes, start: int, end: int, kind: str) -> list[Span]:
    """Each string and number in a list or object, and each key that looks like a secret."""
    return [
        whole_value(text, *leaf.span(1), kind)
        for leaf in (_LEAF_OF_TOKEN if kind == "token" else _LEAF).finditer(text, start, end)
        if leaf[1] and (not leaf[2] or values.looks_secret(leaf[1][1:-1][: values.MAX_EXAMINED], "token"))
    ]


def hidden_until(text: bytes, start: int, name: Name) -> int:
    """Where the list or object at `start` ends, if `under_key` covers all of it. Otherwise 0."""
    return tokens.end_of_value(text, start) if name.strong and not _is_description(text, start, name) else 0


def _is_description(text: bytes, start: int, name: Name) -> bool:
    first_members = _FIRST_MEMBERS.match(text, start, start + _NEAR)
    return name.kind != "custom" and bool(first_members and _DESCRIBES.search(first_members[0]))


def _in_description(text: bytes, position: int, name: Name) -> Iterator[Span]:
    for _ in range(32):
        if not (member := _MEMBER.match(text, position, position + _NEAR)) or (start := member.end()) == len(text):
            return
        if text[start] in b"[{" and not tokens.shallow().match(text, start, start + _NEAR):
            return
        if member[1] in _HOLDS_THE_VALUE and text[start] != ord("{"):
            yield from under_key(text, start, Name(name.kind, False) if text[start] == ord("[") else name)
        position = tokens.skip_blanks(text, tokens.end_of_value(text, start))


def _items(text: bytes, position: int) -> list[re.Match[bytes]]:
    """The strings of a list, from the bracket or comma at `position` on."""
    items: list[re.Match[bytes]] = []
    while len(items) < 1000 and (item := _ITEM.match(text, position, position + _NEAR)):
        items.append(item)
        position = item.end()
    return items


def value_beside(text: bytes, opening: int, closing: int) -> tuple[int, bytes] | None:
    """The start and text of the value that a string names: in `{"name": …, "value": …}`, or in a list of two."""
    before = text[max(0, opening - 300) : opening]
    if _NAMING_KEY.search(before[-40:]):
        if after := _VALUE_AFTER.match(text, closing + 1, closing + _NEAR):
            start = after.end() + 1
            return start, text[start : tokens.closing_quote(text, start - 1, len(text))]
        if earlier := _VALUE_BEFORE.search(before):
            return opening - len(before) + earlier.start(1) + 1, earlier[1][1:-1]
    elif before.rstrip().endswith(b"[") and (pair := _PAIR.match(text, closing + 1, closing + _NEAR)):
        value = pair[1][1:-1]
        if not values.is_identifier(value):  # A list of two names, such as a schema's `required`.
            return pair.start(1) + 1, value
    return None


def in_command(text: bytes, opening: int, names: Names) -> tuple[list[Span], int]:
    """Reads the list that holds the string at `opening` as a command. Also returns how far it read."""
    window = max(0, opening - 64)
    separator = re.search(rb'(?:[\[,]\s*"(?:-H|--headers?)"\s*)?(?:[\[,]|(?<="command"):)\s*\Z', text[window:opening])
    items = _items(text, window + separator.start()) if separator else []
    words = [unescape(item[1][1:-1]) for item in items]
    spans = [
        Decoded(items[index][1][1:-1], JSON).restore(
            Span(start, end, words[index][start:end], kind), items[index].start(1) + 1
        )
        for index, start, end, kind in commands.in_words(words, names)
    ]
    if len(items) == 1000:  # The list goes on, and the last two items may be a flag and its value.
        return spans, items[-2].start()
    return spans, items[-1].end() if items else opening
