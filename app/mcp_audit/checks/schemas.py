"""Holds a tool's results to its output schema. The server writes both, so the work that they can cause is bounded."""

from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from mcp_audit.indexer.names import clean

LARGEST_RESULT = 2**18
_MOST_NODES, _DEEPEST = 2000, 40
_UNBOUNDED = frozenset({"$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems"})
_decode = msgspec.json.Decoder().decode


class OutputSchema:
    def __init__(self, text: str) -> None:
        self._text = text

    def fault(self, content: Raw) -> str | None:
        """How `structuredContent` falls short. The text quotes the schema, and nothing of the result."""
        if not content:
            return "It has an outputSchema, but its result has no structuredContent."
        if len(content) > LARGEST_RESULT or (validator := self._validator) is None:
            return None
        try:
            if validator.is_valid(value := _decode(content)):
                return None
            error = next(validator.iter_errors(value))
        except (ValueError, RecursionError, StopIteration):
            return None
        place = ".".join(map(str, error.schema_path)) or "its root"
        wanted = f" ({error.kind.property})" if place.endswith("required") and hasattr(error.kind, "property") else ""
        return f"Its structuredContent breaks the outputSchema at {clean(place + wanted)}."

    @cached_property
    def _validator(self) -> Any:
        import jsonschema_rs

        with suppress(ValueError, LookupError, TypeError, RecursionError, jsonschema_rs.ReferencingError):
            if _is_bounded(schema := _decode(self._text)):
                linear = jsonschema_rs.RegexOptions(size_limit=2**20)
                return jsonschema_rs.validator_for(schema, validate_formats=False, pattern_options=linear, offline=True)
        return None


def _is_bounded(schema: Any) -> bool:
    """Whether it stays small with every reference written out. A recursive one does not."""
    waiting = [(schema, 0)]
    for _ in range(_MOST_NODES):
        if not waiting:
            return isinstance(schema, dict)
        node, depth = waiting.pop()
        if depth > _DEEPEST:
            return False
        inner = list(node.values()) if isinstance(node, dict) else list(node) if isinstance(node, list) else []
        if isinstance(node, dict):
            renamed = depth and any(isinstance(node.get(keyword), str) for keyword in ("$id", "id"))
            if renamed or not _UNBOUNDED.isdisjoint(node):
                return False
            if isinstance(reference := node.get("$ref"), str):
                inner.append(_resolve(schema, reference))
        waiting += [(each, depth + 1) for each in inner if isinstance(each, dict | list)]
    return False


def _resolve(node: Any, reference: str) -> Any:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise LookupError(reference)
    for step in steps:
        node = node[int(step)] if isinstance(node, list) else node[step.replace("~1", "/").replace("~0", "~")]
    return node
