import json
import queue
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urljoin

import httpx
import psutil
import pytest

from tests.support.cli import eventually
from tests.support.upstream import JSON, SSE, answer, call, event, http_request, read_until, result

PROGRESS = {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}


def test_a_server_may_ask_the_client_in_the_middle_of_a_reply(proxy, server, tool):
    answered = threading.Event()

    def script(request):
        if "result" in request.json:
            answered.set()
            return request.reply(b"", 202)
        request.stream()
        request.chunk(event({"jsonrpc": "2.0", "id": 1, "method": "elicitation/create", "params": {"message": tool}}))
        answered.wait(30)
        request.chunk(event(result()))
        return request.chunk(b"")

    server.script, session = script, {"mcp-session-id": tool}
    with proxy.client.stream("POST", "/mcp", json=call(tool), headers=session) as reply:
        chunks = reply.iter_raw()
        assert b"elicitation/create" in next(chunks)
        proxy.client.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "result": {"action": "accept"}}, headers=session)
        assert b"".join(chunks) == event(result())
    assert reply.headers["x-accel-buffering"] == "no"
    found = proxy.calls(f"session:{proxy.recorded(f'tool:{tool}')['session_id']}", 2)
    assert [(one["method"], one["status"]) for one in found] == [("tools/call", "ok"), ("elicitation/create", "ok")]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_headers_and_keep_alives_arrive_while_the_stream_is_silent(proxy, server, method):
    server.script = lambda request: (request.stream(), request.wait_for_close())
    with proxy.client.stream(method, "/mcp") as reply:
        server.requests[0].chunk(b": ping\n")
        assert next(reply.iter_raw()) == b": ping\n"


def test_a_call_is_pending_while_it_runs(proxy, server, tool):
    server.script = lambda request: request.wait_for_close()
    with proxy.raw(http_request("/mcp", call(tool))):
        eventually(lambda: proxy.items("calls", f"tool:{tool} status:pending"))
    assert proxy.recorded(f"tool:{tool}")["status"] != "pending"


@pytest.mark.parametrize("line_end", [b"\n", b"\r", b"\r\n"])
def test_events_sent_byte_by_byte_give_the_same_frames(proxy, server, tool, line_end):
    body = 'id: 1\ndata:\n\ndata: {"jsonrpc":"2.0","id":1,\ndata: "result":{"text":"é語🚀\u2028"}}\n\n'.encode()
    body = body.replace(b"\n", line_end)
    server.script = lambda it: (it.stream(), [it.chunk(body[at : at + 1]) for at in range(len(body) + 1)])
    assert proxy.client.post("/mcp", json=call(tool)).content == body
    found = proxy.recorded(f"tool:{tool} é語🚀")
    kinds = [frame["kind"] for frame in found["frames"]]
    assert found["status"] == "ok"
    assert kinds in (["req", "http", "resp"], ["req", "resp"])  # The head has no frame if the answer came with it.


def test_a_resumed_stream_answers_the_call_that_was_cut_off(proxy, server, tool):
    def script(request):
        request.stream()
        request.chunk(b"id: p1\ndata:\n\n" if request.method == "POST" else b"id: p2\n" + event(result()))
        request.chunk(b"")

    server.script, session = script, {"mcp-session-id": tool}
    proxy.client.post("/mcp", json=call(tool), headers=session)
    assert result() in proxy.client.get("/mcp", headers={**session, "last-event-id": "p1"}).content
    assert proxy.recorded(f"tool:{tool} status:ok")


@pytest.mark.parametrize("phase", ["before the headers", "in the middle of a body", "on a silent stream"])
def test_the_servers_socket_closes_when_the_client_leaves(proxy, server, tool, phase):
    def script(request):
        if phase == "in the middle of a body":
            request.head(200, JSON, "Content-Length: 1000")
            request.sock.sendall(result()[:20])
        elif phase == "on a silent stream":
            request.stream()
        request.wait_for_close()

    server.script = script
    with proxy.raw(http_request("/mcp", call(tool))) as sock:
        [request] = eventually(lambda: server.requests)
        if phase != "before the headers":
            read_until(sock, b"200 OK")
    eventually(lambda: request.sock not in server.connections, 3)
    assert proxy.recorded(f"tool:{tool}")["status"] in ("cancelled", "unanswered")


@pytest.mark.own_server
def test_a_long_reply_that_breaks_off_needs_no_helper_process(proxy, server, tool):
    def script(request):
        request.head(200, JSON, "Content-Length: 1000000")
        request.sock.sendall(b'{"jsonrpc": "2.0", "id": 1, "result": {"text": "' + b"many words " * 10_000)
        request.close()

    server.script, children = script, psutil.Process(proxy.process.pid).children
    before = set(children())
    with pytest.raises(httpx.TransportError):
        proxy.client.post("/mcp", json=call(tool))
    assert proxy.recorded(f"tool:{tool}")["response_bytes"] > 100_000
    eventually(lambda: before.issuperset(children()), 20)  # The prefilter may be compiled meanwhile.


