"""Scans a payload for hints, and runs the rules that have one, at each level of escapes."""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Final

import re2

from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.jsontext import unescape
from mcp_audit.relay.redaction import commands, documents, encoded, members, pem, providers, tables, tokens, values
from mcp_audit.relay.redaction.contexts import CONTEXTS
from mcp_audit.relay.redaction.decoding import COLOUR_HINT, COLOURS, ENTITIES, FORM, JSON, PERCENT, Decoded, Encoding
from mcp_audit.relay.redaction.name_hint import name_hint_in_parts
from mcp_audit.relay.redaction.names import LONGEST, Name, Names
from mcp_audit.relay.redaction.prefilter import Prefilter
from mcp_audit.relay.redaction.spans import Span, in_order, linear, options, position, regex, span_of
from mcp_audit.relay.redaction.syntax import Syntax

DEEPEST: Final = 8
"""Levels of text within text. A string that still needs a look below that is taken for a secret."""
_MOST_DECODED: Final = 50_000_000
"""A string whose decoded levels would add up to more bytes than this is taken for a secret too."""

# Escapes that could hide a name or a shape from a scan of the raw bytes. Go writes & so, and PHP the slash.
# Go also escapes < and >, which the hints take in either form.
_JSON_ESCAPES = rb"\\/|\\u00(?i:[24-7]|3[0-9abdf]|09)"
_URL_ESCAPES = rb"%(?i:0[9ad]|2[0-9a-f]|3[a-f]|40|[57][b-f])"  # Of white space and punctuation.
_HTML_ESCAPES = (
    rb"(?i:password|passwd|pwd|secret|token|key|authorization|identified by|kty)"
    rb"[ =:]*&(?:quot|apos|gt|#0?3[49]|#x2[27]);"
)
_ESCAPES, _COLOURS, _URLS, _HTML = 0, 1, 2, 3
"""The first hints. They have no rule, but ask for a layer of escapes to be undone."""
_DOCUMENTS = 4
_UNKNOWN: Final = (-1,)
"""Stands for hints that a scan of the raw bytes does not show."""
_LONGEST_NAME: Final = 8 * LONGEST
_ANCHOR: Final = regex(r"(?<!\[)\^|(?<!\\)(?:\\\\)*\$|\\[Az]")
_COLON: Final = regex(rb'"\s*+:\s*+')
_NAME_IN_QUERY: Final = regex(rb"[^%=]*+=")
_PLAIN_MEMBER: Final = regex(rb'(?<!\\)"([\w.-]{1,19}+)": ?"([^"\\ ]*+)"')
_MAY_BEGIN_ARGUMENTS: Final = regex(rb"-|[\w./\\:-]+\Z|[\w.-]+=")

Hints = Sequence[int] | None
"""Indexes of the rules that may find something."""
Rule = Callable[[bytes], Iterable[Span]]


def _compile_setting(pattern: str) -> Any:
    try:
        return re2.compile(pattern.encode(), options(re2.Options.Encoding.UTF8))
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise AuditError(f"Bad setting redact.patterns: {reason}. Patterns use RE2 syntax.") from None


def _matches(pattern: Any, kind: str, text: bytes) -> Iterator[Span]:
    for found in pattern.finditer(text):
        start, end = found.span(found.lastindex or 0)
        yield span_of(text, start, end, kind)


