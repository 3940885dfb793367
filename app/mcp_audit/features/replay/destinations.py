"""Where a replay goes, and with which credentials."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Final
from urllib.parse import quote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.base.settings import Settings
from mcp_audit.base.settings.proxy import ServerSettings
from mcp_audit.features.replay.overrides import Overrides
from mcp_audit.features.replay.views import Options
from mcp_audit.protocol.headers import split_head
from mcp_audit.record.store.views import SessionDetail
from mcp_audit.relay.http.callers import KEY_FIELD
from mcp_audit.relay.http.guard import FORWARDING
from mcp_audit.relay.http.headers import HOP_BY_HOP
from mcp_audit.relay.redaction.redactor import MARKER, Redactor

_OF_THE_CLIENT: Final = re.compile(
    r"(accept|content|mcp|sec|if)(-.*)?|host|user-agent|origin|referer|expect|last-event-id|cache-control|pragma"
    r"|traceparent|tracestate|baggage|idempotency-key|x-request-id|via"
)
"""Headers that describe one client or one request, and so are generated again or left out."""


class Process(Struct, frozen=True):
    name: str
    command: Sequence[str]
    cwd: str | None

    def shown(self, redactor: Redactor) -> str:
        return shlex.join(redactor.command(self.command))


class HttpDestination(Struct, frozen=True):
    name: str
    server: ServerSettings
    path: str
    query: str = ""
    """The client's own. The relay adds the target's."""
    legacy: bool = False
    is_original: bool = False

    def shown(self, redactor: Redactor) -> str:
        if self.server.command:
            return shlex.join(redactor.command(self.server.command))
        url = urlsplit(self.server.target.strip())
        query = "&".join(filter(None, (url.query, self.query)))
        address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{self.path}"
        return redactor.text(f"{address}?{query}" if query else address)


def process_of(session: SessionDetail, overrides: Overrides) -> Process:
    otherwise = ", or give the whole command after --"
    words = [overrides.text(word, "A part of the command", otherwise) for word in session.command or ()]
    return Process(session.server, words, session.cwd and overrides.text(session.cwd, "The folder", otherwise))


def bridged(name: str, server: ServerSettings) -> HttpDestination:
    """A new process of a stdio server behind the proxy, reached as clients reach it, so that either era works."""
    return HttpDestination(name, server, f"/{name}")


def named_endpoint(settings: Settings, session: SessionDetail, target: str, local: bool) -> HttpDestination:
    """Only a terminal may name a URL: the API would otherwise send recorded payloads wherever it is told."""
    if server := settings.servers.get(target):
        name = target
        if server.command:
            return bridged(name, server)
    elif not local:
        known = suggestion(target, settings.servers) if settings.servers else "There are none."
        raise AuditError(f"From the API, a target must be the name of a configured server. {known}")
    else:
        name, server = session.server, _configured(settings, session.server, target) or ServerSettings(target)
    from mcp_audit.relay.http.upstream import web_url  # It loads httpx, which the background process seldom needs.

    path = urlsplit(str(web_url(server.target, "target"))).path or "/"
    # The same path suggests another build of the same server.
    alike = session.transport == "sse" and path == urlsplit(MARKER.sub("", session.target or "")).path
    return HttpDestination(name, server, path, legacy=alike or path.rstrip("/").endswith("/sse"))


def recorded_endpoint(settings: Settings, session: SessionDetail, head: str, overrides: Overrides) -> HttpDestination:
    """`head` is that of a request which reached the server: a client may have added to its path and query."""
    if not session.target:
        if session.imported:
            raise AuditError("The file does not say where the server is. Name it with --target, or give -- COMMAND.")
        raise AuditError(f"The requests of {session.id} reached no server. Name one with --target.")
    if MARKER.search(session.target.partition("//")[2].partition("/")[0]):  # A supplied secret must not pick the host.
        raise AuditError(f"The host of {session.id} was redacted. Name the server with --target.")
    fill = partial(overrides.text, otherwise=", or give the whole URL with --target", encode=partial(quote, safe="%"))
    server = _configured(settings, session.server, session.target) or ServerSettings(
        fill(session.target, "A part of the URL")
    )
    path, _, query = split_head(head)[0].partition(" ")[2].partition("?")
    own, public = urlsplit(server.target.strip()).path or "/", urlsplit(settings.public_url or "").path.rstrip("/")
    path = own if MARKER.search(path) else _reached(own, f"/{session.server}", _rest(path, public) or path)
    return HttpDestination(
        session.server, server, path, fill(query, "A part of the URL"), session.transport == "sse", True
    )


def imported_endpoint(settings: Settings, endpoint: HttpDestination, options: Options, local: bool) -> HttpDestination:
    """Anyone may have written a file, so the user's credentials go only to a URL that the user has named."""
    if _configured(settings, endpoint.name, endpoint.server.target):  # But not to a path or query of the file's choice.
        return replace(endpoint, path=urlsplit(endpoint.server.target.strip()).path or "/", query="", is_original=False)
    if not local:
        raise AuditError("The API does not use the URL of an imported session. Pick a configured server.")
    if options.headers or options.secrets:
        raise AuditError(
            "Nothing was sent: only the file names this server, so it gets no --header or --secret. "
            "If you trust it, give its URL with --target."
        )
    return replace(endpoint, server=ServerSettings(endpoint.server.target))


