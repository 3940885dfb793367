"""Decides which differences between two runs are no change: current times, fresh UUIDs, issued values, fingerprints."""

import re
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import re2

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay import freshness, words
from mcp_audit.features.replay.clock import TIME, Clock, are_current, may_differ_by_zone, moved
from mcp_audit.features.replay.issued import IssuedValues, clock_of, map_texts, tool_of
from mcp_audit.features.replay.recording import Object, RecordedCall
from mcp_audit.features.replay.views import Masked, MaskKind, Tolerance
from mcp_audit.features.replay.words import UUID
from mcp_audit.protocol.difference import Leaf, Path, path_text, scalars
from mcp_audit.relay.redaction.redactor import MARKED_VALUE, MARKER
from mcp_audit.relay.redaction.spans import options

_REPLACEABLE: Final = re.compile(f"{MARKED_VALUE.pattern}|{UUID.pattern}")
_VARYING: Final = re.compile(f"{_REPLACEABLE.pattern}|{TIME.pattern}")
_ANY_TEXT: Final = "Total: 70.5 EUR (paid)"
_UUID_NOTE: Final = "A UUID counts as changed here, because it was not replaced one for one throughout."
_DIGEST_NOTE: Final = "This is a hash of data, as a version 5 UUID is. If it may vary, use --ignore or --mask."
_ZONE_NOTE: Final = "These may be current times in different zones. Set TZ to the recording's zone, or use --mask."
_EXPIRY_NOTE: Final = "These times lie unequally far ahead of their calls. If they may vary, use --ignore or --mask."

_Judge = Callable[[Any, Any], MaskKind | None]
"""Takes a match in each text, and says why the two count as equal."""


def user_patterns(patterns: Iterable[str]) -> list[Any]:
    """RE2, because the API takes patterns too."""
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re2.compile(pattern, options(re2.Options.Encoding.UTF8)))
        except (re2.error, UnicodeError) as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
            raise AuditError(f"The mask {pattern!r} is no RE2 expression: {cause}.") from None
        if compiled[-1].fullmatch("") or compiled[-1].fullmatch(_ANY_TEXT):
            raise AuditError(f"The mask {pattern!r} matches empty text, or any. Write one such as 'took \\d+ ms'.")
    return compiled


def shape(text: str, markers: bool = True) -> str:
    """Equal for texts that may differ only in what can be masked."""
    return _VARYING.sub(lambda found: "\0" if markers or not found[1] else found[0], text)


class _Replacements:
    """Which UUIDs and fingerprints of the first run were replaced one for one in the second."""

    def __init__(self) -> None:
        self._in_old, self._in_new = set[str](), set[str]()
        self._became, self._was = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)

    def observe(self, old: Any, new: Any) -> list[tuple[str, str]]:
        """The pairs that stand in the same place."""
        was = _replaceable_in(old)
        now = was if old == new else _replaceable_in(new)
        self._in_old.update(was)
        self._in_new.update(now)
        pairs = list(zip(was, now, strict=True)) if len(was) == len(now) else []
        for one, other in pairs:
            self._became[one].add(other)
            self._was[other].add(one)
        return pairs

    def are_one_for_one(self, old: str, new: str) -> bool:
        old, new = _identity(old), _identity(new)
        is_fresh = old not in self._in_new and new not in self._in_old
        return is_fresh and self._became.get(old) == {new} and self._was.get(new) == {old}

    def old_value(self, new: str) -> str | None:
        return next((old for old in self._was.get(_identity(new), ()) if self.are_one_for_one(old, new)), None)


