"""What a step sees, and what it may do. A step knows no transport."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import msgspec
from msgspec import Struct

from mcp_audit.base.settings import Settings
from mcp_audit.protocol import messages
from mcp_audit.protocol.messages import Message
from mcp_audit.relay.pipeline.refusal import LARGEST_BATCH, Refusal


class Sender(Struct, frozen=True, gc=False):
    """The client's side of a conversation with one server."""

    server: str
    caller: str | None
    headers: Sequence[tuple[bytes, bytes]] = ()
    """Their names are in lower case. There are none on stdio."""
    client: str | None = None
    """The name that the client gave in `initialize`. It is remembered only if a step `needs_client`."""
    token_groups: tuple[str, ...] = ()
    redact: Callable[[bytes], bytes] | None = None
    """Gives a payload as the record holds it."""


class CallRecord(Protocol):
    """Where the transport records what steps say of a request. An id is JSON text, and empty if there is none."""

    def decided(self, rpc_id: bytes, rule: str) -> None: ...

    def noted(self, rpc_id: bytes, topic: str, data: bytes) -> None: ...


class WaitingClient(Protocol):
    """What a transport offers to a step that holds a request for long."""

    def has_left(self) -> bool:
        """Over HTTP, a client that disconnects cancels the step instead."""

    def takes_notifications(self) -> bool:
        """Whether it can get one before its answer."""

    async def notify(self, message: bytes) -> None: ...

    def current_steps(self) -> Sequence["Step"]:
        """Those in force now, which a reload may have changed."""


class Request(Struct, gc=False):
    """Whatever the client sent at once: a request, a notification, an answer to the server, or a batch."""

    sender: Sender
    body: bytes
    """Whole, not redacted, and without content encoding."""
    summary: bytes
    """The body or, if that is large, only the ids, methods and names in it."""
    record: CallRecord
    client: WaitingClient | None = None
    needs_approval: tuple[str, str] | None = None
    """The name and the reason of the first `ask` rule that matched."""

    def decided_by(self, rpc_id: bytes, rule: str) -> None:
        self.record.decided(rpc_id, rule)

    def note(self, rpc_id: bytes, topic: str, data: object) -> None:
        """Add an event to the call. Raises RecordingError if it cannot be recorded."""
        self.record.noted(rpc_id, topic, msgspec.json.encode(data))

    def messages(self) -> list[Message]:
        return [message for _, message in messages.split(self.summary, LARGEST_BATCH) if message]


class Response(Struct, gc=False):
    """One message from the server: an answer, a notification, or a request of its own."""

    sender: Sender
    data: bytes
    message: Message


class Step:
    """Override `on_request`, `on_response` or both. Either may await; a step that raises refuses the message."""

    name: str
    """Stands in the record beside a message that the step replaced."""
    needs_client = False

    def __init__(self, settings: Settings, previous: Self | None) -> None:
        """`previous` is the step from before a reload, for state that must carry over."""

    async def on_request(self, request: Request) -> Refusal | bytes | None:
        """None passes the request on, a `Refusal` answers it in the server's place, and bytes replace its body."""
        return None

    def reads_reply(self, request: Request) -> bool:
        """Whether `on_response` must see the messages in the reply. A reply that no step reads is never held back."""
        return True

    def may_replace(self, data: bytes) -> bool:
        """A quick test of a message's bytes, which spares `on_response` most of them."""
        return True

    async def on_response(self, response: Response) -> bytes | None:
        """None passes the message on, and bytes replace it."""
        return None
