"""Small jobs that keep the database quick."""

from sqlalchemy import Connection

from mcp_audit.store import rollups, sql


def run(connection: Connection) -> None:
    rollups.drop_old_minutes(connection)
    if sql.is_sqlite(connection):  # PostgreSQL gathers its planner's statistics by itself.
        connection.exec_driver_sql("PRAGMA analysis_limit = 1000")
        connection.exec_driver_sql("ANALYZE")
