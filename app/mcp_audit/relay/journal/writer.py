"""Writing the journal: append-only segment files with one writer.

A run of a recording process owns `RUN.lock` while it lives, and writes `RUN.00000001.seg` and so on. A segment is
`SIGNATURE`, then records: `MARK`, the length and CRC-32 of a MessagePack event, and that event.
"""

import itertools
import os
import struct
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final

import msgspec
from filelock import FileLock
from zlib_ng.zlib_ng import crc32

from mcp_audit.base import times
from mcp_audit.base.files import private, replacing, sync
from mcp_audit.protocol.events import Event

SIGNATURE: Final = b"mcp-audit journal 1\n"
MARK: Final = b"\xc1\xfe"
"""Neither byte occurs in UTF-8, so a reader finds the next record quickly after damage."""
PREFIX: Final = struct.Struct("<2sII")
COUNT: Final = struct.Struct("<Q")
SEGMENT_SIZE: Final = 8 * 2**20
IMPORT: Final = "-import"
"""In the name of a run that holds sessions from files."""
ACCESS_LOG: Final = "-access"
"""In the name of a run that holds entries of the access log, and no traffic."""

_FLAGS: Final = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_encode = msgspec.msgpack.Encoder().encode


def new_launch() -> str:
    """Names one start of a command. The names of its runs, one for each worker, begin with this."""
    return f"{times.now():014x}{os.urandom(2).hex()}"


def launch_time(launch: str) -> int:
    return int(launch[:14], 16)


def segment_path(folder: Path, run: str, number: int) -> Path:
    return folder / f"{run}.{number:08}.seg"


def run_lock(folder: Path, run: str) -> FileLock:
    return FileLock(folder / f"{run}.lock", timeout=0, mode=0o600, thread_local=False)


def remove_run(folder: Path, run: str) -> None:
    """Delete as many of a run's files as can be deleted now."""
    with suppress(OSError):
        remove_files(sorted(folder.glob(f"{run}.*")))


def remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # Windows refuses while it is open; the indexer's next round tries again.
            path.unlink()


def backlog_share(folder: Path, limit: int) -> float:
    """The segments that wait for the indexer, as a share of `limit` or of the free space, whichever is less.

    The newest segment of each run is left out, since it stays when it has been indexed.
    """
    total = 0
    with suppress(OSError):
        names = sorted(name for name in os.listdir(folder) if name.endswith(".seg"))
        for name, following in itertools.pairwise(names):
            if name.partition(".")[0] == following.partition(".")[0]:
                with suppress(FileNotFoundError):
                    total += (folder / name).stat().st_size
        if total:
            import shutil

            limit = min(limit, shutil.disk_usage(folder).free)
    return total / max(limit, 1)


def encode(event: Event) -> bytes:
    """An event as a record of a segment."""
    data = _encode(event)
    return PREFIX.pack(MARK, len(data), crc32(data)) + data


def write_imported_run(folder: Path, events: Iterable[Event]) -> None:
    """Write a run that has ended already. It is one segment, so it appears whole or not at all."""
    run = f"{new_launch()}{IMPORT}-{os.urandom(4).hex()}"
    with replacing(segment_path(folder, run, 1)) as file:
        file.write(SIGNATURE)
        file.writelines(map(encode, events))


class Journal:
    """Once `append` returns, an event survives the death of this process; a second later, a power cut too."""

    def __init__(self, folder: Path, launch: str, limit: int = 2**62) -> None:
        self.run = f"{launch}-{os.urandom(4).hex()}"
        self._folder = folder
        self._limit = limit
        self.fill = backlog_share(folder, limit)
        """The share of the room for unindexed traffic that is in use."""
        self._owner = run_lock(folder, self.run)
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._retired: list[int] = []
        self._file = -1
        self._number = self._size = self._missed = 0
        self._unsynced = False
        with ExitStack() as on_failure:  # On a full disk, each attempt would leave files and a descriptor behind.
            on_failure.callback(remove_run, folder, self.run)
            on_failure.enter_context(self._owner)
            # Written now, because overwriting it later needs no room on a full disk.
            self._missed_file = private(str(folder / f"{self.run}.missed"), _FLAGS)
            on_failure.callback(os.close, self._missed_file)
            os.write(self._missed_file, COUNT.pack(0))
            self._rotate()
            on_failure.pop_all()
        self._syncer = threading.Thread(target=self._sync_each_second, name="journal-sync", daemon=True)
        self._syncer.start()

    def append(self, event: Event) -> None:
        self.write(encode(event))

    def write(self, records: bytes) -> None:
        """Raises OSError, and then leaves nothing of the records behind."""
        with self._writing:
            if self._size >= SEGMENT_SIZE or self._size * 8 >= self._limit:
                self._rotate()
                self.fill = backlog_share(self._folder, self._limit)
            try:
                written = os.write(self._file, records)
                while written < len(records):
                    written += os.write(self._file, memoryview(records)[written:])
            except OSError:
                os.ftruncate(self._file, self._size)
                os.lseek(self._file, self._size, os.SEEK_SET)
                raise
            self._size += written
            self._unsynced = True

    def count_missed(self, frames: int) -> None:
        """Tell the indexer of frames that passed unrecorded."""
        with self._writing, suppress(OSError):
            self._missed += frames
            os.lseek(self._missed_file, 0, os.SEEK_SET)
            os.write(self._missed_file, COUNT.pack(self._missed))

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._syncer.join()
        with self._writing:
            self._retired += (self._file, self._missed_file)
            self._file = self._missed_file = -1
            self._size = 0
        self._sync()
        self._owner.release()

    def _rotate(self) -> None:
        path = segment_path(self._folder, self.run, self._number + 1)
        draft = path.with_suffix(".new")  # A segment never shows without its signature.
        with open(draft, "wb", opener=private) as file:
            file.write(SIGNATURE)
        draft.replace(path)
        opened = private(str(path), _FLAGS & ~os.O_EXCL)
        if self._file >= 0:
            self._retired.append(self._file)
        self._file, self._number, self._size = opened, self._number + 1, os.lseek(opened, 0, os.SEEK_END)

    def _sync_each_second(self) -> None:
        while not self._closed.wait(1):
            if self._unsynced or self.fill >= 1:
                self.fill = backlog_share(self._folder, self._limit)
            if self._unsynced:
                self._sync()

    def _sync(self) -> None:
        with self._writing:
            retired, current, self._retired, self._unsynced = self._retired, self._file, [], False
        for file in (*retired, current):
            with suppress(OSError):
                if os.fstat(file).st_nlink:  # A segment that is indexed and deleted need never reach the disk.
                    sync(file)
        for file in retired:
            os.close(file)
