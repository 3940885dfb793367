"""Files that appear whole or not at all."""

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mcp_audit.base.errors import AuditError

_temporary_folders: set[Path] = set()


@contextmanager
def temporary_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A private folder that is removed when the block ends."""
    folder = parent / f"{prefix}{os.urandom(6).hex()}"
    _temporary_folders.add(folder)  # Before it exists, since a signal may come at any time.
    try:
        folder.mkdir(0o700)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _temporary_folders.discard(folder)


def remove_temporary_folders_on_signal() -> None:
    """SIGTERM and SIGHUP still end the process at once. Commands that stop gracefully set their own handlers."""

    def end(number: int, _frame: object) -> None:
        for folder in list(_temporary_folders):
            shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process survives the signal.

    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, end)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a private file that takes the place of `path` once the block has ended without error."""
    try:
        if path.exists() and not path.is_file():  # A pipe or device is written to, never replaced.
            with path.open("wb") as file:
                yield file
            return
        path = path.resolve()
        with temporary_folder(path.parent, f".{path.name}.") as folder:
            draft = folder / "draft"
            with open(draft, "wb", opener=private) as file:
                yield file
                file.flush()
                sync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise AuditError(f"Could not write {path}: {error.strerror}. Choose another place.") from error


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def sync(descriptor: int) -> None:
    """Make what was written outlast a power cut. On macOS, `fsync` leaves it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network file systems have only `fsync`.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
