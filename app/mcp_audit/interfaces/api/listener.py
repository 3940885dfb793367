"""Serves the admin application."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from mcp_audit.base import net
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.interfaces.api.app import create_app
from mcp_audit.record.opening import OpenRecord


class _ServerWithoutSignals(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process decides when to stop.


class Listener:
    """Binds its socket at construction, so that a port in use is reported before anything else starts."""

    def __init__(self, settings: Settings, bound: socket.socket | None = None, reloaded: Path | None = None) -> None:
        address = settings.admin_address
        self._app = create_app(settings, reloaded=reloaded)
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,  # uvicorn would believe X-Forwarded-For from loopback. `trusted_proxies` decides that.
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=1,
            ssl_certfile=settings.admin_tls_cert,
            ssl_keyfile=settings.admin_tls_key,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError, AssertionError) as error:
            raise AuditError(f"Could not load admin_tls_cert and admin_tls_key: {error}. Give PEM files.") from None
        self._server = _ServerWithoutSignals(config)
        self._socket = bound or net.bind(address, "--admin-listen")
        self.url = net.url_for(net.parse_address(address)[0], self._socket.getsockname()[1], config.is_ssl)

    def attach(self, record: OpenRecord | None) -> None:
        self._app.state.record = record

    async def serve(self, stopping: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._server.serve([self._socket]))
            await stopping.wait()
            self._app.state.stopping.set()
            self._server.should_exit = True
