import asyncio
import sqlite3
import subprocess
import sys

import pytest

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load, state
from mcp_audit.record.indexer import chunks, replicas
from mcp_audit.record.opening import open_store
from mcp_audit.relay.journal import writer
from tests.support import cli, record
from tests.support.traffic import Traffic, notification, request, result, stateless


async def test_a_crashed_run_is_indexed_by_the_next_reader_and_its_files_go(any_settings):
    script = """
import os
from mcp_audit.base.settings import load
from tests.support.traffic import Traffic, request
wire = Traffic(load())
wire.call("done")
wire.http(request("tools/call", name="running"))
os._exit(1)
"""
    subprocess.run([sys.executable, "-c", script], check=False)
    found = await record.calls(any_settings)
    assert [(call.tool, call.status) for call in found] == [("done", "ok"), ("running", "transport_error")]
    assert len(await record.frames(any_settings, "kind:event method:recorder/crash")) == 1
    assert not list(state.journal_folder(any_settings).iterdir())


async def test_a_batch_that_fails_is_repeated_without_doubling_anything(any_settings, monkeypatch):
    with Traffic(any_settings) as wire:
        async with open_store(any_settings) as opened:
            wire.call("a")
            with monkeypatch.context() as patch:
                patch.setattr("mcp_audit.record.indexer.chunks.astuple", lambda _: 1 / 0)
                with pytest.raises(AuditError, match="ZeroDivisionError"):
                    await opened.indexer.catch_up()
            wire.call("a")
            await opened.indexer.catch_up()
            assert [session.calls for session in (await opened.sessions()).items] == [2]
            assert await opened.count_frames() == 4


async def test_indexers_that_compete_for_one_journal_store_each_call_once(any_settings, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(writer, "SEGMENT_SIZE", 100_000)
    with Traffic(any_settings) as wire:
        for number in range(1000):
            wire.call("count", {"number": number})
        await asyncio.gather(*(record.sessions(any_settings) for _ in range(3)))
        assert len(list(state.journal_folder(any_settings).glob("*.seg"))) == 1
    found = await record.calls(any_settings)
    assert [call.frames[0].data["params"]["arguments"]["number"] for call in found] == list(range(1000))


def test_eight_processes_open_a_new_database_together(any_settings):
    readers = [subprocess.Popen([*cli.COMMAND, "calls"], stderr=subprocess.PIPE, text=True) for _ in range(8)]
    assert [(reader.communicate()[1][:8], reader.returncode) for reader in readers] == [("No calls", 0)] * 8


async def test_a_locked_database_is_read_as_it_is_and_catches_up_later(settings, home, caplog):
    with Traffic(settings) as wire:
        wire.call("before")
        await record.calls(settings)
        wire.call("during")
        holder = sqlite3.connect(home / "audit.db", isolation_level=None)
        holder.execute("BEGIN IMMEDIATE")
        assert len(await record.calls(settings)) == 1
        assert "is locked" in caplog.text
        holder.close()
        assert len(await record.calls(settings)) == 2


def spread_session(one, other):
    """Each step follows from one that the other side saw."""

    def on(wire):
        wire.clock = max(one.clock, other.clock)
        return wire

    on(one).http(request("initialize", clientInfo={"name": "desk"})).reply(result(), session="a")
    stream = (
        on(other).http(request("tools/call", name="ask"), session="a").reply(request("elicitation/create"), end=False)
    )
    on(one).http(result(), session="a").reply(status=202)
    on(other)
    stream.from_server(result(), end=True)
    on(one).http(request("tools/call", 2, name="dropped"), session="a")
    on(other).http(notification("notifications/cancelled", requestId=2), session="a").reply(status=202)
    on(other).http(request("tools/call", name="rounds", _meta=stateless())).reply(
        result(resultType="input_required", requestState="s")
    )
    on(one).http(request("tools/call", 2, name="rounds", requestState="s", _meta=stateless())).reply(result(2))


SPREAD = [("initialize", "ok"), ("ask", "ok"), ("elicitation/create", "ok"), ("dropped", "cancelled"), ("rounds", "ok")]


async def test_a_session_spread_over_workers_is_one_session(settings):
    with Traffic(settings) as one, Traffic(settings) as other:
        await record.calls(settings)  # The notes of their starts bear the real time, which is ahead of the made-up one.
        spread_session(one, other)
        assert [(call.tool or call.method, call.status) for call in await record.calls(settings)] == SPREAD
        assert [session.calls for session in await record.sessions(settings)] == [4, 1]


async def test_a_session_spread_over_replicas_is_one_session(postgres_url, tmp_path):
    nodes, stopping = [load(home=tmp_path / name, db=postgres_url) for name in "ab"], asyncio.Event()
    async with open_store(nodes[0]) as first, open_store(nodes[1]) as second:
        with Traffic(nodes[0]) as one, Traffic(nodes[1]) as other:
            for opened in (first, second):  # Each has been seen alive, at a time before the traffic.
                await opened.indexer.catch_up()
                await opened.database.bare(replicas.publish, opened.indexer.node_id, one.clock - 10**7)
            spread_session(one, other)
            async with asyncio.TaskGroup() as tasks:
                for opened in (second, first):
                    tasks.create_task(opened.indexer.run(stopping))
                while first.indexer.backlog.lag() or second.indexer.backlog.lag():
                    await asyncio.sleep(0.05)
                stopping.set()
            assert [(call.tool or call.method, call.status) for call in await record.calls(nodes[0])] == SPREAD
            assert [session.calls for session in await record.sessions(nodes[0])] == [4, 1]


async def test_a_call_runs_out_of_time_also_when_no_recorder_runs(settings, monkeypatch):
    with Traffic(settings) as wire:
        wire.http(request("tools/call", name="a")).reply(result(resultType="input_required", requestState="s"))
    assert (await record.calls(settings))[0].status == "pending"
    monkeypatch.setattr(times, "now", lambda: wire.clock + times.HOUR)
    assert (await record.calls(settings))[0].status == "unanswered"


async def test_a_clock_that_steps_back_leaves_no_abandoned_call_pending(settings):
    with Traffic(settings) as wire:
        wire.clock += times.HOUR
        wire.http(request("tools/call", name="a"), session="a").close("client_left")
    assert (await record.calls(settings))[0].status == "unanswered"
