"""Who is calling, and how we know."""

from typing import TYPE_CHECKING, Final

from msgspec import Struct

from mcp_audit.capture.redact import Redactor
from mcp_audit.errors import AuditError
from mcp_audit.proxy.upstream import client_tls
from mcp_audit.settings import Settings

if TYPE_CHECKING:
    from mcp_audit.proxy.tokens import Tokens

KEY_FIELD: Final = b"x-mcp-audit-key"
"""Carries a caller key where `Authorization` is needed for the server's own token."""


class Identity(Struct, frozen=True, gc=False, cache_hash=True):
    caller: str
    how: str
    takes_authorization: bool = False
    """Whether `Authorization` was meant for us, and must not reach the server."""


class UnknownCallerError(Exception):
    pass


class Callers:
    def __init__(self, settings: Settings, redactor: Redactor) -> None:
        self._redactor = redactor
        self._keys = _keys(settings)
        self._usual_spelling: dict[bytes | None, Identity] = {b"Bearer " + key: who for key, who in self._keys.items()}
        self.field = (settings.caller_header or "").strip().lower().encode()
        if self.field and not settings.trusted_proxies:
            raise AuditError("Anyone could send caller_header. Name the proxies that set it in trusted_proxies.")
        self.tokens: Tokens | None = None
        if settings.jwt:
            from mcp_audit.proxy import tokens

            self.tokens = tokens.Tokens(settings.jwt, client_tls(settings.ca_file))
        self.required = bool(self._keys or self.field or self.tokens)

    def identify(self, named: dict[bytes, bytes], address: str, trusted: bool) -> Identity | None:
        """The verified caller, or a guess if none is required. None leaves `verify_token` as the last chance."""
        if not self.required:
            return self.guess(named, address)
        # The time that a look-up takes tells nothing about a key, since Python's hash of bytes is itself keyed.
        if identity := self._usual_spelling.get(named.get(b"authorization")) or self._keys.get(_bearer(named)):
            return identity
        if identity := self._keys.get(named.get(KEY_FIELD, b"")):
            return Identity(identity.caller, "key")
        if trusted and (name := named.get(self.field)):
            return Identity(name.decode(errors="replace"), "header")
        if self.tokens and (caller := self.tokens.known(_bearer(named))):
            return Identity(caller, "jwt", not self.tokens.settings.forward)
        return None

    async def verify_token(self, named: dict[bytes, bytes]) -> Identity:
        token = _bearer(named)
        if not (self.tokens and token.count(b".") == 2):
            told = token or KEY_FIELD in named
            raise UnknownCallerError("The key is not known." if told else "The request has no key or token.")
        from mcp_audit.proxy.tokens import BadTokenError

        try:
            return Identity(await self.tokens.verify(token), "jwt", not self.tokens.settings.forward)
        except BadTokenError as error:
            raise UnknownCallerError(f"The token was rejected. {error}.") from None

    def guess(self, named: dict[bytes, bytes], address: str) -> Identity:
        """Tells callers apart without believing anything that they claim."""
        if b"authorization" in named or b"x-api-key" in named:
            credential = _bearer(named) or named.get(b"authorization") or named.get(b"x-api-key", b"")
            return Identity(f"credential-{self._redactor.fingerprint(credential)}", "credential")
        return Identity(address, "address")


def _bearer(named: dict[bytes, bytes]) -> bytes:
    value = named.get(b"authorization", b"")
    return value[7:].lstrip() if value[:7].lower() == b"bearer " else b""


def _keys(settings: Settings) -> dict[bytes, Identity]:
    keys: dict[bytes, Identity] = {}
    for name, caller in settings.callers.items():
        if not (key := caller.key.strip()):
            raise AuditError(f"Bad setting callers.{name}.key: it is empty. Give a long random one.")
        first = keys.setdefault(key.encode(), Identity(name, "key", True))
        if first.caller != name:
            raise AuditError(f"The callers {first.caller} and {name} have the same key. Give each their own.")
    return keys
