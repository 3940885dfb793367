"""Standard streams that may be closed or full, or whose reader may leave."""

import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO


class OutputError(Exception):
    """Standard output failed. It is no OSError, so that nothing takes it for the failure of a file or a socket."""


class _Output(io.FileIO):
    """Remembers its first failure, and drops all that is written after it."""

    failure: OSError | None = None
    ignored: type[OSError] | tuple[()] = ()
    """The failures that do not stop the command."""

    def write(self, data: Any, /) -> int:
        if not self.failure:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
                if not isinstance(error, self.ignored):
                    raise OutputError from error
        return len(data)


_stdout: _Output | None = None


def install() -> None:
    """Replace the process's streams, except terminals. A message that stderr cannot take is dropped."""
    global _stdout
    # A missing stream becomes one that is at its end, and that cannot be written.
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    if not (sys.stdout and sys.stdout.isatty()):
        _stdout, sys.stdout = _reopened(sys.stdout)
    if not (sys.stderr and sys.stderr.isatty()):
        stderr, sys.stderr = _reopened(sys.stderr)
        stderr.ignored = OSError


def _reopened(stream: TextIO | None) -> tuple[_Output, TextIO]:
    raw = _Output(stream.fileno() if stream else os.open(os.devnull, os.O_RDONLY), "w", closefd=False)
    by_line = isinstance(stream, io.TextIOWrapper) and (stream.line_buffering or stream.write_through)
    return raw, io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", line_buffering=by_line)


def go_on_after_closed_pipe() -> None:
    """For a command that must reach its result, even if nobody reads its report."""
    if _stdout:
        _stdout.ignored = BrokenPipeError


def flush() -> OSError | None:
    """Returns why some of the standard output was lost, if it was."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OutputError, OSError, ValueError):  # `mock` closes its output.
            stream.flush()
    return _stdout.failure if _stdout else None
