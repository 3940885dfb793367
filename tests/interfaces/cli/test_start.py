"""What keeps the commands that read quick to start, however large the record is, and the proxy small."""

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
    *("cryptography", "mcp_audit.record.findings.stage"),
    *("rich.console", "sqlalchemy.dialects.postgresql", "sqlalchemy.orm"),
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
