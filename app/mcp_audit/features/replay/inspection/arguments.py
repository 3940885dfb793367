"""Turns `NAME=VALUE` words into a tool's arguments, with the types that its schema gives them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, Final

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.features.replay.recording import Object, object_at
from mcp_audit.protocol import subschemas
from mcp_audit.protocol.difference import Number, dump, load
from mcp_audit.protocol.subschemas import Schema

_NUMBER: Final = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,4})?")
_WORDS: Final = {"true": True, "false": False, "null": None}
_NOT_JSON: Final = object()
_DESCRIPTIONS: Final = {
    "string": "text",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "array": "a JSON array",
    "object": "a JSON object",
    "null": "null",
}


class Shape:
    """What a value may be, with references followed and the branches of `anyOf`, `oneOf` and `allOf` joined."""

    def __init__(self, references: subschemas.References, schemas: Iterable[Any]) -> None:
        self._references = references
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            if isinstance(schema := waiting.pop(0), dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += subschemas.under(schema, "anyOf", "oneOf", "allOf")
                if isinstance(reference := schema.get("$ref"), str):
                    waiting.append(references.target(reference))
        self._schemas = list(found.values())
        self.choices = [choice for schema in self._schemas for choice in _choices(schema)]
        self.types = {name for schema in self._schemas if not _choices(schema) for name in _types(schema)}
        """Those of which any value is allowed. With no choices either, anything is."""
        self.names = list(dict.fromkeys(name for schema in self._schemas for name in object_at(schema, "properties")))

    @classmethod
    def of(cls, root: Schema) -> "Shape":
        return cls(subschemas.References(root), [root])

    @property
    def required(self) -> list[str]:
        """Not what only some branches require."""
        optional = {id(each) for schema in self._schemas for each in subschemas.under(schema, "anyOf", "oneOf")}
        lists = [schema.get("required") for schema in (self._schemas[:1] if optional else self._schemas)]
        return [name for names in lists if isinstance(names, list) for name in names if isinstance(name, str)]

    @property
    def takes_other_names(self) -> bool:
        """Unless a schema says so, a name that it does not list is taken for a typing mistake."""
        keywords = ("additionalProperties", "patternProperties")
        return not self.names or any(each.get(word, False) is not False for each in self._schemas for word in keywords)

    def member(self, name: str) -> "Shape":
        if name in self.names:
            return Shape(self._references, (object_at(each, "properties", name) for each in self._schemas))
        return Shape(self._references, (each.get("additionalProperties") for each in self._schemas))

    def item(self) -> "Shape":
        items = (item for each in self._schemas for item in subschemas.under(each, "items", "prefixItems"))
        return Shape(self._references, items)

    def description(self) -> str:
        kinds = [text for name, text in _DESCRIPTIONS.items() if name in self.types]
        return " or ".join([*map(_spelling, self.choices[:30]), *kinds])


def typed(schema: Schema, words: Iterable[str], given: Object | None = None, *, check: bool = True) -> Object:
    """The words add to what is `given`. Without `check`, what does not fit the schema is sent all the same."""
    root, arguments, seen = Shape.of(schema), dict(given or {}), set[str]()
    for word in words:
        path, is_json, text = split(word)
        holder, name, shape = _place(root, arguments, path, check)
        value = parse_json(text, path) if is_json else _value(shape, text, path, check)
        if path in seen:
            if not (isinstance(holder.get(name), list) and isinstance(value, list)):
                raise AuditError(f"{path} is given twice, but it is no array.")
            value = holder[name] + value
        holder[name] = value
        seen.add(path)
    if check and (missing := [name for name in root.required if name not in arguments]):
        wanted = (f"{name} ({root.member(name).description() or 'any value'})" for name in missing)
        raise AuditError(f"A value is required for {', '.join(wanted)}.")
    return arguments


def split(word: str) -> tuple[str, bool, str]:
    """The name, whether the value is JSON, and the value."""
    name, equals, text = word.partition("=")
    if not equals or not name.removesuffix(":"):
        raise AuditError(f"{word[:40]!r} is not NAME=VALUE. Quote a value with spaces, and put -- before a command.")
    return name.removesuffix(":"), name.endswith(":"), text


def parse_json(text: str, name: str) -> Any:
    if (value := _json(text)) is _NOT_JSON:
        raise AuditError(f"The value of {name} is not valid JSON. Put it in single quotes, so that the shell keeps it.")
    return value


def finite(text: str) -> Number:
    """Raises ValueError for what a server would read as NaN or Infinity, such as `1e999`."""
    if not (text.lstrip("-").isdecimal() or math.isfinite(float(text))):
        raise ValueError(f"{text[:40]} is no finite number")
    return Number(text)


def _place(shape: Shape, holder: Object, path: str, check: bool) -> tuple[Object, str, Shape]:
    """Where a dotted path leads. A property's own name may hold dots too."""
    while path not in shape.names and (first := path.partition(".")[0]) in shape.names:
        if not isinstance(holder := holder.setdefault(first, {}), dict):
            raise AuditError(f"{first} already has a value that is no object.")
        shape, path = shape.member(first), path.partition(".")[2]
    if check and path not in shape.names and not shape.takes_other_names:
        raise AuditError(f"There is no argument {path!r}. {suggestion(path, shape.names)}")
    return holder, path, shape.member(path)


