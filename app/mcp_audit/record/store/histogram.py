"""Durations counted in buckets of 9% width.

A histogram is one integer with 32 bits for each bucket, so that adding two is a single addition.
"""

import math
import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

_PER_OCTAVE = 8
_BITS = 32
_ONE_IN = [1 << bucket * _BITS for bucket in range(64 * _PER_OCTAVE)]
_NARROW = 0x8000
_ABOVE_A_BYTE = int.from_bytes(b"\0\xff\xff\xff" * 64 * _PER_OCTAVE, "little")


def of(durations: Iterable[int]) -> int:
    return sum([_ONE_IN[int(math.log2(duration + 1) * _PER_OCTAVE)] for duration in durations])


def pack(histogram: int) -> bytes:
    """The first bucket in use, then the counts from there on: in one byte each if they all fit, and else in four."""
    first = ((histogram & -histogram).bit_length() - 1) // _BITS if histogram else 0
    counts = histogram >> first * _BITS
    packed = counts.to_bytes((counts.bit_length() + 7) // 8, "little")
    if counts & _ABOVE_A_BYTE:
        return first.to_bytes(2, "little") + packed
    return (first | _NARROW).to_bytes(2, "little") + packed[::4]


def unpack(packed: bytes) -> int:
    first = packed[0] | packed[1] << 8
    counts = bytearray(packed[2:])
    if first & _NARROW:
        counts = bytearray(4 * len(counts))
        counts[::4] = packed[2:]
    return int.from_bytes(counts, "little") << (first & ~_NARROW) * _BITS


def quantiles(histogram: int, shares: Sequence[float]) -> list[float]:
    """The middle of the bucket that holds each share, which is within 4.5% of the true value."""
    buckets = -(-histogram.bit_length() // _BITS)
    totals = list(accumulate(struct.unpack(f"<{buckets}I", histogram.to_bytes(buckets * 4, "little"))))
    return [2 ** ((bisect_left(totals, share * totals[-1]) + 0.5) / _PER_OCTAVE) - 1 for share in shares]
