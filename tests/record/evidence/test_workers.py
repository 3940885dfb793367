"""A large record is verified by several processes, with the same result as by one."""

import subprocess
import sys

import msgspec
import pytest
from sqlalchemy.util import await_

from mcp_audit.record.evidence import links, workers
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.retention.pruning import delete_session
from tests.record.evidence.scenes import execute

FORKING_COMMAND = """
import multiprocessing, sys
from mcp_audit.__main__ import main
from mcp_audit.record.evidence import frame_checks, links, workers
links.WINDOW, workers.PROCESSES, workers.WORTH_FORKED = 1, 3, 0
def check(*arguments, original=frame_checks.check, **named):
    print("worker" if multiprocessing.parent_process() else "parent", file=sys.stderr, flush=True)
    return original(*arguments, **named)
frame_checks.check = check
main()
"""


@pytest.fixture
def use_workers(monkeypatch):
    monkeypatch.setattr(links, "WINDOW", 1)
    monkeypatch.setattr(workers, "PROCESSES", 2)
    monkeypatch.setattr(workers, "_WINDOWS_PER_TASK", 1)
    return lambda: monkeypatch.setattr(workers, "WORTH_SPAWNING", 0)


async def test_workers_give_the_same_report(busy_record, use_workers):
    record, _ = busy_record
    await delete_session(record, "s2")
    await execute(record, "UPDATE frames SET size = size + 1 WHERE id = (SELECT max(end_frame_id) FROM calls)")
    await execute(record, "UPDATE sessions SET errors = errors + 1 WHERE id = 's1'")
    alone = await verify(record)
    assert (alone.fault_count, bool(alone.frames), bool(alone.removed)) == (2, True, True)
    use_workers()
    assert await verify(record) == alone


async def test_workers_find_a_change_at_each_border_of_their_ranges(busy_record, use_workers):
    record, _ = busy_record
    ends = await execute(record, "SELECT first_frame, first_frame + frames - 1 FROM chain_links")
    borders = sorted({number for pair in ends for number in pair})
    await execute(record, f"UPDATE frames SET size = size + 1 WHERE id IN {tuple(borders)}")
    use_workers()
    assert [fault.frame for fault in (await verify(record)).faults] == borders


async def test_a_deletion_while_workers_start_is_no_fault(busy_record, use_workers, monkeypatch):
    record, _ = busy_record
    before, pool_for = await verify(record), workers.pool_for

    def delete_first(*arguments):
        await_(delete_session(record, "s2"))
        return pool_for(*arguments)

    use_workers()
    monkeypatch.setattr(workers, "pool_for", delete_first)
    assert await verify(record) == before
    assert before.ok


@pytest.mark.skipif(sys.platform != "linux", reason="Workers are forked only on Linux.")
async def test_the_command_forks_workers_that_give_the_same_faults(busy_record):
    record, _ = busy_record
    await execute(record, "UPDATE frames SET size = size + 1 WHERE id = (SELECT min(end_frame_id) FROM calls)")
    database = ["--db", record.settings.db] if record.settings.db else []
    command = [sys.executable, "-c", FORKING_COMMAND, "verify", "--json", *database]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "worker" in done.stderr, done.stderr
    report = msgspec.json.decode(done.stdout, type=VerificationReport)
    assert report.faults and report.faults == (await verify(record)).faults
