"""Opens a file, tells its format from its content, and hands it to that format's reader."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from mcp_audit.base.errors import AuditError
from mcp_audit.features.session_files import har, jsonl, mcpsnoop
from mcp_audit.features.session_files.capture import Capture, FileError
from mcp_audit.protocol.messages import pick

_ARCHIVE_START = re.compile(rb'\s*\{\s*"log"')


def read(path: str) -> list[Capture]:
    """All the sessions in a file, or in standard input for `-`. Raises AuditError unless it is whole and has one."""
    source = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise AuditError(f"Could not read {source}: {error.strerror}.") from None
    return parse(source, data)


def parse(source: str, data: bytes) -> list[Capture]:
    if captures := _parse(source, _as_utf8(source, data)):
        return captures
    raise AuditError(f"{source} holds no MCP traffic.")


def _as_utf8(source: str, data: bytes) -> bytes:
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise FileError(source, f"line {line}", f"It is not {error.encoding.upper()} text.") from None


def _parse(source: str, text: bytes) -> list[Capture]:
    if not text.strip():
        raise AuditError(f"{source} is empty.")
    _, first = next(_lines(text), (0, b""))
    if _ARCHIVE_START.match(text) or pick(first, "log")[0]:
        return har.read(source, text)
    read_lines = mcpsnoop.read if all(pick(first, "seq", "ts")) else jsonl.read
    return read_lines(source, _lines(text))


def _lines(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    for number, line in enumerate(text.splitlines(), 1):
        # Files that were joined with `cat` may each have a byte order mark.
        if line := line.removeprefix(b"\xef\xbb\xbf").strip():
            yield number, line
