"""Settings of the interpreter and its libraries, for our own processes."""

import gc
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_SQLITE_CONFIG_MEMSTATUS = 9


def skip_httpx_command_line() -> None:
    """httpx imports its own command line if Rich is installed, which takes 60 ms and 4 MB."""
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def tune_for_throughput() -> None:
    """Call it once all is imported."""
    # A call leaves no cycles behind, so collecting often would only rescan the objects of open calls.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    # glibc gives each large buffer back to the system and faults it in again, page by page.
    _glibc("mallopt", _M_TRIM_THRESHOLD, 16 * 2**20)
    _glibc("mallopt", _M_MMAP_THRESHOLD, 2 * 2**20)
    _glibc("mallopt", _M_ARENA_MAX, 1)


def yield_to_indexer() -> None:
    """On a core that both keep busy, the indexer needs the larger share, or the journal grows until it is full."""
    if sys.platform == "linux":  # There it holds for this thread alone, so a restarted indexer does not inherit it.
        with suppress(OSError):
            os.nice(2)


def stop_sqlite_memory_statistics() -> None:
    """SQLite takes a lock to count each allocation, which is a tenth of an insert. No database may be open."""
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError):  # Some builds of Python hide SQLite's functions.
            import _sqlite3
            import ctypes

            sqlite = ctypes.CDLL(_sqlite3.__file__)
            configure, initialize = sqlite.sqlite3_config, sqlite.sqlite3_initialize
            sqlite.sqlite3_shutdown()
            configure(_SQLITE_CONFIG_MEMSTATUS, 0)
            initialize()


def give_back_memory() -> None:
    """Call it now and then. Large payloads fragment the heap, and glibc never returns those gaps by itself."""
    gc.collect()
    _glibc("malloc_trim", 0)


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError):
            import ctypes

            getattr(ctypes.CDLL(None), function)(*arguments)
