"""The edits that wrap and unwrap one server. They only insert, and later remove, so unwrapping restores the bytes."""

import json
import re
import shlex
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from mcp_audit.features.wrapping.documents import Value

_URL_KEYS = ("url", "httpUrl", "serverUrl")


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class ServerChange(NamedTuple):
    """What is said of a server. It quotes no argument, variable or URL, since those hold secrets."""

    message: str
    edits: tuple[Edit, ...] = ()


def wrap(text: str, is_toml: bool, name: str, server: Value, shim: str) -> ServerChange:
    command, arguments = server.members.get("command"), server.members.get("args")
    if not (command and command.string):
        if any(key in server.members for key in _URL_KEYS):
            return ServerChange("has a URL. To record it, point the client at the proxy: mcp-audit http --target URL")
        return ServerChange("has no command.")
    if _is_shim(command):
        return ServerChange("runs mcp-audit already.")
    if arguments and arguments.items is None:
        return ServerChange("is left as it is, since its args are not a list.")
    if " " in command.string and not (arguments and arguments.items) and not Path(command.string).exists():
        return ServerChange("is left as it is, since its command holds its arguments. Move them to args first.")
    words = [json.dumps(word, ensure_ascii=False) for word in ("stdio", "--name", name, "--")]
    inserted = ", ".join([*words, text[command.start : command.end]])
    if arguments:
        # The space tells an empty list from one that we add.
        addition = Edit(arguments.start + 1, arguments.start + 1, inserted + (", " if arguments.items else " "))
    else:
        addition = _new_arguments(text, is_toml, command, inserted)
    replacement = Edit(command.start, command.end, json.dumps(shim, ensure_ascii=False))
    rest = " …" if arguments and arguments.items else ""
    wrapped = shlex.join([shim, "stdio", "--name", name, "--", command.string])
    return ServerChange(f"{shlex.quote(command.string)}{rest} becomes {wrapped}{rest}", (replacement, addition))


def unwrap(text: str, is_toml: bool, server: Value, is_named: bool = False) -> ServerChange:
    """A shim that is not as `wrap` writes it is the user's own work, and goes only if the user named its server."""
    command, arguments = server.members.get("command"), server.members.get("args")
    items = (arguments and arguments.items) or []
    words = [item.string for item in items]
    if not (command and arguments and _is_shim(command) and words[:1] in (["stdio"], ["--"]) and "--" in words[:-1]):
        return ServerChange("is not wrapped.")
    options = words[: words.index("--")]
    is_ours = options[:-1] == ["stdio", "--name"] and command.string != PureWindowsPath(command.string or "").name
    if not (is_ours or is_named):
        return ServerChange("is left as it is, since its shim was added or changed by hand. --server NAME removes it.")
    lost = [word.partition("=")[0] for word in options if word and word.startswith("--") and not is_ours]
    program = items[len(options) + 1]
    inserted = text[items[0].start : program.end]
    added = _new_arguments(text, is_toml, command, inserted)
    if text.startswith(added.text, added.start):
        removal = Edit(added.start, added.start + len(added.text), "")
    else:
        # A client may have written each argument on its own line since.
        after = re.compile(r"(?:\s*,)?" + (r"\s*" if "\n" in inserted else " ?")).match(text, program.end)
        removal = Edit(items[0].start, after.end() if after else program.end, "")
    replacement = Edit(command.start, command.end, text[program.start : program.end])
    and_options = f" and its {', '.join(lost)}" if lost else ""
    return ServerChange(f"runs {program.string} without the shim{and_options}.", (replacement, removal))


def apply(text: str, edits: list[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _is_shim(command: Value) -> bool:
    return PureWindowsPath(command.string or "").stem == "mcp-audit"


def _new_arguments(text: str, is_toml: bool, command: Value, inserted: str) -> Edit:
    """An `args` member after `command`, spelt and indented as that is."""
    key = "args".join(text[command.key_start : command.start].rsplit("command", 1))
    indentation = text[text.rfind("\n", 0, command.key_start) + 1 : command.key_start]
    new_line = ("\r\n" if "\r\n" in text else "\n") + indentation.removeprefix("\ufeff")
    if command.has_own_line:
        line_end = re.compile(r"\r?\n|\Z").search(text, command.end)
        place = line_end.start() if line_end else len(text)
        return Edit(place, place, f"{new_line}{key}[{inserted}]")
    separator = " " if indentation.strip() or is_toml else new_line
    return Edit(command.end, command.end, f",{separator}{key}[{inserted}]")
