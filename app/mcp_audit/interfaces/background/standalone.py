"""`serve`: the admin listener without a proxy. A reload changes its readers."""

import asyncio
import logging
import signal
from functools import partial
from typing import Any

from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, loader
from mcp_audit.base.settings.partial import PartialSettings
from mcp_audit.base.settings.running import ReloadResult, RunningProxy
from mcp_audit.base.tasks import wait
from mcp_audit.interfaces.background import service
from mcp_audit.interfaces.background.supervisor import announce
from mcp_audit.relay.http.reader_settings import ReaderSettings
from mcp_audit.relay.http.reloading import POLL_SECONDS, collect_hangups
from mcp_audit.relay.http.settings_changes import log_changes
from mcp_audit.relay.journal.writer import new_launch

log = logging.getLogger("mcp_audit")


async def run(flags: dict[str, Any]) -> None:
    hangups, settings = collect_hangups(), loader.load(**flags)
    stopping = service.stop_on(signal.SIGINT, signal.SIGTERM)
    # It has no proxy port, so `http --replace` must not take it for the proxy.
    with RunningProxy.register(replace(settings, listen="0"), new_launch()) as running:
        reloading = asyncio.create_task(_ReaderReloader(settings, flags, running).watch(hangups, stopping))
        try:
            ready = partial(announce, settings)
            await service.serve(settings, stopping, ready, True, reloaded_readers=running.readers_file)
        finally:
            reloading.cancel()


class _ReaderReloader:
    def __init__(self, settings: Settings, flags: dict[str, Any], running: RunningProxy) -> None:
        self._settings, self._flags, self._running = settings, flags, running
        self._readers = ReaderSettings.of(settings)

    async def watch(self, hangups: list[int], stopping: asyncio.Event) -> None:
        self._log_changes("start")
        while not await wait(stopping, POLL_SECONDS):
            if (requests := self._running.take_requests()) or hangups:
                hangups.clear()
                result = self._reload()
                self._log_changes("reload" if result.ok else "failed reload")
                self._running.report(result, requests)
                log.warning("%s", result.message)

    def _reload(self) -> ReloadResult:
        before, file = self._readers, self._settings.config
        try:
            self._publish(ReaderSettings.of(loader.load(**self._flags | {"config": file})))
        except AuditError as error:
            if readable := PartialSettings.read(file or self._settings.home / loader.FILE_NAME, self._flags):
                self._publish(before.narrowed(readable))
            return ReloadResult(False, f"{error} The old settings stay.{self._readers.describe_loss(before)}")
        return ReloadResult(True, "Readers reloaded.")

    def _log_changes(self, cause: str) -> None:
        log_changes(self._readers.applied_to(self._settings), self._readers, "serve", cause)

    def _publish(self, readers: ReaderSettings) -> None:
        readers.write(self._running.readers_file)
        self._readers = readers
