"""What findings cost while indexing, and how long `check` takes.

python scripts/bench/checks.py [CALLS]
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from fill import Maker, fill

from mcp_audit.base.settings import load
from mcp_audit.record.findings.stage import FindingsStage
from mcp_audit.record.opening import open_store
from tests.features.checks.scenes import COUNT, JSON, call, greet, listed, modern, tool
from tests.support.traffic import Traffic, result

ROUNDS = 10_000
TOOLS = [tool(f"tool_{number}", description="Words. " * 40, outputSchema=COUNT) for number in range(49)]
ANSWER = {"content": [{"type": "text", "text": '{"n": 3}'}], "structuredContent": {"n": 3}}


def stateless_http(wire: Traffic) -> None:
    for number in range(ROUNDS):
        modern(wire, arguments={"a": number}).reply(result(resultType="complete", **ANSWER), headers=JSON)


def stdio_with_schema(wire: Traffic) -> None:
    pipe = listed(greet(wire), *TOOLS, tool(outputSchema=COUNT))
    for number in range(1, ROUNDS + 1):
        pipe.from_client(call(number, _meta={"progressToken": number})).from_server(result(number, **ANSWER))


def violations(wire: Traffic) -> None:
    for number in range(ROUNDS):
        modern(wire, arguments={"a": number}).reply(result(**ANSWER), headers=JSON)


def repeated_lists(wire: Traffic) -> None:
    pipe = greet(wire)
    for number in range(1, ROUNDS // 10 + 1):
        listed(pipe, *TOOLS, rpc_id=number)


async def share(title: str, play: Callable[[Traffic], None]) -> None:
    spent, inspect = [], FindingsStage.inspect

    def timed(*arguments: object) -> None:
        before = time.process_time()
        inspect(*arguments)
        spent.append(time.process_time() - before)

    with tempfile.TemporaryDirectory() as home, Traffic(settings := load(home=Path(home))) as wire:
        async with open_store(settings) as record:
            play(wire)
            FindingsStage.inspect, before = timed, time.process_time()
            await record.indexer.catch_up()
            FindingsStage.inspect, total = inspect, time.process_time() - before
            each = sum(spent) / await record.count_calls() * 1e6
    print(f"{title:<52} {each:6.1f} µs a call, {sum(spent) / total:4.0%} of indexing alone")


def gate(calls: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        asyncio.run(fill(load(home=Path(home)), calls, Maker(1, secrets=False)))
        options = ["--max-duration", "1s", "--expect-tool", "get_issue", "--forbid-tool", "drop_*"]
        for query in ([], ["server:github", "since:20d"]):
            command = [sys.executable, "-m", "mcp_audit", "check", "--db", f"{home}/audit.db", *options, *query]
            start = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, env={"MCP_AUDIT_HOME": home})
            print(f"check {' '.join(query):<24} {time.perf_counter() - start:5.2f} s  {done.stdout.splitlines()[-1]}")


if __name__ == "__main__":
    asyncio.run(share("2026 HTTP calls", stateless_http))
    asyncio.run(share("stdio calls with a progress token and outputSchema", stdio_with_schema))
    asyncio.run(share("calls that each break a rule", violations))
    asyncio.run(share("unchanged lists of 49 tools", repeated_lists))
    gate(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
