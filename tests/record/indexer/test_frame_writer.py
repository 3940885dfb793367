"""In SQLite, frames share the text that repeats. Nothing that reads or erases them may notice."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.evidence import frame_checks, links
from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.indexer import frame_writer
from mcp_audit.record.indexer.frame_writer import FrameWriter
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention import limits, pruning, space
from mcp_audit.record.retention.erasure import Erasure
from mcp_audit.record.store import whole_frames
from mcp_audit.record.store.schema import frames
from tests.fixtures.make import FOLDER
from tests.record.evidence.scenes import CUSTOMER, execute, holders, scalar, verified
from tests.record.evidence.test_redacting import redact
from tests.record.evidence.test_secrets import KEY
from tests.support import cli
from tests.support.traffic import Traffic, request, result, stateless

PIECES = ('"id":1', '"id":12', '"id": "a"', "\x01", "\x00", "é", "😀", "%s", "'", "x" * 50, "ab" * 30, "")
UNUSED = "SELECT count(*) FROM templates WHERE id NOT IN (SELECT template_id FROM frame_rows WHERE template_id > 0)"


def made_up_frames(seed):
    pick = random.Random(seed)
    shapes = [pick.choices(PIECES, k=6) for _ in range(2)]

    def text(shape):
        if pick.random() < 0.1:
            return pick.choice((None, ""))
        return "".join(pick.choice(PIECES) if pick.random() < 0.01 else piece for piece in shape)

    for number in range(1, 600):
        frame = FrameRow(number, 1, 1, pick.choice(("s1", "s2", None)), None, number, "c2s", "req")
        frame.rpc_id = pick.choices(("1", "12", '"a"', None), (50, 1, 1, 1))[0]
        frame.head, frame.payload = map(text, shapes)
        yield frame


def write(connection, rows):
    writer = FrameWriter()
    for start in range(0, len(rows), 97):
        writer.write(connection, rows[start : start + 97])
        writer.store(connection)


@pytest.mark.parametrize("most_frames", [150, 10_000])
async def test_any_frames_read_back_whole_while_others_are_deleted(settings, monkeypatch, most_frames):
    monkeypatch.setattr(frame_writer, "_MOST_FRAMES", most_frames)
    shared = 0
    async with open_store(settings) as record:
        for seed in range(15):
            rows = list(made_up_frames(seed))
            expected = [(row.id, row.head, row.payload) for row in rows]
            await record.database.write(write, rows)
            shared += await scalar(record, "SELECT count(template_id) FROM frame_rows")
            for divisor in (7, 2, 3, 1):
                assert await execute(record, "SELECT id, head, payload FROM frames ORDER BY id") == expected
                read = await record.database.read(whole_frames.read, FrameRow, frames.c.id > 0)
                assert [(row.id, row.head, row.payload) for row in read] == expected
                await execute(record, f"DELETE FROM frames WHERE id % {divisor} = 0")
                expected = [row for row in expected if row[0] % divisor]
                assert await scalar(record, UNUSED) == 0
    assert shared > 1000


def repeated_calls(traffic, count, note="plain", first=0, **peer):
    for number in range(first, first + count):
        arguments = {"note": note, "page": number}
        asked = request("tools/call", number, name="search", arguments=arguments, _meta=stateless())
        answer = result(number, resultType="complete", content=[{"type": "text", "text": f"Page {number}."}])
        traffic.http(asked, headers={"user-agent": "agent/1.0"}, **peer).reply(answer)


@pytest.mark.parametrize("order", [("jsonrpc", "id", "method", "params"), ("method", "params", "jsonrpc", "id")])
async def test_only_what_differs_is_stored_wherever_the_id_stands(settings, order):
    async with open_store(settings) as record:
        with Traffic(settings) as traffic:
            for number in range(100, 200):
                meta = stateless(progressToken=number)
                asked = request("tools/call", number, name="search", arguments={"q": number * 7}, _meta=meta)
                sent = json.dumps({name: asked[name] for name in order})
                traffic.http(sent.encode())
                if number % 10 == 0:
                    await record.indexer.catch_up()
        await record.indexer.catch_up()
        last = "SELECT payload FROM {} WHERE kind = 'req' ORDER BY id DESC"
        assert await scalar(record, last.format("frame_rows")) == "1393"
        assert await scalar(record, last.format("frames")) == sent


async def test_a_check_can_read_a_frame_from_an_earlier_batch_of_its_transaction(settings):
    def tools(number, *names):
        return result(number, tools=[{"name": name, "inputSchema": {"type": "object"}} for name in names])

    async with open_store(settings) as record:
        with Traffic(settings) as traffic:
            for number in range(100, 112):
                traffic.http(request("tools/list", number, _meta=stateless())).reply(tools(number, "read"))
            slow = traffic.http(request("tools/list", 112, _meta=stateless()))
            repeated_calls(traffic, 1500, caller="bob")
            slow.reply(tools(112, "read", "added"))
        await record.indexer.catch_up()
        assert await execute(record, "SELECT rule, tool FROM findings WHERE kind = 'drift'") == [
            ("tool-added", "added")
        ]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE templates SET payload_end = payload_end || ' ' WHERE id = {first}",
        "UPDATE templates SET payload_end = x'20' WHERE id = {first}",
        "DELETE FROM templates WHERE id = {first}",
        "ALTER TABLE templates ADD COLUMN payload DEFAULT 'shown instead'",
        "DROP VIEW frames; {other_view}",
    ],
    ids=["text", "type", "missing", "column", "view"],
)
async def test_a_change_to_what_the_view_shows_is_found(settings, change):
    async with open_store(settings) as record:
        with Traffic(settings) as traffic:
            repeated_calls(traffic, 30)
        await record.indexer.catch_up()
        await verified(record)
        first = await scalar(record, "SELECT min(id) FROM templates")
        view = await scalar(record, "SELECT sql FROM sqlite_master WHERE name = 'frames'")
        other_view = view.replace("|| payload ||", "|| payload || ' ' ||")
        for statement in change.format(first=first, other_view=other_view).split(";"):
            await execute(record, statement)
        assert not (await verify(record)).ok
        window = await record.database.read(links.containing, [first])
        assert (await record.database.read(frame_checks.check, window)).faults[0].frame == first


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE templates SET last_frame = last_frame - 1 WHERE id = {first}",
        "UPDATE templates SET last_frame = 0 WHERE id = {first}",
        "UPDATE templates SET id = 9000, last_frame = 9000 WHERE id = {first};"
        "UPDATE frame_rows SET template_id = 9000 WHERE template_id = {first}",
        "UPDATE templates SET last_frame = 9000 WHERE id = {first};"
        "UPDATE frame_rows SET template_id = {first} WHERE template_id = {twin}",
    ],
    ids=["last frame", "all frames", "id", "session"],
)
async def test_a_template_that_pruning_would_delete_too_early_is_found(settings, change):
    async with open_store(settings) as record:
        with Traffic(settings) as traffic:
            for caller in ("alice", "bob"):
                repeated_calls(traffic, 30, caller=caller)
        await record.indexer.catch_up()
        await verified(record)
        same_text = "GROUP BY head_start, head_end, payload_start, payload_end HAVING count(*) = 2"
        (first, twin), *_ = await execute(record, f"SELECT min(id), max(id) FROM templates {same_text}")
        for statement in change.format(first=first, twin=twin).split(";"):
            await execute(record, statement)
        [fault] = (await verify(record)).faults
        assert "is used outside its session or its range" in fault.problem


@pytest.mark.parametrize("removal", ["erase", "redact", "delete", "expire", "prune"])
async def test_shared_text_goes_with_its_last_frame(settings, removal):
    unwanted = KEY if removal == "redact" else CUSTOMER
    async with open_store(settings) as record:
        with Traffic(replace(settings, redact=replace(settings.redact, enabled=False))) as traffic:
            repeated_calls(traffic, 40, unwanted)
            cut = traffic.clock
            repeated_calls(traffic, 40, first=40, caller="bob" if removal == "delete" else "alice")
        await record.indexer.catch_up()
        assert await scalar(record, f"SELECT count(*) FROM templates WHERE instr(payload_start, '{unwanted}')")
        await {
            "erase": lambda: Erasure(record, unwanted).run(),
            "redact": lambda: redact(record),
            "delete": lambda: pruning.delete_session(record, "s1"),
            "expire": lambda: pruning.expire_until(record, cut, "test"),
            "prune": lambda: pruning.remove_until(record, cut, "test"),
        }[removal]()
        await pruning.tidy(record)
        await space.rewrite(record.database)
        assert await holders(record, unwanted) == set()
        assert await record.count_calls("plain") == 40
        await verified(record)


async def test_a_template_that_was_erased_is_not_used_again(settings):
    async with open_store(settings) as record:
        with Traffic(settings) as traffic:
            repeated_calls(traffic, 20, CUSTOMER)
            await record.indexer.catch_up()
            await Erasure(record, CUSTOMER).run()
            repeated_calls(traffic, 20, first=20)
        await record.indexer.catch_up()
        assert await holders(record, CUSTOMER) == set()
        assert await record.count_calls("plain") == 20


async def test_shared_text_counts_once_against_a_size_limit(settings):
    async with open_store(settings) as record:
        with Traffic(settings) as traffic:
            repeated_calls(traffic, 1500, "word " * 1000)
        await record.indexer.catch_up()
        assert await record.database.read(space.used) > (limit := 700_000)
        assert not await limits.apply(record, limits.Limits(None, None, None, limit), "test")


def test_a_users_own_view_still_shows_whole_payloads_after_the_upgrade(tmp_path, home, settings):
    shutil.unpack_archive(FOLDER / "0.1.0.zip", tmp_path)
    with closing(sqlite3.connect(home / "audit.db")) as database:
        database.execute("CREATE VIEW requests AS SELECT id, payload FROM frames WHERE kind = 'req'")
    with Traffic(settings) as traffic:
        repeated_calls(traffic, 30)
    cli.run("calls")
    with closing(sqlite3.connect(home / "audit.db")) as database:
        [payload] = database.execute("SELECT payload FROM requests ORDER BY id DESC").fetchone()
    assert json.loads(payload)["params"]["arguments"] == {"note": "plain", "page": 29}
