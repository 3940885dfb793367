"""The database is altered with plain SQL, and verification must say where."""

import itertools

import pytest
from msgspec.structs import replace
from sqlalchemy import Boolean, LargeBinary, Text

from mcp_audit.base import times
from mcp_audit.base.settings.schema import Chain
from mcp_audit.record.evidence import links, seal
from mcp_audit.record.evidence.report import Trust
from mcp_audit.record.evidence.verification import checkpoint, verify
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention import pruning
from mcp_audit.record.retention.erasure import Erasure
from mcp_audit.record.retention.pruning import delete_session
from mcp_audit.record.store.schema import blobs, calls, frames, sessions
from mcp_audit.record.store.schema.evidence import chain_heads, chain_links
from tests.record.evidence.scenes import execute, scalar, shop, undone, verified
from tests.support.traffic import Traffic, result

UNSEALED = "kept_at", "amended"
"""The one only paces signatures, and the other counts only where entries bear it out."""
COLUMNS = ", ".join(frames.c.keys()[1:])


def changed(column):
    if isinstance(column.type, Boolean):
        return f"NOT {column.name}"
    if isinstance(column.type, Text):
        return f"COALESCE({column.name}, '') || ' '"
    return ":junk" if isinstance(column.type, LargeBinary) else f"COALESCE({column.name}, 0) + 1000"


async def after(record, *statements, **values):
    async with undone(record):
        assert await execute(record, *statements, junk=b"\0" * 21, **values), statements
        report = await verify(record)
    assert not report.ok, statements
    return report.faults[0]


async def test_a_change_to_any_column_of_a_frame_is_named(busy_record):
    record, _ = busy_record
    listing = await scalar(record, "SELECT id FROM frames WHERE blob_at IS NOT NULL")
    for column in frames.columns:
        fault = await after(record, f"UPDATE frames SET {column.name} = {changed(column)} WHERE id = {listing}")
        assert fault.frame == listing, column
    await verified(record)


@pytest.mark.parametrize(
    ("table", "where"),
    [
        (calls, "status = 'rpc_error'"),
        (calls, "status = 'pending'"),
        (sessions, "id = 's2'"),
        (blobs, "id = 1"),
        (chain_links, "first_frame = 1"),
        (chain_heads, "node_id = 1"),
    ],
    ids=["call", "pending call", "session", "blob", "link", "head"],
)
async def test_a_change_to_any_column_of_another_row_is_found(busy_record, table, where):
    record, _ = busy_record
    for column in table.columns:
        if column.name not in UNSEALED:
            await after(record, f"UPDATE {table.name} SET {column.name} = {changed(column)} WHERE {where}")
    await after(record, f"DELETE FROM {table.name} WHERE {where}")
    await verified(record)


async def test_text_after_a_nul_and_text_that_is_not_utf8_are_found(settings):
    async with open_store(settings) as record, shop(record):
        number = await scalar(record, "SELECT min(id) FROM frames WHERE kind = 'req'")
        change = f"UPDATE frames SET payload = payload || {{}} WHERE id = {number}"
        assert (await after(record, change.format("char(0) || 'more'"))).frame == number
        assert "not UTF-8" in (await after(record, change.format("CAST(x'ff' AS TEXT)"))).problem
        await verified(record)


async def test_removed_inserted_and_reordered_frames_are_named(busy_record):
    record, _ = busy_record
    last = await record.last_frame_id()
    tail = await scalar(record, "SELECT max(first_frame) FROM chain_links")
    middle = await scalar(record, "SELECT min(first_frame) FROM chain_links WHERE first_frame > 1")
    swap = [f"UPDATE frames SET id = {new} WHERE id = {old}" for old, new in ((2, -1), (6, 2), (-1, 6))]
    for first_bad, *statements in [
        (1, "DELETE FROM frames WHERE id = 1"),
        (4, "DELETE FROM frames WHERE id IN (4, 9)"),
        (last, f"DELETE FROM frames WHERE id = {last}"),
        (1, "DELETE FROM frames"),
        (1, "DELETE FROM chain_links"),
        (1, "UPDATE frames SET seal = NULL"),
        (1, *(f"DELETE FROM {name}" for name in ("frames", "calls", "sessions", "chain_links", "chain_heads"))),
        (2, "DELETE FROM calls WHERE id = 1", "DELETE FROM frames WHERE call_id = 1"),
        (2, *swap),
        (last + 1, f"INSERT INTO frames SELECT {last + 1}, {COLUMNS} FROM frames WHERE id = 2"),
        (-5, f"INSERT INTO frames SELECT -5, {COLUMNS} FROM frames WHERE id = 2"),
        (tail, f"DELETE FROM frames WHERE id >= {tail}", f"DELETE FROM chain_links WHERE first_frame = {tail}"),
        (
            middle,
            f"DELETE FROM frames WHERE id >= {middle} AND id < {tail}",
            f"DELETE FROM chain_links WHERE first_frame = {middle}",
        ),
    ]:
        assert (await after(record, *statements)).frame == first_bad, statements


