"""Trails from Python."""

import asyncio
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

import mcp_audit
from mcp_audit import AuditError, record_event, trace, traced, wrap_agent


def stored(trail):
    return mcp_audit.open_record().trail(trail.id)


def uses(trail):
    return [(each.metadata["toolName"], each.level, each.metadata["status"]) for each in stored(trail).timeline]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8", timeout=120)


def test_a_block_is_a_trail_that_fails_with_its_exception():
    with pytest.raises(KeyError), trace("代理", "整理文件", {"password": "hunter2"}) as trail:
        first = record_event("DECISION", "先备份", {"path": Path("a"), "name": "half\udc80"}, level="warn")
        assert stored(trail).status == "active"
        raise KeyError("gone")
    found = stored(trail)
    assert (found.agent, found.intent, found.status) == ("代理", "整理文件", "failed")
    assert found.context["password"].startswith("[redacted:")
    decision, failure = found.timeline
    assert (decision.id, decision.level, decision.metadata) == (first, "warn", {"path": "a", "name": "half?"})
    assert (failure.level, failure.message) == ("error", "The task stopped with KeyError: 'gone'")


async def test_tasks_keep_their_trails_apart():
    async def task(name):
        async with trace(name, "Work") as trail:
            for _ in range(3):
                await mcp_audit.record_event_async("REASONING", name)
                await asyncio.sleep(0)
        return trail

    for trail in await asyncio.gather(task("a"), task("b")):
        assert [each.message for each in stored(trail).timeline] == [trail.agent] * 3


def test_threads_share_a_trail_that_starts_with_its_first_event():
    trail = trace("pool", "Count")
    assert mcp_audit.open_record().trails() == []
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda number: trail.record("EXECUTION", str(number)), range(400)))
    trail.end()
    assert {each.id for each in stored(trail).timeline} == ids
    assert (len(ids), stored(trail).status) == (400, "completed")


@pytest.mark.parametrize(("ending", "status"), [("", "completed"), ("1 / 0", "failed"), ("os._exit(9)", "active")])
def test_a_lone_event_starts_a_trail_that_outlives_its_process(ending, status):
    done = python(
        "import mcp_audit.interfaces.library.trail_queue, os, sys\n"
        "mcp_audit.interfaces.library.trail_queue.WRITE_TIMEOUT = 60\n"
        "mcp_audit.record_event('DECISION', 'Go')\n"
        f"print([name for name in ('sqlalchemy', 'mcp') if name in sys.modules], flush=True); {ending}"
    )
    (found,) = mcp_audit.open_record().trails()
    assert (done.stdout, found.agent, found.events, found.status) == ("[]\n", "python", 1, status)


def test_a_forked_child_adds_to_the_trail_and_leaves_its_end_to_the_parent():
    python(
        "import mcp_audit, os, sys\n"
        "with mcp_audit.trace('parent', 'Fork') as trail:\n"
        "    if not os.fork():\n"
        "        trail.record('EXECUTION', 'child'); sys.exit(3)\n"
        "    os.wait(); trail.record('EXECUTION', 'parent')"
    )
    (found,) = mcp_audit.open_record().trails()
    assert (found.events, found.status) == (2, "completed")


@pytest.mark.parametrize("fault", ["unwritable", "stuck"])
def test_the_agent_is_warned_once_and_carries_on(home, fault, set_in_children):
    if fault == "unwritable":
        home.write_text("a file in the folder's place")
    else:
        set_in_children("mcp_audit.interfaces.library.trail_queue.WRITE_TIMEOUT", 0.1)
        home.mkdir()
        os.mkfifo(home / "redaction.key")  # Reading it never returns.
    done = python(
        "import mcp_audit\n"
        "with mcp_audit.trace('agent', 'Add'):\n"
        "    print(sum(map(mcp_audit.traced(lambda x: x), range(2000))))"
    )
    assert (done.returncode, done.stdout) == (0, "1999000\n")
    (warning,) = done.stderr.splitlines()
    assert "the agent carries on" in warning


