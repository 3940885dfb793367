"""What was worked out when a request was admitted. Later requests with the same layout reuse it."""

from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.protocol.events import Peer
from mcp_audit.protocol.layouts import Layout
from mcp_audit.relay.http.client import RequestHead
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.routes import RouteMatch

if TYPE_CHECKING:
    from mcp_audit.relay.http.request import ClientRequest


class Admission(Struct, frozen=True, gc=False):
    """Its layout keeps it. It must not refer back to that layout: the garbage collector would not see the cycle."""

    request: "ClientRequest"
    """Without a body, and with placeholders for the values that vary."""
    match: RouteMatch
    peer: Peer
    start_line: bytes
    target: bytes
    upstream_layout: Layout
    expects_rpc: bool
    """The content type and the path leave no doubt that a body is to be read as JSON-RPC."""

    def is_valid_under(self, config: ProxyConfig) -> bool:
        """Not after a reload, or once the caller's token has expired."""
        request = self.request
        if request.config is config and request.identity and request.identity.token:
            return config.callers.identify(request.named, request.address, request.trusted) == request.identity
        return request.config is config

    def request_for(self, head: RequestHead) -> "ClientRequest":
        """A request that was read whole and recorded under this admission."""
        body = head.body or b""
        return replace(self.request, head=head, fields=head.fields, body=body, summary=body, complete=True, is_rpc=True)
