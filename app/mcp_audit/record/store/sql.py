"""The few statements that differ between SQLite and PostgreSQL, or that must be fast."""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial, reduce
from operator import iadd
from typing import Any, Literal

import msgspec
from sqlalchemy import (
    ARRAY,
    Column,
    ColumnElement,
    Connection,
    LargeBinary,
    Select,
    Table,
    TableValuedAlias,
    any_,
    cast,
    false,
    func,
    literal,
    select,
)
from sqlalchemy.exc import OperationalError
from sqlalchemy.util import await_

Condition = ColumnElement[bool]
Conflict = Literal["replace", "add", "keep"]

_SHORT_LIST = 200
_ROWS_AT_ONCE = 16


def speed_up_sqlite() -> None:
    """Saves a quarter of an insert. It changes sqlite3 for the whole process, so only our own indexer calls it."""
    # Without an adapter, sqlite3 searches at length for one for each such value.
    sqlite3.register_adapter(bool, int)
    sqlite3.register_adapter(bytes, bytes)
    sqlite3.register_adapter(type(None), {None: None}.get)


def is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"


def among(connection: Connection, column: ColumnElement[Any], values: Collection[Any]) -> Condition:
    """`column IN values`, for any number of texts or numbers."""
    if len(values) <= _SHORT_LIST:
        return column.in_(list(values)) if values else false()
    if is_sqlite(connection):
        return column.in_(select(listed(connection, column, values)))
    return column == any_(literal(list(values), ARRAY(column.type)))


def listed(connection: Connection, column: ColumnElement[Any], values: Collection[Any]) -> TableValuedAlias:
    """A table with a row for each of `values`, which have the type of `column`. Its one column is `value`."""
    if is_sqlite(connection):
        return func.json_each(msgspec.json.encode(list(values)).decode()).table_valued("value")
    return func.unnest(literal(list(values), ARRAY(column.type))).table_valued("value").render_derived()


def byte_length(connection: Connection, text: ColumnElement[str]) -> ColumnElement[int]:
    return func.length(cast(text, LargeBinary)) if is_sqlite(connection) else func.octet_length(text)


def reading_once(
    connection: Connection, text: ColumnElement[str], condition: Callable[[ColumnElement[str]], Condition]
) -> Condition:
    """A condition that mentions a frame's head or payload several times. SQLite would put it together each time."""
    if not is_sqlite(connection):
        return condition(text)
    read = select(text.label("text")).correlate_except(None).subquery()
    return select(condition(read.c.text)).select_from(read).scalar_subquery()


def add_keep_row(driver_connection: Any, info: dict[str, Any]) -> None:
    """Give a new SQLite connection the function that `many_rows` calls."""
    kept = info["kept_rows"] = list[tuple[Any, ...]]()
    driver_connection.create_function("keep_row", -1, lambda *row: kept.append(row))


def many_rows(connection: Connection, query: Select[*tuple[Any, ...]]) -> Sequence[Sequence[Any]]:
    """The rows of a query, as tuples. SQLite's booleans stay 0 and 1, and it keeps an order only with a limit.

    sqlite3 takes two locks for each value of a result, but none for the arguments of a function, so handing each row
    to a function takes a third of the time.
    """
    if is_sqlite(connection):
        kept: list[tuple[Any, ...]] = connection.info["kept_rows"]
        kept.clear()  # A query that was cancelled goes on in its thread for a while.
        try:
            connection.execute(select(func.count(func.keep_row(*query.subquery().c))))
            return kept.copy()
        except OperationalError as error:
            # That gives no reason, such as text that is not UTF-8. The plain query does.
            if "user-defined function" not in str(error.orig):
                raise
        finally:
            kept.clear()
    return connection.execute(query).all()


def ids_of(connection: Connection, column: Column[bytes], values: list[bytes]) -> dict[bytes, int]:
    """The id of each row that has one of the values in a unique column. Call it only in a write transaction."""
    if is_sqlite(connection):
        find = partial(_sqlite3(connection).execute, f"SELECT id FROM {column.table.name} WHERE {column.name} = ?")
        return {value: row[0] for value in values for row in find([value])}
    return dict(connection.execute(select(column, column.table.c.id).where(among(connection, column, values))).all())


