"""Who sends a request to the API. Readers are recognised by the code that recognises callers."""

import hmac
from collections import Counter
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request

from mcp_audit.base.errors import AuditError, ForbiddenError
from mcp_audit.base.settings import Settings, state
from mcp_audit.base.settings.readers import ROLES, ReaderEntry, Role
from mcp_audit.filters.groups import groups_of, is_member
from mcp_audit.filters.scope import Scope
from mcp_audit.record.opening import OpenRecord
from mcp_audit.record.store.errors import UnavailableError
from mcp_audit.relay.http.callers import Callers, Identity, UnknownCallerError, bearer, token_verifier
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.guard import Guard
from mcp_audit.relay.http.reader_settings import ReaderSettings

_ADVICE: Final = (
    "Send a reader's key or the admin token as 'Authorization: Bearer TOKEN'. Print the latter with: mcp-audit token"
)


class NotSignedInError(AuditError):
    pass


class Reader(Struct, frozen=True):
    """Someone who is signed in."""

    name: str
    identity: str
    """`key`, `jwt`, `header` or `admin_token`."""
    role: Role | None
    """Null for someone who is known, but is no reader."""
    scope: str | None = None
    payloads: bool = True

    def has_role(self, role: Role) -> bool:
        return self.role is not None and ROLES.index(self.role) >= ROLES.index(role)


ADMIN: Final = Reader("admin token", "admin_token", "admin")


class Readers:
    """`reloaded` is the file in which a reload leaves the settings that are in force."""

    def __init__(self, settings: Settings, reloaded: Path | None = None) -> None:
        self._started_with, self._reloaded = settings, reloaded
        self._token = state.admin_token(settings).encode()
        self._version: tuple[int, int] | None = None
        self._has_had_readers = bool(settings.readers)
        """It stays set, so that a reload which withdraws access does not open the metrics."""
        if not self._take_reload():
            self._use(ReaderSettings.of(settings))

    async def identify(self, request: Request) -> Reader:
        self._take_reload()
        named = _fields(request)
        if hmac.compare_digest(bearer(named).strip(), self._token):
            return ADMIN
        # A reload during the wait for the issuer's keys must not give old credentials a new role.
        settings, callers, peer = self._settings, self._callers, request.client.host if request.client else ""
        try:
            identity = callers.identify(named, peer, self._guard.trusts(peer)) or await callers.verify_token(named)
        except UnknownCallerError as error:
            raise NotSignedInError(f"{error} {_ADVICE}") from None
        except ProxyError as error:
            raise UnavailableError(error.reason) from None
        if entry := _entry_of(identity, settings):
            return Reader(identity.caller, identity.how, entry.role, entry.scope, entry.payloads)
        return Reader(identity.caller, identity.how, None)

    async def guard_metrics(self, request: Request) -> None:
        """They name every server and tool, so where there are readers, they are for those without a scope."""
        self._take_reload()
        if self._has_had_readers:
            reader = await self.identify(request)
            self.refuse_other_sites(request, reader)
            if reader.role is None or reader.scope:
                raise ForbiddenError("The metrics cover the whole record, so they need a reader without a scope.")

    def address(self, request: Request) -> str:
        peer = request.client.host if request.client else ""
        return self._guard.client_behind(peer, request.headers.raw) if self._guard.trusts(peer) else peer

    def refuse_other_sites(self, request: Request, reader: Reader) -> None:
        """A sign-in proxy adds its header or token to whatever the browser sends, also for another site's page."""
        if reader.identity not in ("header", "jwt"):
            return
        named = _fields(request)
        try:
            self._guard.check(named.get(b"host"), None)
        except ProxyError as error:
            raise ForbiddenError(error.reason) from None
        if site := named.get(b"sec-fetch-site"):
            is_ours = site in (b"same-origin", b"none")
        elif source := named.get(b"origin") or named.get(b"referer"):
            own = self._guard.origin(request.url.scheme, named, trusted=reader.identity == "header")
            is_ours = _authority(source) in (_authority(own), named[b"host"].lower())
        else:
            is_ours = True
        if not is_ours:
            raise ForbiddenError("The request comes from another site's page.")

    def view(self, record: OpenRecord, reader: Reader) -> OpenRecord:
        """The record as this reader may see it. It is kept, since it remembers the secrets that they searched for."""
        if reader.scope is None and reader.payloads:
            if record.settings.groups is not self._settings.groups:
                record.settings = replace(record.settings, groups=self._settings.groups)
            return record
        if (record, reader) not in self._views:
            scope = Scope.parse(reader.scope, reader.payloads)
            self._views[record, reader] = record.restricted(scope, self._settings.groups)
        return self._views[record, reader]

    def _take_reload(self) -> bool:
        if self._reloaded is None:
            return False
        try:
            found = self._reloaded.stat()
        except FileNotFoundError:
            return False
        if (found.st_ino, found.st_mtime_ns) != self._version:
            self._use(ReaderSettings.read(self._reloaded))
            self._version = found.st_ino, found.st_mtime_ns
        return True

    def _use(self, current: ReaderSettings) -> None:
        settings = current.applied_to(self._started_with)
        keyed = {name: entry.credential for name, entry in settings.readers.items() if entry.credential}
        jwt, header = settings.jwt, settings.caller_header
        if len(keyed) == len(settings.readers):
            jwt = header = None
        elif jwt:  # Agents hold the tokens for the proxy's audience.
            jwt = replace(jwt, audience=settings.admin_audience) if settings.admin_audience else None
        self._has_had_readers |= bool(settings.readers)
        self._settings = settings = replace(settings, callers=keyed, jwt=jwt, caller_header=header)
        self._guard = Guard(replace(settings, listen=settings.admin_address, public_url=settings.admin_public_url))
        self._callers = Callers(settings, None, token_verifier(settings, None), always_required=True)
        self._views: dict[tuple[OpenRecord, Reader], OpenRecord] = {}


def _entry_of(identity: Identity, settings: Settings) -> ReaderEntry | None:
    """Someone's own entry comes first, and then that of their first group."""
    if identity.how == "key":
        return settings.readers[identity.caller]
    for name, entry in sorted(settings.readers.items(), key=lambda item: "*" in item[0]):
        if not entry.credential and entry.group is None and is_member(identity.caller, name):
            return entry
    groups = *groups_of(identity.caller, settings.groups), *(identity.token.groups if identity.token else ())
    folded = {group.casefold() for group in groups}
    return next((each for each in settings.readers.values() if each.group and each.group.casefold() in folded), None)


def _fields(request: Request) -> dict[bytes, bytes]:
    """A repeated field counts as absent, since a client may have sent one beside that of the sign-in proxy."""
    counts = Counter(name for name, _ in request.headers.raw)
    return {name: value for name, value in request.headers.raw if counts[name] == 1}


def _authority(url: bytes) -> bytes:
    return url.lower().partition(b"://")[2].partition(b"/")[0]
