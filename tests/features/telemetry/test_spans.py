import asyncio
import base64
import json
import logging
import socket
import sys
from pathlib import Path

import pytest
from google.protobuf import json_format
from msgspec.structs import replace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings.schema import Otel
from mcp_audit.features import exports
from mcp_audit.features.telemetry import spans as sending
from mcp_audit.record.opening import open_store
from tests.support.cli import eventually, run
from tests.support.traffic import Traffic, error, request, result
from tests.support.upstream import Proxy, Scripted, call

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def spans_in(message):
    return [span for resource in message.resource_spans for scope in resource.scope_spans for span in scope.spans]


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


class Collector(Scripted):
    def __init__(self):
        super().__init__(self._take)
        self.spans, self.status, self.body, self.fields = [], lambda _spans: 200, b"", ()

    def _take(self, received):
        spans = spans_in(ExportTraceServiceRequest.FromString(received.body))
        status = self.status(spans) if received.target == "/v1/traces" else 404
        self.spans += spans if status == 200 else []
        received.reply(self.body, status, "Content-Type: application/x-protobuf", *self.fields)


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(sending, "_FIRST_PAUSE", 0.01)
    with Collector() as server:
        yield server


async def follow(settings, traffic, endpoint, until=lambda: True, **otel):
    settings, stopping = replace(settings, otel=Otel(endpoint, **otel)), asyncio.Event()
    async with open_store(settings) as record:
        task = asyncio.create_task(sending.Spans(settings, traffic.recorder.run[:-9]).follow(record, stopping))
        await asyncio.to_thread(eventually, until)
        stopping.set()
        await task


async def exported(settings, query=""):
    """Parsed strictly as the protocol's message. OTLP/JSON departs from protobuf's JSON only by ids in hex."""

    def with_plain_ids(value):
        return {k: base64.b64encode(bytes.fromhex(v)).decode() if k.endswith("Id") else v for k, v in value.items()}

    async with open_store(settings) as record:
        text = b"".join([piece async for piece in exports.write(record, query, "otlp")])
    return spans_in(json_format.ParseDict(json.loads(text, object_hook=with_plain_ids), ExportTraceServiceRequest()))


async def test_a_span_gives_the_reason_for_a_denial_but_not_a_servers_error(settings):
    with Traffic(settings) as traffic:
        traffic.http(request("tools/call", name="a")).reply(error(code=-31010, message="Not here."), verdict="denied")
        traffic.http(request("tools/call", name="b")).reply(error(code=-31010, message="Private."))
    denied, failed = map(attributes, await exported(settings))
    assert "Not here." in denied["mcp_audit.reason"]
    assert (denied["mcp_audit.caller"], denied["mcp_audit.server"]) == ("alice", "shop")
    assert "mcp_audit.reason" not in failed


async def test_each_call_of_the_launch_is_one_span_and_equals_its_export(any_settings, collector):
    with Traffic(any_settings, server="other") as other, Traffic(any_settings) as traffic:
        other.call("theirs")
        traffic.call("search", {"q": "PAYLOAD"}, "PAYLOAD", failed=True, ms=7)
        traffic.http(request("prompts/get", "p", name="greet")).reply(error("p", -32602, "PAYLOAD"))
        traffic.stdio().from_client(request("resources/read", uri="file:///a")).close()
    await follow(any_settings, traffic, collector.url + "/v1/traces/", headers={"x-team": "a"})
    tool, prompt, resource = collector.spans
    assert [span.name for span in collector.spans] == ["tools/call search", "prompts/get greet", "resources/read"]
    assert (tool.kind, tool.status.code) == (Span.SPAN_KIND_SERVER, Status.STATUS_CODE_ERROR)
    assert tool.end_time_unix_nano - tool.start_time_unix_nano == 7_000_000
    expected = {"gen_ai.tool.name": "search", "error.type": "tool_error", "server.port": 9}
    assert attributes(tool).items() >= expected.items()
    expected = {"gen_ai.prompt.name": "greet", "error.type": "-32602", "jsonrpc.request.id": "p"}
    assert attributes(prompt).items() >= expected.items()
    assert attributes(resource).items() >= {"mcp.resource.uri": "file:///a", "network.transport": "pipe"}.items()
    assert not any(b"PAYLOAD" in received.body for received in collector.requests)
    assert collector.requests[0].headers["x-team"] == "a"
    for span in collector.spans:
        span.ClearField("flags")
    assert collector.spans == await exported(any_settings, "server:shop")


async def test_spans_join_the_callers_trace(any_settings):
    with Traffic(any_settings) as traffic:
        traffic.call("by_header", headers={"traceparent": TRACEPARENT})
        line = traffic.http(request("tools/call", name="by_meta", _meta={"traceparent": TRACEPARENT}), session="s")
        line.reply(request("elicitation/create", 9), end=False)
        traffic.http(result(9), session="s").reply(status=202)
        line.from_server(result(), end=True)
        traffic.call("invalid", headers={"traceparent": f"00-{'0' * 32}-{PARENT}-01"})
    by_header, by_meta, inner, invalid = await exported(any_settings)
    for span in (by_header, by_meta):
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert (inner.trace_id.hex(), inner.parent_span_id, inner.kind) == (TRACE, by_meta.span_id, Span.SPAN_KIND_CLIENT)
    assert any(invalid.trace_id)
    assert not invalid.parent_span_id


async def test_a_span_is_sent_when_its_call_ends_and_not_again_after_a_restart(settings, collector):
    with Traffic(settings) as traffic:
        slow = traffic.http(request("tools/call", name="slow"))
        for _ in range(600):
            traffic.call("quick")
        await follow(settings, traffic, collector.url)
        slow.reply(result())
        await follow(settings, traffic, collector.url)
    assert [span.name for span in collector.spans] == ["tools/call quick"] * 600 + ["tools/call slow"]


