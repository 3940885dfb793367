"""In SQLite, frames share the text that repeats, and `frames` becomes a view. Stored frames keep their text whole."""

from alembic import op

from mcp_audit.record.store.schema.templates import install

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    if op.get_bind().dialect.name == "sqlite":
        install(op.get_bind())