class Detector:
    """`known` are values that are secret wherever they turn up."""

    def __init__(self, names: Names, patterns: Iterable[str] = (), known: Iterable[str] = ()) -> None:
        self.names = names
        patterns = list(patterns)
        self._patterns = [_compile_setting(pattern) for pattern in patterns]
        # These mean something only on one decoded name or string, so no scan of a whole payload can rule them out.
        self._anywhere = any(map(_ANCHOR.search, patterns)) or not all(map(bytes.isascii, names.added))
        secrets = sorted({value.encode(errors="replace") for value in known if len(value) >= 6}, key=len, reverse=True)
        never_escaped = not patterns and all(re.fullmatch(rb"[ !#-;=?-\[\]-~]*", value) for value in secrets)
        syntax = Syntax(names)
        self._rules: list[tuple[bytes, Rule | None]] = [
            (_JSON_ESCAPES if never_escaped else rb"\\", None),
            (COLOUR_HINT, None),
            (_URL_ESCAPES, None),
            (_HTML_ESCAPES, None),
            (documents.HINT, documents.find),
            (providers.HINT, providers.find),
            (encoded.HINT, encoded.find),
            (encoded.WRAPPED_HINT, encoded.find_wrapped),
            (pem.HINT, pem.find),
            (syntax.hint, syntax.find),
            (commands.HINT, commands.find),
            (tables.HINT, partial(tables.find, names=names)),
            (tables.INSERT_HINT, partial(tables.find_inserted, names=names)),
            (tables.COPY_HINT, partial(tables.find_copied, names=names)),
            *((context.hint, context.find) for context in CONTEXTS),
        ]
        substitutes = {
            providers.HINT: providers.PREFILTER,
            encoded.HINT: encoded.PREFILTER,
            encoded.WRAPPED_HINT: encoded.WRAPPED_PREFILTER,
            commands.HINT: commands.PREFILTER,
            syntax.hint: name_hint_in_parts(names.added),
        }
        if secrets:
            any_known = b"|".join(map(re2.escape, secrets))
            self._rules.append((any_known, lambda text: _matches(re2.compile(any_known, options()), "secret", text)))
            substitutes[any_known] = list(map(re2.escape, secrets))
        parts = [part for hint, _ in self._rules for part in substitutes.get(hint, [hint])]
        self.prefilter = (
            None if patterns or self._anywhere else Prefilter(parts, {_ESCAPES: unescape, _URLS: FORM.plain})
        )
        scan = re2.Set.SearchSet(options())
        for hint, _ in self._rules:
            scan.Add(hint)
        scan.Compile()
        self._scan = scan.Match

    def suspects(self, data: bytes) -> Hints:
        """A quick scan, repeated behind escapes that could hide something. Without hints there is no secret."""
        for depth in range(DEEPEST):
            if self._anywhere or (self._patterns and any(pattern.search(data) for pattern in self._patterns)):
                break
            hints: Hints = self._scan(data)
            if not hints or (min(hints) > _URLS and not depth):
                return hints
            if max(hints) > _URLS:
                break
            plain = unescape(data) if _ESCAPES in hints else data
            plain = COLOURS.plain(plain) if _COLOURS in hints else plain
            plain = FORM.plain(plain) if _URLS in hints else plain
            if len(plain) == len(data):
                return None
            data = plain
        return _UNKNOWN

    def find(self, text: bytes, level: int = 0, hints: Hints = None) -> Iterable[Span]:
        """Spans in order of their start. They may overlap. `hints` from `suspects` save another scan."""
        if tokens.is_json_like(text):
            spans = in_order(self._in_json(text, level, hints))
            if hints is None or hints is _UNKNOWN or _DOCUMENTS in hints:
                return heapq.merge(spans, documents.in_json(text), key=position)
            return spans
        return self._in_text(text, level, hints)

    def _next_hint(self, text: bytes, start: int, end: int | None = None) -> int:
        """The second byte of the next hint, or -1. The first may be the quote that opens a string."""
        if self._patterns or self._anywhere:  # Every string needs a look.
            quote = text.find(b'"', start)
            return quote + 1 if quote >= 0 else -1
        for hit in self._locator.finditer(text, start, end):
            place: int = hit.start()
            return place + 1
        return -1

    @cached_property
    def _locator(self) -> Any:
        settings = options()
        settings.never_capture = True
        return re2.compile(b"|".join(b"(?:%b)" % hint for hint, _ in self._rules), settings)

    def _in_json(self, text: bytes, level: int, hints: Hints) -> Iterator[Span]:
        """Visits only the strings that hold a hint."""
        outside = read_as_command = hidden_until = 0
        while (place := self._next_hint(text, outside)) >= 0:
            # The commonest case by far comes in thousands, and is taken first: a short key with a plain value.
            member = _PLAIN_MEMBER.match(text, text.rfind(b'"', outside, place), place + 1000)
            if member and (name := self.names.classify(member[1])) and name.strong and member.start() >= outside:
                value = member[2]
                if values.is_secret_data(value, name):
                    outside = member.end()
                    yield Span(outside - 1 - len(value), outside - 1, value, name.kind)
                    continue
            opening, closing = tokens.string_around(text, outside, place, len(text))
            outside = closing + 1 if opening >= 0 else closing
            if opening < 0:
                continue
            raw = text[opening + 1 : closing]
            if len(raw) <= _LONGEST_NAME:
                colon = _COLON.match(text, closing, closing + 4096)
                if colon and (name := self._name(raw)):
                    if text.startswith((b"{", b"["), colon.end()):
                        if opening < hidden_until:  # Reading each nested level again would take quadratic time.
                            continue
                        hidden_until = members.hidden_until(text, colon.end(), name)
                    spans = members.under_key(text, colon.end(), name)
                    yield from spans
                    if spans and spans[0].start <= colon.end() + 1:
                        outside = spans[0].end if spans[0].quote else spans[0].end + 1
                elif not colon:
                    beside = None if b" " in raw else members.value_beside(text, opening, closing)
                    if beside and (name := self._name(raw)) and (span := members.string_value(*beside, name)):
                        yield span
                    if opening >= read_as_command and _MAY_BEGIN_ARGUMENTS.match(raw):
                        spans, read_as_command = members.in_command(text, opening, self.names)
                        yield from spans
            if len(raw) >= 4:
                yield from self._within(raw, opening + 1, JSON, level, hints if 2 * len(raw) > len(text) else None)

    def _name(self, raw: bytes) -> Name | None:
        """This is slow for a random string, so ask only where a name could stand."""
        return self.names.classify(COLOURS.plain(unescape(raw)) if b"\\" in raw else raw)

    def _in_text(self, text: bytes, level: int, hints: Hints) -> Iterable[Span]:
        if hints is None or hints is _UNKNOWN:
            hints = self._scan(text) or ()
        if _COLOURS in hints and level < DEEPEST and len((plain := Decoded(text, COLOURS)).text) < len(text):
            return (plain.restore(span, 0) for span in self.find(plain.text, level + 1))
        found = [rule(text) for index in sorted(hints) if (rule := self._rules[index][1])]
        found += (_matches(pattern, "custom", text) for pattern in self._patterns)
        if _URLS in hints:
            found.append(self._in_runs(text, rb"[^\s\"'\\&]", _URL_ESCAPES, PERCENT, level))
            if level <= 1 and b"+" in text:  # At every level, the work would double with each.
                found.append(self._in_runs(text, rb"[^\s\"'\\&]", _URL_ESCAPES, FORM, level))
        if _HTML in hints:
            found.append(self._in_runs(text, rb"[^\n\"<>]", _HTML_ESCAPES, ENTITIES, level))
        if (hints or self._patterns or self._anywhere) and b"\\" in text and b'"' in text:
            found.append(self._in_escaped_strings(text, level))
        return found[0] if len(found) == 1 else heapq.merge(*found, key=position)

    def _in_runs(self, text: bytes, byte: bytes, hint: bytes, encoding: Encoding, level: int) -> Iterator[Span]:
        """Decodes each run of `byte` that holds the hint."""
        for run in linear(b"%b*%b%b*" % (byte, hint, byte)).finditer(text):
            name = _NAME_IN_QUERY.match(run[0]) if encoding is not ENTITIES else None
            skipped = name.end() if name else 0  # The value may be a document of its own, such as YAML.
            yield from self._within(run[0][skipped:], run.start() + skipped, encoding, level)

    def _in_escaped_strings(self, text: bytes, level: int) -> Iterator[Span]:
        strings, start = tokens.EscapedStrings(text), max(0, text.rfind(b"\n", 0, text.find(b"\\")))
        end = text.find(b"\n", text.rfind(b"\\")) + 1 or len(text)
        while start < end and (start := self._next_hint(text, start, end)) >= 0:
            if string := strings.around(start):
                opening, closing = string
                yield from self._within(text[opening + 1 : closing], opening + 1, JSON, level)
                start = closing + 1
            elif (start := text.find(b'"', start)) < 0:
                return

    def _within(self, raw: bytes, offset: int, encoding: Encoding, level: int, hints: Hints = None) -> Iterator[Span]:
        """The secrets in an encoded text that stands at `offset`."""
        if encoding is JSON and b"\\" not in raw:
            for span in self._in_text(raw, level, hints):
                span.start += offset
                span.end += offset
                yield span
        elif level >= DEEPEST or (level + 1) * len(raw) > _MOST_DECODED:
            yield Span(offset, offset + len(raw), raw, "secret")
        else:
            decoded = Decoded(raw, encoding)
            for span in self.find(decoded.text, level + 1, hints):
                yield decoded.restore(span, offset)
