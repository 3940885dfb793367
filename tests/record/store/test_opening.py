import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from mcp_audit.base.net import free_port
from mcp_audit.protocol import rows
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import migrate, schema
from mcp_audit.record.store.schema import templates
from tests.support import cli
from tests.support.traffic import Traffic

BEHIND_THE_VIEW = ("frames", "frame_rows", "templates")


async def test_the_migrations_make_exactly_the_schema(any_settings):
    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": migrate.VERSION_TABLE})
        found = compare_metadata(context, schema.metadata)
        if connection.dialect.name == "sqlite":  # There, `frames` is a view.
            assert [each["name"] for each in inspect(connection).get_columns("frames")] == schema.frames.columns.keys()
            found = [each for each in found if getattr(each[1], "table", each[1]).name not in BEHIND_THE_VIEW]
        return found

    def described(connection):
        inspector = inspect(connection)
        parts = inspector.get_columns, inspector.get_pk_constraint, inspector.get_indexes
        found = {table: str([part(table) for part in parts]) for table in sorted(inspector.get_table_names())}
        rows = {table: connection.exec_driver_sql(f"SELECT * FROM {table}").all() for table in found}
        return {table: re.sub("object at \\w+", "", text) for table, text in found.items()}, rows, other_sql(connection)

    def other_sql(connection):
        """That of indexes, views and triggers."""
        if connection.dialect.name == "sqlite":
            found = connection.exec_driver_sql("SELECT name, sql FROM sqlite_master WHERE type <> 'table'")
            statements = {name: (sql or "").split() for name, sql in found}
            assert statements.keys() > {"frames", "frames_insert", "frames_delete", "frames_update"}
            assert templates.is_view_unchanged(connection)
            return statements
        return set(connection.exec_driver_sql("SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'").scalars())

    def migrate_anew(connection):
        for view in inspect(connection).get_view_names():
            connection.exec_driver_sql(f"DROP VIEW {view}")
        for table in inspect(connection).get_table_names():
            connection.exec_driver_sql(f"DROP TABLE {table}")
        migrate.run_migrations(connection)

    async with open_store(any_settings) as record:
        created = await record.database.read(described)
        await record.database.write(migrate_anew)
        assert await record.database.read(differences) == []
        assert await record.database.read(described) == created
    assert ScriptDirectory(str(migrate.scripts())).get_current_head() == migrate.HEAD


@pytest.mark.parametrize(
    ("row", "table"),
    [
        (rows.SessionRow, schema.sessions),
        (rows.CallRow, schema.calls),
        (rows.FrameRow, schema.frames),
        (rows.RunRow, schema.runs),
    ],
)
def test_rows_have_their_tables_columns_in_order(row, table):
    assert list(row.__struct_fields__) == table.columns.keys()


def _newer(path):
    cli.run("calls", "--db", path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE {migrate.VERSION_TABLE} SET version_num = '9999'")


def _foreign(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE recipes (name)")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_newer, "newer mcp-audit"),
        (_foreign, "another program"),
        (lambda path: path.write_bytes(b"not a database" * 500), "damaged"),
    ],
)
def test_a_database_that_is_not_ours_to_open_is_left_untouched(tmp_path, make, cause):
    path = tmp_path / "other ä.db"
    make(path)
    before = path.read_bytes()
    (line,) = cli.run("calls", "--db", path, code=2).stderr.splitlines()
    assert cause in line and str(path) in line
    assert path.read_bytes() == before


def test_an_unreachable_server_is_named_without_its_password():
    (line,) = cli.run(
        "calls", "--db", f"postgresql://audit:hunter2@127.0.0.1:{free_port()}/x", code=2
    ).stderr.splitlines()
    assert "Could not reach" in line and "hunter2" not in line


def test_an_unwritable_state_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    done = cli.run("calls", code=2, env={**os.environ, "MCP_AUDIT_HOME": str(tmp_path / "file" / "home")})
    assert "MCP_AUDIT_HOME" in done.stderr and done.stderr.count("\n") == 1


async def test_every_file_is_private(settings, home):
    async with open_store(settings):
        assert {path.stat().st_mode & 0o077 for path in (home, *home.rglob("*"))} == {0}


def test_reading_a_copy_elsewhere_leaves_it_as_it_is(settings, home, tmp_path):
    with Traffic(settings) as wire:
        wire.call("search")
    cli.run("calls")
    copy = shutil.copy(home / "audit.db", tmp_path)
    elsewhere = {**os.environ, "MCP_AUDIT_HOME": str(tmp_path / "elsewhere")}
    assert len(cli.read("calls", "--db", copy, env=elsewhere)) == 1
    cli.run("verify", "--db", copy, "--public-key", home / "chain.pub", env=elsewhere)
    assert Path(copy).read_bytes() == (home / "audit.db").read_bytes()
