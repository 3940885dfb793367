"""Adds a level of rollups that tells clients apart, and fills it from the calls."""

from collections import defaultdict

import sqlalchemy as sa
from alembic import op

from mcp_audit.record.store import histogram
from mcp_audit.record.store.migrate import id_windows

revision = "0009"
down_revision = "0008"

BIG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
PER_CLIENT = 2
DAY = 86_400_000_000
ALL_TIME = DAY * 2**25
MOST_BYTES = 2**62

FINISHED_CALLS = sa.text("""
    SELECT c.started_at, coalesce(c.tool, ''), c.server, c.method, c.status, coalesce(s.client, ''),
           c.request_bytes, c.response_bytes, coalesce(c.duration_us, 0)
    FROM calls c LEFT JOIN sessions s ON s.id = c.session_id
    WHERE c.id BETWEEN :first AND :last AND c.status <> 'pending'
""")


def upgrade() -> None:
    op.execute("CREATE TEMPORARY TABLE old_rollups AS SELECT * FROM rollups")
    op.drop_table("rollups")
    rollups = op.create_table(
        "rollups",
        sa.Column("level", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, BIG, primary_key=True, autoincrement=False) for name in ("span", "start")),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("tool", "server", "method", "status", "client")),
        *(sa.Column(name, BIG, nullable=False) for name in ("calls", "request_bytes", "response_bytes")),
        sa.Column("durations", sa.LargeBinary, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute(
        "INSERT INTO rollups SELECT CAST(detailed AS INTEGER), span, start, tool, server, method, status, '', "
        "calls, request_bytes, response_bytes, durations FROM old_rollups"
    )
    op.execute("DROP TABLE old_rollups")
    rows = [
        (PER_CLIENT, *key, calls, *(size if size <= MOST_BYTES else 0 for size in sizes), histogram.pack(durations))
        for key, (calls, *sizes, durations) in totals_per_client().items()
    ]
    op.bulk_insert(rollups, [dict(zip(rollups.c.keys(), row, strict=True)) for row in rows])


def totals_per_client() -> dict[tuple, list[int]]:
    connection, totals = op.get_bind(), defaultdict(lambda: [0, 0, 0, 0])
    for first, last in id_windows(connection, "calls"):
        groups = defaultdict(list)
        for row in connection.execute(FINISHED_CALLS, {"first": first, "last": last}).all():
            groups[row[0] // DAY * DAY, row[1:6]].append(row[6:])
        for (day, names), alike in groups.items():
            sent, received, durations = zip(*alike, strict=True)
            timed = () if names[2] == "subscriptions/listen" else durations
            figures = len(alike), sum(sent), sum(received), histogram.of(timed)
            for key in ((DAY, day, *names), (ALL_TIME, 0, *names)):
                totals[key] = [total + figure for total, figure in zip(totals[key], figures, strict=True)]
    return totals