class Masks:
    """Call `observe` with all that is compared before asking anything, since a replacement must hold throughout."""

    def __init__(self, tolerance: Tolerance, issued: IssuedValues, clocks: tuple[Clock, Clock]) -> None:
        self._strict, self._patterns = tolerance.strict, user_patterns(tolerance.mask)
        self._issued, self._clocks = issued, clocks
        self._replacements = _Replacements()
        self._sent_secrets = set[tuple[str, str]]()
        self._call_clocks = dict[int, tuple[Clock, Clock]]()
        self._current_times = set[tuple[str, str]]()
        """A later answer may repeat an expiry, which has come closer by then."""
        self.foreign_markers = set[str]()
        """Those of the first run that were made with another key than the second's."""

    def observe_clocks(self, before: RecordedCall, after: RecordedCall) -> None:
        self._call_clocks[before.call.id] = clock_of([before]), clock_of([after])

    def observe(self, compared: Iterable[Leaf], in_request: bool = False) -> None:
        for path, old, new in compared:
            pairs = self._replacements.observe(_blob_text(path, old) or old, _blob_text(path, new) or new)
            if in_request:
                self._sent_secrets.update(pairs)

    def explain(self, call: RecordedCall | None, path: Path, old: Any, new: Any) -> tuple[bool, list[Masked]]:
        """Whether two values count as equal, and what was masked in them. `call` is that of the first run."""
        was, now = words.text_of(old), words.text_of(new)
        if was is None or now is None or type(old) is not type(new):
            return False, []
        if (old_text := _blob_text(path, old)) and (new_text := _blob_text(path, new)):
            was, now = old_text, new_text
        masked = list[Masked]()

        def restored(text: str, pattern: Any, judge: _Judge) -> str:
            """The new text, with the old one's part wherever the two count as equal."""
            pieces, done = list[str](), 0
            for one, other in zip(pattern.finditer(was), pattern.finditer(text), strict=False):
                if one[0] != other[0] and (kind := judge(one, other)):
                    masked.append(Masked(path_text(path), kind, one[0], other[0]))
                    pieces += text[done : other.start()], one[0]
                    done = other.end()
            return "".join(pieces) + text[done:]

        stages: list[tuple[Any, _Judge]] = []
        if call and not self._strict:
            stages += ((pattern, self._issued_judge(call, path)) for pattern in words.GRAINS)
        if isinstance(old, str) and _is_unicode(was + now):
            stages += ((pattern, lambda _old, _new: "pattern") for pattern in self._patterns)
        stages.append((_VARYING, partial(self._varying, call, path)))
        for pattern, judge in stages:
            if now != was:
                now = restored(now, pattern, judge)
        return now == was, masked

    def advice(self, call: RecordedCall | None, path: Path, old: Any, new: Any) -> list[str]:
        """For a change that looks like one that is masked: why it is not."""
        was, now = words.text_of(old), words.text_of(new)
        if self._strict or was is None or now is None:
            return []
        notes = self._issued.advice(call.call.id, old) if call else []
        if shape(was) != shape(now) or was == now:
            return notes
        for one, other in zip(_VARYING.finditer(was), _VARYING.finditer(now), strict=False):
            if one[0] == other[0] or self._varying(call, path, one, other):
                continue
            if UUID.fullmatch(one[0]) and UUID.fullmatch(other[0]):
                notes.append(_DIGEST_NOTE if _are_digests(path, one, other) else _UUID_NOTE)
            elif may_differ_by_zone(one[0], other[0], *self._clocks):
                notes.append(_ZONE_NOTE)
            elif all(
                are_current(each[0], each[0], at, at) for each, at in zip((one, other), self._clocks, strict=True)
            ):
                notes += [_EXPIRY_NOTE] if len(one[0]) == len(other[0]) else []
        return notes

    def as_in_first_run(self, before: RecordedCall, after: RecordedCall, masked: list[Masked]) -> Object:
        """The second answer, with the ids and the clock of the first run, so that it can take the first's place."""
        old_values, tool = {each.after: each.before for each in masked if each.kind != "issued"}, tool_of(before)
        clock = clock_of([after])
        seconds = clock_of([before]).start - clock.start

        def old_part(found: re.Match[str]) -> str:
            replaced = self._replacements.old_value(found[0])
            if replaced and (not found[1] or self._may_replace_marker(replaced, found[0])):
                return old_values.get(found[0], replaced)
            return old_values.get(found[0]) or moved(found[0], self._clocks[1], seconds, self._clocks[0])

        def old_value(path: Path, value: str) -> str:
            text = _blob_text(path, value)
            return b64encode(old_text(path, text).encode()).decode() if text else old_text(path, value)

        def old_text(path: Path, text: str) -> str:
            if not self._strict:
                place = words.place_at(path, tool)
                text = words.rewritten(text, place, tool, partial(self._issued.old_value, before.call.id))
            return _VARYING.sub(lambda found: found[0] if self._strict and not found[1] else old_part(found), text)

        return map_texts(after.answer() or {}, old_value)

    def _issued_judge(self, call: RecordedCall, path: Path) -> _Judge:
        tool = tool_of(call)
        outer = words.place_at(path, tool)

        def judge(old: re.Match[str], new: re.Match[str]) -> MaskKind | None:
            if not self._issued.stands_for(call.call.id, old[0], new[0], words.place_of(old, outer, tool)):
                return None
            uuids = zip(UUID.findall(old[0]), UUID.findall(new[0]), strict=False)
            return "issued" if all(a == b or self._replacements.are_one_for_one(a, b) for a, b in uuids) else None

        return judge

    def _varying(
        self, call: RecordedCall | None, path: Path, old: re.Match[str], new: re.Match[str]
    ) -> MaskKind | None:
        if old[1] and new[1]:
            is_same = self._may_replace_marker(old[0], new[0]) and self._replacements.are_one_for_one(old[0], new[0])
            return "secret" if is_same else None
        if self._strict:
            return None
        if UUID.fullmatch(old[0]) and UUID.fullmatch(new[0]) and len(old[0]) == len(new[0]):
            is_fresh = self._replacements.are_one_for_one(old[0], new[0]) and not _are_digests(path, old, new)
            return "uuid" if is_fresh else None
        calls = self._call_clocks.get(call.call.id) if call else None
        if (old[0], new[0]) in self._current_times or are_current(old[0], new[0], *self._clocks, calls):
            self._current_times.add((old[0], new[0]))
            return "time"
        return None

    def _may_replace_marker(self, old: str, new: str) -> bool:
        """Under one key another fingerprint is another secret, which is a change unless the request brought it."""
        old, new = _identity(old), _identity(new)
        return old in self.foreign_markers or (old, new) in self._sent_secrets


def _are_digests(path: Path, *uuids: re.Match[str]) -> bool:
    """An MD5 sum can look like a UUID without hyphens."""
    outer = words.place_at(path, "")
    return any(
        freshness.is_name_based(each[0])
        or ("-" not in each[0] and freshness.is_digest(each[0], words.place_of(each, outer, "")))
        for each in uuids
    )


def _blob_text(path: Path, value: Any) -> str | None:
    """The text in a resource's base64, if it holds text."""
    if path[-1:] == ("blob",) and isinstance(value, str):
        with suppress(ValueError):
            return b64decode(value, validate=True).decode()
    return None


def _replaceable_in(value: Any) -> list[str]:
    texts = (each for each in scalars(value) if isinstance(each, str) and len(each) > 20)
    return [_identity(found[0]) for text in texts for found in _REPLACEABLE.finditer(text)]


def _identity(text: str) -> str:
    """A marker without those of the secrets inside its value, or a UUID in lower case."""
    return found[0] if (found := MARKER.match(text)) else text.lower()


def _is_unicode(text: str) -> bool:
    """RE2 cannot read half a surrogate pair."""
    return text.isascii() or not re.search(r"[\ud800-\udfff]", text)
