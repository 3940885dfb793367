"""Who is calling, and how we know."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.relay.http import keys
from mcp_audit.relay.redaction.redactor import Redactor

if TYPE_CHECKING:
    from mcp_audit.relay.http.tokens import Tokens

KEY_FIELD: Final = b"x-mcp-audit-key"
"""Carries a caller key where `Authorization` is needed for the server's own token."""


class VerifiedToken(Struct, frozen=True, gc=False):
    caller: str
    expires: float
    audiences: tuple[str, ...]
    groups: tuple[str, ...] = ()


class Identity(Struct, frozen=True, gc=False, cache_hash=True):
    caller: str
    how: str
    takes_authorization: bool = False
    """Whether `Authorization` was meant for us, and must not reach the server."""
    token: VerifiedToken | None = None


class UnknownCallerError(Exception):
    pass


class Callers:
    """`settings` have their key files read. With `always_required`, having no callers admits nobody.

    Only `guess` needs the redactor.
    """

    def __init__(
        self, settings: Settings, redactor: Redactor | None, tokens: "Tokens | None", always_required: bool
    ) -> None:
        self._redactor = redactor
        self._by_digest = _by_digest(settings)
        self._has_hashes = any(caller.key_sha256 for caller in settings.callers.values())
        self.on_new_key: Callable[[str], None] | None = None
        """Called with each key that was known only by its hash, when it is first presented."""
        self._keys = {
            caller.key.encode(): Identity(name, "key", True) for name, caller in settings.callers.items() if caller.key
        }
        self._usual_spelling: dict[bytes | None, Identity] = {b"Bearer " + key: who for key, who in self._keys.items()}
        self.field = (settings.caller_header or "").strip().lower().encode()
        if self.field and not settings.trusted_proxies:
            raise AuditError("Anyone could send caller_header. Name the proxies that set it in trusted_proxies.")
        self.tokens = tokens
        self.configured = bool(settings.callers or self.field or tokens)
        self.required = self.configured or always_required

    def identify(self, named: dict[bytes, bytes], address: str, trusted: bool) -> Identity | None:
        """The verified caller, or a guess if none is required. If None, try `verify_token` next."""
        if not self.required:
            return self.guess(named, address)
        # The time that a look-up takes tells nothing about a key, since Python's hash of bytes is itself keyed.
        if identity := self._usual_spelling.get(named.get(b"authorization")) or self._holder_of(bearer(named)):
            return identity
        if identity := self._holder_of(named.get(KEY_FIELD, b"")):
            return Identity(identity.caller, "key")
        if trusted and (name := named.get(self.field)):
            return Identity(name.decode(errors="replace"), "header")
        if self.tokens and (token := self.tokens.known(bearer(named))):
            return Identity(token.caller, "jwt", not self.tokens.settings.forward, token)
        return None

    async def verify_token(self, named: dict[bytes, bytes]) -> Identity:
        token = bearer(named)
        if not (self.tokens and token.count(b".") == 2):
            told = token or KEY_FIELD in named
            raise UnknownCallerError("The key is not known." if told else "The request has no key or token.")
        from mcp_audit.relay.http.tokens import BadTokenError

        try:
            verified = await self.tokens.verify(token)
        except BadTokenError as error:
            raise UnknownCallerError(f"The token was rejected. {error}.") from None
        return Identity(verified.caller, "jwt", not self.tokens.settings.forward, verified)

    def guess(self, named: dict[bytes, bytes], address: str) -> Identity:
        """An unverified name that tells callers apart."""
        if b"authorization" in named or b"x-api-key" in named:
            assert self._redactor
            credential = bearer(named) or named.get(b"authorization") or named.get(b"x-api-key", b"")
            return Identity(f"credential-{self._redactor.fingerprint(credential)}", "credential")
        return Identity(address, "address")

    def still_accepts(self, token: VerifiedToken | None, earlier: "Callers") -> bool:
        """Whether a token that `earlier` verified, or is still verifying, would pass here too."""
        if not (self.tokens and earlier.tokens and self.tokens.settings.verifies_like(earlier.tokens.settings)):
            return False
        audiences = set(self.tokens.settings.audiences)
        if token is None:
            return audiences.issuperset(earlier.tokens.settings.audiences)
        return not audiences.isdisjoint(token.audiences)

    def _holder_of(self, key: bytes) -> Identity | None:
        if not key:
            return None
        if identity := self._keys.get(key):
            return identity
        if not self._has_hashes:
            return None
        # `echo KEY | sha256sum` and `sha256sum FILE` hash a line break too.
        if identity := self._by_digest.get(keys.digest(key)) or self._by_digest.get(keys.digest(key + b"\n")):
            self._keys[key] = identity
            if self.on_new_key:
                self.on_new_key(key.decode(errors="replace"))
        return identity


def token_verifier(settings: Settings, previous: "Tokens | None") -> "Tokens | None":
    """`previous` is given where it may be built upon: it has the issuer's keys, and needs no file read."""
    if not settings.jwt:
        return None
    if previous and previous.settings == settings.jwt:
        return previous
    from mcp_audit.relay.http.tokens import Tokens
    from mcp_audit.relay.http.upstream import client_tls

    return Tokens(settings.jwt, previous.tls if previous else client_tls(settings.ca_file))


def bearer(named: dict[bytes, bytes]) -> bytes:
    value = named.get(b"authorization", b"")
    return value[7:].lstrip() if value[:7].lower() == b"bearer " else b""


def _by_digest(settings: Settings) -> dict[str, Identity]:
    found: dict[str, Identity] = {}
    for name, caller in settings.callers.items():
        first = found.setdefault(keys.digest_of(caller), Identity(name, "key", True))
        if first.caller != name:
            raise AuditError(f"The callers {first.caller} and {name} have the same key. Give each their own.")
    return found
