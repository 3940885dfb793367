"""Replaces secrets with markers, and leaves every other byte as it came."""

import hashlib
import heapq
import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Final

from mcp_audit.base.pickling import rebuilt_from
from mcp_audit.base.settings import Settings, state
from mcp_audit.protocol.events import Kinds
from mcp_audit.protocol.headers import plain_value
from mcp_audit.protocol.layouts import UNIQUE_NAMES, VARIES, LaidOutFields, Layout, literal
from mcp_audit.relay.redaction import commands, parts, paths, providers, values
from mcp_audit.relay.redaction.decoding import COLOURS
from mcp_audit.relay.redaction.detector import Detector
from mcp_audit.relay.redaction.echoes import Secret
from mcp_audit.relay.redaction.names import Names
from mcp_audit.relay.redaction.spans import Span, position

MARKER = re.compile(r"\[redacted:[0-9a-f]{12}\]")
"""What stands in the record in a secret's place."""
MARKED_VALUE = re.compile(f"({MARKER.pattern})(?:{MARKER.pattern})*")
"""A value's marker, and then those of the secrets within that value."""
MOST_KINDS: Final = 1000
"""How many secrets of one payload have their kind recorded."""

_ARGUMENTS = ("params.arguments",)
_RESULTS = tuple(
    f"{holder}.{name}"
    for holder in ("result", "result.result", "params.result", "params.inputResponses.*")
    for name in ("content", "structuredContent", "contents", "messages")
)
_REPEAT_THE_BODY = (b"mcp-param-", b"mcp-name")
_NOT_SECRET_BY_NAME = UNIQUE_NAMES | {b"content-length", b"date"}
_NO_SECRET = re.compile(rb"\{\}|\[\]|(?:\[redacted:[0-9a-f]{12}\][ ,;:|=]*)+")
_MARKER = re.compile(rb"\[redacted:([0-9a-f]{12})\]")
_SESSION_LINE = re.compile(rb"\nmcp-session-id: " + _MARKER.pattern)
_SESSION_ID: Final = "session-id"
_MAY_DIFFER = re.compile(rb"[\s\x1b]")
_MOST_RECENT: Final = 4096
_LONGEST_NORMALISED: Final = 2**16
# An event id that is too short and plain to hold a session id, or that is a hash already.
_PLAIN_ID = re.compile(r"(?=.{,16}\Z)[\W_]?(?:(?:[A-Za-z]{1,8}|[a-z]?[0-9]+)(?:[\W_]+|\Z))*|sha256:[0-9a-f]{24}")

Header = tuple[bytes, bytes]


def session_fingerprint(session: bytes) -> str:
    """Names a session without its id, which is a credential. It is not keyed, so that replicas agree on it."""
    return hashlib.sha256(session).hexdigest()[:24]


def normalise(secret: bytes) -> bytes:
    """A secret without what may differ from one sighting to the next. This is what gets fingerprinted."""
    if secret.isalnum() or len(secret) > _LONGEST_NORMALISED or not _MAY_DIFFER.search(secret):
        return secret
    return values.without_scheme(b"\n".join(line.strip() for line in COLOURS.plain(secret).strip().splitlines()))


class _HeaderCache(dict[Header, bytes]):
    """Redacted header lines. Nearly all come again and again."""

    def __init__(self, redact: Callable[[bytes, bytes], bytes]) -> None:
        self._redact = redact
        self.kinds: dict[bytes, tuple[str, str]] = {}
        """For the fingerprints in the lines."""
        self.version = object()
        """Changes when the lines are forgotten."""

    def clear(self) -> None:
        super().clear()
        self.version = object()

    def __missing__(self, header: Header) -> bytes:
        if len(self) >= 4096 or len(self.kinds) >= 4096:
            self.clear()
            self.kinds.clear()
        line = self._redact(*header)
        if header[0] not in UNIQUE_NAMES and len(header[0]) + len(header[1]) <= 2048:
            self[header] = line
        return line