async def test_rows_that_no_frame_vouches_for_are_found(busy_record):
    record, _ = busy_record
    for table, new, where in [
        (calls, 99, "id = 1"),
        (calls, 99, "status = 'pending'"),
        (sessions, "'s9'", "id = 's1'"),
    ]:
        copy = f"INSERT INTO {table.name} SELECT {new}, {', '.join(table.c.keys()[1:])} FROM {table.name} WHERE {where}"
        assert str(new).strip("'") in (await after(record, copy)).problem


async def test_an_earlier_state_of_a_row_is_not_accepted(busy_record):
    record, traffic = busy_record
    was = await execute(record, "SELECT last_at FROM sessions WHERE id = 's2'")
    traffic.server.from_server(result(4))
    await record.indexer.catch_up()
    await after(record, f"UPDATE sessions SET last_at = {was[0][0]} WHERE id = 's2'")
    unfinish = "status = 'pending', duration_us = NULL, first_byte_us = NULL, response_bytes = 0, end_frame_id = NULL"
    await after(record, f"UPDATE calls SET {unfinish} WHERE subject = 'file:///slow'")


async def test_an_erasure_cannot_be_faked_or_filled_in(busy_record):
    record, _ = busy_record
    await Erasure(record, "tool:refund").run()
    rows = await record.database.read(links.Rows.load, [2])
    forged = seal.erased(rows.frames[2], None, rows.calls[1]).seal
    fault = await after(record, "UPDATE frames SET payload = NULL, head = NULL, seal = :seal WHERE id = 2", seal=forged)
    assert fault.problem == "Frame 2 was erased, and no entry accounts for that."
    await after(record, "UPDATE frames SET payload = '{}' WHERE call_id = 3")
    await after(record, "UPDATE calls SET error = 'Made up.' WHERE id = 3")
    await after(record, "UPDATE frames SET payload = replace(payload, '[[', '[[2,2],[') WHERE method = 'record/erase'")
    await after(record, "UPDATE chain_links SET amended = NULL")


async def test_hashes_that_are_worked_out_anew_lack_the_signature(busy_record):
    record, _ = busy_record
    link = next(iter(await record.database.read(lambda connection: list(links.read(connection)))))
    rows, (examined,) = await record.database.read(links.examine, [link])
    frame, call = replace(rows.frames[2], payload="{}"), rows.calls[1]
    marks, salt = frame.seal[:1], frame.seal[1 : -seal.TAG]
    leaf = seal.leaf(frame, marks, seal.content(frame, marks[0], salt, None, call), call)
    values = {
        "seal": marks + salt + leaf[: seal.TAG],
        "digest": seal.link_digest([*(examined.leaves | {2: leaf}).values()]),
    }
    forge = "UPDATE frames SET payload = '{}', seal = :seal WHERE id = 2"
    assert "along with its seal" in (await after(record, forge, **values)).problem
    relink = "UPDATE chain_links SET digest = :digest WHERE first_frame = 1"
    assert "not those that node" in (await after(record, forge, relink, **values)).problem
    assert "not those" in (await after(record, forge, relink, "UPDATE chain_links SET signed = NULL", **values)).problem


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE sessions SET caller = 'bob' WHERE id = 's2'",
        "UPDATE calls SET caller = 'bob' WHERE status = 'pending'",
        "UPDATE chain_heads SET signed_at = 1",
    ],
)
async def test_the_recorder_does_not_sign_over_a_change(busy_record, statement):
    record, traffic = busy_record
    await execute(record, statement)
    traffic.server.from_server(result(4))
    async with open_store(record.settings) as restarted:
        assert "outside mcp-audit" in (await verify(restarted)).faults[0].problem


