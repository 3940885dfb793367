"""What a relay that holds calls for approval and the record that settles them tell each other."""

import hashlib
from decimal import Decimal
from typing import Final

import msgspec
from msgspec import Struct

PUBLICATION: Final = "approvals"

# A relay notes these on a call.
REQUESTED: Final = "approval/requested"
PROGRESS: Final = "approval/progress"
"""Holds a notification that was sent to the waiting client."""
USED: Final = "approval/used"
UNUSED: Final = "approval/unused"
"""The call has stopped waiting, and was not sent."""
# The record adds these.
RESUMED: Final = "approval/resumed"
OVER_LIMIT: Final = "approval/over_limit"
GRANTED: Final = "approval/granted"
REFUSED: Final = "approval/refused"

TOO_MANY: Final = "Too many calls are waiting for approval. Try again when some have been answered."

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


class Note(Struct, frozen=True):
    id: str
    """Names one waiting call. The first call that asks gives its id to the approval."""


class Question(Note, frozen=True):
    rule: str
    reason: str
    server_digest: str
    caller_digest: str
    request_digest: str
    timeout_us: int
    most_for_caller: int
    most_in_all: int


class Answer(Struct, frozen=True):
    granted: bool
    reason: str = ""


class Answers(Struct, frozen=True):
    indexed_until: int = 0
    """A call that this node noted before this time, and that is not in `calls`, has lost its client."""
    calls: dict[str, Answer | None] = {}
    """None while it waits."""


def digest(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()[:32]


def request_digest(redacted: bytes) -> str:
    """Equal for requests that differ only in their id, `_meta`, white space, escapes and the order of keys."""
    message = _decode(redacted)
    if isinstance(params := message.get("params"), dict):
        params.pop("_meta", None)
    return digest([message.get("method"), params])
