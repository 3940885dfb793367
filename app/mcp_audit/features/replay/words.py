"""Splits values into words, and tells from the names around a word whether it identifies something."""

import re
from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.features.replay.clock import TIME
from mcp_audit.protocol.difference import Number, Path
from mcp_audit.relay.redaction.redactor import MARKER

_MARKED: Final = f"(?:{MARKER.pattern})+"
_LONG_WORD: Final = re.compile(rf"{_MARKED}|[\w+/%~@-]+(?:[.:]+[\w+/%~@-]+)*=*", re.ASCII)
"""A URL, a path or base64 is one such word."""
_SHORT_WORD: Final = re.compile(rf"{_MARKED}|{TIME.pattern}(?![\w-])|\d+(?:\.\d+)+|[\w-]+", re.ASCII)
GRAINS: Final = (re.compile(r".+", re.DOTALL), _LONG_WORD, _SHORT_WORD)
"""The parts of a text that may be an issued value: all of it, or a word."""
UUID: Final = re.compile(
    r"(?i:(?<![0-9a-f])(?!0{8}-0{4}-0{4}-0{4}-0{12}|f{8}-f{4}-f{4}-f{4}-f{12})"
    r"(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{12}[47][0-9a-f]{3}[89ab][0-9a-f]{15})(?![0-9a-f]))"
)
"""Without hyphens only versions 4 and 7, since a checksum looks the same. The nil and max UUIDs are constants."""

_NAME_PART: Final = re.compile(r"#|[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])")
_RANDOM: Final = re.compile(
    r"[0-9][A-Za-z]+[0-9]+[A-Za-z]|[A-Za-z][0-9]+[A-Za-z]+[0-9]|(?:[a-z][A-Z]{2}\w*?){2}|^eyJ|^[\w+/-]+==?$"
)
"""Letters and digits that take turns, irregular capitals, or base64."""
_HEX: Final = re.compile(r"(?:[A-Za-z]{1,12}[_-])?(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8,}")
_SERIAL: Final = re.compile(r"[A-Z]{1,10}-\d+|[A-Za-z]{1,12}(?:_\d+|-\d{3,})")
_COUNTS: Final = re.compile(r" (?!is\b|was\b|has\b)[a-z]+s\b| ?%")
"""What follows a number that is a quantity."""
_AMOUNT: Final = re.compile(r"-?\d+\.\d+")
_LOOK_BACK: Final = 60


def _set_of(names: str) -> frozenset[str]:
    return frozenset(names.split())


_ID_NAMES: Final = _set_of(
    "# id ids identifier uuid guid uid pid cursor token handle handles key keys uri uris url href ref reference "
    "etag sha slug arn"
)
_FILLERS: Final = _set_of("a an the is was has with as your its new")
_CREATING: Final = _set_of("create add new open start begin make place submit register insert upload")
_OTHER_VERBS: Final = _set_of(
    "get read fetch list search find show update set delete remove close cancel check use call poll "
    "created added opened started saved updated deleted removed closed"
)
_VAGUE: Final = _set_of(
    "by of for to next parent target source result status info details data value text content contents structured "
    "arguments params error message resources tools number"
)
_QUANTITIES: Final = _set_of(
    "total count quantity qty amount price cost sum balance stock size length score version page of x"
)
_NO_NOUNS: Final = _ID_NAMES | _FILLERS | _CREATING | _OTHER_VERBS | _VAGUE


class Place(Struct, frozen=True):
    """What the names around a value say about it."""

    is_id: bool
    own_nouns: frozenset[str]
    """Those in its own name: `order` for `order_id`."""
    nouns: frozenset[str]
    """Its own or, if it has none, those of its parent and its tool."""
    name: str = ""
    in_text: bool = False
    may_be_subject: bool = False
    """It is a word in a text, mentioned for the first time, and nothing says that it is a quantity."""

    def is_named_like(self, other: "Place") -> bool:
        return (self.name, self.nouns) == (other.name, other.nouns)


@lru_cache(4096)
def _place(name: str, parent: str, tool: str) -> Place:
    parts, own = parts_of(name), _nouns(name)
    is_id = bool(parts) and (parts[-1] in _ID_NAMES or (parts[-1] == "number" and len(parts) > 1))
    # In the answer of `create_order`, a value called `order` is the new order.
    is_id |= bool(own and own <= _nouns(tool) and creates(tool))
    return Place(is_id, own, own or _nouns(parent) | _nouns(tool), name)