def _value(shape: Shape, text: str, name: str, check: bool) -> Any:
    with suppress(ValueError):
        return _converted(shape, text, as_item=False)
    if check:
        items = shape.item().description() if "array" in shape.types else ""
        wanted = shape.description() + (f", with each item {items}" if items else "")
        raise AuditError(f"{name} takes {wanted}, not {text[:40]!r}.")
    return text


def _converted(shape: Shape, text: str, as_item: bool) -> Any:
    """Raises ValueError. Where text is one of several types, it is the last resort, except before null."""
    for choice in shape.choices:
        if _spelling(choice) == text:
            return choice
    types, value = shape.types, _json(text)
    if not (types or shape.choices):
        return text if value is _NOT_JSON else value
    if "string" not in types:
        value = _loosely(text.strip(), value)
    if isinstance(value, Number) and "integer" in types and "number" not in types:
        value = _integer(value) if "string" not in types else value
    if value is not _NOT_JSON and _type_of(value) & types and not (value is None and "string" in types):
        return value
    if "string" in types:
        return text
    if "array" not in types or as_item or text.lstrip().startswith("["):
        raise ValueError
    with suppress(ValueError):
        return [_converted(shape.item(), text, as_item=True)]
    return [_converted(shape.item(), piece.strip(), as_item=True) for piece in text.split(",")]


def _loosely(text: str, otherwise: Any) -> Any:
    """Spellings that JSON does not allow, such as `True`, `+5`, `007` and `.5`."""
    if otherwise is _NOT_JSON and _NUMBER.fullmatch(text):
        return finite(str(Decimal(text)))
    return _WORDS.get(text.lower(), otherwise)


def _integer(number: Number) -> Number:
    """`5` for `5.0`. Any other number stays as it is."""
    exact = Decimal(number.text) if _NUMBER.fullmatch(number.text) else None
    return Number(f"{exact.to_integral_value():f}") if exact is not None and exact == exact.to_integral() else number


def _json(text: str) -> Any:
    with suppress(ValueError):
        return load(text, finite)
    return _NOT_JSON


def _type_of(value: Any) -> set[str]:
    if isinstance(value, Number):
        return {"number", "integer"} if value.text.lstrip("-").isdecimal() else {"number"}
    names = {bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return {names[type(value)]} if type(value) in names else set()


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", "object" if "properties" in schema else "array" if "items" in schema else None)
    names = [*(given if isinstance(given, list) else [given]), schema.get("nullable") is True and "null"]
    return [name for name in _DESCRIPTIONS if name in names]


def _choices(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return choices if isinstance(choices := schema.get("enum"), list) else []


def _spelling(choice: Any) -> str:
    return choice if isinstance(choice, str) else dump(choice)
