"""One server behind the proxy: its address, what we add to its requests, and its transport."""

import os
import re
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Final
from urllib.parse import parse_qsl, quote, urlsplit

import httpx

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.base.settings.proxy import ServerSettings
from mcp_audit.relay.bridge.command import ServerCommand
from mcp_audit.relay.http.direct import DirectTransport
from mcp_audit.relay.http.egress import EgressProxy, basic_credentials, egress_url
from mcp_audit.relay.http.headers import HOP_BY_HOP, Fields
from mcp_audit.relay.http.transport import Transport, origin_of
from mcp_audit.relay.redaction.contexts import keys_in_path
from mcp_audit.relay.redaction.known import known_secrets

_SECRET_NAME: Final = re.compile(r"(?i)auth|key|token|secret|cookie|passw|credential|^sig")
_SECRET_VALUE: Final = re.compile(r"(?i)bearer .*|(?=.*\d)[\w+=-]{20,}")
_URL_PASSWORD: Final = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_NO_URL: Final = "http://stdio.invalid/"
"""Stands in for a stdio server's URL in routing. Nothing is sent there."""
_HEADER_NAME: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PRINTABLE: Final = bytes(range(0x21, 0x7F))


class Upstream:
    def __init__(self, name: str | None, server: ServerSettings, settings: Settings) -> None:
        self.command = ServerCommand.of(name or "", server) if server.command else None
        target = _NO_URL if self.command else server.target
        url = web_url(target, f"target of {name}" if name else "target")
        self.origin = httpx.URL(scheme=url.scheme, host=url.host, port=url.port)
        self.destination = origin_of(url)
        self.address = f"the server {name}" if self.command else url.netloc.decode()
        self.name = name or settings.name or self.address
        parts = urlsplit(target.strip())
        self.path = quote(parts.path or "/", _PRINTABLE).encode()
        self.query = quote(parts.query, _PRINTABLE).encode()
        self.url = f"{self.origin}{self.path.decode()}{'?' * bool(self.query)}{self.query.decode()}"
        self.pass_paths = [b"/" + quote(path.strip("/*"), _PRINTABLE).encode() for path in server.pass_paths]
        self.rewrites_oauth = server.oauth_rewrite

        headers = {name.lower(): value.strip() for name, value in server.headers.items()}
        if url.userinfo:
            headers.setdefault("authorization", basic_credentials(url))
        self.host = (b"host", headers.pop("host", self.address).encode())
        self.fields: Fields = [self.host, *map(_field, headers.items())]
        """Take the place of the client's fields of the same names."""
        self.secrets = [*_secrets([*headers.items(), *parse_qsl(parts.query)]), *filter(None, [url.password])]
        self.secrets += keys_in_path(self.url)
        if self.command:
            self.secrets += _secrets_of_process(server, settings)
        self.has_credential = bool(self.secrets or server.client_cert or server.env)
        self._detour = ""
        self.transport: Transport
        """That of a stdio server is set by the proxy's `Bridge`, which outlasts reloads."""
        if not self.command:
            self.transport = self._transport(server, settings)

    def explain(self, error: httpx.TransportError) -> str:
        """Name the party, the phase and the cause."""
        cause = _cause(error, "the egress proxy" if self._detour else "the server")
        if isinstance(error, httpx.ConnectTimeout):
            return f"Could not connect to {self.address}: timed out. Check the address, or raise connect_timeout."
        if isinstance(error, httpx.ProxyError):
            return f"The egress proxy would not connect to {self.address}: {error}."
        if isinstance(error, httpx.ConnectError):
            return f"Could not connect to {self.address}{self._detour}: {cause}"
        if isinstance(error, httpx.TimeoutException):
            return f"{self.address} sent nothing within read_timeout."
        return f"{self.address} did not finish its reply{self._detour}: {cause}"

    def _transport(self, server: ServerSettings, settings: Settings) -> Transport:
        connect = server.connect_timeout or settings.connect_timeout
        read = (settings.read_timeout if server.read_timeout is None else server.read_timeout) or None
        http2 = settings.http2 if server.http2 is None else server.http2
        proxy = egress_url(self.origin, settings.egress_proxy if server.egress_proxy is None else server.egress_proxy)
        self._detour = " through the egress proxy" if proxy else ""
        ca_file = server.ca_file or settings.ca_file
        tls = client_tls(ca_file, server.client_cert, server.client_key) if self.origin.scheme == "https" else None
        if tls and http2:
            tls.set_alpn_protocols(["h2", "http/1.1"])
        return DirectTransport(tls, connect, read, self._egress(proxy, ca_file) if proxy else None)

    def _egress(self, proxy: str, ca_file: Path | None) -> EgressProxy:
        url = web_url(proxy, f"egress proxy for {self.name}", "http://proxy:3128")
        if url.scheme == "http":
            return EgressProxy(url, None)
        tls = client_tls(ca_file)
        tls.load_default_certs()  # A company's own proxy is signed by a CA that its machines trust.
        return EgressProxy(url, tls)


