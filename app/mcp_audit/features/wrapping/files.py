"""Plans the change to one settings file, and writes it."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mcp_audit.base.errors import AuditError
from mcp_audit.base.files import replacing
from mcp_audit.features.wrapping import clients, documents, editing


class FileChange:
    def __init__(self, path: Path, shim: str | None, only: Collection[str]) -> None:
        """Without a `shim`, servers are unwrapped. `only` names the servers to change; empty is all."""
        self.path = path
        self._before = _read(path)
        is_toml = path.suffix.lower() == ".toml"
        try:
            text = self._before.decode()
            root = documents.parse(text, is_toml)
        except (ValueError, RecursionError) as error:
            raise AuditError(f"Could not read {path}: {error}. Nothing was changed.") from None
        self.outcomes = [
            (
                name,
                editing.wrap(text, is_toml, name, server, shim)
                if shim
                else editing.unwrap(text, is_toml, server, bool(only)),
            )
            for name, server in clients.servers(root)
            if name in only or not only
        ]
        self._after = editing.apply(text, [edit for _, outcome in self.outcomes for edit in outcome.edits]).encode()

    @property
    def is_needed(self) -> bool:
        return self._after != self._before

    def write(self) -> None:
        if _read(self.path) != self._before:
            raise AuditError(f"{self.path} has changed since it was shown. Close its client, and run this again.")
        with replacing(self.path) as file:
            file.write(self._after)
            shutil.copymode(self.path, file.name)
            if sys.platform != "win32":
                with suppress(PermissionError):
                    os.chown(file.name, self.path.stat().st_uid, self.path.stat().st_gid)


def shim_path() -> str:
    """Absolute, since a desktop client does not have the shell's PATH."""
    folders = os.pathsep.join((os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts"), os.environ.get("PATH", "")))
    if not (found := shutil.which("mcp-audit", path=folders)):
        raise AuditError("The command mcp-audit is not installed, so a client could not run it. Install it with pipx.")
    return os.path.abspath(found)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise AuditError(f"Could not read {path}: {error.strerror}.") from None
