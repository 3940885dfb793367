"""`arg.PATH:VALUE`: compares one argument of a call with patterns, paths or numbers.

A search wants the calls that match. A rule must also cope with values that a server may read otherwise than we do, so
it asks whether a call matches `surely` (to allow it) or `possibly` (to deny it or ask).
"""

import operator
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeGuard
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.filters.pattern import Pattern
from mcp_audit.filters.terms import Facts, Text
from mcp_audit.filters.text import Needle
from mcp_audit.protocol import messages
from mcp_audit.protocol.jsontext import UNREADABLE, loose_key, readable

_NUMBER: Final = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,4})?", re.ASCII)
_SEPARATOR: Final = re.compile(r"[/\\]")
_PLAIN_RUN: Final = re.compile(r"[\w@. -]+", re.ASCII)
_SCALAR_PART: Final = re.compile(r"[-.\deE]*|[nulNUL]+")
"""May be part of a number or of `null`, which a payload can spell in other ways."""
_LONGEST_NUMBER: Final = 1000
_COMPARISONS: Final[dict[str, Callable[[float, float], bool]]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}
_ABSENT: Final = object()
_UNCLEAR: Final = object()
"""Stands for a value at a place that a lenient server might find, and we cannot."""
_decode = msgspec.json.Decoder(float_hook=float).decode


class Test(Struct, frozen=True):
    """One of a term's comma-separated values."""

    def exactly(self, value: object) -> bool:
        raise NotImplementedError

    def loosely(self, value: object) -> bool | None:
        """Whatever the letter case or spelling. None if the value cannot be compared."""
        raise NotImplementedError

    def clue(self) -> str:
        """What a matching payload holds in some letter case, if it is ASCII without `\\u` escapes. May be empty."""
        return ""


class TextTest(Test, frozen=True):
    pattern: Pattern

    def exactly(self, value: object) -> bool:
        if self.pattern.pieces == ("", ""):
            return True
        if _is_number(value) and (wanted := _number(str(self.pattern))) is not None:
            return wanted == value
        return (
            not isinstance(value, dict) and self.pattern.matches(_text(value)) and not self._may_lead_elsewhere(value)
        )

    def loosely(self, value: object) -> bool | None:
        text, wanted = _text(value), str(self.pattern).casefold()
        if self.exactly(value) or (type(value) is str and self.pattern.folded().matches(_folded(text).strip())):
            return True
        if type(value) is str and "/" in text and self.pattern.folded().matches(_folded(posixpath.normpath(text))):
            return True
        if self._may_lead_elsewhere(value):
            return None
        if wanted in ("true", "false"):  # Servers take 1, "yes" and "on" for true.
            return text == wanted if type(value) is bool else None
        if (number := _number(wanted)) is not None:
            return None if (given := _number(text.strip())) is None else given == number
        # Some servers parse a string that holds JSON.
        return None if value is None or type(value) is bool or text.lstrip().startswith(("[", "{")) else False

    def clue(self) -> str:
        return _clue(self.pattern)

    def _may_lead_elsewhere(self, value: object) -> bool:
        """`*/shared/*` and `https://host/docs/*` name a place, which a value can leave by `..`."""
        names_a_place = len(self.pattern.pieces) > 1 and _SEPARATOR.search(str(self.pattern))
        return bool(names_a_place and type(value) is str and ".." in _SEPARATOR.split(_folded(unquote(value)).strip()))


class PathTest(Test, frozen=True):
    pattern: Pattern
    folded: Pattern

    def exactly(self, value: object) -> bool:
        path = _resolved(value)
        return path is not None and _path_matches(self.pattern, path)

    def loosely(self, value: object) -> bool | None:
        path = _resolved(value)
        if path is None:
            return True if type(value) is str and self.folded.matches(_folded(value)) else None
        return _path_matches(self.folded, _folded(path))

    def clue(self) -> str:
        return _clue(self.pattern)


class MarkerTest(Test, frozen=True):
    """Matches any of the markers that may stand for a redacted value."""

    markers: frozenset[str]

    def exactly(self, value: object) -> bool:
        return type(value) is str and value.strip() in self.markers

    def loosely(self, value: object) -> bool | None:
        return self.exactly(value)

    def clue(self) -> str:
        return "[redacted:"


class NumberTest(Test, frozen=True):
    sign: str
    bound: float

    def exactly(self, value: object) -> bool:
        return _is_number(value) and _COMPARISONS[self.sign](value, self.bound)

    def loosely(self, value: object) -> bool | None:
        if _is_number(value):
            return _COMPARISONS[self.sign](value, self.bound)
        given = _number(value) if type(value) is str else None
        return True if given is not None and _COMPARISONS[self.sign](given, self.bound) else None


