"""Carries ids, cursors and handles that the server issued in one answer into the calls that follow."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec import Struct

from mcp_audit.features.replay import freshness, words
from mcp_audit.features.replay.clock import TIME, Clock, are_current
from mcp_audit.features.replay.recording import Object, RecordedCall, object_at, significant_params
from mcp_audit.features.replay.words import Place
from mcp_audit.protocol.difference import Leaf, Number, Path, leaves, path_text, rewrite, scalars
from mcp_audit.protocol.jsontext import is_json
from mcp_audit.relay.redaction.redactor import MARKER

_PARTS_OF_AN_ANSWER: Final = ("content", "contents", "messages")
_NEVER_CARRIED: Final = ("name", "cursor")
"""The tool's name, and the protocol's own cursor, which the conversation follows."""
_DOUBTFUL: Final = "{:.80} was not carried into later calls, since it {}. If it is new on each run, add --carry {}."
_NEVER_SENT: Final = "No later call sends {:.80}. If it is an id that is new on each run, use --ignore or --mask."
_REPEATED: Final = "Only one run issued this id twice ({:.80} -> {:.80}). If ids may repeat, use --ignore or --mask."


class Issued(Struct, frozen=True):
    """A value that stood in one place of an answer in the first run, and the one that stands there in the second."""

    old: str
    new: str
    place: Place
    call_id: int
    is_current_time: bool
    tool: str
    is_lookup: bool

    @property
    def source(self) -> tuple[str, str]:
        return self.tool, self.place.name

    def doubt(self, use: Place) -> str | None:
        return None if self.is_current_time else freshness.doubt(self.old, self.new, self.place, use, self.is_lookup)


class Carried(Struct, frozen=True):
    path: str
    """Where it stands in the request."""
    issued: Issued


class IssuedValues:
    """Give it each call in order: first to `carry`, then with its second answer to `learn`."""

    def __init__(self, calls: Sequence[RecordedCall], id_names: Iterable[str] = ()) -> None:
        """`id_names` are arguments that the user says hold issued values."""
        self._id_names = set(id_names)
        self._asked_for = {word for each in calls for word in _words_in(_carriable(each.params))}
        self._read_only = freshness.read_only_tools(calls)
        self._issued = defaultdict[str, list[Issued]](list)
        """By the old value."""
        self._repeated = defaultdict[str, dict[tuple[str, str], Issued]](dict)
        """By the old value and its source, the latest of those that one run issued twice and the other did not."""
        self._by_new = defaultdict[str, list[Issued]](list)
        self._not_issued = defaultdict[str, set[Place]](set)
        """Where the client sent a value that no answer had changed."""
        self._used = set[Issued]()
        self._used_sources = set[tuple[str, str]]()
        self._advice = defaultdict[int, dict[str, str]](dict)
        """By the call that gave it and the old value, why a value does not count as issued."""
        self.carried = defaultdict[int, list[Carried]](list)
        """By the id of the call that they went into."""

    def carry(self, call: RecordedCall, params: Object) -> Object:
        """The parameters with the values of the second run."""
        # In `add_comment`, an `id` is not that of a comment.
        tool = "" if words.creates(tool_of(call)) else tool_of(call)

        def current(path: Path, text: str) -> str:
            def replacement(word: str, place: Place) -> str | None:
                known = (*self._issued.get(word, ()), *self._repeated.get(word, {}).values())
                if not (fitting := [each for each in known if self._fits(each, place)]):
                    self._not_issued[word].add(place)
                if not (fitting := self._without_doubtful(fitting, place)):
                    return None
                best = max(reversed(fitting), key=lambda each: _likeness(each.place, place))
                self._used.update(each for each in fitting if each.new == best.new)
                self._used_sources.add(best.source)
                self.carried[call.call.id].append(Carried(path_text(path), best))
                return best.new

            return words.rewritten(text, words.place_at(path, tool), tool, replacement)

        return params | map_texts(_carriable(params), current)

    def learn(self, call: RecordedCall, answer: Object | None, clock: Clock) -> None:
        """`answer` and `clock` are those of the call's second run."""
        first = call.answer()
        if first is None or answer is None or _failed(first) != _failed(answer):
            return
        changed = [leaf for leaf in leaves(first, answer, nested=True) if leaf[1] != leaf[2]]
        candidates, other_entries = list[tuple[Path, Issued]](), set[Path | None]()
        for path, old, new in changed:
            found = list(self._candidates(call, clock, path, old, new))
            candidates += ((path, each) for each in found)
            if not any(map(_varies, found)):
                other_entries.add(_entry(path))
        # In a list whose entries have moved, what stands in an id's place is the id of something else.
        moved = {(each.new, each.place.name, each.place.nouns) for _, each in candidates}
        echoed = {(each.old, each.new) for each in self._sent_in(call.call.id)}
        for path, each in candidates:
            has_moved = (each.old, each.place.name, each.place.nouns) in moved
            is_other_entry = has_moved or (_entry(path) and _entry(path) in other_entries)
            if is_other_entry or (each.old, each.new) in echoed or freshness.is_broken(each.old, each.new):
                continue
            if each.old in self._asked_for:
                self._add(each)
            elif _identifies(each) and not each.doubt(each.place):
                self._advice[each.call_id][each.old] = _NEVER_SENT.format(each.old)
                self._add(each)

    def advice(self, call_id: int, old: Any) -> list[str]:
        """Why the ids in a value of this call's first answer count as changed, and how to let them."""
        notes = self._advice.get(call_id, {})
        return [notes[word] for word in sorted(words.words_in(words.text_of(old) or "")) if word in notes]

    def old_value(self, call_id: int, new: str, place: Place) -> str | None:
        """The value of the first run that this one was carried in place of, if it was."""
        known = (each for each in (*self._sent_in(call_id), *self._by_new.get(new, ())) if each.new == new)
        return next((each.old for each in known if self._names(each, call_id, place)), None)

    def stands_for(self, call_id: int, old: str, new: str, place: Place) -> bool:
        known = (*self._issued.get(old, ()), *self._sent_in(call_id))
        return any((each.old, each.new) == (old, new) and self._names(each, call_id, place) for each in known)

    def without_values(self, text: str) -> str:
        """The text with a blank for each word that was issued in either run."""

        def blank(word: str, _: Place) -> str | None:
            return "\0" if self._issued.get(word) or self._by_new.get(word) else None

        return words.rewritten(text, words.place_at((), ""), "", blank)

    def stale(self, call: RecordedCall, compared: Iterable[Leaf]) -> Iterator[tuple[Path, Issued]]:
        """Where the second answer still has an old value, and nowhere has the one that was sent in its place."""
        sent = {each.old: each for each in self._sent_in(call.call.id)}
        tool, found, renewed = tool_of(call), dict[Issued, Path](), set[Issued]()
        for path, old, new in compared if sent else ():
            was, now = words.text_of(old), words.text_of(new)
            if not (was and now):
                continue
            for word, other, place in words.aligned(was, now, words.place_at(path, tool), tool, sent):
                if (each := sent.get(word)) and other == each.new:
                    renewed.add(each)
                elif each and other == word and self._fits(each, place):
                    found.setdefault(each, path)
        return ((path, each) for each, path in found.items() if each not in renewed)

    def _sent_in(self, call_id: int) -> list[Issued]:
        return [each.issued for each in self.carried.get(call_id, ())]

    def _without_doubtful(self, fitting: list[Issued], use: Place) -> list[Issued]:
        """A lookup may repeat a value that another call issued."""
        if use.name in self._id_names:
            return fitting
        sure = {each.new for each in fitting if not each.doubt(use)}
        for each in fitting:
            if each.new not in sure:
                self._advice[each.call_id][each.old] = _DOUBTFUL.format(
                    each.new, each.doubt(use), shlex.quote(use.name)
                )
        return [each for each in fitting if each.new in sure]

    def _candidates(self, call: RecordedCall, clock: Clock, path: Path, old: Any, new: Any) -> Iterator[Issued]:
        was, now, tool = words.text_of(old), words.text_of(new), tool_of(call)
        if not (was and now) or (type(old) is not type(new) and not words.looks_like_id(was)):
            return
        place = words.place_at(path, tool)
        found = [each for each in words.aligned(was, now, place, tool) if each[0] != each[1]]
        # Words that look like ids are recognised even if the text around them was reworded.
        gone, come = words.ids_only_in(was, now), words.ids_only_in(now, was)
        if len(gone) == len(come):
            found += ((one, other, place) for one, other in zip(gone, come, strict=True))
        is_lookup = tool in self._read_only or freshness.is_lookup(call.call.method, tool)
        for one, other, at in found:
            is_time = bool(TIME.fullmatch(one)) and are_current(one, other, clock_of([call]), clock)
            yield Issued(one, other, at, call.call.id, is_time, tool, is_lookup)

    def _add(self, new: Issued) -> None:
        """A value that the client sent first is its own. One that only one run issued twice stays a difference."""
        if any(self._fits(new, place) for place in self._not_issued.get(new.old, ())):
            return
        rivals = (each for each in self._by_new[new.new] if each.old != new.old)
        rivals_by_old = (each for each in self._issued[new.old] if each.new != new.new)
        if alike := [each for each in (*rivals, *rivals_by_old) if _same_kind(each, new)]:
            if not new.is_lookup and any(each.source == new.source for each in alike):
                self._repeated[new.old][new.source] = new
                self._advice[new.call_id][new.old] = _REPEATED.format(new.old, new.new)
            return
        self._repeated.get(new.old, {}).pop(new.source, None)
        if not any((each.new, each.place) == (new.new, new.place) for each in self._issued[new.old]):
            self._issued[new.old].append(new)
            self._by_new[new.new].append(new)

    def _fits(self, issued: Issued, use: Place) -> bool:
        """Whether the same value in this place is the issued one. A total or a count that comes back is not."""
        source = issued.place
        if issued.is_current_time or use.name in self._id_names or words.looks_like_id(issued.old):
            return True
        if not (source.is_id or use.is_id) or words.is_date(issued.old):
            return False
        if words.is_distinctive(issued.old):
            return True
        if not use.is_id:
            return bool(use.own_nouns) and use.own_nouns <= source.nouns
        if not source.is_id and source.own_nouns:
            return source.own_nouns <= use.nouns
        return _may_be_alike(source, use)

    def _names(self, issued: Issued, call_id: int, place: Place) -> bool:
        """Whether a place in an answer holds a value that was carried, or that was issued where such values are."""
        if issued not in self._used and (issued.old in self._asked_for or issued.source not in self._used_sources):
            return False
        if place.is_named_like(issued.place) or words.is_distinctive(issued.old) or self._fits(issued, place):
            return True
        is_key = place.name == issued.old and not place.in_text
        return (place.may_be_subject or is_key) and issued in self._sent_in(call_id)


