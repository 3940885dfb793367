"""What the indexer keeps beside the record: where it stands, and running totals."""

from sqlalchemy import Boolean, Column, Integer, LargeBinary, Table, Text

from mcp_audit.record.store.schema.base import Big, metadata

marks = Table(
    "marks",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Big, nullable=False),
)

nodes = Table(
    "nodes",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("name", Text, nullable=False, unique=True),
    Column("indexed_until", Big),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("node_id", Integer, nullable=False),
    Column("name", Text, nullable=False, unique=True),
    Column("segment", Big, nullable=False),
    Column("position", Big, nullable=False),
    Column("missed", Big, nullable=False),
    Column("stopped", Boolean, nullable=False),
    Column("finished", Boolean, nullable=False),
)

open_items = Table(
    "open_items",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", LargeBinary, nullable=False),
)

set_aside = Table(
    "set_aside",
    metadata,
    Column("frame_id", Big, primary_key=True, autoincrement=False),
)

names = Table(
    "names",
    metadata,
    Column("field", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    sqlite_with_rowid=False,
)

tools = Table(
    "tools",
    metadata,
    Column("server", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("definition_bytes", Big),
    sqlite_with_rowid=False,
)

counters = Table(
    "counters",
    metadata,
    Column("node_id", Integer, primary_key=True, autoincrement=False),
    Column("metric", Text, primary_key=True),
    Column("labels", Text, primary_key=True),
    Column("value", Big, nullable=False),
    sqlite_with_rowid=False,
)

rollups = Table(
    "rollups",
    metadata,
    Column("level", Integer, primary_key=True, autoincrement=False),
    Column("span", Big, primary_key=True, autoincrement=False),
    Column("start", Big, primary_key=True, autoincrement=False),
    Column("tool", Text, primary_key=True),
    Column("server", Text, primary_key=True),
    Column("method", Text, primary_key=True),
    Column("status", Text, primary_key=True),
    Column("client", Text, primary_key=True),
    Column("calls", Big, nullable=False),
    Column("request_bytes", Big, nullable=False),
    Column("response_bytes", Big, nullable=False),
    Column("durations", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)
