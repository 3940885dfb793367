"""`backup` and `copy`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcp_audit.base import text
from mcp_audit.interfaces.cli.options import with_settings
from mcp_audit.interfaces.cli.output import on_whole_record

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.record.opening import OpenRecord


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@with_settings
def backup(settings: Settings, path: Path, overwrite: bool) -> None:
    """Copy a live SQLite record.

    The copy is of one moment. Read or verify it with --db PATH.
    """
    from mcp_audit.record.retention.backup import backup as back_up

    on_whole_record(settings, lambda record: back_up(record.database, path, overwrite))
    click.echo(f"Wrote {path} ({text.size(path.stat().st_size)}).")


@click.command()
@click.option("--to", "target", metavar="PATH|URL", required=True, help="A SQLite file or a PostgreSQL URL.")
@click.option("--hold", is_flag=True, help="Keep the copy closed until a further run, for a switch without a pause.")
@with_settings
def copy(settings: Settings, target: str, hold: bool) -> None:
    """Copy the whole record to another database, while traffic flows.

    Run it again to go on after an interruption, or to add what is new.
    """
    from msgspec.structs import replace

    from mcp_audit.base.settings import state
    from mcp_audit.interfaces.cli.progress import progress_bar
    from mcp_audit.record.retention import copying
    from mcp_audit.record.store.database import Database

    async def run(record: OpenRecord) -> str:
        database = Database(state.database(replace(settings, db=target)))
        try:
            with progress_bar("Copying frames") as progress:
                last = await copying.copy(record.database, database, progress, hold)
        finally:
            await database.close()
        return f"Copied the record to {database.name}, up to frame {last:,}."

    click.echo(on_whole_record(settings, run))
    if hold:
        click.echo("It stays closed until you run this again without --hold.")
