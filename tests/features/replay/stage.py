"""Real servers and a real client for the tests of replay, diff and mock."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from mcp import types

from mcp_audit.base.net import free_port
from mcp_audit.features import replay
from tests.support.cli import COMMAND, eventually
from tests.support.traffic import result

SHOP = [sys.executable, str(Path(__file__).with_name("shop.py"))]
KEY = "correct-horse-battery"


def answering(approved):
    async def elicit(_context, _params):
        return types.ElicitResult(action="accept", content={"approved": approved})

    return elicit


def needs_token(asked, text="done"):
    """The script of a server that answers only if the Authorization header is `right`."""
    if asked.headers.get("authorization") != "right":
        return asked.reply(b"", 401)
    if not asked.body or "id" not in asked.json:
        return asked.reply(b"", 202)
    answer = {"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": False}
    fields = {"protocolVersion": "2025-11-25"} if asked.json["method"] == "initialize" else answer
    return asked.reply(json.dumps(result(asked.json["id"], **fields)).encode())


async def shop_around(client):
    """What each call gave, and the progress that was reported."""
    steps = []

    async def progress(done, *_):
        steps.append(done)

    await client.list_tools()
    results = [
        await client.call_tool("price", {"order": 7}),
        await client.call_tool("refund", {"order": 7}),
        await client.call_tool("count", {"to": 3}, progress_callback=progress),
        await client.call_tool("stock", {"zone": "Zürich"}),
    ]
    policy = await client.read_resource("shop://policy")
    return [result.content[0].text for result in results], policy.contents[0].text, steps


@contextmanager
def listening(command, port, **options):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    try:
        eventually(lambda: process.poll() is not None or _is_open(port))
        assert process.poll() is None, "the server exited at its start"
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def mocked(session):
    """`mcp-audit mock` on a port of its own choice."""
    with subprocess.Popen([*COMMAND, "mock", session, "--listen", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            found = re.search(r"http://[\d.:]+", said := process.stderr.readline())
            assert found, said + process.stderr.read()
            yield found[0]
        finally:
            process.kill()


@contextmanager
def shop(folder, build, transport="streamable-http"):
    (file := folder / f"build-{build}").write_text(build)
    port = free_port()
    with listening([*SHOP, file, port, transport], port) as origin:
        yield origin + ("/sse" if transport == "sse" else "/mcp")


async def again(record, some_id, *, command=(), **options):
    await record.indexer.catch_up()
    ready = await replay.plan(record, str(some_id), replay.Options(**options), local=True, command=command)
    return await replay.run(record, ready)


async def original(record, query=""):
    """The oldest call that matches."""
    await record.indexer.catch_up()
    return (await record.calls(query)).items[-1]


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
