"""The corners of the protocol that ordinary SDK servers seldom reach, with a scripted one."""

import json
import subprocess

import httpx
import pytest

from mcp_audit.features import replay
from mcp_audit.record.opening import open_store
from tests.features.replay.stage import again, mocked
from tests.support.cli import COMMAND, run
from tests.support.traffic import Traffic, notification, request, result, stateless
from tests.support.upstream import JSON, Scripted, event

QUESTION = {"method": "elicitation/create", "params": {"message": "Go on?"}}
YES = {"action": "accept", "content": {}}


def text(words, **more):
    return {"content": [{"type": "text", "text": words}], **more}


def script(*results):
    """Answers each request with the next result."""
    left = list(results)

    def answer(asked):
        if not asked.body or "id" not in asked.json or "method" not in asked.json:
            return asked.reply(b"", 202 if asked.body else 405)
        return asked.reply(json.dumps(result(asked.json["id"], **left.pop(0))).encode())

    return answer


async def test_numbers_are_sent_as_they_were_recorded(any_settings):
    arguments = '{"big":9007199254740993,"one":1.0,"half":"\\ud83d"}'
    asked = json.dumps(request("tools/call", name="sum", arguments="@", _meta=stateless(traceparent="00-1")))
    with Scripted(script(text("ok"))) as server:
        with Traffic(any_settings) as traffic:
            body = asked.replace('"@"', arguments).encode()
            traffic.http(body, target=f"{server.url}/mcp").reply(result(**text("ok")))
        async with open_store(any_settings) as record:
            assert not (await again(record, 1)).differs
    assert arguments.encode() in server.requests[0].body
    assert b"traceparent" not in server.requests[0].body


async def test_task_is_polled_under_its_new_id_and_its_question_answered(settings, record):
    def states(task_id, words):
        task = {"taskId": task_id, "pollIntervalMs": 1}
        return [
            task | {"resultType": "task", "status": "working"},
            task | {"status": "input_required", "inputRequests": {f"key-{task_id}": QUESTION}},
            {},
            task | {"status": "completed", "result": text(words)},
        ]

    meta = {"_meta": stateless()}
    asked = [
        request("tools/call", name="build", **meta),
        request("tasks/get", taskId="old", **meta),
        request("tasks/update", taskId="old", inputResponses={"key-old": YES}, **meta),
        request("tasks/get", taskId="old", **meta),
    ]
    with Scripted(script(*states("new", "built twice"))) as server:
        with Traffic(settings) as traffic:
            for message, state in zip(asked, states("old", "built"), strict=True):
                traffic.http(message, target=f"{server.url}/mcp").reply(result(**state))
        outcome = await again(record, "s1")
    assert [str(change) for change in outcome.calls[0].changes] == [
        '~ result.content[0].text: "built" -> "built twice"'
    ]
    update = server.requests[2]
    assert (update.json["params"]["inputResponses"], update.headers["mcp-name"]) == ({"key-new": YES}, "new")


async def test_question_that_was_never_asked_gets_no_consent(settings, record):
    asking = {"resultType": "input_required", "inputRequests": {"q": QUESTION}, "requestState": "s"}
    with Scripted(script(asking, text("stopped"))) as server:
        with Traffic(settings) as traffic:
            traffic.call("wipe", target=f"{server.url}/mcp")
        outcome = await again(record, 1)
    assert server.requests[1].json["params"]["inputResponses"] == {"q": {"action": "cancel"}}
    assert "holds no answer" in outcome.calls[0].notes[0]


async def test_pages_follow_the_cursors_of_today(settings, record):
    first, second = {"tools": [{"name": "a"}]}, {"tools": [{"name": "b"}]}
    with Scripted(script(first | {"nextCursor": "new"}, second)) as server:
        with Traffic(settings) as traffic:
            target = f"{server.url}/mcp"
            traffic.http(request("tools/list", _meta=stateless()), target=target).reply(
                result(**first, nextCursor="old")
            )
            traffic.http(request("tools/list", cursor="old", _meta=stateless()), target=target).reply(result(**second))
        assert not (await again(record, "s1")).differs
    assert server.requests[1].json["params"]["cursor"] == "new"


async def test_fresh_session_is_resumed_after_a_hang_up_and_then_ended(settings, record):
    def serve(asked):
        message = asked.json if asked.body else {}
        if message.get("method") == "initialize":
            body = json.dumps(result(message["id"], protocolVersion="2025-11-25")).encode()
            asked.reply(body, 200, JSON, "Mcp-Session-Id: fresh")
        elif message.get("method") == "tools/call" or "last-event-id" in asked.headers:
            asked.stream()
            asked.chunk(b"id: e1\ndata:\n\n" if message else event(result(2, **text("late"))))
            asked.chunk(b"")
        else:
            asked.reply(b"", 405 if asked.method == "GET" else 202)

    with Scripted(serve) as server:
        with Traffic(settings) as traffic:
            midway = {"session": "stale", "headers": {"mcp-protocol-version": "2025-11-25"}}
            traffic.http(request("tools/call", name="slow"), target=f"{server.url}/mcp", **midway).reply(
                result(**text("late"))
            )
        assert not (await again(record, 1)).differs
    assert server.requests[0].json["params"]["protocolVersion"] == "2025-11-25"
    assert {each.headers["mcp-session-id"] for each in server.requests[1:]} == {"fresh"}
    assert server.requests[-1].method == "DELETE"


