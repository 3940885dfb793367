"""One answer to `tools/list`, read once however often it is repeated."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from mcp_audit.checks.definitions import INSTRUCTIONS, REDACTED, Definition, define
from mcp_audit.checks.schemas import OutputSchema
from mcp_audit.indexer.names import LONGEST, clean, digest
from mcp_audit.protocol.jsontext import UNREADABLE, mend
from mcp_audit.protocol.messages import Implementation, Message, members, part

Fault = tuple[str, str | None, str]
"""A rule, the tool that breaks it, and how."""

_MOST_FAULTS = 50
_CACHED_BYTES = 16 * 2**20


class Page:
    def __init__(self, tools: Raw | bytes) -> None:
        self.definitions: dict[str, Definition] = {}
        self.whole = True
        """False if an entry cannot be read, so that a tool may only seem to be missing."""
        self._faults: list[Fault] = []
        try:
            entries = msgspec.json.decode(mend(bytes(tools)), type=list[Raw])
        except UNREADABLE:
            entries = []
            self._unreadable(tools, "The result of tools/list has no array of tools.")
        for entry in entries:
            if name := part(entry, Implementation).name:
                self._add(name, define(entry, []))
            else:
                self._unreadable(entry, "A listed tool has no name.")

    @cached_property
    def digest(self) -> str:
        return digest(sorted((name, each.digests) for name, each in self.definitions.items()))

    @cached_property
    def outputs(self) -> dict[str, OutputSchema]:
        schemas = {name: (each.fields or {}).get("outputSchema") for name, each in self.definitions.items()}
        return {name: OutputSchema(text) for name, text in schemas.items() if text and REDACTED not in text}

    @cached_property
    def faults(self) -> list[Fault]:
        found = list(self._faults)
        for name, definition in self.definitions.items():
            schema = (definition.fields or {}).get("inputSchema", "")
            found += [(rule, name, message) for rule, message in _schema_faults(schema)]
        return list(dict.fromkeys(found))[:_MOST_FAULTS]

    def _add(self, name: str, definition: Definition) -> None:
        key = key_for(name)
        # A second tool of one name must not hide behind the first, nor hide it.
        if (twin := self.definitions.get(key)) and twin != definition:
            first, definition = sorted((twin, definition), key=lambda each: digest(each.digests))
            self.definitions[key] = first
            key = f"{key[: LONGEST - 20]} (twin {digest(definition.digests)[:8]})"
        self.definitions[key] = definition

    def _unreadable(self, raw: Raw | bytes, message: str) -> None:
        self.whole = False
        if not bytes(raw).startswith(b'"[redacted:'):
            self._faults.append(("tool-definition", None, message))


def key_for(name: str) -> str:
    """A tool's name, fit for a column. Long ones stay distinct."""
    return name if clean(name) == name else f"{clean(name, LONGEST - 9)}…{digest(name)[:8]}"


def instructions(text: str | None) -> dict[str, Definition]:
    return {INSTRUCTIONS: define(msgspec.json.encode({"instructions": text or None}), [])}


class Pages:
    def __init__(self) -> None:
        self._known: dict[int | bytes, Page] = {}
        self._size = 0

    def read(self, message: Message, blob_id: int | None = None) -> Page:
        tools = message.result.tools
        if (page := self._known.get(key := blob_id or bytes(tools))) is None:
            if self._size > _CACHED_BYTES:
                self._known, self._size = {}, 0
            page = self._known[key] = Page(tools)
            self._size += len(tools) + 1024
        return page


def _schema_faults(schema: str) -> Iterator[tuple[str, str]]:
    kind = bytes(members(schema.encode()).get("type", b"")).decode()
    if kind != '"object"' and f'"{REDACTED}"' not in (schema, kind):
        yield "tool-definition", 'Its inputSchema is missing, or its type is not "object".'
    if '"x-mcp-header"' not in schema or REDACTED in schema:
        return
    seen = set[str]()
    for name, kind in _header_annotations(schema):
        if not isinstance(name, str) or not name:
            yield "header-annotation", "An x-mcp-header is empty, or not a string."
            continue
        if name.lower() in seen:
            yield "header-annotation", "Two properties have the same x-mcp-header."
        if kind in ("number", "object", "array"):
            yield "header-annotation", f"An x-mcp-header stands on a property of type {kind}."
        seen.add(name.lower())


def _header_annotations(schema: str) -> Iterator[tuple[Any, Any]]:
    try:
        waiting = [msgspec.json.decode(schema)]
    except UNREADABLE:
        return
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            if "x-mcp-header" in node:
                yield node["x-mcp-header"], node.get("type")
            if isinstance(properties := node.get("properties"), dict):
                waiting += properties.values()
