"""What the formats need to know about a frame's payload."""

from mcp_audit.base.text import printable
from mcp_audit.protocol.constants import MESSAGE_KINDS
from mcp_audit.record.store.views import NULL, Frame


def is_whole(frame: Frame) -> bool:
    """Whether the frame holds a JSON-RPC message that was neither cut nor erased."""
    return frame.kind in MESSAGE_KINDS and not frame.truncated and frame.payload != NULL


def as_text(frame: Frame) -> str:
    """The payload as it passed."""
    return frame.as_sent().decode()


def for_terminal(output: bytes) -> bytes:
    """The escapes that `printable` writes are JSON's too. No format lets a recorded carriage return through."""
    return printable(output.decode(), keep="\r\n\t").encode()
