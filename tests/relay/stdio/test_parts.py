import json
import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit import filters
from mcp_audit.base import times
from mcp_audit.protocol.events import Body, Passed, Peer
from mcp_audit.protocol.jsontext import is_json
from mcp_audit.relay.journal.recorder import RecordingError
from mcp_audit.relay.redaction.known import known_secrets
from mcp_audit.relay.stdio.flows import LineFlow
from mcp_audit.relay.stdio.naming import server_name
from mcp_audit.relay.stdio.pipes import PipeWriter
from mcp_audit.relay.stdio.record_filter import RecordFilter


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem@2025.8.1 /home/me", "server-filesystem"),
        (r"cmd /c npx.cmd -y @playwright/mcp@latest", "playwright-mcp"),
        ("uvx --from git+https://example.com/x mcp-server-git==1.2 --repository .", "mcp-server-git"),
        ("uv --directory /srv/app run weather.py", "weather"),
        ("/usr/bin/python3.12 -u -m notes_server", "notes_server"),
        ("python /srv/weather/server.py", "weather"),
        ("python server.py", "server"),
        (r"node C:\servers\weather\dist\index.js", "weather"),
        ("docker run -i --rm -e TOKEN ghcr.io/github/github-mcp-server:v1", "github-mcp-server"),
        ("env DEBUG=1 ./bin/tickets --verbose", "tickets"),
        ("python -c print(1)", "python"),
        ("cat", "cat"),
    ],
)
def test_server_is_named_after_what_its_launcher_runs(command, name):
    assert server_name(command.split()) == name


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npx -y mcp-remote@latest https://mcp.linear.app/sse", "mcp.linear.app"),
        ("npx mcp-remote --header A:b https://u:p@gw.example.com:8443/v1/jira/mcp?key=1", "gw.example.com-8443-jira"),
        ("npx mcp-remote https://example.com/s/[redacted:0123456789ab]/mcp", "example.com-s"),
        ("uvx mcp-proxy http://localhost:3000/sse", "localhost-3000"),
        ("npx -y @smithery/cli@latest run @acme/github --key k", "acme-github"),
        ("npx -y @smithery/cli run exa", "exa"),
        ("npx @acme/mcp-server", "acme-mcp-server"),
        ("python server.py", "notes"),
        ("python -m app.main", "notes"),
        (".venv/bin/python src/server.py", "notes"),
        ("node dist/index.js", "notes"),
        ("npm run start", "notes"),
        ("go run .", "notes"),
        ("cargo run", "notes"),
        ("java -jar /srv/weather/target/app.jar", "weather"),
        ("java -jar /srv/weather/build/libs/server-0.0.1-SNAPSHOT.jar", "weather"),
        ("/srv/weather/target/release/server", "weather"),
        ("npx supergateway --stdio weather-mcp", "weather-mcp"),
        ("npx supergateway --port 1 --stdio 'uvx mcp-server-git'", "mcp-server-git"),
        ("uvx --from git+https://example.com/x/weather.git@v1 mcp-server", "weather"),
        ("uvx --from=git+https://example.com/x/all#subdirectory=weather mcp-server", "weather"),
        ("npx -p @acme/weather mcp", "weather"),
        ("uvx --from weather forecast", "forecast"),
        ("mcp-remote https://gw.example.com/mcp?key=1&server=jira", "gw.example.com-jira"),
        ("uv --directory /srv/weather run server.py", "weather"),
        ("uv run --directory=../weather/src main.py", "weather"),
        ("uv run --with mcp mcp run /srv/weather/server.py", "weather"),
        ("sh -c 'cd /srv/weather && exec python server.py'", "weather"),
        ("uvx mcp-server-git --repository https://example.com/x", "mcp-server-git"),
    ],
)
def test_different_servers_behind_one_launcher_get_different_names(command, name):
    assert server_name(shlex.split(command), "/home/me/notes") == name


class Witness:
    """Both the record and the far side of a flow, to see which of them had a message first."""

    def __init__(self):
        self.recorded, self.forwarded, self.told, self.full = [], b"", [], False
        self.body, self.insert_line = Body, self.told.append

    def record(self, _direction, bodies):
        if self.full:
            raise RecordingError("No room.")
        self.recorded += [body.data for body in bodies]

    def write(self, data):
        self.forwarded += data
        readable = [line.strip() for line in self.forwarded.split(b"\n") if line.startswith(b"{") and is_json(line)]
        assert set(readable) <= {line.strip() for line in self.recorded}

    def close(self):
        pass


LINES = [
    b'{"id":1,"method":"a","params":{"b":[{}]}}',
    '{"id":"é語🚀\u2028","result":{}} \r'.encode(),
    b"",
    b"\xff [ok]",
]