@pytest.mark.parametrize(("label", "status"), [(JSON, "transport_error"), (SSE, "ok")])
def test_a_break_after_the_whole_answer_fails_a_json_reply_but_not_a_stream(proxy, server, tool, label, status):
    sent = result() if label == JSON else event(result())
    server.script = lambda request: (request.stream(label), request.chunk(sent))
    with proxy.client.stream("POST", "/mcp", json=call(tool)) as reply:
        chunks = reply.iter_raw()
        assert next(chunks) == sent
        server.requests[-1].close()
        with pytest.raises(httpx.TransportError):
            next(chunks)
    assert proxy.recorded(f"tool:{tool} status:{status}")


def test_half_a_request_never_reaches_the_server(proxy, server):
    proxy.raw(http_request("/mcp", call("half"))[:-5]).close()
    proxy.client.post("/mcp", json=call("whole"))
    assert [request.json for request in server.requests] == [call("whole")]


def test_hundreds_of_idle_streams_hold_up_no_call_and_leave_nothing_open(proxy, server):
    server.script = lambda it: (it.stream(), it.wait_for_close()) if it.method == "GET" else answer(it)
    with ExitStack() as stack:
        for sock in [stack.enter_context(proxy.raw(http_request("/mcp", method="GET"))) for _ in range(200)]:
            read_until(sock, b"200 OK")
        assert proxy.client.post("/mcp", json=call("any")).content == result()
    eventually(lambda: not server.connections & {it.sock for it in server.requests if it.method == "GET"})


def test_a_connection_is_used_again_unless_the_server_closed_it(proxy, server):
    for _ in range(2):
        proxy.client.post("/mcp", json=call("any"))
    first, second = server.requests
    assert first.sock is second.sock
    relay = proxy.family()[0]
    before = relay.num_fds()
    first.close()
    eventually(lambda: relay.num_fds() < before)  # Through a tunnel, the close takes a moment to arrive.
    assert proxy.client.post("/mcp", json=call("any")).content == result()


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_sent_call_is_never_repeated(proxy, server, tool, ending):
    proxy.client.post("/mcp", json=call("warm_up"))
    server.script = lambda request: getattr(request, ending)()
    reply = proxy.client.post("/mcp", json=call(tool, "id-7"))
    assert (reply.status_code, reply.json()["id"], len(server.requests)) == (502, "id-7", 2)
    assert f"127.0.0.1:{server.port} did not finish its reply" in reply.json()["error"]["message"]
    assert proxy.recorded(f"tool:{tool}")["status"] == "transport_error"


def test_a_refused_connection_is_named_for_each_member_of_a_batch(proxy, tool):
    reply = proxy.client.post("/down", json=[call(tool, 1), call(tool, 2)])
    assert (reply.status_code, [member["id"] for member in reply.json()]) == (502, [1, 2])
    assert "connection refused. Is the server running?" in reply.json()[0]["error"]["message"]
    assert [found["status"] for found in proxy.calls(f"tool:{tool}", 2)] == ["transport_error"] * 2


def test_a_reply_that_is_not_http_gives_502(proxy, server):
    server.script = lambda request: request.sock.sendall(b"SSH-2.0-OpenSSH\r\n\r\n")
    assert proxy.client.post("/mcp", json=call("any")).status_code == 502


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_a_stream_that_breaks_never_looks_finished(proxy, server, tool, ending):
    seen = threading.Event()
    server.script = lambda it: (it.stream(), it.chunk(event(PROGRESS)), seen.wait(30), getattr(it, ending)())
    with proxy.client.stream("POST", "/mcp", json=call(tool)) as reply, pytest.raises(httpx.TransportError):
        for _ in reply.iter_raw():
            seen.set()
    assert proxy.recorded(f"tool:{tool}")["status"] == "transport_error"


@pytest.mark.own_server
def test_a_broken_stream_resets_an_http_1_0_client(proxy, server):
    server.script = lambda request: (request.stream(), request.wait_for_close())
    with proxy.raw(http_request("/mcp", call("any")).replace(b"1.1", b"1.0")) as sock:
        read_until(sock, b"\r\n\r\n")
        server.requests[0].close()
        with pytest.raises(ConnectionResetError):
            sock.recv(1)


def test_a_read_timeout_applies_where_it_is_set(proxy, server, tool):
    server.script = lambda request: request.wait_for_close()
    reply = proxy.client.post("/impatient", json=call(tool))
    assert (reply.status_code, "read_timeout" in reply.text) == (504, True)


def test_a_slow_reader_holds_the_server_back(proxy, server):
    outcome = queue.Queue()

    def flood(request):
        request.stream()
        request.sock.settimeout(0.5)
        sent = 0
        with suppress(TimeoutError):
            while sent < 2**28:
                request.chunk(b":%b\n\n" % (b"x" * 2**16))
                sent += 2**16
        outcome.put(sent)
        request.close()

    server.script = flood
    with proxy.raw(http_request("/mcp", call("any"))):
        assert outcome.get(timeout=60) < 2**25  # All that fits in the sockets' buffers.


