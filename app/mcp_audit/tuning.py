"""Settings of the interpreter and the allocator, for our own long-running processes."""

import gc
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def tune_for_throughput(spare_bytes: int = 16 * 2**20) -> None:
    """Call it once all is imported. Up to `spare_bytes` of freed memory are kept for the next use."""
    # A call leaves no cycles behind, so collecting often would only walk what is open again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError):
            import ctypes

            # glibc gives each large buffer back to the system and faults it in again, page by page.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_TRIM_THRESHOLD, spare_bytes)
            mallopt(_M_MMAP_THRESHOLD, 2 * 2**20)
            mallopt(_M_ARENA_MAX, 1)
