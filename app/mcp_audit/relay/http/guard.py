"""Checks a request's `Host`, `Origin` and address.

The server sees its own name as `Host`, which defeats its guard against DNS rebinding. So the proxy checks instead.
"""

import re
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import Final

from mcp_audit.base import net
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.headers import joined

FORWARDING: Final = frozenset(
    b"forwarded x-forwarded-for x-forwarded-host x-forwarded-port "
    b"x-forwarded-prefix x-forwarded-proto x-real-ip".split()
)
_AUTHORITY: Final = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?", re.ASCII)


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._hosts = {_host_of(host.rpartition("://")[2].rstrip("/")) or host for host in settings.allow_hosts}
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origins}
        on_loopback = net.is_loopback(net.parse_address(settings.listen)[0])
        self._any_host = "*" in self._hosts or not (on_loopback or self._hosts)
        self.public_origin = self.public_path = b""
        if settings.public_url:
            from mcp_audit.relay.http.upstream import web_url  # It loads httpx, which the admin listener seldom needs.

            url = web_url(settings.public_url, "public_url")
            self.public_origin = b"%b://%b" % (url.raw_scheme, url.netloc)
            self.public_path = url.raw_path.partition(b"?")[0].rstrip(b"/")
            self._hosts.add(url.raw_host.decode())
            self._origins.add(self.public_origin.decode())
        try:
            self._proxies = [ip_network(network.strip(), strict=False) for network in settings.trusted_proxies]
        except ValueError as error:
            raise AuditError(f"Bad setting trusted_proxies: {error}. Give one such as 10.0.0.0/8.") from None
        self.check = lru_cache(256)(self._check)
        self.trusts = lru_cache(4096)(self._trusts)

    def client_behind(self, address: str, fields: AnyFields) -> str:
        """The nearest address in `X-Forwarded-For` that is no trusted proxy's. The client can forge those before it."""
        for hop in reversed(joined(fields, b"x-forwarded-for").decode("latin-1").split(",")):
            try:
                address = str(ip_address(_host_of(hop.strip()) or hop.strip()))
            except ValueError:
                break
            if not self.trusts(address):
                break
        return address

    def origin(self, scheme: str, named: dict[bytes, bytes], trusted: bool) -> bytes:
        """The proxy's scheme, host and port as this client knows them."""
        if self.public_origin:
            return self.public_origin
        host = named.get(b"host", b"")
        if trusted:
            told = named.get(b"x-forwarded-proto", b"").partition(b",")[0].strip().lower()
            scheme = told.decode() if told in (b"http", b"https") else scheme
            told = named.get(b"x-forwarded-host", b"").partition(b",")[0].strip()
            host = told if _host_of(told.decode("latin-1")) else host
        return b"%b://%b" % (scheme.encode(), host)

    def serves(self, origin: bytes) -> bool:
        host = _host_of(origin.decode("latin-1").partition("://")[2])
        return self.lists(origin) or "*" in self._origins or bool(host and net.is_loopback(host))

    def lists(self, origin: bytes) -> bool:
        """Whether the settings name this very origin."""
        return origin.decode("latin-1").lower() in self._origins

    def _check(self, host_field: bytes | None, origin_field: bytes | None) -> None:
        if not (host := _host_of((host_field or b"").decode("latin-1"))):
            raise ProxyError(400, "The request has no valid Host header.")
        if not (self._any_host or host in self._hosts or net.is_loopback(host)):
            raise ProxyError(403, f"mcp-audit does not answer to the host {host[:100]}. Add it to allow_hosts.")
        if origin_field is not None and not self.serves(origin_field):
            origin = origin_field.decode("latin-1").lower()
            raise ProxyError(403, f"mcp-audit does not serve the origin {origin[:100]}. Add it to allow_origins.")

    def _trusts(self, address: str) -> bool:
        if not (self._proxies and address):
            return False
        return any(ip_address(address) in network for network in self._proxies)


def _host_of(authority: str) -> str | None:
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found[1] or found[2]) if found else None
