"""HTTP heads that recur. A peer sends the same head again and again, but for a length, a date and a few ids.

What such heads have in common is their *layout*. Whatever follows from it is worked out once, and not for each call.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Final, TypeVar

from msgspec import Struct

T = TypeVar("T")
RedactedText = tuple[object, bytes]
"""The version of the redactor's cache that made the text, and the text. It is valid only for that version."""
Field = tuple[bytes, bytes]
"""A name in lower case, and a value."""

UNIQUE_NAMES: Final = frozenset(
    b"traceparent x-request-id x-correlation-id x-amzn-trace-id x-amzn-requestid x-cloud-trace-context sentry-trace "
    b"b3 cf-ray etag".split()
)
"""The fields whose values never come again."""
VARYING_NAMES: Final = UNIQUE_NAMES | {b"content-length", b"date", b"mcp-name"}
VARIES: Final = b"\0"
"""Stands in a layout for the value of a varying field. No real value holds a NUL."""

_split = re.compile(rb"(\n(?i:%b): )([!-~][ -~]*+)(?<! )" % b"|".join(sorted(VARYING_NAMES))).split
"""Cuts a head into fixed text, a varying field's name, its value, fixed text, and so on."""
_LONGEST: Final = 2**14
_MOST_BYTES: Final = 2**20
"""For the heads in one cache, in bytes. With what is made of them, they take about five times that."""
_OVERHEAD: Final = 512


class Layout:
    def __init__(self, fields: list[Field], start_line: Any = None) -> None:
        self.fields = fields
        self.varying = [name for name, value in fields if value is VARIES]
        self.may_repeat = UNIQUE_NAMES.isdisjoint(self.varying)
        self.start_line = start_line
        """A request's path and query, or a reply's status, and then whether the connection is kept alive."""
        self.derived: Any = None
        """What the relay has worked out: a request's `Admission`, or a reply's `ReplyHead` and forwarded layout."""
        self.recorded: RedactedText = None, b""
        """The template for the record."""

    @cached_property
    def template(self) -> bytes:
        """The lines as they are sent, to be filled with values by name."""
        return b"".join(
            b"%b: %%(%b)b\r\n" % (name, name) if value is VARIES else literal(b"%b: %b\r\n" % (name, value))
            for name, value in self.fields
        )


class LaidOutFields(Struct, gc=False, eq=False):
    """One head's fields, as a layout and the values that it leaves open. Heads that are equal share one."""

    layout: Layout
    values: dict[bytes, bytes]
    recorded: RedactedText = (None, b"")
    """The head as the record keeps it."""
    sent: bytes = b""
    """The result of `lines`, once that is known."""
    _forwarded: "LaidOutFields | None" = None

    def __iter__(self) -> Iterator[Field]:
        return iter([(name, self.values[name] if value is VARIES else value) for name, value in self.layout.fields])

    def forwarded(self, layout: Layout) -> "LaidOutFields":
        """The same values in the layout that goes on to the other side."""
        if not (self._forwarded and self._forwarded.layout is layout):
            self._forwarded = LaidOutFields(layout, self.values)
        return self._forwarded


AnyFields = list[Field] | LaidOutFields


class KnownLayouts:
    """Heads are given as they came, without the empty line. Those of different `peer`s share nothing."""

    def __init__(self) -> None:
        self._layouts = _BoundedCache[Layout]()
        self._heads = _BoundedCache[LaidOutFields]()

    def find(self, head: bytes, peer: str = "") -> LaidOutFields | None:
        if fields := self._heads.get((peer, head)):
            return fields
        pieces = _split(head) if len(head) <= _LONGEST else []
        values = pieces[2::3]
        del pieces[2::3]
        if not (layout := self._layouts.get((peer, *pieces))):
            return None
        fields = LaidOutFields(layout, dict(zip(layout.varying, values, strict=True)))
        if layout.may_repeat:
            self._heads.add((peer, head), fields, len(head))
        return fields

    def learn(self, head: bytes, fields: list[Field], start_line: Any = None, peer: str = "") -> None:
        """`fields` are what a parser has read in `head`. A head with two fields of one varying name is left out."""
        pieces = _split(head) if len(head) <= _LONGEST else []
        names = [piece[1:-2].lower() for piece in pieces[1::3]]
        varying = [field for field in fields if field[0] in VARYING_NAMES]
        if pieces and varying == list(zip(names, pieces[2::3], strict=True)) and len(set(names)) == len(names):
            del pieces[2::3]
            blanked = [(name, VARIES if name in VARYING_NAMES else value) for name, value in fields]
            self._layouts.add((peer, *pieces), Layout(blanked, start_line), len(head))


class _BoundedCache(dict[tuple[str | bytes, ...], T]):
    """It is emptied when it is full."""

    size = 0

    def add(self, key: tuple[str | bytes, ...], value: T, head_size: int) -> None:
        if self.size > _MOST_BYTES:
            self.clear()
            self.size = 0
        self[key] = value
        self.size += head_size + _OVERHEAD


def lines(fields: AnyFields) -> bytes:
    """The fields as HTTP/1.1 sends them."""
    if not isinstance(fields, LaidOutFields):
        return b"".join([b"%b: %b\r\n" % field for field in fields])
    if not fields.sent:
        fields.sent = fields.layout.template % fields.values
    return fields.sent


def literal(text: bytes) -> bytes:
    """Escape text for use in a template."""
    return text.replace(b"%", b"%%")
