"""The access log: who read, searched, exported or replayed what, and who was refused."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Final, Literal

from msgspec import Struct
from msgspec.structs import asdict

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, loader, state
from mcp_audit.base.users import local_user
from mcp_audit.filters.parser import LONGEST
from mcp_audit.record.store.database import Database
from mcp_audit.relay.journal.access import AccessJournal

if TYPE_CHECKING:
    from mcp_audit.record.search.secret_values import SecretSearch

Topic = Literal["access/read", "access/export", "access/replay", "access/denied"]

ENTRIES: Final = "kind:event method:access/*,settings/changed"
"""The filter that picks the access log."""

_FOLDED: Final = ("access/read", "access/denied")
_PAUSE_SECONDS: Final = 300
_LONGEST_FOLD_SECONDS: Final = 3600
_MOST_REMEMBERED: Final = 10_000
_HIDDEN: Final = "[hidden]"


class Visitor(Struct, frozen=True):
    reader: str | None
    identity: str | None
    via: Literal["api", "command", "terminal", "library"]
    address: str | None = None

    @classmethod
    def local(cls, via: Literal["command", "terminal", "library"]) -> "Visitor":
        return cls(local_user(), "user", via)


class AccessLog:
    def __init__(self, database: Database, settings: Settings, secret_search: Callable[[], "SecretSearch"]) -> None:
        """The search, and redaction with it, is loaded only for an entry with free text."""
        self._database, self._settings, self._secret_search = database, settings, secret_search
        self._journal = AccessJournal(settings)
        self._recent: dict[object, tuple[float, float]] = {}
        """When each folded entry was written, and when it was last repeated."""

    async def add(
        self,
        topic: Topic,
        visitor: Visitor,
        details: dict[str, str | None],
        credential: str = "",
        *,
        has_free_text: bool = True,
    ) -> bool:
        """Returns False if the entry is needed and cannot be written. A backup needs none.

        `details` may hold secrets, among them the visitor's `credential`. Without free text, the built-in
        detectors have nothing to find, and the time to compile them is saved.
        """
        given = {name: text for name, text in details.items() if text}
        key = topic, visitor, hash(tuple(given.items()))
        if not self._is_for_own_record() or self._repeats(key):
            return True
        if "q" in given:
            given["q"] = await self._without_private_terms(given["q"])
        if has_free_text and "what" in given:
            given["what"] = await self._without_secret_ids(given["what"], credential)
        redact = self._redacted if has_free_text or self._settings.redact.patterns else self._without_keys
        fields = {name: redact(text, credential) for name, text in (asdict(visitor) | given).items() if text}
        if self._repeats(key):  # The same read was logged during the wait above.
            return True
        is_written = self._journal.write(topic, fields)
        if is_written and topic in _FOLDED:
            self._recent[key] = time.monotonic(), time.monotonic()
            if len(self._recent) > _MOST_REMEMBERED:
                del self._recent[next(iter(self._recent))]
        return is_written

    def close(self) -> None:
        self._journal.close()

    def _is_for_own_record(self) -> bool:
        return self._is_configured_server or state.is_recorded_into(self._settings)

    @cached_property
    def _is_configured_server(self) -> bool:
        """A shared database is this user's record if their settings name it, although they only read it."""
        with suppress(AuditError):
            if isinstance(state.database(self._settings), str):
                return loader.load(home=self._settings.home, config=self._settings.config).db == self._settings.db
        return False

    def _repeats(self, key: object) -> bool:
        now, earlier = time.monotonic(), self._recent.pop(key, None)
        if earlier and now - earlier[0] < _LONGEST_FOLD_SECONDS and now - earlier[1] < _PAUSE_SECONDS:
            self._recent[key] = earlier[0], now
        return key in self._recent

    async def _without_private_terms(self, query: str) -> str:
        from mcp_audit.record import erased_texts
        from mcp_audit.record.search.secret_values import PLACEHOLDER

        try:
            query = await self._database.read(erased_texts.hide, self._settings, query)
            return PLACEHOLDER.sub(_HIDDEN, await self._secret_search().hide(query))
        except AuditError:  # Without the database, a plain word cannot be told from a password that it holds.
            return _HIDDEN

    async def _without_secret_ids(self, what: str, credential: str) -> str:
        from mcp_audit.record.search.typed_secrets import hide_secrets

        search, words = self._secret_search(), re.split("([ /])", self._redacted(what, credential))
        for place, word in enumerate(words):
            try:
                is_secret = await search.holds_known_secret(word)
            except AuditError:
                is_secret = True
            words[place] = _HIDDEN if is_secret else hide_secrets(word, search.keys) if len(word) >= 20 else word
        return "".join(words)

    def _redacted(self, text: str, credential: str) -> str:
        from mcp_audit.relay.redaction.redactor import MARKER

        text = self._secret_search().keys.redact(self._without_keys(text, credential))
        return MARKER.sub(_HIDDEN, text)[:LONGEST]  # A marker would be listed as a secret that passed in traffic.

    def _without_keys(self, text: str, credential: str) -> str:
        text = text.encode(errors="replace").decode()
        for secret in filter(None, (credential, *self._keys)):
            text = text.replace(secret, _HIDDEN)
        return text

    @cached_property
    def _keys(self) -> set[str]:
        return own_keys(self._settings)


def own_keys(settings: Settings) -> set[str]:
    """The admin token, and the keys of callers and readers."""
    keys = set[str]()
    if settings.callers or settings.readers:  # Most commands start sooner without these modules.
        from mcp_audit.relay.http.reader_settings import known_keys

        keys = known_keys(settings)
    if settings.admin_token or (settings.home / "admin.token").exists():
        keys.add(state.admin_token(settings))
    return keys
