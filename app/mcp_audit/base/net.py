"""Addresses to listen on."""

import errno
import ipaddress
import re
import socket

from mcp_audit.base.errors import AuditError


def parse_address(text: str) -> tuple[str, int]:
    """`HOST:PORT`, `[::1]:PORT`, `PORT` for loopback, or `:PORT` for every interface, which gives an empty host."""
    found = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.%\w]+)\]|([\w.-]*)):)?([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise AuditError(f"{text!r} is not an address to listen on. Give HOST:PORT, or :PORT for every interface.")
    ipv6, name, port = found.groups()
    if ipv6:
        return ipv6, int(port)
    return "127.0.0.1" if name is None else name, int(port)


def bind(text: str, flag: str) -> socket.socket:
    """A listening socket. `flag` is the option by which the user can choose another address."""
    host, port = parse_address(text)
    everywhere = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=everywhere)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        cause = "the port is taken" if taken else str(error.strerror).partition(" (while")[0]
        raise AuditError(f"Could not listen on {text}: {cause}. Choose another address with {flag}.") from None
    # Connections inherit this. asyncio would not set it for them, and each reply would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower().rstrip(".") == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def url_for(host: str, port: int, tls: bool = False) -> str:
    """Where a listener is reached from this machine."""
    if host in ("", "0.0.0.0", "::"):
        host = "localhost"
    elif ":" in host:
        host = f"[{host}]"
    scheme = "https" if tls else "http"
    return f"{scheme}://{host}:{port}"


def free_port() -> int:
    """A port on which a server may listen a moment later.

    A closed connection leaves it in TIME_WAIT. For a minute, the system then gives it to no process that asks for any
    free port, but a server that names it can still listen there.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return int(probe.getsockname()[1])
