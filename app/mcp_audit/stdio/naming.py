"""A name for a server that was given none, and the secrets that it was started with."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Final

from mcp_audit.capture.secrets import keys_in_path

_LAUNCHERS = (
    r"npx|npm|pnpm|pnpx|yarn|bunx?|deno|node|tsx|uvx?|pipx|poetry|py|pythonw?[\d.]*"
    r"|docker|podman|java|dotnet|go|ruby|env|cmd|(ba|z)?sh"
)
_VERBS: Final = {"run", "exec", "dlx", "tool", "x", "/c"}
_TAKE_A_VALUE: Final = {
    *("--from", "--with", "--python", "--directory", "--project", "--package", "--spec", "--index", "--extra"),
    *("--env", "--env-file", "--volume", "--mount", "--name", "--network", "--user", "--workdir", "--platform"),
    *("--entrypoint", "--pull", "--import", "--require", "-e", "-v", "-p", "-w", "-r", "-X", "-W", "-cp"),
}
_SAY_NOTHING: Final = {
    "index",
    "main",
    "__main__",
    "cli",
    "dist",
    "build",
    "src",
    "lib",
    "bin",
    "out",
    "server",
    "mcp",
    "..",
}
_ENDING = r"(?i)\.(exe|cmd|bat|py|[cm]?[jt]s|jar|dll|rb|sh|go|git)$"


def server_name(command: Sequence[str]) -> str:
    """`npx -y @scope/server-git@2 /repo` is `server-git`, and `node weather/dist/index.js` is `weather`."""
    name, words = _short(command[0]), iter(command[1:])
    for word in words:
        if not re.fullmatch(_LAUNCHERS, name) or word in ("-c", "--eval") or (name, word) == ("node", "-e"):
            break
        if word in _TAKE_A_VALUE or (word == "-u" and name in ("docker", "podman")):
            next(words, None)
        elif not word.startswith("-") and word not in _VERBS and not re.match(r"\w+=(?!=)", word):
            name = _short(word) or name
    return name or "server"


def _short(word: str) -> str:
    path = PureWindowsPath(re.sub(r"(?<=[^/\\])(@|==)[^/\\]*$|(?<=\w\w):[\w.-]+$", "", word))  # Takes either slash.
    parts = [*path.parts[bool(path.anchor) : -1], re.sub(_ENDING, "", path.name)]
    if word.startswith("@") and parts[-1] in _SAY_NOTHING:
        return "-".join(parts)[1:81]
    return next((part for part in reversed(parts) if part not in _SAY_NOTHING), parts[-1])[:80]


def known_secrets(
    command: Sequence[str], environment: Mapping[str, str], is_secret_name: Callable[[str], bool]
) -> Iterator[str]:
    """Values to hide wherever they turn up: servers repeat their keys in errors and logs."""
    named = [(name, value) for name, value in environment.items() if name not in ("PWD", "OLDPWD")]
    for before, word in zip(("", *command), command, strict=False):
        named.append((before, word) if before.startswith("-") and "=" not in before else ("", ""))
        named.append(word.partition("=")[::2])
        yield from keys_in_path(word)
    for name, value in named:
        if is_secret_name(name) and not value.startswith("--") and not (os.path.isabs(value) and os.path.exists(value)):
            yield re.sub(r"(?i)^(bearer|basic) +", "", value.strip())
            yield from (line for line in value.splitlines() if len(line) >= 16 and not line.startswith("-----"))
