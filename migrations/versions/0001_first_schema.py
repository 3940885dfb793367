"""The first schema."""

from alembic import op

from mcp_audit.store.schema import metadata

revision = "0001"
down_revision = None


def upgrade() -> None:
    metadata.create_all(op.get_bind())
