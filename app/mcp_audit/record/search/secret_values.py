"""Lets a search for a secret's value find its markers, and keeps such a value out of what is shown or saved."""

import logging
import os
import re
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

from msgspec.structs import replace
from sqlalchemy import Connection, select, true

from mcp_audit import filters
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.filters import Filter
from mcp_audit.filters.arguments import Argument, MarkerTest
from mcp_audit.filters.keys import KEYS
from mcp_audit.filters.parser import split
from mcp_audit.filters.terms import Term, Text
from mcp_audit.record.search import sightings
from mcp_audit.record.search.fingerprints import FingerprintKeys, marker
from mcp_audit.record.search.key_checks import noted_checks
from mcp_audit.record.search.sightings import OMITTED, Sighting
from mcp_audit.record.search.typed_secrets import HIDDEN, MIXED_CASE, WORD, hide_in_error, hide_secrets
from mcp_audit.record.store import sql
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.schema import nodes
from mcp_audit.record.store.schema.secrets import secret_sightings
from mcp_audit.relay.redaction.names import PASSWORD
from mcp_audit.relay.redaction.redactor import MARKER
from mcp_audit.relay.redaction.values import is_likely_secret, looks_secret

log = logging.getLogger("mcp_audit")

NO_KEY = (
    "Redacted secrets could not all be searched: the key that made their fingerprints is not at hand. "
    "Search on the machine that recorded them, or set redact.fingerprint_key to the text of its redaction.key."
)
NOT_FOUND = (
    "No secret has this value. It may still have been part of a larger one, such as the password in Basic credentials "
    "(search for USER:PASSWORD) or one of several cookies in a record of 0.1.0."
)
MINUS_ADVICE = (
    "To look for a text that starts with a minus, quote it. In a shell, that is '\"-text\"'. "
    "To leave out a text, write '-\"text\"'."
)
PLACEHOLDER = re.compile(r'"\[hidden:[0-9a-f]{12}\]"')
_MOST_HIDDEN = 10_000
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[a-zA-Z])\S{12,}")
_WITH_SYMBOL = re.compile(r"(?=.*[0-9])(?=.*[a-zA-Z])(?=.*[!#$%&@^])(?!.*@.+\.[a-zA-Z]|.*://|/)\S{8,}")
"""As rules for passwords ask. Ids have no such symbols, and e-mail addresses, URLs and paths are left out."""
_SECRET_PIECE = re.compile(r"(?=.*[0-9])(?=.*[a-zA-Z])[a-zA-Z0-9!#$%&@^+/=]{8,}")
"""Within a name or an id, only such a piece is looked up among the secrets. That spares ordinary names the time."""


class MissingKeyError(AuditError):
    """Nothing was found, but that proves nothing."""


