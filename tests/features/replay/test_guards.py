"""What a replay must not send, and where it must not send it."""

import json
import os
import subprocess
import sys

import httpx
import pytest
from msgspec.structs import replace
from sqlalchemy import update

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load, state
from mcp_audit.base.settings.rules import AccessRule
from mcp_audit.features import replay
from mcp_audit.interfaces.api.app import create_app
from mcp_audit.protocol.lines import PAYLOAD_LIMIT
from mcp_audit.record.opening import open_store
from mcp_audit.record.store.schema import frames
from tests.features.replay.stage import KEY, again, needs_token, original
from tests.support.cli import COMMAND, eventually, run
from tests.support.traffic import Traffic, error, request, result, stateless
from tests.support.upstream import Proxy, Scripted


@pytest.fixture
def server():
    with Scripted() as scripted:
        yield scripted


@pytest.fixture
def note(settings, server):
    """Records a call to the scripted server."""

    def write(*arguments, **options):
        with Traffic(settings) as traffic:
            traffic.call(*arguments, **{"target": f"{server.url}/mcp"} | options)

    server.script = lambda asked: asked.reply(json.dumps(done(asked.json.get("id"))).encode())
    return write


@pytest.fixture
async def api(settings, record):
    headers = {"authorization": f"Bearer {state.admin_token(settings)}"}
    transport = httpx.ASGITransport(create_app(settings, record))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost/api/v1/", headers=headers) as client:
        yield client


def done(rpc_id):
    return result(rpc_id, resultType="complete", content=[{"type": "text", "text": "done"}], isError=False)


def tool_calls(server):
    return [each for each in server.requests if b"tools/call" in each.body]


def stored(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file() and path.name != "config.toml")


def test_without_a_terminal_or_yes_nothing_is_sent(note, server):
    note("pay", {"amount": 5})
    refused = run("replay", 1, code=2, input="y\n")
    assert f"{server.url}/mcp" in refused.stderr
    assert '{"amount":5}' in refused.stderr
    assert "--yes" in refused.stderr
    assert json.loads(run("replay", 1, "--dry-run", "--json").stdout)["destination"] == f"{server.url}/mcp"
    assert server.requests == []


@pytest.mark.skipif(sys.platform == "win32", reason="Needs a pseudo-terminal.")
@pytest.mark.parametrize(("typed", "code", "sent"), [(b"y\n", 0, 1), (b"\n", 2, 0)])
def test_terminal_is_asked(note, server, typed, code, sent):
    note("pay")
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed)
    assert subprocess.run([*COMMAND, "replay", "1"], stdin=terminal, capture_output=True).returncode == code
    os.close(keyboard)
    os.close(terminal)
    assert len(server.requests) == sent


@pytest.mark.skipif(sys.platform == "win32", reason="Needs a pseudo-terminal.")
def test_terminal_is_asked_for_secrets_and_headers(settings, server):
    import termios

    server.script = needs_token
    with Traffic(settings) as traffic:
        asked = request("tools/call", name="pay", arguments={"password": KEY}, _meta=stateless())
        client = {"target": server.url, "identity": None, "headers": {"authorization": "Bearer the-first-token"}}
        traffic.http(asked, **client).reply(done(1))
    keyboard, terminal = os.openpty()
    options = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([*COMMAND, "replay", "1"], **options) as process:
        said = b""
        for question, typed in [(b"Its value:", b"typed-secret"), (b"leave it out):", b"right"), (b"[y/N]", b"y")]:
            while question not in said:
                said += process.stderr.read1() or pytest.fail(said.decode())
            eventually(lambda: typed == b"y" or not termios.tcgetattr(terminal)[3] & termios.ECHO)  # noqa: B023
            os.write(keyboard, typed + b"\n")
        assert process.wait() == 0
    assert b"typed-secret" not in os.read(keyboard, 1000) + said
    os.close(keyboard)
    os.close(terminal)
    assert server.requests[0].json["params"]["arguments"] == {"password": "typed-secret"}


