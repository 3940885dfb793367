"""Reading journals, while they are written or after their writer has died."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from filelock import Timeout
from zlib_ng.zlib_ng import crc32

from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.events import Event
from mcp_audit.relay.journal.writer import (
    ACCESS_LOG,
    COUNT,
    MARK,
    PREFIX,
    SIGNATURE,
    remove_files,
    remove_run,
    run_lock,
    segment_path,
)

Position = tuple[int, int]
"""A segment's number, and an offset in it."""

START: Position = (0, 0)
_LARGEST = 2**30
_PIECE = 2**17
"""Bytes read at once: few enough to stay in the processor's cache while they are checked and decoded."""
_decode = msgspec.msgpack.Decoder(Event).decode


class EventsRead(msgspec.Struct):
    events: list[Event]
    ends: list[int]
    """Where each event ends."""
    position: Position
    damaged: int
    """Bytes that were passed over."""
    exhausted: bool
    """Whether this is all that the run has written so far."""
    size: int = 0


class Run(msgspec.Struct):
    """The files of one recording process, as they were when its folder was listed."""

    folder: Path
    name: str
    alive: bool
    segments: list[int]
    end: Position
    missed: int

    @property
    def is_access_log(self) -> bool:
        return ACCESS_LOG in self.name

    def read(self, position: Position, limit: int, most_events: int = 2500) -> EventsRead:
        """About `limit` bytes or `most_events` events from `position` on, all of one segment."""
        number, offset = position
        later = [found for found in self.segments if found > number]
        if later and (number not in self.segments or offset >= self._path(number).stat().st_size):
            number, offset = later.pop(0), 0
        if number not in self.segments:
            return EventsRead([], [], position, 0, True)
        with self._path(number).open("rb", buffering=0) as file:
            if not offset:
                offset = _after_signature(file.read(len(SIGNATURE)), self._path(number))
            read, needed = EventsRead([], [], (number, offset), 0, False), 0
            while (
                not read.exhausted
                and (not read.events or read.position[1] - offset < limit)
                and len(read.events) < most_events
            ):
                needed = _read_on(
                    read, file, max(needed + PREFIX.size, min(limit, _PIECE)), final=bool(later) or not self.alive
                )
        read.exhausted, read.size = read.exhausted and not later, read.position[1] - offset
        return read

    def size_from(self, position: Position) -> int:
        """The bytes from `position` to `end`."""
        total = 0
        for number in [number for number in self.segments if number >= position[0]]:
            with suppress(FileNotFoundError):
                size = self.end[1] if number == self.end[0] else self._path(number).stat().st_size
                total += max(0, size - position[1]) if number == position[0] else size
        return total

    def discard(self, position: Position | None) -> None:
        """Delete the segments before `position`; with None, all the run's files."""
        if position is None:
            remove_run(self.folder, self.name)
        else:
            remove_files(self._path(number) for number in self.segments if number < position[0])

    def _path(self, number: int) -> Path:
        return segment_path(self.folder, self.name, number)


def runs(folder: Path) -> list[Run]:
    """Every run that has files in `folder`, oldest first."""
    names = sorted({name.partition(".")[0] for name in os.listdir(folder) if name.endswith((".seg", ".missed"))})
    # A run that is found dead has written all it ever will, so ask that before listing its segments.
    alive = {name: _is_alive(folder, name) for name in names}
    segments: dict[str, list[int]] = {name: [] for name in names}
    for name, _, rest in (entry.partition(".") for entry in sorted(os.listdir(folder))):
        if name in segments and rest.endswith(".seg") and rest[:-4].isdecimal():
            segments[name].append(int(rest[:-4]))
    found = []
    for name, numbers in segments.items():
        with suppress(FileNotFoundError):  # Another indexer has just finished it.
            end = (numbers[-1], segment_path(folder, name, numbers[-1]).stat().st_size) if numbers else START
            found.append(Run(folder, name, alive[name], numbers, end, _missed(folder / f"{name}.missed")))
    return found


def segment_names(folder: Path) -> set[str]:
    """Cheaper than `runs`. Empty if the folder cannot be read."""
    with suppress(OSError):
        return {name for name in os.listdir(folder) if name.endswith(".seg")}
    return set()


def traffic_runs(folder: Path) -> list[Run]:
    """Those that a read waits for. If it waited for the access log, each read could hold up the next."""
    return [run for run in runs(folder) if not run.is_access_log]


def _read_on(read: EventsRead, file: BinaryIO, size: int, final: bool) -> int:
    """Add the next `size` bytes to `read`, and say how many the next event needs. `final` if no more will come."""
    number, offset = read.position
    file.seek(offset)
    data = file.read(size)
    events, ends, used, damaged, needed = scan(data, offset)
    read.exhausted = not file.read(1)
    if read.exhausted and final and used < len(data):
        resume = data.find(MARK, used + 1)
        read.exhausted, skip_to = resume < 0, len(data) if resume < 0 else resume
        damaged, used, needed = damaged + skip_to - used, skip_to, PREFIX.size
    read.events += events
    read.ends += ends
    read.position, read.damaged = (number, offset + used), read.damaged + damaged
    return needed


def scan(data: bytes, base: int) -> tuple[list[Event], list[int], int, int, int]:
    """Whole events, their ends past `base`, the bytes used, those damaged, and those that the next event needs."""
    events, ends, view = list[Event](), list[int](), memoryview(data)
    used = damaged = 0
    size, unpack = len(data), PREFIX.unpack_from
    while (start := used + PREFIX.size) <= size:
        mark, length, checksum = unpack(data, used)
        if mark == MARK and length <= _LARGEST:
            if (end := start + length) > size:
                return events, ends, used, damaged, end - used
            if crc32(record := view[start:end]) == checksum:
                try:
                    events.append(_decode(record))
                except (msgspec.DecodeError, UnicodeDecodeError):
                    damaged += end - used
                else:
                    ends.append(base + end)
                used = end
                continue
        resume = data.find(MARK, used + 1)
        resume = size - 1 if resume < 0 else resume
        damaged, used = damaged + resume - used, resume
    return events, ends, used, damaged, PREFIX.size


def _after_signature(first: bytes, path: Path) -> int:
    if first != SIGNATURE and first.startswith(SIGNATURE[:-2]):
        raise AuditError(f"The journal {path} was written by a newer mcp-audit. Upgrade to read it.")
    return len(first)


def _is_alive(folder: Path, run: str) -> bool:
    if not (folder / f"{run}.lock").exists():
        return False
    try:
        with run_lock(folder, run):
            return False
    except Timeout:
        return True


def _missed(path: Path) -> int:
    with suppress(FileNotFoundError):
        if len(data := path.read_bytes()) == COUNT.size:
            return int(COUNT.unpack(data)[0])
    return 0
