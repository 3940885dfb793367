"""The tables of the settings file that only the proxy reads."""

from mcp_audit.settings.values import Section


class Server(Section, frozen=True):
    target: str
    headers: dict[str, str] = {}


class Caller(Section, frozen=True):
    key: str


class ProxySettings(Section, frozen=True):
    """The proxy's part of the top level."""

    target: str | None = None
    listen: str = "127.0.0.1:7000"
    admin_listen: str | None = None
    servers: dict[str, Server] = {}
    callers: dict[str, Caller] = {}
