"""Read-only access to the files of a project that is not trusted."""

import json
import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from mcp_audit.errors import AuditError

MAX_BYTES = 128_000_000

T = TypeVar("T")


@dataclass(frozen=True)
class Folder:
    path: Path
    top: Path  # No link or include may lead outside this.

    @classmethod
    def at(cls, path: Path) -> "Folder":
        return cls(path, next((each for each in (path, *path.parents) if (each / ".git").exists()), path))

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def locks(self, *names: str) -> Iterator[tuple["Folder", str, str]]:
        """The locks that may cover this folder: its own, then those of workspaces above it in the same repository.

        Each comes as its folder, its name, and the way from there down to here.
        """
        for path in (self.path, *self.path.parents):
            above, member = Folder.at(path), "/".join(self.path.relative_to(path).parts)
            name = next(filter(above.has, names), None)
            if name and (not member or f'"{member}"' in above.text(name)):
                yield above, name, member
            if above.has(".git"):
                return

    def text(self, name: str) -> str:
        path = Path(os.path.realpath(self.path / name))
        if not path.is_relative_to(self.top):
            raise AuditError(f"{name} leads outside the project, so it is not read. Put a copy inside.")
        try:
            if not path.is_file() or path.stat().st_size > MAX_BYTES:
                raise AuditError(f"{name} is missing, or is not a file of at most {MAX_BYTES // 10**6} MB.")
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data))  # PowerShell's `>` writes UTF-16.
        except OSError as error:
            raise AuditError(f"Could not read {name}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise AuditError(f"{name} is not Unicode text. Save it as UTF-8.") from error

    def load(self, name: str, shape: type[T]) -> T:
        """Read a JSON file, or else a TOML one, and check its shape."""
        text = self.text(name)
        try:
            if name.endswith(".json"):
                return msgspec.json.decode(text, type=shape)
            return msgspec.convert(tomllib.loads(text), shape)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise broken(name, str(error)) from error


def broken(name: str, cause: str) -> AuditError:
    return AuditError(f"{name} is broken: {cause}. Repair it or make it anew.")
