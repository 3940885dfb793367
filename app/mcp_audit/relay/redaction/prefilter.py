"""A scan with Hyperscan, several times as fast as RE2's, that rules out most payloads.

It only decides whether RE2 needs to look, so its patterns may match more than the hints do, but never less.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

log = logging.getLogger("mcp_audit")

COMPILE_AFTER: Final = 2**18
"""Compiling takes half a second, so it waits until this many bytes have come."""
_QUICK_TO_UNESCAPE: Final = 2**19
_AT_SIGN: Final = ord("@")
_UNUSUAL: Final = rb"[\x00\x0b]"
"""A NUL may mean UTF-16. A vertical tab is white space to Hyperscan, but not to RE2."""


class _Database(threading.local):
    """Each thread gets working memory of its own."""

    def __init__(self, compiled: Any) -> None:
        import hyperscan

        self.parts = compiled.scan, hyperscan.Scratch(compiled)


class Prefilter:
    def __init__(self, patterns: Sequence[bytes], decoders: Mapping[int, Callable[[bytes], bytes]]) -> None:
        """The first patterns may be for escapes that could hide a match. `decoders` undo those, by their index."""
        self._decoders = decoders
        self._patterns = [*patterns, _UNUSUAL]
        self._bytes_left = COMPILE_AFTER
        self._main: _Database | None = None

    def may_match(self, data: bytes, levels: int = 2) -> bool:
        """It looks behind so many levels of escapes."""
        if self._main is None:
            self._count(len(data))
            return True
        escapes: list[int] = []
        try:
            scan, scratch = self._main.parts
            scan(data, self._stop_unless_escape, 0, escapes, scratch)
            if _AT_SIGN in data:
                scan, scratch = self._user_in_url.parts
                scan(data, _stop, 0, None, scratch)
        except self._stopped:
            return True
        if not escapes:
            return False
        if not levels or len(data) > _QUICK_TO_UNESCAPE:
            return True
        for pattern in sorted(escapes):
            data = self._decoders[pattern](data)
        return self.may_match(data, levels - 1)

    def compile(self) -> None:
        """Hyperscan is not built for every platform. Without it, RE2 reads everything."""
        from mcp_audit.base import offload  # The shim never compiles, and must not load asyncio.

        try:
            import hyperscan
        except ImportError:
            return
        # These stop the scan at every URL, so they run only on text that has an @.
        user_in_url = [pattern for pattern in self._patterns if b"://" in pattern and pattern.endswith(b"@")]
        others = [pattern for pattern in self._patterns if pattern not in user_in_url]
        try:
            compiled = offload.run_once(_serialised, user_in_url, others)
        except OSError:
            log.info("The patterns for secrets could not be compiled for Hyperscan, so the slower scan is used.")
            return
        self._stopped = hyperscan.error
        self._user_in_url, self._main = (_Database(hyperscan.loadb(each, hyperscan.HS_MODE_BLOCK)) for each in compiled)

    def _stop_unless_escape(self, pattern: int, _start: int, _end: int, _flags: int, escapes: list[int]) -> bool:
        escapes.append(pattern)
        return pattern not in self._decoders

    def _count(self, size: int) -> None:
        if 0 < self._bytes_left <= size:
            threading.Thread(target=self.compile, name="prefilter", daemon=True).start()
        self._bytes_left -= size


def _serialised(*groups: list[bytes]) -> list[bytes]:
    """Runs in a process of its own, since the compiler needs 35 MB that it would never give back."""
    import hyperscan

    if sys.platform != "win32":
        os.nice(10)  # Calls go first.
    databases = [hyperscan.Database() for _ in groups]
    for database, patterns in zip(databases, groups, strict=True):
        database.compile(expressions=patterns, flags=hyperscan.HS_FLAG_SINGLEMATCH)
    return list(map(hyperscan.dumpb, databases))


def _stop(*_match: object) -> bool:
    return True
