"""Serves the proxy's ASGI application on a socket, until it is told to stop."""

import asyncio
import logging
import signal
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Final

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.base.text import printable
from mcp_audit.base.tuning import tune_for_throughput, yield_to_indexer
from mcp_audit.relay.bridge.forwarding import ForwardingAddress
from mcp_audit.relay.http import inline
from mcp_audit.relay.http.config import ProxyConfig, Restrictions
from mcp_audit.relay.http.connection import Outbox
from mcp_audit.relay.http.exchange import STOPPING
from mcp_audit.relay.http.listener import ClientConnection
from mcp_audit.relay.http.proxy import Proxy
from mcp_audit.relay.http.replicas import SharedRecord
from mcp_audit.relay.http.upstream import load_certificate
from mcp_audit.relay.journal.recorder import Recorder

_TICK: Final = 0.1
_TICKS_A_SECOND: Final = 10
_TICKS_A_DAY: Final = 864_000
_DRAIN_WHEN_REPLACED: Final = 600.0
"""Nobody waits for a proxy that is replaced, so its calls get this many seconds at least."""
_IDLE_BEFORE_CLOSING: Final = 2.0


class ProxyServer:
    def __init__(
        self,
        config: ProxyConfig,
        launch: str,
        admin_url: str | None = None,
        first_worker: ForwardingAddress | None = None,
    ) -> None:
        self._tls = listener_tls(config.settings)
        recorder = Recorder(config.settings, config.secrets, launch)
        recorder.redactor = config.redactor
        self.proxy = Proxy(config, recorder, SharedRecord.of(config.settings, admin_url), first_worker)
        self.before_accepting: Callable[[], Awaitable[object]] | None = None
        self.on_start: Callable[[], object] | None = None
        self.on_stop: Callable[[], object] | None = None
        self.should_exit = self.force_exit = False
        """Setting the first lets calls finish. The second ends them at once."""
        self.is_replaced = False
        self.has_successor = False
        """The listening socket outlives this process, so a client that reconnects is served."""
        self._connections: set[ClientConnection] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def serve_on(self, listener: socket.socket) -> None:
        _log_redacted(self.proxy)
        _allow_many_sockets()
        tune_for_throughput()
        if not self.proxy.config.has_commands:  # Those servers would inherit the lower priority.
            yield_to_indexer()
        # The handlers stay afterwards, while the journal is being indexed.
        for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._on_signal)
        try:
            with asyncio.Runner(loop_factory=_new_loop) as runner:
                runner.run(self._serve(listener))
        finally:
            self.proxy.recorder.close()

    def reload(
        self, settings: Settings, restrictions: Restrictions, first_worker: ForwardingAddress | None = None
    ) -> None:
        """Raises AuditError, and then nothing has changed."""
        config = ProxyConfig(settings, self.proxy.config, restrictions)
        if self._tls and settings.tls_cert and not restrictions.after_failure:
            listener_tls(settings)  # A context that failed to load would be left without a key.
            load_certificate(self._tls, settings.tls_cert, settings.tls_key)
        self.proxy.use(config, first_worker)

    def forwarding_address(self) -> ForwardingAddress | None:
        """Where the other workers reach this one's stdio servers."""
        bridge = self.proxy.bridge
        return bridge.listener.address if bridge and bridge.listener else None

    def _on_signal(self, number: int, _frame: object) -> None:
        self.force_exit = self.is_replaced or (self.should_exit and number == signal.SIGINT)
        self.should_exit = True

    async def _serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self.proxy.share_journal_writes(Outbox.of(loop))
        if self.before_accepting:
            await self.before_accepting()
        server = await loop.create_server(self._connect, sock=listener, ssl=self._tls, backlog=4096)
        if self.on_start:
            self.on_start()
        for tick in count():
            if self.should_exit:
                break
            if self.proxy.bridge and self.proxy.bridge.listener:  # A reload may have made it.
                await self.proxy.bridge.listener.serve()
            if tick % _TICKS_A_SECOND == 0:
                self.proxy.end_expired()
                for connection in list(self._connections):
                    connection.count_idle_second()
            if tick % _TICKS_A_DAY == 0:
                loop.run_in_executor(None, self.proxy.sessions.claims.prune)
            await asyncio.sleep(_TICK)
        if self.on_stop:
            self.on_stop()
        server.close()
        seconds = self.proxy.config.settings.drain_timeout
        deadline = time.monotonic() + (max(seconds, _DRAIN_WHEN_REPLACED) if self.is_replaced else seconds)
        if self.is_replaced or self.has_successor:
            await self._move_clients(deadline)
        await self._drain(deadline)
        if self.proxy.bridge:
            await self.proxy.bridge.close(0 if self.force_exit else deadline + 1)

    def _connect(self) -> ClientConnection:
        return ClientConnection(self.proxy.handle, self._connections, self._tasks, partial(inline.start, self.proxy))

    async def _move_clients(self, deadline: float) -> None:
        """Have each client leave after its next reply. An idle connection is closed only once it has been quiet."""
        idle_since: dict[ClientConnection, float] = {}
        while (now := time.monotonic()) < deadline and not self.force_exit:
            await asyncio.sleep(0.02)
            idle_since = {each: idle_since.get(each, now) for each in self._connections if each.is_idle}
            for connection in list(self._connections):
                connection.close_after_next_head()
                if now - idle_since.get(connection, now) > _IDLE_BEFORE_CLOSING:
                    connection.shutdown()
            self.proxy.end_expired()
            if not (idle_since or self.proxy.has_calls()):
                return

    async def _drain(self, deadline: float) -> None:
        """Let calls finish for a bounded time. Streams stay until then, since a call may need one."""
        for connection in list(self._connections):
            connection.shutdown()
        await asyncio.sleep(0)  # Requests that have just arrived become calls.
        while self.proxy.has_calls() and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        for task in self._tasks:
            task.cancel(STOPPING)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        deadline = time.monotonic() + 1
        while self._connections and time.monotonic() < deadline:  # Their last bytes are on the way.
            await asyncio.sleep(0.01)


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.SelectorEventLoop()  # The default one cannot share a socket with other processes.
    import uvloop

    return uvloop.new_event_loop()


def listener_tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise AuditError("tls_key is set without a certificate. Set tls_cert too.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate(context, settings.tls_cert, settings.tls_key)
    return context


def _log_redacted(proxy: Proxy) -> None:
    class Redacting(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(proxy.recorder.redactor.text(super().format(record)), keep="\n")

    handler = logging.StreamHandler()
    handler.setFormatter(Redacting("mcp-audit: %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("mcp_audit").setLevel(logging.INFO)


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024 or less."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (hard, 24_576):  # macOS refuses its own hard limit.
            with suppress(ValueError, OSError):
                if not 0 <= wanted < soft:
                    return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return None
