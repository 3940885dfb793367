"""From the third request with one layout on, the proxy relays within the sockets' callbacks, with the same outcome."""

import gzip
import json
import re
import signal
import threading
import time

import pytest

from tests.support.cli import eventually
from tests.support.upstream import JSON, SSE, Proxy, Scripted, answer, call, event, http_request, read_until, result

pytestmark = pytest.mark.own_server

KEY = "".join(["sk-ant-api03-", "Zq8" * 31, "AA"])
PROGRESS = {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}


def warmed_up(proxy, server, *headers, target="/mcp"):
    """A connection whose next request with these headers is relayed inline."""
    script, server.script, sock = server.script, answer, proxy.raw(b"")
    for _ in range(3):
        sock.sendall(http_request(target, call("warm_up"), *headers))
        assert read_until(sock, b"done.*}}").startswith(b"HTTP/1.1 200")
    server.script, server.requests = script, []
    return sock


def in_two_parts(request):
    request.stream()
    time.sleep(0.05)
    request.chunk(event(result()))
    request.chunk(b"")


REPLIES = {
    "json": lambda request: request.reply(result()),
    "events": lambda request: request.reply(event(PROGRESS) + event(result()), 200, SSE),
    "secret": lambda request: request.reply(result(1, KEY), 200, JSON, f"X-Request-Id: {KEY}", "X-Share: 5%s"),
    "session": lambda request: request.reply(result(), 200, JSON, "Mcp-Session-Id: issued-0123456789"),
    "gzip": lambda request: request.reply(gzip.compress(result(), mtime=0), 200, JSON, "Content-Encoding: gzip"),
    "long": lambda request: request.reply(result(1, "word " * 9000)),
    "failure": lambda request: request.reply(b"No.", 503, "Content-Type: text/plain"),
    "closing": lambda request: (request.reply(result(), 200, JSON, "Connection: close"), request.close()),
    "hints": lambda request: (request.head(103, "Link: </a>"), request.reply(result())),
    "stream": in_two_parts,
}


def whole_reply(sock):
    received = read_until(sock, rb"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", received)
    while len(received.partition(b"\r\n\r\n")[2]) < int(length[1]) if length else not received.endswith(b"0\r\n\r\n"):
        more = sock.recv(2**16)
        assert more, received
        received += more
    return received


def heads_and_messages(frames):
    """A head that comes before its body is a frame of its own, and that depends on timing."""
    names = "direction", "kind", "payload", "size", "redacted", "http_status"
    messages = [[frame[name] for name in names] for frame in frames if frame["size"]]
    return [frame["head"] for frame in frames if frame["head"]], messages


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("reply", REPLIES)
def test_a_repeated_call_is_forwarded_and_recorded_like_the_first(proxy, server, tool, reply, apart):
    server.script, received = REPLIES[reply], []
    headers = f"X-Test: {tool} 100%", f"Mcp-Name: {tool}", "Mcp-Param-Key: mirrored", "TE: trailers"
    sent = http_request("/named", call(tool, key=KEY if reply == "secret" else "none"), *headers)
    with proxy.raw(b"") as sock:
        for _ in range(5):
            head, gap, body = sent.partition(b"\r\n\r\n")
            for part in (head + gap, body) if apart else (sent,):
                sock.sendall(part)
                time.sleep(0.005 * apart)
            received.append(whole_reply(sock))
    forwarded = [(each.target, each.headers.multi_items(), each.body) for each in server.requests]
    frames = [proxy.api(f"calls/{each['id']}")["frames"] for each in proxy.calls(f"tool:{tool}", 5)]
    recorded = list(map(heads_and_messages, frames))
    assert (received, forwarded, recorded) == (received[:1] * 5, forwarded[:1] * 5, recorded[:1] * 5)
    assert not proxy.holds(KEY)


def test_each_call_keeps_its_own_varying_values(proxy, server, tool):
    traces = [f"00-{number:032x}-{number:016x}-01" for number in range(1, 6)]
    server.script = lambda request: request.reply(result(), 200, JSON, f"ETag: {request.headers['mcp-name']}")
    with proxy.raw(b"") as sock:
        for number, trace in enumerate(traces):
            body = call(tool, pad="x" * number)
            sock.sendall(http_request("/mcp", body, f"traceparent: {trace}", f"Mcp-Name: n{number}"))
            assert b"etag: n%d\r\n" % number in whole_reply(sock)
    assert [request.headers["traceparent"] for request in server.requests] == traces
    assert [each["trace_id"] for each in proxy.calls(f"tool:{tool}", 5)] == [trace[3:35] for trace in traces]