def clock_of(calls: Sequence[RecordedCall]) -> Clock:
    frames = (each.call.frames for each in calls if each.call.frames)
    spans = ((each[0].at.timestamp(), each[-1].at.timestamp()) for each in frames)
    return Clock(spans, calls[0].utc_offset if calls else None)


def tool_of(call: RecordedCall) -> str:
    return str(call.params.get("name") or "")[:200]


def map_texts(document: Object, change: Callable[[Path, str], str]) -> Object:
    """A copy with each key, string and number passed through `change`. A number that becomes a word becomes text."""

    def changed(path: Path, value: Any) -> Any:
        if not (text := words.text_of(value)):
            return value
        new = change(path, text)
        is_number = isinstance(value, Number) and new[0] in "-0123456789" and is_json(new.encode(errors="replace"))
        return value if new == text else Number(new) if is_number else new

    return rewrite(document, changed)


def _carriable(params: Object) -> Object:
    return {key: value for key, value in significant_params(params).items() if key not in _NEVER_CARRIED}


def _words_in(document: Object) -> Iterator[str]:
    for value in scalars(document):
        yield from words.words_in(words.text_of(value) or "")


def _failed(answer: Object) -> bool:
    return "error" in answer or object_at(answer, "result").get("isError") is True


def _varies(found: Issued) -> bool:
    return found.is_current_time or found.place.is_id or words.looks_like_id(found.old)


def _identifies(found: Issued) -> bool:
    """For a value that the client never sent. Times and UUIDs have masks of their own."""
    has_own_mask = found.is_current_time or words.UUID.search(found.old) or MARKER.search(found.old)
    return _varies(found) and not has_own_mask and " " not in found.old and not words.is_date(found.old)


def _entry(path: Path) -> Path | None:
    """The entry of a list of data that the path leads into."""
    indexes = [at for at, step in enumerate(path) if isinstance(step, int)]
    if not indexes or (indexes == [2] and path[1] in _PARTS_OF_AN_ANSWER):
        return None
    return path[: indexes[-1] + 1]


def _may_be_alike(one: Place, other: Place) -> bool:
    return not one.nouns or not other.nouns or bool(one.nouns & other.nouns)


def _same_kind(one: Issued, other: Issued) -> bool:
    return words.looks_like_id(one.old) or one.place.is_named_like(other.place)


def _likeness(source: Place, use: Place) -> tuple[float, bool]:
    return len(source.nouns & use.nouns) / max(1, len(source.nouns | use.nouns)), source.is_id