def insert(connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """Add rows that are tuples in the order of the table's columns."""
    if not rows:
        return
    if is_sqlite(connection):
        insert_values(connection, table, reduce(iadd, rows, list[Any]()))
    else:
        await_(_driver(connection).copy_records_to_table(table.name, records=rows, columns=table.columns.keys()))


def insert_values(connection: Connection, table: Table, values: list[Any]) -> None:
    """For SQLite. `values` are those of one row after another, and are used up."""
    width = len(table.columns)
    in_groups = len(values) - len(values) % (width * _ROWS_AT_ONCE)
    rest = [values[at : at + width] for at in range(in_groups, len(values), width)]
    if in_groups:
        del values[in_groups:]
        _insert_in_groups(connection, table, values)
    _for_each(connection, _insert("sqlite", table, None), rest)


def _insert_in_groups(connection: Connection, table: Table, values: list[Any]) -> None:
    """Binding values is a third of the work, so a column that is NULL or false in every row is written as a literal."""
    width = len(table.columns)
    terms, rows = ["?"] * width, len(values) // width
    for place in reversed(range(width)):
        first = values[place]
        if (first is None or first is False) and values[place::width].count(first) == rows:
            del values[place::width]
            terms[place], width = "NULL" if first is None else "0", width - 1
    step = width * _ROWS_AT_ONCE
    groups = [values[at : at + step] for at in range(0, len(values), step)]
    _for_each(connection, _insert_group(table, ", ".join(terms)), groups)


@cache
def _insert_group(table: Table, terms: str) -> str:
    # OR FAIL spares SQLite the means to undo one statement. Any failure undoes the whole transaction anyway.
    columns = _names(table.columns)
    return f"INSERT OR FAIL INTO {table.name} ({columns}) VALUES {', '.join([f'({terms})'] * _ROWS_AT_ONCE)}"


def upsert(
    connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]], conflict: Conflict = "replace"
) -> None:
    """Like `insert`. A row whose key exists replaces it, adds its other columns to it, or is dropped."""
    _for_each(connection, _insert(connection.dialect.name, table, conflict), rows)


def command(connection: Connection, statement: str) -> None:
    """Run a statement that has neither parameters nor a result."""
    driver = _driver(connection)
    await_(driver.execute_fetchall(statement) if is_sqlite(connection) else driver.execute(statement))


def _for_each(connection: Connection, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    if rows and is_sqlite(connection):
        _sqlite3(connection).executemany(statement, rows)
    elif rows:
        await_(_driver(connection).executemany(statement, rows))


def _sqlite3(connection: Connection) -> sqlite3.Connection:
    """For use on the caller's thread. That is quicker than a trip to aiosqlite's, and than making SQLAlchemy's rows."""
    if "sqlite3" not in connection.info:
        connection.info["sqlite3"] = await_(_driver(connection).cursor()).connection
    found: sqlite3.Connection = connection.info["sqlite3"]
    return found


def _driver(connection: Connection) -> Any:
    """aiosqlite's or asyncpg's own connection. SQLAlchemy's cursor makes three trips to a thread for its one."""
    return connection.connection.driver_connection


@cache
def _insert(dialect: str, table: Table, conflict: Conflict | None) -> str:
    """Written out, since compiling these with SQLAlchemy takes longer than a command's whole transaction."""
    places = ["?" if dialect == "sqlite" else f"${number + 1}" for number in range(len(table.columns))]
    statement = f"INSERT INTO {table.name} ({_names(table.columns)}) VALUES ({', '.join(places)})"
    if conflict is None:
        return statement
    if conflict == "keep":
        return f"{statement} ON CONFLICT DO NOTHING"
    changes = ", ".join(_change(column, conflict) for column in table.columns if not column.primary_key)
    return f"{statement} ON CONFLICT ({_names(table.primary_key.columns)}) DO UPDATE SET {changes}"


def _change(column: Column[Any], conflict: Conflict) -> str:
    old, new = f'{column.table.name}."{column.name}"', f'excluded."{column.name}"'
    if conflict == "add":  # A counter starts again before it can overflow, which Prometheus reads as a reset.
        new = f"CASE WHEN {old} < {2**62} THEN {old} + {new} ELSE {new} END"
    return f'"{column.name}" = {new}'


def _names(columns: Iterable[Column[Any]]) -> str:
    return ", ".join(f'"{column.name}"' for column in columns)
