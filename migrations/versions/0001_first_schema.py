"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

BIG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "audiences",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "baselines",
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("server"),
    )
    op.create_table(
        "blobs",
        sa.Column("id", BIG, autoincrement=False, nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("size", BIG, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("blobs_by_digest", "blobs", ["digest"], unique=True)
    op.create_table(
        "calls",
        sa.Column("id", BIG, autoincrement=False, nullable=False),
        sa.Column("node_id", sa.Integer(), nullable=False),
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("caller", sa.Text()),
        sa.Column("direction", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("rpc_id", sa.Text()),
        sa.Column("started_at", BIG, nullable=False),
        sa.Column("request_bytes", BIG, nullable=False),
        sa.Column("tool", sa.Text()),
        sa.Column("subject", sa.Text()),
        sa.Column("parent_id", BIG),
        sa.Column("trace_id", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("waiting", sa.Text()),
        sa.Column("http_status", sa.Integer()),
        sa.Column("error", sa.Text()),
        sa.Column("duration_us", BIG),
        sa.Column("first_byte_us", BIG),
        sa.Column("response_bytes", BIG, nullable=False),
        sa.Column("end_frame_id", BIG),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("calls_by_caller", "calls", ["caller", "started_at"])
    op.create_index("calls_by_http_status", "calls", ["http_status", "started_at"], **_where("http_status <> 200"))
    op.create_index("calls_by_method", "calls", ["method", "started_at"], **_where("tool IS NULL"))
    op.create_index("calls_by_server", "calls", ["server", "started_at"])
    op.create_index("calls_by_session", "calls", ["session_id", "started_at"])
    op.create_index("calls_by_status", "calls", ["status", "started_at"], **_where("status <> 'ok'"))
    op.create_index("calls_by_time", "calls", ["started_at"])
    op.create_index("calls_by_tool", "calls", ["tool", "started_at"])
    op.create_index("calls_by_trace", "calls", ["trace_id"], **_where("trace_id IS NOT NULL"))
    op.create_index(
        "calls_long", "calls", ["started_at", "id", "duration_us"], **_where("coalesce(duration_us, 250000) >= 250000")
    )
    op.create_table(
        "chain_heads",
        sa.Column("node_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("frame", BIG, nullable=False),
        sa.Column("hash", sa.LargeBinary(), nullable=False),
        sa.Column("signed_at", BIG, nullable=False),
        sa.Column("public_key", sa.LargeBinary(), nullable=False),
        sa.Column("signature", sa.LargeBinary(), nullable=False),
        sa.Column("kept_at", BIG, nullable=False),
        sa.PrimaryKeyConstraint("node_id"),
    )
    op.create_table(
        "chain_links",
        sa.Column("first_frame", BIG, autoincrement=False, nullable=False),
        sa.Column("frames", sa.Integer(), nullable=False),
        sa.Column("node_id", sa.Integer(), nullable=False),
        sa.Column("at", BIG, nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("signed", sa.LargeBinary()),
        sa.Column("amended", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("first_frame"),
    )
    op.create_table(
        "counters",
        sa.Column("node_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.Column("value", BIG, nullable=False),
        sa.PrimaryKeyConstraint("node_id", "metric", "labels"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "findings",
        sa.Column("id", BIG, autoincrement=False, nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("rule", sa.Text(), nullable=False),
        sa.Column("side", sa.Text(), nullable=False),
        sa.Column("tool", sa.Text()),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("before", sa.Text()),
        sa.Column("before_frame_id", BIG),
        sa.Column("after", sa.Text()),
        sa.Column("after_frame_id", BIG),
        sa.Column("accepted_at", BIG),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("findings_by_server", "findings", ["server", "kind"])
    op.create_table(
        "frames",
        sa.Column("id", BIG, autoincrement=False, nullable=False),
        sa.Column("node_id", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.Integer()),
        sa.Column("session_id", sa.Text()),
        sa.Column("exchange_id", BIG),
        sa.Column("at", BIG, nullable=False),
        sa.Column("direction", sa.Text()),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("size", BIG, nullable=False),
        sa.Column("redacted", sa.Boolean(), nullable=False),
        sa.Column("truncated", sa.Boolean(), nullable=False),
        sa.Column("event_id", sa.Text()),
        sa.Column("http_status", sa.Integer()),
        sa.Column("call_id", BIG),
        sa.Column("method", sa.Text()),
        sa.Column("rpc_id", sa.Text()),
        sa.Column("status", sa.Text()),
        sa.Column("blob_id", BIG),
        sa.Column("blob_at", sa.Integer()),
        sa.Column("seal", sa.LargeBinary()),
        sa.Column("head", sa.Text()),
        sa.Column("payload", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("frames_by_blob", "frames", ["blob_id"], **_where("blob_id IS NOT NULL"))
    op.create_index("frames_by_call", "frames", ["call_id"])
    op.create_index(
        "frames_by_kind", "frames", ["kind", "id"], **_where("kind <> 'req' AND kind <> 'resp' AND kind <> 'notif'")
    )
    op.create_index("frames_by_session", "frames", ["session_id", "id"])
    op.create_index("frames_by_time", "frames", ["at"])
    op.create_table(
        "listings",
        sa.Column("frame_id", BIG, autoincrement=False, nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("audience", sa.Text(), nullable=False),
        sa.Column("revision", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("pages", sa.Text()),
        sa.PrimaryKeyConstraint("frame_id"),
    )
    op.create_table(
        "marks",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", BIG, nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "names",
        sa.Column("field", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("field", "name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "nodes",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("indexed_until", BIG),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "occurrences",
        sa.Column("frame_id", BIG, autoincrement=False, nullable=False),
        sa.Column("finding_id", BIG, autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("frame_id", "finding_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("occurrences_by_finding", "occurrences", ["finding_id", "frame_id"])
    op.create_table(
        "open_items",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "rollups",
        sa.Column("detailed", sa.Boolean(), nullable=False),
        sa.Column("span", BIG, autoincrement=False, nullable=False),
        sa.Column("start", BIG, autoincrement=False, nullable=False),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("calls", BIG, nullable=False),
        sa.Column("request_bytes", BIG, nullable=False),
        sa.Column("response_bytes", BIG, nullable=False),
        sa.Column("durations", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("detailed", "span", "start", "tool", "server", "method", "status"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("node_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("segment", BIG, nullable=False),
        sa.Column("position", BIG, nullable=False),
        sa.Column("missed", BIG, nullable=False),
        sa.Column("stopped", sa.Boolean(), nullable=False),
        sa.Column("finished", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "session_notes",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("session_id"),
    )
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("node_id", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("transport", sa.Text(), nullable=False),
        sa.Column("inferred", sa.Boolean(), nullable=False),
        sa.Column("started_at", BIG, nullable=False),
        sa.Column("last_at", BIG, nullable=False),
        sa.Column("caller", sa.Text()),
        sa.Column("identity", sa.Text()),
        sa.Column("address", sa.Text()),
        sa.Column("target", sa.Text()),
        sa.Column("command", sa.Text()),
        sa.Column("cwd", sa.Text()),
        sa.Column("host_pid", BIG),
        sa.Column("filter", sa.Text()),
        sa.Column("replay_of", sa.Text()),
        sa.Column("trace_id", sa.Text()),
        sa.Column("ended_at", BIG),
        sa.Column("calls", BIG, nullable=False),
        sa.Column("errors", BIG, nullable=False),
        sa.Column("protocol_version", sa.Text()),
        sa.Column("client", sa.Text()),
        sa.Column("client_version", sa.Text()),
        sa.Column("server_name", sa.Text()),
        sa.Column("server_version", sa.Text()),
        sa.Column("client_capabilities", sa.Text()),
        sa.Column("server_capabilities", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("sessions_by_caller", "sessions", ["caller", "started_at"])
    op.create_index("sessions_by_client", "sessions", ["client", "started_at"])
    op.create_index("sessions_by_key", "sessions", ["key", "started_at"])
    op.create_index("sessions_by_time", "sessions", ["started_at", "id"])
    op.create_index("sessions_by_trace", "sessions", ["trace_id"], **_where("trace_id IS NOT NULL"))
    op.create_index("sessions_open", "sessions", ["transport", "last_at"], **_where("ended_at IS NULL"))
    op.create_table(
        "tools",
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("definition_bytes", BIG),
        sa.PrimaryKeyConstraint("server", "name"),
        sqlite_with_rowid=False,
    )