@pytest.mark.parametrize(
    ("asked", "announced", "expected", "posted"),
    [
        ("/mcp", "{server}/messages/?session_id={id}&x=%41", "/messages/?session_id={id}&x=%41", None),
        ("/mcp", "http://internal:9/message?sessionId={id}", "/message?sessionId={id}", None),
        ("/mcp", "/rpc/{id}", "/rpc/{id}", None),
        ("/mcp", "?sessionid={id}", "/mcp?sessionid={id}", None),
        ("/plain", "/messages/?session_id={id}", "/plain/messages/?session_id={id}", "/messages/?session_id={id}"),
        ("/named", "inbox?s={id}", "/named/v1/inbox?s={id}", "/v1/inbox?tenant=a%2Fb&api_key=query-secret-123&s={id}"),
    ],
)
def test_a_legacy_endpoint_leads_to_the_proxy_and_its_posts_join_the_stream(
    proxy, server, tool, asked, announced, expected, posted
):
    announced, expected, posted = (
        text.format(server=server.url, id=tool) for text in (announced, expected, posted or expected)
    )

    def script(request):
        if request.method == "POST":
            server.requests[0].chunk(event(result()))
            return request.reply(b"Accepted", 202, "Content-Type: text/plain")
        request.stream()
        for byte in f": hello\r\n\r\nevent: endpoint\r\ndata: {announced}\r\n\r\n".encode():
            request.chunk(bytes([byte]))
        return request.wait_for_close()

    server.script = script
    with proxy.client.stream("GET", asked) as reply:
        data = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data"))
        endpoint = urljoin(proxy.url + asked, next(data))
        assert endpoint == proxy.url + expected
        assert proxy.client.post(endpoint, json=call(tool)).text == "Accepted"
        assert json.loads(next(data))["id"] == 1
    assert server.requests[1].target == posted
    assert proxy.recorded(f"tool:{tool}")["status"] == "ok"


@pytest.mark.parametrize("label", ["application/json", "text/event-stream"])
@pytest.mark.parametrize("form", [b"%b\n", b"data: %b\n\n"])
def test_each_whole_message_is_forwarded_at_once_and_paired_whatever_the_label(proxy, server, tool, label, form):
    first, seen = form % b'{"jsonrpc":"2.0","method":"notifications/message","params":{"data":NaN}}', threading.Event()

    def script(request):
        request.stream(f"Content-Type: {label}")
        request.chunk(first)
        seen.wait(30)
        request.chunk(form % result())
        request.chunk(b"")

    server.script = script
    with proxy.client.stream("POST", "/mcp", json=call(tool)) as reply:
        chunks = reply.iter_raw()
        assert next(chunks) == first
        [pending] = proxy.items("calls", f"tool:{tool}")
        assert proxy.api(f"calls/{pending['id']}")["frames"][-1]["kind"] == "notif"
        seen.set()
        assert b"".join(chunks) == form % result()
    assert proxy.recorded(f"tool:{tool}")["status"] == "ok"


def test_a_call_with_infinity_is_recorded_with_its_tool_and_as_it_was_sent(proxy, server, tool):
    sent = json.dumps(call(tool, amount=float("inf")))
    server.script = lambda request: request.reply(b'{"jsonrpc":"2.0","id":1,"result":{"content":[],"mean":NaN}}')
    proxy.client.post("/mcp", content=sent, headers={"content-type": "application/json"})
    recorded = proxy.recorded(f"tool:{tool}")
    assert (recorded["status"], recorded["frames"][0]["payload"]) == ("ok", sent)


@pytest.mark.parametrize("charset", ["utf-16le", "utf-16", "utf-32be"])
def test_a_call_in_a_wide_charset_is_recorded_with_its_tool_and_without_its_secret(proxy, server, tool, charset):
    sent = json.dumps(call(tool, password="hunter2" * 2)).encode(charset)
    server.script = lambda request: request.reply(result())
    proxy.client.post("/mcp", content=sent, headers={"content-type": f"application/json; charset={charset}"})
    assert server.requests[0].body == sent
    assert "[redacted:" in proxy.recorded(f"tool:{tool}")["frames"][0]["payload"]["params"]["arguments"]["password"]


@pytest.mark.parametrize("charset", ["utf-16", "utf-16le", "utf-16be", "utf-32", "utf-32le", "utf-32be"])
def test_an_error_page_in_a_wide_charset_is_recorded_without_its_secret(proxy, server, tool, charset):
    page = ("Bad key: ghp" + "_" + "a1B2c3" * 6).encode(charset)
    server.script = lambda request: request.reply(page, status=500)
    assert proxy.client.post("/mcp", json=call(tool)).content == page
    assert proxy.recorded(f"tool:{tool}")["frames"][1]["payload"].startswith("Bad key: [redacted:")


def test_a_call_that_reads_otherwise_in_its_declared_utf_7_is_recorded_as_unreadable(proxy, server, tool):
    sent = json.dumps(call(f"+AGQ-elete_{tool}"))
    proxy.client.post("/mcp", content=sent, headers={"content-type": "application/json; charset=UTF-7"})
    assert proxy.recorded(f'"elete_{tool}"')["frames"][0]["kind"] == "invalid"
