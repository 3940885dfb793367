"""Redacts text in the forms in which the record keeps it, including what version 0.1.0 redacted only in part."""

import re
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from mcp_audit.base.settings import Settings
from mcp_audit.base.settings.schema import Omit
from mcp_audit.protocol.events import Kinds
from mcp_audit.record.search.fingerprints import marker
from mcp_audit.relay.redaction.redactor import MARKED_VALUE, MARKER, Redactor

_MARKER = re.compile(MARKER.pattern.encode())
_SYNTAX = (*"bBrRfFuU@$L|>", "rb", "br", "rf", "fr", "u8", "|-", "|+", ">-", ">+")
"""What version 0.1.0 took for the secret in `key = b"…"` and `key: |`, leaving the secret itself beside the marker."""
_CUT = re.compile(rb"""(%b[&,;])(?!\[redacted:)([^\s"'\\]{1,1024}+)(?![^\s"'\\])""" % _MARKER.pattern)
"""Version 0.1.0 ended a value at the first of these three signs."""
_WORD_BREAK = re.compile(rb"""["'\n]|\\+n?""")
_STAND_IN = b"Zq7x"


class StoredTextRedactor:
    def __init__(self, settings: Settings, known: Iterable[str]) -> None:
        # omit.* is not about secrets, and would wipe all past arguments or results.
        self._redactor = Redactor(replace(settings, omit=Omit()), known)
        self.fingerprint_check = self._redactor.fingerprint(b"")
        self._syntax = {self._marker(word.encode()): word.encode() for word in _SYNTAX}

    def payload(self, data: bytes) -> tuple[bytes, Kinds]:
        mended = _CUT.sub(self._mend_cut, data)
        restored = _MARKER.sub(lambda found: self._syntax.get(found[0], found[0]), mended)
        kept, kinds = self._redactor.redact(restored)
        return (mended, ()) if kept == restored else (kept, kinds)

    def frame_payload(self, data: bytes, method: str | None, direction: str | None) -> tuple[bytes, Kinds]:
        """The event that starts a stdio session holds a command line."""
        if method != "session/start" or direction:
            return self.payload(data)
        words = tuple(msgspec.json.decode(data or b"{}").get("command") or ())
        kept = self.command(words)
        return data if kept == words else msgspec.json.encode({"command": kept}), ()

    def text(self, text: str) -> str:
        return self.payload(text.encode())[0].decode(errors="replace")

    def command(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """A word that is or ends in a marker was redacted before, and keeps its fingerprint."""
        pairs = zip(words, self._redactor.command(words), strict=True)
        return tuple(old if MARKED_VALUE.fullmatch(old.rpartition("=")[2]) else self.text(new) for old, new in pairs)

    def head(self, head: str, hide_mirrors: bool = False) -> str:
        start, *lines = head.encode().split(b"\n")
        headers = [(name, value) for name, _, value in (line.partition(b": ") for line in lines)]
        return self._redactor.head(start, headers, hide_mirrors=hide_mirrors).decode(errors="replace")

    def event_id(self, event_id: str) -> str:
        return event_id if MARKER.fullmatch(event_id) else self._redactor.event_id(event_id)

    def _mend_cut(self, found: re.Match[bytes]) -> bytes:
        """What follows a marker is secret if today's redaction would take it along with any value in that place."""
        before = _WORD_BREAK.split(found.string[max(0, found.start() - 200) : found.start()])[-1]
        start, rest = found.groups()
        probe = self._redactor.payload(before + _STAND_IN + start[-1:] + rest)
        is_one_value = probe.endswith(self._marker(_STAND_IN + start[-1:] + rest))
        return start + self._marker(rest) if is_one_value else found[0]

    def _marker(self, secret: bytes) -> bytes:
        return marker(self._redactor.fingerprint(secret)).encode()
