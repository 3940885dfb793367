"""HTTP heads as the record keeps them, and MCP's encoding of header values."""

import base64
import binascii


def plain_value(value: bytes) -> bytes | None:
    """An `Mcp-Name` or `Mcp-Param-*` value without its base64 wrapping; None if that is malformed."""
    if not (value.startswith(b"=?base64?") and value.endswith(b"?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True)
    except binascii.Error:
        return None


def split_head(head: str) -> tuple[str, list[tuple[str, str]]]:
    """The first line (`POST /mcp` or `200`) and the headers of a recorded head."""
    start, *lines = head.split("\n")
    return start, [(name, value) for name, _, value in (line.partition(": ") for line in lines)]


def header(head: str, name: str) -> str | None:
    """The first value under a lower-case name in a recorded head."""
    _, found, rest = head.partition(f"\n{name}: ")
    return rest.partition("\n")[0] if found else None
