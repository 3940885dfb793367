"""A client's request: where it is going, who sent it, and whether it may pass."""

import re
from functools import lru_cache
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.protocol.events import Peer
from mcp_audit.protocol.layouts import VARIES, VARYING_NAMES, AnyFields, LaidOutFields, Layout
from mcp_audit.protocol.payloads import Payload
from mcp_audit.relay.http import legacy
from mcp_audit.relay.http.admission import Admission
from mcp_audit.relay.http.bodies import Expected
from mcp_audit.relay.http.callers import KEY_FIELD, Identity, UnknownCallerError
from mcp_audit.relay.http.claims import Claim, Claims
from mcp_audit.relay.http.client import RequestHead
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.headers import ORDINARY_CONNECTION, Fields, connection_options, without
from mcp_audit.relay.http.routes import METADATA, Area, RouteMatch, with_query
from mcp_audit.relay.http.transport import UpstreamRequest
from mcp_audit.relay.redaction.redactor import session_fingerprint

_SINGLE: Final = (b"host", b"origin", b"authorization", b"mcp-session-id", b"content-type", KEY_FIELD)
_PUBLIC: Final = (Area.DOCUMENT, Area.METADATA)
_RPC_AREAS: Final = (Area.MCP, Area.MESSAGES)
_MCP: Final = Area.MCP
_TOKEN_PATH: Final = re.compile(rb"(?i)/(?:(?:access_)?token|register|revoke|introspect)/?$")
_FORM: Final = re.compile(rb"[\w.-]+=")


