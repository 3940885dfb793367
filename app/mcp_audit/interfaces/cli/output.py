"""Printing the record. Recorded text goes through `printable`, which escapes terminal control codes."""

import shutil
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

import click

from mcp_audit.base.errors import AuditError
from mcp_audit.base.files import replacing
from mcp_audit.base.text import printable
from mcp_audit.interfaces.cli.progress import backlog_progress

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.record.access_log import Topic
    from mcp_audit.record.opening import OpenRecord

T = TypeVar("T")

_COLOURS = {"ok": "green", "pending": "yellow", "cancelled": "bright_black", "unsupported": "bright_black"}
_MAX_CELL_WIDTH = 48


def on_record(
    settings: "Settings",
    work: Callable[["OpenRecord"], Awaitable[T]],
    *,
    gate: bool = False,
    topic: "Topic | None" = None,
    early_answer: Callable[["OpenRecord"], Awaitable[T | None]] | None = None,
) -> T:
    """Open the record, with its journals indexed, and run `work` on it.

    A `gate` must see all traffic, so it waits for a backlog of any size. `topic` replaces the command's usual
    one in the access log. If `early_answer` gives a result, a gate neither waits nor runs `work`.
    """
    import asyncio
    import logging

    from mcp_audit.interfaces.cli.access_entries import log_command
    from mcp_audit.record.opening import open_store

    async def run() -> T:
        async with open_store(settings, catch_up=not gate) as record:
            if early_answer and (answer := await early_answer(record)) is not None:
                return answer
            if gate:
                await record.wait_until_indexed(backlog_progress())
            if context := click.get_current_context(silent=True):
                await log_command(record, context, topic)
            return await work(record)

    logging.basicConfig(format="mcp-audit: %(message)s")
    return asyncio.run(run())


def on_whole_record(
    settings: "Settings",
    work: Callable[["OpenRecord"], Awaitable[T]],
    early_answer: Callable[["OpenRecord"], Awaitable[T | None]] | None = None,
) -> T:
    """Waits for the journals. A misspelt path must not become a new, empty record that verifies."""
    from mcp_audit.base.settings import state
    from mcp_audit.relay.journal import reader

    place = state.database(settings)
    absent = settings.db and isinstance(place, Path) and not place.exists()
    if absent and not reader.runs(state.journal_folder(settings)):
        raise AuditError(f"There is no record at {place}. Check --db.")
    return on_record(settings, work, gate=True, early_answer=early_answer)


def open_output(settings: "Settings", output: str) -> AbstractContextManager[IO[bytes]]:
    """Standard output for `-`, or else a file that appears once it is whole."""
    from mcp_audit.features.exports.destination import destination

    return nullcontext(sys.stdout.buffer) if output == "-" else replacing(destination(settings, output))


def write_report(path: Path | None, content: bytes) -> bool:
    """Write to the file, or to standard output for None. Returns whether it went to a file."""
    if path is None:
        click.echo(content, nl=False)
        return False
    with replacing(path) as file:
        file.write(content)
    return True


def print_json(items: Iterable[object]) -> None:
    from mcp_audit.record.store.views import json_line

    lines = b"".join(map(json_line, items))
    if sys.stdout.isatty():  # The escapes that `printable` writes are JSON's too.
        lines = printable(lines.decode(), keep="\n\t").encode()
    click.echo(lines, nl=False)


def moment(at: datetime | None) -> str:
    return at.strftime("%Y-%m-%d %H:%M:%S") if at else ""


def status_text(status: str, width: int = 0) -> str:
    return click.style(status.ljust(width), fg=_COLOURS.get(status, "red"))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` is right-aligned. Lines are cut to a terminal's width. No rows, no output."""
    names = [heading.removeprefix(">") for heading in headings]
    cells = [[printable("" if value is None else str(value)) for value in row] for row in rows]
    if not cells:
        return
    widths = [max(map(_width, column)) for column in zip(names, *cells, strict=True)]
    if sys.stdout.isatty():
        widths[:-1] = [min(width, _MAX_CELL_WIDTH) for width in widths[:-1]]
        room = shutil.get_terminal_size().columns - sum(width + 2 for width in widths[:-1])
        widths[-1] = min(widths[-1], max(room, 12))

    def fit(column: int, text: str) -> str:
        gap = widths[column] - _width(text)
        if gap < 0:
            from rich.cells import set_cell_size

            return set_cell_size(text, widths[column] - 1) + "…"
        if headings[column].startswith(">"):
            return " " * gap + text
        return text + " " * gap if column < len(widths) - 1 else text

    click.secho("  ".join(fit(column, name) for column, name in enumerate(names)), bold=True)
    lines = []
    for row in cells:
        fitted = [fit(column, text) for column, text in enumerate(row)]
        if "STATUS" in names:
            place = names.index("STATUS")
            fitted[place] = status_text(row[place], len(fitted[place]))
        lines.append("  ".join(fitted).rstrip())
    click.echo("\n".join(lines))


def _width(text: str) -> int:
    """The columns that printable text takes in a terminal."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_list_note(record: "OpenRecord", things: str, found: int, more: bool, if_empty: str) -> None:
    """Say that a list was cut off, or why it is empty. While the record is behind, empty does not mean none."""
    if more:
        click.echo(f"There are more {things}: raise --limit.", err=True)
    elif not found and record.lag:
        click.echo(f"Found no {things} in what is indexed so far. Try again once the record has caught up.", err=True)
    elif not found:
        click.echo(if_empty, err=True)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    for name, value in fields:
        if value not in (None, ""):
            click.echo(f"{click.style(name.ljust(12), bold=True)} {printable(str(value))}")
