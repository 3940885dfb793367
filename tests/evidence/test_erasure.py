from pathlib import Path

import pytest

from mcp_audit.capture.events import Peer
from mcp_audit.errors import AuditError
from mcp_audit.evidence.erasure import Erasure
from mcp_audit.record import open_store
from tests.evidence.scenes import CUSTOMER, customer_everywhere, execute, files_holding, holders, scalar, verified
from tests.support.traffic import Traffic, result


async def test_nothing_of_an_erased_customer_is_left(busy_record):
    record, traffic = busy_record
    server = customer_everywhere(traffic)
    await record.indexer.catch_up()
    assert {"frames", "calls", "sessions", "blobs", "open_items", "baselines"} <= await holders(record, CUSTOMER)
    stats, job = await record.stats(), Erasure(record, CUSTOMER.upper(), reason="DSR-17")
    counted = await job.count()
    assert await job.run() == counted
    assert (counted.calls, counted.pending) == (9, 1)
    assert await holders(record, CUSTOMER) == await holders(record, "answer-about-zoe") == set()
    assert await record.stats() == stats
    assert await record.count_calls("hats") == 1
    assert (await verified(record)).erased == counted.frames
    assert "DSR-17" in await scalar(record, "SELECT payload FROM frames WHERE method = 'record/erase'")

    server.from_server(result(4)).close()
    traffic.recorder.close()
    await record.indexer.catch_up()
    assert await holders(record, CUSTOMER) == set()
    assert await scalar(record, "SELECT count(*) FROM frames WHERE method = 'recorder/damage'") == 0
    await verified(record)


async def test_no_copy_is_left_in_the_databases_own_files(record):
    def leave_copies(connection):
        """As the database does by itself, though not on demand: when it moves rows, and when it samples them."""
        stale = f"INSERT INTO audiences VALUES ('{CUSTOMER}', '')", "DELETE FROM audiences"
        on_sqlite = "PRAGMA secure_delete = OFF", *stale, "PRAGMA secure_delete = ON"
        for statement in on_sqlite if record.database.path else (*stale, "ANALYZE", "CHECKPOINT"):
            connection.exec_driver_sql(statement)

    async def copies():
        if record.database.path:
            return files_holding(record.settings.home, CUSTOMER)
        await record.database.bare(lambda connection: connection.exec_driver_sql("CHECKPOINT"))
        folder = Path(
            await scalar(record, "SHOW data_directory"), await scalar(record, "SELECT pg_relation_filepath('frames')")
        ).parent
        ours = await execute(record, "SELECT relfilenode::text FROM pg_class WHERE oid > 16383")
        sampled = await execute(
            record, f"SELECT attname FROM pg_stats WHERE histogram_bounds::text LIKE '%{CUSTOMER}%'"
        )
        return files_holding(folder, CUSTOMER) & {name for (name,) in ours} | {name for (name,) in sampled}

    with Traffic(record.settings) as traffic:
        for number in range(30):
            traffic.call("search", {"n": number, "q": CUSTOMER * (number % 2)})
        await record.indexer.catch_up()
        await record.database.bare(leave_copies)
        assert await copies()
        assert (await Erasure(record, CUSTOMER).run()).calls == 15
        assert await copies() == set()


async def test_a_payload_that_others_share_stays_theirs(busy_record):
    record, traffic = busy_record
    traffic.call("search", {}, "x" * 20_000, caller="bob")
    await record.indexer.catch_up()
    assert (await Erasure(record, "caller:alice tool:search").run()).shared == 1
    assert [call.caller for call in (await record.calls("xxxx")).items] == ["bob"]
    assert (await Erasure(record, "caller:bob").run()).shared == 0
    assert "blobs" not in await holders(record, "xxxx")
    await verified(record)


async def test_a_kind_or_direction_erases_those_frames_alone(busy_record):
    record, _ = busy_record
    assert (await Erasure(record, "tool:refund kind:resp").run()).frames == 1
    call = await record.call(3)
    assert [frame.data and frame.data["method"] for frame in call.frames] == ["tools/call", None]
    assert (call.status, call.error) == ("tool_error", None)
    assert (await Erasure(record, "tool:refund").run()).frames == 1
    assert (await Erasure(record, "tool:refund").run()).frames == 0
    await verified(record)


async def test_no_filter_reaches_the_entries_of_the_chain(busy_record):
    record, _ = busy_record
    await Erasure(record, "server:files").run()
    await Erasure(record, "kind:*").run()
    assert (await Erasure(record, "kind:event").count()).frames == 0
    await verified(record)


async def test_traffic_that_came_after_the_count_is_not_erased(busy_record):
    record, traffic = busy_record
    counted = await (job := Erasure(record, "tool:search")).count()
    traffic.call("search", {"q": "later"})
    await record.indexer.catch_up()
    assert await job.run() == counted
    assert await record.count_calls("later") == 1


async def test_an_erasure_that_a_reader_holds_up_is_finished_by_the_next(busy_record):
    record, _ = busy_record
    record.database.patience = 0.1
    async with record.database.engine.connect() as reader:
        await reader.exec_driver_sql("BEGIN" if record.database.path else "BEGIN ISOLATION LEVEL REPEATABLE READ")
        await reader.exec_driver_sql("SELECT count(*) FROM frames")
        with pytest.raises(AuditError, match="until you run this command again"):
            await Erasure(record, "hats").run()
        await reader.exec_driver_sql("ROLLBACK")
    assert "interrupted" in (await verified(record)).warnings[0]
    record.database.patience = 30
    await Erasure(record, "hats").run()
    assert not (await verified(record)).warnings
    assert await holders(record, "hats") == set()


@pytest.mark.parametrize(("query", "reason"), [("", None), ("  ", None), (CUSTOMER, f"Asked by {CUSTOMER.title()}")])
async def test_an_empty_filter_and_a_telling_reason_are_refused(settings, query, reason):
    async with open_store(settings) as record:
        with pytest.raises(AuditError, match=r"is empty|repeats the text"):
            Erasure(record, query, reason=reason)


async def test_an_agents_trail_is_chained_and_erased_like_traffic(record):
    with Traffic(record.settings) as traffic:
        for message in (f"Wrote to {CUSTOMER}", "Done"):
            traffic.recorder.note("trail/event", {"message": message}, peer=Peer("agent", "trail"), session="one")
    await record.indexer.catch_up()
    assert (await Erasure(record, CUSTOMER).run()).frames == 1
    assert await holders(record, CUSTOMER) == set()
    assert (await verified(record)).sessions == 1
