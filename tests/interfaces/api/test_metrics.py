from prometheus_client.parser import text_string_to_metric_families

from mcp_audit.record.indexer.totals import TOOL_LABELS
from tests.support.traffic import error, request, result, stateless


async def scrape(api):
    answer = await api.get(api.base_url.join("/metrics"), headers={"authorization": ""})
    samples = [sample for family in text_string_to_metric_families(answer.text) for sample in family.samples]
    return lambda name, **labels: [
        each for each in samples if each.name == f"mcp_audit_{name}" and labels.items() <= each.labels.items()
    ]


async def test_metrics_agree_with_statistics(api, wire):
    for ms in (3, 40, 40, 2000):
        wire.call("search", ms=ms, failed=ms == 2000)
    wire.http(request("tools/call", name="hung"))
    wire.clock -= 10**9
    wire.http(request("subscriptions/listen"), session="a")
    found = await scrape(api)
    statuses = (await api.get("stats", params={"q": "-status:pending"})).json()["statuses"]
    assert (
        {each.labels["status"]: each.value for each in found("calls_total", tool="search")}
        == statuses
        == {"ok": 3, "tool_error": 1}
    )
    buckets = {each.labels["le"]: each.value for each in found("call_duration_seconds_bucket")}
    assert [buckets[bound] for bound in ("0.001", "0.005", "0.05", "1.0", "2.0", "+Inf")] == [0, 1, 3, 3, 4, 4]
    assert found("call_duration_seconds_sum")[0].value == 2.083
    assert [found(name)[0].value for name in ("calls_in_flight", "sessions_active", "unrecorded_frames_total")] == [
        1,
        3,
        0,
    ]
    assert 50 < found("oldest_pending_seconds")[0].value < 500  # The hung call's age, not the subscription's.
    assert sum(each.value for each in found("frames_total")) == 10
    assert found("store_bytes")[0].value > 0 < found("disk_free_bytes")[0].value


async def test_clients_cannot_make_labels_up(api, wire):
    wire.http(request("tools/list")).reply(result(tools=[{"name": 'li"sted\n'}]))
    wire.call('li"sted\n', failed=True)
    for number in range(1000):
        wire.http(request(f"method{number}")).reply(error())
        wire.call(f"tool{number}", failed=True)
    labels = {(each.labels["method"], each.labels["tool"]) for each in (await scrape(api))("calls_total")}
    assert labels == {("tools/list", ""), ("other", ""), ("tools/call", "other"), ("tools/call", 'li"sted\n')}


async def test_a_server_that_serves_any_name_gets_only_so_many_labels(api, wire):
    for number in range(TOOL_LABELS + 50):
        wire.call(f"tool{number}")
    found = await scrape(api)
    assert (len(found("calls_total")), found("calls_total", tool="other")[0].value) == (TOOL_LABELS + 1, 50)


async def test_health_needs_no_token(api):
    answer = await api.get(api.base_url.join("/healthz"), headers={"authorization": ""})
    assert answer.json() == {"status": "ok", "index_lag_seconds": 0, "set_aside": 0}


async def test_a_probe_of_an_older_server_is_no_error(api, wire):
    wire.http(request("server/discover", _meta=stateless())).reply(error(code=-32601), status=400)
    assert [each.labels["status"] for each in (await scrape(api))("calls_total") if each.value] == ["unsupported"]
    total = (await api.get("stats")).json()["total"]
    assert (total["calls"], total["errors"]) == (1, 0)
