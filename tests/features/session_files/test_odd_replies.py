"""A file gives each call the status and sizes that it has in the record, however odd its reply was."""

import json

import pytest

from mcp_audit.protocol.events import Body, Replied
from tests.features.session_files.samples import HELLO, WELCOME, summary, text
from tests.support import cli
from tests.support.traffic import Traffic, notification, request, result, stateless

FILES = pytest.mark.parametrize("name", ["session.jsonl", "session.har"])
JSON, STREAM = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
PROGRESS = notification("notifications/progress", progressToken=1, progress=1)
OUTLINE = json.dumps(result()).encode()
CUT = Body(OUTLINE[:20], 2**25, False, True, OUTLINE)
UNFINISHED = Body(OUTLINE, len(OUTLINE), kind="invalid")


def with_bodies(traffic, line, media_type, bodies):
    traffic.append(Replied, line._number, 200, b"200\ncontent-type: " + media_type, bodies, None, True, None)


REPLIES = {
    "a result under 500": ("http_error", lambda _, line: line.reply(text(1), status=500, headers=JSON)),
    "a result under 302": ("http_error", lambda _, line: line.reply(text(1), status=302, headers=STREAM)),
    "OAuth's error": ("http_error", lambda _, line: line.reply({"error": "invalid_token"}, status=401, kind="http")),
    "binary": ("http_error", lambda _, line: line.reply(bytes(range(128, 256)), status=500, kind="http")),
    "another event": ("unanswered", lambda _, line: line.reply(text(1), headers=STREAM, kind="http")),
    "an unfinished event": (
        "unanswered",
        lambda traffic, line: with_bodies(traffic, line, b"text/event-stream", [traffic.body(PROGRESS), UNFINISHED]),
    ),
    "cut JSON": ("ok", lambda traffic, line: with_bodies(traffic, line, b"application/json", [CUT])),
    "a cut event": (
        "ok",
        lambda traffic, line: with_bodies(traffic, line, b"text/event-stream", [traffic.body(PROGRESS), CUT]),
    ),
}


def outcomes(settings):
    listed = cli.run("calls", "--json", "--db", str(settings.home / "audit.db")).stdout.splitlines()
    return {call["tool"]: (call["status"], call["response_bytes"]) for call in map(json.loads, listed)}


@FILES
def test_statuses_and_sizes_are_kept(author, settings, export, command, name):
    with Traffic(author) as traffic:
        for tool, (_, reply) in REPLIES.items():
            reply(traffic, traffic.http(request("tools/call", name=tool, _meta=stateless())))
    command("import", export(name=name))
    recorded = outcomes(author)
    assert {tool: status for tool, (status, _) in recorded.items()} == {tool: each[0] for tool, each in REPLIES.items()}
    assert outcomes(settings) == recorded


@FILES
@pytest.mark.parametrize("is_stateless", [False, True])
def test_a_running_task_is_unanswered_in_a_file(author, settings, export, command, name, is_stateless):
    named = {} if is_stateless else {"session": "abc", "headers": {"mcp-session-id": "abc"}}
    with Traffic(author) as traffic:
        if named:
            traffic.http(HELLO).reply(WELCOME, **named)
        started = result(task={"taskId": "t", "status": "working"})
        traffic.http(request("tools/call", name="slow", _meta={} if named else stateless()), **named).reply(started)
        command("import", export(name=name))
        assert [summary(each)["calls"][-1][2] for each in (author, settings)] == ["pending", "unanswered"]