@pytest.mark.parametrize("length", ["-1", "1x", "1,1", "99999999999999999999999"])
def test_a_known_head_with_a_bad_length_is_refused(proxy, server, length):
    with warmed_up(proxy, server) as sock:
        sock.sendall(http_request("/mcp", b"").replace(b"Length: 0", b"Length: " + length.encode()))
        assert read_until(sock, b"\r\n").startswith(b"HTTP/1.1 400")
    assert server.requests == []


def test_a_length_with_leading_zeros_is_forwarded_without_them(proxy, server):
    with warmed_up(proxy, server) as sock:
        sock.sendall(http_request("/mcp", b"{}").replace(b"Length: 2", b"Length: 002"))
        assert whole_reply(sock).startswith(b"HTTP/1.1 200")
    assert server.requests[0].headers["content-length"] == "2"


def test_a_client_that_leaves_ends_its_call_at_the_server(proxy, server, tool):
    left = threading.Event()
    server.script = lambda request: (request.wait_for_close(), left.set())
    with warmed_up(proxy, server) as sock:
        sock.sendall(http_request("/mcp", call(tool)))
        eventually(lambda: server.requests)
    assert left.wait(20)
    assert proxy.recorded(f"tool:{tool}")["status"] in ("cancelled", "unanswered")


def test_a_server_that_hangs_up_gives_502(proxy, server, tool):
    server.script = lambda request: request.close()
    with warmed_up(proxy, server) as sock:
        sock.sendall(http_request("/mcp", call(tool)))
        assert whole_reply(sock).startswith(b"HTTP/1.1 502")
    assert (len(server.requests), proxy.recorded(f"tool:{tool}")["status"]) == (1, "transport_error")


def test_a_request_that_arrives_during_a_call_is_answered_after_it(proxy, server, tool):
    go_on = threading.Event()
    server.script = lambda request: (go_on.wait(20), answer(request))
    with warmed_up(proxy, server) as sock:
        sock.sendall(http_request("/mcp", call(tool, 1)))
        eventually(lambda: server.requests)
        sock.sendall(http_request("/mcp", call(tool, 2)))
        time.sleep(0.05)
        go_on.set()
        assert re.findall(rb'"id": (\d)', read_until(sock, rb'"id": 2')) == [b"1", b"2"]


def test_a_reload_that_removes_the_caller_ends_its_call_and_refuses_the_next(home):
    with Scripted(lambda request: request.wait_for_close()) as server:
        others = f'target = "{server.url}/mcp"\n[callers.stays]\nkey = "another-key-0123456789"\n'
        bearer = f"Authorization: Bearer {KEY}"
        with Proxy(home, config=f'{others}[callers.leaves]\nkey = "{KEY}"') as proxy:
            with warmed_up(proxy, server, bearer) as sock:
                sock.sendall(http_request("/mcp", call("held"), bearer))
                eventually(lambda: server.requests)
                proxy.configure(others)
                proxy.process.send_signal(signal.SIGHUP)
                assert whole_reply(sock).startswith(b"HTTP/1.1 401")
            with proxy.raw(http_request("/mcp", call("next"), bearer)) as sock:
                assert whole_reply(sock).startswith(b"HTTP/1.1 401")
            assert [request.json["params"]["name"] for request in server.requests] == ["held"]


def test_sigterm_lets_the_call_finish(home):
    with Scripted(lambda request: None) as server, Proxy(home, "--target", f"{server.url}/mcp") as proxy:
        with warmed_up(proxy, server) as idle, warmed_up(proxy, server) as sock:
            sock.sendall(http_request("/mcp", call("slow")))
            eventually(lambda: server.requests)
            proxy.process.terminate()
            assert idle.recv(1) == b""  # The proxy has begun to stop.
            answer(server.requests[0])
            head, _, body = whole_reply(sock).partition(b"\r\n\r\n")
        assert (b"connection: close" in head, json.loads(body)["id"]) == (True, 1)
        assert proxy.process.wait(60) == 0


def test_sigterm_waits_for_the_body_of_a_request_whose_head_has_come(home):
    with Scripted(answer) as server, Proxy(home, "--target", f"{server.url}/mcp") as proxy:
        with warmed_up(proxy, server) as idle, warmed_up(proxy, server) as sock:
            head, gap, body = http_request("/mcp", call("late")).partition(b"\r\n\r\n")
            sock.sendall(head + gap)
            idle.sendall(http_request("/mcp", call("after_the_head")))
            whole_reply(idle)
            proxy.process.terminate()
            assert idle.recv(1) == b""
            sock.sendall(body)
            assert whole_reply(sock).startswith(b"HTTP/1.1 200")
        assert proxy.process.wait(60) == 0
