"""Tells a value that a server issues anew on each run from one that changed because the server did."""

import re
from collections.abc import Iterable
from typing import Final

from mcp_audit.features.replay import words
from mcp_audit.features.replay.recording import RecordedCall, object_at
from mcp_audit.features.replay.words import UUID, Place
from mcp_audit.relay.redaction.redactor import MARKER

_PLACEHOLDER: Final = re.compile(
    r"(?<![A-Za-z0-9])(?:(?i:undefined|null|none|unknown|invalid|error|true|false|object)|NaN|nan|nil)(?![A-Za-z0-9])"
)
_NO_ID: Final = re.compile(r"-\d{1,3}|(?:[A-Za-z]{1,12}[_-])?0[0-]*")
"""Zero, or a negative error code."""
_INTEGER: Final = re.compile(r"-?\d+")
_PREFIX: Final = re.compile(r"[A-Za-z]{1,12}[_-]|")
_HASH: Final = re.compile(r"(?i:(?:sha\d+|md5)[:-].*|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128})")
_NAME_BASED_UUID: Final = re.compile(r"(?i:[0-9a-f]{8}-[0-9a-f]{4}-[35][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12})")
_DIGEST_NAME: Final = re.compile(r"sha|md|crc|blake|hash(?:es)?|(?:digest|checksum|fingerprint)s?")
_CURSOR_NAME: Final = re.compile(r"cursor|token|handle|next|after|offset|session|snapshot")
_LOOKUP_NAME: Final = re.compile(
    r"(?:find|search|lookup|get|fetch|query)\w*|list|read|show|describe|resolve|view|top|latest|current|whoami"
)


def is_broken(old: str, new: str) -> bool:
    """Whether one of them is what a program writes when it has no value. Only the first id of a kind may be zero."""
    return bool(_NO_ID.fullmatch(new)) or _PLACEHOLDER.findall(old) != _PLACEHOLDER.findall(new)


def is_digest(value: str, place: Place) -> bool:
    """Whether it is computed from data, so that it changes only when the data does."""
    return is_name_based(value) or _is_named(place.name, _DIGEST_NAME)


def is_name_based(value: str) -> bool:
    """Whether it holds a UUID of version 3 or 5, which is a hash."""
    return _NAME_BASED_UUID.search(value) is not None


def doubt(old: str, new: str, source: Place, use: Place, is_lookup: bool) -> str | None:
    """Why `new` may be a change, and no fresh `old`. `use` is the place where the client sends it."""
    if MARKER.match(old):
        return None
    is_unnamed_hash = _HASH.fullmatch(old) and not (source.is_id or use.is_id)
    if is_digest(old, source) or is_digest(new, use) or is_unnamed_hash:
        return "looks like a digest"
    if not _have_one_form(old, new):
        return "has another form"
    is_cursor = any(_is_named(place.name, _CURSOR_NAME) for place in (source, use))
    if is_lookup and not is_cursor and not (words.looks_random(old) or words.looks_random(new)):
        return "comes from a lookup, which may have found another record"
    return None


def read_only_tools(calls: Iterable[RecordedCall]) -> set[str]:
    """Those that the server marked so in a list among these calls."""
    pages = (object_at(each.answer(), "result").get("tools") for each in calls if each.call.method == "tools/list")
    tools = (tool for page in pages if isinstance(page, list) for tool in page)
    return {str(tool.get("name")) for tool in tools if object_at(tool, "annotations").get("readOnlyHint") is True}


def is_lookup(method: str, tool: str) -> bool:
    return method.startswith("resources/") or (_is_named(tool, _LOOKUP_NAME) and not words.creates(tool))


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, words.parts_of(name)))


def _have_one_form(old: str, new: str) -> bool:
    old, new = (UUID.sub(lambda found: "\0" if "-" in found[0] else found[0], each) for each in (old, new))
    if old.count("\0") != new.count("\0"):
        return False
    if re.sub(r"\d+", "0", old) == re.sub(r"\d+", "0", new):
        return True
    if _INTEGER.fullmatch(old) or _INTEGER.fullmatch(new):  # Random letters and digits can be all digits.
        return len(old) == len(new) and (old + new).isalnum()
    return abs(len(old) - len(new)) <= max(2, len(old) // 4) and _keep_prefix(old, new)


def _keep_prefix(old: str, new: str) -> bool:
    """Base64 can begin with what looks like `ord_` by chance, but it has both cases."""
    prefixes = [found[0] if (found := _PREFIX.match(each)) else "" for each in (old, new)]
    is_base64 = len(old) == len(new) and any(each.lower() != each != each.upper() for each in (old, new))
    return prefixes[0] == prefixes[1] or (is_base64 and not all(each.islower() and len(each) > 3 for each in prefixes))
