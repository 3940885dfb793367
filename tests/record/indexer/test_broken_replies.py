import pytest

from mcp_audit.record.opening import open_store
from tests.record.evidence.scenes import verified
from tests.support.traffic import Traffic, request, result


@pytest.fixture
async def record(settings):
    async with open_store(settings) as opened:
        yield opened


@pytest.mark.parametrize("indexed_between", [False, True])
@pytest.mark.parametrize("method", ["ping", "tools/call"])
@pytest.mark.parametrize(
    ("ending", "status"), [("broken", "transport_error"), ("complete", "ok"), ("client_left", "ok")]
)
async def test_a_json_reply_without_a_length_succeeds_only_if_it_does_not_break(
    record, method, ending, status, indexed_between
):
    with Traffic(record.settings) as wire:
        wire.call("earlier")
        line = wire.http(request(method, name="search"))
        line.reply(result(), end=False, headers={"content-type": "application/json; charset=utf-8"})
        if indexed_between:
            await record.indexer.catch_up()
            assert (await record.call(2)).status == "pending"
        line.from_server(end=True) if ending == "complete" else line.close(ending)
        await record.indexer.catch_up()
    found = await record.call(2)
    needs_event = indexed_between or ending == "broken"
    assert (found.status, [frame.kind for frame in found.frames]) == (status, ["req", "resp"] + ["event"] * needs_event)
    assert await record.count_calls("status:error") == (ending == "broken")
    await verified(record)
