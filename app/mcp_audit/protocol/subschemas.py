"""Where a JSON Schema holds further schemas. Values under other keywords, such as `default`, are data."""

from collections.abc import Iterator
from typing import Any, Final
from urllib.parse import unquote

Schema = dict[str, Any]

IN_PLACE: Final = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
"""These apply to the same value as the schema that holds them."""
_BY_NAME: Final = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_KEYWORDS: Final = {
    *IN_PLACE,
    *_BY_NAME,
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
}


def under(schema: Schema, *keywords: str) -> Iterator[Schema]:
    for keyword in keywords:
        value = schema.get(keyword)
        if isinstance(value, dict):
            value = list(value.values()) if keyword in _BY_NAME else [value]
        if isinstance(value, list):
            yield from (each for each in value if isinstance(each, dict))


def walk(root: Any) -> Iterator[tuple[Schema, bool]]:
    """Each schema, and whether it is a property that is reached from the root through `properties` alone."""
    waiting = [(root, True)] if isinstance(root, dict) else []
    while waiting:
        schema, direct = waiting.pop()
        yield schema, direct and schema is not root
        for keyword in filter(_KEYWORDS.__contains__, schema):
            waiting += [(each, direct and keyword == "properties") for each in under(schema, keyword)]


def with_places(root: Schema, top: str) -> Iterator[tuple[Schema, str]]:
    """Each schema, with the end of the path of names that leads to it."""
    waiting = [(root, top)]
    while waiting:
        schema, place = waiting.pop()
        yield schema, place
        for keyword in filter(_KEYWORDS.__contains__, schema):
            if keyword in _BY_NAME and isinstance(named := schema[keyword], dict):
                waiting += [(each, f"{place}.{name}"[-200:]) for name, each in named.items() if isinstance(each, dict)]
            else:
                waiting += [(each, place) for each in under(schema, keyword)]


class References:
    """Follows `$ref` within one document, by JSON pointer, anchor or `$id`."""

    def __init__(self, root: Schema) -> None:
        self._named = {"": root}
        for schema, _ in walk(root):
            for keyword, prefix in (("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(name := schema.get(keyword), str):
                    self._named[prefix + name.removesuffix("#")] = schema

    def is_local(self, reference: str) -> bool:
        return reference.partition("#")[0] in self._named

    def target(self, reference: str) -> Any:
        """None if the document does not hold it."""
        document, _, fragment = reference.partition("#")
        found: Any = self._named.get(document)
        if found is not None and fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list):
                found = found[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(found) else None
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found
