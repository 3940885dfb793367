"""Further relay processes on the same socket. Each gets its orders on standard input, and stops when that closes."""

import asyncio
import logging
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

import msgspec

from mcp_audit.errors import AuditError
from mcp_audit.proxy.server import Server
from mcp_audit.proxy.site import Site
from mcp_audit.settings import Settings, loader

log = logging.getLogger("mcp_audit")


class _Orders(msgspec.Struct):
    launch: str
    admin_url: str | None
    listener: int | str
    """An inherited descriptor or, on Windows, a shared socket in hex."""


class Workers:
    """Keeps `count` processes running until it is left."""

    def __init__(self, count: int, settings: Settings, listener: socket.socket, launch: str, admin_url: str | None):
        self._settings = settings
        self._listener = listener
        self._launch = launch
        self._admin_url = admin_url
        self._pipes: set[IO[bytes]] = set()
        self._changing = threading.Lock()
        self._stopping = threading.Event()
        self._keepers = [threading.Thread(target=self._keep_one, daemon=True) for _ in range(count)]

    def __enter__(self) -> "Workers":
        for keeper in self._keepers:
            keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        for keeper in self._keepers:
            keeper.join()

    def reload(self, settings: Settings) -> None:
        with self._changing:
            self._settings = settings
            for pipe in self._pipes:
                _tell(pipe, loader.dump(settings))

    def stop(self) -> None:
        with self._changing:
            self._stopping.set()
            while self._pipes:
                _hang_up(self._pipes.pop())

    def _keep_one(self) -> None:
        while process := self._start():
            status = process.wait()
            with self._changing:
                assert process.stdin
                self._pipes.discard(process.stdin)
                _hang_up(process.stdin)
            if not self._stopping.wait(1):
                log.error("A worker ended with status %d, and is started again.", status)

    def _start(self) -> "subprocess.Popen[bytes] | None":
        with self._changing:
            if self._stopping.is_set():
                return None
            inherited = () if sys.platform == "win32" else (self._listener.fileno(),)
            command = [sys.executable, "-P", "-m", __name__]
            # In a session of its own, it hears of Ctrl-C from us alone.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=inherited, start_new_session=True)
            assert process.stdin
            orders = _Orders(self._launch, self._admin_url, _share(self._listener, process.pid))
            _tell(process.stdin, msgspec.json.encode(orders), loader.dump(self._settings))
            self._pipes.add(process.stdin)
            return process


def _share(listener: socket.socket, process: int) -> int | str:
    if sys.platform == "win32":
        return listener.share(process).hex()
    return listener.fileno()


def _adopt(listener: int | str) -> socket.socket:
    if sys.platform == "win32":
        return socket.fromshare(bytes.fromhex(str(listener)))
    return socket.socket(fileno=int(listener))


def _tell(pipe: IO[bytes], *lines: bytes) -> None:
    with suppress(OSError):  # It has died, and its successor will be told.
        pipe.write(b"".join(line + b"\n" for line in lines))
        pipe.flush()


def _hang_up(pipe: IO[bytes]) -> None:
    with suppress(OSError):
        pipe.close()


def _work(source: IO[bytes]) -> None:
    orders = msgspec.json.decode(source.readline(), type=_Orders)
    server = Server(Site(loader.restore(source.readline())), orders.launch, orders.admin_url)

    def obey(loop: asyncio.AbstractEventLoop) -> None:
        for line in source:
            loop.call_soon_threadsafe(server.reload, loader.restore(line))
        server.should_exit = True

    server.on_start = lambda: threading.Thread(target=obey, args=(asyncio.get_running_loop(),), daemon=True).start()
    server.serve_on(_adopt(orders.listener))


if __name__ == "__main__":
    try:
        # Not sys.stdin, whose lock the reading thread would hold when the interpreter comes to close it.
        _work(open(0, "rb", closefd=False))  # noqa: SIM115
    except AuditError as error:
        sys.exit(f"mcp-audit: {error}")
