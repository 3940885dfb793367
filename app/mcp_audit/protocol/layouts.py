"""HTTP heads that recur. A peer sends the same head again and again, but for a length, a date and a few ids.

What such heads have in common is their *layout*. Whatever follows from it is worked out once, and not for each call.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Final

from msgspec import Struct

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
_LONGEST: Final = 2**14
_ROOM: Final = 2**20
"""For the heads of the known layouts, in bytes. Each takes about five times that in memory."""
_OVERHEAD: Final = 512


class Layout:
    def __init__(self, fields: list[Field], start: Any = None) -> None:
        self.fields = fields
        self.varying = [name for name, value in fields if value is VARIES]
        self.start = start
        """What its parser made of the first line."""
        self.meaning: Any = None
        """What the relay made of it."""
        self.recorded: tuple[object, bytes] = None, b""
        """The redactor's template for the record, after a token that tells whether it is still valid."""

    @cached_property
    def template(self) -> bytes:
        """The lines as they are sent, to be filled with values by name."""
        return b"".join(
            b"%b: %%(%b)b\r\n" % (name, name) if value is VARIES else literal(b"%b: %b\r\n" % (name, value))
            for name, value in self.fields
        )


class LaidOutFields(Struct, gc=False, eq=False):
    """One head's fields, as a layout and the values that it leaves open."""

    layout: Layout
    values: dict[bytes, bytes]

    def __iter__(self) -> Iterator[Field]:
        return iter([(name, self.values[name] if value is VARIES else value) for name, value in self.layout.fields])


AnyFields = list[Field] | LaidOutFields


class KnownLayouts:
    def __init__(self) -> None:
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self._size = 0

    def find(self, head: bytes, peer: object = None) -> LaidOutFields | None:
        """`head` is as it came, without the empty line. Layouts are not shared between different `peer`s."""
        pieces = _split(head)
        values = pieces[2::3]
        del pieces[2::3]
        layout = self._layouts.get((peer, *pieces))
        return LaidOutFields(layout, dict(zip(layout.varying, values))) if layout else None  # noqa: B905

    def learn(self, head: bytes, fields: list[Field], start: Any = None, peer: object = None) -> None:
        """`fields` are what a parser has read in `head`. A head with two fields of one varying name is left out."""
        pieces = _split(head) if len(head) <= _LONGEST else []
        names = [piece[1:-2].lower() for piece in pieces[1::3]]
        varying = [field for field in fields if field[0] in VARYING_NAMES]
        if not pieces or varying != list(zip(names, pieces[2::3], strict=True)) or len(set(names)) < len(names):
            return
        if self._size > _ROOM:
            self._layouts, self._size = {}, 0
        self._size += len(head) + _OVERHEAD
        del pieces[2::3]
        blanked = [(name, VARIES if name in VARYING_NAMES else value) for name, value in fields]
        self._layouts[peer, *pieces] = Layout(blanked, start)


def lines(fields: AnyFields) -> bytes:
    """The fields as HTTP/1.1 sends them."""
    if isinstance(fields, LaidOutFields):
        return fields.layout.template % fields.values
    return b"".join([b"%b: %b\r\n" % field for field in fields])


def literal(text: bytes) -> bytes:
    """For a template."""
    return text.replace(b"%", b"%%")
