"""Finds where secrets stand in a payload, without changing or re-encoding any of it."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from mcp_audit.capture.secrets import DEEPEST, Secrets
from mcp_audit.errors import AuditError
from mcp_audit.protocol.jsontext import STRING, escape_ends, is_json, unescape

_TOKEN = re.compile(rb"(%b)(\s*+:)?|[\[\]{}]|-?[0-9][0-9.eE+-]*+|true|false|null" % STRING)
_BRACKET = re.compile(rb"%b|[\[\]{}]" % STRING)
_OBJECT = re.compile(rb'\{\s*+"')
_NAME_HOLDERS = (b"properties", b"$defs", b"definitions", b"inputRequests")
_SCHEMA_VALUES = (b"default", b"const", b"examples")

Path = tuple[bytes, ...]
Step = bytes | int


class Span(NamedTuple):
    start: int
    end: int
    secret: bytes
    quote: bytes = b""
    """Goes around the marker, where that replaces a JSON value which is not a string."""


def parse_path(text: str) -> Path:
    """`$.params.arguments.rows[*].ssn` as its steps."""
    if not re.fullmatch(r"(\$\.?)?[^.\[\]]+(\.[^.\[\]]+|\[(\d+|\*)\])*", text):
        raise AuditError(f"Bad setting redact.paths: {text!r} is not a path like params.arguments.rows[*].ssn.")
    return tuple(step.encode() for step in re.findall(r"[^.\[\]]+", text.removeprefix("$")))


class Finder:
    def __init__(self, secrets: Secrets | None, paths: Iterable[Path]) -> None:
        self._secrets = secrets
        self._paths = tuple(paths)

    def find(self, data: bytes, level: int = 0) -> list[Span]:
        """Spans in any order. They may overlap."""
        if is_json(data) and data.lstrip()[:1] in b'{["':
            return list(self._walk(data, 0, level))
        spans = (
            [Span(start, end, data[start:end]) for start, end in self._secrets.in_text(data)] if self._secrets else []
        )
        if embedded := _OBJECT.search(data):
            spans += self._walk(data, embedded.start(), level)
        return spans

    def _walk(self, data: bytes, position: int, level: int) -> Iterator[Span]:
        steps: list[Step] = []
        previous = b""
        while token := _TOKEN.search(data, position):
            start, position = token.span()
            first = data[start]
            if token[2]:
                steps[-1:] = [unescape(token[1][1:-1])]
                yield from self._in_string(token[1], start, level)
                continue
            if first in b"]}":
                del steps[-1:]
                continue
            if steps and isinstance(steps[-1], int):
                steps[-1] += 1
            if first not in b"tfn" and steps and self._is_secret(steps, first, previous, level):
                position = _end_of_container(data, start) if first in b"[{" else position
                yield _whole_value(data, start, position)
            elif first in b"[{":
                if steps and (end := self._end_if_harmless(data, start, steps, level)):
                    position = end
                else:
                    steps.append(-1 if first == ord("[") else b"")
            elif token[1]:
                yield from self._in_string(token[1], start, level)
            previous = token[1][1:-1] if token[1] and position - start < 100 else b""

    def _end_if_harmless(self, data: bytes, start: int, steps: Sequence[Step], level: int) -> int | None:
        """Where a list or object ends, if nothing in it needs a look. Finding that is far quicker than a walk."""
        secrets, name = self._secrets, steps[-1]
        if (self._paths and not level and self._paths_through(steps)) or not (found := _shallow().match(data, start)):
            return None
        if secrets and ((isinstance(name, bytes) and secrets.is_key(name)) or secrets.suspects(found[0])):
            return None
        return found.end()

    def _is_secret(self, steps: Sequence[Step], first: int, previous: bytes, level: int) -> bool:
        if self._paths and not level and () in self._paths_through(steps):
            return True
        if self._secrets is None:
            return False
        is_key, name = self._secrets.is_key, steps[-1]
        if isinstance(name, int):  # The word after `--password` in a command.
            return name > 0 and previous.startswith(b"--") and b"=" not in previous and is_key(previous)
        if name == b"value":  # As in {"name": "API_KEY", "value": …}.
            return b" " not in previous and is_key(previous)
        if name in _SCHEMA_VALUES and len(steps) > 1 and isinstance(steps[-2], bytes):
            return is_key(steps[-2])
        return is_key(name) and not (first == ord("{") and len(steps) > 1 and steps[-2] in _NAME_HOLDERS)

    def _paths_through(self, steps: Sequence[Step]) -> list[Path]:
        """What is left of each path that leads here."""
        skip = isinstance(steps[0], int)  # Paths start at the message, also within a batch.
        return [
            path[len(steps) - skip :]
            for path in self._paths
            if len(path) >= len(steps) - skip
            and all(
                want in (b"*", b"%d" % step if isinstance(step, int) else step)
                for want, step in zip(path, steps[skip:], strict=False)
            )
        ]

    def _in_string(self, token: bytes, start: int, level: int) -> Iterator[Span]:
        raw = token[1:-1] if token.endswith(b'"') else token[1:]
        if len(raw) < 4 or self._secrets is None or not self._secrets.suspects(raw):
            return
        if level >= DEEPEST:
            yield Span(start + 1, start + 1 + len(raw), raw)
        elif spans := self.find(unescape(raw), level + 1):
            plain_ends, raw_ends = escape_ends(raw)

            def place(offset: int) -> int:
                index = bisect_right(plain_ends, offset) - 1
                return start + 1 + raw_ends[index] + offset - plain_ends[index]

            for span in spans:
                quote = span.quote.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
                yield Span(place(span.start), place(span.end), span.secret, quote)


@cache
def _shallow() -> re.Pattern[bytes]:
    """A whole list or object, up to six levels deep."""
    pattern = b"(?!)"
    for _ in range(6):
        pattern = rb'[\[{](?:[^"\[\]{}]++|%b|%b)*+[\]}]' % (STRING, pattern)
    return re.compile(pattern)


def _whole_value(data: bytes, start: int, end: int) -> Span:
    if data[start] != ord('"'):
        return Span(start, end, data[start:end], b'"')
    end -= data[end - 1] == ord('"')
    return Span(start + 1, end, unescape(data[start + 1 : end]))


def _end_of_container(data: bytes, start: int) -> int:
    if found := _shallow().match(data, start):
        return found.end()
    depth = 0
    for token in _BRACKET.finditer(data, start):
        first = data[token.start()]
        depth += (first in b"[{") - (first in b"]}")
        if not depth:
            return token.end()
    return len(data)
