"""An HTTP proxy between us and a server."""

import ssl
from base64 import b64encode
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec.structs import replace

from mcp_audit.base import net
from mcp_audit.relay.http.headers import Fields
from mcp_audit.relay.http.transport import Origin, UpstreamRequest, authority, origin_of


class EgressProxy:
    def __init__(self, url: httpx.URL, tls: ssl.SSLContext | None) -> None:
        """`tls` is for the connection to the proxy itself."""
        self.origin = origin_of(url)
        self.tls = tls
        self.keeps_connections = False
        """Whether it has been seen to keep a connection open after a reply."""
        self._credentials: Fields = [(b"proxy-authorization", basic_credentials(url).encode())] if url.userinfo else []

    def tunnel_request(self, origin: Origin) -> UpstreamRequest:
        """An HTTPS server is reached through a tunnel, and never sees the proxy's credentials."""
        target = authority(origin._replace(port=origin.port or 443))
        return UpstreamRequest("CONNECT", origin, target, [(b"host", target), *self._credentials], b"")

    def forwarded(self, request: UpstreamRequest) -> UpstreamRequest:
        """A request to a plain HTTP server names it in full."""
        target = b"http://%b%b" % (authority(request.origin), request.target)
        return replace(request, target=target, fields=[*request.fields, *self._credentials])


def egress_url(origin: httpx.URL, configured: str | None) -> str | None:
    """An empty setting means none. The environment's proxy is never the way to loopback."""
    if configured is None and not (net.is_loopback(origin.host) or proxy_bypass(origin.netloc.decode())):
        proxies = getproxies()
        configured = proxies.get(origin.scheme) or proxies.get("all")
    return (configured if "://" in configured else f"http://{configured}") if configured else None


def basic_credentials(url: httpx.URL) -> str:
    return "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()
