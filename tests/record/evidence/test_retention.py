import asyncio
import random

import pytest
from msgspec.structs import replace

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError, NotFoundError
from mcp_audit.base.settings import load
from mcp_audit.base.settings.schema import Chain, Retention
from mcp_audit.base.settings.values import Seconds
from mcp_audit.record.evidence.report import Trust
from mcp_audit.record.evidence.verification import checkpoint, verify
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention import limits as retention
from mcp_audit.record.retention import maintenance, pruning, space
from mcp_audit.record.retention.erasure import Erasure
from mcp_audit.record.retention.limits import Limits
from mcp_audit.record.retention.pruning import delete_session
from mcp_audit.record.retention.removal import Removal
from mcp_audit.record.store import counters, health
from tests.record.evidence.scenes import TOOLS, execute, holders, scalar, traffic_from, verified
from tests.support.traffic import Traffic, error, notification, request, result


async def days_of_traffic(record, calls_a_day=3, size=10):
    """One session for each of the last ten days, the oldest ten and a half days ago."""
    chance = random.Random(1)
    with traffic_from(record.settings, ago(10.6)) as traffic:
        for day in range(10, 0, -1):
            traffic.clock = times.now() - day * times.DAY - 12 * times.HOUR
            for _ in range(calls_a_day):
                traffic.call("search", {"day": f"day-{day:02}"}, chance.randbytes(size).hex())
            await record.indexer.catch_up()
    await record.indexer.catch_up()


def ago(days):
    return times.now() - round(days * times.DAY)


async def test_old_traffic_goes_and_counters_stay(record):
    await days_of_traffic(record)
    before, limits = await record.database.read(counters.read, 1), Limits(ago(7))
    expected = await retention.count(record, limits)
    assert expected.removed == Removal(4, 12, 25)
    assert await retention.apply(record, limits, "test") == expected
    assert await holders(record, "day-07") == set()
    assert (await record.stats()).total.calls == await record.count_calls() == 18
    assert await record.database.read(counters.read, 1) == before
    assert (await verified(record)).removed == 25
    last = await record.last_frame_id()
    assert not await retention.apply(record, limits, "test")
    assert await record.last_frame_id() == last


async def test_old_payloads_go_and_calls_stay(record):
    await days_of_traffic(record)
    limits = Limits(payloads_before=ago(7))
    assert (
        (await retention.count(record, limits)).payloads == (await retention.apply(record, limits, "")).payloads == 24
    )
    assert (await record.count_calls(), await record.count_calls("day-")) == (30, 18)
    with Traffic(record.settings) as late:
        late.clock = ago(9)
        late.call("search", {"from": "a-journal-found-late"})
    await record.indexer.catch_up()
    assert (await retention.apply(record, limits, "")).payloads == 2
    assert (await verified(record)).erased == 26


