import gzip
import json
import threading
import zlib

import brotli
import pytest
import zstandard

from tests.support.upstream import JSON, SSE, call, event, http_request, read_until, result

ENCODERS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstandard.compress}


def test_bytes_pass_unchanged_and_the_call_is_recorded(proxy, server, tool):
    sent = b'{ "jsonrpc":"2.0", "id":9007199254740993,"method":"tools/call","params":{"name":"%b"}}' % tool.encode()
    answer = '{"id":9007199254740993, "jsonrpc":"2.0","result":{"n":1.0,"n":"é語🚀"}}\n'.encode()
    server.script = lambda request: request.reply(answer)
    assert proxy.client.post("/mcp", content=sent).content == answer
    assert [request.body for request in server.requests] == [sent]
    recorded = proxy.recorded(f"tool:{tool}")
    assert (recorded["status"], recorded["http_status"], recorded["server"]) == ("ok", 200, "scripted")
    assert (recorded["request_bytes"], recorded["caller"]) == (len(sent), "127.0.0.1")


def test_headers_are_neither_doubled_nor_merged_and_cookies_are_not_kept(proxy, server):
    ends = ["Date: Tue, 01 Jan 2030 00:00:00 GMT", "Server: theirs", "Set-Cookie: a=1", "Set-Cookie: b=2", JSON]
    server.script = lambda request: request.reply(b"{}", 200, *ends, "Connection: x-hop", "X-Hop: 1", "Keep-Alive: 1")
    sent = ("X-Twice: 1", "X-Twice: 2", "Mcp-Param-Zone: =?base64?w6k=?=", "TE: trailers", "X-Forwarded-For: 10.9.9.9")
    for _ in range(2):
        with proxy.raw(http_request("/mcp", b"{}", *sent, "Connection: x-mine", "X-Mine: 1")) as sock:
            head = read_until(sock, rb"\{\}").decode().lower().split("\r\n")[1:-2]
        assert head == [line.lower() for line in ends] + ["content-length: 2"]
    assert server.requests[1].headers.multi_items() == [
        ("host", f"127.0.0.1:{server.port}"),
        *(("x-twice", "1"), ("x-twice", "2"), ("mcp-param-zone", "=?base64?w6k=?="), ("content-length", "2")),
    ]


@pytest.mark.parametrize(
    ("asked", "forwarded"),
    [
        ("/", "/mcp"),
        ("/mcp/", "/mcp/"),
        ("/mcp/a%2Fb|c?x=%7e+{y}&x", "/mcp/a%2Fb|c?x=%7e+{y}&x"),
        ("/messages/?session_id=1", "/messages/?session_id=1"),
        ("/.well-known/anything", "/.well-known/anything"),
        ("/oauth/authorize", "/oauth/authorize"),
        ("http://localhost/mcp?a=1", "/mcp?a=1"),
        ("/named?x=%41", "/v1/mcp?tenant=a%2Fb&api_key=query-secret-123&x=%41"),
        ("/named/below", "/v1/mcp/below?tenant=a%2Fb&api_key=query-secret-123"),
        ("/named/.well-known/anything", "/.well-known/anything"),
    ],
)
def test_path_and_query_reach_the_server_as_spelt(proxy, server, asked, forwarded):
    with proxy.raw(http_request(asked, call("any"))) as sock:
        assert read_until(sock, b"done").startswith(b"HTTP/1.1 200")
    assert [request.target for request in server.requests] == [forwarded]


@pytest.mark.parametrize(
    "path",
    [
        *("/admin", "/mcpx", "/mcp/../admin", "/mcp/%2e%2e/admin", "/mcp/..%2fadmin", "/mcp/%252e%252e/admin"),
        *("/mcp/..;/admin", "/mcp/..\\admin", "//admin", "/named/../admin", "/admin/messages", "/.well-known/../x"),
    ],
)
def test_other_paths_are_refused(proxy, server, tool, path):
    with proxy.raw(http_request(path, call(tool))) as sock:
        assert read_until(sock, b"pass_paths").startswith(b"HTTP/1.1 404")
    assert not server.requests
    assert proxy.recorded(f"tool:{tool}")["status"] == "denied"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:6274"}, 200),
        ({"origin": "http://[::1]:6274", "host": "[::1]:7000"}, 200),
        ({"origin": "https://APP.example", "host": "MCP.example:443"}, 200),
        ({"origin": "http://app.example"}, 403),
        ({"origin": "http://localhost.other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "other.example"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
        ({"host": "other.example@localhost"}, 400),
        ([("origin", "https://other.example"), ("origin", "http://localhost")], 400),
    ],
)
def test_host_and_origin_must_be_local_or_allowed(proxy, server, headers, status):
    assert proxy.client.post("/mcp", json=call("any"), headers=headers).status_code == status
    origins = [request.headers["origin"] for request in server.requests]
    assert origins == ([headers["origin"]] if status == 200 else [])


