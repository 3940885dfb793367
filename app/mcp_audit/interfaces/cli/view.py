"""`view`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import click

from mcp_audit.base.errors import AuditError
from mcp_audit.interfaces.cli.options import TAKES_FILTER, store_options
from mcp_audit.interfaces.cli.output import on_record
from mcp_audit.interfaces.cli.sources import files_and_filter_argument, record_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mcp_audit.record.opening import OpenRecord


@click.command(context_settings=TAKES_FILTER)
@files_and_filter_argument
@click.option("--slow", metavar="TIME", help="Mark calls that take this long, such as 500ms. [default: 1s]")
@store_options
def view(query: str | None, slow: str | None, db: str | None, config: str | None, files: Sequence[str] = ()) -> None:
    """Watch live and past traffic in the terminal. With a FILTER, start from the sessions that match it.

    With a FILE, or - for standard input, it shows that session file in place of the record.
    """
    from mcp_audit.base.settings import load
    from mcp_audit.record.search.secret_values import parse_quietly

    settings = load(db=db, config=config, slow=slow)
    parse_quietly(query or "", settings)
    if not ((sys.stdin.isatty() or "-" in files) and sys.stdout.isatty()):
        raise AuditError("The viewer needs a terminal. For a pipe or a file, use mcp-audit tail or mcp-audit calls.")

    async def watch(record: OpenRecord) -> int:
        from mcp_audit.interfaces.tui.app import Viewer

        return await Viewer(record, query or "").run_on_terminal()

    with record_of(settings, files) as source:
        if not sys.stdin.isatty():
            _read_keys_from_terminal()
        if code := on_record(source, watch):
            sys.exit(code)


def _read_keys_from_terminal() -> None:
    """Standard input held the file."""
    try:
        with open("CONIN$" if sys.platform == "win32" else "/dev/tty", "r+b", buffering=0) as terminal:
            os.dup2(terminal.fileno(), sys.stdin.fileno())
    except OSError as error:
        raise AuditError(f"The viewer cannot read keys from the terminal: {error.strerror}. Give it a file.") from None
