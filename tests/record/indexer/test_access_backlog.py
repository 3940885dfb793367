"""A gate waits for the access log too, and says so if the database will not take it."""

import asyncio

import pytest
from sqlalchemy.util import await_

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load
from mcp_audit.record import opening
from mcp_audit.record.opening import open_store
from mcp_audit.relay.journal.access import AccessJournal
from tests.record.evidence.scenes import execute
from tests.support import cli
from tests.support.traffic import Traffic


def log_a_read(settings):
    journal = AccessJournal(settings)
    journal.write("access/read", {"what": "calls"})
    journal.close()


async def test_a_gate_waits_for_an_entry_while_the_database_is_locked(any_settings, monkeypatch):
    locked, released = asyncio.Event(), asyncio.Event()

    def hold(_connection):
        locked.set()
        await_(released.wait())

    async with open_store(any_settings) as record, open_store(any_settings) as other:
        holder = asyncio.create_task(other.database.write(hold))
        await locked.wait()
        log_a_read(any_settings)
        try:
            await record.catch_up()  # A read does not wait.
            with monkeypatch.context() as patch, pytest.raises(AuditError, match="behind and is not catching up"):
                patch.setattr(opening, "GATE_PATIENCE", 0)
                await record.wait_until_indexed()
            asyncio.get_running_loop().call_later(0.5, released.set)
            await record.wait_until_indexed()
        finally:
            released.set()
            await holder
        assert await record.count_frames("kind:event method:access/read") == 1


async def test_verify_names_the_entries_that_a_read_only_database_does_not_take(postgres_url, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_DB", postgres_url)
    with Traffic(settings := load()) as traffic:
        traffic.call("search")
    async with open_store(settings) as record:
        name = postgres_url.rpartition("/")[2]
        await execute(record, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert not cli.run("verify").stderr
    log_a_read(settings)
    assert "Entries of the access log are still in the journal, and are left out." in cli.run("verify").stderr
