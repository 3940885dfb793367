"""A PostgreSQL server of the tests' own, on loopback."""

import glob
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from mcp_audit.base.net import free_port
from tests.support.cli import eventually


class Postgres:
    def __enter__(self):
        found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
        if not found[-1]:
            pytest.skip("PostgreSQL is not installed")
        self._bin = os.path.dirname(os.path.realpath(found[-1]))
        self._folder = tempfile.mkdtemp(prefix="mcp-audit-postgres-")
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self.port = free_port()
        self._run("initdb", "-D", "data", "-U", "audit", "-A", "trust", "-E", "UTF8", "--no-sync", "--no-locale")
        self.start()
        return self

    def __exit__(self, *_):
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate", check=False)
        shutil.rmtree(self._folder)

    def start(self, *settings):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        options += "".join(f" -c {setting}" for setting in settings)
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", "fast")

    def restart_with_tls(self, certificate):
        """`certificate` is one of trustme's."""
        path = Path(self._folder, "server.pem")
        certificate.private_key_and_cert_chain_pem.write_to_path(path)
        path.chmod(0o600)
        if self._user:
            shutil.chown(path, self._user)
        self.stop()
        self.start("ssl=on", f"ssl_cert_file={path}", f"ssl_key_file={path}")

    def create_database(self, name, *options):
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "audit", *options, name)
        return f"postgresql://audit@127.0.0.1:{self.port}/{name}"

    @contextmanager
    def pgbouncer(self):
        """The port of a PgBouncer in transaction mode, otherwise with its default settings."""
        if not (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
            pytest.skip("PgBouncer is not installed")
        port, folder = free_port(), Path(self._folder)
        (folder / "users").write_text('"audit" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
        )
        log = folder / "pgbouncer.log"
        with log.open("w") as file:
            process = subprocess.Popen([program, "pgbouncer.ini"], cwd=folder, user=self._user, stderr=file)
        try:
            eventually(lambda: "process up" in log.read_text(), 10)
            yield port
        finally:
            process.kill()
            process.wait()

    def program(self, name):
        return os.path.join(self._bin, name)

    def _run(self, program, *arguments, check=True):
        command = [self.program(program), *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=check, stdout=subprocess.DEVNULL)