@pytest.mark.parametrize(("field", "size"), [("size", 6000), ("payloads_size", 2000)])
async def test_a_size_limit_keeps_the_newest_and_returns_space(record, field, size):
    await days_of_traffic(record, 100, size)
    await space.shrink_files(record.database)
    used = await record.database.read(space.used)
    disk = await record.database.read(health.store_bytes, record.database.path)
    limits = Limits(**{field: used // 3})
    expected, pruned = await retention.count(record, limits), await retention.apply(record, limits, "test")
    await space.compact(record.database)
    assert expected.removed.calls == pytest.approx(pruned.removed.calls, rel=0.15)
    assert expected.payloads == pruned.payloads
    assert await record.count_calls("day-01") == 100
    assert await record.count_calls("day-10") == 0
    if field == "size":
        assert used / 4 < await record.database.read(space.used) <= used / 3
    if record.database.path or field == "size":
        assert await record.database.read(health.store_bytes, record.database.path) < disk - used / 4
    assert not await retention.apply(record, limits, "test")
    await verified(record)


async def test_a_call_across_the_cut_stays_whole_and_an_endless_one_does_not_hold_retention_up(record):
    with traffic_from(record.settings, ago(3)) as traffic:
        server = traffic.stdio().from_client(request("resources/read", 1, uri="file:///hung"))
        traffic.clock = (cut := ago(1)) - times.MINUTE
        server.from_client(request("ping", 2))
        traffic.clock = cut + times.MINUTE
        server.from_server(result(2))
        await record.indexer.catch_up()
        assert await pruning.remove_until(record, cut, "test") == Removal(0, 1, 3)
        assert len((await record.call(2)).frames) == 2
        await verified(record)
        await pruning.remove_until(record, times.now(), "test")
        server.from_server(result(1)).from_client(request("ping", 3)).from_server(result(3))
        await record.indexer.catch_up()
        assert [call.session_id for call in (await record.calls()).items] == ["s1"]
        await verified(record)


async def test_a_call_keeps_or_loses_its_payloads_whole(record):
    async def expire(cut):
        expected = await retention.count(record, limits := Limits(payloads_before=cut))
        assert await retention.apply(record, limits, "test") == expected
        await verified(record)
        return [[frame.data is not None for frame in (await record.call(n)).frames] for n in (1, 2, 3, 4)]

    with traffic_from(record.settings, ago(5)) as traffic:
        quick, slow, hung, endless = (
            traffic.http(request(method)) for method in ("ping", "ping", "ping", "subscriptions/listen")
        )
        quick.reply(result())
        traffic.clock = ago(3)
        slow.reply(result())
        endless.reply(notification("notifications/tools/list_changed"), end=False)
        await record.indexer.catch_up()
        assert await expire(ago(4)) == [[False, False], [True, True], [True], [False, True]]
        assert await expire(ago(2)) == [[False, False], [False, False], [True], [False, False]]
        traffic.clock = ago(1)
        hung.reply(result())
        await record.indexer.catch_up()
        assert (await expire(ago(2)))[2] == [True, True]
        assert (await expire(times.now()))[2] == [False, False]


async def test_the_chain_does_not_outgrow_what_is_kept(record):
    with Traffic(record.settings) as traffic:
        for _ in range(6):
            traffic.clock = times.now() - 10_000
            traffic.call("search", ms=1)
            await record.indexer.catch_up()
            await pruning.remove_until(record, times.now(), "test")
    assert await scalar(record, "SELECT count(*) FROM chain_links") <= 3
    assert (await verified(record)).frames <= 3


async def test_checkpoints_hold_across_pruning(record):
    await days_of_traffic(record)
    trust = Trust(checkpoints=await checkpoint(record))
    await pruning.remove_until(record, ago(5), "test")
    assert (await verify(record, trust)).checkpoints == 1
    await days_of_traffic(record)
    await pruning.remove_until(record, times.now(), "test")
    report = await verify(record, trust)
    assert (report.ok, report.checkpoints) == (True, 0)
    assert "proves nothing now" in report.warnings[0]


async def test_a_session_can_be_deleted_while_it_goes_on(busy_record):
    record, traffic = busy_record
    expected = await delete_session(record, "s2", dry_run=True)
    assert await delete_session(record, "S2") == expected == Removal(1, 4, 9)
    assert await holders(record, "file:///slow") == await holders(record, "Does a thing") == set()
    with pytest.raises(NotFoundError):
        await delete_session(record, "s2")
    traffic.server.from_server(result(4)).from_client(request("ping", 5)).from_server(result(5))
    await record.indexer.catch_up()
    assert (await record.stats("server:files")).total.calls == 1
    await verified(record)


async def test_a_resident_indexer_applies_the_settings(settings):
    wanted = Retention(max_age=Seconds(7 * 86400), payload_max_age=Seconds(2 * 86400))
    async with open_store(replace(settings, retention=wanted)) as record:
        await days_of_traffic(record)
        running = asyncio.create_task(maintenance.run(record, stopping := asyncio.Event()))
        async with asyncio.timeout(60):
            while (await record.count_calls(), await record.count_calls("day-")) != (18, 3):
                await asyncio.sleep(0.05)
        stopping.set()
        await running
        await verified(record)


@pytest.mark.parametrize("name", Retention.__struct_fields__)
def test_a_limit_of_zero_is_not_taken_to_mean_everything(name):
    with pytest.raises(AuditError, match=f"retention: {name} is 0"):
        load(**{f"retention_{name}": "0"})


async def test_a_node_scrubs_its_journal_after_another_has_erased(record, tmp_path):
    elsewhere = replace(record.settings, home=tmp_path / "other", db=record.settings.db or str(record.database.path))
    async with open_store(elsewhere) as other:
        with Traffic(elsewhere) as traffic:
            traffic.call("search", {"q": "forget-me"})
            await other.indexer.catch_up()
            await Erasure(record, "forget-me").run()
            assert await holders(other, "forget-me")
            running = asyncio.create_task(maintenance.run(other, stopping := asyncio.Event()))
            async with asyncio.timeout(60):
                while await holders(other, "forget-me"):
                    await asyncio.sleep(0.2)
            stopping.set()
            await running


async def test_any_mix_of_traffic_and_forgetting_on_two_nodes_verifies(record, tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "_STEP_FRAMES", 7)
    monkeypatch.setattr(pruning, "_SESSION_STEP", 5)
    monkeypatch.setattr(pruning, "PAUSE", 0)
    chance, database = random.Random(0), record.settings.db or str(record.database.path)
    elsewhere = replace(record.settings, home=tmp_path / "other", db=database, chain=Chain(sign_every=Seconds(0)))
    clock, record.settings = ago(30), replace(record.settings, db=database)
    monkeypatch.setattr(times, "now", lambda: clock)
    async with open_store(elsewhere) as other:
        with traffic_from(record.settings, clock) as one, traffic_from(elsewhere, clock) as two:
            nodes = [(record, one, [one.stdio()]), (other, two, [two.stdio()])]
            for _ in range(30):
                node, traffic, lines = chance.choice(nodes)
                traffic.clock = clock = clock + chance.choice((times.SECOND, 10 * times.MINUTE, times.HOUR))
                for _ in range(chance.randrange(1, 8)):
                    _something(chance, traffic, lines)
                clock = traffic.clock
                await node.indexer.catch_up()
                await _forget_something(chance, chance.choice(nodes)[0], clock)
                await verified(node)
            assert (await record.stats()).total.calls == await scalar(record, "SELECT count(*) FROM calls")


def _something(chance, traffic, lines):
    line, number, word = chance.choice(lines), chance.randrange(4), f"word{chance.randrange(5)}"
    task = {"taskId": f"t{number}", "status": "working"}
    chance.choice(
        [
            lambda: traffic.call("search", {"q": word}, word * chance.choice((1, 3000)), failed=not number),
            lambda: lines.append(traffic.stdio(("server", word))),
            lambda: lines.append(
                traffic.http(request("resources/read", number, uri=word), session="named").reply(end=False)
            ),
            lambda: line.from_client(request("resources/read", number, uri=word)),
            lambda: line.from_client(request("initialize", number, capabilities={word: {}})),
            lambda: line.from_client([request("tools/list", number), request("ping", 9)]),
            lambda: line.from_client(notification("notifications/cancelled", requestId=number, reason=word)),
            lambda: line.from_server(result(number, tools=TOOLS, capabilities={word: {}})),
            lambda: line.from_server(error(number, message=word)),
            lambda: line.from_server(b"\xff" + word.encode()),
            lambda: line.close(chance.choice(("complete", "broken", "client_left")), word),
            lambda: traffic.http(verb="GET").reply(word.encode(), status=502, kind="http"),
            lambda: traffic.http(request("tools/call", name="slow")).reply(result(resultType="task", **task)),
            lambda: traffic.http(request("tasks/get", **task)).reply(result(**task | {"status": "completed"})),
        ]
    )()


async def _forget_something(chance, record, clock):
    cut, action = clock - chance.choice((0, times.HOUR, 3 * times.HOUR)), chance.randrange(8)
    if action in (0, 4):
        await pruning.remove_until(record, cut, "test")
    elif action == 1:
        await pruning.expire_until(record, cut, "test")
    elif action == 2:
        await Erasure(record, f"word{chance.randrange(5)} {chance.choice(('', 'dir:s2c'))}").run()
    elif action == 3 and (found := await execute(record, "SELECT id FROM sessions ORDER BY id")):
        await delete_session(record, chance.choice(found)[0])
