import pytest

from mcp_audit.record.findings.queries import findings
from mcp_audit.record.opening import open_store
from tests.record.evidence.scenes import verified
from tests.support.traffic import Traffic, error, request, result, stateless

JSON = {"content-type": "application/json"}


@pytest.fixture
async def record(settings):
    async with open_store(settings) as opened:
        yield opened


@pytest.mark.parametrize("indexed_between", [False, True])
@pytest.mark.parametrize("method", ["ping", "tools/call"])
@pytest.mark.parametrize(
    ("ending", "status"), [("broken", "transport_error"), ("complete", "ok"), ("client_left", "unanswered")]
)
async def test_a_json_reply_without_a_length_succeeds_only_if_it_ends_properly(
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
    needs_event = indexed_between or ending != "complete"
    assert (found.status, [frame.kind for frame in found.frames]) == (status, ["req", "resp"] + ["event"] * needs_event)
    assert await record.count_calls("status:error") == (ending != "complete")
    await verified(record)


async def test_members_of_a_batch_with_one_id_each_get_their_held_answer(record):
    with Traffic(record.settings) as wire:
        line = wire.http([request("ping"), request("ping")]).reply([result(), error()], end=False, headers=JSON)
        line.from_server(end=True)
    await record.indexer.catch_up()
    assert [(await record.call(number)).status for number in (1, 2)] == ["ok", "rpc_error"]


async def test_a_question_in_a_reply_that_ends_later_can_be_answered(record):
    with Traffic(record.settings) as wire:
        asks = result(resultType="input_required", requestState="a")
        line = wire.http(request("tools/call", name="refund", _meta=stateless())).reply(asks, end=False, headers=JSON)
        await record.indexer.catch_up()
        line.from_server(end=True)
        await record.indexer.catch_up()
        assert (await record.call(1)).waiting == "input"
        wire.http(request("tools/call", 2, name="refund", requestState="a", _meta=stateless())).reply(result(2))
    await record.indexer.catch_up()
    assert ((await record.call(1)).status, await record.count_calls("")) == ("ok", 1)
    await verified(record)


@pytest.mark.parametrize("indexed_between", [False, True])
@pytest.mark.parametrize("ending", ["broken", "client_left", "complete"])
async def test_results_are_judged_by_the_latest_list_that_the_client_could_read(record, ending, indexed_between):
    def tools(required):
        schema = {"type": "object", "required": [required]}
        return result(tools=[{"name": "search", "inputSchema": {"type": "object"}, "outputSchema": schema}])

    async def call_the_tool():
        wire.http(request("tools/call", name="search")).reply(result(content=[], structuredContent={"old": 1}))
        if indexed_between:
            await record.indexer.catch_up()

    with Traffic(record.settings) as wire:
        wire.http(request("tools/list")).reply(tools("old"))
        line = wire.http(request("tools/list")).reply(tools("new"), end=False, headers=JSON)
        await call_the_tool()
        line.from_server(end=True) if ending == "complete" else line.close(ending)
        await call_the_tool()
    await record.indexer.catch_up()
    found = (await findings(record, record.filter(""), 100)).items
    assert sum(each.count for each in found if each.rule == "output-schema") == (ending == "complete")
