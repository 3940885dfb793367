"""Time every way to read a record: API routes, commands and library calls. Fill records with fill.py first.

    python scripts/bench/record.py FOLDER[=DB_URL]... [--only REGEX] [--skip REGEX]

Prints the median milliseconds of each, a column for each record. The search index is built first. Commands that would
change the record run with --dry-run. Those named `whole:` read every call, and take minutes on a million.
"""

import argparse
import asyncio
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx

import mcp_audit
from mcp_audit.base.net import free_port
from mcp_audit.base.settings import load
from mcp_audit.record.opening import open_store
from mcp_audit.record.search import index_building

COMMAND = [sys.executable, "-m", "mcp_audit"]
FILTERS = (
    *(
        "",
        "tool:get_issue",
        "tool:drop_*",
        "status:error",
        "status:pending",
        "status:502",
        "caller:user007",
        "server:jira",
    ),
    *(
        "client:cursor",
        "session:s42",
        "duration:>2s",
        "since:1h",
        "since:1d",
        "since:7d",
        "until:20d",
        "method:tools/list",
    ),
    "server:jira tool:find_file status:error caller:user007",
)
SEARCHES = (
    *("absent-text", "absent-text since:1d", "不在", "C-0001", "café", "C-99999x", "word:835211", "word:8352119"),
    *("arg.customer:C-835211", "arg.customer:C-835211 since:1d", "arg.query:*café*"),
)
GROUPINGS = ("caller", "caller,tool", "caller,tool,month", "client", "day", "client,day")
ROUTES = (
    *("calls/4242", "sessions/s42", "sessions/s42/proof", "calls/4242/flow", "diff?a=s42&b=s43", "servers"),
    *("findings", "baselines", "approvals", "access", "trails", "vocabulary/caller", "openapi.json"),
    *("/metrics", "/healthz", "export?q=session:s42"),
    *(f"{path}?q={text}" for path in ("calls", "sessions", "frames", "stats") for text in FILTERS),
    *(f"timeline?q={text}" for text in ("", "since:1h", "since:1d", "since:7d")),
    *(f"calls?q={text}" for text in ("id:4242", "hint:destructive", "group:team", *SEARCHES)),
    *(f"{path}?q=absent-text" for path in ("sessions", "frames", "stats")),
    *(f"stats?by={fields}" for fields in GROUPINGS),
    *(f"secrets?q={text}" for text in ("", "caller:user007", "since:1d", "since:7d", "tool:get_issue")),
)
READER_ROUTES = (
    *("calls", "sessions", "frames", "stats", "timeline", "servers", "findings", "secrets", "vocabulary/tool"),
    *("pulse", "calls?q=absent-text"),
)
READERS = {"server": "server:jira", "caller": "caller:user007", "group": "group:team"}
SETTINGS = """
[groups]
team = ["user00*"]

[[rules]]
action = "deny"
match = "group:team tool:drop_*"

[[rules]]
action = "ask"
match = "tool:put_* arg.customer:C-1*"
""" + "".join(f'[readers.{name}]\nkey = "{name * 8}"\nscope = "{scope}"\n' for name, scope in READERS.items())
COMMANDS = (
    *("--help", "sessions", "calls", "show 4242", "show s42", "stats", "trails", "checkpoint", "calls absent-text"),
    *("stats --by caller,tool", "secrets", "follow 4242", "risks", "approvals", "check since:1d", "check session:s42"),
    *("rules test since:1d", "diff s42 s43", "replay s42 --dry-run", "prune --older-than 29d --dry-run"),
    *("export session:s42 -o s42.jsonl", "check s42.jsonl", "diff s42.jsonl s42.jsonl"),
)
WHOLE_RECORD = ("verify", "check", "rules test", "redact --dry-run", "erase --caller user007 --dry-run")

Works = dict[str, Callable[[], object]]


def median_ms(work: Callable[[], object]) -> float:
    """Of five runs after a first, or of fewer if they are slow."""
    taken = []
    while len(taken) < 6 and sum(taken) < 2:
        start = time.perf_counter()
        work()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken[1:] or taken) * 1000


async def build_search_index(home: Path, db: str) -> None:
    async with open_store(load(home=home, db=db or None)) as record:
        async for _ in index_building.build(record.database):
            pass


@contextmanager
def served(environment: dict[str, str]) -> Iterator[httpx.Client]:
    port, token = free_port(), subprocess.check_output([*COMMAND, "token"], text=True, env=environment).strip()
    command = [*COMMAND, "serve", "--admin-listen", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as server:
        try:
            server.stderr.readline()
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300) as client:
                yield client
        finally:
            server.terminate()


@contextmanager
def works_on(record: str) -> Iterator[Works]:
    folder, _, db = record.partition("=")
    home = Path(folder).resolve()
    asyncio.run(build_search_index(home, db))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (config := scratch / "config.toml").write_text(SETTINGS)
        environment = os.environ | {"MCP_AUDIT_HOME": str(home), "MCP_AUDIT_DB": db, "MCP_AUDIT_CONFIG": str(config)}
        client = stack.enter_context(served(environment))
        library = stack.enter_context(mcp_audit.open_record(db or None, home=home))

        def get(route: str, reader: str | None = None) -> None:
            headers = {"authorization": f"Bearer {reader * 8}"} if reader else {}
            client.get(route if route.startswith("/") else f"/api/v1/{route}", headers=headers).raise_for_status()

        def run(line: str) -> None:
            done = subprocess.run([*COMMAND, *line.split()], capture_output=True, cwd=scratch, env=environment)
            if done.returncode > 1:  # 1 is a finding.
                sys.exit(f"{line}: {done.stderr.decode()}")

        yield {
            **{f"api: {route}": partial(get, route) for route in ROUTES},
            **{f"{name} reader: {route}": partial(get, route, name) for name in READERS for route in READER_ROUTES},
            "library: calls": partial(library.calls, limit=50),
            "library: search": partial(library.calls, "absent-text", limit=50),
            "library: stats": library.stats,
            "library: call": partial(library.call, 4242),
            **{f"command: {line}": partial(run, line) for line in COMMANDS},
            **{f"whole: {line}": partial(run, line) for line in WHOLE_RECORD},
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", nargs="+")
    parser.add_argument("--only", default="")
    parser.add_argument("--skip", default="^$")
    options = parser.parse_args()
    with ExitStack() as records:
        columns = [records.enter_context(works_on(record)) for record in options.records]
        for name in columns[0]:
            if re.search(options.only, name) and not re.search(options.skip, name):
                print(f"{name:<72}" + "".join(f"{median_ms(works[name]):>10.1f}" for works in columns), flush=True)
