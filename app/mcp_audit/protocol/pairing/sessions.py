"""Which session a frame belongs to, and what is learnt about that session."""

from collections.abc import Callable
from functools import lru_cache

import msgspec
from msgspec import Raw

from mcp_audit.protocol.events import Peer
from mcp_audit.protocol.messages import Implementation, Message, part
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.names import clean, digest
from mcp_audit.protocol.rows import IDLE_GAP, VERIFIED, SessionRow

Key = tuple[object, ...]

_CACHED = 2000
_LONGEST_CAPABILITIES = 2**16


def named_key(peer: Peer, fingerprint: str) -> Key:
    # An unverified caller's name changes when its token is refreshed, and the session goes on.
    return peer.server, fingerprint, peer.caller if peer.identity in VERIFIED else None


def stored_key(key: Key) -> str:
    """Its first half depends on the session id alone, so that the session's owner can be looked up."""
    return digest(*key[:2])[:20] + digest(*key[2:])[:20]


def inferred_key(peer: Peer, client: str | None) -> Key:
    return peer.server, peer.caller, peer.identity, client, peer.replay_of, peer.host_pid, peer.instance


@lru_cache(1024)
def _implementation(text: bytes) -> tuple[str | None, str | None]:
    found = part(text, Implementation)
    return found.name and clean(found.name), found.version and clean(found.version)


def implementation(raw: Raw) -> tuple[str | None, str | None]:
    """The name and version in a `clientInfo` or `serverInfo`."""
    return (_implementation if len(raw) < 2048 else _implementation.__wrapped__)(bytes(raw))


class SessionTracker:
    """Holds the sessions of all that is open, those that were fetched for the batch, and some recent ones."""

    def __init__(self) -> None:
        self._by_id: dict[str, SessionRow] = {}
        self._by_key: dict[Key, SessionRow] = {}
        self._capacity = _CACHED
        self.get: Callable[[str], SessionRow | None] = self._by_id.get
        """By id. None once it has been deleted."""
        self.find: Callable[[Key], SessionRow | None] = self._by_key.get

    def begin(self, batch: Batch, in_use: Callable[[], set[str]]) -> None:
        self._batch = batch
        if len(self._by_id) > self._capacity:
            for name in self._by_id.keys() - in_use():
                del self._by_id[name]
            for key in [key for key, session in self._by_key.items() if session.id not in self._by_id]:
                del self._by_key[key]
            self._capacity = _CACHED + len(self._by_id) * 5 // 4

    def remember(self, stored: SessionRow, key: Key | None = None) -> None:
        session = self._by_id.setdefault(stored.id, stored)
        if key:
            self._by_key[key] = session

    def named(self, peer: Peer, key: Key, at: int) -> SessionRow:
        return self.find(key) or self.start(peer, at, key, inferred=False)

    def inferred(self, peer: Peer, key: Key, at: int) -> SessionRow:
        session = self.find(key)
        if session and session.started_at - IDLE_GAP <= at <= session.last_at + IDLE_GAP:
            return session
        return self.start(peer, at, key, inferred=True)

    def start(self, peer: Peer, at: int, key: Key | None, *, inferred: bool) -> SessionRow:
        batch = self._batch
        batch.ids.session += 1
        session = SessionRow(
            f"s{batch.ids.session}", batch.node_id, None, clean(peer.server), peer.transport, inferred, at, at
        )
        for name in ("caller", "identity", "address", "target", "cwd", "filter", "replay_of", "trace_id"):
            value = getattr(peer, name)
            setattr(session, name, value and clean(value, 200 if name in ("caller", "trace_id") else 8192))
        session.command = None if peer.command is None else msgspec.json.encode(peer.command).decode()
        session.host_pid = peer.host_pid if 0 <= (peer.host_pid or 0) < 2**63 else None
        self._by_id[session.id] = batch.sessions[session.id] = session
        if key:
            self.rekey(session, key)
        return session

    def rekey(self, session: SessionRow, key: Key) -> None:
        session.key = stored_key(key)
        self._by_key[key] = session


def learn_from_request(session: SessionRow, message: Message) -> None:
    params, meta = message.params, message.params.meta
    if message.method == "initialize":
        session.client, session.client_version = implementation(params.client_info)
        session.client_capabilities = _capabilities(params.capabilities)
    elif meta.protocol_version and session.client_capabilities is None:
        session.client, session.client_version = implementation(meta.client_info)
        session.client_capabilities = _capabilities(meta.client_capabilities)
        session.protocol_version = clean(meta.protocol_version)


def learn_from_response(session: SessionRow, method: str, message: Message) -> None:
    result = message.result
    if method in ("initialize", "server/discover") and result.capabilities:
        session.server_capabilities = _capabilities(result.capabilities)
        if result.protocol_version:
            session.protocol_version = clean(result.protocol_version)
    if session.server_name is None and (info := result.server_info or result.meta.server_info):
        session.server_name, session.server_version = implementation(info)


def _capabilities(raw: Raw) -> str | None:
    return bytes(raw).decode(errors="replace") if 0 < len(raw) <= _LONGEST_CAPABILITIES else None
