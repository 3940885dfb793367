"""Where two JSON documents differ. Key order and escapes do not count; the spelling of a number does."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, Final, Literal

from msgspec import Raw, Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.jsontext import replace_lone_surrogates

Path = tuple[str | int, ...]
Leaf = tuple[Path, Any, Any]
"""A place, and what each of two documents has there."""

LISTINGS: Final = {"tools": "name", "prompts": "name", "resources": "uri", "resourceTemplates": "uriTemplate"}
"""The lists in a result whose entries have a name, and the member that holds it."""
TEXTS_OF_A_BLOCK: Final = (("text",), ("resource", "text"), ("content", "text"))
"""Where an entry of a result's `content`, `contents` or `messages` has its text."""

_ABSENT: Final = object()
_BLOCKS: Final = ("content", "contents", "messages")
_SCHEMAS: Final = ("inputSchema", "outputSchema", "requestedSchema")
_PLAIN: Final = re.compile(r"[\w-]+")
_STEP: Final = re.compile(r'\.([^.\[\]]+)|\[([0-9]{1,9})\]|\[(\*)\]|\[("(?:[^"\\]|\\.)*")\]')


class Number(Struct, frozen=True, gc=False):
    """A number as it was sent: no float rounds it, and `1` is neither `1.0` nor `true`."""

    text: str


class Change(Struct, frozen=True):
    path: str
    """Such as `result.content[0].text`; `$` is the whole document."""
    kind: Literal["added", "removed", "changed"]
    before: str | None
    """JSON text, so that no reader rounds a number."""
    after: str | None

    def __str__(self) -> str:
        if self.kind == "changed":
            return f"~ {self.path}: {self.before} -> {self.after}"
        return f"+ {self.path}: {self.after}" if self.kind == "added" else f"- {self.path}: {self.before}"


class _Name(Struct, frozen=True):
    """A step of a pattern that may hold wildcards."""

    glob: str


class Ignored:
    """Paths that do not count. Each matches at any depth unless it starts with `$.`; `*` is a wildcard in a step.

    A name that is meant for data never hides a part of a definition or a schema, nor one of the protocol's own members
    that hold the data, such as `content` and `text`. There the path must be spelt out.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = [(pattern.startswith(("$.", "$[")), _steps(pattern)) for pattern in patterns]
        self._tool: Path = ()

    def within_tool(self, name: str) -> "Ignored":
        """For paths that start at the top of this tool's definition."""
        within = copy(self)
        within._tool = ("result", "tools", name)
        return within

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, path: Path) -> bool:
        whole = self._tool + path
        for anchored, steps in self._patterns:
            start = len(whole) - len(steps)
            if start < 0 or not all(map(_fits, steps, whole[start:])):
                continue
            if len(steps) == 1 and _holds_the_data(whole):
                continue
            if start in (0, len(self._tool)) or not (anchored or _is_part_of_a_definition(whole, start)):
                return True
        return False


def load(text: bytes | Raw | str, number: Callable[[str], Number] = Number) -> Any:
    """Decode JSON with every number as a `Number`, `NaN` too. Raises ValueError for what cannot be read."""
    source = text if isinstance(text, str) else bytes(text).decode(errors="replace")
    try:
        return json.loads(source, parse_int=number, parse_float=number, parse_constant=number)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dump(value: Any, *, sort: bool = False) -> str:
    """Compact JSON text for a loaded value. With `sort`, documents that do not differ give equal text."""
    pieces, stack = list[str](), [(False, value)]
    while stack:
        literal, item = stack.pop()
        if literal or isinstance(item, Number):
            pieces.append(item if literal else item.text)
        elif isinstance(item, dict):
            pieces.append("{")
            keys = sorted(item) if sort else list(item)
            stack.append((True, "}"))
            for place, key in reversed(list(enumerate(keys))):
                stack += (False, item[key]), (True, f"{',' * bool(place)}{_scalar(key)}:")
        elif isinstance(item, list):
            pieces.append("[")
            stack.append((True, "]"))
            for place in reversed(range(len(item))):
                stack += (False, item[place]), (True, "," * bool(place))
        else:
            pieces.append(_scalar(item))
    # Half a surrogate pair has no UTF-8, so it goes back to being an escape.
    return "".join(pieces).encode(errors="backslashreplace").decode()


def differences(
    before: bytes | Raw, after: bytes | Raw, ignore: Ignored | None = None, *, nested: bool = False
) -> list[Change]:
    """Compare two JSON texts. If one cannot be read, they are compared as wholes."""
    old, new = bytes(before), bytes(after)
    if old == new:
        return []
    try:
        return compare(load(old), load(new), ignore, nested=nested)
    except ValueError:
        return [
            Change(
                "$",
                "changed",
                replace_lone_surrogates(old).decode(errors="replace"),
                replace_lone_surrogates(new).decode(errors="replace"),
            )
        ]


def compare(before: Any, after: Any, ignore: Ignored | None = None, *, nested: bool = False) -> list[Change]:
    """Compare two loaded values. With `nested`, strings that hold JSON objects or arrays are compared as such."""
    return [as_change(*leaf) for leaf in leaves(before, after, ignore, nested=nested) if leaf[1] != leaf[2]]


