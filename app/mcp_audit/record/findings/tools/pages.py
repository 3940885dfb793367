"""One answer to `tools/list`, read once however often it is repeated."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import msgspec
from msgspec import Raw

from mcp_audit.protocol.jsontext import STRING, UNREADABLE, has_non_finite, readable, replace_lone_surrogates
from mcp_audit.protocol.messages import Implementation, Message, SalvagedMessage, parse, part
from mcp_audit.protocol.pairing.names import LONGEST, digest, tool_key
from mcp_audit.record.findings import limits
from mcp_audit.record.findings.rules import header_annotations
from mcp_audit.record.findings.rules.base import UncheckedError
from mcp_audit.record.findings.rules.result_types import StatelessTool, Tool
from mcp_audit.record.findings.rules.results import type_fault
from mcp_audit.record.findings.tools import lint
from mcp_audit.relay.policy.definitions import INSTRUCTIONS, Definition, define

ToolFault = tuple[str, str | None, str]
"""A rule, the tool that breaks it, and how."""

_STRING_OR_NON_FINITE = re.compile(STRING + rb"|(NaN|-?Infinity)")
_MOST_FAULTS = 200
_MOST_PLACES = 20
_CACHED_BYTES = 32 * 2**20
_DECODE_TOOL = {False: msgspec.json.Decoder(Tool).decode, True: msgspec.json.Decoder(StatelessTool).decode}


class ToolPage:
    def __init__(self, tools: Raw | bytes) -> None:
        self.definitions: dict[str, Definition] = {}
        self.whole = True
        """False if an entry cannot be read, so that a tool may only seem to be missing."""
        self.unchecked: str | None = None
        """The limit that kept it from being read."""
        self._duplicates: set[str] = set()
        self._entry_faults: set[str] = set()
        self._type_faults: dict[tuple[str, bool], str] = {}
        """By tool, and by whether the revision is the stateless one."""
        self._faults: dict[bool, list[ToolFault]] = {}
        try:
            for entry in self._entries(tools):
                if name := part(entry, Implementation).name:
                    self._check_types(self._add(name, define(entry, [])), bytes(entry))
                else:
                    self._unreadable(entry, "A listed tool has no name.")
        except UncheckedError as limit:
            self.whole, self.unchecked = False, str(limit)

    @cached_property
    def digest(self) -> str:
        return digest(sorted((name, each.digests) for name, each in self.definitions.items()))

    @cached_property
    def outputs(self) -> dict[str, str]:
        """The text of each output schema."""
        schemas = {name: (each.fields or {}).get("outputSchema") for name, each in self.definitions.items()}
        return {name: _finite(text) for name, text in schemas.items() if text}

    @cached_property
    def advice(self) -> dict[ToolFault, list[str]]:
        """The lint findings, each with the places in the definition that cause it."""
        found: dict[ToolFault, list[str]] = {}
        for key, definition in self.definitions.items():
            for rule, message, place in [lint.DUPLICATE] * (key in self._duplicates) + _advice_for(definition):
                places = found.setdefault((rule, key, message), [])
                if place and len(places) < _MOST_PLACES and place not in places:
                    places.append(place)
        return found

    @cached_property
    def lint(self) -> list[ToolFault]:
        """The first of the lint findings, and one for each rule that only later tools break."""
        first = list(islice(self.advice, _MOST_FAULTS))
        rules = {rule for rule, _, _ in first}
        return first + list({each[0]: each for each in self.advice if each[0] not in rules}.values())

    def faults(self, stateless: bool) -> list[ToolFault]:
        if stateless not in self._faults:
            self._faults[stateless] = list(islice(self._find_faults(stateless), _MOST_FAULTS))
        return self._faults[stateless]

    def _find_faults(self, stateless: bool) -> Iterator[ToolFault]:
        yield from (("tool-definition", None, message) for message in sorted(self._entry_faults))
        for name, definition in self.definitions.items():
            if fault := self._type_faults.get((name, stateless)):
                yield "tool-definition", name, f"Its {fault}."
            for message in dict.fromkeys(header_annotations.faults((definition.fields or {}).get("inputSchema", ""))):
                yield "header-annotation", name, message

    def _entries(self, raw: Raw | bytes) -> list[Raw]:
        if len(raw) > limits.LARGEST_LIST:
            raise UncheckedError(f"A list has more than {limits.LARGEST_LIST >> 20} MiB.")
        if limits.has_too_many_values(tools := bytes(raw)):
            raise UncheckedError(f"A page of tools has more than {limits.MOST_VALUES:,} values.")
        try:
            entries = msgspec.json.decode(replace_lone_surrogates(tools), type=list[Raw])
        except UNREADABLE:
            self._unreadable(tools, "The result of tools/list has no array of tools.")
            return []
        if len(entries) > limits.MOST_TOOLS:
            raise UncheckedError(f"A list has more than {limits.MOST_TOOLS:,} tools.")
        return entries

    def _add(self, name: str, definition: Definition) -> str:
        """Gives the key of the tool."""
        if len(definition.digests) > limits.MOST_FIELDS:
            raise UncheckedError(f"A tool has more than {limits.MOST_FIELDS} fields.")
        key = tool_key(name)
        if key in self.definitions:
            self._duplicates.add(key)
        # A second tool of one name must not hide behind the first, nor hide it.
        if (duplicate := self.definitions.get(key)) and duplicate != definition:
            first, definition = sorted((duplicate, definition), key=lambda each: digest(each.digests))
            self.definitions[key] = first
            key = f"{key[: LONGEST - 20]} (twin {digest(definition.digests)[:8]})"
        self.definitions[key] = definition
        return tool_key(name)

    def _check_types(self, key: str, entry: bytes) -> None:
        for stateless, decode in _DECODE_TOOL.items():
            if fault := type_fault(decode, entry):
                self._type_faults[key, stateless] = fault

    def _unreadable(self, raw: Raw | bytes, message: str) -> None:
        self.whole = False
        if not bytes(raw).startswith(b'"[redacted:'):
            self._entry_faults.add(message)


def _advice_for(definition: Definition) -> list[lint.Advice]:
    texts = definition.fields or {}
    try:
        fields = json.loads(definition.text or "{}")
    except (ValueError, RecursionError):
        return []  # `tool-definition` or `check-failed` reports it.
    size = sum(len(texts.get(name, "").encode(errors="replace")) for name in ("description", "inputSchema"))
    return list(lint.advice_for(fields, size))


def _quote_non_finite(data: bytes) -> bytes:
    """`NaN` becomes `"<NaN>"`, which is JSON, and which no diff or baseline confuses with a number."""
    return _STRING_OR_NON_FINITE.sub(lambda found: b'"<%b>"' % found[1] if found[1] else found[0], data)


def _finite(schema: str) -> str:
    """The validator needs numbers in place of what `_quote_non_finite` wrote."""
    return readable(re.sub(rb'(?<=:)"<(NaN|-?Infinity)>"', rb"\1", schema.encode())).decode()


def instructions(text: str | None) -> dict[str, Definition]:
    return {INSTRUCTIONS: define(msgspec.json.encode({"instructions": text or None}), [])}


class PageCache:
    """Pages by their content and by their frame, up to a total size."""

    def __init__(self) -> None:
        self.by_frame: dict[int, ToolPage] = {}
        self._by_content: dict[int | str, ToolPage] = {}
        self._size = 0

    def read(self, message: Message, data: bytes, frame_id: int, blob_id: int | None = None) -> ToolPage:
        """`data` is the text that `message` was parsed from."""
        tools: Raw | bytes = message.result.tools
        if isinstance(message, SalvagedMessage) and has_non_finite(data):
            tools = (parse(_quote_non_finite(data)) or message).result.tools
        if self._size > _CACHED_BYTES:
            self.by_frame, self._by_content, self._size = {}, {}, 0
        if (page := self._by_content.get(key := blob_id or digest(bytes(tools)))) is None:
            page = self._by_content[key] = ToolPage(tools)
            self._size += 1024 + sum(500 + each.size + 300 * len(each.digests) for each in page.definitions.values())
        self.by_frame[frame_id] = page
        self._size += 1024
        return page
