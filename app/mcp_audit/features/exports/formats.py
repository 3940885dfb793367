"""The table of formats. A new format is one row here, and one module of the same name in this folder.

A format of calls has a function `write(record, query, tally)`. A format of frames has `line(frame)`, which gives
nothing for a frame that the format leaves out, and may have a `write` that also takes `by_frame`.
A module is imported only when its format is written.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from mcp_audit.base.errors import AuditError, suggestion

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator
    from types import ModuleType

    from mcp_audit.record.store.queries import Queries, Query


class Format(NamedTuple):
    name: str
    unit: Literal["frames", "calls"]
    media_type: str
    suffix: str

    def module(self) -> ModuleType:
        return importlib.import_module(f"{__package__}.{self.name}")


@dataclass
class Tally:
    """An export's progress, in its format's unit."""

    done: int = 0
    incomplete: int = 0
    """Messages left out because the record does not hold them whole."""


FORMATS = {
    each.name: each
    for each in (
        Format("jsonl", "frames", "application/x-ndjson", ".jsonl"),
        Format("jsonrpc", "frames", "application/x-ndjson", ".jsonrpc.jsonl"),
        Format("structured", "frames", "application/x-ndjson", ".structured.jsonl"),
        Format("csv", "calls", "text/csv; charset=utf-8", ".csv"),
        Format("har", "calls", "application/json", ".har"),
        Format("html", "calls", "text/html; charset=utf-8", ".html"),
        Format("otlp", "calls", "application/x-ndjson", ".otlp.json"),
    )
}


def find_format(name: str) -> Format:
    if name.lower() not in FORMATS:
        raise AuditError(f"There is no export format {name!r}. {suggestion(name, FORMATS)}")
    return FORMATS[name.lower()]


def format_of_file(name: str) -> Format:
    """The format that a file's name suggests."""
    endings = {each.suffix: each for each in FORMATS.values()} | {f".{each.name}": each for each in FORMATS.values()}
    return endings[max(filter(name.lower().endswith, endings), key=len, default=".jsonl")]


def write(
    record: Queries, query: Query, format: str, tally: Tally | None = None, *, by_frame: bool = False
) -> AsyncGenerator[bytes]:
    """The export in pieces of bounded size, oldest first. A wrong filter or format is refused by the call itself.

    It holds whole calls. With `by_frame`, a format of frames holds only those that match the filter themselves.
    """
    chosen, wanted, tally = find_format(format), record.filter(query), tally or Tally()
    module = chosen.module()
    if not hasattr(module, "write"):
        from mcp_audit.features.exports import lines

        return lines.write(record, wanted, module.line, tally, by_frame)
    more = (by_frame,) if chosen.unit == "frames" else ()
    pieces: AsyncGenerator[bytes] = module.write(record, wanted, tally, *more)
    return pieces


async def count(record: Queries, query: Query, format: str, *, by_frame: bool = False) -> int:
    """The value that `Tally.done` will reach."""
    if find_format(format).unit == "calls":
        return await record.count_calls(query)
    from mcp_audit.features.exports import lines

    return await lines.count(record, record.filter(query), by_frame)