def with_headers(endpoint: HttpDestination, options: Options, local: bool) -> HttpDestination:
    given = {name.lower(): value for name, value in options.headers.items()}
    if not local and "host" in given:
        raise AuditError("The API cannot set the Host header: it could lead to another server.")
    if any(map(MARKER.search, given.values())):
        raise AuditError("A --header holds a redaction marker. Give the value itself.")
    if given and endpoint.server.command:
        raise AuditError("A stdio server takes no --header. It gets the env of its settings.")
    configured = {name.lower(): value for name, value in endpoint.server.headers.items()}
    return replace(endpoint, server=replace(endpoint.server, headers=configured | given))


def own_headers(settings: Settings, head: str, strict: Redactor) -> Iterator[tuple[str, str | None]]:
    """The headers that the client added for its own reasons, with None for the value of a secret one."""
    ours = {KEY_FIELD.decode(), (settings.caller_header or "").lower()}
    for name, value in split_head(head)[1]:
        if not (_OF_THE_CLIENT.fullmatch(name) or name in ours or name.encode() in HOP_BY_HOP | FORWARDING):
            line = strict.head(b"", [(name.encode(), value.encode())]).decode()
            yield name, None if MARKER.search(line) else value


def _configured(settings: Settings, name: str, url: str) -> ServerSettings | None:
    """The settings of the server at exactly this URL, which may be redacted. No other gets its credentials."""
    servers = {key: server for key, server in settings.servers.items() if server.target}
    if settings.target:
        servers.setdefault(settings.name or "", settings.target_server())
    found = {key: server for key, server in servers.items() if _is_at(settings, server, url.strip())}
    return found.get(name) or (next(iter(found.values())) if len(found) == 1 else None)


def _is_at(settings: Settings, server: ServerSettings, url: str) -> bool:
    from mcp_audit.relay.http.upstream import Upstream, web_url

    wanted = web_url(MARKER.sub("redacted", url), "target")
    if web_url(server.target, "target").netloc != wanted.netloc:
        return False
    upstream = Upstream(None, server, settings)
    return url in (server.target.strip(), upstream.url, Redactor(settings, upstream.secrets).text(upstream.url))


def _reached(own: str, prefix: str, requested: str) -> str:
    """The server's path for a path on the proxy, which may begin with the server's name."""
    rest = _rest(requested, prefix)
    for path in (requested, rest or ""):
        if own != "/" and _rest(path, own.rstrip("/")) is not None:
            return path
    if rest is None:
        return requested if requested and own == "/" else own
    return own if rest in ("", "/") else own.rstrip("/") + rest


def _rest(path: str, top: str) -> str | None:
    return path.removeprefix(top) if f"{path}/".startswith(f"{top}/") else None
