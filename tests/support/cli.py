"""Runs the real command, as a user would."""

import json
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "mcp_audit"]


def run(*arguments, code=0, **options):
    """Run `mcp-audit` to its end, and check its exit status unless `code` is None."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=120, **options
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def json_lines(*arguments, **options):
    return [json.loads(line) for line in run(*arguments, **options).stdout.split("\n") if line]


def read(command, *arguments, **options):
    """The API objects that `calls`, `sessions`, `show` or `stats` prints."""
    everything = ("--limit", 0) if command in ("calls", "sessions") else ()
    return json_lines(command, "--json", *everything, *arguments, **options)


def eventually(check, seconds=60):
    """The first true value that `check` gives."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found
