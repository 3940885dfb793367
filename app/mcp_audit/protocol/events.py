"""What the journal holds. Fields are stored by position: add new ones at the end, with a default."""

from typing import Literal

from msgspec import Struct

from mcp_audit.protocol.constants import Direction

Verdict = Literal["denied", "transport_error"]
"""Marks what the recorder itself refused, or answered in the server's place."""

Ending = Literal["complete", "client_left", "broken"]

Kinds = tuple[tuple[str, str], ...]
"""The fingerprint and the kind of each secret that was replaced. Kinds are our own words, never recorded text."""


class Stored(Struct, array_like=True, gc=False, frozen=True):
    pass


class Peer(Stored, frozen=True):
    """Who talks to whom. Every text is redacted already."""

    server: str
    transport: Literal["http", "stdio", "trail"]
    caller: str | None = None
    identity: str | None = None
    """How the caller was established: `key`, `jwt`, `header`, `credential`, `address` or `user`."""
    address: str | None = None
    target: str | None = None
    command: tuple[str, ...] | None = None
    cwd: str | None = None
    host_pid: int | None = None
    """The process that started the shim, or that uses the library."""
    filter: str | None = None
    """Set when only the calls that match it are kept."""
    replay_of: str | None = None
    """The id of the call or session that this traffic repeats."""
    trace_id: str | None = None
    instance: str | None = None
    """Keeps apart the inferred sessions of peers that are otherwise alike."""
    groups: tuple[str, ...] = ()
    """Those that the settings put the caller in."""
    token_groups: tuple[str, ...] = ()
    strict_baseline: bool = False
    """Rules rely on the baseline, so only the server's very first list enters it without acceptance."""

    @property
    def all_groups(self) -> tuple[str, ...]:
        return self.groups + self.token_groups


class Body(Stored, frozen=True):
    """A message, a batch, a line of stderr or unreadable output."""

    data: bytes
    size: int
    """Its length as it was sent, without content encoding."""
    redacted: bool = False
    truncated: bool = False
    outline: bytes = b""
    """Stands in for a message that was cut or left out, so that it still pairs."""
    event_id: str | None = None
    kind: Literal["stderr", "invalid", "http"] | None = None
    """Set for what is not to be read as a message."""
    secrets: Kinds = ()


class BaseEvent(Stored, frozen=True):
    at: int
    channel: int
    """Numbers the HTTP exchanges and stdio processes of one run."""


class Opened(BaseEvent, frozen=True, tag=1):
    """An HTTP request arrived, or a stdio server started."""

    peer: Peer
    head: bytes = b""
    body: Body | None = None
    session: str | None = None
    """The fingerprint of the session that the request names."""
    secrets: Kinds = ()
    """Those in the head."""


class Replied(BaseEvent, frozen=True, tag=2):
    """An HTTP reply began, with whatever came along with its head."""

    status: int
    head: bytes
    bodies: list[Body]
    session: str | None = None
    end: bool = False
    verdict: Verdict | None = None
    secrets: Kinds = ()
    """Those in the head."""


class Passed(BaseEvent, frozen=True, tag=3):
    direction: Direction
    bodies: list[Body]
    end: bool = False
    verdict: Verdict | None = None


class Joined(BaseEvent, frozen=True, tag=4):
    """A legacy SSE stream named the address for its POSTs, and so became a session."""

    session: str


class Closed(BaseEvent, frozen=True, tag=5):
    ending: Ending
    detail: str | None = None


class Noted(BaseEvent, frozen=True, tag=6):
    """Something that is not traffic: the recorder's own events or, with a peer and a session, an agent's trail."""

    topic: str
    body: Body
    peer: Peer | None = None
    session: str | None = None
    """Without a peer, the id of a stored session that its client, such as a replay, has finished with."""
    end: bool = False
    """Without a session, it marks the end of an import."""


class Replaced(BaseEvent, frozen=True, tag=7):
    """A step had something else delivered in place of a message that is in the journal already."""

    direction: Direction
    body: Body
    step: str


class Decided(BaseEvent, frozen=True, tag=8):
    """A rule decided a request that is in the journal already."""

    rpc_id: str
    """As JSON text."""
    rule: str


class CallNoted(BaseEvent, frozen=True, tag=9):
    """A step added an event to the call of a request that is in the journal already."""

    rpc_id: str
    topic: str
    body: Body


Event = Opened | Replied | Passed | Joined | Closed | Noted | Replaced | Decided | CallNoted