class SecretSearch:
    """One for each open record."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._hidden: dict[str, str] = {}
        self._keys: FingerprintKeys | None = None
        self._warned: set[str] = set()

    @property
    def keys(self) -> FingerprintKeys:
        if self._keys is None or not self._keys.checks:  # The first recorder may have made a key since.
            self._keys = FingerprintKeys(self._settings)
        return self._keys

    def parse(self, text: str) -> Filter:
        """Like `parse_quietly`, and it reads placeholders too."""
        return replace(parse_quietly(PLACEHOLDER.sub(self._reveal, text), self._settings), text=text)

    def bind(self, query: Filter) -> Filter:
        """Make the filter's plain text find markers too."""
        return replace(query, terms=tuple(map(self._bind_term, query.terms)))

    def _bind_term(self, term: Term) -> Term:
        if isinstance(term, Argument):
            markers = frozenset(marker(each) for value in term.literals for each in self.keys.candidates(value))
            return replace(term, tests=(*term.tests, MarkerTest(markers))) if markers else term
        return RecordText(term.needles, self, key=term.key, negated=term.negated) if type(term) is Text else term

    async def fingerprints(self, values: list[str], with_omitted: bool = True) -> set[str]:
        """Those under which the record holds any of the values."""
        wanted = set[str]().union(*map(self.keys.candidates, values))
        recent = await sightings.update(self._database)

        def read(connection: Connection) -> set[str]:
            cached = select(*secret_sightings.c["fingerprint", "kind"]).distinct()
            found = [
                *connection.execute(cached.where(sql.among(connection, secret_sightings.c.fingerprint, wanted))),
                *(each[:2] for each in (*recent, *sightings.in_targets(connection, true()))),
            ]
            return {fingerprint for fingerprint, kind in found if with_omitted or kind != OMITTED} & wanted

        return await self._database.read(read)

    async def refuse_negated_secrets(self, query: Filter, is_in_clear: Callable[[str], Awaitable[bool]]) -> None:
        """A secret that starts with a minus reads as a negation, which would pick every call but its own."""
        words = split(PLACEHOLDER.sub(self._reveal, query.text))
        negated = [term for term in query.terms if isinstance(term, RecordText) and term.negated]
        for value in (value for term in negated for value in literals(term) if f"-{value}" in words):
            is_recorded = await self.fingerprints([f"-{value}"]) - self.keys.candidates(value)
            if is_recorded or (_looks_secret(value) and await is_in_clear(f"-{value}")):
                raise AuditError(f"A term that starts with a minus is also a secret in the record. {MINUS_ADVICE}")

    async def known_secrets(self, values: list[str]) -> set[str]:
        """The fingerprints under which any of the values was redacted as a secret."""
        return await self.fingerprints(values, with_omitted=False)

    async def holds_known_secret(self, word: str) -> bool:
        """For a word that is not meant as a secret, such as an id or a `tool:` term."""
        pieces = list(filter(_SECRET_PIECE.fullmatch, re.split('[:,*"]', word)))
        pieces = [piece for piece in pieces if not _is_fingerprint(piece)]
        return bool(pieces and await self.known_secrets(pieces))

    async def lacks_a_key(self) -> bool:
        """Whether the record holds markers that no key at hand has made."""
        return await self._database.read(self._lacks_a_key, await sightings.update(self._database))

    async def report_missing_key(self, values: list[str], found_any: bool) -> None:
        """A search that may have missed a secret fails if it found nothing, and warns otherwise."""
        if all(map(_is_fingerprint, values)):
            return
        is_secret = any(_RANDOM.fullmatch(unquote(value)) for value in values)  # The digits of `%40` do not count.
        if found_any and not is_secret:
            return
        if not await self.lacks_a_key():
            if is_secret and not found_any and not await self.fingerprints(values):
                self._warn_once(NOT_FOUND)
            return
        if not found_any and (is_secret or any(self.keys.redact(value) != value for value in values)):
            raise MissingKeyError(NO_KEY)
        self._warn_once(NO_KEY)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    async def hide(self, text: str) -> str:
        """The filter with a placeholder for each term that holds a secret. Only this process can read those back."""
        found = split(text)
        safe = [self._placeholder(word) if await self._is_secret(word) else word for word in found]
        return text if safe == found else " ".join(safe)

    async def _is_secret(self, word: str) -> bool:
        if PLACEHOLDER.fullmatch(word):
            return False
        if await self.holds_known_secret(word):
            return True
        try:
            terms = filters.parse(word).terms
        except AuditError:
            is_random = any(map(MIXED_CASE.fullmatch, WORD.findall(word)))
            return is_random or hide_secrets(word, self.keys) != word or _without_password(word) != word
        for term in terms:
            if not isinstance(term, Text):  # Callers and requests may well have generated ids.
                value = word.partition(":")[2]
                return hide_secrets(value, self.keys, random_words=term.key not in ("caller", "id")) != value
        values = [value for term in terms if isinstance(term, Text) for value in literals(term)]
        values = [value for value in values if not _is_fingerprint(value)]
        if any(_has_form_of_secret(value) or hide_secrets(value, self.keys) != value for value in values):
            return True
        return bool(values and await self.known_secrets(values))

    def _placeholder(self, word: str) -> str:
        known = next((name for name, hidden in self._hidden.items() if hidden == word), None)
        if known is None and len(self._hidden) >= _MOST_HIDDEN:
            del self._hidden[next(iter(self._hidden))]
        name = known or f'"[hidden:{os.urandom(6).hex()}]"'
        self._hidden[name] = word
        return name

    def _reveal(self, placeholder: re.Match[str]) -> str:
        if placeholder[0] not in self._hidden:
            raise AuditError("The filter held a secret, which this recorder does not remember. Enter the value again.")
        return self._hidden[placeholder[0]]

    def _lacks_a_key(self, connection: Connection, recent: list[Sighting]) -> bool:
        cached = select(*secret_sightings.c["node_id", "run_id"]).where(secret_sightings.c.kind != OMITTED).distinct()
        uncached = [*recent, *sightings.in_targets(connection, true())]
        runs = {*map(tuple, connection.execute(cached))}
        runs.update((each.node_id, each.run_id) for each in uncached if each.kind != OMITTED)
        if not runs or not self.keys.checks:
            return bool(runs)
        if any(check not in self.keys.checks for _, check in noted_checks(connection, "record/redact")):
            return True
        checks = dict(noted_checks(connection, "recorder/start"))
        own_node = connection.scalar(select(nodes.c.id).where(nodes.c.name == state.node_name(self._settings)))
        # Version 0.1.0 did not note its key. It used that of its state folder, unless the settings gave one.
        return not all(
            checks[run_id] in self.keys.checks if run_id in checks else node_id == own_node or self.keys.is_configured
            for node_id, run_id in runs
        )


