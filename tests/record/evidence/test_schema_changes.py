"""The schema is altered, so that readers could see other rows than verification does."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from msgspec.structs import replace

from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.opening import open_store
from mcp_audit.record.store.schema import frames
from tests.fixtures.make import FOLDER
from tests.record.evidence.scenes import execute, shop, verified
from tests.support import cli

OWN_OBJECTS = (
    "CREATE INDEX own_index ON calls (lower(tool)) WHERE status = 'ok'",
    "CREATE VIEW own_view AS SELECT id, payload FROM frames",
    "CREATE TABLE own_table (call_id bigint REFERENCES calls (id), note text)",
)
OTHER_COLUMNS = ", ".join(frames.c.keys()[:-1])


def rewritten(name, old, new):
    change = f"UPDATE sqlite_master SET sql = replace(sql, '{old}', '{new}') WHERE name = '{name}'"
    return f"PRAGMA writable_schema = ON; {change}"


def run_script(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


async def problems(settings):
    async with open_store(settings) as record:
        return [fault.problem for fault in (await verify(record)).faults]


@pytest.fixture
async def sqlite_file(settings):
    async with open_store(settings) as record, shop(record):
        pass
    assert not await problems(settings)
    return record.database.path


@pytest.fixture
async def postgres_record(settings, postgres_url):
    async with open_store(replace(settings, db=postgres_url)) as record, shop(record):
        yield record


@pytest.mark.parametrize(
    "forged",
    [
        f"SELECT {OTHER_COLUMNS}, 'forged' AS payload FROM ({{0}}) WHERE id = 2 UNION ALL {{0}}",
        f"SELECT {OTHER_COLUMNS}, iif(id = 2 AND total_changes(), 'forged', payload) AS payload FROM ({{0}})",
    ],
    ids=["a second row", "only after a write"],
)
def test_a_view_that_forges_only_for_readers_is_named(sqlite_file, forged):
    with closing(sqlite3.connect(sqlite_file)) as database:
        found = database.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'frames' ORDER BY type DESC")
        view, *triggers = (statement for (statement,) in found)
    query = forged.format(view.removeprefix("CREATE VIEW frames AS"))
    run_script(sqlite_file, ";".join(["DROP VIEW frames", f"CREATE VIEW frames AS {query}", *triggers]))
    assert "forged" in cli.run("export").stdout
    done = cli.run("verify", code=1)
    assert "First: The view frames was redefined." in done.stdout and "The rows were not checked" in done.stderr


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("DROP TRIGGER frames_update", "The trigger frames_update is missing"),
        (rewritten("frames_delete", "id = OLD.id;", "0;"), "The trigger frames_delete was redefined"),
        ("CREATE TRIGGER t INSTEAD OF DELETE ON FRAMES BEGIN SELECT 1; END", "The view frames has the trigger t"),
        ("CREATE TRIGGER calls AFTER INSERT ON Calls BEGIN SELECT 1; END", "The table calls has the trigger calls"),
        (
            "CREATE TRIGGER t BEFORE INSERT ON frame_rows BEGIN SELECT 1; END; PRAGMA writable_schema = ON;"
            "UPDATE sqlite_master SET tbl_name = CAST(tbl_name || char(0) || 'x' AS BLOB) WHERE name = 't'",
            "The table frame_rows has the trigger t",
        ),
        ("CREATE TABLE t AS SELECT * FROM frames; DROP VIEW frames; ALTER TABLE t RENAME TO frames", "view frames is"),
        ("ALTER TABLE calls RENAME TO t; CREATE VIEW calls AS SELECT * FROM t", "calls was replaced by a view"),
        ("DROP TABLE group_sets; CREATE VIRTUAL TABLE group_sets USING fts5(id, names)", "by a virtual table"),
        ("DROP TABLE blobs", "The table blobs is missing"),
        ("CREATE VIRTUAL TABLE json_each USING fts4(value)", "json_each hides SQLite's function"),
        ("ALTER TABLE calls DROP COLUMN rule", "The table calls has lost its column rule"),
        ("ALTER TABLE templates ADD COLUMN rpc_id", "The table templates has the column rpc_id"),
        (
            "ALTER TABLE calls DROP COLUMN rule; ALTER TABLE calls ADD rule TEXT AS (NULL)",
            "rule was changed to TEXT gen",
        ),
        (rewritten("calls", "rpc_id TEXT", "rpc_id INTEGER"), "The column calls.rpc_id was changed to INTEGER"),
        (rewritten("calls", "rpc_id TEXT", "rpc_id TEXT COLLATE NOCASE"), "calls has a clause with COLLATE NOCASE"),
        (rewritten("blobs", "PRIMARY KEY", "CHECK"), "The table blobs has lost its primary key"),
        (
            "DROP INDEX calls_by_time; CREATE INDEX calls_by_time ON calls (started_at) WHERE id <> 2;"
            + rewritten("calls_by_time", " WHERE id <> 2", ""),
            "row 2 missing from index calls_by_time",
        ),
        (
            "CREATE INDEX own ON frame_rows (call_id, upper(payload));" + rewritten("own", "upper(payload)", "payload"),
            "missing from index own",
        ),
    ],
    ids=lambda value: value[:40],
)
async def test_a_change_to_the_schema_of_sqlite_is_named(settings, sqlite_file, change, problem):
    run_script(sqlite_file, change)
    assert problem in (await problems(settings))[0]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("ALTER TABLE calls RENAME TO t; CREATE VIEW calls AS TABLE t", "The table calls was replaced by a view"),
        ("ALTER TABLE blobs RENAME TO t; CREATE MATERIALIZED VIEW blobs AS TABLE t", "by a materialized view"),
        ("DROP TABLE blobs", "The table blobs is missing"),
        ("ALTER TABLE frames ENABLE ROW LEVEL SECURITY", "The table frames has row security"),
        ("CREATE TABLE t () INHERITS (frames)", "The table frames has the child table t"),
        ("CREATE RULE r AS ON DELETE TO frames DO INSTEAD NOTHING", "The table frames has the rule r"),
        (
            "CREATE TRIGGER t BEFORE UPDATE ON calls FOR ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
            "The table calls has the trigger t",
        ),
        (
            "ALTER TABLE frames DROP CONSTRAINT frames_pkey; INSERT INTO frames SELECT * FROM frames WHERE id = 2",
            "The table frames has lost its primary key",
        ),
        ("ALTER TABLE calls ALTER caller TYPE name", "The column calls.caller was changed to name"),
        ('ALTER TABLE calls ALTER caller TYPE text COLLATE "C"', "calls.caller was changed to text with a collation"),
        ("ALTER TABLE calls DROP rule, ADD rule text GENERATED ALWAYS AS (NULL) STORED", "changed to text generated"),
        ("ALTER TABLE sessions ADD note text", "The table sessions has the column note"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_change_to_the_schema_of_postgres_is_named(postgres_record, change, problem):
    await execute(postgres_record, *change.split(";"))
    (fault,) = (await verify(postgres_record)).faults
    assert problem in fault.problem


async def test_a_change_that_stops_the_indexing_is_named_and_the_journal_is_kept(busy_record):
    record, traffic = busy_record
    await execute(record, "ALTER TABLE calls RENAME TO kept", "CREATE VIEW calls AS SELECT * FROM kept")
    traffic.call("waiting")
    assert "The table calls was replaced by a view." in cli.run("verify", code=1).stdout
    await execute(record, "DROP VIEW calls", "ALTER TABLE kept RENAME TO calls")
    cli.run("verify")
    assert await record.count_calls("tool:waiting") == 1


async def test_a_users_own_index_view_and_table_are_no_fault(busy_record):
    record, _ = busy_record
    await execute(record, *OWN_OBJECTS, "ANALYZE")
    await verified(record)


@pytest.mark.parametrize("is_upgraded", [False, True], ids=["new", "0.1.0"])
async def test_each_kind_of_copy_verifies(settings, tmp_path, postgres, postgres_url, is_upgraded):
    if is_upgraded:
        shutil.unpack_archive(FOLDER / "0.1.0.zip", tmp_path)
    async with open_store(settings) as record, shop(record):
        await execute(record, *OWN_OBJECTS)
    cli.run("backup", tmp_path / "backup.db")
    cli.run("copy", "--to", postgres_url)
    cli.run("copy", "--db", postgres_url, "--to", tmp_path / "copy.db")
    run_script(record.database.path, f"VACUUM INTO '{tmp_path / 'vacuumed.db'}'")
    with closing(sqlite3.connect(record.database.path)) as database:
        run_script(tmp_path / "dumped.db", "\n".join(database.iterdump()))
    restored = postgres.create_database(f"restored_{is_upgraded}".lower())
    dump = subprocess.check_output([postgres.program("pg_dump"), postgres_url])
    subprocess.run([postgres.program("psql"), "-qX", restored], input=dump, check=True)
    files = [str(tmp_path / f"{name}.db") for name in ("backup", "copy", "vacuumed", "dumped")]
    for place in (None, *files, postgres_url, restored):
        async with open_store(replace(settings, db=place)) as copy:
            assert (await verified(copy)).frames, place
