"""Shortens and cleans text from the wire for the columns that are indexed and listed."""

import hashlib

import msgspec
from msgspec import Raw

from mcp_audit.protocol.messages import id_text

LONGEST = 200


def clean(text: str, longest: int = LONGEST) -> str:
    """Cut with a mark if too long, and without the NUL that PostgreSQL cannot store. The frame keeps the original."""
    if len(text) > longest:
        text = text[: longest - 1] + "…"
    return text.replace("\0", "\ufffd")


def clean_id(raw: Raw) -> str:
    """An id as bounded JSON text. Long ones stay distinct."""
    if len(text := str(raw, "utf-8", "replace")) <= LONGEST and text.isdecimal():
        return text
    if len(text := id_text(raw)) <= LONGEST:
        return text
    return msgspec.json.encode(f"{text[1:100]}…{digest(text)}").decode()


def tool_key(name: str) -> str:
    """A tool's name in a baseline. Long ones stay distinct."""
    return name if clean(name) == name else f"{clean(name[: LONGEST - 9])}…{digest(name)[:8]}"


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]
