"""What is still open between frames. It is stored with each batch, so that any indexer can go on from there.

Fields are stored by position: add new ones at the end, with a default.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from typing import Final

from msgspec import Struct

from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.events import Opened, Peer, Replied
from mcp_audit.protocol.outcome import Outcome
from mcp_audit.protocol.rows import CallRow, Waiting

HOLD: Final = 5_000_000
"""The longest that an exchange without a message waits to be stored, in microseconds."""

ChannelKey = tuple[int, int]
"""A run's id, and the channel's number in that run."""

Answer = tuple[Outcome | None, Waiting | None, str | None]
"""What a response means for its call: its outcome if it has ended, what it waits for, and its handle's key."""


class OpenItem(Struct, array_like=True, gc=False):
    pass


class Channel(OpenItem, tag="channel"):
    """An HTTP exchange or a stdio process."""

    run_id: int
    number: int
    peer: Peer
    http_method: str
    """The HTTP method; empty for stdio."""
    named: bool
    """Whether it has a session id, so that answers may come on another channel."""
    session_id: str = ""
    exchange_id: int | None = None
    call_id: int | None = None
    """The call that the whole exchange is about, if there is just one."""
    requests: list[int] = []
    http_status: int | None = None
    replied_at: int | None = None
    failure: Outcome | None = None
    """An error without a request id. It applies to every request of the exchange."""
    stateless: bool = False
    initializes: bool = False
    resumable: bool = False
    resumes: bool = False
    asked_client: bool = False
    agent: str | None = None
    held: list[Opened | Replied] = []
    """An exchange that holds no message is stored once it is known which session and call it belongs to."""
    set_aside: bool = False
    """Its request could not be indexed, so the rest of the exchange is set aside with it."""
    last_call_id: int | None = None
    """The call of the server's latest frame."""
    reindexed: bool = False
    """It carries events that were set aside in the middle of their exchange."""
    is_stored: bool = False
    """Whether it has a row in `open_items`. Most exchanges end within their transaction, and never get one."""
    answered: dict[int, Answer] | None = None
    """Set for a JSON reply that comes in parts. Its answers count only once it has ended properly.
    They wait here for that, by the frame of their request."""
    has_junk: bool = False
    """That reply holds something other than JSON, so its client can read none of its answers."""


class PendingRequest(OpenItem, tag="ask"):
    """A request that awaits its response."""

    frame_id: int
    call_id: int
    session_id: str
    direction: Direction
    rpc_id: str
    method: str
    channel: ChannelKey
    progress_token: str | None = None
    round_key: str | None = None
    polls_task: bool = False
    """It is a `tasks/*` request. Its failure does not fail the call that started the task."""
    expires_at: int | None = None
    end_outcome: Outcome | None = None
    """The outcome that its call gets if it expires."""
    short_wait: bool = False
    """It waits about a second, so it expires at once if the clock steps back."""
    handle: str | None = None
    """The key of the task that it polls."""


class Handle(OpenItem, tag="handle"):
    """A `requestState` or a task id, by which a later request continues a call."""

    key: str
    call_ids: list[int]
    expires_at: int


Item = Channel | PendingRequest | Handle


