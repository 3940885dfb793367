"""What is hashed, and how. A change here or in `sealed_fields` makes every existing record fail to verify.

A frame's *content* is a salted digest of all that erasure may take. Its *leaf* is a digest of that and the rest.
A *link* holds the digest of consecutive leaves, and each node's links are chained.

`frames.seal` is the marks (a byte of flags, then the digests of the rows that the frame seals), the salt or,
once that is erased, the content, and the first bytes of the leaf, which serve only to tell which frame was changed.
"""

import os
from collections.abc import Callable
from hashlib import sha256
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from mcp_audit.protocol.rows import CallRow, FrameRow, SessionRow
from mcp_audit.record.evidence.sealed_fields import CALL_V1, CALL_V2, FRAME_V1, SESSION_V1

OPENS = 1
"""The first frame of a call. Its content covers the call's subject."""
ENDS = 2
"""The frame that ends a call. Its content covers the call's error, and its leaf the rest of the row."""
SESSION = 4
"""The marks hold the digest of the session's row as it then was."""
PENDING = 8
"""Likewise for a call that had not ended."""
ERASED = 128

SALT, TAG, ROW, HASH = 16, 4, 16, 32
"""Lengths in bytes."""
_SALT_AT = -SALT - TAG
LINK_FRAMES = 256
GENESIS = bytes(HASH)


def _places(names: tuple[str, ...], row: type[Struct]) -> Callable[[tuple[Any, ...]], Any]:
    """Picks the named fields from a row's tuple, which is several times as fast as reading its attributes."""
    places = [row.__struct_fields__.index(name) for name in names]
    return itemgetter(slice(len(names))) if places == list(range(len(names))) else itemgetter(*places)


_FRAME, _SESSION = _places(FRAME_V1, FrameRow), _places(SESSION_V1, SessionRow)
_CALL_V1, _CALL_V2 = _places(CALL_V1, CallRow), _places(CALL_V2, CallRow)
_encode = msgspec.msgpack.Encoder().encode


class Link(Struct, gc=False):
    first_frame: int
    frames: int
    node_id: int
    at: int
    """The time of its latest frame."""
    digest: bytes
    signed: bytes | None = None
    """Now and then, the chain's hash after this link and a signature of it."""
    amended: bytes | None = None

    @property
    def last_frame(self) -> int:
        return self.first_frame + self.frames - 1

    @property
    def ids(self) -> range:
        return range(self.first_frame, self.first_frame + self.frames)

    def after(self, previous: bytes) -> bytes:
        """The chain's hash once this link is added."""
        return sha256(_encode((previous, self.node_id, self.first_frame, self.frames, self.at, self.digest))).digest()


class Resealed(Struct, omit_defaults=True):
    """Ties a frame that was rewritten on request to the leaf that its link was made from."""

    frame: int
    leaf: bytes
    """The frame's leaf as it is now."""
    content: bytes | None = None
    """Its first content digest, if only its content changed. The link then still covers who did what, and when."""
    redacted: bool = False
    """Its first value of that column, which goes with `content`."""
    first_leaf: bytes = b""
    """Stands in for both once anything else has changed that the first leaf depends on, such as its call's row."""

    def linked_leaf(self, frame: FrameRow, call: CallRow | None) -> bytes:
        if self.content is None:
            return self.first_leaf
        return leaf(replace(frame, redacted=self.redacted), marks_of(frame), self.content, call)


class MismatchError(Exception):
    """Its text completes a sentence that begins with "Frame N"."""


def link_digest(leaves: list[bytes]) -> bytes:
    return sha256(b"".join(leaves)).digest()


def content(frame: FrameRow, flags: int, salt: bytes, blob: bytes | None, call: CallRow | None) -> bytes:
    """`blob` is the digest of the frame's blob."""
    subject = call.subject if call and flags & OPENS else None
    error = call.error if call and flags & ENDS else None
    return sha256(_encode((salt, frame.head, frame.payload, frame.blob_at, blob, subject, error))).digest()


def leaf(frame: FrameRow, marks: bytes, digest: bytes, call: CallRow | None) -> bytes:
    row = None
    if call and marks[0] & ENDS:
        has_text = call.subject is not None or call.error is not None
        row = _call_fields(replace(call, subject=None, error=None) if has_text else call)
    return sha256(_encode((_FRAME(astuple(frame)), marks, digest, row))).digest()


