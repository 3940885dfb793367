"""Brings a database to the current schema."""

import asyncio
import logging
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, PrimaryKeyConstraint, String, Table, inspect

from mcp_audit.record.store.database import BusyError, Database, StoreError, UnavailableError
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema import metadata, templates

HEAD = "0010"
"""The newest migration. Knowing it spares each start the import of Alembic."""
VERSION_TABLE = "mcp_audit_version"
COPYING = "copying"
"""The mark that keeps a database closed while a record is copied into it."""


async def prepare(database: Database, for_copy: bool = False) -> None:
    if await database.read(_version, database) != HEAD:
        await _create_or_upgrade(database)
    if not for_copy and await database.read(mark, COPYING) != 0:
        raise UnavailableError(f"A copy into {database.name} is not finished. Run mcp-audit copy --to it again.")


async def _create_or_upgrade(database: Database) -> None:
    for attempts_left in reversed(range(100 if database.path else 0)):
        try:
            await database.bare(_switch_to_wal)
            break
        except BusyError:  # The switch fails at once, rather than wait, when another process is at it too.
            if not attempts_left:
                raise
            await asyncio.sleep(0.05)
    await database.write(_upgrade, database)


def scripts() -> Path:
    """The `migrations` folder: a package of its own in the wheel, and at the top of a checkout."""
    installed = find_spec("mcp_audit_migrations")
    return Path(installed.origin).parent if installed and installed.origin else Path(__file__).parents[4] / "migrations"


def id_windows(connection: Connection, table: str, size: int = 50_000) -> Iterator[tuple[int, int]]:
    """For a migration that reads a whole table: the first and last id of each part. It logs how far it has got."""
    first, last = (connection.exec_driver_sql(f"SELECT {end}(id) FROM {table}").scalar() for end in ("min", "max"))
    starts, due = range(first or 0, (last or -1) + 1, size), time.monotonic() + 1
    for done, start in enumerate(starts):
        if time.monotonic() > due:
            due = time.monotonic() + 5
            logging.getLogger("mcp_audit").warning(
                "Upgrading the database: %d%% of its %s.", 100 * done // len(starts), table
            )
        yield start, start + size - 1


def _version(connection: Connection, database: Database) -> str | None:
    tables = inspect(connection).get_table_names()
    if VERSION_TABLE not in tables:
        if tables and (database.path or {"sessions", "calls", "frames"}.intersection(tables)):
            raise StoreError(f"The database {database.name} belongs to another program. Use another --db.")
        return None
    version = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    if version is not None and version > HEAD:
        raise StoreError(
            f"The database {database.name} was written by a newer mcp-audit. Upgrade, or use another --db."
        )
    return version


def _switch_to_wal(connection: Connection) -> None:
    for pragma in ("page_size = 8192", "auto_vacuum = INCREMENTAL", "journal_mode = WAL"):
        connection.exec_driver_sql(f"PRAGMA {pragma}")


def _upgrade(connection: Connection, database: Database) -> None:
    if (version := _version(connection, database)) is None and database.path:
        _create(connection)
    elif version != HEAD:
        run_migrations(connection)


def _create(connection: Connection) -> None:
    """Gives SQLite what the migrations would give, without the time and memory that Alembic takes."""
    metadata.create_all(connection, checkfirst=False)
    templates.install(connection)
    key = PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc")
    versions = Table(VERSION_TABLE, MetaData(), Column("version_num", String(32)), key)
    versions.create(connection, checkfirst=True)
    connection.execute(versions.insert().values(version_num=HEAD))


def run_migrations(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts()).replace("%", "%%"))
    command.upgrade(config, "head")