def web_url(text: str, setting: str, example: str = "http://localhost:3000/mcp") -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and re.fullmatch(rb"[\w.:-]+", url.raw_host) and 0 < (url.port or 1) < 2**16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    shown = re.sub(r"(?<=//).*@|\?.*", "", text)
    raise AuditError(f"The {setting}, {shown!r}, is not an HTTP URL. Give one such as {example}.")


def client_tls(ca_file: Path | None, certificate: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
    except OSError as error:
        raise AuditError(f"Could not load ca_file {ca_file}: {error.strerror}. Give a PEM file.") from None
    if certificate:
        load_certificate(context, certificate, key)
    return context


def load_certificate(context: ssl.SSLContext, certificate: Path, key: Path | None) -> None:
    try:
        context.load_cert_chain(certificate, key, password="")  # Without a password, OpenSSL would prompt for one.
    except OSError as error:
        raise AuditError(
            f"Could not load the certificate {certificate} with the key in {key or 'it'}: {error.strerror}. "
            "Give PEM files that belong together, without a password."
        ) from None


def _field(header: tuple[str, str]) -> tuple[bytes, bytes]:
    name, value = header
    if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
        raise AuditError(f"The header {name!r} has a line break or a character that HTTP forbids. Remove it.")
    if name.encode() in (*HOP_BY_HOP, b"content-length"):
        raise AuditError(f"The header {name!r} belongs to the connection and cannot be set. Remove it.")
    return name.encode(), value.encode()


def _secrets(named: list[tuple[str, str]]) -> Iterator[str]:
    for name, value in named:
        if value and (_SECRET_NAME.search(name) or _SECRET_VALUE.fullmatch(value)):
            yield re.sub(r"(?i)^(bearer|basic|token) +", "", value)


def _secrets_of_process(server: ServerSettings, settings: Settings) -> Iterator[str]:
    """Beside what its name gives away, a variable may look like a key or hold a URL with a password."""
    yield from known_secrets(server.command, server.env, settings)
    yield from filter(_SECRET_VALUE.fullmatch, server.env.values())
    for text in (*server.command, *server.env.values()):
        yield from _URL_PASSWORD.findall(text)


def _cause(error: BaseException, party: str) -> str:
    said = str(error)
    while inner := error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__ or error.__context__:
        if isinstance(error, ssl.SSLError):
            break
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was rejected ({error.verify_message.rstrip('.')}). For a private CA, set ca_file."
    if isinstance(error, ssl.SSLError) and error.reason:
        return f"TLS failed ({error.reason.lower().replace('_', ' ')}). Check the scheme and the client certificate."
    if isinstance(error, socket.gaierror):
        return "the name is not known. Check the target."
    # For a name with several addresses, the event loop gives one error with the others in its text.
    if isinstance(error, ConnectionRefusedError) or re.search("refused|Connect call failed", said):
        return f"connection refused. Is {party} running?"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return f"{os.strerror(error.errno).lower()}."
    return f"{said.rstrip('.') or 'it closed the connection'}."
