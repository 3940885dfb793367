import json

import pytest

from mcp_audit.base import times
from tests.support import record
from tests.support.traffic import PREFIX, error, notification, request, result, stateless


def call(name, rpc_id=1, **more):
    return request("tools/call", rpc_id, name=name, **more)


async def outcomes(settings):
    return [(each.tool or each.method, each.status) for each in await record.calls(settings)]


async def test_a_call_is_pending_until_its_answer_comes(wire, settings):
    exchange = wire.http(call("slow"))
    assert await outcomes(settings) == [("slow", "pending")]
    exchange.reply(end=False).from_server(notification("notifications/progress", progressToken=1, progress=1))
    exchange.from_server(result(), end=True)
    (found,) = await record.calls(settings)
    assert (found.status, found.http_status, found.first_byte_ms, found.duration_ms) == ("ok", 200, 1, 3)
    assert (found.request_bytes, found.response_bytes) == (len(json.dumps(call("slow"))), len(json.dumps(result())))
    assert [frame.kind for frame in found.frames] == ["req", "http", "notif", "resp"]


async def test_concurrent_posts_with_one_id_pair_within_their_exchanges(wire, settings):
    exchanges = {name: wire.http(call(name), session="a") for name in "abc"}
    for name in "cab":
        exchanges[name].reply(result(answer=name))
    assert [(each.tool, each.frames[1].data["result"]["answer"]) for each in await record.calls(settings)] == [
        ("a", "a"),
        ("b", "b"),
        ("c", "c"),
    ]


async def test_a_server_request_with_the_same_id_is_its_own_call(wire, settings):
    stream = wire.http(call("ask"), session="a").reply(request("elicitation/create"), end=False)
    wire.http(result(action="accept"), session="a").reply(status=202)
    assert await outcomes(settings) == [("ask", "pending"), ("elicitation/create", "ok")]
    stream.from_server(error(), end=True)
    outer, inner = await record.calls(settings)
    assert (outer.status, inner.parent_id, inner.direction) == ("rpc_error", outer.id, "s2c")


async def test_ids_pair_by_type_and_only_then_loosely(wire, settings):
    pipe = wire.stdio().from_client(call("zero", 0), call("number", 1), call("text", "1"), call("loose", 2))
    pipe.from_server(error("1"), result(0), result(1, isError=True), result("2"), error(None))
    assert await outcomes(settings) == [
        ("zero", "ok"),
        ("number", "tool_error"),
        ("text", "rpc_error"),
        ("loose", "ok"),
    ]
    assert (await record.frames(settings))[-1].call_id is None


@pytest.mark.parametrize(
    ("status", "bodies", "expected", "text"),
    [
        (200, [result(isError=True, content=[{"type": "text", "text": "No such city"}])], "tool_error", "No such city"),
        (400, [error(None, -32600, "Bad")], "rpc_error", "-32600: Bad"),
        (500, [error("server-error")], "rpc_error", "-32603: It failed."),
        (401, [], "http_error", "HTTP 401 Unauthorized"),
        (502, [b"<html>Bad gateway</html>"], "http_error", "HTTP 502 Bad Gateway"),
        (202, [], "unanswered", "The reply ended without an answer."),
        (200, [b"{broken"], "unanswered", "The reply ended without an answer."),
    ],
)
async def test_each_way_to_fail_has_its_own_status(wire, settings, status, bodies, expected, text):
    wire.http(call("weather")).reply(*bodies, status=status)
    (found,) = await record.calls(settings)
    assert (found.status, found.http_status, found.error) == (expected, status, text)
    assert [frame.head for frame in found.frames] == ["POST /mcp", str(status)]


async def test_exchanges_without_a_call_are_kept_and_only_real_failures_listed(wire, settings):
    wire.http(notification("notifications/initialized"), session="a").reply(status=202)
    wire.http(verb="GET", session="a").reply(status=405)
    wire.http(verb="GET").reply(status=401)
    wire.http().reply(error(None, message="Too large."), status=413, verdict="denied")
    assert await outcomes(settings) == [("HTTP GET", "http_error"), ("HTTP POST", "denied")]
    assert [frame.http_status for frame in await record.frames(settings, "dir:s2c")] == [202, 405, 401, 413]


async def test_a_batch_is_recorded_member_by_member(wire, settings):
    wire.http([call("a", 1), notification("note"), 7, call("b", 2), call("c", 3)]).reply([error(2), result(1)])
    assert await outcomes(settings) == [("a", "ok"), ("b", "rpc_error"), ("c", "unanswered")]
    assert [frame.kind for frame in await record.frames(settings, "dir:c2s")] == [
        "req",
        "notif",
        "invalid",
        "req",
        "req",
    ]


