"""The official clients, servers and conformance suite, through the proxy."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest
from mcp import Client
from mcp.client.sse import sse_client
from mcp.types import ElicitResult, Implementation

from mcp_audit.base.net import free_port
from tests.support import node
from tests.support.cli import eventually
from tests.support.upstream import Proxy

SDK_SERVER = (
    "import sys; from mcp_audit.interfaces.demo.server import server; server.run(sys.argv[1], port=int(sys.argv[2]))"
)
QUESTIONS = {
    "sdk": ("get_order", {"order": 1234}, "shipped"),
    "everything": ("echo", {"message": "é語🚀"}, "é語🚀"),
}
CASES = [(server, mode) for server in QUESTIONS for mode in ("auto", "legacy", "sse")]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def targets():
    program, *everything = node.package("server-everything")
    everything = [program, "--import", (node.FOLDER / "proxy_loopback.mjs").as_uri(), *everything]
    ports = {name: free_port() for name in ("sdk", "sdk-sse", "everything", "everything-sse")}
    with ExitStack() as stack:
        for name, kind in (("sdk", "streamable-http"), ("sdk-sse", "sse")):
            stack.enter_context(running([sys.executable, "-c", SDK_SERVER, kind, str(ports[name])]))
        for name, kind in (("everything", "streamableHttp"), ("everything-sse", "sse")):
            stack.enter_context(running([*everything, kind], env={"PORT": str(ports[name])}))
        eventually(lambda: all(map(is_listening, ports.values())))
        yield {name: f"http://127.0.0.1:{port}/{'sse' if 'sse' in name else 'mcp'}" for name, port in ports.items()}


@pytest.fixture(scope="module")
def proxy(targets, tmp_path_factory):
    config = "".join(f"servers.{name}.target = '{target}'\n" for name, target in targets.items())
    with Proxy(tmp_path_factory.mktemp("peers") / "home", config=config) as started:
        yield started
    assert "Traceback" not in started.log


def url_of(proxy, server, mode):
    return f"{proxy.url}/{server}{'-sse' * (mode == 'sse')}"


def assert_recorded(proxy, client, server, mode):
    found = proxy.recorded(f"client:{client} tool:{QUESTIONS[server][0]}")
    assert found["status"] == "ok"
    others = proxy.calls(f"session:{found['session_id']} method:tools/list,resources/read status:ok", 2)
    assert {each["method"] for each in others} == {"tools/list", "resources/read"}
    era = "2026-07-28" if (server, mode) == ("sdk", "auto") else "2025-11-25"
    assert proxy.api(f"sessions/{found['session_id']}")["protocol_version"] == era


def python_client(proxy, name, server, mode, **options):
    url, info = url_of(proxy, server, mode), Implementation(name=name, version="1")
    return Client(
        sse_client(url) if mode == "sse" else url, mode=mode.replace("sse", "legacy"), client_info=info, **options
    )


@pytest.mark.parametrize(("server", "mode"), CASES)
async def test_the_python_client_works_and_is_recorded(proxy, server, mode):
    name, (tool, arguments, expected) = f"py-{server}-{mode}", QUESTIONS[server]
    async with python_client(proxy, name, server, mode) as client:
        assert tool in [listed.name for listed in (await client.list_tools()).tools]
        assert expected in (await client.call_tool(tool, arguments)).content[0].text
        await client.read_resource(str((await client.list_resources()).resources[0].uri))
    assert_recorded(proxy, name, server, mode)


@pytest.mark.parametrize("mode", ["auto", "legacy", "sse"])
async def test_progress_and_elicitation_pass_and_count_as_one_call(proxy, mode):
    steps = []

    async def approve(_context, _params):
        return ElicitResult(action="accept", content={"approved": True})

    async def note(progress, _total, _message):
        steps.append(progress)

    async with python_client(proxy, f"asked-{mode}", "sdk", mode, elicitation_callback=approve) as client:
        await client.call_tool("build_report", {"month": "May", "steps": 1}, progress_callback=note)
        refund = await client.call_tool("refund_order", {"order": 1234})
    assert (steps, refund.content[0].text) == ([1], "Order 1234 was refunded.")
    assert proxy.recorded(f"client:asked-{mode} tool:refund_order status:ok")
    assert [frame["kind"] for frame in proxy.recorded(f"client:asked-{mode} tool:build_report")["frames"]].count(
        "notif"
    ) == 1


@pytest.fixture(scope="module")
def typescript_saw(proxy):
    jobs = [
        dict(
            zip(("tool", "args"), QUESTIONS[case[0]], strict=False),
            name=f"ts-{'-'.join(case)}",
            url=url_of(proxy, *case),
            mode=case[1],
        )
        for case in CASES
    ]
    return json.loads(
        subprocess.check_output([node.node(), node.FOLDER / "proxy_client.mjs", json.dumps(jobs)], timeout=120)
    )


@pytest.mark.parametrize(("server", "mode"), CASES)
def test_the_typescript_client_works_and_is_recorded(proxy, typescript_saw, server, mode):
    name = f"ts-{server}-{mode}"
    assert QUESTIONS[server][2] in typescript_saw[name]["text"]
    assert_recorded(proxy, name, server, mode)


def passed_checks(folder):
    return {
        (re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name), check["id"])
        for path in folder.glob("*/checks.json")
        for check in json.loads(path.read_text("utf-8"))
        if check["status"] == "SUCCESS"
    }


def test_the_conformance_suite_loses_no_check(proxy, targets, tmp_path):
    suites = [("everything", "2025-11-25"), ("sdk", "2026-07-28")]
    with ExitStack() as stack:
        for server, revision in suites:
            for way, url in (("alone", targets[server]), ("proxied", f"{proxy.url}/{server}")):
                options = ("--url", url, "--requirements", revision, "-o", tmp_path / server / way)
                command = node.package("conformance", "server", *options)
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    for server, _ in suites:
        alone, proxied = (passed_checks(tmp_path / server / way) for way in ("alone", "proxied"))
        assert len(alone) > 10
        assert alone - proxied == set()
        assert ("dns-rebinding-protection", "localhost-host-rebinding-rejected") in proxied
