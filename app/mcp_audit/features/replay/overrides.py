"""Applies the user's `--secret` and `--set` values to recorded requests."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.recording import Object
from mcp_audit.features.replay.views import Missing
from mcp_audit.protocol.difference import Path, dump, load, parse_path, path_text
from mcp_audit.protocol.jsontext import is_json
from mcp_audit.relay.redaction.redactor import MARKED_VALUE, MARKER


def fingerprint(marker: str) -> str:
    return marker.strip("[]").removeprefix("redacted:")


class Overrides:
    """Replaces redaction markers with their secrets, and lists what is still missing."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets = {fingerprint(name.strip().lower()): value for name, value in secrets.items()}
        self._unused = set(self._secrets)
        self._missing: dict[str, Missing] = {}
        self.values = set(self._secrets.values())
        """To be redacted wherever they appear."""

    @property
    def missing(self) -> list[Missing]:
        return list(self._missing.values())

    def add_missing(self, what: str, remedy: str, secret: str | None = None) -> None:
        self._missing.setdefault(secret or what, Missing(what, remedy, secret))

    def text(
        self, text: str, where: str, otherwise: str = "", *, encode: Any = str, issued: Container[str] = ()
    ) -> str:
        """`otherwise` is another way to supply what this text lacks. The server will give the markers in `issued`."""

        def value(marker: str) -> str:
            name = fingerprint(marker)
            self._unused.discard(name)
            if name not in self._secrets and marker in issued:
                return marker
            if name not in self._secrets or MARKER.search(self._secrets[name]):
                self.add_missing(f"{where} was redacted.", f"Supply it with --secret {name}=VALUE{otherwise}.", name)
                return marker
            return str(encode(self._secrets[name]))

        return MARKED_VALUE.sub(lambda found: value(found[1]), text)

    def document(self, document: Object, where: str, editable: bool = False, issued: Container[str] = ()) -> Object:
        """The document itself if it holds no marker, or else a filled copy."""
        if not MARKER.search(whole := dump(document)):
            return document
        for path, container, key in list(strings(copy := load(whole))):
            text = container[key]
            place = f"{path_text(path)} of {where}"
            is_argument = editable and path[0] == "arguments" and len(path) > 1
            otherwise = f", or --set {path_text(path[1:])}=VALUE" if is_argument else ""
            encode = _escaped if _holds_json(text) else str
            container[key] = self.text(text, place, otherwise, encode=encode, issued=issued)
        if isinstance(omitted := copy.get("arguments"), str) and _holds_json(omitted):  # By `omit.arguments`.
            copy["arguments"] = load(omitted)
        filled: Object = load(self.text(dump(copy), f"A key in {where}", encode=_escaped, issued=issued))
        return filled

    def edit(self, params: Object, edit: str) -> None:
        """Apply `PATH=VALUE` to the arguments. What was text stays text, unless it is `PATH:=JSON`."""
        name, equals, text = edit.partition("=")
        if not (equals and name):
            raise AuditError("--set takes PATH=VALUE, such as --set limit=5 or --set filter.state=open.")
        path = parse_path(name.removesuffix(":").strip())
        if "uri" in params and path == ("uri",):
            params["uri"] = text
            return
        if not isinstance(params.get("arguments"), dict):
            params["arguments"] = {}
        container = _container(params["arguments"], path)
        old = container.get(path[-1]) if isinstance(container, dict) else container[path[-1]]
        container[path[-1]] = new = _json(text) if name.endswith(":") else _value(text, old)
        if isinstance(old, str) and MARKER.search(old):
            self.values.add(new if isinstance(new, str) else dump(new))

    def refuse_unused(self) -> None:
        if self._unused:
            raise AuditError("A --secret names no marker of this replay. Run it without, to see which are needed.")


def strings(document: Any) -> Iterator[tuple[Path, Any, str | int]]:
    """Each string value's path, with its container and its key there."""
    stack: list[tuple[Path, Any]] = [((), document)]
    while stack:
        path, container = stack.pop()
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, str):
                yield (*path, key), container, key
            elif isinstance(value, dict | list):
                stack.append(((*path, key), value))


def _container(arguments: Object, path: Path) -> Any:
    container: Any = arguments
    for depth, step in enumerate(path, 1):
        if isinstance(container, list) and step == len(container):
            container.append({})
        fits = (
            isinstance(container, dict)
            if isinstance(step, str)
            else isinstance(container, list) and step < len(container)
        )
        if not fits:
            raise AuditError(f"The arguments have no place {path_text(path[:depth])}. Set the whole of what holds it.")
        if depth < len(path):
            container = container.setdefault(step, {}) if isinstance(container, dict) else container[step]
    return container


def _json(text: str) -> Any:
    try:
        return load(text)
    except ValueError as error:
        raise AuditError(f"The value after := is not JSON ({error}). For plain text, use =.") from None


def _value(text: str, old: object) -> Any:
    with suppress(ValueError):
        value = load(text)
        if is_json(text.encode(errors="replace")) and (not isinstance(old, str) or isinstance(value, str)):
            return value
    return text


def _holds_json(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(load(text), dict | list)
    return False


def _escaped(text: str) -> str:
    return dump(text)[1:-1]
