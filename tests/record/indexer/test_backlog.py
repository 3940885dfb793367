"""What is open stays within a limit, and a backlog is told truthfully."""

import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import event

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load
from mcp_audit.protocol.pairing import batch, overflow, pairer
from mcp_audit.record import opening as record_module
from mcp_audit.record.indexer import chunks, transaction
from mcp_audit.record.opening import open_store
from mcp_audit.relay.journal.recorder import RecordingError
from tests.support import record
from tests.support.traffic import Traffic, request, result


async def test_whoever_leaves_most_calls_open_loses_the_oldest(settings, monkeypatch):
    monkeypatch.setattr(overflow, "MOST_OPEN", 100)
    with Traffic(settings) as wire:
        patient = wire.stdio(caller="alice").from_client(request("tools/call", name="slow"))
        flood = wire.stdio(caller="bob").from_client([request("tools/call", n, name="never") for n in range(300)])
        ended = await record.calls(settings, "status:unanswered")
        assert 200 < len(ended) < 220 and {call.caller for call in ended} == {"bob"}
        assert "Too many calls" in ended[0].error
        patient.from_server(result())
        flood.from_server(result(299))
        assert [call.tool for call in await record.calls(settings, "status:ok")] == ["slow", "never"]


async def test_a_batch_rewrites_only_the_open_items_that_it_touches(settings, home):
    with Traffic(settings) as wire, closing(sqlite3.connect(home / "audit.db", isolation_level=None)) as database:
        async with open_store(settings) as opened:
            wire.stdio().from_client([request("tools/call", n, name="never") for n in range(500)])
            await opened.catch_up()
            database.execute("UPDATE open_items SET value = x'00' WHERE key LIKE 'ask%'")
            wire.call("light")
            await opened.catch_up()
            assert database.execute("SELECT count(*) FROM open_items WHERE value = x'00'").fetchone() == (500,)


async def test_new_sessions_cost_no_query_each(any_settings):
    statements = []
    with Traffic(any_settings) as wire:
        async with open_store(any_settings) as opened:
            for number in range(500):
                wire.http(request("ping"), session=f"new-{number}").reply(result())
                wire.call("a", client=f"client-{number}")
            event.listen(opened.database.engine, "before_execute", lambda *_: statements.append(1))
            await opened.wait_until_indexed()
            assert len(statements) < 100
            assert len((await opened.sessions("", 2000)).items) == 1000


async def test_no_transaction_takes_further_events_once_it_is_full(settings, monkeypatch):
    for module in (batch, chunks, pairer):
        monkeypatch.setattr(module, "FULL_AT", 100)
    monkeypatch.setattr(transaction, "_MOST_FRAMES", 100)
    with Traffic(settings) as wire:
        line = wire.stdio()
        for _ in range(5):
            line.from_server([{"method": "tick"}] * 100)
    async with open_store(settings) as opened:
        assert opened.indexer.batches >= 5 and await opened.count_frames("kind:notif") == 500


async def test_a_read_says_how_far_behind_it_is_and_a_gate_does_not_answer(settings, home, caplog, monkeypatch):
    monkeypatch.setattr(record_module, "GATE_PATIENCE", 0)
    monkeypatch.setattr(record_module, "_ESTIMATE_AFTER", 0)
    with Traffic(settings) as wire, closing(sqlite3.connect(home / "audit.db", isolation_level=None)) as holder:
        await record.calls(settings)
        wire.call("waiting")
        holder.execute("BEGIN IMMEDIATE")
        async with open_store(settings) as opened:
            assert "s behind: newer traffic is still in the journal" in caplog.text and opened.lag > 50
            progress = []
            with pytest.raises(AuditError, match="behind and is not catching up"):
                await opened.wait_until_indexed(lambda *figures: progress.append(figures))
            assert progress[0][0] == 0 < progress[0][1]
            holder.execute("ROLLBACK")
            await opened.wait_until_indexed()
            assert (opened.lag, await opened.count_calls()) == (0, 1)


async def test_a_full_journal_refuses_new_calls_but_records_running_ones(home):
    settings, sent = load(journal_max_size="1MB"), 0
    with Traffic(settings) as wire:
        running = wire.http(request("tools/call", name="running"))
        with pytest.raises(RecordingError, match="journal_max_size"):
            for sent in range(1, 1000):  # noqa: B007
                wire.call("large", text="x" * 10_000)
        assert 90 < sent < 125
        running.reply(result())
        assert len(await record.calls(settings, "status:ok")) == sent
    with Traffic(settings) as wire:
        wire.call("again")
