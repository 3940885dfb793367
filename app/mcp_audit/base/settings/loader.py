"""Loads settings from the file, the environment and flags. Each overrides the one before."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.base.settings import values
from mcp_audit.base.settings.schema import Settings

PREFIX = "MCP_AUDIT_"
FILE_NAME = "config.toml"

Table = dict[str, Any]


def flat_names(section: type = Settings, path: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Each setting as flags and variables name it (`log_file`), with its place in the file and its type."""
    for name, kind in _kinds(section).items():
        place = (*path, name)
        if inner := _section_in(kind):
            yield from flat_names(inner, place)
        else:
            yield "_".join(place), place, kind


def load(**flags: Any) -> Settings:
    """The settings in force. Flags go by flat name; those that are None or empty were not given."""
    given = overrides(flags)
    file = Path(given.get("config") or home(given) / FILE_NAME).expanduser()
    if "config" in given or os.path.exists(file):
        return load_table(_read(file), file, given)
    return load_table({}, None, given)


def overrides(flags: Table) -> Table:
    """What variables and flags set, by flat name."""
    return _environment() | {name: value for name, value in flags.items() if value not in (None, ())}


def home(given: Table) -> Path:
    return Path(given.get("home") or _default_home()).expanduser()


def load_table(table: Table, file: Path | None, given: Table) -> Settings:
    """The settings in `table`, which was read from `file`, overridden by `given`."""
    table = table | {"home": home(given).absolute()}
    if file:
        table = msgspec.to_builtins(_convert(table | {"config": file}, f"{file}", file.parent), enc_hook=values.encode)
    for name, value in given.items():
        *sections, key = _known()[name][0]
        inner = table
        for section in sections:
            inner[section] = inner.get(section) or {}
            inner = inner[section]
        inner[key] = value
    return _convert(table, f"the flags or {PREFIX}* variables", Path())


def dump(settings: Settings) -> bytes:
    """Settings as bytes, to hand to a child process. They hold secrets: use a pipe."""
    return msgspec.json.encode(settings, enc_hook=values.encode)


def restore(dumped: bytes) -> Settings:
    return msgspec.json.decode(dumped, type=Settings, dec_hook=values.decode)


def _default_home() -> Path:
    import platformdirs

    return platformdirs.user_state_path("mcp-audit", appauthor=False)


@cache
def _known() -> dict[str, tuple[tuple[str, ...], Any]]:
    return {name: (place, kind) for name, place, kind in flat_names()}


@cache
def _kinds(section: type) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section)}


def _section_in(kind: Any) -> type | None:
    options = (kind,) if get_origin(kind) in (None, dict, tuple) else get_args(kind)
    return next((option for option in options if type(option) is type(Settings)), None)


def _environment() -> Table:
    found: Table = {}
    for variable, text in os.environ.items():
        if not variable.startswith(PREFIX) or not text:
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name not in (known := _known()):
            _refuse_misspelt(variable, [PREFIX + name.upper() for name in known])
            continue
        found[name] = _from_text(variable, text.strip(), known[name][1])
    return found


def _refuse_misspelt(variable: str, variables: list[str]) -> None:
    """Only near misses are errors, since Kubernetes sets variables with our prefix for a service named mcp-audit."""
    import difflib

    if nearest := difflib.get_close_matches(variable, variables, n=1, cutoff=0.92):
        raise AuditError(f"There is no setting {variable}. Did you mean {nearest[0]}?")


def _from_text(variable: str, text: str, kind: Any) -> Any:
    if kind is bool:
        return {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(text.lower(), text)
    if get_origin(kind) not in (tuple, dict):
        return text
    if text[0] not in "[{":
        return [item.strip() for item in text.split(",")]
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise AuditError(f"{variable} is not valid JSON: {error}. Correct it.") from None


def _read(file: Path) -> Table:
    import tomllib

    try:
        table: Table = expand(tomllib.loads(file.read_text("utf-8-sig")), file)
    except OSError as error:
        raise AuditError(f"Could not read the settings file {file}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise AuditError(f"The settings file {file} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise AuditError(f"The settings file {file} is not valid TOML: {error}. Correct that line.") from None
    if misplaced := {"home", "config"} & table.keys():
        name = misplaced.pop()
        raise AuditError(f"{file} cannot set {name!r}. Use {PREFIX}{name.upper()}.")
    # Like every path in the file, these are relative to its folder, not to the working directory.
    for owner, key in ((table, "db"), (table.get("log", {}), "file")):
        path = owner.get(key) if isinstance(owner, dict) else None
        if not isinstance(path, str) or path == "-" or "://" in path:
            continue
        if key != "db" or not values.CONNECTION_STRING.match(path):
            owner[key] = str(file.parent.absolute() / Path(path).expanduser())
    return table


def expand(value: Any, file: Path, *, keep_unset: bool = False) -> Any:
    """Replace each `${NAME}` from the environment."""

    def variable(found: re.Match[str]) -> str:
        if not (os.environ.get(found[1]) or keep_unset):
            raise AuditError(
                f"{file} uses ${{{found[1]}}}, which is not set. Set that environment variable before mcp-audit starts."
            )
        return os.environ.get(found[1]) or found[0]

    if isinstance(value, dict):
        return {key: expand(item, file, keep_unset=keep_unset) for key, item in value.items()}
    if isinstance(value, list):
        return [expand(item, file, keep_unset=keep_unset) for item in value]
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else value


def _convert(table: Table, source: str, folder: Path) -> Settings:
    def decode(kind: type, value: object) -> object:
        return values.decode(kind, folder / Path(value).expanduser() if kind is Path and type(value) is str else value)

    try:
        return msgspec.convert(_normalised(table, Settings, ""), Settings, strict=False, dec_hook=decode)
    except AuditError as error:
        raise AuditError(f"Bad setting in {source}: {error}") from None
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        reason = f"{place.rstrip('`') or 'top level'}: {problem.rstrip('.')}."
        raise AuditError(f"Bad setting in {source}: {reason}") from None


def _normalised(value: Any, kind: Any, place: str) -> Any:
    """`value` with each choice in lower case. An unknown key or choice is refused with what was likely meant."""
    if (section := _section_in(kind)) and isinstance(value, dict):
        fields = _kinds(section)
        if unknown := [key for key in value if key not in fields]:
            raise AuditError(f"there is no key '{place}{unknown[0]}'. {suggestion(unknown[0], fields)}")
        return {key: _normalised(item, fields[key], f"{place}{key}.") for key, item in value.items()}
    if get_origin(kind) is dict and isinstance(value, dict):
        return {key: _normalised(item, get_args(kind)[1], f"{place}{key}.") for key, item in value.items()}
    if get_origin(kind) is tuple and isinstance(value, list | tuple):
        return [_normalised(item, get_args(kind)[0], f"{place[:-1]}[{index}].") for index, item in enumerate(value)]
    if get_origin(kind) is Literal:
        if (choice := str(value).strip().lower()) not in get_args(kind):
            raise AuditError(f"{place[:-1]} cannot be {value!r}. Use one of: {', '.join(get_args(kind))}.")
        return choice
    return value
