"""Filters find names through the table `names`, so deleting one there hides its traffic."""

from mcp_audit.record.evidence.verification import verify
from tests.record.evidence.scenes import execute, undone, verified


async def test_each_deleted_name_fails_verification(busy_record):
    record, _ = busy_record
    await verified(record)
    listed = await execute(record, "SELECT field, name FROM names")
    assert {field for field, _ in listed} == {"server", "caller", "client", "method", "tool"}
    for field, name in listed:
        async with undone(record):
            await execute(record, "DELETE FROM names WHERE field = :field AND name = :name", field=field, name=name)
            assert [fault.problem for fault in (await verify(record)).faults] == [
                f"The {field} {name} is missing from the table names, so filters do not find its traffic."
            ]


async def test_a_name_that_was_written_into_a_row_is_one_fault(busy_record):
    record, _ = busy_record
    await execute(record, "UPDATE calls SET tool = 'invented' WHERE id = 1")
    [fault] = (await verify(record)).faults
    assert "the row of call 1 was changed" in fault.problem