class Redactor:
    """Safe to share between threads. `known` are values that are secret wherever they turn up."""

    def __init__(self, settings: Settings, known: Iterable[str] = (), use_prefilter: bool = False) -> None:
        self._arguments = Redactor, settings, (known := tuple(known))
        redact, omit = settings.redact, settings.omit
        key = hashlib.sha256((redact.fingerprint_key or state.secret(settings, "redaction.key")).encode()).digest()
        self._hash = hashlib.blake2b(key=key, digest_size=6)
        self._paths = [paths.parse_path(path, "custom") for path in redact.paths if redact.enabled]
        if omit.arguments:
            self._paths += [paths.parse_path(path, "omitted") for path in _ARGUMENTS]
        if omit.results:
            self._paths += [paths.parse_path(path, "omitted") for path in _RESULTS]
        self._detector = Detector(Names(redact.keys, redact.allow), redact.patterns, known) if redact.enabled else None
        prefilter = self._detector.prefilter if self._detector and use_prefilter and not self._paths else None
        self.may_change: Callable[[bytes], bool] = prefilter.may_match if prefilter else lambda _: True
        """The quickest pass. If it says no, the payload is recorded as it is. It pays off only with much traffic."""
        self.suspects: Callable[[bytes], object] = (
            self._detector.suspects if self._detector and not self._paths else lambda _: self._paths
        )
        """A quick pass that says whether a payload needs the costly one."""
        self._has_own_names = bool(redact.keys)
        self.recent: dict[str, Secret] = {}
        """The secrets that were replaced lately, by fingerprint, for `Echoes`."""
        self._lines = _HeaderCache(self._redact_header)
        self._line = self._lines.__getitem__

    def __reduce__(self) -> tuple[object, ...]:
        return rebuilt_from(*self._arguments)

    def fingerprint(self, secret: bytes) -> str:
        """Equal for equal secrets, and of no use for guessing one without the state folder's key."""
        keyed = self._hash.copy()
        keyed.update(secret)
        return keyed.hexdigest()

    def redact(self, data: bytes) -> tuple[bytes, Kinds]:
        """JSON or free text, and the kinds of its secrets. The very same object comes back if it holds none."""
        hints = self._detector.suspects(data) if self._detector else None
        if not (hints or self._paths):
            return data, ()
        found = [self._detector.find(data, 0, hints)] if self._detector and hints else []
        if self._paths:
            found.insert(0, paths.find(data, self._paths))
        return self._replace(data, found[0] if len(found) == 1 else heapq.merge(*found, key=position))

    def remember(self, secrets: Iterable[Secret]) -> None:
        if len(self.recent) >= _MOST_RECENT:
            self.recent.clear()
            self._lines.clear()  # Or the secrets in those lines would never be remembered again.
        self.recent.update((secret.fingerprint, secret) for secret in secrets)

    def payload(self, data: bytes) -> bytes:
        return self.redact(data)[0]

    def text(self, text: str) -> str:
        """A URL, a path or a log line."""
        return self.payload(text.encode(errors="replace")).decode(errors="replace")

    def command(self, argv: Sequence[str]) -> tuple[str, ...]:
        if not self._detector:
            return tuple(map(self.text, argv))
        words = list(map(os.fsencode, argv))
        spans = [list(self._detector.find(word)) for word in words]
        for index, start, end, kind in commands.in_words(words, self._detector.names):
            spans[index].append(Span(start, end, words[index][start:end], kind))
        redacted = (self._replace(word, sorted(found, key=position)) for word, found in zip(words, spans, strict=True))
        return tuple(word.decode(errors="replace") for word, _ in redacted)

    def event_id(self, event_id: str) -> str:
        """The id of a server-sent event. Equal ids stay equal, and different ones different.

        Servers build ids from the session id, so all but short, plain ones are hashed as session ids are.
        """
        if not self._detector or (event_id.isdigit() and len(event_id) <= 16):
            return event_id
        parts = re.split(f"({MARKER.pattern})", self.text(event_id))
        parts[::2] = (
            part if _PLAIN_ID.fullmatch(part) else f"sha256:{session_fingerprint(part.encode())}" for part in parts[::2]
        )
        return "".join(parts)

    def head(self, start: bytes, headers: Iterable[Header], *, hide_mirrors: bool = False) -> bytes:
        """An HTTP head as the record keeps it. `start` is `POST /path?query` or `200`.

        `Mcp-Param-*` headers repeat arguments under other names: hide them when the body was not stored as sent.
        """
        if hide_mirrors:
            headers = [
                (name, self._marker(value) if name.lower().startswith(b"mcp-param-") else value)
                for name, value in headers
            ]
        elif isinstance(headers, LaidOutFields):
            made_with, head = headers.recorded
            if made_with is not (version := self._lines.version):
                head = self._template(start, headers.layout, version) % tuple(map(self._line, headers.values.items()))
                headers.recorded = version, head
            return head
        return b"\n".join([self._lines[b"", start], *map(self._line, headers)])

    def _template(self, start: bytes, layout: Layout, version: object) -> bytes:
        made_with, template = layout.recorded
        if made_with is not version:
            lines = (b"%b" if field[1] is VARIES else literal(self._line(field)) for field in layout.fields)
            template = b"\n".join([literal(self._lines[b"", start]), *lines])
            layout.recorded = version, template
        return template

    def kinds(self, head: bytes) -> Kinds:
        """The kinds of the secrets in a head that this redactor has just returned. A session id has none."""
        if not (known := self._lines.kinds) or (start := head.find(b"[redacted:")) < 0:
            return ()
        return tuple(filter(None, map(known.get, dict.fromkeys(_MARKER.findall(head, start)))))

    def session_id(self, head: bytes) -> Kinds:
        """The session id in a head that this redactor has just returned, as `Echoes` learns it."""
        found = _SESSION_LINE.search(head)
        return ((found[1].decode(), _SESSION_ID),) if found else ()

    def _redact_header(self, name: bytes, value: bytes) -> bytes:
        if name in _NOT_SECRET_BY_NAME and not (self.may_change(value) or self._has_own_names):
            return b"%b: %b" % (name, value)
        name = name.lower()
        if self._detector and not _MARKER.fullmatch(value):
            value, kinds = self._header_value(name, value, self._detector.names)
            self._lines.kinds.update((pair[0].encode(), pair) for pair in kinds if pair[1] != _SESSION_ID)
        return b"%b: %b" % (name, value) if name else value

    def _header_value(self, name: bytes, value: bytes, names: Names) -> tuple[bytes, Kinds]:
        if name == b"last-event-id":
            return self.event_id(value.decode(errors="replace")).encode(), ()
        plain = (plain_value(value) if name.startswith(_REPEAT_THE_BODY) else None) or value
        if secret_name := names.classify(name):
            is_certain = secret_name.strong or name in (b"x-auth", b"x-key")
            if is_certain or values.is_secret_data(normalise(plain), secret_name):
                return self._replace(value, [Span(0, len(value), plain, secret_name.kind)])
        redacted, kinds = self.redact(plain)
        if plain is value or redacted is plain:
            return (value if redacted is plain else redacted), kinds
        return self._replace(value, [Span(0, len(value), plain, "secret")])

    def _replace(self, data: bytes, spans: Iterable[Span]) -> tuple[bytes, Kinds]:
        kept, kinds, done, view = io.BytesIO(), dict[str, str](), 0, memoryview(data)
        for span in parts.split_cookies(data, spans):
            secret = span.secret
            if not secret or (secret[0] in b"[{" and _NO_SECRET.fullmatch(secret)):
                continue
            if span.start >= done:
                secret = normalise(secret)
                marker = self._noted_marker(secret, span.kind, kinds)
                if self._detector and not secret.isalnum():
                    inner = {normalise(part): kind for part, kind in parts.within(secret, span.kind, self._detector)}
                    marker += b"".join(self._noted_marker(*each, kinds) for each in inner.items())
                kept.write(view[done : span.start])
                kept.write(span.quote + marker + span.quote if span.quote else marker)
            if span.end > done:
                done = span.end
        if not kinds:
            return data, ()
        kept.write(view[done:])
        return kept.getvalue(), tuple(kinds.items())

    def _noted_marker(self, secret: bytes, kind: str, kinds: dict[str, str]) -> bytes:
        """Also adds the secret to `kinds`."""
        fingerprint = self.fingerprint(secret)
        if len(kinds) < MOST_KINDS and fingerprint not in kinds:
            shape = None if kind == "omitted" else providers.kind_of(secret)
            kinds[fingerprint] = shape or kind
            if fingerprint not in self.recent and (echoed := Secret.of(secret, fingerprint, shape or kind)):
                self.remember([echoed])
        return f"[redacted:{fingerprint}]".encode()

    def _marker(self, secret: bytes) -> bytes:
        return b"[redacted:%b]" % self.fingerprint(secret).encode()
