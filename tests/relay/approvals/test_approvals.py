"""Calls that wait for a person, on real sockets and pipes."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from mcp import Client
from mcp.types import CallToolRequest, CallToolRequestParams, CallToolResult

import mcp_audit
from mcp_audit.base.errors import AuditError
from mcp_audit.base.net import free_port
from mcp_audit.base.settings import load, state
from mcp_audit.base.users import local_user
from mcp_audit.features.replay import planning
from mcp_audit.features.replay import running as replaying
from mcp_audit.features.replay.views import Options
from mcp_audit.protocol.approvals import request_digest
from mcp_audit.record.approvals import answers, listing
from mcp_audit.record.opening import open_store
from mcp_audit.relay.http.config import ProxyConfig
from tests.relay.http.test_peers import SDK_SERVER, is_listening, running
from tests.relay.pipeline.test_steps import STDIO_SERVER, reply_as
from tests.support import node
from tests.support.cli import COMMAND, eventually, json_lines, run
from tests.support.upstream import ADMIN_TOKEN, Proxy, Scripted, call, event, http_request, read_until, result

ASK = '[[rules]]\naction = "ask"\nmatch = "tool:delete,get_order"\nreason = "Ask first."\n'
CALLERS = "".join(f'callers.{name}.key = "key-of-{name}"\n' for name in ("alice", "bob"))
CONFIG = f"max_approvals_per_caller = 3\n{CALLERS}{ASK}"
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"


def script(request):
    if request.method == "GET":
        request.stream()
        request.chunk(b"event: endpoint\ndata: /messages?session_id=legacy\n\n")
        return request.wait_for_close()
    if "id" not in request.json:
        return request.reply(b"", 202)
    match request.json["params"]["arguments"].get("form"):
        case "sse":
            request.stream()
            return [request.chunk(chunk) for chunk in (event(result()), b"")]
        case "failure":
            return request.reply(b"<html>", 500, "Content-Type: text/html")
    return request.reply(json.dumps(json.loads(result()), indent=1).encode())


@pytest.fixture(scope="module")
def upstream():
    with Scripted(script) as scripted:
        yield scripted


@pytest.fixture(scope="module")
def shared(upstream, tmp_path_factory):
    home = tmp_path_factory.mktemp("approvals") / "home"
    with Proxy(home, "--target", f"{upstream.url}/mcp", "--workers", 2, config=CONFIG) as started:
        yield started


@pytest.fixture
def proxy(shared, upstream, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_HOME", str(shared.home))
    upstream.requests.clear()
    yield shared
    for left in shared.api("approvals")["items"]:
        answer(shared, left, "deny")


def send(proxy, body, *headers, caller="alice", path="/mcp"):
    return proxy.raw(http_request(path, body, f"Authorization: Bearer key-of-{caller}", *headers))


def empty_reply(sock):
    with sock:
        head = read_until(sock, rb"\r\n\r\n").decode()
    assert "content-length: 0\r\n" in head
    return head


def reply(sock):
    with sock:
        return read_until(sock, rb'(?s)"(result|error)".*\}\s*\}').decode()


def listed(proxy, count=1, waiting=True):
    def found():
        items = proxy.api("approvals")["items"]
        return [item["client_waiting"] for item in items] == [waiting] * count and items

    return eventually(found, 20)


def answer(proxy, approval, action="approve", token=ADMIN_TOKEN):
    url = f"{proxy.admin_url}/api/v1/approvals/{approval['id']}/{action}"
    return httpx.post(url, headers={"authorization": f"Bearer {token}"}, verify=False).status_code


def events(proxy, call_id):
    frames = proxy.api(f"calls/{call_id}")["frames"]
    return {frame["method"]: frame["payload"] for frame in frames if "approval/" in str(frame["method"])}


def sent(upstream):
    return [request for request in upstream.requests if b"tools/call" in request.body]


def test_a_call_waits_for_the_admin_token_and_runs_once(proxy, upstream):
    held = send(proxy, call("delete", path="/a", note=SECRET))
    [approval] = listed(proxy)
    assert (approval["caller"], approval["tool"], approval["reason"]) == ("alice", "delete", "Ask first.")
    assert approval["arguments"]["path"] == "/a" and approval["arguments"]["note"].startswith("[redacted:")
    assert answer(proxy, approval, token="key-of-alice") == 401 and not sent(upstream)
    assert [answer(proxy, approval), answer(proxy, approval), answer(proxy, approval, "deny")] == [200, 404, 404]
    assert "done" in reply(held) and len(sent(upstream)) == 1 and not proxy.holds(SECRET)
    noted = events(proxy, approval["call_id"])
    assert list(noted) == ["approval/requested", "approval/granted", "approval/used"]
    assert list(noted["approval/requested"]) == ["id", "rule", "reason", "expires_at"]
    assert noted["approval/granted"] == {"id": approval["id"], "by": "admin token", "reason": None}

    held = send(proxy, call("delete", path="/a", note=SECRET))
    [again] = listed(proxy)
    assert '"path": "/a"' in run("approvals").stdout
    run("deny", again["id"], "--reason", "Not today.")
    assert "An approver denied this call. Not today." in reply(held) and len(sent(upstream)) == 1
    assert events(proxy, again["call_id"])["approval/refused"]["by"] == local_user()
    assert proxy.api(f"calls/{again['call_id']}")["status"] == "denied"
    run("verify")


def test_an_approval_serves_one_identical_retry_of_the_same_caller(proxy, upstream):
    body = call("delete", path="/b", filler="word " * 30_000)
    with send(proxy, body):
        [first] = listed(proxy)
    listed(proxy, waiting=False)
    with send(proxy, body | {"id": 2}):
        assert [each["id"] for each in listed(proxy)] == [first["id"]] and first["arguments"] == body["params"][
            "arguments"
        ]
    listed(proxy, waiting=False)
    assert answer(proxy, first) == 200
    with send(proxy, body, caller="bob"), send(proxy, call("delete", path="/c")):
        listed(proxy, 2)
        assert not sent(upstream)
        with ExitStack() as retries:
            for _ in range(2):
                retries.enter_context(send(proxy, body))
            listed(proxy, 3)
            assert len(eventually(lambda: sent(upstream))) == 1


@pytest.mark.parametrize(("accept", "status"), [("application/json", " 202 "), ("text/event-stream", " 200 ")])
def test_a_cancelled_call_is_neither_sent_nor_answered(proxy, upstream, accept, status):
    held = send(proxy, call("delete", 7, path=f"/{accept}"), "Mcp-Session-Id: one", f"Accept: {accept}")
    [approval] = listed(proxy)
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
    with send(proxy, cancel, "Mcp-Session-Id: one") as sock:
        read_until(sock, b" 202 ")
    assert answer(proxy, approval) == 200
    assert status in empty_reply(held) and not sent(upstream)
    assert proxy.api(f"calls/{approval['call_id']}")["status"] == "cancelled"


def test_a_call_whose_legacy_stream_ended_is_not_sent(proxy, upstream):
    with proxy.raw(http_request("/mcp", b"", "Authorization: Bearer key-of-alice", method="GET")) as stream:
        read_until(stream, b"session_id=legacy")
        held = send(proxy, call("delete", path="/legacy"), path="/messages?session_id=legacy")
        [approval] = listed(proxy)
    listed(proxy, waiting=False)
    assert answer(proxy, approval) == 200
    assert " 202 " in empty_reply(held) and not sent(upstream)


def test_batches_and_calls_past_the_limit_are_refused(proxy, upstream):
    assert "not in a batch" in reply(send(proxy, [call("read"), call("delete", 2)]))
    for number in range(3):
        with send(proxy, call("delete", number=number)):
            eventually(lambda: proxy.api("pulse")["approvals"] == number + 1)  # noqa: B023
    assert "Too many calls" in reply(send(proxy, call("delete", number=3)))
    with send(proxy, call("delete", number=3), caller="bob"):
        eventually(lambda: proxy.api("pulse")["approvals"] == 4)
    assert not sent(upstream)


def test_the_reply_follows_progress_on_one_stream(proxy):
    held = {}
    for form in ("json", "sse", "failure"):
        body = call("delete", form=form)
        body["params"]["_meta"] = {"progressToken": form}
        held[form] = send(proxy, body, "Accept: application/json, text/event-stream")
    for sock in held.values():
        assert b"text/event-stream" in read_until(sock, b"Waiting for approval. Ask first.")
    for approval in listed(proxy, 3):
        eventually(lambda call_id=approval["call_id"]: "approval/progress" in events(proxy, call_id))
        answer(proxy, approval)
    assert ["done" in reply(held[form]) for form in ("json", "sse")] == [True, True]
    assert "The server answered with HTTP 500." in reply(held["failure"])


def test_an_erased_request_cannot_be_approved(proxy):
    with send(proxy, call("delete", customer="C-0042")):
        listed(proxy)
        run("erase", "C-0042", "--yes")
        [approval] = listed(proxy)
        assert approval["problem"] and answer(proxy, approval) == 400 and not proxy.holds("C-0042")


def test_a_reload_stops_the_held_calls_that_it_forbids(proxy, upstream):
    denied, kept = send(proxy, call("delete", path="/x")), send(proxy, call("get_order"))
    revoked = send(proxy, call("get_order"), caller="bob")
    approvals = listed(proxy, 3)
    deny = '[[rules]]\naction = "deny"\nmatch = "tool:delete"\nreason = "No longer."\n'
    proxy.configure(f'callers.alice.key = "key-of-alice"\napproval_timeout = "200ms"\n{deny}{ASK}')
    run("reload")
    assert [answer(proxy, approval) for approval in approvals] == [200] * 3
    assert "No longer." in reply(denied) and "no longer has access" in reply(revoked) and "done" in reply(kept)
    assert "Nobody approved this call in time." in reply(send(proxy, call("get_order", late=True)))
    late = proxy.calls("status:denied arg.late:true")[0]
    assert events(proxy, late["id"])["approval/refused"]["by"] is None and len(sent(upstream)) == 1
    proxy.configure(CONFIG)
    run("reload")


def test_replicas_share_approvals(tmp_path, upstream, postgres_url):
    upstream.requests.clear()
    flags = "--target", f"{upstream.url}/mcp", "--db", postgres_url
    with Proxy(tmp_path / "a", *flags, config=CONFIG) as one, Proxy(tmp_path / "b", *flags, config=CONFIG) as other:
        held = send(one, call("delete", 7), "Mcp-Session-Id: two")
        [approval] = listed(other)
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
        with send(other, cancel, "Mcp-Session-Id: two") as sock:
            read_until(sock, b" 202 ")
        assert answer(one, approval) == 200
        assert " 202 " in empty_reply(held) and not sent(upstream)
        eventually(lambda: "approval/unused" in events(one, approval["call_id"]))
        retries = [send(each, call("delete", 8)) for each in (one, other)]
        [second] = listed(one)
        assert len(eventually(lambda: sent(upstream))) == 1 and answer(other, second, "deny") == 200
        assert sorted("done" in reply(each) for each in retries) == [False, True]


def test_the_shim_sends_only_what_is_approved_while_its_client_waits(home):
    (state.folder(home) / "config.toml").write_text(ASK)
    command = [*COMMAND, "--", *STDIO_SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shim:
        first = call("delete", 1, text="abc")
        first["params"]["_meta"] = {"progressToken": 1}
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 2}}
        for message in (first, call("delete", 2, text="cancelled"), cancel, call("delete", 3, text="left")):
            print(json.dumps(message), file=shim.stdin, flush=True)
        assert json.loads(shim.stdout.readline())["params"]["message"] == "Waiting for approval. Ask first."
        found = json_lines("approvals", "--json")
        assert [each["client_waiting"] for each in found] == [True, False, True]
        assert "Its client has left." in run("approve", found[1]["id"]).stdout
        run("approve", found[0]["id"])
        replies = (message for message in map(json.loads, shim.stdout) if "id" in message)
        assert next(replies)["result"]["content"][0]["text"] == "cba"
        shim.stdin.close()
        assert [(each["id"], "not sent" in each["error"]["message"]) for each in replies] == [(3, True)]


async def test_the_official_clients_hear_why_they_wait(home):
    ports = {"streamable-http": free_port(), "sse": free_port()}
    config = f"servers.mcp.target = 'http://127.0.0.1:{ports['streamable-http']}/mcp'\n"
    config += f"servers.sse.target = 'http://127.0.0.1:{ports['sse']}/sse'\n{ASK}"
    heard = {mode: [] for mode in ("auto", "legacy")}

    async def python_client(mode):
        async def hear(_progress, _total, message):
            heard[mode].append(message)

        async with Client(f"{proxy.url}/mcp", mode=mode) as client:
            return (await client.call_tool("get_order", {"order": 1234}, progress_callback=hear)).content[0].text

    def approve_once_all_have_heard():
        assert [each.stdout.readline() for each in typescript] == ["Waiting for approval. Ask first.\n"] * 2
        eventually(lambda: all(heard.values()))
        for approval in listed(proxy, 4):
            answer(proxy, approval)

    with ExitStack() as stack:
        for kind, port in ports.items():
            stack.enter_context(running([sys.executable, "-c", SDK_SERVER, kind, str(port)]))
        proxy = stack.enter_context(Proxy(home, config=config))
        eventually(lambda: all(map(is_listening, ports.values())))
        client = node.node(), node.FOLDER / "approval_client.mjs"
        typescript = [
            stack.enter_context(subprocess.Popen([*client, f"{proxy.url}/{name}"], stdout=subprocess.PIPE, text=True))
            for name in ("mcp", "sse")
        ]
        *texts, _ = await asyncio.gather(*map(python_client, heard), asyncio.to_thread(approve_once_all_have_heard))
        assert all("shipped" in text for text in (*texts, *(each.stdout.read() for each in typescript)))


def test_a_callers_key_cannot_be_the_admin_token(home):
    (state.folder(home) / "config.toml").write_text(f'admin_token = "key-of-bob"\n{CALLERS}')
    with pytest.raises(AuditError, match=r"callers\.bob is the admin token"):
        ProxyConfig(load(target="http://127.0.0.1:1/mcp"))


def test_only_spelling_may_differ_between_identical_requests():
    def digest(params):
        return request_digest(b'{"method":"tools/call","params":{%b}}' % params)

    assert digest(b'"a":{"x":1,"y":"b"}') == digest(rb'"_meta":{}, "a":{"y":"\u0062","x":1}')
    values = (b"1", b'"1"', b"true", b"0.1", b'"0.1"', b"0.100000000000000001", b"%d" % 10**30, b"%d" % (10**30 + 1))
    assert len({digest(b'"a":%b' % value) for value in values}) == len(values)


async def approve_next(opened):
    while not (found := await listing.waiting(opened)):
        await asyncio.sleep(0.05)
        await opened.refresh()
    await answers.answer(opened, found[0].id, True, "carol")


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_library_and_a_replay_each_need_an_approval(home, transport):
    (state.folder(home) / "config.toml").write_text(ASK)
    with Scripted(reply_as("sse")) as scripted:
        target = STDIO_SERVER if transport == "stdio" else f"{scripted.url}/mcp"
        async with asyncio.timeout(60), open_store(load()) as opened:
            async with mcp_audit.connect(target, mode="legacy", validate_tool_results=False) as client:
                done, _ = await asyncio.gather(client.call_tool("delete", {"text": "abc"}), approve_next(opened))
            assert done.content[0].text == "cba"
            await opened.catch_up()
            ready = await planning.plan(opened, "s1", Options(), local=True)
            await asyncio.gather(replaying.run(opened, ready), approve_next(opened))
            assert await opened.count_calls("tool:delete status:ok") == 2
            assert await opened.count_frames("method:approval/used") == 2


def test_a_stdio_server_behind_the_proxy_gets_an_approved_call(home):
    with Proxy(home, config=f"servers.mirror.command = {json.dumps(STDIO_SERVER)}\n{ASK}") as proxy:

        async def ask():
            async with Client(f"{proxy.url}/mirror", mode="legacy") as client:
                request = CallToolRequest(params=CallToolRequestParams(name="delete", arguments={"text": "abc"}))
                return await client.session.send_request(request, CallToolResult)

        with ThreadPoolExecutor() as pool:
            done = pool.submit(asyncio.run, ask())
            assert answer(proxy, *listed(proxy)) == 200
            assert done.result(30).content[0].text == "cba"


def test_a_shim_that_records_only_some_calls_cannot_ask(home):
    (state.folder(home) / "config.toml").write_text(ASK)
    assert "cannot be used with an ask rule" in run("stdio", "--filter", "tool:x", "--", *STDIO_SERVER, code=2).stderr
