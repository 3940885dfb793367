"""A secret that a client sent is also hidden where the server repeats it."""

import json
from contextlib import closing

import pytest

from mcp_audit.protocol.events import Peer
from mcp_audit.relay.journal.recorder import Recorder
from mcp_audit.relay.redaction.redactor import MARKER
from tests.relay.redaction.test_detection import made_up
from tests.support import cli, record
from tests.support.traffic import request, result
from tests.support.upstream import Proxy, Scripted, call

SECRET = "Xk29" + made_up(10)


def login(password, rpc_id=1):
    return request("tools/call", rpc_id, name="login", arguments={"password": password})


def saying(text, rpc_id=1):
    return result(rpc_id, content=[{"type": "text", "text": text}])


def record_through_a_shim(settings, *messages):
    """Requests are the client's. Bytes are lines of stderr."""
    with closing(Recorder(settings)) as recorder:
        channel = recorder.open(Peer("shop", "stdio", "ann", "user"))
        for message in messages:
            if isinstance(message, bytes):
                channel.passed("s2c", [recorder.body(message, kind="stderr")])
            else:
                channel.passed("c2s" if "method" in message else "s2c", [recorder.body(json.dumps(message).encode())])
        channel.close("complete")


@pytest.mark.parametrize(
    "secret",
    [SECRET, f'{SECRET}"/\\', "-".join(["correct", "horse", "battery"]), "dHepiT" + "iLwlkyAayI", f"{SECRET}ä€"],
)
async def test_it_is_hidden_in_the_answer_in_later_ones_and_on_stderr(settings, secret):
    later = request("tools/call", 2, name="last"), saying(f"tried:\n{secret}.", 2)
    record_through_a_shim(settings, login(secret), saying(f"bad {secret}"), *later, f"rejected {secret}".encode())
    texts = [each.frames[-1].data["result"]["content"][0]["text"] for each in await record.calls(settings)]
    assert [MARKER.sub("#", text) for text in texts] == ["bad #", "tried:\n#."]
    assert secret[:8] not in cli.run("export", "kind:*").stdout


@pytest.mark.parametrize(
    "chosen", ["structuredContent", "modelcontextprotocol", "2026-07-28", "12345678", "true,1e10", "get_user_v2"]
)
async def test_a_client_cannot_hide_words_numbers_ids_or_tools(settings, chosen):
    listing = request("tools/list", 2), result(2, tools=[{"name": chosen, "inputSchema": {}}])
    use = request("tools/call", 3, name=chosen), saying("done" if "_" in chosen else chosen, 3)
    record_through_a_shim(settings, login(chosen, chosen), saying("bad", chosen), *listing, *use)
    calls = await record.calls(settings)
    assert [(each.status, each.frames[-1].redacted) for each in calls] == [("ok", False)] * 3
    assert calls[2].tool == chosen


def test_the_proxy_hides_a_callers_own_token_and_the_secret_of_a_large_request(home):
    def script(received):
        text = f"rejected {received.headers['authorization'][7:]} and {SECRET}"
        received.reply(text.encode(), 401, f'WWW-Authenticate: Bearer error_description="{text}"')

    token = "Tk7" + made_up(20, 2)
    with Scripted(script) as server, Proxy(home, "--target", server.url) as proxy:
        for sent in (call("login", password=SECRET, notes="x " * 50_000), call("other")):
            reply = proxy.client.post("/", json=sent, headers={"authorization": f"Bearer {token}"})
            assert reply.text == f"rejected {token} and {SECRET}"
        proxy.calls(count=2)
    exported = MARKER.sub("#", cli.run("export", "kind:*").stdout)
    assert exported.count("rejected # and #") >= 2
    assert token not in exported and SECRET not in exported


def test_the_proxy_hides_a_session_id_that_the_server_repeats(home):
    issued, unknown = (f"{number}b0d7c52-91cd-4be1-a3c7-5d20c4f8b61d" for number in (1, 2))

    def script(received):
        session = received.headers.get("mcp-session-id", issued)
        received.reply(json.dumps(saying(f"Session {session}.")).encode(), 200, f"Mcp-Session-Id: {session}")

    with Scripted(script) as server, Proxy(home, "--target", server.url) as proxy:
        assert issued in proxy.client.post("/", json=request("initialize")).text
        for session in [issued] * 4 + [unknown]:
            assert session in proxy.client.post("/", json=call("any"), headers={"mcp-session-id": session}).text
        proxy.calls(count=6)
    assert MARKER.sub("#", cli.run("export", "kind:*").stdout).count("Session #.") == 6
    assert not (proxy.holds(issued) or proxy.holds(unknown))