def leaves(
    before: Any,
    after: Any,
    ignore: Ignored | None = None,
    *,
    nested: bool = False,
    key_shape: Callable[[str], str] | None = None,
) -> Iterator[Leaf]:
    """The innermost values of two documents, side by side, whether they differ or not.

    Keys that only one side has are paired if `key_shape` makes them equal. Such a pair is a leaf too.
    """
    stack = list[Leaf]([((), before, after)])
    while stack:
        path, old, new = stack.pop()
        if ignore and path in ignore:
            continue
        if nested and isinstance(old, str) and isinstance(new, str) and old != new:
            old, new = _unwrapped(old, new)
        if type(old) is type(new) and isinstance(old, dict | list):
            members = _members(old, new, key_shape) if isinstance(old, dict) else _elements(old, new)
            stack += reversed([((*path, step), was, now) for step, was, now in members])
        else:
            yield path, old, new


def is_absent(value: object) -> bool:
    """Whether this side of a leaf is a place that its document lacks."""
    return value is _ABSENT


def scalars(document: Any) -> Iterator[Any]:
    """Every key, string and number."""
    stack = [document]
    while stack:
        if isinstance(value := stack.pop(), dict):
            stack += (*value, *value.values())
        elif isinstance(value, list):
            stack += value
        elif isinstance(value, str | Number):
            yield value


def rewrite(document: dict[str, Any], change: Callable[[Path, Any], Any]) -> dict[str, Any]:
    """A copy in which each key, and each value that is no object or array, is what `change` makes of it."""
    top: dict[str, Any] = {}
    stack = list[Leaf]([((), document, top)])
    while stack:
        path, source, target = stack.pop()
        for step, value in source.items() if isinstance(source, dict) else enumerate(source):
            if isinstance(value, dict | list):
                stack.append(((*path, step), value, new := type(value)()))
            else:
                new = change((*path, step), value)
            if isinstance(target, dict):
                target[change(path, step)] = new
            else:
                target.append(new)
    return top


def parse_path(text: str) -> Path:
    """The steps of a path such as `filters[0].name` or `labels["a.b"]`, without wildcards."""
    return tuple(step.glob if isinstance(step, _Name) else step for step in _steps(text))


def path_text(path: Path) -> str:
    steps = (f".{step}" if isinstance(step, str) and _PLAIN.fullmatch(step) else f"[{dump(step)}]" for step in path)
    return "".join(steps).removeprefix(".") or "$"


def as_change(path: Path, old: Any, new: Any) -> Change:
    if old is _ABSENT:
        return Change(path_text(path), "added", None, dump(new))
    if new is _ABSENT:
        return Change(path_text(path), "removed", dump(old), None)
    return Change(path_text(path), "changed", dump(old), dump(new))


def _members(old: Any, new: Any, key_shape: Callable[[str], str] | None) -> Iterator[tuple[str | int, Any, Any]]:
    renamed = dict[str, str]()
    if key_shape and old.keys() != new.keys():
        added = defaultdict[str, deque[str]](deque)
        for key in (key for key in new if key not in old):
            added[key_shape(key)].append(key)
        renamed = {key: alike.popleft() for key in old if key not in new and (alike := added.get(key_shape(key)))}
    new_names = set(renamed.values())
    for key in old | new:
        if key in renamed:
            yield key, key, renamed[key]
        if key not in new_names:
            yield key, old.get(key, _ABSENT), new.get(renamed.get(key, key), _ABSENT)


def _elements(old: Any, new: Any) -> Iterator[tuple[str | int, Any, Any]]:
    # Leaving out the common end shows one insertion as one change, not as a shift of all that follows.
    ends = zip(reversed(old), reversed(new), strict=False) if len(old) != len(new) else ()
    common = sum(1 for _ in takewhile(lambda pair: dump(pair[0], sort=True) == dump(pair[1], sort=True), ends))
    old_end, new_end = len(old) - common, len(new) - common
    for place in range(max(old_end, new_end)):
        yield place, old[place] if place < old_end else _ABSENT, new[place] if place < new_end else _ABSENT


def _unwrapped(old: str, new: str) -> tuple[Any, Any]:
    if old.lstrip()[:1] == new.lstrip()[:1] in ("{", "["):
        try:
            return load(old), load(new)
        except ValueError:
            pass
    return old, new


def _steps(pattern: str) -> list[_Name | str | int]:
    text = pattern[1:] if pattern.startswith(("$.", "$[")) else pattern if pattern.startswith("[") else f".{pattern}"
    found = list(_STEP.finditer(text))
    try:
        if sum(len(step[0]) for step in found) == len(text):
            return [int(s[2]) if s[2] else json.loads(s[4]) if s[4] else _Name(s[1] or s[3]) for s in found]
    except ValueError:
        pass
    raise AuditError(f'{pattern!r} is not a path. Write one such as items[0].name, or labels["a.b"] for an odd key.')


def _is_part_of_a_definition(path: Path, start: int) -> bool:
    """Whether a pattern that matches the path from `start` on names too little of it to mean this place."""
    if any(step in _SCHEMAS for step in path[:start]):
        return True
    if len(path) < 2 or path[0] != "result" or path[1] not in LISTINGS:
        return False
    if path[1] == "resources" and start >= 3:  # A resource's size and dates are data.
        return False
    return start > 3 or start == len(path) - 1


def _holds_the_data(path: Path) -> bool:
    if len(path) < 2 or path[0] != "result" or path[1] not in _BLOCKS:
        return path in (("error", "message"), ("error", "data"), ("error", "code"))
    return path[3:] in ((), ("data",), ("blob",), ("resource",), ("content",), *TEXTS_OF_A_BLOCK)


def _fits(wanted: _Name | str | int, step: str | int) -> bool:
    return fnmatchcase(str(step), wanted.glob) if isinstance(wanted, _Name) else wanted == step


def _scalar(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
