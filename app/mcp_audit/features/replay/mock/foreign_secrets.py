"""Matches a client's secrets to markers that were made with another key, whose fingerprints cannot be worked out."""

from typing import Any

from mcp_audit.features.replay.recording import Object
from mcp_audit.protocol.difference import dump, is_absent, leaves
from mcp_audit.relay.redaction.redactor import MARKED_VALUE


class ForeignSecrets:
    """For one client. A marker stands for the first value sent in its place, and then for no other."""

    def __init__(self) -> None:
        self._values, self._markers = dict[str, str](), dict[str, str]()

    def match(self, recorded: Any, live: Any) -> bool:
        """Whether the two differ only in secrets. If so, those secrets now belong to their markers."""
        values, markers = dict[str, str](), dict[str, str]()
        for _, old, new in leaves(recorded, live, nested=True):
            if old == new:
                continue
            if not isinstance(old, str) or is_absent(new) or (found := _values_at_markers(old, new)) is None:
                return False
            for marker, value in found:
                if values.setdefault(marker, self._values.get(marker, value)) != value:
                    return False
                if markers.setdefault(value, self._markers.get(value, marker)) != marker:
                    return False
        self._values |= values
        self._markers |= markers
        return True


def _values_at_markers(recorded: str, live: Object | str) -> list[tuple[str, str]] | None:
    """Each marker with what stands in its place. None if the text around the markers differs."""
    start, *rest = MARKED_VALUE.split(recorded)
    if not isinstance(live, str):
        return [(rest[0], dump(live, sort=True))] if MARKED_VALUE.fullmatch(recorded) else None
    if not (rest and live.startswith(start) and live.endswith(rest[-1])):
        return None
    found, position, end = list[tuple[str, str]](), len(start), len(live) - len(rest[-1])
    for number, (marker, following) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        stop = end if 2 * number == len(rest) else live.find(following, position + 1, end)
        if stop <= position:
            return None
        value = live[position:stop]
        if len(value.split()) > 1 and value != live and not value.startswith("-----"):
            return None  # Inside a text a secret is one word or a PEM block. More is a change of the text.
        found.append((marker, value))
        position = stop + len(following)
    return found
