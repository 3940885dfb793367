"""Where an export, a report or a log may go."""

import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state

_FRAME_START = re.compile(r'[^{]*\{"id": ?\d+, ?"session_id": ?[^,]+, ?"call_id":')


def destination(settings: Settings, name: str) -> Path:
    """The path that `name` stands for, unless writing there would destroy the record or the settings."""
    path, database = Path(os.path.expanduser(name)), state.database(settings)
    own = [f"{database}{suffix}" for suffix in ("", "-wal", "-shm")]
    if settings.config:
        own.append(str(settings.config))
    own += [str(settings.home / key) for key in ("admin.token", "chain.key", "chain.pub", "node.id", "redaction.key")]
    if os.path.realpath(path) in map(os.path.realpath, own):
        raise AuditError(f"{name} is the recorder's own database, key or settings file. Choose another name.")
    return path


def report_destination(settings: Settings, name: str | Path | None, inputs: Iterable[str | Path | None]) -> Path | None:
    """None for standard output. A report takes the place of no input, where `-` is stdin, and of no session file."""
    if name is None or str(name) == "-":
        return None
    path = destination(settings, str(name))
    if os.path.isfile(path):
        if any(_is_same_file(path, each) for each in inputs if each):
            raise AuditError(f"The report would take the place of {name}, which is being read. Choose another name.")
        if _is_session_file(path):
            raise AuditError(f"The report would take the place of the session file {name}. Choose another name.")
    return path


def _is_same_file(path: Path, other: str | Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(path.stat(), os.stat(sys.stdin.fileno() if other == "-" else other))
    return False


def _is_session_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(800)
        return _FRAME_START.match(start.decode(json.detect_encoding(start), "replace")) is not None
    return False
