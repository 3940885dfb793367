"""All that the relay derives from the settings. A reload makes a new one; exchanges under way keep the old."""

import re
from functools import lru_cache

import msgspec

from mcp_audit import filters
from mcp_audit.base import net
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.base.settings.rules import AccessRule
from mcp_audit.filters.groups import groups_of
from mcp_audit.protocol.events import Peer
from mcp_audit.relay.http import keys
from mcp_audit.relay.http.callers import KEY_FIELD, Callers, Identity, token_verifier
from mcp_audit.relay.http.guard import FORWARDING, Guard
from mcp_audit.relay.http.headers import HOP_BY_HOP
from mcp_audit.relay.http.reader_settings import known_keys
from mcp_audit.relay.http.routes import Route, Routes
from mcp_audit.relay.http.upstream import Upstream
from mcp_audit.relay.pipeline.pipeline import Pipeline
from mcp_audit.relay.pipeline.rules import Rules
from mcp_audit.relay.policy.lockout import Lockout
from mcp_audit.relay.policy.rule_list import blamed, check_group_names, matches_by_place
from mcp_audit.relay.policy.validation import check_servers
from mcp_audit.relay.redaction.redactor import Redactor

NO_SERVER = "-"
"""Stands in the record for the server of a request that reached none."""


class Restrictions(msgspec.Struct, frozen=True):
    """What a reload adds to the settings, so that it never leaves the proxy more open than was meant."""

    needs_caller: bool = False
    """Even if the settings have none left."""
    after_failure: bool = False
    """The settings are the old ones, narrowed. The files that they name are not read again."""
    removed_servers: frozenset[str] = frozenset()
    """By name, which is empty for `target`."""
    rules: tuple[AccessRule, ...] = ()
    """Apply beside those of the settings."""
    groups: dict[str, tuple[str, ...]] = {}
    """What `group:` means in those rules."""


class ProxyConfig:
    """Raises AuditError for settings that cannot work or are unsafe."""

    def __init__(
        self,
        settings: Settings,
        previous: "ProxyConfig | None" = None,
        restrictions: Restrictions | None = None,
        local_caller: str | None = None,
    ) -> None:
        """A `local_caller` is the only one, and sends from this process."""
        self.local_identity = Identity(local_caller, "user") if local_caller else None
        callers = {name: keys.with_key_read(name, caller) for name, caller in settings.callers.items()}
        self.settings = settings = msgspec.structs.replace(settings, callers=callers)
        self.restrictions = restrictions = restrictions or Restrictions()
        reused = previous if restrictions.after_failure else None
        self.guard = Guard(settings)
        routes = reused.routes.all.values() if reused else _routes(settings)
        offered = [route for route in routes if route.prefix[1:].decode() not in restrictions.removed_servers]
        self.routes: Routes = Routes(offered, self.guard.public_path)
        upstreams = [route.upstream for route in offered]
        self.has_commands = any(upstream.command for upstream in upstreams)
        self.secrets: set[str] = {
            *known_keys(settings),
            *(secret for upstream in upstreams for secret in upstream.secrets),
            *(previous.secrets if previous else ()),
        }
        self.redactor = self._new_redactor()
        tokens = token_verifier(settings, reused.callers.tokens if reused else None)
        self.callers: Callers = Callers(settings, self.redactor, tokens, restrictions.needs_caller)
        self.pipeline: Pipeline | None = _pipeline(settings, previous.pipeline if previous else None, restrictions)
        self.lockout = Lockout(settings.rules, restrictions.rules)
        if not (local_caller or restrictions.after_failure):
            check_group_names(settings)
            _refuse_admin_token_as_key(settings)
            if settings.servers:
                _refuse_unknown_servers(settings, upstreams)
        self.remembers_sessions = self.callers.required or bool(self.pipeline and self.pipeline.needs_client)
        ours = HOP_BY_HOP | FORWARDING | {b"expect", b"content-length", KEY_FIELD, self.callers.field}
        self._withheld = {upstream: ours | dict(upstream.fields).keys() for upstream in upstreams}
        self._withheld_with_token = {each: names | {b"authorization"} for each, names in self._withheld.items()}
        self.peer = lru_cache(4096)(self._peer)
        if not (self.callers.configured or settings.allow_anonymous or restrictions.after_failure):
            _refuse_open_credentials(settings, upstreams)

    def withheld_fields(self, upstream: Upstream, identity: Identity | None) -> frozenset[bytes]:
        """The client's fields that must not reach the server."""
        if identity is None or identity.takes_authorization:
            return self._withheld_with_token[upstream]
        return self._withheld[upstream]

    def add_secret(self, secret: str) -> None:
        if secret not in self.secrets:
            self.secrets.add(secret)
            self.redactor = self._new_redactor()

    def _new_redactor(self) -> Redactor:
        return Redactor(self.settings, self.secrets, use_prefilter=not self.local_identity)

    def _peer(self, upstream: Upstream | None, identity: Identity, address: str) -> Peer:
        text = self.redactor.text
        server, caller = upstream.name if upstream else NO_SERVER, text(identity.caller)
        peer = Peer(
            server,
            "http",
            caller,
            identity.how,
            address or None,
            groups=groups_of(caller, self.settings.groups),
            token_groups=tuple(map(text, identity.token.groups)) if identity.token else (),
            strict_baseline=self.settings.uses_hints or self.settings.blocks_drift(server),
        )
        if upstream and (command := upstream.command):
            words, cwd = self.redactor.command(command.words), command.cwd and text(command.cwd)
            return msgspec.structs.replace(peer, command=words, cwd=cwd)
        return msgspec.structs.replace(peer, target=text(upstream.url)) if upstream else peer


