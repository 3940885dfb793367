"""The stdio shim's cost: a round trip to `cat`, start-up and memory. Run: python scripts/bench/stdio.py"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from filelock import FileLock

from mcp_audit.base.settings import load, state

COMMAND = str(Path(sys.executable).with_name("mcp-audit"))
SHIM = [COMMAND, "--", "cat"]
PARAMS = {"name": "echo", "arguments": {"message": "hello, world"}}
LINE = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS}).encode() + b"\n"
LEAST_RELAY = """
import os, subprocess, tempfile, threading
server, journal = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE), tempfile.TemporaryFile()
def copy(source, sink, file=journal.fileno()):
    while data := os.read(source, 2**16):
        os.write(file, data)
        os.write(sink, data)
threading.Thread(target=copy, args=(server.stdout.fileno(), 1), daemon=True).start()
copy(0, server.stdin.fileno())
"""


def start(command):
    return subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def round_trip(process):
    began = time.perf_counter()
    os.write(process.stdin.fileno(), LINE)
    echoed = os.read(process.stdout.fileno(), 4096)
    elapsed = time.perf_counter() - began
    assert echoed == LINE
    return elapsed


def until_first_echo(command):
    began = time.perf_counter()
    with start(command) as process:
        round_trip(process)
        return time.perf_counter() - began


def measure_start():
    bare = [sys.executable, "-c", "import os; os.write(1, os.read(0, 4096))"]
    commands = [bare, SHIM, [COMMAND, "stdio", "--name", "cat", "--", "cat"]]
    runs = [[until_first_echo(command) for command in commands] for _ in range(16)][1:]  # The first fills caches.
    alone, short, long = (statistics.median(column) * 1000 for column in zip(*runs, strict=True))
    print(f"start-up: a bare interpreter {alone:.0f} ms; the shim adds {short - alone:.0f} ms", end="")
    print(f", or {long - alone:.0f} ms with options")


def measure_round_trips():
    """All on one core, where the system allows it: waking another core takes longer than all the rest."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with start(["cat"]) as direct, start([sys.executable, "-c", LEAST_RELAY]) as least, start(SHIM) as shim:
        times = {direct: [], least: [], shim: []}
        for _ in range(10):
            for process, found in times.items():
                found += [round_trip(process) for _ in range(2000)]
        memory = psutil.Process(shim.pid).memory_info().rss
    straight, floor, through = (statistics.median(found) * 1e6 for found in times.values())
    print(f"round trip: {straight:.1f} µs straight, {through:.1f} µs through the shim: {through / straight:.1f}x")
    print(f"floor: {floor:.1f} µs through a relay that only copies and writes to a file: {floor / straight:.1f}x")
    print(f"memory: {memory / 1e6:.1f} MB resident")


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its byte code.
        os.environ.update(MCP_AUDIT_HOME=home, PYTHONPYCACHEPREFIX=f"{home}/pycache")
        # Held here, so that no indexer starts and the figures are the shim's alone.
        with FileLock(state.journal_folder(load()) / "indexer.lock"):
            measure_start()
            measure_round_trips()


if __name__ == "__main__":
    main()
