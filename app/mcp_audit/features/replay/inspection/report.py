"""Definitions and results as text for a person. The caller escapes control characters."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from mcp_audit.base import text
from mcp_audit.features.replay.inspection.arguments import Shape
from mcp_audit.features.replay.inspection.views import Entry
from mcp_audit.features.replay.recording import Object, object_at
from mcp_audit.protocol.difference import dump, load
from mcp_audit.protocol.jsontext import UNREADABLE


def loaded(document: Raw) -> Any:
    """The reverse of `as_json`."""
    value = load(document)
    with suppress(ValueError):
        return load(value) if isinstance(value, str) else value
    return value


def summary(entry: Entry) -> tuple[str, str]:
    """What it takes or where it is, and the first line of its description. Optional arguments are in brackets."""
    definition = object_at(loaded(entry.definition))
    description = definition.get("description")
    description = description.strip().partition("\n")[0].strip() if isinstance(description, str) else ""
    return str(definition.get("uri") or definition.get("uriTemplate") or _arguments(definition)), description


def result_blocks(result: Any) -> Iterator[str]:
    """Each block of content, and `structuredContent` unless a block repeats it."""
    fields = object_at(result)
    blocks = fields["content"] if isinstance(fields.get("content"), list) else []
    shown = [_block(object_at(block)) for block in blocks]
    yield from shown
    if (structured := fields.get("structuredContent")) is not None:
        if not any(_repeats(each, structured) for each in shown):
            yield _indented(dump(structured))
    elif fields.get("content") != blocks:
        yield _indented(dump(result))


def error_text(error: Any) -> str:
    fields = object_at(error)
    data = f"\n{_indented(dump(fields['data']))}" if "data" in fields else ""
    return f"Error {dump(fields.get('code'))}: {fields.get('message', dump(error))}{data}"


def _arguments(definition: Object) -> str:
    if isinstance(listed := definition.get("arguments"), list):
        names = {str(object_at(each).get("name")): object_at(each).get("required") for each in listed}
    else:
        shape = Shape.of(object_at(definition, "inputSchema"))
        required = set(shape.required)
        names = {name: name in required for name in shape.names}
    return " ".join(name if names[name] else f"[{name}]" for name in sorted(names, key=lambda name: not names[name]))


def _block(block: Object) -> str:
    resource = object_at(block, "resource")
    source = resource or block
    about = [str(each) for each in (block.get("type"), source.get("uri"), source.get("mimeType")) if each]
    if isinstance(words := source.get("text"), str):
        return (f"[{', '.join(about)}]\n" if resource else "") + _indented(words.replace("\r\n", "\n"))
    if isinstance(encoded := source.get("data", source.get("blob")), str):
        about.append(text.size(len(encoded.rstrip("=")) * 3 // 4))
    elif "uri" not in source:
        return _indented(dump(block))
    return f"[{', '.join(about)}]"


def _indented(words: str) -> str:
    """JSON gets lines and indentation, with its values spelt as they were. Other text stays as it is."""
    if words.lstrip().startswith(("{", "[")):
        with suppress(*UNREADABLE, UnicodeError):
            return msgspec.json.format(words)
    return words


def _repeats(shown: str, structured: Any) -> bool:
    """The Python SDK wraps a value that is no object as `{"result": …}`."""
    values = [shown]
    with suppress(ValueError):
        values.append(load(shown))
    return any(structured in (value, {"result": value}) for value in values)