@pytest.mark.parametrize(
    ("asked", "location", "expected"),
    [
        ("/mcp", "{server}/mcp/?a=%41#top", "{proxy}/mcp/?a=%41#top"),
        ("/mcp", "http://localhost:{port}/mcp/", "{proxy}/mcp/"),
        ("/mcp", "https://elsewhere.example/mcp", "https://elsewhere.example/mcp"),
        ("/named", "/v1/mcp/?tenant=a%2Fb&api_key=query-secret-123&x=1", "/named/v1/mcp/?x=1"),
    ],
)
def test_redirects_are_not_followed_and_point_at_the_proxy(proxy, server, asked, location, expected):
    names = {"server": server.url, "proxy": proxy.url, "port": server.port}
    server.script = lambda request: request.reply(b"", 307, f"Location: {location.format(**names)}")
    reply = proxy.client.post(asked, json=call("any"))
    assert (reply.status_code, reply.headers["location"], len(server.requests)) == (307, expected.format(**names), 1)


def test_a_path_opens_once_the_server_has_moved_there(proxy, server):
    assert proxy.client.post("/moved", json=call("any")).status_code == 404
    server.script = lambda it: it.reply(result()) if it.target == "/moved" else it.reply(b"", 308, "Location: /moved")
    assert proxy.client.post("/mcp", json=call("any"), follow_redirects=True).content == result()


@pytest.mark.parametrize(("method", "status"), [("POST", 404), ("DELETE", 405), ("GET", 400), ("HEAD", 200)])
def test_unknown_sessions_and_resume_headers_are_the_servers_to_judge(proxy, server, method, status):
    body = b"" if method == "HEAD" else b"theirs"
    server.script = lambda it: it.head(200, "Content-Length: 9") if method == "HEAD" else it.reply(body, status)
    reply = proxy.client.request(method, "/mcp", headers={"mcp-session-id": "never-issued", "last-event-id": "s_7"})
    [got] = server.requests
    assert (reply.status_code, reply.content) == (status, body)
    assert (got.method, got.headers["mcp-session-id"], got.headers["last-event-id"]) == (method, "never-issued", "s_7")


@pytest.mark.parametrize(
    ("status", "content_type", "body", "recorded"),
    [
        (200, JSON, b'{"jsonrpc":"2.0","id":1,"result":{"isError":true,"content":[]}}', "tool_error"),
        (400, JSON, b'{"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"no"}}', "rpc_error"),
        (401, JSON, b"", "http_error"),
        (401, JSON, b'{"error":"invalid_token"}', "http_error"),
        (502, "Content-Type: text/html", b"<h1>Bad gateway</h1>", "http_error"),
    ],
)
def test_each_failure_is_relayed_and_has_its_own_status(proxy, server, tool, status, content_type, body, recorded):
    server.script = lambda request: request.reply(body, status, content_type)
    reply = proxy.client.post("/mcp", json=call(tool))
    assert (reply.status_code, reply.content) == (status, body)
    found = proxy.recorded(f"tool:{tool}")
    assert (found["status"], found["http_status"]) == (recorded, status)


