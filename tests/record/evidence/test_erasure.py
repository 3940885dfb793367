import json
from pathlib import Path
from urllib.parse import quote

import pytest
from sqlalchemy.ext.asyncio import AsyncEngine

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.events import Body, Peer, Replied
from mcp_audit.record.evidence.report import Trust
from mcp_audit.record.evidence.verification import checkpoint, verify
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention.erasure import Erasure
from mcp_audit.record.retention.pruning import expire_until
from tests.record.evidence.scenes import (
    CUSTOMER,
    customer_everywhere,
    execute,
    files_holding,
    holders,
    scalar,
    verified,
)
from tests.support import cli
from tests.support.traffic import Traffic, error, request, result, stateless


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
    async with AsyncEngine(record.database.engine).connect() as reader:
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


def customer_beside_the_payloads(traffic):
    """Each time in one place only, so that no other match takes it along."""
    answer = json.dumps(result()).encode()  # Its event id is kept as it came, as in records of 0.1.0.
    streamed = traffic.http(request("ping"))
    traffic.append(Replied, streamed._number, 200, b"200", [Body(answer, 40, event_id=f"7/{CUSTOMER}")], None, True)
    traffic.http(request("ping"), headers={"x-customer": CUSTOMER}).reply(result())
    traffic.http(request("ping"), headers={"referer": f"/?to={quote(CUSTOMER)}"}).reply(result())
    traffic.http(request("ping")).reply(result(**{CUSTOMER: True}))
    whole = json.dumps(error(message=f"No {CUSTOMER}")).encode()
    cut = traffic.http(request("ping"))
    traffic.append(Replied, cut._number, 200, b"200", [Body(whole[:20], 10**8, False, True, whole)], None, True)
    server = traffic.stdio(cwd=f"/home/{CUSTOMER}", server="crm")
    server.from_client(request("initialize", 1, capabilities={CUSTOMER: {}}))
    server.from_server(result(1, protocolVersion="2025-11-25", serverInfo={"name": CUSTOMER, "version": CUSTOMER}))
    server.from_client(request("tools/call", 2, name="slow", _meta={"progressToken": CUSTOMER}))
    traffic.http(verb="GET", headers={"x-customer": CUSTOMER})
    return server


async def test_text_is_erased_from_the_parts_that_lists_do_not_search(busy_record, tmp_path):
    record, traffic = busy_record
    traffic.clock = times.now()
    server = customer_beside_the_payloads(traffic)
    await record.indexer.catch_up()
    await execute(
        record,
        "INSERT INTO findings (id, server, kind, rule, side, message) "
        f"VALUES (1, 'crm', 'protocol', 'r', 'server', '{CUSTOMER}')",
    )
    (record.settings.home / "logs").mkdir()
    (record.settings.home / "logs" / "a.intent").write_text(CUSTOMER)
    assert {"frames", "calls", "sessions", "open_items", "session_notes", "findings"} <= await holders(record, CUSTOMER)
    heads = await checkpoint(record)

    erased = await Erasure(record, "@example.com").run()
    assert (erased.calls, erased.kept_in) == (7, [])
    assert await holders(record, "zoe.quill") == set()
    assert await record.count_calls("hats") == 1
    report = await verify(record, Trust(checkpoints=heads))
    assert (report.faults, report.checkpoints, report.rewritten) == ([], 1, 1)

    server.from_server(result(2, content=[])).close()
    traffic.recorder.close()
    await record.indexer.catch_up()
    assert (await record.calls("tool:slow")).items[0].status == "ok"
    assert await holders(record, "zoe.quill") == set()
    await verified(record)


async def test_an_event_id_is_erased_after_its_payload_has_expired(record):
    with Traffic(record.settings) as traffic:
        customer_beside_the_payloads(traffic)
    await record.indexer.catch_up()
    await expire_until(record, times.now(), "test")
    assert "frames" in await holders(record, CUSTOMER)
    assert (await Erasure(record, CUSTOMER).run()).frames == 1
    assert await holders(record, CUSTOMER) == set()
    await verified(record)


async def test_text_that_no_frame_holds_is_erased_and_names_that_stay_are_reported(record):
    with Traffic(record.settings) as traffic:
        traffic.stdio(cwd=f"/home/{CUSTOMER}").close()
        traffic.call("search", caller="bob@example.org")
    await record.indexer.catch_up()
    job = Erasure(record, CUSTOMER)
    assert (await job.count()).other_rows == (await job.run()).other_rows == 1
    assert await holders(record, CUSTOMER) == set()
    assert (await Erasure(record, "bob@example.org").count()).kept_in == [
        "calls.caller",
        "sessions.caller",
        "names.name",
    ]
    await verified(record)


@pytest.mark.parametrize("text", ["json", "2026-07-28", "test-client", "shop.example", "arguments"])
async def test_what_every_message_carries_is_not_a_match(settings, text):
    with Traffic(settings) as traffic:
        asked = request("tools/call", name="search", arguments={}, _meta=stateless())
        traffic.http(asked, headers={"host": "shop.example", "accept": "application/json"}).reply(result())
    async with open_store(settings) as record:
        assert (await Erasure(record, text).count()).frames == 0


def test_list_of_texts_in_another_syntax_is_not_taken_for_no_match(home):
    cli.run("calls")
    assert "no regular expressions" in cli.run("erase", ".*@example.com", code=2).stderr
    assert "a,b" in cli.run("erase", "zoe@example.com;bob@example.com", code=2).stderr
    assert "a,b" in cli.run("erase", "zoe@example.com bob@example.com").stdout
