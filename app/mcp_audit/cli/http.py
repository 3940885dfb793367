"""`mcp-audit http`: the recording reverse proxy."""

import logging
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.cli.options import recording_options
from mcp_audit.errors import AuditError

if TYPE_CHECKING:
    from mcp_audit.proxy.server import Server
    from mcp_audit.proxy.site import Site
    from mcp_audit.proxy.workers import Workers
    from mcp_audit.settings import Settings

log = logging.getLogger("mcp_audit")

# These belong to a socket, to a process or to the indexer, so a reload leaves them as they were.
FIXED_AT_START = (
    *("listen", "admin_listen", "admin_token", "admin_tls_cert", "admin_tls_key", "workers", "db", "slow"),
    *("on_record_failure", "log", "retention", "chain", "otel"),
)


def _named_values(
    _context: click.Context, _parameter: click.Parameter, lines: tuple[str, ...]
) -> dict[str, str] | None:
    if not all(":" in line for line in lines):
        raise click.BadParameter("Write it as 'Name: value'.")
    return {name.strip(): value for name, _, value in (line.partition(":") for line in lines)} or None


@click.command()
@click.option("--target", metavar="URL", help="The MCP server. Several go in the settings file.")
@click.option(
    "--listen", metavar="ADDR", help="Where clients connect; :7000 is every interface. [default: 127.0.0.1:7000]"
)
@click.option("--admin-listen", metavar="ADDR", help="Where the web page and API are. [default: loopback, one port up]")
@recording_options
@click.option(
    "--header", "headers", metavar="'NAME: VALUE'", multiple=True, callback=_named_values, help="Add to each request."
)
@click.option(
    "--pass-path", "pass_paths", metavar="PATH", multiple=True, help="Also forward this path and those below."
)
@click.option("--ca-file", metavar="FILE", help="Also trust this CA for the target.")
@click.option("--client-cert", metavar="FILE", help="Show the target this certificate.")
@click.option("--client-key", metavar="FILE", help="The key of --client-cert.")
@click.option("--connect-timeout", metavar="TIME", help="The longest wait for a connection. [default: 5s]")
@click.option("--read-timeout", metavar="TIME", help="The longest silence from the target. [default: none]")
@click.option(
    "--egress-proxy", metavar="URL", help="Reach the target through this. [default: from HTTPS_PROXY and so on]"
)
@click.option("--http2", is_flag=True, default=None, help="Offer the target HTTP/2.")
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this certificate.")
@click.option("--tls-key", metavar="FILE", help="The key of --tls-cert.")
@click.option("--public-url", metavar="URL", help="The proxy's address as clients know it.")
@click.option("--allow-host", "allow_hosts", metavar="NAME", multiple=True, help="Also answer to this Host.")
@click.option("--allow-origin", "allow_origins", metavar="URL", multiple=True, help="Also serve this browser Origin.")
@click.option(
    "--trusted-proxy", "trusted_proxies", metavar="CIDR", multiple=True, help="Believe X-Forwarded-* from here."
)
@click.option("--allow-anonymous", is_flag=True, default=None, help="Let anyone use the credentials that we add.")
@click.option("--max-body", metavar="SIZE", help="The largest request. [default: 64MiB]")
@click.option("--drain-timeout", metavar="TIME", help="How long calls may finish on shutdown. [default: 5s]")
@click.option("--workers", metavar="N", type=int, help="The number of relay processes. [default: 1]")
def http(**flags: Any) -> None:
    """Forward MCP traffic to HTTP servers, and record all of it. SIGHUP reloads the settings file."""
    from msgspec.structs import replace

    from mcp_audit import net
    from mcp_audit.background.supervisor import Supervisor
    from mcp_audit.capture.journal import new_launch
    from mcp_audit.proxy.server import Server, listener_tls
    from mcp_audit.proxy.site import Site
    from mcp_audit.proxy.workers import Workers
    from mcp_audit.settings import load

    settings, launch = load(**flags), new_launch()
    site = Site(settings)
    listener_tls(settings)
    with net.bind(settings.listen, "--listen") as listener:
        host, port = listener.getsockname()[:2]
        bound = replace(settings, listen=f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        with Supervisor(bound, launch) as supervisor:
            server = Server(site, launch, supervisor.admin_url)
            with Workers(settings.workers - 1, settings, listener, launch, supervisor.admin_url) as workers:

                def announce() -> None:
                    _announce(site, net.url_for(host, port, settings.tls_cert is not None))
                    supervisor.announce()

                server.on_start = announce
                server.on_hangup = lambda: _reload(server, workers, flags)
                server.on_stop = workers.stop
                server.serve_on(listener)


def _announce(site: "Site", url: str) -> None:
    from mcp_audit.text import printable

    base = (site.guard.public_origin + site.guard.public_path).decode() or url.rstrip("/")
    for prefix, route in site.routes.all.items():
        path = route.upstream.path.decode()
        shown = prefix.decode() or (path if site.redactor.text(path) == path else "/")
        line = f"Recording {route.upstream.origin}{path}. Point clients at {base}{shown}"
        click.echo(printable(site.redactor.text(line)), err=True)


def _reload(server: "Server", workers: "Workers", flags: dict[str, Any]) -> None:
    from mcp_audit.settings import load

    old = server.relay.site.settings
    try:
        settings, unchanged = _with_fixed(load(**flags), old)
        server.reload(settings)
    except AuditError as error:
        log.error("The old settings stay. %s", error)
        return
    workers.reload(settings)
    log.info("Settings reloaded.%s", f" A change to {', '.join(unchanged)} needs a restart." if unchanged else "")


def _with_fixed(new: "Settings", old: "Settings") -> tuple["Settings", list[str]]:
    from msgspec.structs import replace

    names = [*FIXED_AT_START, *("tls_cert", "tls_key") * (bool(new.tls_cert) != bool(old.tls_cert))]
    kept = {name: getattr(old, name) for name in names if getattr(old, name) != getattr(new, name)}
    return replace(new, **kept), list(kept)
