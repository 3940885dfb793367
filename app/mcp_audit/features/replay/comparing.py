"""Compares the calls of two runs, pair by pair."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from msgspec import Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.issued import IssuedValues, clock_of
from mcp_audit.features.replay.masking import Masks, shape, user_patterns
from mcp_audit.features.replay.recording import Object, RecordedCall, key_of, object_at, significant_params
from mcp_audit.features.replay.views import Masked, Pair, Reason, SessionDiff, Side, Tolerance
from mcp_audit.protocol.constants import ANSWERED
from mcp_audit.protocol.difference import (
    LISTINGS,
    TEXTS_OF_A_BLOCK,
    Change,
    Ignored,
    Leaf,
    Path,
    as_change,
    dump,
    leaves,
    load,
    path_text,
)
from mcp_audit.protocol.eras import META_PREFIX
from mcp_audit.relay.redaction.redactor import MARKED_VALUE, MARKER

_MOST_NOTES: Final = 5
_NO_ANSWER: Final = ("pending", "cancelled", "unanswered")
_VARYING_META: Final = (META_PREFIX + "serverInfo", META_PREFIX + "related-task")
_ERA_FIELDS: Final = ("resultType", "ttlMs", "cacheScope")
_MAY_BE_OMITTED: Final = ("content", "structuredContent", "contents", "messages")
_ALL_IGNORED: Final = "The result changed, and --ignore leaves nothing of it to compare. Name a part, or use --mask."


def check_tolerance(tolerance: Tolerance) -> None:
    user_patterns(tolerance.mask)
    for pattern in tolerance.ignore:
        ignored = Ignored([pattern])
        if ("result",) in ignored or ("result", "any member") in ignored:
            raise AuditError(
                f"Ignoring {pattern!r} would leave nothing to compare. Name a part, such as structuredContent.result."
            )


class _Entry(Struct):
    pair: Pair
    before: RecordedCall
    arguments: list[Leaf]
    answers: list[Leaf]
    """Both hold only what differs."""


class Comparison:
    """Take the calls in their order through `expected` and `add`. The pairs are complete after `finish`."""

    def __init__(
        self,
        old: Sequence[RecordedCall],
        new: Sequence[RecordedCall],
        tolerance: Tolerance,
        same_key: bool,
        redact: Callable[[str], str] = str,
    ) -> None:
        """`same_key` says that one key made the fingerprints of both runs. `redact` is how the second was redacted."""
        check_tolerance(tolerance)
        self._ignore, self._same_key, self._redact = Ignored(tolerance.ignore), same_key, redact
        self._issued = IssuedValues(old, tolerance.carry)
        self.masks = Masks(tolerance, self._issued, (clock_of(old), clock_of(new)))
        self._entries = list[_Entry]()
        self.compared = 0
        """How many pairs had two results to compare."""

    def expected(self, before: RecordedCall) -> Object:
        """The call's parameters, with the values that the server issued in the second run."""
        return self._issued.carry(before, before.params)

    def add(self, before: RecordedCall | None, after: RecordedCall | None, with_arguments: bool = False) -> Pair:
        """`with_arguments` compares the arguments too, for calls that were paired though theirs differ."""
        found = _pair(before, after)
        if before is None or after is None:
            return found
        carried = self._issued.carried.get(before.call.id, ())
        found.carried = [Masked(each.path, "issued", each.issued.old, each.issued.new) for each in carried]
        arguments = self._observe(_asked(before), _asked(after), self._ignore, in_request=True)
        self.masks.observe_clocks(before, after)
        self._issued.learn(before, after.answer(), clock_of([after]))
        answers = self._answers(found, before, after)
        for path, issued in self._issued.stale(before, answers):
            found.notes.append(f"{path_text(path)} still has {issued.old}, though {issued.new} was sent in its place.")
            _mark(found, "result")
        self._entries.append(
            _Entry(found, before, _differing(arguments if with_arguments else []), _differing(answers))
        )
        return found

    def add_tool(self, name: str, old: Object, new: Object) -> list[Leaf]:
        """Pass what this gives to `changes`, once all else is added."""
        return _differing(self._observe(old, new, self._ignore.within_tool(name)))

    def finish(self) -> None:
        for entry in self._entries:
            found = entry.pair
            parts: dict[Reason, list[Leaf]] = {"arguments": entry.arguments, "result": entry.answers}
            for reason, differing in parts.items():
                if changes := self.changes(differing, found.masked, entry.before, found.notes):
                    found.changes += changes
                    _mark(found, reason)

    def changes(
        self, differing: list[Leaf], masked: list[Masked], call: RecordedCall | None, notes: list[str]
    ) -> list[Change]:
        """What no mask explains. Adds to `masked` and `notes`."""
        changes = []
        for path, old, new in differing:
            is_equal, parts = self.masks.explain(call, path, old, new)
            masked += parts
            if not is_equal:
                changes.append(as_change(path, old, new))
                if len(notes) < _MOST_NOTES:
                    advice = dict.fromkeys(self.masks.advice(call, path, old, new))
                    notes += [note for note in advice if note not in notes][:_MOST_NOTES]
        return changes

    def _answers(self, found: Pair, before: RecordedCall, after: RecordedCall) -> list[Leaf]:
        if before.call.status not in ANSWERED or after.call.status not in ANSWERED:
            return []
        old, new = before.answer(), after.answer()
        if old is None or new is None:
            lacking = before if old is None else after
            return _unchecked(found, f"The record lacks the whole result of call {lacking.call.id}.")
        omitted = _is_omitted(old), _is_omitted(new)
        if any(omitted) and not (all(omitted) and self._same_key):
            return _unchecked(found, "omit.results kept only a fingerprint of the result, which cannot be compared.")
        dropped = _ERA_FIELDS if before.stateless != after.stateless else ()
        old, new = (_comparable(answer, found.method, dropped) for answer in (old, new))
        if self._ignore and _is_all_ignored(old, self._ignore):
            if dump(old, sort=True) != dump(new, sort=True):
                _unchecked(found, _ALL_IGNORED)
        else:
            self.compared += 1
        return self._observe(old, new, self._ignore)

    def _observe(self, old: Object, new: Object, ignore: Ignored, in_request: bool = False) -> list[Leaf]:
        if MARKER.search(dump(new)):
            text = dump(old)
            if not self._same_key:
                self.masks.foreign_markers.update(MARKER.findall(text))
            old = load(self._redact(text))  # The second run may know of a secret that the first did not.
        found = list(leaves(old, new, ignore, nested=True, key_shape=self._key_shape))
        self.masks.observe(found, in_request)
        return found

    def _key_shape(self, key: str) -> str:
        return shape(self._issued.without_values(key))