class RecordText(Text, frozen=True):
    """Plain text to look for in a record, where it may stand as a marker."""

    secrets: SecretSearch
    erasing: bool = False
    """Also look in the parts of a frame that lists pass over, since erasure must leave none."""

    async def markers(self) -> list[str]:
        return [marker(fingerprint) for fingerprint in sorted(await self.secrets.fingerprints(literals(self)))]


def parse_quietly(text: str, settings: Settings) -> Filter:
    """Like `filters.parse`, but its errors quote no secret."""
    try:
        return filters.parse(text, slow=settings.slow.microseconds)
    except AuditError as error:
        message = str(error)
        for word in split(text):
            message = message.replace(repr(word), repr(_without_password(word)))
        message = hide_in_error(message, split(text), FingerprintKeys(settings))
        raise AuditError(WORD.sub(_hide_if_random, message)) from None


def _without_password(word: str) -> str:
    """A term with no key of ours may be a password, or `USER:PASSWORD`."""
    name, colon, value = word.partition(":")
    if re.match(rf"(?i)\W*(?:{'|'.join(KEYS)})\b", word):
        return word
    if colon and is_likely_secret(value.encode(errors="replace"), PASSWORD):
        return f"{name}:{HIDDEN}"
    return HIDDEN if _looks_secret(word) else word


def _has_form_of_secret(value: str) -> bool:
    return bool(MIXED_CASE.fullmatch(value) or _WITH_SYMBOL.fullmatch(value))


def _looks_secret(value: str) -> bool:
    return len(value) >= 8 and looks_secret(value.encode(errors="replace"), "password")


def literals(term: Text) -> list[str]:
    """The values as they were typed. A comma or a star may be part of a secret."""
    values = term.literals if isinstance(term, Argument) else [needle.text for needle in term.needles]
    return list(dict.fromkeys([*values, ",".join(values)]))


def _hide_if_random(word: re.Match[str]) -> str:
    return HIDDEN if MIXED_CASE.fullmatch(word[0]) else word[0]


def _is_fingerprint(value: str) -> bool:
    return bool(MARKER.fullmatch(value) or MARKER.fullmatch(marker(value)))
