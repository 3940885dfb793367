"""Record a real SDK client with a real server, change the server, and catch it."""

import json
import os
import subprocess

import psutil
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client

import mcp_audit
from mcp_audit.base.errors import AuditError
from mcp_audit.base.net import free_port
from mcp_audit.features import replay
from tests.features.replay.stage import KEY, SHOP, again, answering, listening, mocked, original, shop_around
from tests.support import node
from tests.support.cli import COMMAND, run

each_era = pytest.mark.parametrize("mode", ["auto", "legacy"])


def connect(server, mode="auto", approved=True):
    return mcp_audit.connect(server, name="shop", mode=mode, elicitation_callback=answering(approved))


async def recorded(record, server, mode):
    async with connect(server, mode) as client:
        live = await shop_around(client)
    return (await original(record, "tool:price")).session_id, live


def differing(found):
    return {each.name or each.method: each.differs for each in found.calls if each.differs}


def changes(found, name):
    return [str(change) for each in found.calls if each.name == name for change in each.changes]


@each_era
async def test_http_session_is_the_same_until_the_server_changes(record, first_build, second_build, mode):
    session, _ = await recorded(record, first_build, mode)
    same = await again(record, session)
    assert [each.after.status for each in same.calls] == ["ok"] * 6
    assert not same.differs
    repeated, first = await record.session(same.session_id), await record.session(session)
    assert (repeated.replay_of, repeated.protocol_version) == (session, first.protocol_version)

    changed = await again(record, session, target=second_build)
    assert differing(changed) == {"tools/list": ["result"], "price": ["result"], "count": ["status", "result"]}
    assert "~ result.structuredContent.total: 70 -> 84" in changes(changed, "price")

    found = await replay.diff(record, session, changed.session_id, latency_ms=None)
    tools = {tool.name: tool.kind for tool in found.tools}
    assert tools == {"new_tool": "added", "old_tool": "removed", "price": "changed"}
    assert differing(found) == {"price": ["result"], "count": ["status", "result"]}
    assert not (await replay.diff(record, session, same.session_id, latency_ms=None)).differs


async def test_legacy_sse_session_is_replayed_on_a_fresh_stream(record, legacy_build, second_build):
    session, _ = await recorded(record, legacy_build, "legacy")
    same = await again(record, session)
    assert [each.after.status for each in same.calls] == ["ok"] * 6
    assert not same.differs
    assert (await record.session(same.session_id)).transport == "sse"
    assert "price" in differing(await again(record, session, target=second_build))


@each_era
async def test_stdio_session_runs_in_a_fresh_process_from_the_command_line(record, tmp_path, mode):
    (build := tmp_path / "build").write_text("1")
    session, _ = await recorded(record, [*SHOP, build], mode)
    build.write_text("2")
    done = run("replay", session, "--yes", code=1)
    assert "and answers elicitation/create" in done.stderr
    assert "~ result.structuredContent.total: 70 -> 84" in done.stdout
    assert "same     tools/call refund" in done.stdout
    assert "pricing 7 in build 2" in done.stdout
    assert not [each for each in psutil.process_iter(["cmdline"]) if str(build) in (each.info["cmdline"] or ())]


async def test_edited_argument_also_reaches_its_header(record, first_build):
    await recorded(record, first_build, "auto")
    outcome = await again(record, (await original(record, "tool:stock")).id, set=("zone=Åre",))
    assert '~ result.content[0].text: "Plenty in Zürich." -> "Plenty in Åre."' in changes(outcome, "stock")


async def test_ignored_path_covers_json_inside_text(record, first_build):
    async with connect(first_build) as client:
        await client.call_tool("clock")
    call = await original(record, "tool:clock")
    paths = [change.path for change in (await again(record, call.id, strict=True)).calls[0].changes]
    assert paths == ["result.content[0].text.at", "result.structuredContent.at"]
    assert not (await again(record, call.id, ignore=("at",), strict=True)).differs


@each_era
async def test_call_that_now_hangs_is_cancelled_and_differs(record, first_build, mode):
    async with connect(first_build, mode) as client:
        await client.call_tool("wait", {"seconds": 0})
    outcome = await again(record, (await original(record, "tool:wait")).id, set=("seconds=600",), timeout=1)
    assert (outcome.calls[0].after.status, outcome.calls[0].differs) == ("cancelled", ["status"])


