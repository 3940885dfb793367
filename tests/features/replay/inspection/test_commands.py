"""`inspect` and `call`, against the official SDKs and against servers that misbehave."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.inspection import client
from mcp_audit.interfaces.cli.main import cli
from tests.features.checks.scenes import tool
from tests.support import node
from tests.support.cli import run
from tests.support.traffic import result
from tests.support.upstream import Scripted


def command(*arguments, code=0, **options):
    done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)
    assert done.exit_code == code, done.output
    return done


def as_json(name, *arguments, **options):
    return json.loads(command(name, "--json", *arguments, **options).stdout)


def refusal(*arguments):
    with pytest.raises(AuditError) as raised:
        command(*arguments)
    return str(raised.value)


def recorded(query=""):
    calls = map(json.loads, command("calls", "--json", query).stdout.splitlines())
    return [(each["tool"] or each["method"], each["status"]) for each in calls][::-1]


def scripted(**script):
    return "--", sys.executable, "-S", Path(__file__).with_name("scripted.py"), json.dumps(script)


@pytest.fixture(params=["2026-07-28", "2025-11-25", "sse"])
def shop(request):
    """The options that reach the shop, with the revision and the transport that they lead to."""
    if request.param == "sse":
        return [request.getfixturevalue("legacy_build")], "2025-11-25", "sse"
    forced = ["--protocol", request.param] if request.param < "2026" else []
    return [request.getfixturevalue("first_build"), *forced], request.param, "http"


def test_every_era_and_transport_is_listed_called_and_recorded(shop):
    server, revision, transport = shop
    found = as_json("inspect", *server)
    assert (found["server_name"], found["protocol_version"], found["transport"]) == ("shop", revision, transport)
    assert (len(found["tools"]), [each["name"] for each in found["resources"]]) == (8, ["policy"])
    deprecated = {"deprecated-feature"} if transport == "sse" else set()
    assert {each["rule"] for each in found["findings"]} == {"missing-description"} | deprecated
    assert command("call", "stock", "zone=Zürich", "--target", *server).stdout == "Plenty in Zürich.\n"
    answered = command("call", "refund", "order=7", "--answer", "approved=true", "--target", *server)
    assert answered.stdout == "Order 7: refunded.\n"
    assert recorded("method:tools/call") == [("stock", "ok"), ("refund", "ok")]
    command("check")


def test_a_question_without_an_answer_is_cancelled_and_shown(first_build):
    done = command("call", "refund", "order=7", "--target", first_build, code=1)
    assert 'asked "Refund order 7?", and that was cancelled. To answer, add --answer approved=VALUE' in done.stderr


def test_the_typescript_server_is_probed_without_an_error():
    server = "--", *node.package("server-everything", "stdio")
    found = as_json("inspect", *server)
    assert all(found[name] for name in ("tools", "prompts", "resources", "resource_templates", "instructions"))
    assert recorded()[:2] == [("server/discover", "unsupported"), ("initialize", "ok")]
    assert "[image, image/png, 4.0 kB]" in command("call", "get-tiny-image", *server).stdout
    assert recorded("status:error") == []


def test_pages_are_followed_and_sizes_are_exact():
    tools = [tool("a", description="Größe."), tool("b"), tool("a")]
    pages = {"first": {"tools": tools[:1], "nextCursor": ""}, "": {"tools": tools[1:2], "nextCursor": "2"}}
    found = as_json("inspect", *scripted(pages=pages | {"2": {"tools": tools[2:]}}))
    sizes = [len(json.dumps(each, separators=(",", ":"), ensure_ascii=False).encode()) for each in tools]
    assert [(each["definition"], each["bytes"]) for each in found["tools"]] == list(zip(tools, sizes, strict=True))
    assert found["totals"]["tools"]["bytes"] == sum(sizes)
    assert [(each["rule"], each["tool"]) for each in found["findings"] if each["kind"] == "lint"] == [
        ("duplicate-name", "a")
    ]


def test_a_list_that_cannot_be_read_to_its_end_is_an_error():
    def looping(cursor):
        return scripted(pages={key: {"tools": [tool()], "nextCursor": cursor} for key in ("first", cursor)})

    assert "leads back to an earlier page" in refusal("inspect", *looping("again"))
    assert len(as_json("inspect", *looping(""))["tools"]) == 1
    assert "prompts/list is incomplete" in refusal("inspect", *scripted(declares=["tools", "prompts"]))


def test_what_a_server_says_cannot_control_the_terminal():
    hostile = "\x1b]0;title\x07\x9b2J\r\u202e\ud800"
    flawed = tool(hostile, description=hostile, inputSchema={"type": "object", "properties": {hostile: {}}})
    answer = {"result": {"content": [{"type": "text", "text": f"one\ntwo{hostile}"}], "isError": True}}
    server = scripted(pages={"first": {"tools": [flawed, tool("echo")]}}, answer=answer)
    listed, called = command("inspect", *server).output, command("call", "echo", *server, code=1).output
    assert "lint untyped-property" in listed
    assert called.startswith("one\ntwo\\u001b")
    assert not set(hostile).difference("]0;title2J").intersection(listed + called)
    assert as_json("inspect", *server)["tools"][0]["definition"] == flawed


def test_results_and_errors_are_printed_legibly(tmp_path):
    (file := tmp_path / "arguments.json").write_text('{"n": 9007199254740993}', "utf-8-sig")
    done = command("call", "echo", "word=hi", "--arguments", file, *scripted())
    assert done.stdout == '{\n  "n": 9007199254740993,\n  "word": "hi"\n}\n'
    assert "bytes, an estimated" in done.stderr
    failing = scripted(answer={"error": {"code": -32602, "message": "No."}})
    assert "Error -32602: No." in command("call", "echo", *failing, code=1).stderr
    outcome = as_json("call", "echo", *failing, code=1)
    assert (outcome["status"], outcome["result"], outcome["error"]["code"]) == ("rpc_error", None, -32602)


def test_stats_and_show_estimate_the_tokens_of_answers():
    call_id = as_json("call", "echo", "text=" + "word " * 1000, *scripted())["call_id"]
    for found in (as_json("stats", "tool:echo"), as_json("show", call_id)):
        assert found["response_tokens_estimate"] == pytest.approx(found["response_bytes"] / 4, abs=1)
    heading, row, _ = command("stats", "tool:echo").stdout.splitlines()
    assert heading.endswith("EST. TOKENS") and row.endswith(f"{found['response_tokens_estimate']:,}")


def test_a_wrong_call_is_not_sent_unless_checks_are_off():
    assert "no tool 'ecco'. Did you mean 'echo'?" in refusal("call", "ecco", *scripted())
    assert recorded("method:tools/call") == []
    command("call", "ecco", "--no-check", *scripted())
    assert recorded("method:tools/call") == [("ecco", "ok")]


@pytest.mark.parametrize("manner", ["ignore", "exit_on"])
def test_an_older_server_that_cannot_take_the_probe_is_reached(manner, monkeypatch):
    monkeypatch.setattr(client, "_PROBE_SECONDS", 0.3)
    assert as_json("inspect", *scripted(**{manner: "server/discover"}))["protocol_version"] == "2025-11-25"


def test_a_server_that_hangs_or_crashes_is_reported():
    assert "No answer came within 0.5 s" in refusal("call", "echo", "--timeout", "0.5s", *scripted(ignore="tools/call"))
    said = run("call", "echo", *scripted(exit_on="tools/call"), code=2).stderr
    assert "ended before it answered tools/call: exited with 3." in said
    assert "Its stderr ends: Out of luck." in said
    assert recorded("method:tools/call") == [("echo", "cancelled"), ("echo", "unanswered")]


def test_a_tool_that_must_run_as_a_task_is_awaited():
    pages = {"first": {"tools": [tool("slow", execution={"taskSupport": "required"})]}}
    assert command("call", "slow", *scripted(pages=pages)).stdout == "Done at last.\n"


def test_a_configured_server_is_reached_by_name_and_rules_apply(home):
    words = json.dumps(list(map(str, scripted()[1:])))
    home.mkdir(exist_ok=True)
    rule = '[[rules]]\naction = "deny"\nmatch = "tool:echo arg.word:no"'
    (home / "config.toml").write_text(f"[servers.notes]\ncommand = {words}\n{rule}\n")
    assert as_json("inspect", "notes")["server"] == "notes"
    assert as_json("call", "echo", "word=yes", "--target", "notes")["status"] == "ok"
    assert as_json("call", "echo", "word=no", "--target", "notes", code=1)["status"] == "denied"


def test_a_header_reaches_the_server_and_no_file(home):
    token = "tok" + "9f8e7d6c5b4a3210"

    def serve(request):
        if request.headers.get("authorization") != f"Bearer {token}":
            return request.reply(b"", 401)
        answers = {"initialize": {"protocolVersion": "2025-11-25"}, "tools/list": {"tools": [tool(description=token)]}}
        if (method := request.json["method"]) not in answers:
            return request.reply(b"", 400 if "id" in request.json else 202)
        return request.reply(json.dumps(result(request.json["id"], **answers[method])).encode())

    with Scripted(serve) as server:
        assert "HTTP 401" in refusal("inspect", f"{server.url}/mcp")
        assert len(as_json("inspect", f"{server.url}/mcp", "-H", f"Authorization: Bearer {token}")["tools"]) == 1
    assert not [path for path in home.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert "connection refused" in refusal("inspect", f"{server.url}/mcp").lower()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["inspect"], "Name one server"),
        (["call", "echo", "--target", "shop", "--", "server"], "Name one server"),
        (["inspect", "server.py"], "put -- before it"),
        (["inspect", "--", "no-such-program"], "no-such-program"),
        (["inspect", "-H", "A: b", "--", "server"], "takes no --header"),
        (["call", "echo", "word", "--", "server"], "is not NAME=VALUE"),
    ],
)
def test_a_wrong_command_line_names_its_cause(arguments, said):
    assert said in refusal(*arguments)


def test_a_command_without_dashes_and_a_file_with_infinity_are_refused(tmp_path):
    assert "Put -- before a server's command" in run("inspect", "python", "server.py", code=2).stderr
    (file := tmp_path / "arguments.json").write_text('{"n": 1e999}')
    assert "no finite number" in refusal("call", "echo", "--arguments", str(file), *scripted())
