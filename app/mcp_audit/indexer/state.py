"""What is still open between frames. It is stored with each batch, so that any indexer can go on from there.

Fields are stored by position: add new ones at the end, with a default.
"""

from collections.abc import Iterator

from msgspec import Struct

from mcp_audit.capture.events import Opened, Peer, Replied
from mcp_audit.protocol.outcome import Outcome
from mcp_audit.protocol.words import Direction
from mcp_audit.store.rows import CallRow


class Open(Struct, array_like=True, gc=False):
    pass


class Channel(Open, tag="channel"):
    """An HTTP exchange or a stdio process."""

    run_id: int
    number: int
    peer: Peer
    verb: str
    """The HTTP method; empty for stdio."""
    named: bool
    """Whether the protocol names its session, so that answers may come on another channel."""
    session_id: str = ""
    exchange_id: int | None = None
    call_id: int | None = None
    """The call that the whole exchange is about, if there is just one."""
    asks: list[int] = []
    http_status: int | None = None
    replied_at: int | None = None
    failure: Outcome | None = None
    """An error that names no request, and so stands for all of them."""
    stateless: bool = False
    initializes: bool = False
    resumable: bool = False
    resumes: bool = False
    asked_client: bool = False
    agent: str | None = None
    held: list[Opened | Replied] = []
    """An exchange that holds no message is stored once it is known which session and call it belongs to."""


class Ask(Open, tag="ask"):
    """A request that awaits its response."""

    frame_id: int
    call_id: int
    session_id: str
    direction: Direction
    rpc_id: str
    method: str
    channel: tuple[int, int]
    progress_token: str | None = None
    round_key: str | None = None
    polls: bool = False
    """It asks after a task: how it fares is not how its call fares."""
    expires_at: int | None = None
    fate: Outcome | None = None
    """What becomes of the call if it expires."""
    brief: bool = False
    """It waits only a moment, and so must not wait for a clock that has stepped back."""

    def is_due(self, now: int) -> bool:
        return self.expires_at is not None and (self.expires_at <= now or (self.brief and now < self.expires_at - HOLD))


class Handle(Open, tag="handle"):
    """Something that a later request may quote to carry on a call: a round's state, or a task's id."""

    key: str
    call_ids: list[int]
    expires_at: int


Item = Channel | Ask | Handle
Address = tuple[str, Direction, str]


class State:
    def __init__(self, items: list[Item], calls: list[CallRow]) -> None:
        self.calls = {call.id: call for call in calls}
        """Those that are pending."""
        self.channels = {(item.run_id, item.number): item for item in items if isinstance(item, Channel)}
        self.handles = {item.key: item for item in items if isinstance(item, Handle)}
        self.asks: dict[int, Ask] = {}
        self._unlisted: dict[int, Ask] = {}
        self._by_id: dict[Address, dict[int, Ask]] = {}
        self._by_token: dict[Address, dict[int, Ask]] = {}
        for ask in sorted((item for item in items if isinstance(item, Ask)), key=lambda ask: ask.frame_id):
            self.add(ask)

    def items(self) -> Iterator[tuple[str, Item]]:
        yield from ((f"channel {run_id} {number}", item) for (run_id, number), item in self.channels.items())
        yield from ((f"ask {key}", item) for key, item in self.asks.items())
        yield from ((f"handle {key}", item) for key, item in self.handles.items())

    def add(self, ask: Ask) -> None:
        self.asks[ask.frame_id] = self._unlisted[ask.frame_id] = ask

    def remove(self, ask: Ask) -> None:
        del self.asks[ask.frame_id]
        if self._unlisted.pop(ask.frame_id, None) is None:
            _unlist(self._by_id, (ask.session_id, ask.direction, ask.rpc_id), ask)
            if ask.progress_token:
                _unlist(self._by_token, (ask.session_id, ask.direction, ask.progress_token), ask)

    def with_id(self, session_id: str, direction: Direction, rpc_id: str) -> list[Ask]:
        """Oldest first. SDKs take `"1"` for `1`, so where there is no exact match that one counts."""
        self._list()
        found = self._by_id.get((session_id, direction, rpc_id))
        return list((found or self._by_id.get((session_id, direction, other_type(rpc_id)), {})).values())

    def with_token(self, session_id: str, direction: Direction, token: str) -> list[Ask]:
        self._list()
        return list(self._by_token.get((session_id, direction, token), {}).values())

    def _list(self) -> None:
        """Most requests are answered within their exchange, and so are never looked up."""
        for ask in self._unlisted.values():
            self._by_id.setdefault((ask.session_id, ask.direction, ask.rpc_id), {})[ask.frame_id] = ask
            if ask.progress_token:
                self._by_token.setdefault((ask.session_id, ask.direction, ask.progress_token), {})[ask.frame_id] = ask
        self._unlisted = {}

    def next_deadline(self) -> int:
        deadlines = [ask.expires_at for ask in self.asks.values() if ask.expires_at]
        deadlines += [handle.expires_at for handle in self.handles.values()]
        deadlines += [channel.held[0].at + HOLD for channel in self.channels.values() if channel.held]
        return min(deadlines, default=0)


HOLD = 5_000_000
"""The longest that an exchange without a message waits to be stored, in microseconds."""


def other_type(rpc_id: str) -> str:
    return rpc_id[1:-1] if rpc_id[0] == '"' else f'"{rpc_id}"'


def _unlist(index: dict[Address, dict[int, Ask]], address: Address, ask: Ask) -> None:
    listed = index[address]
    del listed[ask.frame_id]
    if not listed:
        del index[address]