def test_a_batch_passes_whole_and_is_recorded_by_member(proxy, server, tool):
    server.script = lambda request: request.reply(b"[%b,%b]" % (result(2), result(1)))
    assert len(proxy.client.post("/mcp", json=[call(tool, 1), call(tool, 2)]).json()) == 2
    assert [found["status"] for found in proxy.calls(f"tool:{tool}", 2)] == ["ok", "ok"]


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("content_type", [JSON, SSE])
def test_encoded_bytes_pass_and_a_decoded_copy_is_recorded(proxy, server, tool, encoding, content_type):
    plain = result(text=f"unpacked {tool}")
    packed = ENCODERS[encoding](plain if content_type == JSON else event(plain))
    sent = ENCODERS[encoding](json.dumps(call(tool, password="packed-secret")).encode())

    def script(request):
        request.stream(content_type, f"Content-Encoding: {encoding}")
        for chunk in (packed[:9], packed[9:], b""):
            request.chunk(chunk)

    server.script = script
    with proxy.client.stream("POST", "/mcp", content=sent, headers={"content-encoding": encoding}) as reply:
        assert b"".join(reply.iter_raw()) == packed
    assert server.requests[0].body == sent
    found = proxy.recorded(f'tool:{tool} "unpacked {tool}"')
    assert found["status"] == "ok"
    assert "packed-secret" not in json.dumps(found)


def test_a_false_encoding_does_not_hide_a_call(proxy, server, tool):
    proxy.client.post("/mcp", json=call(tool), headers={"content-encoding": "rot13"}).raise_for_status()
    assert proxy.recorded(f"tool:{tool}")["status"] == "ok"


def test_an_undecodable_reply_passes_and_is_left_out_of_the_record(proxy, server, tool):
    server.script = lambda request: request.reply(b"opaque-bytes-1", 200, JSON, "Content-Encoding: novel")
    assert proxy.client.post("/mcp", json=call(tool)).content == b"opaque-bytes-1"
    proxy.recorded(f"tool:{tool}")
    assert not proxy.holds("opaque-bytes-1")


def test_a_request_that_unpacks_past_the_limit_gets_413(proxy, server):
    packed = zstandard.compress(b" " * 2**27)
    assert proxy.client.post("/mcp", content=packed, headers={"content-encoding": "zstd"}).status_code == 413
    assert not server.requests


@pytest.mark.parametrize("declared", [True, False])
def test_a_request_past_64_mib_gets_413_and_is_recorded_as_refused(proxy, server, tool, declared):
    body = json.dumps(call(tool, 7, text="x" * 2**26)).encode()
    reply = proxy.client.post("/mcp", content=body if declared else iter([body]))
    assert (reply.status_code, reply.json()["id"], server.requests) == (413, 7, [])
    assert "max_body" in reply.json()["error"]["message"]
    found = proxy.recorded(f"tool:{tool}")
    assert (found["status"], found["http_status"]) == ("denied", 413)


@pytest.mark.parametrize("waits", [True, False])
def test_a_declared_excess_is_refused_without_waiting_for_the_body(proxy, server, tool, waits):
    start = json.dumps(call(tool, text="x" * 100)).encode()[:-50]
    with proxy.raw(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n" + start) as sock:
        assert not waits or read_until(sock, b"max_body").startswith(b"HTTP/1.1 413")
    assert proxy.recorded(f"tool:{tool}")["status"] == "denied"


def test_a_reply_with_two_lengths_is_never_passed_on_with_the_wrong_one(proxy, server):
    server.script = lambda it: (it.stream(JSON, "Content-Length: 2"), it.chunk(b"{}"), it.chunk(b"  "), it.chunk(b""))
    reply = proxy.client.post("/mcp", json=call("any"))
    assert reply.status_code == 502 or reply.content == b"{}  "


@pytest.mark.own_server
def test_a_chunked_request_reaches_the_server_whole_and_without_its_trailers(proxy, server):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in json.dumps(call("any")).encode())
    head = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with proxy.raw(head + chunks + b"0\r\nX-Late: 1\r\n\r\n" + http_request("/mcp", call("any", 2))) as sock:
        read_until(sock, b'"id": 2')
    assert [(it.json["id"], set(it.headers)) for it in server.requests] == [
        (n, {"host", "content-length"}) for n in (1, 2)
    ]


