"""Plain-text search in payloads, whatever their letter case and JSON escapes."""

import re
from collections.abc import Iterator
from functools import cached_property

import msgspec

from mcp_audit.filters.pattern import Pattern
from mcp_audit.protocol.jsontext import ESCAPE_LEVELS, unescape
from mcp_audit.protocol.messages import members

_WORTH_RE2 = 4096
"""RE2 is several times faster for each byte, and much slower to call."""
_PLAIN_RUN = re.compile(r"[ !#-.0-\[\]-~]+")
"""Printable ASCII but for quotes and slashes, which JSON may escape."""
_ENVELOPE = ("jsonrpc", "id", "method", "params", "result", "error")
_PROTOCOL_NAME = re.compile(r"_meta|(?:io\.modelcontextprotocol/)?[a-z][a-zA-Z-]*")
_ROUTINE_META = ("/protocolVersion", "/clientInfo", "/serverInfo", "traceparent")
_ROUTINE = re.compile(
    r"(?:accept|content|sec|access-control)(?:-.*)?|host|origin|user-agent|connection|keep-alive|date|server|vary"
    r"|cache-control|transfer-encoding|traceparent|x-accel-buffering|mcp-(?:protocol-version|method)"
)
_SPACED = r"[^\W\u2e80-\ud7af]|\*"
_NOT_VALUES = {"params": ("_meta", "name", "progressToken"), "result": ("_meta", "resultType"), "error": ("code",)}
_BASE64 = rb"(?:[A-Za-z0-9+/=]++|\\/|\\u00(?:2[bB]|3[dD]))*+"
_DATA_URL = re.compile(rb";base64,%b" % _BASE64)
_MEDIA = re.compile(rb'"(?:data|blob)"\s*:\s*"%b"|%b' % (_BASE64, _DATA_URL.pattern))
_FIELD_NAME = re.compile(r"[A-Za-z_-]+")
_KEY = r'"[\w.$-]{1,200}\\*"\s*:'
_LABELS = (
    r'"(?:type|role|mimeType)\\*"\s*:\s*\\*"[\w/+.-]{1,100}\\*"'
    r'|"(?:required|audience)\\*"\s*:\s*\[[\w\s,"\\-]{0,2000}\]'
)
"""Members whose values are the vocabulary of MCP or of JSON Schema."""
ESCAPED_ASCII = r"\\u00[2-7]"
"""JSON may escape any letter. A payload with such an escape may hold the text without holding any of its clues."""


class Needle:
    """One text to look for."""

    def __init__(self, pattern: Pattern) -> None:
        import re2  # A command that searches for no text starts sooner without it.

        self.text = str(pattern)
        self.pieces = pattern.pieces
        self._pattern = Pattern(("", *pattern.folded().pieces, ""))
        self.clues = _clues(pattern.pieces)
        """Substrings for a quick first check: a matching payload holds one of them, in any ASCII letter case."""
        self._lowered = [clue.encode().lower() for clue in self.clues]
        options = re2.Options()
        options.encoding, options.case_sensitive, options.literal = re2.Options.Encoding.LATIN1, False, True
        self._searches = [re2.compile(clue.encode(), options).search for clue in self.clues]
        self._searches.append(re2.compile(ESCAPED_ASCII.encode()).search)

    def in_name(self, name: str) -> bool:
        return self._pattern.matches(name.casefold())

    def may_be_in(self, payload: bytes) -> bool:
        if len(payload) < _WORTH_RE2 and b"\\u00" not in payload:
            return any(map(payload.lower().__contains__, self._lowered))
        return any(search(payload) for search in self._searches)

    def in_payload(self, payload: bytes) -> bool:
        return self.may_be_in(payload) and any(map(self.in_text, self._parts(payload)))

    def locate(self, payload: bytes) -> tuple[str, int, int] | None:
        """The part of the payload that holds the text, without its escapes, and the match's start and end in it."""
        for part in filter(self.in_text, self._parts(payload)) if self.may_be_in(payload) else ():
            for _ in range(ESCAPE_LEVELS):
                part = unescape(part)
                if found := self.regex.search(text := part.decode(errors="replace")):
                    return text, *found.span()
        return None

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """For the longest piece between wildcards."""
        return re.compile(re.escape(max(self.pieces, key=len)), re.IGNORECASE)

    def _parts(self, payload: bytes) -> Iterator[bytes]:
        return _searchable(payload)

    def in_metadata(self, payload: bytes) -> bool:
        """Whether the text is in the parts of a message that `in_payload` skips."""
        return self.may_be_in(payload) and any(self.in_text(text) for text in _metadata(payload))

    def in_head(self, head: str) -> bool:
        """Whether the text is in an HTTP head's query, or in a header that does not come with every message."""
        start, *lines = head.split("\n")
        values = [value for name, _, value in (line.partition(": ") for line in lines) if not _ROUTINE.fullmatch(name)]
        return any(self.in_name(value) for value in (start.partition("?")[2], *values))

    def in_text(self, text: bytes) -> bool:
        for _ in range(ESCAPE_LEVELS):
            plain = unescape(text)
            if self.in_name(plain.decode(errors="replace")):
                return True
            if plain == text:
                break
            text = plain
        return False


