"""How a command ends when its output is lost, or when a signal stops it."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import cli
from tests.support.traffic import Traffic

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and signals")


@pytest.fixture(autouse=True)
def calls(settings):
    with Traffic(settings) as traffic:
        traffic.call("search")
        traffic.call("pay", failed=True)


def in_shell(line, **options):
    command = ["sh", "-c", f'"$@" {line}', "sh", *cli.COMMAND]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, timeout=60, **options)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    ("line", "status"),
    [
        *((line, 141) for line in ("verify", "export", "calls", "tail", "checkpoint", "--help", "verify 2>&1")),
        ("check --fail-on error tool:search", 141),
        ("check --fail-on error", 1),
        ("check --fail-on error --format json 2>&1", 1),
        ("show 99 2>&1", 2),
        ("calls --nothing 2>&1", 2),
    ],
)
def test_a_closed_pipe_neither_hides_a_failure_nor_looks_like_one(line, status):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed_pipe:
        assert in_shell(line, stdout=closed_pipe) == (status, "")


@pytest.mark.parametrize(
    "line",
    [
        *(f"{line} >/dev/full" for line in ("calls", "verify", "checkpoint", "stats", "show 1", "export", "--help")),
        *(f"{line} >&-" for line in ("checkpoint", "calls --json", "verify", "check --fail-on error")),
    ],
)
def test_output_that_cannot_be_written_is_one_error(line):
    status, said = in_shell(line)
    assert status == 2 and said.count("\n") == 1
    assert said.startswith("mcp-audit: Could not write to standard output: ")


@pytest.mark.parametrize(
    ("line", "status"),
    [("show 99 2>/dev/full", 2), ("show 99 2>&-", 2), ("verify 2>&-", 0), ("export -o out.jsonl >&- 2>&- <&-", 0)],
)
def test_a_stream_that_carries_no_result_may_be_missing(line, status, tmp_path):
    assert in_shell(line, cwd=tmp_path, stdout=subprocess.DEVNULL) == (status, "")


@pytest.mark.parametrize("number", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("line", ["export -o out.jsonl", "checkpoint -o heads", "backup copy.db", "check -"])
def test_a_signal_leaves_no_temporary_file(line, number, tmp_path):
    """An audit hook sends the signal just before the first file would be moved into place."""
    program = f"""
import os, signal, sys
from mcp_audit.__main__ import main_as_process
def stop(event, arguments):
    if event == "os.rename" and str(arguments[1]).startswith(os.getcwd()):
        signal.raise_signal(signal.{number})
sys.addaudithook(stop)
main_as_process()
"""
    (folder := tmp_path / "out").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", program, *line.split()],
        input=cli.run("export").stdout.encode(),
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        timeout=60,
    )
    assert done.returncode == -getattr(signal, number)
    assert not list(folder.iterdir())