def require_something_compared(pairs: list[Pair], compared: int) -> None:
    """Equal statuses alone, such as two refusals, show nothing about the server."""
    for found in () if compared else pairs:
        if not found.differs:
            _unchecked(found, "Neither run has a result for this call, and no other call was compared.")


def notes_on_secrets(compared: Iterable[Pair | SessionDiff]) -> list[str]:
    if any(masked.kind == "secret" for each in compared for masked in each.masked):
        return ["Secrets with other fingerprints were matched one for one. Their values could not be compared."]
    return []


def _pair(before: RecordedCall | None, after: RecordedCall | None) -> Pair:
    either = after or before
    assert either
    found = Pair(either.call.method, either.name, _arguments(either), _side(before), _side(after), [], [], [])
    first = before or either
    found.recorded_as = " ".join(filter(None, (first.call.method, first.name, _arguments(first)[:200])))
    if before is None or after is None:
        found.differs.append("presence")
    elif _ending(before) != _ending(after):
        found.differs.append("status")
    return found


def _arguments(each: RecordedCall) -> str:
    asked = significant_params(each.params)
    return dump(asked.get("arguments") or {key: value for key, value in asked.items() if key not in ("name", "uri")})


def _ending(each: RecordedCall) -> tuple[str, int | None]:
    status = each.call.status
    return "no answer" if status in _NO_ANSWER else status, each.call.http_status if status == "http_error" else None


def _side(each: RecordedCall | None) -> Side | None:
    return Side(each.call.id, each.call.status, each.call.error, each.call.duration_ms) if each else None


def _asked(each: RecordedCall) -> Object:
    _, params = load(key_of(each.call.method, each.params | {"cursor": None}))
    return {"params": params}


def _differing(found: list[Leaf]) -> list[Leaf]:
    return [leaf for leaf in found if leaf[1] != leaf[2]]


def _mark(found: Pair, reason: Reason) -> None:
    if reason not in found.differs:
        found.differs.append(reason)


def _unchecked(found: Pair, why: str) -> list[Leaf]:
    found.notes.append(why)
    _mark(found, "unchecked")
    return []


def _is_omitted(answer: Object) -> bool:
    parts = (object_at(answer, "result").get(name) for name in _MAY_BE_OMITTED)
    return any(isinstance(part, str) and MARKED_VALUE.fullmatch(part) for part in parts)


def _is_all_ignored(answer: Object, ignore: Ignored) -> bool:
    """Whether no text, data or list of the result is left."""
    result, parts = object_at(answer, "result"), list[Path]()
    for name in result.keys() & {*_MAY_BE_OMITTED, *LISTINGS}:
        if not isinstance(blocks := result[name], list) or name == "structuredContent":
            parts.append(("result", name))
            continue
        for index, block in enumerate(blocks):
            text = next((steps for steps in TEXTS_OF_A_BLOCK if steps[-1] in object_at(block, *steps[:-1])), ())
            parts.append(("result", name, index, *text))
    return bool(parts) and all(any(path[:end] in ignore for end in range(2, len(path) + 1)) for path in parts)


def _comparable(answer: Object, method: str, dropped: tuple[str, ...]) -> Object:
    """Without what differs on every run: the server's version, task ids, cursors and the order of listings."""
    result = object_at(answer, "result")
    for key in _VARYING_META:
        object_at(result, "_meta").pop(key, None)
    if result.get("_meta") == {}:
        del result["_meta"]
    for key in dropped:
        result.pop(key, None)
    if method.endswith("/list"):
        if result.get("nextCursor") is not None:
            result["nextCursor"] = "…"
        for key in result.keys() & LISTINGS:
            result[key] = _keyed(result[key], LISTINGS[key]) or result[key] or {}
    return answer


def _keyed(items: object, key: str) -> Object | None:
    """None unless each item has a key of its own."""
    if not isinstance(items, list):
        return None
    keyed = {name: item for item in items if isinstance(name := object_at(item).get(key), str)}
    return keyed if len(keyed) == len(items) else None
