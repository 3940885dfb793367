"""The bitmap of one block. A hash's bit is at its remainder by the bitmap's length, which is a power of two."""

import os

import zstandard

from mcp_audit.record.search import grams

MOST_BYTES = 2**grams.HASH_BITS // 8
_GRAMS_AT_ONCE = 2**15
"""So that the work stays in the processor's cache."""
_BITS_PER_GRAM = 6


def of_payloads(size: int, payloads: list[bytes], compressed: list[bytes]) -> bytes | None:
    """A bitmap of `size` bytes, or None if a blob is damaged. Call it in a helper process, as NumPy takes 16 MB."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or the import starts a thread for each core.
    import numpy as np

    seen = np.zeros(8 * size, np.bool_)

    def add(text: bytes) -> None:
        # Four passes over grams that lie side by side take less time than one over grams that overlap.
        for offset in range(min(grams.GRAM, len(text))):
            words = np.frombuffer(text, "<u4", (len(text) - offset) // grams.GRAM, offset)
            for start in range(0, len(words), _GRAMS_AT_ONCE):
                hashes = words[start : start + _GRAMS_AT_ONCE] * np.uint32(grams.MULTIPLIER)
                hashes >>= 32 - grams.HASH_BITS
                hashes &= len(seen) - 1
                seen[hashes.astype(np.intp)] = True

    add(grams.normal_text(payloads))
    try:
        for blob in compressed:
            add(grams.normal_text([zstandard.decompress(blob)]))
    except zstandard.ZstdError:
        return None
    return np.packbits(seen, bitorder="little").tobytes()


def shrunk(bits: int, size: int, least: int) -> bytes:
    """The bitmap of `size` bytes, halved for as long as it has more room than its grams need. Empty if it has none."""
    count = bits.bit_count()
    while size > least and size // 2 * 8 >= count * _BITS_PER_GRAM:
        size //= 2
        high, low = bits >> (8 * size), bits & ((1 << (8 * size)) - 1)
        bits = high | low
    return bits.to_bytes(size, "little") if count else b""