async def test_a_refused_batch_fails_each_of_its_calls(wire, settings):
    wire.http([call("a", 1), call("b", 2)]).reply(error(None, message="No."), status=403, verdict="denied")
    assert [(each.status, each.error) for each in await record.calls(settings)] == [("denied", "No.")] * 2


@pytest.mark.parametrize(
    ("ending", "meta", "session", "expected"),
    [
        ("broken", {}, None, "transport_error"),
        ("client_left", stateless(), None, "cancelled"),
        ("client_left", {}, "a", "unanswered"),
    ],
)
async def test_a_lost_stream_ends_its_call_as_the_era_says(wire, settings, ending, meta, session, expected):
    wire.http(call("a", _meta=meta), session=session).reply(end=False).close(ending)
    assert await outcomes(settings) == [("a", expected)]


async def test_a_cancelled_call_stays_cancelled_when_its_answer_comes_late(wire, settings):
    exchange = wire.http(call("a"), session="a")
    wire.http(notification("notifications/cancelled", requestId=1, reason="Bored."), session="a").reply(status=202)
    exchange.reply(result())
    (found,) = await record.calls(settings)
    assert (found.status, found.error, found.frames[-1].kind) == ("cancelled", "Bored.", "resp")


async def test_a_resumed_stream_finishes_the_call_and_its_repeats_count_once(wire, settings):
    wire.http(call("a"), session="a").reply(request("ping", 5), event_id="e1", end=False).close("broken")
    assert (await record.calls(settings))[0].waiting == "resume"
    resumed = wire.http(verb="GET", session="a", headers={"last-event-id": "e0"}).reply(end=False)
    resumed.from_server(request("ping", 5), event_id="e1").from_server(result(), event_id="e2").from_server(
        result(), event_id="e2"
    )
    first, ping = await record.calls(settings)
    assert (first.status, first.response_bytes, len(ping.frames)) == ("ok", len(json.dumps(result())), 2)


async def test_a_stream_that_is_never_resumed_fails_in_the_end(wire, settings):
    wire.clock -= times.HOUR
    wire.http(call("a"), session="a").reply(b"", event_id="e1", end=False).close("broken", "Reset.")
    assert await outcomes(settings) == [("a", "transport_error")]


async def test_legacy_posts_are_answered_on_their_stream_even_before_the_202(wire, settings):
    wire.clock = times.now()
    stream = wire.http(verb="GET").reply(end=False).join("/messages?id=1")
    early = wire.http(call("early", 1), session="/messages?id=1")
    stream.from_server(result(1))
    early.reply(status=202)
    for name, rpc_id in (("late", 2), ("never", 3)):
        wire.http(call(name, rpc_id), session="/messages?id=1").reply(status=202)
    stream.from_server(result(2)).close("client_left")
    assert await outcomes(settings) == [("early", "ok"), ("late", "ok"), ("never", "unanswered")]
    (session,) = await record.sessions(settings)
    assert (session.transport, session.calls, session.errors, bool(session.ended_at)) == ("sse", 3, 1, True)


@pytest.mark.parametrize("state", [{"requestState": "opaque"}, {}])
async def test_input_rounds_are_one_call(wire, settings, state):
    first = wire.http(call("book", 1, arguments={"a": 1, "b": 2}, _meta=stateless()))
    first.reply(result(1, resultType="input_required", inputRequests={"ok": {"method": "elicitation/create"}}, **state))
    assert [(each.status, each.waiting) for each in await record.calls(settings)] == [("pending", "input")]
    wire.http(call("book", 2, arguments={"b": 2, "a": 1}, inputResponses={"ok": {}}, _meta=stateless(), **state)).reply(
        result(2)
    )
    (found,) = await record.calls(settings)
    assert (found.status, len(found.frames)) == ("ok", 4)


async def test_a_round_that_no_retry_continues_is_not_blamed_on_the_server(wire, settings):
    process = wire.stdio().from_client(call("book", 1, _meta=stateless()))
    process.from_server(result(1, resultType="input_required", requestState="issued"))
    process.from_client(call("book", 2, requestState="changed", _meta=stateless())).from_server(result(2)).close()
    first, second = sorted(await record.calls(settings), key=lambda each: each.id)
    assert (first.status, second.status) == ("unanswered", "ok")
    assert first.error.startswith("The server asked for input")


async def test_a_round_that_could_follow_either_of_two_calls_is_left_unlinked(wire, settings):
    for rpc_id in (1, 2):
        wire.http(call("book", rpc_id, _meta=stateless())).reply(
            result(rpc_id, resultType="input_required", requestState="same")
        )
    wire.http(call("book", 3, requestState="same", _meta=stateless())).reply(result(3))
    assert await outcomes(settings) == [("book", "pending"), ("book", "pending"), ("book", "ok")]