class Argument(Text, frozen=True):
    """Its one needle is a part of the argument's name, by which a search passes over most payloads."""

    path: tuple[str, ...]
    tests: tuple[Test, ...]

    @property
    def literals(self) -> list[str]:
        return [str(test.pattern) for test in self.tests if isinstance(test, TextTest)]

    def values(self, arguments: object) -> list[object]:
        """Each value at the path, with lists taken apart."""
        return [value for value in _values_at(arguments, self.path) if value is not _ABSENT]

    def surely(self, arguments: object) -> bool:
        return all(map(self._is_exact_match, _values_at(arguments, self.path)))

    def possibly(self, arguments: object) -> bool:
        for value in _values_at(arguments, self.path):
            for test in () if value is _ABSENT else self.tests:
                if value is _UNCLEAR or test.loosely(value) is not False:
                    return True
        return False

    def in_name(self, name: str) -> bool:
        return False

    def in_payload(self, payload: bytes) -> bool:
        if not (message := messages.parse(payload)) or message.kind != "req":
            return False
        values = [value for value in self.values(read_arguments(message)) if value is not _UNCLEAR]
        return any(test.loosely(value) for value in values for test in self.tests)

    def holds(self, facts: Facts) -> bool:
        return any(map(self.in_payload, facts.payloads))

    def _is_exact_match(self, value: object) -> bool:
        return value is not _ABSENT and value is not _UNCLEAR and any(test.exactly(value) for test in self.tests)


def read_arguments(message: messages.Message) -> Any:
    try:
        return _decode(readable(bytes(message.params.arguments)))
    except UNREADABLE:
        return None


def read_term(path: str, values: Sequence[Pattern], quoted: Sequence[bool]) -> Argument:
    """`quoted` tells for each value whether it begins with a quote, which makes `>` plain text."""
    steps = tuple(path.split("."))
    if not all(steps) or re.search(r"[*\[\]=<>]", path):
        raise AuditError("Name one argument with dots, as in arg.options.mode:x or arg.files.0:x. Lists need no index.")
    tests = tuple(_test(value, is_quoted) for value, is_quoted in zip(values, quoted, strict=True))
    clue = max(re.findall(r"[A-Z]?[a-z]+|", steps[0]), key=len)
    return Argument((Needle(Pattern((clue,))),), steps, tests)


def _test(value: Pattern, is_quoted: bool) -> Test:
    text = str(value)
    if text.startswith(("<", ">")) and not is_quoted:
        amount = text.lstrip("<>=")
        sign, bound = text.removesuffix(amount), _number(amount)
        if sign not in _COMPARISONS or bound is None:
            raise AuditError("Compare with a plain number, as in arg.amount:>100 or arg.amount:<=0.5.")
        return NumberTest(sign, bound)
    literal = "\0".join(value.pieces)
    if "*" in literal and (literal.startswith(("/", "*")) or literal.endswith("*")):
        raise AuditError('The quotes turn * into text. Put it outside them, as in arg.path:"/my docs/"*.')
    if not text.startswith("/"):
        return TextTest(value)
    if literal.endswith("/") and literal != "/":  # A folder stands for what it holds.
        literal += "\0"
    pieces = _normalised(literal).split("\0")
    return PathTest(Pattern(tuple(pieces)), Pattern(tuple(map(_folded, pieces))))


def _clue(pattern: Pattern) -> str:
    runs = [run for piece in pattern.pieces for run in _PLAIN_RUN.findall(piece) if not _SCALAR_PART.fullmatch(run)]
    return max(runs, key=len, default="")


def _values_at(value: object, path: tuple[str, ...]) -> Iterator[object]:
    waiting = [(value, path)]
    while waiting:
        value, rest = waiting.pop()
        if isinstance(value, list):
            if rest and rest[0].isdecimal():
                waiting.append((value[int(rest[0])], rest[1:]) if int(rest[0]) < len(value) else (_ABSENT, ()))
            else:
                waiting += [(member, rest) for member in value] or [(_ABSENT, ())]
        elif not rest:
            yield value
        elif isinstance(value, dict):
            waiting += _members(value, rest)
        else:
            yield _ABSENT if value is None and rest == path else _UNCLEAR


def _members(value: dict[str, object], rest: tuple[str, ...]) -> list[tuple[object, tuple[str, ...]]]:
    """A key may hold dots itself, and some servers take `Path` or `file_path` for `path` or `filePath`."""
    found: list[tuple[object, tuple[str, ...]]] = []
    has_exact_key = False
    for length in range(1, len(rest) + 1):
        name = ".".join(rest[:length])
        has_exact_key |= name in value
        wanted = loose_key(name)
        found += [(member, rest[length:]) for key, member in value.items() if loose_key(key) == wanted]
    return found if has_exact_key else [*found, (_ABSENT, ())]


def _resolved(value: object) -> str | None:
    """None for what is no absolute path, or one that a server may read otherwise than as it stands."""
    if type(value) is not str or not value.startswith("/") or value != value.strip():
        return None
    decoded = unicodedata.normalize("NFKC", unquote(value))
    if "\\" in decoded or "\0" in decoded:
        return None
    if decoded != value and (decoded.count("/"), decoded.count(".")) != (value.count("/"), value.count(".")):
        return None
    return _normalised(value)


def _normalised(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _path_matches(pattern: Pattern, path: str) -> bool:
    """`/data/*` also matches the folder `/data` itself."""
    return pattern.matches(path) or pattern.matches(path + "/")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) is int or type(value) is float


def _number(text: str) -> float | None:
    """A whole number stays exact."""
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text)