class State:
    """The work for one batch grows with what the batch touches, never with all that is open."""

    def __init__(self, items: list[Item], calls: list[CallRow]) -> None:
        self.calls = {call.id: call for call in sorted(calls, key=lambda call: call.id)}
        """Those that are pending, oldest first."""
        self.channels = {(item.run_id, item.number): item for item in items if isinstance(item, Channel)}
        self.holding = {key: channel for key, channel in self.channels.items() if channel.held}
        self.touched_channels: set[ChannelKey] = set()
        """Those that were changed or closed since `take_changes`. New ones need not be listed."""
        self.handles: dict[str, Handle] = {}
        self.requests: dict[int, PendingRequest] = {}
        for channel in self.channels.values():
            channel.is_stored = True
        self._changes: dict[str, Item | None] = {}
        self._new_requests: dict[int, PendingRequest] = {}
        self._request_index: dict[tuple[object, ...], dict[int, PendingRequest]] = {}
        self._calls_by_session: dict[str, dict[int, CallRow]] = {}
        self._last_indexed_call = 0
        self._expiring: dict[str, PendingRequest | Handle] = {}
        self._deadlines: list[tuple[int, str]] = []
        self._short_waits: dict[str, PendingRequest] = {}
        for request in sorted(
            (item for item in items if isinstance(item, PendingRequest)), key=lambda request: request.frame_id
        ):
            self.add(request)
        for item in items:
            if isinstance(item, Handle):
                self.handles[item.key] = item
            if not isinstance(item, Channel):
                self.changed(item)
        self._changes = {}

    def add(self, request: PendingRequest) -> None:
        self.requests[request.frame_id] = self._new_requests[request.frame_id] = request

    def changed(self, item: PendingRequest | Handle) -> None:
        """Call it after each change to a request or handle, so that the change is stored and its deadline kept."""
        self._index_new_requests()
        self._changes[key := _key(item)] = item
        if item.expires_at is not None:
            self._expiring[key] = item
            heapq.heappush(self._deadlines, (item.expires_at, key))
            if isinstance(item, PendingRequest) and item.short_wait:
                self._short_waits[key] = item

    def remove(self, request: PendingRequest) -> None:
        del self.requests[request.frame_id]
        if self._new_requests.pop(request.frame_id, None) is None:
            self._forget(request)
            for key in _index_keys(request):
                del self._request_index[key][request.frame_id]
                if not self._request_index[key]:
                    del self._request_index[key]

    def close(self, channel: Channel) -> None:
        del self.channels[key := (channel.run_id, channel.number)]
        if channel.is_stored:
            self.touched_channels.add(key)

    def remove_handle(self, handle: Handle) -> None:
        if self.handles.get(handle.key) is handle:
            del self.handles[handle.key]
            self._forget(handle)

    def remove_call(self, call: CallRow) -> None:
        del self.calls[call.id]
        if call.id <= self._last_indexed_call:
            del self._calls_by_session[call.session_id][call.id]
            if not self._calls_by_session[call.session_id]:
                del self._calls_by_session[call.session_id]

    def with_id(self, session_id: str, direction: Direction, rpc_id: str) -> dict[int, PendingRequest]:
        """Oldest first. SDKs take `"1"` for `1`, so where there is no exact match that one counts."""
        exact = self._look_up("id", session_id, direction, rpc_id)
        return exact or self._look_up("id", session_id, direction, other_type(rpc_id))

    def with_token(self, session_id: str, direction: Direction, token: str) -> dict[int, PendingRequest]:
        return self._look_up("token", session_id, direction, token)

    def requests_in_session(self, session_id: str) -> list[PendingRequest]:
        return list(self._look_up("session", session_id).values())

    def requests_by_server(self, channel: Channel) -> list[PendingRequest]:
        """The server's open requests to the client on this channel."""
        return list(self._look_up("server", channel.run_id, channel.number).values())

    def calls_in_session(self, session_id: str) -> list[CallRow]:
        new = list(takewhile(lambda call: call.id > self._last_indexed_call, reversed(self.calls.values())))
        for call in reversed(new):
            self._calls_by_session.setdefault(call.session_id, {})[call.id] = call
            self._last_indexed_call = call.id
        return list(self._calls_by_session.get(session_id, {}).values())

    def session_ids(self) -> set[str]:
        """The sessions of all that is open."""
        groups = self.calls.values(), self.requests.values(), self.channels.values()
        return {item.session_id for group in groups for item in group} - {""}

    def due(self, now: int) -> Iterator[PendingRequest | Handle]:
        """What has run out of time, earliest first. The caller removes each."""
        # After the clock has stepped back, a wait of one second would last as long as the step.
        yield from [request for request in self._short_waits.values() if now < (request.expires_at or 0) - HOLD]
        while (item := self._earliest()) and (item.expires_at or 0) <= now:
            yield item

    def next_deadline(self) -> int:
        """0 if there is none."""
        deadlines = [channel.held[0].at + HOLD for channel in self.holding.values()]
        if item := self._earliest():
            deadlines.append(item.expires_at or 0)
        return min(deadlines, default=0)

    def take_changes(self) -> dict[str, Item | None]:
        """What is to be stored, by key. None stands for an item that is gone."""
        self._index_new_requests()
        changes, self._changes = self._changes, {}
        # New channels are always the last in the dict.
        for channel in takewhile(lambda channel: not channel.is_stored, reversed(self.channels.values())):
            channel.is_stored = True
            self.touched_channels.add((channel.run_id, channel.number))
        for key in self.touched_channels:
            changes[f"channel {key[0]} {key[1]}"] = self.channels.get(key)
        self.touched_channels = set()
        if len(self._deadlines) > 2 * len(self._expiring) + 1000:  # Each renewed deadline leaves its old entry.
            self._deadlines = sorted((item.expires_at or 0, key) for key, item in self._expiring.items())
        return changes

    def _earliest(self) -> PendingRequest | Handle | None:
        while self._deadlines:
            deadline, key = self._deadlines[0]
            if (item := self._expiring.get(key)) and item.expires_at == deadline:
                return item
            heapq.heappop(self._deadlines)
        return None

    def _forget(self, item: PendingRequest | Handle) -> None:
        self._changes[key := _key(item)] = None
        self._expiring.pop(key, None)
        self._short_waits.pop(key, None)

    def _look_up(self, *key: object) -> dict[int, PendingRequest]:
        self._index_new_requests()
        return self._request_index.get(key, {})

    def _index_new_requests(self) -> None:
        """Most requests are answered within their exchange, and so are never indexed or stored."""
        if not self._new_requests:
            return
        for request in self._new_requests.values():
            self._changes[_key(request)] = request
            for key in _index_keys(request):
                same_id = self._request_index.setdefault(key, {})
                if len(same_id) == 1 and key[0] == "id":  # A plain dict is slow to give its first item after removals.
                    same_id = self._request_index[key] = OrderedDict(same_id)
                same_id[request.frame_id] = request
        self._new_requests = {}


def other_type(rpc_id: str) -> str:
    return rpc_id[1:-1] if rpc_id[0] == '"' else f'"{rpc_id}"'


def _key(item: PendingRequest | Handle) -> str:
    return f"ask {item.frame_id}" if isinstance(item, PendingRequest) else f"handle {item.key}"


def _index_keys(request: PendingRequest) -> Iterator[tuple[object, ...]]:
    yield "session", request.session_id
    yield "id", request.session_id, request.direction, request.rpc_id
    if request.progress_token:
        yield "token", request.session_id, request.direction, request.progress_token
    if request.direction == "s2c":
        yield "server", *request.channel
