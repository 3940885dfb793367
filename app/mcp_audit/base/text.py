"""Formats recorded text, durations and sizes for display."""

import re
from functools import cache


@cache
def _controls(keep: str) -> re.Pattern[str]:
    low = "".join(character for character in map(chr, range(32)) if character not in keep)
    return re.compile(f"[{low}\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Escape control and text-direction characters, except those in `keep`."""
    if text.isprintable():
        return text
    return _controls(keep).sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    if milliseconds < 1000:
        return f"{milliseconds:.{1 if milliseconds < 100 else 0}f} ms"
    return f"{milliseconds / 1000:.1f} s" if milliseconds < 120_000 else f"{milliseconds / 60_000:.0f} min"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
