"""Checks that the tables, the view and the triggers are those that this version creates.

Any other could show readers other rows than it shows the verification. A user's own tables, views and indexes may stay.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from msgspec import Struct
from sqlalchemy import Connection, Table, text
from sqlalchemy.schema import CreateTable

from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames, metadata, templates

_POSTGRES_TABLES: Final = text("""
    SELECT name, relkind::text,
        ARRAY(SELECT ARRAY[attname::text, pg_catalog.format_type(atttypid, atttypmod)
                || CASE WHEN attgenerated <> '' THEN ' generated' ELSE '' END
                || CASE WHEN attcollation <> typcollation THEN ' with a collation' ELSE '' END]
            FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
        ARRAY(SELECT attname::text FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_attribute ON attnum = ANY(conkey)
            WHERE conrelid = c.oid AND attrelid = c.oid AND contype = 'p'),
        ARRAY(SELECT 'row security' WHERE relrowsecurity
            UNION SELECT 'the trigger ' || tgname FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal
            UNION SELECT 'the rule ' || rulename FROM pg_catalog.pg_rewrite WHERE ev_class = c.oid
            UNION SELECT 'the child table ' || inhrelid::regclass FROM pg_catalog.pg_inherits WHERE inhparent = c.oid)
    FROM pg_catalog.unnest(CAST(:names AS text[])) name
    JOIN pg_catalog.pg_class c ON c.oid = pg_catalog.to_regclass(name)
""")
"""It finds each name by the search path, as every other query does."""
_POSTGRES_KINDS: Final = {
    "r": "table",
    "v": "view",
    "m": "materialized view",
    "p": "partitioned table",
    "f": "foreign table",
}
_SQLITE_OBJECTS: Final = text(
    "SELECT CAST(type AS BLOB), CAST(name AS BLOB), CAST(tbl_name AS BLOB), CAST(sql AS BLOB) FROM sqlite_master"
)


class _Found(Struct):
    """What the database has under the name of one of our tables."""

    kind: str
    columns: dict[str, str] = {}
    """The type of each."""
    key: list[str] = []
    additions: list[str] = []


def check(connection: Connection) -> VerificationReport:
    report = VerificationReport()
    problems = _sqlite_problems(connection) if sql.is_sqlite(connection) else _postgres_problems(connection)
    report.add(*(Fault(0, problem) for problem in problems))
    if not report.ok:
        report.warnings.append("The rows were not checked. Undo the changes to the schema, and verify again.")
    return report


def _postgres_problems(connection: Connection) -> Iterator[str]:
    rows = connection.execute(_POSTGRES_TABLES, {"names": list(metadata.tables)})
    found = {
        name: _Found(_POSTGRES_KINDS.get(kind, "relation of another kind"), dict(columns), key, additions)
        for name, kind, columns, key, additions in rows
    }
    for table in metadata.tables.values():
        yield from _table_problems(connection, table, found.get(table.name))


def _sqlite_problems(connection: Connection) -> Iterator[str]:
    statements, triggers = dict[tuple[str, str], str](), defaultdict[str, list[str]](list)
    for row in connection.execute(_SQLITE_OBJECTS).all():
        # SQLite reads these up to a NUL, and ignores the case of ASCII letters.
        kind, name, owner, statement = ((each or b"").partition(b"\0")[0] for each in row)
        kind, name, owner = (each.lower().decode(errors="replace") for each in (kind, name, owner))
        if (kind, name) in statements:
            yield f"The {kind} {name} is defined twice."
        statements[kind, name] = statement.decode(errors="replace")
        if kind == "trigger":
            triggers[owner].append(name)

    if ("table", "json_each") in statements:
        yield "The table json_each hides SQLite's function of that name, which readers use."

    installed = templates.view_and_triggers()
    for (kind, name), statement in installed.items():
        if (kind, name) not in statements:
            yield f"The {kind} {name} is missing."
        elif _without_layout(statements[kind, name]) != _without_layout(statement):
            yield f"The {kind} {name} was redefined."
    for name in triggers[frames.name]:
        if ("trigger", name) not in installed:
            yield f"The view frames has the trigger {name}, which mcp-audit did not add."

    for table in (metadata.tables | templates.sqlite_metadata.tables).values():
        if table is not frames:
            found = _Found("view") if ("view", table.name) in statements else None
            if statement := statements.get(("table", table.name)):
                found = _sqlite_table(connection, table, statement, triggers[table.name])
            yield from _table_problems(connection, table, found)


def _sqlite_table(connection: Connection, table: Table, statement: str, triggers: list[str]) -> _Found:
    """Migrations lay a table's statement out in other ways, but with the same words. COLLATE would be a new one."""
    if "VIRTUAL" in (words := _words(statement))[:2]:
        return _Found("virtual table")
    found = _Found("table", additions=[f"the trigger {name}" for name in triggers])
    for column in connection.exec_driver_sql(f"PRAGMA table_xinfo({table.name})").all():
        found.columns[column.name] = column.type + (" generated" if column.hidden else "")
        if column.pk:
            found.key.append(column.name)
    own_words = _words(str(CreateTable(table).compile(connection)))
    if found.columns.keys() == set(table.columns.keys()) and (new := [each for each in words if each not in own_words]):
        found.additions.append(f"a clause with {' '.join(dict.fromkeys(new))}")
    return found


def _without_layout(statement: str) -> list[bytes]:
    """Records of one revision differ in their spaces. Bytes split only where SQLite sees a space too."""
    return statement.replace(";", "; ").encode().split()


def _words(statement: str) -> list[str]:
    return re.findall(r"\w+", statement.upper())


def _table_problems(connection: Connection, table: Table, found: _Found | None) -> Iterator[str]:
    subject = f"The table {table.name}"
    if found is None:
        yield f"{subject} is missing."
        return
    if found.kind != "table":
        yield f"{subject} was replaced by a {found.kind}."
        return
    for column in table.columns:
        expected, actual = column.type.compile(connection.dialect), found.columns.get(column.name)
        if actual is None:
            yield f"{subject} has lost its column {column.name}."
        elif actual.upper() != expected:
            yield f"The column {column} was changed to {actual}."
    if set(found.key) != set(table.primary_key.columns.keys()):
        yield f"{subject} has lost its primary key."
    new_columns = [f"the column {name}" for name in found.columns if name not in table.columns]
    for addition in (*new_columns, *sorted(found.additions)):
        yield f"{subject} has {addition}, which mcp-audit did not add."