@given(st.lists(st.sampled_from(LINES), min_size=1, max_size=5), st.lists(st.integers(1, 50), min_size=1))
def test_any_chunking_forwards_the_same_bytes_and_no_message_before_it_is_recorded(lines, sizes):
    witness, stream = Witness(), b"\n".join(lines)
    flow, rest = LineFlow("c2s", witness, witness, witness), stream
    while rest:
        sizes.append(size := sizes.pop(0))
        flow.feed(rest[:size])
        rest = rest[size:]
    flow.finish()
    assert witness.forwarded == stream
    assert witness.recorded == (lines if lines[-1] else lines[:-1])


def test_line_that_cannot_be_recorded_is_never_completed():
    witness = Witness()
    flow = LineFlow("c2s", witness, witness, witness)
    flow.feed(b'{"id":7,"method":"a"}')
    witness.full = True
    flow.feed(b'\n{"id":8,')
    witness.full = False
    flow.feed(b'"method":"b"}\n')
    assert witness.forwarded == b'{"id":7,"method":"a"\n{"id":8,"method":"b"}\n'
    assert witness.told == [b'{"jsonrpc":"2.0","id":7,"error":{"code":-32603,"message":"No room."}}']


def test_our_own_answer_waits_for_the_end_of_the_servers_line():
    reading, writing = os.pipe()
    outlet = PipeWriter(os.fdopen(writing, "wb", 0))
    outlet.write(b"first ")
    outlet.insert_line(b"ours")
    outlet.write(b"line\nsecond")
    outlet.close()
    with os.fdopen(reading, "rb") as file:
        assert file.read() == b"first line\nours\nsecond"


def selected(wanted, *traffic):
    record_filter = RecordFilter(filters.parse(wanted), Peer("server", "stdio"))
    for message in traffic:
        data, direction = json.dumps(message).encode(), "c2s" if "method" in message else "s2c"
        events = record_filter.select(Passed(times.now(), 0, direction, [Body(data, len(data))]))
        yield [json.loads(event.bodies[0].data)["id"] for event in events]


def ask(rpc_id, method="tools/call", **params):
    return {"id": rpc_id, "method": method, "params": params}


def test_filter_follows_a_kept_call_into_its_task():
    traffic = [ask(1, name="build"), {"id": "1", "result": {"task": {"taskId": "a", "status": "working"}}}]
    traffic += [ask(2, "tasks/get", taskId="a"), ask(3, "tasks/get", taskId="b"), {"id": 2, "result": {}}]
    assert list(selected("tool:build", *traffic)) == [[1], ["1"], [2], [], [2]]


@pytest.mark.parametrize(("status", "kept"), [("failed", [1, 1, 2, 2]), ("completed", [])])
def test_filter_on_status_waits_for_the_end_of_a_task(status, kept):
    traffic = [ask(1, name="build"), {"id": 1, "result": {"task": {"taskId": "a", "status": "working"}}}]
    traffic += [ask(2, "tasks/get", taskId="a"), {"id": 2, "result": {"taskId": "a", "status": status}}]
    assert list(selected("status:error", *traffic)) == [[], [], [], kept]


@pytest.mark.parametrize(("wanted", "kept"), [("tool:slow", [0]), ("status:error", [0, 0])])
def test_finished_calls_do_not_push_an_open_one_out_of_the_filter(monkeypatch, wanted, kept):
    monkeypatch.setattr("mcp_audit.relay.stdio.record_filter._MOST_CALLS", 3)
    quick = [message for number in range(1, 9) for message in (ask(number, name="quick"), {"id": number, "result": {}})]
    *_, last = selected(wanted, ask(0, name="slow"), *quick, {"id": 0, "result": {"isError": True}})
    assert last == kept


def test_a_flood_of_lines_that_are_no_messages_is_recorded_in_blocks():
    witness, flood = Witness(), b"1\n\n" * 5000
    LineFlow("s2c", witness, witness, witness).feed(stream := flood + b'{"id":1,"result":{}}\n' + flood)
    assert witness.forwarded == stream
    assert witness.recorded == [flood[:-1], b'{"id":1,"result":{}}', flood[:-1]]


def test_call_that_cannot_wait_for_the_filter_is_kept_with_its_answer():
    traffic = [ask(number, text="x" * 12_000_000) for number in (1, 2, 3)]
    traffic += [{"id": number, "result": {}} for number in (1, 2)]
    assert list(selected("status:error", *traffic)) == [[], [], [1], [1], []]


@pytest.mark.parametrize(
    ("segment", "is_key"),
    [
        ("NjQ2ZTk3YjktMmQ0Yi00YjQ1LWE3ZDE=", True),
        ("3f2b8c1e-9a4d-4e6f-8b7a-1c2d3e4f5a6b", True),
        ("billing-service-production-v2", False),
        ("modelcontextprotocolserver", False),
    ],
)
def test_a_random_part_of_a_servers_url_is_a_secret(segment, is_key, settings):
    command = ["npx", "mcp-remote", f"https://mcp.example.com/s/{segment}/mcp"]
    assert list(known_secrets(command, {}, settings)) == [segment] * is_key