class WordNeedle(Needle):
    """Finds its text only as a whole word, number or address: `1042` not in `10421`, `0.1042` or `a-1042`."""

    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        text = r"\w*".join(map(re.escape, pattern.pieces))
        # Scripts without spaces have no word boundaries.
        before = r"(?<![^\W\u2e80-\ud7af])(?<!\w[.@+-])" if re.match(_SPACED, self.text) else ""
        after = r"(?![^\W\u2e80-\ud7af])(?![.@+-]\w)" if re.match(_SPACED, self.text[::-1]) else ""
        self.regex = re.compile(before + text + after, re.IGNORECASE)

    def in_name(self, name: str) -> bool:
        return self.regex.search(name) is not None


class ValueNeedle(WordNeedle):
    """For `word:`. Finds a whole word in arguments, results and errors, but not in base64 media."""

    def _parts(self, payload: bytes) -> Iterator[bytes]:
        return _values(payload)


class MentionNeedle(ValueNeedle):
    """For a person's name. It passes over the structure of a message, where a name such as `text` means nobody."""

    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        structure = [_LABELS]
        if _FIELD_NAME.fullmatch(self.text):  # A key such as an e-mail address does mean the person.
            structure.append(_KEY)
        self._structure = re.compile("|".join(structure))

    def in_name(self, name: str) -> bool:
        return super().in_name(name) and super().in_name(self._structure.sub(" ", name))

    def in_head(self, head: str) -> bool:
        return super().in_head(re.sub(r"\nmcp-name: .*", "", head))

    def _parts(self, payload: bytes) -> Iterator[bytes]:
        message = members(payload)
        has_fields = any(members(message[name]) for name in _NOT_VALUES if name in message)
        return _values(payload) if has_fields else _searchable(payload)


def _values(payload: bytes) -> Iterator[bytes]:
    message = members(payload)
    for name, skipped in _NOT_VALUES.items():
        for field, value in members(message.get(name, b"")).items():
            if field not in skipped:
                text = bytes(value)
                yield from (_MEDIA if b"mimeType" in text else _DATA_URL).split(text)


def _searchable(payload: bytes) -> Iterator[bytes]:
    """What was asked and answered, without the envelope that all messages share."""
    message = members(payload)
    bodies = [message[name] for name in ("params", "result", "error") if name in message]
    if not bodies and "method" not in message:
        yield payload.replace(b"\\", b"\\\\") if not message else payload  # Outside JSON, a backslash is itself.
    for body in bodies:
        fields = members(body)
        if not fields:
            yield bytes(body)
        yield from (bytes(value) for name, value in fields.items() if name not in ("_meta", "resultType"))


def _metadata(payload: bytes) -> Iterator[bytes]:
    """`_meta`, and members that the protocol does not define. Its own names, versions and trace ids are left out."""
    message = members(payload)
    bodies = [members(message[name]) for name in ("params", "result", "error") if name in message]
    metas = [members(body["_meta"]) for body in bodies if "_meta" in body]
    for fields in (message, *bodies, *metas):
        yield from (name.encode() for name in fields if not _PROTOCOL_NAME.fullmatch(name))
    yield from (bytes(value) for name, value in message.items() if name not in _ENVELOPE)
    yield from (bytes(value) for meta in metas for name, value in meta.items() if not name.endswith(_ROUTINE_META))


def _clues(pieces: tuple[str, ...]) -> tuple[str, ...]:
    run = max((run for piece in pieces for run in _PLAIN_RUN.findall(piece)), key=len, default="")
    foreign = next((character for character in "".join(pieces) if character > "\x7f"), None)
    if foreign is None or len(run) >= 4:
        return (run,)
    cases = {foreign, foreign.lower(), foreign.upper(), foreign.casefold(), f"a{foreign.upper()}".lower()[1:]}
    escaped = {f"\\u{case.encode('utf-16-be', 'replace')[:2].hex()}" for case in cases}
    return tuple(sorted(cases | escaped))


def rpc_id_name(rpc_id: str) -> str:
    """A JSON-RPC id as people type it: without the quotes of its JSON text."""
    return msgspec.json.decode(rpc_id, type=str) if rpc_id[:1] == rpc_id[-1:] == '"' else rpc_id