async def test_diff_matches_calls_by_arguments_and_tells_latency_from_noise(settings, record):
    with Traffic(settings) as traffic:
        for tool, arguments, ms in [("get", {"a": 1, "b": 2}, 5), ("get", {"a": 2}, 100), ("gone", {}, 5)]:
            traffic.call(tool, arguments, ms=ms, client="one")
        for tool, arguments, ms in [("fresh", {}, 5), ("get", {"a": 2}, 900), ("get", {"b": 2, "a": 1.0}, 50)]:
            traffic.call(tool, arguments, ms=ms, client="two")
    await record.indexer.catch_up()
    found = await replay.diff(record, "s1", "s2")
    expected = [("get", ["latency"]), ("gone", ["presence"]), ("fresh", ["presence"])]
    assert ([(each.name, each.differs) for each in found.calls], found.same) == (expected, 1)
    said = run("diff", "s1", "s2", code=1).stdout
    assert "~ latency: 100 ms -> 900 ms" in said
    assert "tools/call gone: only in s1" in said
    assert "s1 holds no complete tool list" in said


async def test_incomplete_tool_list_shows_no_removal(settings, record):
    with Traffic(settings) as traffic:
        traffic.http(request("tools/list", _meta=stateless("one"))).reply(result(tools=[{"name": "a"}, {"name": "b"}]))
        traffic.http(request("tools/list", _meta=stateless("two"))).reply(result(tools=[{"name": "a"}], nextCursor=""))
    await record.indexer.catch_up()
    found = await replay.diff(record, "s1", "s2")
    assert (found.tools, found.notes[0]) == ([], "Tools are not compared: s2 holds no complete tool list.")


@pytest.fixture
def counter(settings):
    with Traffic(settings) as traffic:
        for words in ("one", "two"):
            traffic.call("next", {"step": 1}, words)
        traffic.http(request("tools/call", name="hang", _meta=stateless())).close("client_left")


def test_mock_answers_like_calls_in_order_under_live_ids(counter):
    asked = [
        request("tools/call", rpc_id, name="next", arguments={"step": 1.0}) for rpc_id in (0, "a", 9007199254740993)
    ]
    asked += [request("tools/call", 4, name="nxet"), request("tools/call", 5, name="hang"), notification("any")]
    lines = "".join(f"{json.dumps(each)}\n" for each in asked) + "nonsense"
    done = subprocess.run([*COMMAND, "mock", "s1"], input=lines, capture_output=True, encoding="utf-8", check=True)
    *answers, misspelt, hung, unreadable = map(json.loads, done.stdout.splitlines())
    said = [(each["id"], each["result"]["content"][0]["text"]) for each in answers]
    assert said == [(0, "one"), ("a", "two"), (9007199254740993, "two")]
    assert 'call 1: tools/call next {"step":1}' in misspelt["error"]["message"]
    assert "its status is cancelled" in hung["error"]["message"]
    assert unreadable["error"]["code"] == -32700


def test_mock_refuses_foreign_pages_and_starts_over_for_each_client(counter):
    with mocked("s1") as origin, httpx.Client(trust_env=False) as http:
        for client in ("first", "second"):
            asked = request("tools/call", name="next", arguments={"step": 1}, _meta=stateless(client))
            assert http.post(f"{origin}/mcp", json=asked).json()["result"]["content"][0]["text"] == "one"
        for headers in ({"origin": "https://other.example"}, {"host": "other.example"}):
            assert http.post(f"{origin}/mcp", json=asked, headers=headers).status_code == 403
        assert http.post(f"{origin}/mcp", content=b"[").status_code == 400
        assert http.post(f"{origin}/mcp", json=request("prompts/list", _meta=stateless())).status_code == 404


def test_mock_gives_a_finished_task_to_a_client_that_asks_for_one(counter):
    with subprocess.Popen([*COMMAND, "mock", "s1"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as mock:

        def ask(method, **params):  # The TypeScript client repeats `task` in its polls.
            mock.stdin.write(json.dumps(request(method, task={}, **params)).encode() + b"\n")
            return json.loads(mock.stdout.readline())["result"]

        task_id = ask("tools/call", name="next", arguments={"step": 1})["task"]["taskId"]
        assert ask("tasks/get", taskId=task_id)["status"] == "completed"
        assert ask("tasks/result", taskId=task_id)["content"][0]["text"] == "one"
