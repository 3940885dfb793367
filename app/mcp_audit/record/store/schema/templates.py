"""In SQLite, `frames` is a view that joins each frame's own text to the text that it shares with others.

The view can be read and changed like the table that PostgreSQL has. Only the indexer writes to the tables behind it.
A change to these statements needs a new migration.
"""

from functools import cache
from typing import Final

from sqlalchemy import Column, Connection, Integer, MetaData, Table, Text
from sqlalchemy.schema import CreateTable

from mcp_audit.record.store.schema.traffic import frames

RPC_ID: Final = "\x01"
"""Stands for the frame's `rpc_id` in the payload of a template."""
TEMPLATE_TEXTS: Final = ("head_start", "head_end", "payload_start", "payload_end")

sqlite_metadata = MetaData()

templates = Table(
    "templates",
    sqlite_metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # The first frame that uses it.
    Column("last_frame", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in TEMPLATE_TEXTS),
)

frame_rows = frames.to_metadata(sqlite_metadata, name="frame_rows")
frame_rows.append_column(Column("template_id", Integer))


def install(connection: Connection) -> None:
    """Turn the table `frames` into the view. No row is copied."""
    templates.create(connection)
    for statement in (
        "PRAGMA legacy_alter_table = ON",  # Or a user's own views would follow the table, and miss the shared text.
        "ALTER TABLE frames RENAME TO frame_rows",
        "PRAGMA legacy_alter_table = OFF",
        "ALTER TABLE frame_rows ADD COLUMN template_id INTEGER",
        *view_and_triggers().values(),
    ):
        connection.exec_driver_sql(statement)


def view_and_triggers() -> dict[tuple[str, str], str]:
    """The statement that creates each, by its kind and name."""
    return {("view", "frames"): _view(), **_triggers()}


def is_view_unchanged(connection: Connection) -> bool:
    """Whether the view is as `install` made it. So must `templates` be: a new column could hide one of a frame's."""
    found = connection.exec_driver_sql("SELECT sql FROM sqlite_master WHERE name IN ('frames', 'templates')").scalars()
    return sorted(str(statement).encode().split() for statement in found) == _installed_words()


@cache
def _installed_words() -> list[list[bytes]]:
    """As bytes, which split only where SQLite sees a space too."""
    return [statement.encode().split() for statement in (str(CreateTable(templates)), _view())]


def _view() -> str:
    def whole(column: str, start: str, end: str) -> str:
        joined = f"SELECT {start} || {column} || {end} FROM templates WHERE templates.id = template_id"
        return f"CASE WHEN template_id IS NULL THEN {column} ELSE ({joined}) END AS {column}"

    start, end = (
        f"replace({column}, char({ord(RPC_ID)}), coalesce(rpc_id, ''))" for column in ("payload_start", "payload_end")
    )
    changed = {"head": whole("head", "head_start", "head_end"), "payload": whole("payload", start, end)}
    columns = ", ".join(changed.get(column.name, column.name) for column in frames.columns)
    return f"CREATE VIEW frames AS SELECT {columns} FROM frame_rows"


def _triggers() -> dict[tuple[str, str], str]:
    """A frame that is written through the view keeps its text whole. A template goes with its last frame."""
    names = frames.columns.keys()
    insert = f"INSERT INTO frame_rows ({', '.join(names)}) VALUES ({', '.join(f'NEW.{name}' for name in names)});"
    other_user = (
        "SELECT 1 FROM frame_rows AS other INDEXED BY frames_by_session "
        "WHERE other.session_id = OLD.session_id AND other.template_id = templates.id"
    )
    # Frames are deleted in rising order, so looking forward first finds another user at once.
    delete = f"""
        DELETE FROM templates WHERE id = (SELECT template_id FROM frame_rows WHERE id = OLD.id)
            AND NOT EXISTS ({other_user} AND other.id > OLD.id AND other.id <= templates.last_frame)
            AND NOT EXISTS ({other_user} AND other.id >= templates.id AND other.id < OLD.id);
        DELETE FROM frame_rows WHERE id = OLD.id;"""
    return {
        ("trigger", name): f"CREATE TRIGGER {name} INSTEAD OF {action} ON frames BEGIN {body} END"
        for name, action, body in (
            ("frames_insert", "INSERT", insert),
            ("frames_delete", "DELETE", delete),
            ("frames_update", "UPDATE", f"{delete} {insert}"),
        )
    }