async def test_retention_does_not_hide_a_frame_that_was_made_to_look_old(busy_record):
    record, _ = busy_record
    await execute(record, "UPDATE frames SET at = 1 WHERE id = 1")
    await pruning.remove_until(record, times.now() - times.DAY, "retention")
    assert any("Frame 1 was changed" in fault.problem for fault in (await verify(record)).faults)


async def test_a_pruning_cannot_be_faked_or_widened(busy_record):
    record, _ = busy_record
    await delete_session(record, "s3")
    await pruning.remove_until(record, await scalar(record, "SELECT at FROM frames WHERE id = 9"), "test")
    assert (await verified(record)).removed == 10
    await after(record, "DELETE FROM frames WHERE method = 'record/delete'")
    await after(record, "DELETE FROM frames WHERE method = 'record/prune'")
    await after(record, "DELETE FROM marks WHERE name = 'last_prune'")
    await after(record, "DELETE FROM frames WHERE id = 10")
    forge = "UPDATE frames SET payload = replace(payload, :old, :new) WHERE method = 'record/prune'"
    await after(record, forge, old='"after":7', new='"after":70')
    await after(record, forge, old='"hashes"', new='"unknown"')


async def test_only_a_checkpoint_shows_a_return_to_an_earlier_copy(busy_record):
    record, traffic = busy_record
    earlier = await checkpoint(record)
    async with undone(record):
        traffic.call("delete_everything")
        await record.indexer.catch_up()
        trust = Trust(checkpoints=[*earlier, *await checkpoint(record)])
        assert (await verify(record, trust)).checkpoints == 2
    await verified(record)
    assert "Its tail was cut" in (await verify(record, trust)).faults[0].problem
    async with open_store(record.settings) as resumed:  # The same traffic again, signed with the same key.
        assert "It was rewritten" in (await verify(resumed, trust)).faults[0].problem


async def test_a_record_signed_with_another_key_is_refused(settings, tmp_path):
    async with open_store(settings) as record, shop(record):
        (real,) = await checkpoint(record)
        forger = replace(settings, home=tmp_path / "forger")
        async with open_store(forger) as forged, shop(forged):
            assert "taken on trust" in (await verify(forged, Trust())).warnings[0]
            assert (
                "not sign with a trusted key"
                in (await verify(forged, Trust(frozenset({real.public_key})))).faults[0].problem
            )
            assert "It was replaced" in (await verify(forged, Trust(checkpoints=[real]))).faults[0].problem
            own = Trust(frozenset({real.public_key}), await checkpoint(forged))
        assert "not signed with a trusted key" in (await verify(record, own)).faults[0].problem


async def test_what_is_recorded_with_the_chain_off_does_not_verify_until_it_is_pruned(settings):
    async with open_store(replace(settings, chain=Chain(enabled=False))) as record:
        with Traffic(settings) as traffic:
            traffic.clock -= times.HOUR
            traffic.call("search")
        await record.indexer.catch_up()
        assert (
            "Frames 1 to 4 were inserted, or recorded with the chain turned off"
            in (await verify(record)).faults[0].problem
        )
        assert (await Erasure(record, "tool:search").run()).frames == 2
        assert not (await verify(record)).ok
    async with open_store(settings) as record:
        await pruning.remove_until(record, times.now(), "test")
        async with shop(record):
            await verified(record)


async def test_values_of_the_wrong_type_are_faults_and_not_crashes(settings):
    values = itertools.cycle(("'text'", "x'00ff'", "1e300", "CAST(x'ff' AS TEXT)", "x''"))
    async with open_store(settings) as record, shop(record):
        for table in (frames, calls, sessions, blobs, chain_links, chain_heads):
            first = "id = 1" if table is frames else "rowid = 1"
            for column in table.columns:
                if not (column.primary_key or isinstance(column.type, Boolean) or column.name in UNSEALED):
                    await after(record, f"UPDATE {table.name} SET {column.name} = {next(values)} WHERE {first}")


async def test_a_stranger_in_the_state_folders_own_database_is_not_trusted(settings, tmp_path):
    async with open_store(settings) as record, shop(record):
        stranger = replace(settings, home=tmp_path / "stranger", db=str(record.database.path))
        async with open_store(stranger) as other, shop(other):
            assert "not sign with a trusted key" in (await verify(record)).faults[0].problem
            assert (await verify(record, Trust(frozenset(head.public_key for head in await checkpoint(record))))).ok