@pytest.mark.parametrize(
    ("some_id", "options", "said"),
    [
        ("99", {}, "There is no call"),
        ("s99", {}, "There is no session"),
        ("s1", {"set": ("a=1",)}, "edits one call"),
        ("1", {"set": ("a",)}, "PATH=VALUE"),
        ("1", {"set": ("amount.x=1",)}, "no place amount.x"),
        ("1", {"set": ("amount:=five",)}, "not JSON"),
        ("1", {"ignore": ("a[",)}, "not a path"),
        ("1", {"target": "ftp://x"}, "not an HTTP URL"),
        ("1", {"secrets": {"0123456789ab": "x"}}, "names no marker"),
        ("1", {"headers": {"x": "a\r\nb: c"}}, "line break"),
        ("1", {"headers": {"x": "[redacted:0123456789ab]"}}, "redaction marker"),
        ("1", {"set": ("amount=[redacted:0123456789ab]",)}, "was redacted"),
        ("1", {"timeout": 0}, "timeout"),
    ],
)
async def test_wrong_call_is_explained_and_sends_nothing(note, server, record, some_id, options, said):
    note("pay", {"amount": 5})
    with pytest.raises(AuditError, match=said):
        await again(record, some_id, **options)
    assert server.requests == []


async def test_marker_is_never_sent_and_its_value_never_stored(note, server, record, home):
    note("sign_in", {"login": {"password": KEY}, "config": json.dumps({"password": KEY})})
    with pytest.raises(AuditError, match=r"arguments\..* of call 1 was redacted.*--secret \w{12}=VALUE, or --set"):
        await again(record, 1)
    assert server.requests == []

    [missing] = (await replay.plan(record, "1")).plan.missing
    ready = await replay.plan(record, "1", replay.Options(secrets={missing.fingerprint: 'new "secret"'}))
    assert "secret" not in ready.plan.steps[0].params
    assert not (await replay.run(record, ready)).differs
    sent = tool_calls(server)[0].json["params"]["arguments"]
    assert sent["login"] == json.loads(sent["config"]) == {"password": 'new "secret"'}

    await again(record, 1, set=("login.password=12345678", "config=another-secret"))
    assert tool_calls(server)[1].json["params"]["arguments"]["login"] == {"password": "12345678"}
    assert b"another-secret" not in stored(home)


async def test_markers_in_the_url_and_the_command_are_missing(settings, server, record):
    with Traffic(settings) as traffic:
        redactor = traffic.recorder.redactor
        traffic.call("pay", target=redactor.text(f"{server.url}/mcp?api_key={KEY}"))
        traffic.stdio(redactor.command(["server", "--token", KEY])).from_client(request("ping")).close()
    with pytest.raises(AuditError, match=r"part of the URL was redacted.*--target"):
        await again(record, 1)
    with pytest.raises(AuditError, match="part of the command was redacted"):
        await again(record, 2)
    assert server.requests == []
    await again(record, 1, secrets={redactor.fingerprint(KEY.encode()): "a&b"})
    assert server.requests[0].target == "/mcp?api_key=a%26b"