async def test_crash_of_a_command_given_in_place_of_the_url_is_a_difference(record, first_build, tmp_path):
    async with connect(first_build) as client:
        await client.call_tool("wait", {"seconds": 0})
    (build := tmp_path / "build").write_text("1")
    call = await original(record, "tool:wait")
    outcome = await again(record, call.id, set=("seconds=-1",), command=[*SHOP, str(build)])
    assert (outcome.calls[0].after.status, outcome.differs) == ("unanswered", True)
    assert "exited with 3" in outcome.calls[0].after.error


async def test_redirect_to_the_servers_own_path_is_followed(record, first_build):
    session, _ = await recorded(record, first_build, "legacy")
    assert not (await again(record, session, target=f"{first_build}/")).differs


async def test_server_that_is_down_or_does_not_start_is_an_error(record, first_build):
    session, _ = await recorded(record, first_build, "auto")
    with pytest.raises(AuditError, match="connection refused"):
        await again(record, session, target=f"http://127.0.0.1:{free_port()}/mcp")
    with pytest.raises(AuditError, match="HTTP 404"):
        await again(record, session, target=f"{first_build}-elsewhere")
    with pytest.raises(AuditError, match=r"The server exited.*no database"):
        await again(record, session, command=[SHOP[0], "-c", "exit('no database')"])
    with pytest.raises(AuditError, match="Command not found"):
        await again(record, session, command=["no-such-server"])


@each_era
async def test_mock_serves_every_kind_of_client_what_the_server_did(record, first_build, mode):
    async with connect(first_build, mode) as client:
        live = await shop_around(client)
        await client.call_tool("sign_in", {"api_key": KEY})
    session = (await original(record, "tool:price")).session_id
    home = {"MCP_AUDIT_HOME": os.environ["MCP_AUDIT_HOME"]}
    pipes = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "mock", session], env=home)
    with mocked(session) as origin:
        url = f"{origin}/mcp"
        ways = [
            (url, "auto"),
            (url, "legacy"),
            (url, "2026-07-28"),
            (sse_client(f"{origin}/sse"), "legacy"),
            (pipes, mode),
        ]
        for server, speaks in ways:
            async with Client(server, mode=speaks, elicitation_callback=answering(True)) as client:
                assert await shop_around(client) == live
                assert (await client.call_tool("sign_in", {"api_key": KEY})).content[0].text.endswith("21 characters.")
                with pytest.raises(Exception, match=r'nearest recorded is call \d+: tools/call price \{"order":7\}'):
                    await client.call_tool("price", {"order": 8})
        async with Client(url, elicitation_callback=answering(False)) as client:
            with pytest.raises(Exception, match="No recorded call got this answer"):
                await client.call_tool("refund", {"order": 7})


async def sample(_context, _params):
    return types.CreateMessageResult(role="assistant", model="none", content=types.TextContent(text="sampled words"))


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
async def test_typescript_server_gets_its_sampling_answered_from_the_recording(record, transport):
    async def record_and_replay(server):
        async with mcp_audit.connect(server, mode="legacy", sampling_callback=sample) as client:
            await client.call_tool("trigger-sampling-request", {"prompt": "hello"})
            await client.call_tool("get-sum", {"a": 1, "b": 2.5})
        return await again(record, (await original(record, "tool:get-sum")).session_id)

    command, port = node.package("server-everything", transport), free_port()
    if transport == "stdio":
        outcome = await record_and_replay(command)
    else:
        with listening(command, port, env=os.environ | {"PORT": str(port)}) as origin:
            outcome = await record_and_replay(origin + ("/sse" if transport == "sse" else "/mcp"))
    assert not outcome.differs
    sampled = await record.call(outcome.calls[0].after.call_id)
    assert "sampled words" in json.dumps(sampled.frames[-1].data)


async def test_typescript_client_accepts_a_mock_of_the_newer_era(record, first_build):
    session, _ = await recorded(record, first_build, "auto")
    calls = [("price", {"order": 7}), ("stock", {"zone": "Zürich"})]
    words = [node.node(), node.FOLDER / "stdio_client.mjs"]
    said = subprocess.check_output(words, input=json.dumps([[*COMMAND, "mock", session], calls]), encoding="utf-8")
    assert json.loads(said.splitlines()[0])["structuredContent"] == {"order": 7, "total": 70}
