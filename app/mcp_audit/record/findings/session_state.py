"""What is remembered of a session between frames. Every part is bounded.

The session's row cannot serve for this, since it shows the end of the batch and not the moment of each frame.
Fields are stored by position: add new ones at the end, with a default.
"""

from bisect import bisect_right

from msgspec import Struct, field

MOST_OPEN = 1024
_MOST_RANGES, _MOST_NAMES = 256, 64


class UsedIds(Struct, array_like=True):
    """Request ids. SDKs count upwards, so a few ranges hold them all. The oldest of any others are forgotten."""

    edges: list[int] = []
    """Where each range begins and ends, in turn."""
    names: list[str] = []

    def add(self, rpc_id: str) -> bool:
        """False if it was there already."""
        if not (rpc_id.isdecimal() and len(rpc_id) < 18):
            if rpc_id in self.names:
                return False
            self.names = [*self.names[-_MOST_NAMES:], rpc_id]
            return True
        number, edges = int(rpc_id), self.edges
        if edges and edges[-1] == number:
            edges[-1] += 1
            return True
        if (place := bisect_right(edges, number)) % 2:
            return False
        if place < len(edges) and edges[place] == number + 1:
            del edges[place]  # It joins the next range.
        else:
            edges.insert(place, number + 1)
        if place > 0 and edges[place - 1] == number:
            del edges[place - 1]  # It joins the previous range.
        else:
            edges.insert(place, number)
        del edges[: -2 * _MOST_RANGES]
        return True


class Progress(Struct, array_like=True):
    direction: str
    """That of the request."""
    token: str
    last: float | None = None


class Round(Struct, array_like=True, frozen=True):
    """An answer of `input_required`, or the retry that follows it."""

    request: str
    """A digest of the method, name and arguments."""
    state: str | None
    """A digest of the `requestState` as it is stored."""
    markers: int = 0
    """How many redaction markers that holds."""


class SessionState(Struct, array_like=True):
    from_start: bool = False
    """The record holds the session from its first frame on."""
    has_gaps: bool = False
    """A frame could not be read or remembered, so rules that depend on earlier frames are off."""
    initialize_sent: bool = False
    """`initialize` was sent, or its absence has been reported."""
    awaits_initialized: bool = False
    is_stateless: bool = False
    """The client's latest request was of the stateless revision."""
    streamable: bool = False
    version: str = ""
    """As the answer to `initialize` gave it."""
    client_capabilities: list[str] | None = None
    server_capabilities: list[str] | None = None
    client_ids: UsedIds = field(default_factory=UsedIds)
    server_ids: UsedIds = field(default_factory=UsedIds)
    progress: dict[int, Progress] = {}
    """By call, for those that asked for it."""
    cancelled: list[str] = []
    """Ids that may be answered however late."""
    chains: dict[str, list[int]] = {}
    """The frames of each unfinished tool list, by a digest of the cursor that continues it."""
    pages: list[int] = []
    """The frames of the latest tool list."""
    unlisted: tuple[int, str] | None = None
    """The frame and tool of a result that came before any list. The Python SDK calls first and lists afterwards."""
    listed_bytes: int = 0
    """Of the pages since the latest first page."""
    discovered: bool = False
    """The client sent `server/discover`, as it does when it starts."""
    open_rounds: list[Round] = []
    retried_rounds: list[Round] = []
    replaced_list: tuple[int, list[int]] | None = None
    """The call of a list whose reply had not ended, and the `pages` that apply unless that call succeeds."""
