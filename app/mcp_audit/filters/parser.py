"""Filter text to terms."""

import re

from msgspec.structs import replace

from mcp_audit import times
from mcp_audit.errors import AuditError, suggestion
from mcp_audit.filters.keys import KEYS, Setting
from mcp_audit.filters.pattern import Pattern
from mcp_audit.filters.terms import Filter, Term, Text
from mcp_audit.filters.text import Needle

LONGEST = 4096

_QUOTED = r'"(?:[^"\\]|\\.)*"' + r"|(?<![^\s:,-])'[^']*'(?![^\s,])|“[^”]*”"
_WORD = re.compile(rf'(?:{_QUOTED}|[^\s"])+|"', re.DOTALL)
_PIECE = re.compile(rf"({_QUOTED})|.", re.DOTALL)
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|(?:mailto|urn|data|file|tel):", re.IGNORECASE)
_KEY = re.compile(r"([A-Za-z_]+):")


def parse(text: str, *, now: int | None = None, slow: int = times.SECOND) -> Filter:
    """Read a filter. Ages count back from `now`, and `status:slow` means `slow` microseconds or more."""
    if len(text) > LONGEST:
        raise AuditError(f"The filter has {len(text)} characters. Shorten it to {LONGEST}.")
    if re.search("[\0\ud800-\udfff]", text):
        raise AuditError("The filter holds a NUL or bytes that are not text. Remove them.")
    setting = Setting(times.now() if now is None else now, slow)
    return Filter(tuple(_term(word, setting) for word in _WORD.findall(text)), text)


def quote(value: str) -> str:
    """`value` as a filter spells it, to be taken literally."""
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _term(word: str, setting: Setting) -> Term:
    if word == '"':
        raise AuditError('The filter opens a quote and never closes it. Close it, or write \\" inside quotes.')
    negated = word.startswith("-") and len(word) > 1
    body = word[negated:]
    try:
        if _URL.match(body):
            return Text((Needle(Pattern((body,))),), negated=negated)
        if not (keyed := _KEY.match(body)):
            return Text(tuple(map(Needle, _values(body) or [Pattern((body,))])), negated=negated)
        key = keyed[1].lower()
        if key not in KEYS:
            raise AuditError(f"There is no key {key!r}. {suggestion(key, KEYS)} To search for the text, quote it.")
        if not (values := _values(body[keyed.end() :])):
            raise AuditError(f"A value must follow the colon, as in {KEYS[key].example}.")
        return replace(KEYS[key].read(values, setting), key=key, negated=negated)
    except AuditError as error:
        raise AuditError(f"In the filter term {word!r}: {error}") from None


def _values(text: str) -> list[Pattern]:
    values = [[""]]
    for piece in _PIECE.finditer(text):
        if piece[1]:
            values[-1][-1] += re.sub(r'\\(["\\])', r"\1", piece[1][1:-1])
        elif piece[0] == ",":
            values.append([""])
        elif piece[0] == "*":
            values[-1].append("")
        else:
            values[-1][-1] += piece[0]
    return [Pattern(tuple(pieces)) for pieces in values if pieces != [""]]
