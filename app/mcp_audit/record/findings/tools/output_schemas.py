"""Validates a tool's results against its output schema. The server writes both, so the work is bounded."""

from typing import Any

import msgspec
from msgspec import Raw

from mcp_audit.protocol import subschemas
from mcp_audit.protocol.jsontext import UNREADABLE, replace_lone_surrogates
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.record.findings import limits
from mcp_audit.record.findings.rules.base import UncheckedError
from mcp_audit.record.findings.tools import schema_cost
from mcp_audit.relay.policy.definitions import REDACTED

_PATTERN_BYTES = 2**18
_MOST_BACKTRACKS = 1000
_CACHED_BYTES = 48 * 2**20
_MOST_ERRORS = 50_000
_MARKER = b"[redacted:"
_ABOUT_SHAPE = ("type", "required", "additionalProperties", "minItems", "maxItems")
_ANNOTATIONS = ("title", "description", "default", "examples", "example", "$comment")
_decode = msgspec.json.Decoder().decode


class OutputSchemas:
    """Compiled schemas, by their text."""

    def __init__(self) -> None:
        self._compiled: dict[str, _Compiled | str] = {}
        """Or why it cannot be compiled."""
        self._size = 0

    def fault(self, schema: str, content: Raw) -> str | None:
        """How `structuredContent` breaks the schema. The text quotes the schema, and nothing of the result."""
        if not content:
            return "It has an outputSchema, but its result has no structuredContent."
        compiled = self._compiled.get(schema) or self._compile(schema)
        if isinstance(compiled, str):
            raise UncheckedError(compiled)
        return compiled.fault(content)

    def _compile(self, schema: str) -> "_Compiled | str":
        if len(schema) > limits.LARGEST_SCHEMA:
            return "Its outputSchema is too large to be validated."
        if self._size > _CACHED_BYTES:
            self._compiled, self._size = {}, 0
        try:
            compiled = self._compiled[schema] = _Compiled(schema)
            self._size += compiled.patterns * 2 * _PATTERN_BYTES
        except UncheckedError as limit:
            self._compiled[schema] = str(limit)
        self._size += 4096 + 50 * len(schema)
        return self._compiled[schema]