def place_at(path: Path, tool: str) -> Place:
    parent, name = ["", "", *(step for step in path if isinstance(step, str))][-2:]
    return _place(name[:_LOOK_BACK], parent[:_LOOK_BACK], tool)


def place_of(word: re.Match[str], outer: Place, tool: str) -> Place:
    """In text, a word is named by the one before it. `outer` is the place of the whole text."""
    before = word.string[max(0, word.start() - _LOOK_BACK) : word.start()]
    names = [each for each in re.findall(r"#|\w+", before) if each.lower() not in _FILLERS]
    place = outer
    if names:
        takes_noun = names[-1].lower() in ("#", "number")
        place = _place(" ".join(names[-2:]) if takes_noun else names[-1], "", tool)
    is_quantity = _QUANTITIES.intersection(parts_of(place.name)) or _COUNTS.match(word.string, word.end())
    return replace(place, in_text=bool(names), may_be_subject=not (is_quantity or word[0] in (word.string, *names)))


def creates(tool: str) -> bool:
    return not _CREATING.isdisjoint(parts_of(tool))


def text_of(value: object) -> str | None:
    return value.text if isinstance(value, Number) else value if isinstance(value, str) else None


def aligned(old: str, new: str, place: Place, tool: str, also: Container[str] = ()) -> Iterator[tuple[str, str, Place]]:
    """The two texts, and then the words that stand in the same position and differ, or are in `also`."""
    yield old, new, place
    for pattern in (_LONG_WORD, _SHORT_WORD):
        old_words, new_words = list(pattern.finditer(old)), list(pattern.finditer(new))
        for was, now in zip(old_words, new_words, strict=False):
            if was[0] != old and (was[0] != now[0] or was[0] in also):
                at = place_of(was, place, tool)
                if at.is_named_like(place_of(now, place, tool)):
                    yield was[0], now[0], at


def rewritten(text: str, place: Place, tool: str, replacement: Callable[[str, Place], str | None]) -> str:
    """Offers the whole text to `replacement`, then each long word, then the short words in those that it declined."""

    def short(word: re.Match[str], start: int) -> str:
        in_text = _SHORT_WORD.match(text, start + word.start(), start + word.end())
        return replacement(word[0], place_of(in_text or word, place, tool)) or word[0]

    def long(word: re.Match[str]) -> str:
        whole = replacement(word[0], place_of(word, place, tool))
        if whole or _SHORT_WORD.fullmatch(word[0]):
            return whole or word[0]
        return _SHORT_WORD.sub(lambda part: short(part, word.start()), word[0])

    return replacement(text, place) or _LONG_WORD.sub(long, text)


def words_in(text: str) -> set[str]:
    return {text, *_LONG_WORD.findall(text), *_SHORT_WORD.findall(text)}


def ids_only_in(text: str, other: str) -> list[str]:
    others = set(_LONG_WORD.findall(other))
    return [word for word in dict.fromkeys(_LONG_WORD.findall(text)) if word not in others and looks_like_id(word)]


def looks_like_id(word: str) -> bool:
    """Whether it is an identifier by its looks alone."""
    return bool(_SERIAL.fullmatch(word)) or looks_random(word)


def looks_random(word: str) -> bool:
    if " " in word or len(word) > 4096:
        return False
    if MARKER.match(word) or UUID.search(word) or _HEX.fullmatch(word):
        return True
    return bool(len(word) >= 8 and _RANDOM.search(TIME.sub("-", word)))


def is_date(word: str) -> bool:
    """Digits alone may as well be an id."""
    return not word.isdigit() and TIME.fullmatch(word) is not None


def is_distinctive(word: str) -> bool:
    """Whether it is unlikely to turn up twice by chance, as `17` or `open` would."""
    if _AMOUNT.fullmatch(word) or (word.isalpha() and len(word) < 12):
        return False
    return len(word) >= 6 or not word.lstrip("-").isdigit()


def parts_of(name: str) -> list[str]:
    return [part.lower() for part in _NAME_PART.findall(name)]


def _nouns(name: str) -> frozenset[str]:
    kept = (part for part in parts_of(name) if part not in _NO_NOUNS)
    return frozenset(re.sub(r"(?:ie|e)?s$|[ey]$", "", part) for part in kept)
