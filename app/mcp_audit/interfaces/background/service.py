"""The admin listener, the indexer and the followers, in one event loop. Run as a module, it is the second process."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, loader, state
from mcp_audit.base.settings.running import readers_file
from mcp_audit.base.tasks import wait
from mcp_audit.base.tuning import (
    give_back_memory,
    skip_httpx_command_line,
    stop_sqlite_memory_statistics,
    tune_for_throughput,
)
from mcp_audit.interfaces.background.indexing import Follower, indexer_lock, keep_current
from mcp_audit.interfaces.background.supervisor import REPORT
from mcp_audit.record.opening import OpenRecord, open_store
from mcp_audit.record.store import sql
from mcp_audit.record.store.database import UnavailableError
from mcp_audit.relay.journal.writer import launch_time

log = logging.getLogger("mcp_audit")

_TRIM_INTERVAL = 10.0


async def serve(
    settings: Settings,
    stopping: asyncio.Event,
    ready: Callable[[str], None],
    admin: bool,
    *followers: Follower,
    started: int | None = None,
    admin_socket: socket.socket | None = None,
    reloaded_readers: Path | None = None,
    stop_listening: asyncio.Event | None = None,
) -> None:
    """Run until `stopping` is set. `ready` gets the admin URL once all settings have been checked."""
    async with AsyncExitStack() as stack:
        listener = notifier = None
        if settings.notify:
            from mcp_audit.features.notify.notifier import Notifier

            notifier = Notifier(settings, started or times.now())
        if admin:
            from mcp_audit.interfaces.api.listener import Listener

            listener = Listener(settings, admin_socket, reloaded_readers)
        record = await _open(stack, settings, warn=True)
        if record and admin:
            await _warn_if_left_behind(record)
        if listener:
            listener.attach(record)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            tasks.create_task(listener.serve(stop_listening or stopping))
        ready(listener.url if listener else "")
        # Unlike a follower, the notifier runs before the database is reached, so that it can report that.
        async with notifier.running(listener.url if listener else None) if notifier else nullcontext():
            while record is None and not await wait(stopping, 1):
                record = await _open(stack, settings, warn=False)
            if record:
                if listener:
                    listener.attach(record)
                if notifier:
                    notifier.record = record
                tune_for_throughput()
                await keep_current(record, stopping, indexer_lock(settings), _trim_memory, *followers)


async def _open(stack: AsyncExitStack, settings: Settings, *, warn: bool) -> OpenRecord | None:
    try:
        return await stack.enter_async_context(open_store(settings, catch_up=False))
    except UnavailableError as error:
        if warn:
            log.warning("%s Traffic is kept in the journal meanwhile.", error)
        return None


async def _warn_if_left_behind(record: OpenRecord) -> None:
    own = state.default_database(record.settings)
    if record.database.path != own and own.exists() and not await record.last_frame_id():
        log.warning(
            "The database %s is empty, and the state folder holds a record in %s. "
            "To go on with that one, stop, and copy it to a new database with: mcp-audit copy --to DB",
            record.database.name,
            own,
        )


async def _trim_memory(_record: OpenRecord, stopping: asyncio.Event) -> None:
    while not await wait(stopping, _TRIM_INTERVAL):
        give_back_memory()


def stop_on(*signals: signal.Signals) -> asyncio.Event:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in signals:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    return stopping


def _followers(settings: Settings, launch: str, restarted: bool) -> list[Follower]:
    """Followers are built before the process reports ready, so that a bad setting stops the start."""
    followers: list[Follower] = []
    if settings.log.file:
        from mcp_audit.features.exports.logfile import LogFile

        followers.append(LogFile(settings, launch, restarted=restarted).follow)
    if settings.otel.endpoint:
        from mcp_audit.features.telemetry.spans import Spans

        followers.append(Spans(settings, launch).follow)
    return followers


async def _run_for_parent(settings: Settings, launch: str, flags: list[str]) -> int:
    stopping, loop, orphaned = stop_on(signal.SIGTERM), asyncio.get_running_loop(), threading.Event()

    stop_listening = asyncio.Event()

    def watch_parent() -> None:
        while os.read(0, 1024):  # Any byte says that another proxy has the admin port now.
            loop.call_soon_threadsafe(stop_listening.set)
        orphaned.set()
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(stopping.set)

    threading.Thread(target=watch_parent, daemon=True).start()
    ended_by_signal = asyncio.ensure_future(_stopped_by_signal(stopping, orphaned))
    followers = _followers(settings, launch, "--again" in flags)
    ended_by_signal.add_done_callback(lambda _: stop_listening.set())
    passed = [socket.socket(fileno=int(flag.partition("=")[2])) for flag in flags if flag.startswith("--socket=")]
    await serve(
        settings,
        stopping,
        _report,
        "--admin" in flags,
        *followers,
        started=launch_time(launch),
        admin_socket=passed[0] if passed else None,
        reloaded_readers=readers_file(settings, launch),
        stop_listening=stop_listening,
    )
    return 3 if await ended_by_signal else 0


async def _stopped_by_signal(stopping: asyncio.Event, orphaned: threading.Event) -> bool:
    await stopping.wait()
    return not orphaned.is_set()


def _report(text: str) -> None:
    with suppress(OSError):
        os.write(2, REPORT + text.replace("\n", " ").encode(errors="replace") + b"\n")


def main() -> None:
    for name in ("SIGINT", "SIGHUP"):  # A terminal sends these to the whole group. The parent says when to stop.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.basicConfig(format="mcp-audit: %(message)s")
    sql.speed_up_sqlite()
    stop_sqlite_memory_statistics()
    skip_httpx_command_line()
    settings = loader.restore(sys.stdin.buffer.readline())
    try:
        sys.exit(asyncio.run(_run_for_parent(settings, sys.argv[1], sys.argv[2:])))
    except AuditError as error:
        _report(f"!{error}")
        sys.exit(2)


if __name__ == "__main__":
    main()
