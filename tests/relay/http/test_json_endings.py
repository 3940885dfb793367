"""A JSON reply is the client's answer only once it has ended properly."""

import json
import time

import pytest

from tests.support.cli import eventually
from tests.support.traffic import error, request, stateless
from tests.support.upstream import JSON, call, http_request, read_until, result

ANSWERS = {
    "ok": result(),
    "tool_error": b'{"jsonrpc":"2.0","id":1,"result":{"content":[],"isError":true}}',
    "rpc_error": json.dumps(error()).encode(),
}


def stall_after(server, answer, framing="chunks"):
    if framing == "chunks":
        server.script = lambda it: (it.stream(JSON), it.chunk(answer))
    else:
        server.script = lambda it: (it.head(200, JSON, f"Content-Length: {len(answer) + 9}"), it.sock.sendall(answer))


def send(proxy, message):
    """Gives the client's socket once the answer has come."""
    sock = proxy.raw(http_request("/mcp", message, JSON))
    read_until(sock, rb"\}\}")
    return sock


@pytest.mark.parametrize("framing", ["chunks", "length"])
@pytest.mark.parametrize(("meta", "status"), [({}, "unanswered"), (stateless(), "cancelled")])
def test_a_client_that_leaves_before_the_end_has_no_answer(proxy, server, tool, framing, meta, status):
    stall_after(server, result(), framing)
    send(proxy, request("tools/call", name=tool, _meta=meta)).close()
    found = proxy.recorded(f"tool:{tool}")
    assert (found["status"], found["error"]) == (status, "The client disconnected.")
    assert [frame["method"] for frame in found["frames"][-2:]] == ["tools/call", "call/end"]


@pytest.mark.parametrize("framing", ["chunks", "length"])
@pytest.mark.parametrize("answer", ANSWERS)
def test_a_break_before_the_end_fails_the_call_whatever_the_answer(proxy, server, tool, framing, answer):
    stall_after(server, ANSWERS[answer], framing)
    with send(proxy, call(tool)):
        server.requests[-1].close()
        assert proxy.recorded(f"tool:{tool}")["status"] == "transport_error"


@pytest.mark.parametrize("status", ANSWERS)
def test_a_call_lasts_until_the_last_chunk(proxy, server, tool, status):
    stall_after(server, ANSWERS[status])
    with send(proxy, call(tool)):
        assert [each["status"] for each in eventually(lambda: proxy.items("calls", f"tool:{tool}"))] == ["pending"]
        time.sleep(0.2)
        server.requests[-1].chunk(b"")
        found = proxy.recorded(f"tool:{tool}")
    assert (found["status"], found["duration_ms"] >= 200) == (status, True)


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"junk", "unanswered"),
        (b"\njunk\n", "unanswered"),
        (b'\n{"jsonrpc":', "unanswered"),
        (b"}", "unanswered"),
        (b" \r\n", "ok"),
        (b'\n{"jsonrpc":"2.0","method":"notifications/message"}\n', "ok"),
    ],
)
def test_what_follows_the_answer_counts_however_it_is_timed(proxy, server, tool, rest, status):
    timings = [[result(), rest, b""], [result() + rest, b""]]

    def script(it):
        if not timings:
            return it.reply(result() + rest)
        it.stream(JSON)
        for chunk in timings.pop():
            time.sleep(0.03)
            it.chunk(chunk)
        return None

    server.script = script
    for _ in range(3):
        assert proxy.client.post("/mcp", json=call(tool)).content == result() + rest
    assert [each["status"] for each in proxy.calls(f"tool:{tool}", 3)] == [status] * 3