class ClientRequest(Struct, eq=False, gc=False):
    config: ProxyConfig
    head: RequestHead
    method: str
    path: bytes
    query: bytes
    fields: AnyFields
    named: dict[bytes, bytes]
    """The fields by name. Read those that vary from call to call in `fields`."""
    address: str
    trusted: bool
    match: RouteMatch | None
    identity: Identity | None
    session: str | None = None
    claim: Claim | None = None
    body: bytes = b""
    plain: bytes = b""
    """The body without its content encoding."""
    summary: bytes = b""
    """`plain` or, if that is large, the outlines of its messages."""
    complete: bool = False
    is_rpc: bool = False
    legacy: bool = False
    anonymous: bool = False
    carries_tokens: bool = False
    unreadable: str | None = None
    _admission: Admission | None = None

    @staticmethod
    def of(config: ProxyConfig, head: RequestHead) -> "ClientRequest":
        path, fields, address = head.path, head.fields, head.address
        admission: Admission | None = fields.layout.derived if isinstance(fields, LaidOutFields) else None
        if admission and admission.is_valid_under(config):
            return replace(admission.request, head=head, fields=fields, _admission=admission)
        named, trusted = dict(fields), config.guard.trusts(address)
        if trusted:
            address = config.guard.client_behind(address, fields)
        identity = config.local_identity or config.callers.identify(named, address, trusted)
        return ClientRequest(
            config, head, head.method, path, head.query, fields, named, address, trusted, config.routes[path], identity
        )

    def admit(self, claims: Claims) -> RouteMatch:
        """Raises ProxyError, as do the other checks."""
        if self._admission:
            return self._admission.match
        named = self.named
        if len(named) != len(list(self.fields)):
            self._refuse_repeats()
        self.config.guard.check(named.get(b"host"), named.get(b"origin"))
        if (match := self.match) is None:
            raise self._not_found()
        if session := named.get(b"mcp-session-id"):
            self.session = session_fingerprint(session)
        if match.area is not _MCP or self.query or match.path != match.route.upstream.path:
            self.match = match = self._beside_target(match, claims)
        elif self.identity and isinstance(self.fields, LaidOutFields):
            self._keep_admission(self.fields.layout, match)
        return match

    async def authenticate(self, match: RouteMatch) -> None:
        """For a request whose caller needs a token verified, or is unknown. Discovery and CORS preflights need none."""
        callers = self.config.callers
        preflight = self.is_preflight()
        if preflight and callers.tokens and match.area is Area.METADATA:  # That document is ours.
            raise ProxyError(200, "", body=b"{}")
        if preflight or (match.area in _PUBLIC and self.method in ("GET", "HEAD")):
            self.anonymous, self.session = True, None
            return
        try:
            self.identity = await callers.verify_token(self.named)
        except UnknownCallerError as error:
            reason = f"mcp-audit does not know this caller. {error}"
            raise ProxyError(401, reason, [(b"www-authenticate", self.challenge())]) from None

    def is_preflight(self) -> bool:
        return self.method == "OPTIONS" and b"access-control-request-method" in self.named

    def challenge(self) -> bytes:
        """The `WWW-Authenticate` value of our own 401."""
        challenge = b'Bearer realm="mcp-audit"' + b', error="invalid_token"' * (b"authorization" in self.named)
        if tokens := self.config.callers.tokens:
            challenge += b', resource_metadata="%b"' % self.metadata_url()
            if tokens.settings.scopes:
                challenge += b', scope="%b"' % " ".join(tokens.settings.scopes).encode()
        return challenge

    def payloads(self) -> tuple[list[Payload], Expected]:
        """The body for the record, if there is one."""
        if self._admission and self._admission.expects_rpc and self.body:
            self.is_rpc = True
            return [(self.body, len(self.body), None, None)], "rpc"
        is_form, may_be_utf7 = _read_content_type(self.named.get(b"content-type", b""))
        self.carries_tokens = bool(is_form and _FORM.match(self.plain, 0, 1024)) or _is_token_path(self.path)
        if not self.body:
            return [], "rpc"
        expected = self.match is not None and self.match.area in _RPC_AREAS
        self.is_rpc = expected and (not self.carries_tokens or b'"jsonrpc"' in self.plain)
        # Some servers read UTF-7 where it is declared, and others ignore that. We cannot tell what this one will run.
        is_ambiguous = may_be_utf7 and b"+" in self.plain
        payload: Payload = (self.plain, len(self.plain or self.body), None, "invalid" if is_ambiguous else None)
        return [payload], "rpc" if self.is_rpc else "tokens" if self.carries_tokens else "anything"

    def replace_body(self, body: bytes) -> None:
        self.body, self.fields = body, without(self.fields, b"content-encoding")

    def outbound(self, match: RouteMatch, path: bytes, decoded_reply: bool = False) -> UpstreamRequest:
        """The request as the server gets it."""
        upstream, fields = match.route.upstream, self.fields
        if self._admission and isinstance(fields, LaidOutFields) and not decoded_reply:
            fields = fields.forwarded(self._admission.upstream_layout)
        else:
            fields = self._upstream_fields(match, b"%d" % len(self.body), decoded_reply)
        peer = self.peer() if upstream.command else None
        return UpstreamRequest(self.method, upstream.destination, self._target(match, path), fields, self.body, peer)

    def start_line(self) -> bytes:
        """For the record."""
        return b"%b %b" % (self.method.encode(), with_query(self.path, self.query))

    def peer(self) -> Peer:
        if self._admission:
            return self._admission.peer
        identity = self.identity or self.config.callers.guess(self.named, self.address)
        return self.config.peer(self.match.route.upstream if self.match else None, identity, self.address)

    def is_locked_out(self, config: ProxyConfig) -> bool:
        """Whether the rules of `config` deny this caller every request to this server."""
        if self.anonymous or not (self.match and self.identity):
            return False
        peer = config.peer(self.match.route.upstream, self.identity, self.address)
        return config.lockout.applies(peer, self.claim.client if self.claim else None)

    def origin(self) -> bytes:
        return self.config.guard.origin(self.head.scheme, self.named, self.trusted)

    def metadata_url(self) -> bytes:
        public = self.config.guard.public_path
        return self.origin() + METADATA + (public + self.path.removeprefix(public)).rstrip(b"/").replace(b'"', b"%22")

    def resource(self, match: RouteMatch) -> bytes:
        return self.origin() + self.config.guard.public_path + match.resource

    def _keep_admission(self, layout: Layout, match: RouteMatch) -> None:
        """Unless the body is chunked, or the caller is named in a field whose value the layout leaves open."""
        if b"content-length" not in layout.varying or self.config.callers.field in VARYING_NAMES:
            return
        request = replace(self, head=replace(self.head, fields=layout.fields, body=None), fields=layout.fields)
        may_be_other = any(_read_content_type(self.named.get(b"content-type", b""))) or _is_token_path(self.path)
        layout.derived = Admission(
            request,
            match,
            self.peer(),
            self.start_line(),
            self._target(match, match.path),
            Layout(request._upstream_fields(match, VARIES)),
            expects_rpc=not (may_be_other or b"content-encoding" in self.named),
        )

    def _target(self, match: RouteMatch, path: bytes) -> bytes:
        upstream, query = match.route.upstream, self.query
        if upstream.query and match.area not in _PUBLIC and not self.anonymous:
            query = b"&".join(filter(None, (upstream.query, query)))
        return with_query(path, query)

    def _upstream_fields(self, match: RouteMatch, length: bytes, decoded_reply: bool = False) -> Fields:
        upstream, named = match.route.upstream, self.named
        withheld = self.config.withheld_fields(upstream, self.identity)
        if named.get(b"connection") not in ORDINARY_CONNECTION:
            withheld = withheld | connection_options(self.fields)
        fields = [field for field in self.fields if field[0] not in withheld]
        if self.body or self.method == "POST" or b"content-length" in named:
            fields.append((b"content-length", length))
        if decoded_reply or (self.method == "GET" and not self.session):  # A GET's may hold a URL to rewrite.
            fields = [*without(fields, b"accept-encoding"), (b"accept-encoding", b"identity")]
        if self.anonymous:  # Some servers speak MCP at every path.
            return [upstream.host, *without(fields, b"mcp-session-id", b"last-event-id")]
        return upstream.fields + fields

    def _beside_target(self, match: RouteMatch, claims: Claims) -> RouteMatch:
        route, upstream = match.route, match.route.upstream
        if self.method == "POST":
            if match.area is not Area.MESSAGES and claims.get(upstream, announcement(match.path)):
                match = RouteMatch(route, match.path, Area.MESSAGES)
            session = legacy.session_at(match.path, self.query)
            if match.area is Area.MESSAGES or legacy.named_session(self.query) or claims.get(upstream, session):
                self._take_legacy(session)
        if match.area is not Area.CLOSED:
            return match
        if claims.get(upstream, announcement(match.path, lasting=True)):
            return RouteMatch(route, match.path, Area.MCP)
        if route.prefix:
            return RouteMatch(route, upstream.path.rstrip(b"/") + match.path, Area.MCP)
        raise self._not_found()

    def _take_legacy(self, session: str) -> None:
        if not self.session:
            self.session, self.legacy = session, True
        elif self.config.callers.required:  # We could not tell which of the two the server would act on.
            raise ProxyError(403, "The request names one session in its URL and another in a header. Send only one.")

    def _refuse_repeats(self) -> None:
        names = [name for name, _ in self.fields]
        for name in (*_SINGLE, self.config.callers.field):
            if names.count(name) > 1:
                self.identity = None
                raise ProxyError(400, f"The request has more than one {name.decode()} header.")

    def _not_found(self) -> ProxyError:
        return ProxyError(
            404, "mcp-audit forwards nothing at this path. Check the URL, or name the path in pass_paths."
        )


@lru_cache(64)
def _read_content_type(value: bytes) -> tuple[bool, bool]:
    """Whether it is that of a form, and whether it may declare UTF-7."""
    value = value.lower()
    return value.startswith(b"application/x-www-form"), b"charset" in value and b"7" in value


@lru_cache(64)
def _is_token_path(path: bytes) -> bool:
    """Of an exchange with an OAuth endpoint, only JSON-RPC is kept."""
    return _TOKEN_PATH.search(path) is not None


def announcement(path: bytes, lasting: bool = False) -> str:
    """The claim that opens a path: for the POSTs of legacy sessions or, after a redirect, for anything."""
    return session_fingerprint(b"%d %b" % (lasting, path))
