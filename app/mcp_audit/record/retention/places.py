"""Every place in which the record keeps anything, and what `erase` and `redact` do with it.

A test fails for a column, or a file in the state folder, that is not listed here. In SQLite, `frames` is a view, whose
triggers clean the tables behind it.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from sqlalchemy import Column

from mcp_audit.record.store.schema import metadata


class Treatment(Enum):
    NO_TEXT = "A number, time, digest, key or word of ours. It holds no recorded text."
    NAME = "The name of a server, caller, client, method, tool or request. It stays, and is reported if it matches."
    WITH_FRAME = "It comes from one frame, and payload_erasure.py and redaction.py change it with that frame."
    COPIED_TEXT = "Text that was copied from frames. text_copies.py clears or redacts it, with no further code."
    STATE = "Encoded state, or a file, that may quote frames. A function must clean it: see text_copies.STATE_CLEANERS."
    USERS_OWN = "A file that the user writes. It is never changed."


NO_TEXT, NAME, WITH_FRAME, COPIED_TEXT, STATE, USERS_OWN = Treatment

COLUMNS: dict[str, dict[Treatment, str]] = {
    "frames": {
        NO_TEXT: "id node_id run_id session_id exchange_id at direction kind size redacted truncated http_status "
        "call_id status seal",
        NAME: "method rpc_id",
        WITH_FRAME: "head payload blob_id blob_at event_id",
    },
    "blobs": {WITH_FRAME: "id digest size data"},
    "calls": {
        NO_TEXT: "id node_id session_id direction started_at request_bytes parent_id trace_id status waiting "
        "http_status duration_us first_byte_us response_bytes end_frame_id group_set",
        NAME: "server caller method rpc_id tool rule",
        WITH_FRAME: "subject error",
    },
    "sessions": {
        NO_TEXT: "id node_id key transport inferred started_at last_at identity host_pid replay_of trace_id ended_at "
        "calls errors",
        NAME: "server caller address client",
        COPIED_TEXT: "target command cwd filter protocol_version client_version server_name server_version "
        "client_capabilities server_capabilities",
    },
    "findings": {
        NO_TEXT: "id kind rule side before_frame_id after_frame_id accepted_at dismissed",
        NAME: "server tool",
        COPIED_TEXT: "message before after",
    },
    "occurrences": {NO_TEXT: "frame_id finding_id"},
    "listings": {NO_TEXT: "frame_id audience digest pages", NAME: "server revision"},
    "baselines": {NAME: "server", STATE: "value"},
    "audiences": {NO_TEXT: "key", NAME: "value"},
    "session_notes": {NO_TEXT: "session_id", STATE: "value"},
    "open_items": {NO_TEXT: "key", STATE: "value"},
    "group_sets": {NO_TEXT: "id", NAME: "names"},
    "names": {NO_TEXT: "field", NAME: "name"},
    "tools": {NO_TEXT: "definition_bytes", NAME: "server name"},
    "counters": {NO_TEXT: "node_id metric value", NAME: "labels"},
    "rollups": {
        NO_TEXT: "level span start status calls request_bytes response_bytes durations",
        NAME: "tool server method client",
    },
    "secret_kinds": {WITH_FRAME: "frame_id fingerprint kind"},
    "search_blocks": {NO_TEXT: "block parts"},
    "search_bits": {WITH_FRAME: "block part bits"},
    "secret_blocks": {NO_TEXT: "block"},
    "secret_sightings": {
        WITH_FRAME: "block number fingerprint kind place direction server caller node_id run_id first_at last_at frames"
    },
    "approvals": {
        NO_TEXT: "id server_digest caller_digest request_digest status frame_id expires_at holder call_id session_id"
    },
    "set_aside": {NO_TEXT: "frame_id"},
    "marks": {NO_TEXT: "name value"},
    "nodes": {NO_TEXT: "id name indexed_until"},
    "runs": {NO_TEXT: "id node_id name segment position missed stopped finished"},
    "chain_links": {NO_TEXT: "first_frame frames node_id at digest signed amended"},
    "chain_heads": {NO_TEXT: "node_id frame hash signed_at public_key signature kept_at"},
}

FILES: dict[str, Treatment] = {
    "audit.db": STATE,  # With its write-ahead log, by space.rewrite.
    "journal": STATE,  # By journals.scrub.
    "logs": STATE,  # By journals.drop_log_intents.
    "claims": NAME,
    "config.toml": USERS_OWN,
    **dict.fromkeys(("cursors", "advisories", "proxies", "notify", "node.id"), NO_TEXT),
    **dict.fromkeys(("admin.token", "chain.key", "chain.pub", "redaction.key"), NO_TEXT),
}
"""The files and folders at the top of the state folder."""


def columns(treatment: Treatment) -> Iterator[Column[Any]]:
    for table, treatments in COLUMNS.items():
        yield from (metadata.tables[table].c[name] for name in treatments.get(treatment, "").split())
