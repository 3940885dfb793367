import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings.schema import Log
from mcp_audit.base.settings.values import Bytes
from mcp_audit.features.exports.appender import Appender
from mcp_audit.features.exports.logfile import LogFile
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import cursor
from tests.support.cli import COMMAND, eventually, json_lines, run
from tests.support.traffic import Traffic, request
from tests.support.upstream import Proxy, Scripted, call

SERVER = [sys.executable, str(Path(__file__).parents[2] / "relay" / "stdio" / "scripted.py")]


def frames_only(export):
    """Without the members that make an export a session file."""
    return re.sub(r'(?m)(,"session":{.*?})?(,"format":1)?(,"end":true)?}$', "}", export)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "new" / "folder" / "traffic.jsonl"


def read(*paths):
    return [json.loads(line) for path in paths for line in path.read_bytes().split(b"\n")[:-1]]


async def follow(settings, traffic, log, restarted=False, **options):
    settings, stopping = replace(settings, log=Log(str(log), **options)), asyncio.Event()
    stopping.set()
    async with open_store(settings) as record:
        await LogFile(settings, traffic.recorder.run.partition("-")[0], restarted=restarted).follow(record, stopping)


@pytest.mark.parametrize("format", ["jsonl", "structured"])
async def test_a_log_equals_the_export_of_its_own_launch(any_settings, log, export, format):
    with Traffic(any_settings, server="other") as other, Traffic(any_settings) as traffic:
        for each in (other, traffic):
            each.call("one")
            each.stdio().from_client(request("tools/call", name="unanswered")).close()
    await follow(any_settings, traffic, log, format=format)
    assert log.read_text() == frames_only(await export(any_settings, format, "server:shop")) != ""
    assert sys.platform == "win32" or log.stat().st_mode & 0o777 == 0o600


async def test_a_restart_neither_repeats_nor_overwrites_again(settings, tmp_path):
    (log := tmp_path / "log").write_text("old\n")
    with Traffic(settings) as traffic:
        traffic.call("one")
        await follow(settings, traffic, log, overwrite=True)
        traffic.call("two")
        await follow(settings, traffic, log, restarted=True, overwrite=True)
    assert [frame["tool"] for frame in read(log)] == ["one", "one", "two", "two"]


@pytest.mark.parametrize("written", [0, 2, 4, 8])
def test_an_append_that_was_cut_off_is_finished_by_the_next_writer(settings, log, tmp_path, monkeypatch, written):
    def die(*_):
        os.truncate(log, written)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cursor, "save", die)
        Appender(settings, log).append([(1, b"one\n"), (2, b"two\n")], tmp_path / "dead")
    Appender(settings, log).append([(3, b"other\n")], tmp_path / "alive")
    assert log.read_text() == "one\ntwo\nother\n"
    assert (tmp_path / "dead").read_text() == "2"


async def test_rotation_by_size_keeps_every_line_in_order(settings, log, export):
    with Traffic(settings) as traffic:
        for number in range(20):
            traffic.call("echo", text="x" * (5000 if number == 7 else 10))
    await follow(settings, traffic, log, rotate_size=Bytes(3000))
    files = [*sorted(log.parent.glob("traffic.jsonl.*")), log]
    assert "".join(file.read_text() for file in files) == frames_only(await export(settings, "jsonl"))
    assert [len(read(file)) for file in files if file.stat().st_size > 3000] == [1]


def test_rotation_by_day_names_the_day_and_replaces_nothing(settings, tmp_path):
    (log := tmp_path / "log").write_text("old\n")
    (tmp_path / "log.2020-01-02.0001.gz").touch()
    os.utime(log, (1577966400, 1577966400))
    appender = Appender(replace(settings, log=Log(rotate_daily=True)), log)
    for number in (1, 2):
        appender.append([(number, b"new\n")], tmp_path / "cursor")
    assert (log.read_text(), (tmp_path / "log.2020-01-02.0002").read_text()) == ("new\nnew\n", "old\n")


def test_a_file_that_was_edited_or_moved_goes_on_in_whole_lines(settings, tmp_path):
    (log := tmp_path / "log").write_text("no line break")
    appender = Appender(settings, log)
    appender.append([(1, b"one\n")], tmp_path / "cursor")
    moved = log.rename(tmp_path / "moved")
    appender.append([(2, b"two\n")], tmp_path / "cursor")
    assert (moved.read_text(), log.read_text()) == ("no line break\none\n", "two\n")


def test_an_unusable_log_is_refused_at_once(settings, home, tmp_path):
    (tmp_path / "file").touch()
    cases = {
        Log(str(tmp_path)): "not a regular file",
        Log(str(tmp_path / "file" / "log")): "Could not write the log",
        Log(str(home / "audit.db")): "own database",
        Log("-", rotate_daily=True): "cannot be rotated",
    }
    for log, reason in cases.items():
        with pytest.raises(AuditError, match=reason):
            LogFile(replace(settings, log=log), "launch")


def test_cursors_of_past_launches_are_removed(settings):
    with Traffic(settings) as traffic:
        paths = [cursor.Cursor(settings, name, "log").path for name in ("past", traffic.recorder.run.partition("-")[0])]
        for path in paths:
            cursor.save(path, 1)
            os.utime(path, (0, 0))
        cursor.Cursor(settings, "new", "log")
    assert [path.exists() for path in paths] == [False, True]


def test_shims_share_one_rotated_file(log, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_LOG_ROTATE_SIZE", "10kB")
    command = [*COMMAND, "stdio", "--log-file", log, "--log-format", "jsonrpc", "--", *SERVER]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    shims = {name: subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **quiet) for name in "ab"}
    for name, shim in shims.items():
        with shim.stdin:
            shim.stdin.writelines(json.dumps(call("echo", f"{name}{number}")) + "\n" for number in range(200))
    assert [shim.wait(120) for shim in shims.values()] == [0, 0]
    ids = sorted(message["id"] for message in read(*log.parent.iterdir()))
    assert ids == sorted([f"{name}{number}" for name in "ab" for number in range(200)] * 2)


def test_the_proxy_logs_each_frame_once_though_its_second_process_is_killed(home, tmp_path):
    (log := tmp_path / "log").write_text('"old"\n')
    with Scripted() as server, Proxy(home, "--target", server.url, "--log-file", log, "--log-overwrite") as proxy:
        for number in range(100):
            proxy.client.post("/", json=call("echo", number)).raise_for_status()
            if number == 50:
                eventually(lambda: len(read(log)) > 1)
                (second,) = [
                    each for each in proxy.family() if "mcp_audit.interfaces.background.service" in each.cmdline()
                ]
                second.kill()
    assert [frame["id"] for frame in read(log)] == [frame["id"] for frame in json_lines("export")]
    assert sum(frame["kind"] == "resp" for frame in read(log)) == 100


def test_the_proxy_logs_to_standard_output(home):
    flags = "--log-file", "-", "--log-format", "structured"
    with Scripted() as server, Proxy(home, "--target", server.url, *flags, stdout=subprocess.PIPE) as proxy:
        proxy.client.post("/", json=call("echo"))
        first = proxy.process.stdout.readline()
    events = [json.loads(line) for line in (first, *proxy.process.stdout)]
    assert [event["type"] for event in events] == ["tool_call", "tool_result"]


def test_the_proxy_does_not_start_with_an_unusable_log(tmp_path):
    flags = "--target", "http://127.0.0.1:9", "--listen", "127.0.0.1:0", "--log-file", tmp_path
    assert "not a regular file" in run("http", *flags, code=2).stderr
