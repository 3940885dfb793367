"""What a `jsonl` export adds to its frames, so that it is complete in itself."""

from typing import Final

from msgspec import Struct

FORMAT: Final = 1


class SessionHeader(Struct, omit_defaults=True):
    """Stands in a session's first line. The folder, process id and client's address are left out on purpose."""

    transport: str
    inferred: bool = False
    target: str | None = None
    command: tuple[str, ...] | None = None
    filter: str | None = None
    incomplete: bool = False
    """The recorder lost frames while the session lasted."""
    fingerprint_check: str | None = None
    """Equal for sessions whose fingerprints were made with one key. It gives nothing of the key away."""
    utc_offset: int | None = None
    """The recorder's, in seconds. A server's local times are read with it."""
