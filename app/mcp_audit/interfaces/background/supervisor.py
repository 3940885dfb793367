"""Starts, restarts and stops the second process."""

import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Self

import msgspec

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, loader, state

REPORT = b"\0"
"""Starts a status line on the child's standard error: its URL, or `!` and the reason that it cannot start."""

_SHUTDOWN_TIMEOUT = 60
"""Seconds that stopping waits for the journal to be indexed. What is left then is indexed by the next reader."""


def announce(settings: Settings, admin_url: str) -> None:
    """Say where the admin listener is. The token is shown only to a terminal, as logs get shared."""
    if sys.stderr.isatty():
        from urllib.parse import quote

        page = f"{admin_url}/#token={quote(state.admin_token(settings), safe='')}"
    else:
        page = f"{admin_url}/ (print its token with: mcp-audit token)"
    lines = f"Web page  {page}", f"API       {admin_url}/api/v1/calls", f"Metrics   {admin_url}/metrics"
    print(*lines, sep="\n", file=sys.stderr, flush=True)


class Supervisor:
    """The child runs until its standard input closes, so it finishes its work and exits if we die."""

    def __init__(
        self, settings: Settings, launch: str, admin: bool = True, listener: socket.socket | None = None
    ) -> None:
        """`listener` is the admin socket, if the child is not to bind its own."""
        self._listener = listener
        self.admin_url = ""
        self._settings = settings
        self._launch = launch
        self._admin = admin
        self._stopping = threading.Event()
        self._process_lock = threading.Lock()
        self._monitor = threading.Thread(target=self._keep_running, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        self._process = self._spawn(first=True)
        report = self._read_report()
        if report is None or report.startswith("!"):
            self._close_stdin()
            self._process.wait()
            raise AuditError(report[1:] if report else "The indexer could not start. Its own words are above.")
        self.admin_url = report
        if report and not self._listener:  # A restart keeps the port, also one that the system chose.
            self._settings = msgspec.structs.replace(self._settings, admin_listen=self._same_address(report))
        self._monitor.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._process_lock:
            self._stopping.set()
            self._close_stdin()
        self._monitor.join(_SHUTDOWN_TIMEOUT)
        if self._monitor.is_alive():
            self._process.kill()

    def stop_listening(self) -> None:
        """The child goes on indexing."""
        with self._process_lock, suppress(OSError, ValueError):
            self._admin = False
            assert self._process.stdin
            self._process.stdin.write(b"\n")
            self._process.stdin.flush()

    def announce(self) -> None:
        announce(self._settings, self.admin_url)

    def _same_address(self, url: str) -> str:
        from mcp_audit.base import net

        host = net.parse_address(self._settings.admin_listen or "0")[0]
        port = url.rpartition(":")[2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _spawn(self, *, first: bool = False) -> subprocess.Popen[bytes]:
        arguments = [self._launch]
        inherited = []
        if self._admin and not self._stopping.is_set():
            arguments.append("--admin")
            inherited = [self._listener.fileno()] if self._listener else []
            arguments += [f"--socket={number}" for number in inherited]
        if not first:
            arguments.append("--again")
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mcp_audit.interfaces.background.service", *arguments],
            pass_fds=inherited,
            stdin=subprocess.PIPE,
            stdout=None if self._settings.log.file == "-" else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        assert process.stdin
        with suppress(OSError):
            process.stdin.write(loader.dump(self._settings) + b"\n")
            process.stdin.flush()
        return process

    def _close_stdin(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _read_report(self) -> str | None:
        assert self._process.stderr
        for line in self._process.stderr:
            if line.startswith(REPORT):
                return line[1:].decode(errors="replace").strip()
            _print_error(line.decode(errors="replace").rstrip())
        self._process.stderr.close()
        return None

    def _keep_running(self) -> None:
        pause, last_round = 0.1, False
        while True:
            failed = False
            while (report := self._read_report()) is not None:
                if failed := report.startswith("!"):
                    _print_error(f"mcp-audit: {report[1:]}")
            code = self._process.wait()
            if last_round or (self._stopping.is_set() and code == 0):
                return
            self._close_stdin()
            pause = min(pause * 2, 30) if failed or code == 1 else 0.1
            if not self._stopping.wait(pause):
                _print_error(
                    f"mcp-audit: The indexer ended with status {code}, and is started again. No traffic is lost."
                )
            with self._process_lock:
                self._process = self._spawn()
                if last_round := self._stopping.is_set():
                    self._close_stdin()


def _print_error(line: str) -> None:
    with suppress(OSError, ValueError):
        print(line, file=sys.stderr, flush=True)
