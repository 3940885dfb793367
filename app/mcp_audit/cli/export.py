"""`export`."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcp_audit import exports
from mcp_audit.cli.options import TAKES_FILTER, filter_argument, with_settings
from mcp_audit.cli.output import on_record
from mcp_audit.exports import FORMATS
from mcp_audit.files import replacing

if TYPE_CHECKING:
    from mcp_audit.record import Record
    from mcp_audit.settings import Settings


@click.command(context_settings=TAKES_FILTER)
@filter_argument
@click.option("--format", "format_name", type=click.Choice(list(FORMATS), case_sensitive=False), default="jsonl")
@click.option("--output", "-o", metavar="FILE", default="-")
@with_settings
def export(settings: Settings, query: str, format_name: str, output: str) -> None:
    """Write the record in another format."""

    async def run(record: Record) -> None:
        pieces = exports.write(record, query, format_name)
        with nullcontext(sys.stdout.buffer) if output == "-" else replacing(Path(output)) as file:
            async for piece in pieces:
                file.write(piece)

    on_record(settings, run)