class _Compiled:
    def __init__(self, text: str) -> None:
        import jsonschema_rs

        self._size, self._has_branches = len(text), '"anyOf"' in text or '"oneOf"' in text
        self._steps_by_depth: dict[int, int] = {}
        try:
            self._schema = _load(text.encode())
            if REDACTED in text:
                _remove_markers(self._schema)
            self.patterns = sum(len(schema_cost.patterns(each)) for each, _ in subschemas.walk(self._schema))
            if self.patterns > limits.MOST_PATTERNS:
                raise UncheckedError(f"Its outputSchema has more than {limits.MOST_PATTERNS} patterns.")
            self._steps = self._fixed_steps()
            regex = jsonschema_rs.FancyRegexOptions(_MOST_BACKTRACKS, _PATTERN_BYTES, _PATTERN_BYTES)
            self._validator = jsonschema_rs.validator_for(
                self._schema, validate_formats=False, pattern_options=regex, offline=True
            )
        except (ValueError, TypeError, RecursionError, jsonschema_rs.ReferencingError):
            raise UncheckedError("Its outputSchema cannot be compiled as a JSON Schema.") from None

    def fault(self, content: Raw) -> str | None:
        if len(content) > limits.MOST_VALUES and limits.has_too_many_values(bytes(content)):
            raise UncheckedError(f"Its structuredContent has more than {limits.MOST_VALUES:,} values.")
        value = _load(content)
        steps = self._steps or self._recursive_steps(value)
        if steps * len(content) > limits.MOST_STEPS:
            raise UncheckedError("Its structuredContent is too large for so costly an outputSchema.")
        if self._validator.is_valid(value):
            return None
        if _MARKER in bytes(content):
            return self._fault_beside_markers(value, content, steps)
        return f"Its structuredContent breaks the outputSchema{self._place(value, content, steps)}."

    def _fault_beside_markers(self, value: Any, content: Raw, steps: int) -> str | None:
        """The first error that redaction cannot have caused."""
        if self._is_costly_to_explain(content, steps):
            raise UncheckedError("Its structuredContent is too large to tell whether redaction made it invalid.")
        error = next((each for each in self._validator.iter_errors(value) if not _may_be_from_marker(each)), None)
        return None if error is None else f"Its structuredContent breaks the outputSchema{_place_of(error)}."

    def _is_costly_to_explain(self, content: Raw, steps: int) -> bool:
        return max(16 * steps, self._size // 16) * len(content) > 4 * _MOST_ERRORS

    def _place(self, value: Any, content: Raw, steps: int) -> str:
        import jsonschema_rs

        # To explain a failed anyOf, the validator collects every error of every branch, each with a copy of its value.
        if self._has_branches and self._is_costly_to_explain(content, steps):
            return ""
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _place_of(error)
        return ""

    def _fixed_steps(self) -> int | None:
        """None for a recursive schema."""
        if not isinstance(self._schema, dict):
            return 1
        try:
            return _within_limit(schema_cost.steps_per_value(self._schema))
        except schema_cost.CycleError:
            _within_limit(schema_cost.steps_per_value(self._schema, 1))
            return None

    def _recursive_steps(self, value: Any) -> int:
        depth = _depth(value)
        if depth not in self._steps_by_depth:
            self._steps_by_depth[depth] = limits.MOST_STEPS  # This stays if counting stops at a limit.
            self._steps_by_depth[depth] = schema_cost.steps_per_value(self._schema, depth)
        return _within_limit(self._steps_by_depth[depth])


def _remove_markers(root: Any) -> None:
    """Raises UncheckedError if redaction hid something that a result must meet."""
    for schema, _ in subschemas.walk(root):
        for keyword in [each for each in schema if each in _ANNOTATIONS or each.startswith("x-")]:
            del schema[keyword]
        if isinstance(properties := schema.get("properties"), dict):
            # Such a name is among `redact.keys`, so its value in a result is a marker too.
            properties |= {name: True for name, each in properties.items() if each == REDACTED}
    if REDACTED.encode() in msgspec.json.encode(root):
        raise UncheckedError("A constraint in its outputSchema was redacted.")


def _place_of(error: Any) -> str:
    from jsonschema_rs import ValidationErrorKind

    if isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
        raise UncheckedError("A pattern in its outputSchema takes too long to match.") from None
    place = ".".join(map(str, error.schema_path)) or "its root"
    if isinstance(error.kind, ValidationErrorKind.Required):
        place += f" ({error.kind.property})"
    return f" at {clean(place)}"


def _may_be_from_marker(error: Any) -> bool:
    """Redaction keeps an object's keys and a list's length, so some faults of those are certain."""
    path, value = error.schema_path, error.instance
    if "then" in path or "else" in path:
        return True
    if isinstance(value, dict | list) and path and path[-1] in _ABOUT_SHAPE:
        value = list(value) if isinstance(value, dict) else None
    return _MARKER in msgspec.json.encode(value)


def _within_limit(steps: int) -> int:
    if steps > limits.MOST_STEPS_PER_VALUE:
        raise UncheckedError(f"Its outputSchema may take more than {limits.MOST_STEPS_PER_VALUE:,} steps for a value.")
    return steps


def _depth(value: Any) -> int:
    level = [value]
    for depth in range(limits.DEEPEST_RECURSION + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return depth
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise UncheckedError(f"Its structuredContent is nested more than {limits.DEEPEST_RECURSION} levels deep.")


def _load(document: Raw | bytes) -> Any:
    try:
        try:
            return _decode(document)
        except msgspec.DecodeError:
            return _decode(replace_lone_surrogates(bytes(document)))
    except UNREADABLE:
        raise UncheckedError("Its outputSchema or structuredContent is too deep, or has too large a number.") from None