async def test_a_2026_task_is_one_call_that_fails_by_its_inner_result(wire, settings):
    wire.http(call("crunch", _meta=stateless())).reply(result(resultType="task", taskId="t", status="working"))
    wire.http(request("tasks/get", 2, taskId="t", _meta=stateless())).reply(status=503)
    wire.http(request("tasks/get", 3, taskId="t", _meta=stateless())).reply(result(3, taskId="t", status="working"))
    assert [(each.status, each.waiting) for each in await record.calls(settings)] == [("pending", "task")]
    done = result(4, taskId="t", status="completed", result={"isError": True})
    wire.http(request("tasks/get", 4, taskId="t", _meta=stateless())).reply(done)
    assert await outcomes(settings) == [("crunch", "tool_error")]


async def test_a_2025_task_keeps_the_fetching_of_its_result(wire, settings):
    pipe = (
        wire.stdio().from_client(call("crunch", task={})).from_server(result(task={"taskId": "t", "status": "working"}))
    )
    pipe.from_server(notification("notifications/tasks/status", taskId="t", status="completed"))
    pipe.from_client(request("tasks/result", 2, taskId="t")).from_server(result(2, content=[]))
    (found,) = await record.calls(settings)
    assert (found.status, len(found.frames)) == ("ok", 5)


async def test_notifications_on_a_shared_pipe_find_their_calls(wire, settings):
    pipe = wire.stdio().from_client(call("a", 1, _meta={"progressToken": "p"}), request("subscriptions/listen", 2))
    pipe.from_server(notification("notifications/tools/list_changed", _meta={PREFIX + "subscriptionId": 2}))
    pipe.from_server(notification("notifications/progress", progressToken="p", progress=1)).close(
        detail="exited with 3"
    )
    first, listen = await record.calls(settings)
    assert (first.frames[1].method, first.status, first.error) == (
        "notifications/progress",
        "unanswered",
        "exited with 3",
    )
    assert (listen.frames[1].method, listen.status) == ("notifications/tools/list_changed", "cancelled")


async def test_a_trace_is_taken_from_meta_or_the_header(wire, settings):
    wire.http(call("a", _meta={"traceparent": f"00-{'a' * 32}-{'1' * 16}-01"})).reply(result())
    wire.http(call("b"), headers={"traceparent": f"00-{'b' * 32}-{'1' * 16}-01"}).reply(result())
    assert [each.trace_id for each in await record.calls(settings)] == ["a" * 32, "b" * 32]


@pytest.mark.parametrize(
    ("answer", "http_status", "status"),
    [
        (error(code=-32601), 200, "unsupported"),
        (error(None, -32000), 400, "unsupported"),
        (error("server-error", -32600), 400, "unsupported"),
        (error(code=-32022), 400, "unsupported"),
        (b"Not Found", 404, "unsupported"),
        (None, 405, "unsupported"),
        (error(code=-32603), 200, "rpc_error"),
        (error(code=-32020), 400, "rpc_error"),
        (error(code=-32001), 401, "rpc_error"),
        (None, 401, "http_error"),
        (b"Bad gateway", 502, "http_error"),
    ],
)
async def test_a_probe_is_an_error_only_if_it_fails_for_another_cause_than_the_era(
    wire, settings, answer, http_status, status
):
    wire.http(request("server/discover", _meta=stateless())).reply(*filter(None, [answer]), status=http_status)
    assert await outcomes(settings) == [("server/discover", status)]
    errors = int(status != "unsupported")
    assert len(await record.calls(settings, "status:error")) == errors
    assert [each.errors for each in await record.sessions(settings)] == [errors]


async def test_an_ignored_probe_ends_once_initialize_is_answered(wire, settings):
    pipe = wire.stdio().from_client(request("server/discover", 1, _meta=stateless()), request("initialize", 2))
    assert await outcomes(settings) == [("server/discover", "pending"), ("initialize", "pending")]
    pipe.from_server(result(2, protocolVersion="2025-11-25"))
    assert await outcomes(settings) == [("server/discover", "unsupported"), ("initialize", "ok")]


async def test_a_break_after_the_whole_answer_is_shown_with_its_call(wire, settings):
    wire.http(request("ping")).reply(result(), end=False).close("broken", "The server hung up.")
    (found,) = await record.calls(settings)
    assert (found.status, [frame.method for frame in found.frames]) == ("ok", ["ping", "ping", "reply/broken"])


@pytest.mark.parametrize(("status", "counted"), [(500, 12), (404, 12), (307, 12), (202, 0)])
async def test_the_body_of_an_http_error_counts_as_the_response(wire, settings, status, counted):
    wire.http(call("pay")).reply(b"Twelve bytes", status=status, kind="http")
    (found,) = await record.calls(settings)
    assert found.response_bytes == counted
