"""A real SDK session as a regression test: recorded in one state folder, replayed from its file in another."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import mcp_audit
from mcp_audit.features import replay
from tests.features.replay.stage import KEY, again, original
from tests.support.cli import COMMAND, run
from tests.support.traffic import Traffic, error, result
from tests.support.upstream import Scripted

ORDERS = Path(__file__).with_name("orders.py")
SERVER = [sys.executable, str(ORDERS)]
DOCS = Path(__file__).parents[3] / "docs" / "replay.md"


async def place_orders(mode):
    async with mcp_audit.connect(SERVER, name="orders", mode=mode) as client:
        await client.list_tools()
        order = (await client.call_tool("create_order", {"quantity": 1})).structured_content["id"]
        await client.call_tool("create_order", {"quantity": 2})
        await client.call_tool("get_order", {"order_id": order})
        await client.call_tool("get_order", {"order_id": order + 1})
        await client.read_resource(f"order://{order}")
        started = (await client.call_tool("start_report")).content[0].text
        await client.call_tool("poll", {"query": json.dumps({"handle": re.search(r"rep_\w+", started)[0]})})
        token = (await client.call_tool("log_in")).structured_content["access_token"]
        assert (await client.call_tool("whoami", {"access_token": token})).content[0].text == "ada"


def text_in(line):
    return json.loads(line)["payload"]["result"]["content"][0]["text"]


def differing(found):
    return {each.name or each.method for each in found.calls if each.differs}


async def test_issued_values_are_carried_and_real_changes_still_show(record, monkeypatch):
    await place_orders("legacy")
    session = (await original(record, "tool:whoami")).session_id
    monkeypatch.setenv("FIRST_ID", "2")  # The ids of the two runs overlap.
    same = await again(record, session)
    assert ([each.after.status for each in same.calls], differing(same)) == (["ok"] * 10, set())
    sent = [(each.before, each.after) for call in same.calls[3:6] for each in call.carried]
    assert sent == [("1", "2"), ("2", "3"), ("1", "2")]
    assert {each.kind for call in same.calls for each in call.masked} == {"time", "uuid", "issued"}
    assert not (await replay.diff(record, session, same.session_id, latency_ms=None)).differs
    strict = await replay.diff(record, session, same.session_id, replay.Tolerance(strict=True), latency_ms=None)
    assert {"create_order", "get_order", "start_report"} <= differing(strict)

    for name, value in {"DUE": "2031-05-02", "ID_TYPE": "int", "SALT": "-but-once"}.items():
        monkeypatch.setenv(name, value)
    assert differing(await again(record, session, ignore=("id",))) == {"tools/list", "get_order", "log_in"}


async def test_documented_ci_recipe(record, tmp_path):
    await place_orders("auto")
    export, test, accept = re.findall(r"```sh\n(.*)\n```", DOCS.read_text("utf-8"))[:3]
    project, file = tmp_path / "project", tmp_path / "project" / "tests" / "session.jsonl"
    file.parent.mkdir(parents=True)
    shutil.copy(ORDERS, project / "server.py")

    async def shell(line, code, **more):
        words = [sys.executable if word == "python" else word for word in shlex.split(line)[1:]]
        options = {"cwd": project, "env": os.environ | more, "capture_output": True, "text": True, "timeout": 80}
        done = await asyncio.to_thread(subprocess.run, [*COMMAND, *words], **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    await shell(export, 0)
    file.chmod(0o644)
    recorded = file.read_bytes()
    ci = {"MCP_AUDIT_HOME": str(tmp_path / "ci"), "FIRST_ID": "500"}
    said = await shell(test, 0, **ci)
    assert "Masked, and counted as equal" in said
    assert "secret's fingerprint" in said

    ci["TAX"] = "3"
    await shell(test, 1, **ci)
    report = ElementTree.parse(project / "replay.xml").getroot()
    failed = [case.get("name") for case in report.iter("testcase") if case.find("failure") is not None]
    assert failed == ['tools/call get_order {"order_id":1}', 'tools/call get_order {"order_id":2}']
    assert (report.get("tests"), report.get("failures"), file.read_bytes()) == ("10", "2", recorded)

    assert "Wrote 2 new results" in await shell(accept, 0, **ci)
    lines = zip(recorded.splitlines(), file.read_bytes().splitlines(), strict=True)
    changed = [(text_in(old), text_in(new)) for old, new in lines if old != new]
    for old, new in changed:  # Ids and times stay the recording's, so that the diff shows only the change.
        assert new.partition(" Printed")[0] == re.sub(r"(total \d)0", r"\g<1>3", old)
    assert (len(changed), file.stat().st_mode & 0o777) == (2, 0o644)
    await shell(test, 0, **ci | {"FIRST_ID": "77"})


def test_accepting_keeps_the_files_form_and_takes_no_failure_or_secret(settings, tmp_path):
    def serve(asked):
        if asked.json["params"]["name"] == "broken":
            return asked.reply(b"", 500)
        if asked.json["params"]["name"] == "reveals":
            return asked.reply(json.dumps(result(asked.json["id"], content=[{"type": "text", "text": KEY}])).encode())
        return asked.reply(json.dumps(error(asked.json["id"], message=f"No. password={KEY}-9X7")).encode())

    file, report = tmp_path / "session.jsonl", tmp_path / "report.xml"
    with Scripted(serve) as server:
        with Traffic(settings) as traffic:
            for tool in ("refused", "broken"):
                traffic.call(tool, target=server.url)
            traffic.call("reveals", text=traffic.recorder.redactor.text(f"password={KEY}-9X7"), target=server.url)
        recorded = run("export", "session:s1", "--format", "jsonl").stdout
        file.write_bytes(recorded.replace("\n", "\r\n").encode("utf-8-sig"))
        before = file.read_bytes().splitlines(keepends=True)
        said = run("replay", file, "--yes", "--accept", "--target", server.url, code=1).stdout
    assert "Wrote 1 new result" in said
    assert "2 calls could not be accepted" in said
    first, answer, *rest = file.read_bytes().splitlines(keepends=True)
    assert (first, rest) == (before[0].replace(b'"ok"', b'"rpc_error"'), before[2:])
    assert answer.endswith(b"}\r\n")
    assert re.fullmatch(r"No. password=\[redacted:\w+\]", json.loads(answer)["payload"]["error"]["message"])

    run("replay", file, "--yes", "--target", server.url, "-o", report, code=2)
    assert "Could not replay" in ElementTree.parse(report).find(".//error").get("message")


def test_files_that_name_one_key_show_a_changed_secret(settings, tmp_path):
    files = [tmp_path / "old.jsonl", tmp_path / "new.jsonl"]
    with Traffic(settings) as traffic:
        for file in files:
            traffic.call("show", text=json.dumps({"password": KEY + file.name}), client=file.name)
    for session, file in zip(("s1", "s2"), files, strict=True):
        run("export", f"session:{session}", "--format", "jsonl", "-o", file)
    assert "text.password" in run("diff", *files, code=1).stdout

    files[0].write_text(re.sub(r',"fingerprint_check":"\w+"', "", files[0].read_text()))  # As 0.1.0 wrote them.
    files[1].write_text(re.sub(r',"fingerprint_check":"\w+"', "", files[1].read_text()))
    assert "Their values could not be compared" in run("diff", *files).stdout
    assert "Their values could not be compared" in json.loads(run("diff", "--json", *files).stdout)["notes"][-1]


def test_accepting_changes_the_status_in_a_file_that_was_saved_with_spaces(settings, tmp_path):
    file = tmp_path / "session.jsonl"
    with Scripted(lambda asked: asked.reply(json.dumps(error(asked.json["id"])).encode())) as server:
        with Traffic(settings) as traffic:
            traffic.call("refused", target=server.url)
        recorded = run("export", "session:s1", "--format", "jsonl").stdout
        file.write_text("".join(json.dumps(json.loads(line)) + "\n" for line in recorded.splitlines()))
        run("replay", file, "--yes", "--accept", "--target", server.url)
    assert [json.loads(line)["status"] for line in file.read_text().splitlines()] == ["rpc_error"] * 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_does_not_replace_a_session_file_in_any_encoding(settings, tmp_path, encoding):
    with Traffic(settings) as traffic:
        traffic.call("any")
    saved = run("export", "session:s1", "--format", "jsonl").stdout.encode(encoding)
    (file := tmp_path / "other.jsonl").write_bytes(saved)
    run("check", "-o", file, code=2)
    assert file.read_bytes() == saved