async def test_spans_outlast_an_outage_which_is_reported_once(settings, collector, caplog):
    collector.status = lambda _: 500 if len(collector.requests) < 12 else 200
    with Traffic(settings) as traffic:
        traffic.call("patient")
    await follow(settings, traffic, collector.url, until=lambda: collector.spans)
    assert len(collector.spans) == 1
    down, back = [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.WARNING]
    assert "500" in down
    assert "again" in back


async def test_refused_spans_do_not_block_later_ones(settings, collector, caplog):
    collector.status = lambda spans: 400 if any("refused" in span.name for span in spans) else 200
    with Traffic(settings) as traffic:
        traffic.call("refused")
        await follow(settings, traffic, collector.url, until=lambda: "skipped" in caplog.text)
        traffic.call("later")
        await follow(settings, traffic, collector.url)
    assert [span.name for span in collector.spans] == ["tools/call later"]


@pytest.mark.parametrize("status", [400, 413, 500])
async def test_a_bad_span_or_a_large_request_costs_no_other_span(settings, collector, caplog, status):
    collector.status = lambda spans: status if len(spans) > 4 or any("bad" in span.name for span in spans) else 200
    names = [f"tool{number}" for number in range(20)]
    with Traffic(settings) as traffic:
        for name in [*names[:7], "bad", *names[7:]]:
            traffic.call(name)
    await follow(settings, traffic, collector.url, until=lambda: len(collector.spans) == 20)
    assert [span.name for span in collector.spans] == [f"tools/call {name}" for name in names]
    assert caplog.text.count("is skipped") == caplog.text.count("call 8 is skipped") == 1


@pytest.mark.parametrize("status", [429, 502, 503, 504, 403, 307])
async def test_spans_wait_while_only_empty_requests_are_accepted(settings, collector, monkeypatch, status):
    async def note_pause(_stopping, seconds):
        pauses.append(seconds)

    pauses = []
    monkeypatch.setattr(sending, "wait", note_pause)
    collector.status, collector.fields = lambda spans: status if spans and len(pauses) < 6 else 200, ["Retry-After: 90"]
    with Traffic(settings) as traffic:
        traffic.call("patient")
    await follow(settings, traffic, collector.url, until=lambda: collector.spans)
    assert (len(collector.spans), pauses) == (1, [90] * 6)


async def test_a_partial_success_is_reported_and_not_sent_again(settings, collector, caplog):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "Too old."})
    collector.body = answer.SerializeToString()
    with Traffic(settings) as traffic:
        traffic.call("old")
    await follow(settings, traffic, collector.url)
    assert len(collector.requests) == 1
    assert "dropped 1 of 1 spans. Too old." in caplog.text


@pytest.mark.parametrize("source", ["bearer", "basic", "environment"])
async def test_a_collectors_reason_is_logged_without_our_credentials(settings, collector, caplog, monkeypatch, source):
    token = "plain" + "wordtoken"
    basic = base64.b64encode(f"tenant:{token}".encode()).decode()
    headers = {"bearer": {"Authorization": f"Bearer {token}"}, "basic": {"Authorization": f"Basic {basic}"}}
    if source == "environment":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"x-team={token}")
    partial = {"rejected_spans": 1, "error_message": f"{token} is over quota."}
    collector.body = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
    with Traffic(settings) as traffic:
        traffic.call("old")
    await follow(settings, traffic, collector.url, headers=headers.get(source, {}))
    assert "spans. [hidden] is over quota." in caplog.text and token not in caplog.text


@pytest.mark.parametrize(
    "otel",
    [Otel("localhost:4318"), Otel("http://localhost:x"), Otel("http://a:SECRET@localhost"), Otel("http://[")]
    + [Otel("http://localhost", headers) for headers in ({"a b": "SECRET"}, {"key": "SECRET\n"})],
)
def test_unusable_settings_are_refused_without_quoting_secrets(settings, otel):
    with pytest.raises(AuditError, match=r"otel\.") as refusal:
        sending.Spans(replace(settings, otel=otel), "launch")
    assert "SECRET" not in str(refusal.value)


def test_the_proxy_sends_spans_as_calls_end(home, collector):
    config = f'otel.endpoint = "{collector.url}"'
    with Scripted() as server, Proxy(home, "--target", server.url, config=config) as proxy:
        proxy.client.post("/", json=call("echo"), headers={"traceparent": TRACEPARENT})
        (span,) = eventually(lambda: collector.spans)
    assert (span.name, span.parent_span_id.hex()) == ("tools/call echo", PARENT)


def test_a_shim_sends_spans(collector, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_OTEL_ENDPOINT", collector.url)
    run(
        "--",
        sys.executable,
        Path(__file__).parents[2] / "relay" / "stdio/scripted.py",
        input=json.dumps(call("echo")) + "\n",
    )
    assert [span.name for span in collector.spans] == ["tools/call echo"]


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_dead_collector_holds_up_neither_traffic_nor_indexing_nor_the_stop(home, listens, set_in_children):
    set_in_children("mcp_audit.features.telemetry.collector._TIMEOUT", 0.3)
    with socket.socket() as dead, Scripted() as server:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        config = f'otel.endpoint = "http://127.0.0.1:{dead.getsockname()[1]}"'
        with Proxy(home, "--target", server.url, config=config) as proxy:
            proxy.client.post("/", json=call("echo")).raise_for_status()
            eventually(lambda: "takes no spans" in proxy.log)
            proxy.client.post("/", json=call("echo")).raise_for_status()
            assert len(proxy.calls(count=2)) == 2
    assert proxy.process.returncode == 0
    assert proxy.log.count("takes no spans") == proxy.log.count("were not sent") == 1
