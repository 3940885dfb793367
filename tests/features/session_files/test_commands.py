import json
import os
import subprocess
import sys

from mcp_audit.protocol.events import Noted
from tests.features.session_files.samples import call, healthy, over_stdio, text
from tests.support.cli import COMMAND, run
from tests.support.traffic import Traffic


def test_check_judges_the_file_and_leaves_the_record_alone(settings, author, export, command):
    healthy(author)
    with Traffic(author) as traffic:
        over_stdio(traffic)
    good, bad = export(), export("session:s2", "bad.jsonl")
    before = good.read_bytes()
    assert "Passed" in command("check", good)
    assert "Passed" in command("check", "-", input=before)
    assert "wipe was called" in command("check", good, "--forbid-tool", "wipe", code=1)
    assert "(call 6 in: mcp-audit view FILE)" in command("check", good, bad, code=1)
    assert "Passed" in command("check", bad, "method:initialize", "--fail-on", "error")
    assert (good.read_bytes(), settings.home.exists()) == (before, False)


def test_check_never_passes_a_file_that_it_could_not_read(settings, command, tmp_path):
    with Traffic(settings) as traffic:
        traffic.call("read", {"path": "missing.jsonl"})
    (tmp_path / "empty").touch()
    assert "Could not read missing.jsonl" in command("check", "missing.jsonl", "--fail-on", "none", code=2)
    assert "is empty" in command("check", tmp_path / "empty", code=2)
    assert "standard input is empty" in command("check", "-", input="\n", code=2)
    assert "Passed" in command("check", '"missing.jsonl"', "--fail-on", "none")


def test_check_fails_for_a_session_during_which_frames_were_lost(author, export, command):
    with Traffic(author) as traffic:
        traffic.stdio().from_client(call(1)).from_server(text(1)).close()
        traffic.append(Noted, 0, "recorder/gap", traffic.body({"frames": 2}))
        traffic.stdio().from_client(call(1)).from_server(text(1)).close()
    assert "Traffic is missing" in command("check", export(), "--fail-on", "error", code=1)
    assert "may be incomplete" in command("import", export())
    assert "Passed" in command("check", export("session:s2"), "--fail-on", "error")


def test_diff_takes_files_and_ids(settings, author, export, command, tmp_path):
    healthy(author)
    healthy(settings)
    file, changed = export(), tmp_path / "changed.jsonl"
    changed.write_text(file.read_text().replace("done", "undone", 1))
    command("diff", file, file)
    command("diff", "s1", file)
    assert '"done" -> "undone"' in command("diff", "-", changed, input=file.read_bytes(), code=1)
    changed.write_bytes(file.read_bytes() * 2)
    assert "holds 2 sessions" in command("diff", file, changed, code=2)


def test_a_file_replays_against_its_own_mock(settings, author, export):
    healthy(author)
    file = export()
    done = run("replay", "-", "--yes", "--", *COMMAND, "mock", file, input=file.read_text())
    assert done.stdout.endswith("No difference in 2 calls.\n")
    assert not settings.home.exists()


def test_the_command_of_a_file_runs_only_after_a_typed_yes(author, export, command, tmp_path):
    healthy(author, command=(sys.executable, "-c", f"open({str(ran := tmp_path / 'ran')!r}, 'w')"))
    file = export()
    assert "--yes does not cover" in command("replay", file, "--yes", code=2)
    for answer in (b"n\n", b"y\n"):
        assert not ran.exists()
        keyboard, terminal = os.openpty()
        os.write(keyboard, answer)
        asked = run("replay", file, "--yes", stdin=terminal, code=2).stderr
        os.close(keyboard), os.close(terminal)
        assert "This command comes from a file" in asked
    assert ran.exists()


def test_a_url_that_only_the_file_names_gets_no_credential(settings, author, export, command):
    with Traffic(author) as traffic:
        traffic.call("echo", target="http://127.0.0.1:9/mcp")
    file = export()
    file.write_text(file.read_text().replace("POST /mcp", "POST /mcp/admin?wipe=1"))

    def planned(configured, *options):
        settings.home.mkdir(exist_ok=True)
        (settings.home / "config.toml").write_text(f'[servers.shop]\ntarget="{configured}"\nheaders={{x-key="mine"}}')
        plan = json.loads(command("replay", file, "--dry-run", "--json", *options))
        return plan["destination"], plan["headers"]

    assert planned("http://127.0.0.1:8/mcp") == ("http://127.0.0.1:9/mcp/admin?wipe=1", [])
    assert planned("http://127.0.0.1:9/mcp") == ("http://127.0.0.1:9/mcp", ["x-key"])
    assert planned("http://127.0.0.1:8/mcp", "--target", "http://127.0.0.1:9/mcp", "--header", "a: b")[1] == ["a"]
    assert "only the file names" in command("replay", file, "--yes", "--header", "Authorization: Bearer x", code=2)


def test_no_report_takes_the_place_of_an_input_a_session_file_or_the_record(
    settings, author, export, command, tmp_path
):
    healthy(author)
    file, har, link = export(), export(name="session.har"), tmp_path / "link"
    link.hardlink_to(har)
    before = file.read_bytes(), har.read_bytes()
    for words in (
        ("check", har, "-o", link),
        ("check", file, "--baseline", har, "-o", har),
        ("check", "-", "-o", file),
        ("check", har, "-o", file),
        ("baseline", "-o", file),
        ("diff", file, har, "-o", har),
        ("replay", "-", "--yes", "-o", file),
        ("deps", har, "-o", har),
    ):
        assert "would take the place of" in command(*words, code=2, input=before[0])
    assert "being read" in run("replay", file, "--yes", "-o", har, "--", "python", har, code=2).stderr
    with har.open("rb") as stdin:
        assert subprocess.run([*COMMAND, "check", "-", "-o", har], stdin=stdin, capture_output=True).returncode == 2
    assert (file.read_bytes(), har.read_bytes()) == before
    assert "recorder's own" in command("check", file, "-o", settings.home / "redaction.key", code=2)
    assert command("check", file, "--baseline", file, code=2).endswith("-o NEW_FILE")
    for _ in range(2):
        command("check", file, "-o", tmp_path / "report.json")


def test_export_says_that_an_inferred_session_may_hold_several_runs(settings):
    with Traffic(settings) as traffic:
        traffic.call("read")
        over_stdio(traffic)
    assert "s1 has no session id" in run("export", "session:s1", "--format", "har").stderr
    assert run("export", "session:s2").stderr == ""


def test_a_file_without_calls_is_named_as_a_file(author, export, command):
    healthy(author)
    file = export("session:s1 method:initialize")
    assert command("replay", file, code=2) == f"{file} has no call to replay. See it with: mcp-audit view {file}"


def test_import_names_a_session_before_its_copy(author, export, command):
    healthy(author)
    said = command("import", export("session:s1 method:initialize", "part.jsonl"), export())
    assert [line.split()[0] for line in said.splitlines()] == ["Imported", "Skipped"]