async def test_cut_and_erased_requests_are_never_sent(note, server, record):
    note("upload", {"text": "a " * (PAYLOAD_LIMIT // 2)})
    with pytest.raises(AuditError, match="call 1 was cut short"):
        await again(record, 1)
    note("pay")
    await record.indexer.catch_up()
    await record.database.write(
        lambda link: link.execute(update(frames).where(frames.c.call_id == 2).values(payload=None))
    )
    with pytest.raises(AuditError, match="call 2 was erased"):
        await again(record, 2)
    assert server.requests == []


async def test_configured_credentials_go_to_their_own_server_alone(home, server):
    config = f"""
        [servers.shop]
        target = "{server.url}/v1/mcp?api_key=query-secret-123"
        headers = {{ Authorization = "Bearer upstream-secret-123" }}
    """
    with Proxy(home, config=config) as proxy, Scripted() as other:
        headers = {"x-tenant": "acme", "cookie": "id=client-cookie"}
        proxy.client.post("/shop/eu?page=2", json=request("tools/call", name="pay", _meta=stateless()), headers=headers)
        proxy.calls()
        answer = httpx.post(
            f"{proxy.admin_url}/api/v1/replay/1",
            json={"yes": True},
            headers={"authorization": "Bearer admin-token-for-tests"},
            timeout=60,
        )
        assert answer.json()["differs"] is False
        first, second = server.requests
        assert second.target == first.target == "/v1/mcp/eu?api_key=query-secret-123&page=2"
        assert (second.headers["authorization"], second.headers["x-tenant"]) == ("Bearer upstream-secret-123", "acme")
        assert "cookie" not in second.headers

        async with open_store(load()) as record:
            await again(record, 1, target=f"{other.url}/v1/mcp")
            await again(record, 1, target=f"{server.url}/v2/mcp")
            other.script = lambda asked: asked.reply(b"", 307, f"Location: {server.url}/v3/mcp")
            moved = await again(record, 1, target=f"{other.url}/mcp", headers={"authorization": "Bearer mine"})
        assert (moved.calls[0].after.status, len(server.requests)) == ("http_error", 3)
        for sent in (other.requests[0], server.requests[2]):
            assert "secret" not in sent.target
            assert not {"authorization", "x-tenant", "cookie"} & sent.headers.keys()
        assert not proxy.holds("secret-123")


async def test_denied_calls_stay_unsent(settings, note, server, record):
    note("drop")
    with Traffic(settings) as traffic:
        asked = request("tools/call", name="wipe", _meta=stateless())
        traffic.http(asked, target=f"{server.url}/mcp").reply(error(), verdict="denied")
    record.settings = replace(settings, rules=(AccessRule(action="deny", match="tool:drop"),))
    outcome = await again(record, "s1")
    assert [(each.name, each.after.status) for each in outcome.calls] == [("drop", "denied")]
    assert server.requests == []


async def test_challenged_attempt_is_not_sent_beside_its_retry(settings, note, server, record):
    with Traffic(settings) as traffic:
        asked = request("tools/call", name="pay", _meta=stateless())
        traffic.http(asked, target=f"{server.url}/mcp").reply(status=401)
    note("pay")
    note("pay")
    assert not (await again(record, "s1")).differs
    assert len(server.requests) == 2


async def test_edits_keep_types_unless_told(note, server, record):
    note("pay", {"id": "1", "pin": "1", "tags": ["a"]})
    await again(record, 1, set=("id=2", "pin:=2", "tags[1]=b", "limit.most=1.50"))
    assert b'{"id":"2","pin":2,"tags":["a","b"],"limit":{"most":1.50}}' in tool_calls(server)[0].body


async def test_api_runs_no_command_and_takes_no_url(settings, note, server, api, tmp_path):
    note("pay")
    ran = tmp_path / "ran"
    with Traffic(settings) as traffic:
        traffic.stdio([sys.executable, "-c", f"open({str(ran)!r}, 'w')"]).from_client(request("ping")).close()
    for some_id, body, said in [
        (2, {"yes": True}, "mcp-audit replay 2"),
        (2, {"yes": True, "command": ["true"]}, "unknown field"),
        (1, {"yes": True, "target": f"{server.url}/other"}, "name of a configured server"),
        (1, {"yes": True, "headers": {"Host": "other"}}, "Host header"),
        (1, {}, "side effects"),
        (1, {"yes": True, "digest": "stale"}, "since that plan"),
    ]:
        await api.get("calls")
        refused = await api.post(f"replay/{some_id}", json=body)
        assert (refused.status_code, said in refused.json()["detail"]) == (400, True)
    assert (await api.get("replay/9")).status_code == 404
    assert not ran.exists()
    assert server.requests == []


async def test_each_replay_by_the_api_is_a_session_of_its_own(note, api, record):
    note("pay")
    await original(record)
    plan = (await api.get("replay/1")).json()
    order = {"yes": True, "digest": plan["digest"]}
    ids = [(await api.post("replay/1", json=order)).json()["session_id"] for _ in range(2)]
    assert ids == ["s2", "s3"]
    session = (await api.get("sessions/s3")).json()
    assert (session["replay_of"], session["caller"]) == ("1", "admin")
    compared = (await api.get("diff", params={"a": "s2", "b": "s3"})).json()
    assert compared["same"] + len(compared["calls"]) == 1
    assert "/api/v1/replay/{id}" in (await api.get("openapi.json")).json()["paths"]


async def test_recorded_text_cannot_steer_the_terminal(note, record):
    note("pay\x1b[2J", {"memo": "\x9b31m\u202e"}, "\x1b]0;title\x07")
    await original(record)
    ready = await replay.plan(record, "1")
    lines = replay.report.plan_lines(ready.plan) + replay.report.outcome_lines(await replay.run(record, ready))
    assert all(text.isprintable() for text, _ in lines)
    assert any("\\u001b]0;title" in text for text, _ in lines)
