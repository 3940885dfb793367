"""Recognises a session that comes a second time, by its messages. Its id, format and spelling may all have changed."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from mcp_audit.base import times
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.protocol.constants import MESSAGE_KINDS
from mcp_audit.protocol.events import Body, Opened, Passed, Replied
from mcp_audit.protocol.messages import parse, split
from mcp_audit.protocol.pairing.names import clean, clean_id
from mcp_audit.record.store.imports import sessions_with_frames_at
from mcp_audit.record.store.queries import Queries
from mcp_audit.relay.redaction.redactor import MARKED_VALUE

Key = tuple[int, str, str, int]
"""A message's time, kind and id, and how many before it had the same three."""
Digest = tuple[int, bytes]
"""How many values of a message are redacted, and a hash of the rest."""


class Contents:
    """What a session holds, in the record or in a file."""

    def __init__(self, server: str, started_at: int) -> None:
        self.server, self._started_at = server, started_at
        self.messages: dict[Key, Digest | None] = {}
        """The digest of each. None if it is cut or erased, and so may equal any."""
        self._counts = Counter[tuple[int, str, str]]()

    def add(self, at: int, kind: str, rpc_id: str, data: bytes) -> None:
        key = at, kind, "" if kind == "notif" else rpc_id
        self.messages[*key, self._counts[key]] = _digest(data)
        self._counts[key] += 1

    def requests(self) -> set[Key]:
        """These keep their times in every format. A session without any is known by its start."""
        return {key for key in self.messages if key[1] == "req"} or {(self._started_at, "start", "", 0)}

    def contradicts(self, other: "Contents") -> bool:
        """Messages with unequally many markers were redacted by different settings, and cannot be compared."""
        pairs = ((digest, other.messages.get(key)) for key, digest in self.messages.items())
        return self.server != other.server or any(a and b and a[0] == b[0] and a != b for a, b in pairs)

    def shares_most_requests(self, other: "Contents") -> bool:
        """Two sessions can send a request with the same id at the same time, but only copies do so for most."""
        own, others = self.requests(), other.requests()
        return 2 * len(own & others) > min(len(own), len(others))


def of_capture(capture: Capture) -> Contents:
    found = Contents(clean(capture.peer.server), capture.events[0].at)
    for at, body in _bodies(capture):
        for data, message in [(b"", parse(body.outline))] if body.truncated else split(body.data):
            if message and message.kind in MESSAGE_KINDS:
                found.add(at, message.kind, clean_id(message.id), data)
    return found


class StoredSessions:
    def __init__(self, record: Queries) -> None:
        self._record = record
        self._known: dict[str, Contents] = {}

    async def copies_of(self, contents: Contents) -> dict[str, Contents]:
        """The record's sessions that are this one, in whole or in part, by id. They may differ from it by an edit."""
        sharing = await self._sharing_requests(contents)
        equal = {name: each for name, each in sharing.items() if not each.contradicts(contents)}
        others = contents.requests().difference(*(each.requests() for each in equal.values()))
        return equal | {
            name: each
            for name, each in sharing.items()
            if others and not others.isdisjoint(each.requests()) and each.shares_most_requests(contents)
        }

    async def _sharing_requests(self, contents: Contents) -> dict[str, Contents]:
        requests, found = contents.requests(), {}
        for name in await self._record.database.read(sessions_with_frames_at, {key[0] for key in requests}):
            if name not in self._known:
                self._known[name] = await self._read(name)
            if not requests.isdisjoint(self._known[name].requests()):
                found[name] = self._known[name]
        return found

    async def _read(self, session_id: str) -> Contents:
        session = await self._record.session(session_id)
        found = Contents(session.server, times.from_datetime(session.started_at))
        async for frames in self._record.all_frames(f"session:{session_id} kind:{','.join(MESSAGE_KINDS)}"):
            for frame in frames:
                data = b"" if frame.truncated else frame.as_sent()
                found.add(times.from_datetime(frame.at), frame.kind, bytes(frame.rpc_id).decode(), data)
        return found


def _bodies(capture: Capture) -> Iterator[tuple[int, Body]]:
    for event in capture.events:
        if isinstance(event, Opened) and event.body and not event.body.kind:
            yield event.at, event.body
        elif isinstance(event, Replied | Passed):
            yield from ((event.at, body) for body in event.bodies if not body.kind)


def _digest(message: bytes) -> Digest | None:
    """The same after a tool such as jq has written the message anew."""
    with suppress(ValueError, RecursionError):
        text, markers = MARKED_VALUE.subn("[redacted]", message.decode())
        return markers, hashlib.sha256(json.dumps(json.loads(text, parse_int=float), sort_keys=True).encode()).digest()
    return None
