"""Lints one tool's definition. docs/findings.md names the source of each client's limit."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from mcp_audit.protocol import subschemas
from mcp_audit.protocol.subschemas import Schema
from mcp_audit.relay.policy.definitions import REDACTED

if TYPE_CHECKING:
    import jsonschema_rs

_LONGEST_NAME: Final = 64
_LONGEST_DESCRIPTION: Final = 4096
_LARGEST_DEFINITION: Final = 10_000
_TOOL_NAME: Final = re.compile(r"[A-Za-z0-9_-]*")
_PROPERTY_NAME: Final = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_GIVE_A_TYPE: Final = frozenset({"type", "enum", "const", "$ref", "$dynamicRef", "anyOf", "oneOf", "allOf"})
_NOT_AT_THE_TOP: Final = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_DIALECT: Final = "https://json-schema.org/draft/2020-12/schema"


class Advice(NamedTuple):
    rule: str
    message: str
    """It says why and what to do, and quotes nothing of the definition."""
    place: str = ""


DUPLICATE: Final = Advice(
    "duplicate-name", "Another tool of the server has this name, so only one of them can be called. Rename one."
)


def advice_for(fields: dict[str, Any], size: int) -> Iterator[Advice]:
    """`size` is that of the fields that a model reads."""
    yield from _of_name(str(fields.get("name")))
    description = fields.get("description")
    if not (isinstance(description, str) and description.strip()):
        yield Advice(
            "missing-description",
            "It has no description, so a model must guess from its name. Say what it does and when to use it.",
        )
    elif len(description) > _LONGEST_DESCRIPTION:
        yield Advice(
            "large-definition",
            "Its description is over 4,096 characters, and Claude Code cuts off the rest when it loads a tool upfront. "
            "Shorten it, and move examples into a resource.",
        )
    if size > _LARGEST_DEFINITION:
        yield Advice(
            "large-definition",
            "Its description and inputSchema are over 10 kB, which is about 2,500 tokens of every conversation. "
            "Shorten them, or split the tool.",
        )
    for field in ("inputSchema", "outputSchema"):
        if isinstance(schema := fields.get(field), dict):
            yield from _of_references(schema, field)
    if isinstance(schema := fields.get("inputSchema"), dict):
        yield from _of_top_level(schema)
        yield from _of_properties(schema)
        yield from _of_validity(schema)


def _of_name(name: str) -> Iterator[Advice]:
    if not _TOOL_NAME.fullmatch(name.replace(REDACTED, "")):
        fault = "a space" if " " in name else "a character other than ASCII letters, digits, _ and -"
        yield Advice(
            "name-characters",
            f"Its name has {fault}. The Claude and OpenAI APIs refuse that, so clients rename the tool or fail. "
            "Use _ instead.",
        )
    if len(name) > _LONGEST_NAME:
        yield Advice(
            "name-length",
            "Its name is over 64 characters, which the OpenAI API refuses. Shorten it well below that, since clients "
            "put the server's name in front.",
        )


def _of_references(root: Schema, field: str) -> Iterator[Advice]:
    references = subschemas.References(root)
    for schema, place in subschemas.with_places(root, field):
        reference = schema.get("$ref")
        if not isinstance(reference, str) or REDACTED in reference or references.target(reference) is not None:
            continue
        if references.is_local(reference):
            message = "A $ref points at nothing, so validators reject the schema. Add the definition, or inline it."
            yield Advice("dangling-ref", message, place)
        else:
            message = "A $ref points at another document, which clients do not fetch. Copy its schema into $defs."
            yield Advice("external-ref", message, place)


def _of_top_level(root: Schema) -> Iterator[Advice]:
    for keyword in filter(root.__contains__, _NOT_AT_THE_TOP):
        yield Advice(
            "refused-schema",
            "Its inputSchema has a combinator or a condition at the top. The Claude API refuses anyOf, oneOf and allOf "
            "there, and VS Code removes those, not and if. Move the choice into a property, or split the tool.",
            f"inputSchema.{keyword}",
        )
    for name in _properties(root):
        if not _PROPERTY_NAME.fullmatch(name) and REDACTED not in name:
            yield Advice(
                "refused-schema",
                "A property's name is not 1 to 64 ASCII letters, digits, _, . and -, so Claude Code leaves the tool "
                "out. Rename the property.",
                f"inputSchema.{name[:100]}",
            )


def _of_properties(root: Schema) -> Iterator[Advice]:
    for schema, place in subschemas.with_places(root, "inputSchema"):
        if schema.get("type") == "array" and schema.get("items", False) is False:
            message = "An array has no items, so VS Code fails every chat that has the tool. Give items a schema."
            yield Advice("refused-schema", message, place)
        # A schema without a type, such as a branch of `if`, only adds to properties that are typed elsewhere.
        for name, each in _properties(schema).items() if "type" in schema or schema is root else ():
            if each is True or (isinstance(each, dict) and _GIVE_A_TYPE.isdisjoint(each)):
                message = "A property has no type, so a model must guess what to send. Give it a type or an anyOf."
                yield Advice("untyped-property", message, f"{place}.{name[:100]}")


def _of_validity(root: Schema) -> Iterator[Advice]:
    if str(root.get("$schema", _DIALECT)).rstrip("#") != _DIALECT:
        return
    try:
        errors = [] if _meta_schema().is_valid(root) else _meta_schema().iter_errors(root)
        error = next((each for each in errors if REDACTED not in str(each.instance)), None)
    except ValueError:  # It is nested too deeply for the validator, or holds a lone surrogate.
        return
    if error:
        yield Advice(
            "refused-schema",
            "Its inputSchema is not valid JSON Schema 2020-12, so Claude Code leaves the tool out. Check it with a "
            "validator: a misspelt type, or required as true or false, is a common cause.",
            ".".join(map(str, ("inputSchema", *error.instance_path)))[-200:],
        )


@cache
def _meta_schema() -> "jsonschema_rs.Draft202012Validator":
    import jsonschema_rs

    return jsonschema_rs.Draft202012Validator({"$ref": _DIALECT})  # The library has it built in.


def _properties(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}
