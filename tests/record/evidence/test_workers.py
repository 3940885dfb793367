"""A large record is verified by several processes, with the same result as by one."""

import pytest
from sqlalchemy.util import await_

from mcp_audit.record.evidence import frame_checks, links
from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.retention.pruning import delete_session
from tests.record.evidence.scenes import execute


@pytest.fixture
def use_workers(monkeypatch):
    monkeypatch.setattr(links, "WINDOW", 2)
    monkeypatch.setattr(frame_checks, "PROCESSES", 2)
    monkeypatch.setattr(frame_checks, "_WINDOWS_PER_TASK", 1)
    return lambda: monkeypatch.setattr(frame_checks, "WORTH_WORKERS", 0)


async def test_workers_give_the_same_report(busy_record, use_workers):
    record, _ = busy_record
    await delete_session(record, "s2")
    await execute(record, "UPDATE frames SET size = size + 1 WHERE id = (SELECT max(end_frame_id) FROM calls)")
    alone = await verify(record)
    assert (alone.fault_count, bool(alone.frames), bool(alone.removed)) == (1, True, True)
    use_workers()
    assert await verify(record) == alone


async def test_a_deletion_while_workers_start_is_no_fault(busy_record, use_workers, monkeypatch):
    record, _ = busy_record
    before, check_with_workers = await verify(record), frame_checks.check_with_workers

    def delete_first(*arguments):
        await_(delete_session(record, "s2"))
        return check_with_workers(*arguments)

    use_workers()
    monkeypatch.setattr(frame_checks, "check_with_workers", delete_first)
    assert await verify(record) == before
    assert before.ok
