"""A file says of a JSON reply that came in parts what its record says."""

import pytest

from tests.features.session_files.samples import HELLO, WELCOME, summary, text
from tests.support.traffic import Traffic, error, notification, request, result, stateless

JSON = {"content-type": "application/json"}
ANSWERS = {"ok": text(1), "tool_error": text(1, isError=True), "rpc_error": error(1)}
FILES = pytest.mark.parametrize("name", ["session.jsonl", "session.har"])


@pytest.fixture
def both(author, export, command, settings):
    """The calls of the record, and of the import of its export."""

    def both(name):
        command("import", export(name=name))
        return [
            [(status, reason, duration) for _, _, status, reason, _, duration in summary(each)["calls"]]
            for each in (author, settings)
        ]

    return both


@FILES
@pytest.mark.parametrize("is_stateless", [False, True])
@pytest.mark.parametrize("indexed_between", [False, True])
def test_each_ending_keeps_its_status_and_duration(author, both, name, is_stateless, indexed_between):
    named = {} if is_stateless else {"session": "abc", "headers": {"mcp-session-id": "abc"}}
    meta = stateless() if is_stateless else {}
    endings = [
        (lambda line, _: line.from_server(end=True), None),
        (lambda line, _: line.close("broken", "The server hung up."), "transport_error"),
        (lambda line, _: line.close("client_left"), "cancelled" if is_stateless else "unanswered"),
        (lambda line, _: line.from_server(b"junk", end=True), "unanswered"),
        (lambda _, cancel: cancel(), "cancelled"),
        (lambda line, cancel: (cancel(), line.from_server(end=True)), "cancelled"),
    ]
    cases = [(end, answer, status or own) for end, status in endings for own, answer in ANSWERS.items()]
    with Traffic(author) as traffic:
        if named:
            traffic.http(HELLO).reply(WELCOME, **named)
        lines = [
            traffic.http(request("tools/call", number, name="echo", _meta=meta), **named).reply(
                answer | {"id": number}, end=False, headers=JSON
            )
            for number, (_, answer, _) in enumerate(cases, 1)
        ]
        if indexed_between:
            summary(author)
        traffic.clock += 500_000
        for number, (line, (end, _, _)) in enumerate(zip(lines, cases, strict=True), 1):
            cancellation = notification("notifications/cancelled", requestId=number, _meta=meta)
            end(line, lambda sent=cancellation: traffic.http(sent, **named).reply(status=202))
    recorded, imported = both(name)
    assert [status for status, _, _ in recorded[-len(cases) :]] == [status for _, _, status in cases]
    assert all(duration > 500 for _, _, duration in recorded[-len(cases) :])
    assert imported == recorded


@FILES
@pytest.mark.parametrize("meta", [{}, stateless()])
def test_a_call_whose_reply_is_still_open_is_not_ok_in_a_file(author, both, name, meta):
    with Traffic(author) as traffic:
        traffic.http(request("tools/call", name="echo", _meta=meta)).reply(text(1), end=False, headers=JSON)
        assert [calls[0][0] for calls in both(name)] == ["pending", "unanswered"]


@FILES
@pytest.mark.parametrize(
    ("state", "is_broken", "status"),
    [("completed", False, "ok"), ("cancelled", False, "cancelled"), (None, True, "transport_error")],
)
def test_only_the_last_reply_of_a_call_can_have_failed(author, both, name, state, is_broken, status):
    asks = {"name": "refund", "arguments": {}, "_meta": stateless()}
    rounds = [
        (request("tools/call", 1, **asks), result(1, resultType="input_required", requestState="a")),
        (
            request("tools/call", 2, requestState="a", **asks),
            result(2, resultType="task", taskId="t", status="working"),
        ),
        (request("tasks/get", 3, taskId="t", _meta=stateless()), result(3, taskId="t", status=state, result={})),
    ]
    with Traffic(author) as traffic:
        for sent, answer in rounds[: 2 if is_broken else 3]:
            line = traffic.http(sent).reply(answer, end=False, headers=JSON)
            summary(author)
            line.close("broken", "It hung up.") if is_broken and sent["id"] == 2 else line.from_server(end=True)
    recorded, imported = both(name)
    assert ([each[0] for each in recorded], imported) == ([status], recorded)