@pytest.mark.parametrize(("size", "framing"), [(70_000, JSON), (3_000_000, SSE), (20_000_000, JSON)])
def test_large_results_pass_whole_and_still_pair(proxy, server, tool, size, framing):
    answer = result(text="x" * size)
    body = answer if framing == JSON else event(answer)
    server.script = lambda request: request.reply(body, 200, framing)
    assert proxy.client.post("/mcp", json=call(tool, text="y" * (size // 10))).content == body
    [found] = proxy.calls(f"tool:{tool}")
    assert (found["status"], found["response_bytes"]) == ("ok", len(answer))


def test_a_reply_of_unknown_length_is_journalled_before_it_is_whole(proxy, server, tool):
    finish = threading.Event()

    def script(request):
        request.stream(JSON)
        request.chunk(result())
        finish.wait(30)
        request.chunk(b"")

    server.script = script
    with proxy.client.stream("POST", "/mcp", json=call(tool)) as reply:
        chunks = reply.iter_raw()
        assert next(chunks) == result()
        assert proxy.items("frames", f"tool:{tool} kind:resp")
        finish.set()


def test_a_reply_that_ends_with_its_connection_is_complete(proxy, server, tool):
    server.script = lambda it: (it.head(103), it.head(200, JSON), it.sock.sendall(result()), it.close())
    assert proxy.client.post("/mcp", json=call(tool)).content == result()
    assert proxy.recorded(f"tool:{tool}")["status"] == "ok"


def test_secrets_are_forwarded_and_reach_no_file(proxy, server, tool):
    server.script = lambda it: it.reply(result(text="echo upstream-secret-123"), 200, JSON, "Set-Cookie: s=crumb-123")
    headers = {"authorization": "Bearer theirs-123", "mcp-session-id": "session-123", "mcp-param-p": "argument-123"}
    reply = proxy.client.post("/named?token=url-123456", json=call(tool, password="argument-123"), headers=headers)
    proxy.client.cookies.clear()
    [got] = server.requests
    assert got.headers.get_list("authorization") == ["Bearer upstream-secret-123"]
    assert (got.json, b"upstream-secret-123" in reply.content) == (call(tool, password="argument-123"), True)
    assert proxy.recorded(f"tool:{tool}")["caller"].startswith("credential-")
    secrets = ("upstream-secret", "query-secret", "theirs", "session", "argument", "url", "crumb")
    assert [secret for secret in secrets if proxy.holds(f"{secret}-123")] == []
    assert proxy.holds(tool)


@pytest.mark.own_server
def test_an_offer_to_upgrade_is_declined_and_the_body_kept(proxy, server):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    with proxy.raw(http_request("/mcp", call("any"), *offer)) as sock:
        read_until(sock, b"done")
    assert (server.requests[0].json, set(server.requests[0].headers)) == (call("any"), {"host", "content-length"})


def test_a_client_that_waits_to_continue_is_told_to(proxy, server):
    head, _, body = http_request("/mcp", call("any"), "Expect: 100-continue").partition(b"\r\n\r\n")
    with proxy.raw(head + b"\r\n\r\n") as sock:
        read_until(sock, b"100 Continue")
        sock.sendall(body)
        read_until(sock, b"done")
    assert "expect" not in server.requests[0].headers


def test_pipelined_requests_are_answered_in_order(proxy, server):
    with proxy.raw(b"".join(http_request("/mcp", call("any", number)) for number in range(40))) as sock:
        received = read_until(sock, b'"id": 39.*done')
    assert [int(part.split(b",")[0]) for part in received.split(b'"id": ')[1:]] == list(range(40))


@pytest.mark.own_server
def test_an_http_1_0_client_gets_a_stream_without_chunks(proxy, server):
    server.script = lambda it: (it.stream(), it.chunk(event(result())), it.chunk(b""))
    with proxy.raw(http_request("/mcp", call("any")).replace(b"1.1", b"1.0")) as sock:
        assert sock.makefile("rb").read().endswith(b"\r\n\r\n" + event(result()))


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 not HTTP", b"400"),
        (http_request("/mcp", b"0\r\n\r\n", "Transfer-Encoding: chunked"), b"400"),
        (b"POST /mcp HTTP/1.1\r\nX-Endless: " + b"x" * 2**16, b"431"),
    ],
    ids=["garbage", "two lengths", "endless head"],
)
@pytest.mark.own_server
def test_what_is_not_clear_http_is_rejected(proxy, server, sent, status):
    with proxy.raw(sent) as sock:
        assert read_until(sock, b"\r\n").split()[1] == status
    assert not server.requests