def _call_fields(call: CallRow) -> object:
    return (_CALL_V1 if call.rule is None and call.group_set is None else _CALL_V2)(astuple(call))


def row_digest(row: SessionRow | CallRow) -> bytes:
    fields = _call_fields(replace(row, subject=None)) if isinstance(row, CallRow) else _SESSION(astuple(row))
    return sha256(_encode(fields)).digest()[:ROW]


def sealed_row_digest(seal: bytes, flag: int) -> bytes:
    """The row digest that a seal holds under SESSION or PENDING."""
    start = _row_digest_start(seal, flag)
    return seal[start : start + ROW]


def _row_digest_start(seal: bytes, flag: int) -> int:
    follows_session_digest = flag == PENDING and seal[0] & SESSION
    return 1 + ROW if follows_session_digest else 1


def check(frame: FrameRow, blob: bytes | None, call: CallRow | None) -> bytes:
    """The leaf of a stored frame."""
    seal = frame.seal
    if not isinstance(seal, bytes) or len(seal) < 1 + SALT + TAG:
        raise MismatchError("has lost its seal")
    flags = seal[0]
    if call is None and flags & (OPENS | ENDS | PENDING):
        raise MismatchError(f"belongs to call {frame.call_id}, whose row is missing")
    if blob is None and frame.blob_id is not None:
        raise MismatchError(f"has its payload in blob {frame.blob_id}, which was changed or removed")
    if not flags & ERASED:
        marks, digest = seal[:_SALT_AT], content(frame, flags, seal[_SALT_AT:-TAG], blob, call)
    elif frame.blob_id is None and content(frame, flags, b"", None, call) == _NOTHING:
        marks, digest = marks_of(frame), content_of(frame, blob, call)
    else:
        raise MismatchError("was erased, yet it or its call holds text")
    found = leaf(frame, marks, digest, call)
    if found[:TAG] != seal[-TAG:]:
        raise MismatchError(
            f"or the row of call {frame.call_id} was changed" if flags & (OPENS | ENDS) else "was changed"
        )
    return found


def erased(frame: FrameRow, blob: bytes | None, call: CallRow | None) -> FrameRow:
    """The frame without its content. The salt goes too, so that no guess can be tried against the digest."""
    seal, kept = frame.seal, bytes([ERASED])
    if isinstance(seal, bytes) and len(seal) >= 1 + SALT + TAG:
        kept = bytes([seal[0] | ERASED]) + marks_of(frame)[1:] + content_of(frame, blob, call) + seal[-TAG:]
    return replace(frame, blob_id=None, blob_at=None, seal=kept, head=None, payload=None)


def new_seal(frame: FrameRow, blob: bytes | None, call: CallRow | None) -> bytes:
    """A seal with the frame's marks, for what it holds now. Nothing of the old salt or content digest is kept."""
    marks = marks_of(frame)
    if flags_of(frame) & ERASED:
        digest = os.urandom(HASH)
        return bytes([marks[0] | ERASED]) + marks[1:] + digest + leaf(frame, marks, digest, call)[:TAG]
    salt = os.urandom(SALT)
    return marks + salt + leaf(frame, marks, content(frame, marks[0], salt, blob, call), call)[:TAG]


def without_row_digest(frame: FrameRow, flag: int) -> FrameRow:
    """The frame with zeros for its digest under SESSION or PENDING. It then needs a new seal."""
    stored = frame.seal or b""
    start = _row_digest_start(stored, flag)
    return replace(frame, seal=stored[:start] + bytes(ROW) + stored[start + ROW :])


def marks_of(frame: FrameRow) -> bytes:
    """The marks as the leaf covers them, which is without the flag of erasure."""
    seal, flags = frame.seal or b"", flags_of(frame)
    return bytes([flags & ~ERASED]) + seal[1 : -(HASH if flags & ERASED else SALT) - TAG]


def content_of(frame: FrameRow, blob: bytes | None, call: CallRow | None) -> bytes:
    """The content digest of a sealed frame, erased or not."""
    seal, flags = frame.seal or b"", flags_of(frame)
    return seal[-HASH - TAG : -TAG] if flags & ERASED else content(frame, flags, seal[_SALT_AT:-TAG], blob, call)


def flags_of(frame: FrameRow) -> int:
    return frame.seal[0] if frame.seal and isinstance(frame.seal, bytes) else 0


_NOTHING = content(FrameRow(0, 0, None, None, None, 0, None, "event"), 0, b"", None, None)
