"""The proxy: takes each request through an exchange, under the settings that are in force."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from mcp_audit.base.settings import state
from mcp_audit.relay.http.claims import Claims
from mcp_audit.relay.http.client import Client, RequestHead
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.connection import Outbox
from mcp_audit.relay.http.errors import AccessEnded
from mcp_audit.relay.http.exchange import Exchange
from mcp_audit.relay.http.replicas import SharedRecord
from mcp_audit.relay.http.request import ClientRequest
from mcp_audit.relay.http.sessions import SessionOwners
from mcp_audit.relay.journal.recorder import Recorder, RecordingError

if TYPE_CHECKING:
    from mcp_audit.relay.bridge.bridge import Bridge
    from mcp_audit.relay.bridge.forwarding import ForwardingAddress


class Proxy:
    def __init__(
        self,
        config: ProxyConfig,
        recorder: Recorder,
        shared: SharedRecord | None = None,
        first_worker: "ForwardingAddress | None" = None,
    ) -> None:
        """`first_worker` is where the other workers send the requests for stdio servers."""
        self.recorder = recorder
        self.sessions = SessionOwners(Claims(state.folder(config.settings.home / "claims")), shared)
        self.under_way: dict[Exchange, asyncio.Task[Any]] = {}
        self.config = config
        self.bridge: Bridge | None = None
        """Made with the first stdio server."""
        config.callers.on_new_key = self._redact_too
        self._connect_bridge(first_worker)

    def use(self, config: ProxyConfig, first_worker: "ForwardingAddress | None" = None) -> None:
        self.config = config
        self.recorder.redactor = config.redactor
        config.callers.on_new_key = self._redact_too
        for exchange in self.under_way:
            exchange.config = config
        self._end_revoked()
        self._connect_bridge(first_worker)

    def share_journal_writes(self, outbox: Outbox) -> None:
        """Write the events of one turn of the loop together, just before their bytes are sent.

        Only for clients whose bytes go through `outbox`. A turn's first event is still written at once, so that a
        full disk is nearly always met by a single exchange, which can then be answered.
        """
        self.recorder.defer_while(outbox)
        outbox.write_journal = self._write_journal

    async def handle(self, head: RequestHead, client: Client) -> BaseException | None:
        """Cancel it when the client leaves. Gives the error that the client was told of, if there was one."""
        exchange = Exchange(self.recorder, self.sessions, ClientRequest.of(self.config, head), client, self.config)
        self.under_way[exchange] = client.task
        return await self.serve(exchange, exchange.run())

    async def serve(self, exchange: Exchange, work: Awaitable[None]) -> BaseException | None:
        """Take an exchange that is under way to its end."""
        try:
            await work
        except BaseException as error:
            await exchange.end(error)
            return error
        finally:
            del self.under_way[exchange]
        return None

    def has_calls(self) -> bool:
        return not all(exchange.only_listens() for exchange in self.under_way)

    def end_expired(self) -> None:
        """End the streams and calls of tokens that have expired. Call it every second."""
        now = time.time()
        for exchange, task in self.under_way.items():
            request = exchange.request
            if request.identity and request.identity.token and request.identity.token.expires <= now:
                _end(task, 401, "its token has expired", request.challenge())

    def _write_journal(self) -> bool:
        try:
            self.recorder.write_deferred()
        except RecordingError as error:
            unrecorded, self.recorder.deferring_channels = set(self.recorder.deferring_channels), []
            for exchange, task in self.under_way.items():
                if exchange.channel and exchange.channel.number in unrecorded:
                    _end(task, 503, f"it cannot be recorded. {str(error).rstrip('.')}")
            return False
        return True

    def _connect_bridge(self, first_worker: "ForwardingAddress | None") -> None:
        if self.config.has_commands and not self.bridge:
            from mcp_audit.relay.bridge.bridge import Bridge

            self.bridge = Bridge(self.recorder, self.config, first_worker)
        if self.bridge:
            self.bridge.use(self.config)

    def _redact_too(self, key: str) -> None:
        self.config.add_secret(key)
        self.recorder.redactor = self.config.redactor

    def _end_revoked(self) -> None:
        for exchange, task in self.under_way.items():
            request = exchange.request
            again = ClientRequest.of(self.config, request.head)
            if not _still_admitted(request, again):
                _end(task, 401, "its caller no longer has access", again.challenge())
            elif request.match and request.match.route.prefix not in self.config.routes.all:
                _end(task, 404, "its server was removed from the settings")
            elif request.is_locked_out(self.config):
                _end(task, 403, "the rules now deny its caller every request to this server")


def _still_admitted(request: ClientRequest, again: ClientRequest) -> bool:
    """`again` is the same request under new settings."""
    before, callers, origin = request.identity, again.config.callers, again.named.get(b"origin")
    if origin is not None and request.config.guard.serves(origin) and not again.config.guard.serves(origin):
        return False
    if request.anonymous or not callers.required:
        return True
    if not request.config.callers.required:
        return again.identity is not None
    if before is None:  # It is being refused, or its token is being verified.
        return not request.config.callers.tokens or callers.still_accepts(None, request.config.callers)
    if before.token:
        return callers.still_accepts(before.token, request.config.callers)
    return again.identity is not None and again.identity.caller == before.caller


def _end(task: asyncio.Task[Any], status: int, cause: str, challenge: bytes | None = None) -> None:
    if not task.cancelling():
        task.cancel(AccessEnded(status, f"mcp-audit ended this request because {cause}.", challenge))