def test_what_cannot_be_stored_is_left_out_and_the_rest_is_kept():
    circle = []
    circle.append(circle)
    with trace("agent", "Try") as trail:
        trail.record("EXECUTION", "big", {"toolName": "write", "after": "x" * 300_000})
        trail.record("EXECUTION", "round", {"toolName": "read", "value": circle})
    assert trail.record("EXECUTION", "late") is None
    assert [each.metadata for each in stored(trail).timeline] == [
        {"toolName": "write", "after": "[left out: 300,002 bytes]"},
        {"toolName": "read", "value": "[left out: it has no JSON form]"},
    ]


def test_an_event_with_an_unknown_phase_or_level_is_kept(caplog):
    with trace("agent", "Try") as trail:
        ids = [
            trail.record("THINKING", "First"),
            trail.record("THINKING", "Second", level="error"),
            trail.record("DECISION", "Third", level="critical"),
        ]
    assert [(each.id, each.phase, each.level, each.message) for each in stored(trail).timeline] == [
        (ids[0], "EXECUTION", "info", "[phase: THINKING] First"),
        (ids[1], "EXECUTION", "error", "[phase: THINKING] Second"),
        (ids[2], "DECISION", "warn", "[level: critical] Third"),
    ]
    assert [sum(word in line for line in caplog.messages) for word in ("THINKING", "critical")] == [1, 1]


def test_secrets_of_the_environment_are_redacted_from_errors(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "plain-words-0123456789")
    with pytest.raises(ValueError), trace("agent", "Buy") as trail:
        raise ValueError("refused plain-words-0123456789")
    assert "refused [redacted:" in stored(trail).timeline[0].message


async def test_traced_tools_keep_their_kind_signature_results_and_errors():
    error, result = ValueError("no"), object()

    def plain(a: int, /, *, b: str = "x") -> object:
        """Doc."""
        return result

    async def failing():
        raise error

    def counting():
        return (yield 1)

    async def streaming():
        try:
            yield (yield 1)
        except KeyError:
            yield "caught"

    for tool in (plain, failing, counting, streaming):
        for probe in (inspect.signature, inspect.getdoc, inspect.iscoroutinefunction, inspect.isasyncgenfunction):
            assert probe(traced(tool)) == probe(tool)
    with trace("agent", "Use tools") as trail:
        assert traced(traced(plain))(1) is result
        with pytest.raises(ValueError) as raised:
            await traced(name="renamed")(failing)()
        assert raised.value is error
        with pytest.raises(ValueError):
            await traced(lambda: failing(), name="late")()
        assert list(traced(counting)()) == [1]
        stream = traced(streaming)()
        assert [await anext(stream), await stream.asend(2), await stream.athrow(KeyError())] == [1, 2, "caught"]
        await stream.aclose()
    assert uses(trail) == [
        ("plain", "info", "success"),
        ("renamed", "error", "error"),
        ("late", "error", "error"),
        ("counting", "info", "success"),
        ("streaming", "info", "success"),
    ]


def test_wrap_agent_finds_the_tools_of_each_shape_of_agent():
    class Methods:
        model = property(lambda self: 1 / 0)

        def run(self):
            return self.search("q")

        def search(self, query):
            return [query]

    class Dispatcher:
        def execute_tool(self, name, arguments):
            return arguments

    @dataclass(frozen=True)
    class Tool:
        name: str
        func: Any

    @dataclass
    class Holder:
        tools: list

    trail, agent = trace("agent", "Wrap"), Methods()
    assert wrap_agent(agent, ["search"], trace=trail) is agent
    assert agent.run() == wrap_agent(Methods(), trace=trail).run() == ["q"]
    assert wrap_agent(Dispatcher(), trace=trail).execute_tool("grep", 5) == 5
    assert wrap_agent(Holder([Tool("size", len)]), trace=trail).tools[0].func("ab") == 2
    assert wrap_agent({"most": max}, trace=trail)["most"](1, 2) == 2
    trail.end()
    assert [name for name, *_ in uses(trail)] == ["search", "search", "run", "grep", "size", "most"]
    with pytest.raises(AuditError, match="no method 'serch'"):
        wrap_agent(agent, ["serch"])
