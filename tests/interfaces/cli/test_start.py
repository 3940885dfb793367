"""What keeps the commands that read quick to start, however large the record is, and the proxy small."""

import os
import subprocess
import sys

import pytest
from sqlalchemy import func, select

from mcp_audit.record.opening import open_store
from mcp_audit.record.store import health
from tests.support import cli
from tests.support.traffic import Traffic

HEAVY = (
    *("alembic", "anyio", "asyncpg", "httpx", "jsonschema_rs", "mcp", "numpy", "pydantic", "starlette", "textual"),
    *("cryptography", "mcp_audit.record.findings.stage", "mcp_audit.relay.http.reader_settings"),
    *("mcp_audit.relay.redaction", "re2", "rich", "sqlalchemy.dialects.postgresql", "sqlalchemy.orm"),
)


@pytest.mark.parametrize("command", ["calls", "show 1", "stats"])
def test_a_command_that_reads_imports_nothing_heavy(settings, command):
    with Traffic(settings) as traffic:
        traffic.call("search")
    cli.run("calls")  # This one indexes the call.
    timed = [sys.executable, "-X", "importtime", "-m", "mcp_audit", *command.split()]
    done = subprocess.run(timed, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "search" in done.stdout and "sqlalchemy" in imported
    assert not imported.intersection(HEAVY)


ENDING = """
import atexit, sys, threading
import mcp_audit.__main__ as entry
def main():
    atexit.register(print, "handler", end="")
    threading.Timer(0.05, print, ["thread"]).start()
    sys.exit(3)
entry.main = main
entry.main_as_process()
"""


def test_the_quick_exit_keeps_the_status_and_waits_for_threads_handlers_and_output(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = subprocess.run([sys.executable, "-c", ENDING], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "thread\nhandler", "")


def test_the_quick_exit_does_not_hide_output_that_was_lost(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed_pipe:
        done = subprocess.run(
            [sys.executable, "-c", ENDING.replace("exit(3)", "exit(0)")], stdout=closed_pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_background_process_imports_nothing_large_that_it_seldom_needs():
    modules = (
        "interfaces.background.service",
        "interfaces.api.listener",
        "record.findings.stage",
        "record.evidence.keys",
    )
    program = f"import sys, {', '.join(f'mcp_audit.{name}' for name in modules)}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "starlette" in imported
    assert not imported.intersection(("alembic", "cryptography", "httpx", "jsonschema_rs", "mcp", "numpy", "pydantic"))


async def test_counting_the_events_set_aside_does_not_read_every_frame(settings):
    query = select(func.count()).select_from(health.SET_ASIDE).compile(compile_kwargs={"literal_binds": True})
    async with open_store(settings) as record:
        plan = await record.database.read(lambda db: db.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}").all())
    assert [step.detail for step in plan if step.detail.startswith("SCAN")] == ["SCAN set_aside"]
