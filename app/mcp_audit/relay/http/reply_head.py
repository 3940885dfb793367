"""What the head of a server's reply says, and which of its fields go on to the client."""

from msgspec import Struct

from mcp_audit.protocol.layouts import AnyFields, LaidOutFields, Layout
from mcp_audit.relay.http.headers import HOP_BY_HOP, ORDINARY_CONNECTION, Fields, connection_options, joined
from mcp_audit.relay.redaction.redactor import session_fingerprint


class ReplyHead(Struct, frozen=True, gc=False):
    issued: str | None
    """The fingerprint of the session that it names."""
    is_stream: bool
    encodings: bytes
    has_urls: bool
    """Whether a field may hold a URL that leads around the proxy."""


def read(fields: AnyFields) -> tuple[ReplyHead, AnyFields]:
    """Also gives the fields for the client."""
    if not isinstance(fields, LaidOutFields):
        return _read(fields)
    layout = fields.layout
    if layout.derived is None:
        head, forwarded = _read(layout.fields)
        layout.derived = head, Layout(forwarded)
    head, forwarded_layout = layout.derived
    return head, fields.forwarded(forwarded_layout)


def _read(fields: Fields) -> tuple[ReplyHead, Fields]:
    named, dropped = dict(fields), HOP_BY_HOP
    head = ReplyHead(
        issued=session_fingerprint(named[b"mcp-session-id"]) if b"mcp-session-id" in named else None,
        is_stream=named.get(b"content-type", b"")[:17].lower() == b"text/event-stream",
        encodings=joined(fields, b"content-encoding")
        if named.get(b"content-encoding", b"identity") != b"identity"
        else b"",
        has_urls=b"location" in named or b"www-authenticate" in named,
    )
    if named.get(b"connection") not in ORDINARY_CONNECTION:
        dropped = dropped | connection_options(fields)
    if b"transfer-encoding" in named:  # Chunked encoding takes precedence over a stated length.
        dropped = dropped | {b"content-length"}
    forwarded = [field for field in fields if field[0] not in dropped]
    if head.is_stream and b"x-accel-buffering" not in named:
        forwarded.append((b"x-accel-buffering", b"no"))
    return head, forwarded
