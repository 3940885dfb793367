"""Rollups agree with the calls, whatever happens to the record."""

import random
import zipfile
from pathlib import Path

import pytest
from sqlalchemy import Connection, func, select

from mcp_audit.base import times
from mcp_audit.base.settings import load
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import histogram, migrate, rollups, schema, statistics
from tests.support import cli
from tests.support.traffic import Traffic, request, result


async def assert_rollups_match_calls(record):
    for query in ("", "since:3d", "client:one", "-client:one since:50h"):
        for by in ("server", "tool,day", "client,method,month"):
            reports = []
            for exact_up_to in (0, 10**9):
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(statistics, "EXACT_UP_TO", exact_up_to)
                    found = (await record.report(query, by)).items
                names = (*by.split(","), "calls", "errors", "request_bytes", "response_bytes")
                reports.append([[getattr(row, name) for name in names] for row in found])
            assert reports[0] == reports[1], (query, by)


async def count_rows(record, *where):
    return await record.database.read(Connection.scalar, select(func.count()).select_from(schema.rollups).where(*where))


async def test_rollups_follow_merges_late_clients_and_pruning(any_settings, monkeypatch):
    monkeypatch.setattr(rollups, "MERGE_AT", 8)
    chance = random.Random(1)
    async with open_store(any_settings) as record:
        with Traffic(any_settings) as traffic:
            traffic.clock = times.now() - 4 * times.DAY
            late = traffic.stdio()
            late.from_client(request("ping"))
            late.from_server(result())
            for number in range(60):
                traffic.clock += chance.choice((0, times.MINUTE, 3 * times.HOUR))
                traffic.call(chance.choice("ab"), failed=chance.random() < 0.2, client=chance.choice(("one", "two")))
                if number % 5 == 0:
                    await record.catch_up()
            late.from_client(request("initialize", 2, clientInfo={"name": "one", "version": "1"}))
            late.from_server(result(2))
            late.close()
        await record.catch_up()
        assert (await record.stats("client:one method:ping")).total.calls == 1
        assert 0 < await count_rows(record, rollups.RECENT) < 20
        await assert_rollups_match_calls(record)
        cli.run("prune", "--older-than", "3d", "--yes")
        assert 0 < await record.count_calls() < 60
        await assert_rollups_match_calls(record)
        cli.run("prune", "--older-than", "1s", "--yes")
        assert (await record.count_calls(), await count_rows(record)) == (0, 0)


async def test_an_upgrade_fills_the_rollups_per_client_even_after_an_interruption(tmp_path, monkeypatch):
    zipfile.ZipFile(Path(__file__).parents[2] / "fixtures/0.1.0.zip").extractall(tmp_path)
    settings = load(home=next(tmp_path.rglob("audit.db")).parent)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(migrate, "id_windows", lambda *_: 1 / 0)
        async with open_store(settings):
            pass
    async with open_store(settings) as record:
        assert await count_rows(record, schema.rollups.c.level == rollups.PER_CLIENT, ~rollups.RECENT)
        await assert_rollups_match_calls(record)


@pytest.mark.parametrize("durations", [[], [0], [5, 2**62], [900] * 255 + [7], [900] * 256 + [7]])
def test_a_histogram_is_the_same_after_packing(durations):
    assert histogram.unpack(histogram.pack(histogram.of(durations))) == histogram.of(durations)
