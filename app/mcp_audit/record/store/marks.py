"""Named numbers that are kept beside the record, such as the id of its newest frame."""

from sqlalchemy import Connection, select

from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import marks


def mark(connection: Connection, name: str) -> int:
    """0 if it is not set."""
    value = connection.scalar(select(marks.c.value).where(marks.c.name == name))
    return value if isinstance(value, int) else 0


def set_mark(connection: Connection, name: str, value: int) -> None:
    sql.upsert(connection, marks, [(name, value)])
