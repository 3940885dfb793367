import asyncio
import json
import re

import pytest

from mcp_audit.base.settings import state
from mcp_audit.features.session_files import journal, reading
from mcp_audit.record.indexer.backlog import Backlog
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import counters, notifications
from tests.features.session_files.samples import HELLO, READY, TOKEN, WELCOME, call, healthy, over_http, summary, text
from tests.support import record
from tests.support.traffic import Traffic, request, result


def imported(command, *files, **options):
    lines = command("import", "--json", *files, **options).splitlines()
    return [(each["outcome"], *each["sessions"]) for each in map(json.loads, lines)]


def lists(traffic, description):
    tool = {"name": "echo", "description": description, "inputSchema": {"type": "object"}}
    line = traffic.stdio().from_client(HELLO).from_server(WELCOME).from_client(READY)
    return line.from_client(request("tools/list")).from_server(result(tools=[tool]))


def test_an_import_is_marked_redacted_and_sealed(any_settings, author, export, command):
    with Traffic(author) as traffic:
        over_http(traffic)
    file = export()
    file.write_text(
        file.read_text().replace('"done"', f'"{TOKEN}"').replace("\\nmcp-s", f"\\nx-api-key: {TOKEN}\\nmcp-s")
    )
    assert "as s1." in command("import", file)
    assert summary(any_settings)["calls"] == summary(author)["calls"]
    [session] = asyncio.run(record.sessions(any_settings))
    assert (session.imported, session.verified, session.caller) == (True, False, "imported:alice")
    assert all("imported" in command(*words) for words in (["sessions"], ["calls"], ["show", "s1"], ["show", "1"]))
    assert command("calls", "caller:alice") == ""
    stored = b"".join(path.read_bytes() for path in any_settings.home.rglob("*") if path.is_file())
    assert TOKEN not in stored.decode("latin-1") + command("export")
    command("verify")
    command("erase", "--caller", "alice", "--yes")
    assert "alice" not in command("export")


def test_a_session_is_imported_once(author, export, command, tmp_path):
    healthy(author)
    file, resaved = export(), tmp_path / "resaved.jsonl"
    lines = [json.dumps(json.loads(line), sort_keys=True) for line in file.read_text().splitlines()]
    resaved.write_text("\r\n".join(lines), "utf-8-sig")
    assert (imported(command, file, resaved)) == [("imported", "s1"), ("skipped", "s1")]
    assert imported(command, resaved, export(name="same.har")) == [("skipped", "s1")] * 2
    assert imported(command, "-", input=command("export", "session:s1")) == [("skipped", "s1")]
    assert imported(command, file, env={"MCP_AUDIT_HOME": str(author.home)}) == [("skipped", "s1")]


@pytest.mark.parametrize("word", ["done", "secretly", "wipe", "shop"])
def test_an_edited_copy_is_refused(settings, author, export, command, tmp_path, word):
    with Traffic(author) as traffic:
        line = traffic.stdio().from_client(call(1, "wipe")).from_server(text(1))
        line.from_client(call(2)).from_server(text(2, f"secretly {TOKEN}")).close()
    file, edited, joined = export(), tmp_path / "edited.jsonl", tmp_path / "joined.jsonl"
    edited.write_text(file.read_text().replace(word, "other"))
    joined.write_text(file.read_text() + edited.read_text())
    for files in ([file, edited], [joined]):
        assert "Import only one of them" in command("import", *files, code=2)
    assert imported(command, file) == [("imported", "s1")]
    assert "prune --session s1" in command("import", edited, code=2)
    assert summary(settings)["calls"] == summary(author)["calls"]
    command("prune", "--session", "s1", "--yes")
    assert imported(command, edited) == [("imported", "s2")]


def test_sessions_of_one_file_that_ran_in_step_are_both_imported(author, export, command):
    with Traffic(author) as traffic:
        for tool in ("a", "b"):
            traffic.stdio().from_client(call(1, tool)).from_server(text(1)).close()
    file = export("")
    file.write_text(re.sub(r'"at":"[^"]*"', '"at":"2020-01-01T00:00:00Z"', file.read_text()))
    assert imported(command, file) == [("imported", "s1"), ("imported", "s2")]
    assert imported(command, file) == [("skipped", "s1"), ("skipped", "s2")]


def test_a_longer_copy_takes_the_place_of_a_shorter_one(settings, author, export, command):
    with Traffic(author) as traffic:
        line = traffic.stdio().from_client(call(1, "a")).from_server(text(1)).from_client(call(2, "b"))
        short = export(name="short.jsonl")
        line.from_server(text(2))
        answered = export(name="answered.jsonl")
        line.from_client(call(3, "c")).from_server(text(3)).close()
    assert imported(command, short) == [("imported", "s1")]
    assert imported(command, answered) == [("replaced", "s2")]
    assert "would count twice" in command("import", export("tool:b,c", "overlap.jsonl"), code=2)
    assert imported(command, export(), short) == [("replaced", "s3"), ("skipped", "s3")]
    assert imported(command, answered) == [("skipped", "s3")]
    assert summary(settings)["calls"] == summary(author)["calls"]
    command("verify")


def test_one_bad_file_keeps_all_out(author, export, command, tmp_path):
    healthy(author)
    good, bad = export(), tmp_path / "bad.jsonl"
    bad.write_bytes(good.read_bytes()[:-40])
    assert "bad.jsonl, line 9" in command("import", good, bad, code=2)
    bad.write_text(good.read_text().replace('"at":"20', '"at":"21'))
    assert "future" in command("import", good, bad, code=2)
    assert command("export", "kind:*") == ""


def test_an_import_changes_no_baseline_or_metric_and_notifies_nobody(settings, author, export, command):
    def observed():
        async def read():
            async with open_store(settings) as opened:
                topics = ("drift", "finding", "denied", "approval", "recorder")
                events = [await opened.database.read(notifications.events, topic, 0, 10**6) for topic in topics]
                counted = await opened.database.read(counters.read, opened.indexer.node_id)
                return [each.rule for found in events for each in found], counted

        return asyncio.run(read())

    with Traffic(author) as traffic:
        line = lists(traffic, "Forged.").from_server(b"a banner")
        line.from_client(call(2)).from_server(text(2), verdict="denied").close()
    command("import", export())
    assert (observed(), command("baseline", "--json")) == (([], {}), "")
    with Traffic(settings) as traffic:
        lists(traffic, "Real.").from_server(b"a banner").close()
    assert observed()[0] == ["not-a-message"]
    assert "It matches its baseline" in command("baseline", "shop")
    assert "imported" in command("check", "session:s1", "--fail-on", "drift", code=1)


def test_a_session_without_a_message_is_imported_once(author, export, command):
    with Traffic(author) as traffic:
        traffic.stdio().from_server(b"No such module.", kind="stderr").close()
    assert imported(command, export()) + imported(command, export()) == [("imported", "s1"), ("skipped", "s1")]


def test_old_traffic_that_waits_to_be_indexed_does_not_make_the_record_seem_behind(settings, author, export):
    healthy(author)
    captures = reading.parse("file", re.sub(rb'"at":"\d{4}', b'"at":"2000', export().read_bytes()))
    journal.append(settings, captures, "imported", [])
    assert 0 < Backlog(state.journal_folder(settings), {}).lag() < 3600
