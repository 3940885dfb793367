"""In SQLite, frames share the text that repeats, and `frames` becomes a view. Stored frames keep their text whole."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

PLAIN_COLUMNS = (
    "id, node_id, run_id, session_id, exchange_id, at, direction, kind, size, redacted, truncated, event_id, "
    "http_status, call_id, method, rpc_id, status, blob_id, blob_at, seal"
)
COLUMNS = f"{PLAIN_COLUMNS}, head, payload"

VIEW = f"""
    CREATE VIEW frames AS SELECT {PLAIN_COLUMNS},
        CASE WHEN template_id IS NULL THEN head ELSE (SELECT head_start || head || head_end
            FROM templates WHERE templates.id = template_id) END AS head,
        CASE WHEN template_id IS NULL THEN payload ELSE (SELECT replace(payload_start, char(1), coalesce(rpc_id, ''))
            || payload || replace(payload_end, char(1), coalesce(rpc_id, ''))
            FROM templates WHERE templates.id = template_id) END AS payload
    FROM frame_rows"""

INSERT = f"INSERT INTO frame_rows ({COLUMNS}) VALUES (NEW.{COLUMNS.replace(', ', ', NEW.')});"

DELETE = """
    DELETE FROM templates WHERE id = (SELECT template_id FROM frame_rows WHERE id = OLD.id)
        AND NOT EXISTS (SELECT 1 FROM frame_rows AS other INDEXED BY frames_by_session
            WHERE other.session_id = OLD.session_id AND other.template_id = templates.id
            AND other.id > OLD.id AND other.id <= templates.last_frame)
        AND NOT EXISTS (SELECT 1 FROM frame_rows AS other INDEXED BY frames_by_session
            WHERE other.session_id = OLD.session_id AND other.template_id = templates.id
            AND other.id >= templates.id AND other.id < OLD.id);
    DELETE FROM frame_rows WHERE id = OLD.id;"""


def upgrade() -> None:
    if op.get_bind().dialect.name != "sqlite":
        return
    op.create_table(
        "templates",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("last_frame", sa.Integer, nullable=False),
        sa.Column("head_start", sa.Text, nullable=False),
        sa.Column("head_end", sa.Text, nullable=False),
        sa.Column("payload_start", sa.Text, nullable=False),
        sa.Column("payload_end", sa.Text, nullable=False),
    )
    for statement in (
        "PRAGMA legacy_alter_table = ON",  # Or a user's own views would follow the table, and miss the shared text.
        "ALTER TABLE frames RENAME TO frame_rows",
        "PRAGMA legacy_alter_table = OFF",
        "ALTER TABLE frame_rows ADD COLUMN template_id INTEGER",
        VIEW,
        f"CREATE TRIGGER frames_insert INSTEAD OF INSERT ON frames BEGIN {INSERT} END",
        f"CREATE TRIGGER frames_delete INSTEAD OF DELETE ON frames BEGIN {DELETE} END",
        f"CREATE TRIGGER frames_update INSTEAD OF UPDATE ON frames BEGIN {DELETE} {INSERT} END",
    ):
        op.get_bind().exec_driver_sql(statement)
