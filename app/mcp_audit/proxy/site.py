"""All that the relay derives from the settings. A reload makes a new one; exchanges under way keep the old."""

import re
from functools import lru_cache

import msgspec

from mcp_audit import net
from mcp_audit.capture.events import Peer
from mcp_audit.capture.redact import Redactor
from mcp_audit.errors import AuditError
from mcp_audit.policy import Policy
from mcp_audit.proxy.callers import KEY_FIELD, Callers, Identity
from mcp_audit.proxy.fields import HOP_BY_HOP
from mcp_audit.proxy.guard import FORWARDING, Guard
from mcp_audit.proxy.routes import Route, Routes
from mcp_audit.proxy.upstream import Upstream
from mcp_audit.settings import Settings
from mcp_audit.settings.proxy import Server

NO_SERVER = "-"
"""Stands in the record for the server of a request that reached none."""


class Site:
    """Raises AuditError for settings that cannot work or are unsafe."""

    def __init__(self, settings: Settings, previous: "Site | None" = None) -> None:
        self.settings = settings
        self.guard = Guard(settings)
        self.routes = Routes(_routes(settings), self.guard.public_path)
        upstreams = [route.upstream for route in self.routes.all.values()]
        self.secrets: set[str] = {
            *(caller.key.strip() for caller in settings.callers.values()),
            *(secret for upstream in upstreams for secret in upstream.secrets),
            *(previous.secrets if previous else ()),
        }
        self.redactor = Redactor(settings, self.secrets)
        self.callers = Callers(settings, self.redactor)
        self.policy: Policy | None = Policy.from_settings(settings, previous.policy if previous else None)
        self.remembers_sessions = self.callers.required or bool(self.policy and self.policy.needs_client)
        ours = HOP_BY_HOP | FORWARDING | {b"expect", b"content-length", KEY_FIELD, self.callers.field}
        replaced = {upstream: ours | dict(upstream.fields).keys() for upstream in upstreams}
        self.withheld = {upstream: (names, names | {b"authorization"}) for upstream, names in replaced.items()}
        """The client's fields that do not reach each server: as a rule, and when `Authorization` was meant for us."""
        self.peer = lru_cache(4096)(self._peer)
        if not (self.callers.required or settings.allow_anonymous):
            _refuse_open_credentials(settings, upstreams)

    def _peer(self, upstream: Upstream | None, identity: Identity, address: str) -> Peer:
        text = self.redactor.text
        server, target = (upstream.name, text(upstream.url)) if upstream else (NO_SERVER, None)
        return Peer(server, "http", text(identity.caller), identity.how, address, target)


def _routes(settings: Settings) -> list[Route]:
    routes = []
    if settings.target:
        own = {field.name: getattr(settings, field.name) for field in msgspec.structs.fields(Server)}
        routes.append(Route(b"", Upstream(None, Server(**own), settings)))
    elif not settings.servers:
        raise AuditError("There is no server to forward to. Give --target URL, or [servers.NAME] in a settings file.")
    elif settings.headers or settings.client_cert or settings.pass_paths:
        raise AuditError("headers, client_cert and pass_paths belong to one server. Move them to its [servers.NAME].")
    for name, server in settings.servers.items():
        if not re.fullmatch(r"\w[\w.~-]*", name, re.ASCII):
            raise AuditError(f"The server name {name!r} cannot be a path. Use letters, digits, '-', '_' and '.'.")
        routes.append(Route(f"/{name}".encode(), Upstream(name, server, settings)))
    return routes


def _refuse_open_credentials(settings: Settings, upstreams: list[Upstream]) -> None:
    exposed = next((upstream for upstream in upstreams if upstream.has_credential), None)
    if exposed and not net.is_loopback(net.parse_address(settings.listen)[0]):
        raise AuditError(
            f"Anyone who reaches {settings.listen} could use the credential that is added for {exposed.name}. "
            "Configure callers, listen on loopback, or set allow_anonymous."
        )
