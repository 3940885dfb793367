"""Recognises a session that comes a second time, by its requests. Ids, format and spelling may all have changed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from msgspec import Struct

from mcp_audit.base import times
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.protocol.events import Body, Opened, Passed, Replied
from mcp_audit.protocol.messages import parse, split
from mcp_audit.protocol.pairing.names import clean, clean_id
from mcp_audit.record.store.imports import sessions_with_frames_at
from mcp_audit.record.store.queries import Queries

_KINDS: Final = ("req", "resp", "notif")


class Contents(Struct):
    """What a session holds, in the record or in a file."""

    server: str
    messages: dict[tuple[int, str, str], bytes | None]
    """A digest of each message by its time, kind and id. None if it is redacted, cut or erased, and may equal any."""

    def requests(self) -> set[tuple[int, str, str]]:
        """These keep their times in every format."""
        return {key for key in self.messages if key[1] == "req"} or set(self.messages)

    def is_same_session(self, other: "Contents") -> bool:
        shared = self.messages.keys() & other.messages.keys()
        digests = ({self.messages[key], other.messages[key]} - {None} for key in shared)
        return self.server == other.server and bool(shared) and all(len(each) < 2 for each in digests)


def of_capture(capture: Capture) -> Contents:
    found = Contents(clean(capture.peer.server), {})
    for at, body in _bodies(capture):
        for data, message in [(b"", parse(body.outline))] if body.truncated else split(body.data):
            if message and message.kind in _KINDS:
                rpc_id = "" if message.kind == "notif" else clean_id(message.id)
                found.messages.setdefault((at, message.kind, rpc_id), _digest(data))
    return found


async def in_record(record: Queries, contents: Contents) -> dict[str, Contents]:
    """The record's sessions that are the same as this one, in whole or in part."""
    found = {}
    for session_id in await record.database.read(sessions_with_frames_at, {key[0] for key in contents.requests()}):
        stored = Contents((await record.session(session_id)).server, {})
        if stored.server != contents.server:
            continue
        async for frames in record.all_frames(f"session:{session_id} kind:{','.join(_KINDS)}"):
            for frame in frames:
                rpc_id = "" if frame.kind == "notif" else bytes(frame.rpc_id).decode()
                digest = None if frame.truncated else _digest(frame.as_sent())
                stored.messages.setdefault((times.from_datetime(frame.at), frame.kind, rpc_id), digest)
        if stored.is_same_session(contents):
            found[session_id] = stored
    return found


def _bodies(capture: Capture) -> Iterator[tuple[int, Body]]:
    for event in capture.events:
        if isinstance(event, Opened) and event.body:
            yield event.at, event.body
        elif isinstance(event, Replied | Passed):
            yield from ((event.at, body) for body in event.bodies if not body.kind)


def _digest(message: bytes) -> bytes | None:
    """The same after a tool such as jq has written the message anew."""
    with suppress(ValueError, RecursionError):
        if b"[redacted:" not in message:
            value = json.loads(message, parse_int=float)
            return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    return None