def _pipeline(settings: Settings, previous: Pipeline | None, more: Restrictions) -> Pipeline | None:
    if not more.rules or (more.rules, more.groups) == (settings.rules, settings.groups):
        return Pipeline.create(settings, previous)
    first = Rules(msgspec.structs.replace(settings, rules=more.rules, groups=more.groups, limits=()), None)
    return Pipeline.create(settings, previous, [first])


def _routes(settings: Settings) -> list[Route]:
    routes = []
    if settings.target:
        routes.append(Route(b"", Upstream(None, settings.target_server(), settings)))
    elif not settings.servers:
        raise AuditError("There is no server to forward to. Give --target URL, or [servers.NAME] in a settings file.")
    elif settings.headers or settings.client_cert or settings.pass_paths:
        raise AuditError("headers, client_cert and pass_paths belong to one server. Move them to its [servers.NAME].")
    for name, server in settings.servers.items():
        if not re.fullmatch(r"\w[\w.~-]*", name, re.ASCII):
            raise AuditError(f"The server name {name!r} cannot be a path. Use letters, digits, '-', '_' and '.'.")
        routes.append(Route(f"/{name}".encode(), Upstream(name, server, settings)))
    return routes


def _refuse_admin_token_as_key(settings: Settings) -> None:
    names = {keys.digest_of(caller): name for name, caller in settings.callers.items()}
    if names and (name := names.get(keys.digest(state.admin_token(settings).strip().encode()))):
        raise AuditError(
            f"The key of callers.{name} is the admin token, so that caller could read the record and approve its own "
            "calls. Give it another key."
        )


def _refuse_unknown_servers(settings: Settings, upstreams: list[Upstream]) -> None:
    for place, match in matches_by_place(settings).items():
        with blamed(settings, place):
            check_servers(filters.parse(match), [upstream.name for upstream in upstreams])


def _refuse_open_credentials(settings: Settings, upstreams: list[Upstream]) -> None:
    exposed = next((upstream for upstream in upstreams if upstream.has_credential), None)
    if not exposed:
        return
    if not net.is_loopback(net.parse_address(settings.listen)[0]):
        entrance = settings.listen
    elif settings.public_url or settings.trusted_proxies:
        entrance = "public_url" if settings.public_url else "one of trusted_proxies"
    else:
        return
    raise AuditError(
        f"Anyone who reaches {entrance} could use the credential that is added for {exposed.name}. "
        "Configure callers, or set allow_anonymous."
    )
