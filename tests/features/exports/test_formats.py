import csv
import io
import json
import re
import shutil
from datetime import datetime

import pytest

from mcp_audit.features import exports
from mcp_audit.protocol.lines import PAYLOAD_LIMIT
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import call_frames
from tests.support.traffic import Traffic, error, notification, request, result, stateless

MARKUP = '</pre></span><script>document.title="run"</script><img src=x onerror="document.title=1">'


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def spans(text):
    return [span for line in lines(text) for span in line["resourceSpans"][0]["scopeSpans"][0]["spans"]]


def rows(text, **options):
    return list(csv.DictReader(io.StringIO(text, newline=""), **options))


@pytest.mark.parametrize("format", exports.FORMATS)
async def test_every_format_follows_the_filter_and_holds_no_secret(any_settings, export, format):
    with Traffic(any_settings) as traffic:
        traffic.call("wanted", {"password": "hunter2-hunter2"}, headers={"authorization": "Bearer hunter2-hunter2"})
        traffic.call("unwanted")
    text = await export(any_settings, format, "-tool:unwanted")
    assert "wanted" in text
    assert "unwanted" not in text.replace("-tool:unwanted", "")
    assert "hunter2" not in text


async def test_an_empty_record_gives_valid_documents(settings, export):
    assert await export(settings, "jsonl") == ""
    assert (await export(settings, "csv")).startswith("id,session_id,")
    assert json.loads(await export(settings, "har"))["log"]["entries"] == []
    assert json.loads(await export(settings, "otlp"))["resourceSpans"][0]["scopeSpans"][0]["spans"] == []
    assert "Calls listed: 0." in await export(settings, "html")


async def test_batches_join_up_and_the_tally_reaches_the_count(settings):
    with Traffic(settings) as traffic:
        for number in range(1100):
            traffic.call("echo", {"n": number})
    counters = {
        "jsonl": lambda text: len(lines(text)),
        "csv": lambda text: len(rows(text)),
        "har": lambda text: len(json.loads(text)["log"]["entries"]),
        "html": lambda text: text.count('<details class="call'),
        "otlp": lambda text: len(spans(text)),
    }
    async with open_store(settings) as record:
        for format, counter in counters.items():
            tally = exports.Tally()
            pieces = [piece async for piece in exports.write(record, "", format, tally)]
            assert len(pieces) > 2
            assert counter(b"".join(pieces).decode()) == tally.done == await exports.count(record, "", format) >= 1100


@pytest.mark.parametrize("format", ["jsonl", "jsonrpc", "structured"])
async def test_values_are_exported_as_they_were_sent(settings, export, format):
    arguments = r'{"z":9007199254740993,"a":1.0,"a":2,"half":"\ud83d"}'
    sent = '{"jsonrpc":"2.0",\r\n"id":1,"method":"tools/call","params":{"name":"t","arguments":' + arguments + "}}"
    with Traffic(settings) as traffic:
        traffic.http(sent.encode()).reply(result())
    text = await export(settings, format)
    assert arguments in text
    assert len(text.splitlines()) == 2


async def test_otlp_lines_are_whole_requests_that_a_collector_can_read(settings, export):
    with Traffic(settings) as traffic:
        for number in range(300):
            traffic.http(request("resources/read", uri=f"file:///{number}/{'語' * 1900}")).reply(result(contents=[]))
    text = await export(settings, "otlp")
    sizes = [len(line) for line in text.encode().splitlines(keepends=True)]
    assert len(sizes) > 1
    assert max(sizes) < 2**20
    assert len({span["spanId"] for span in spans(text)}) == 300


def overlapping_calls(settings):
    """C-042 is in the answer to `first`, in the request of `second`, and in one line of stderr."""
    with Traffic(settings) as traffic:
        line = traffic.stdio()
        for number, name in enumerate(["first", "second", "third"], 1):
            line.from_client(request("tools/call", number, name=name, arguments={"q": "C-042" * (number == 2)}))
        line.from_server(b"looked up C-042", b"idle")
        line.from_server(result(2, content=[]), result(3, content=[]), result(1, content=[], found="C-042"))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("C-042", ["req first", "req second", "invalid None", "resp second", "resp first"]),
        ("-C-042", ["req third", "invalid None", "resp third"]),
        ("C-042 kind:resp", ["resp first"]),
        ("C-042 dir:c2s", ["req second"]),
    ],
)
async def test_frame_formats_hold_whole_calls_in_order_unless_the_filter_names_a_part(
    any_settings, export, query, expected
):
    overlapping_calls(any_settings)
    frames = lines(await export(any_settings, "jsonl", query))
    assert [f"{each['kind']} {each['tool']}" for each in frames if each["kind"] != "event"] == expected
    assert len(lines(await export(any_settings, "jsonrpc", query))) == sum("None" not in each for each in expected)
    assert len(lines(await export(any_settings, "structured", query))) == len(expected)
    async with open_store(any_settings) as record:
        assert await exports.count(record, query, "jsonl") == len(frames)


async def test_export_by_frame_holds_only_the_frames_that_match(settings):
    overlapping_calls(settings)
    async with open_store(settings) as record:
        text = b"".join([piece async for piece in exports.write(record, "C-042", "jsonl", by_frame=True)]).decode()
    assert [each["kind"] for each in lines(text)] == ["req", "invalid", "resp"]


async def test_call_that_began_in_the_period_is_exported_with_its_later_answer(settings, export):
    with Traffic(settings) as traffic:
        traffic.clock -= 10 * 60_000_000
        traffic.call("long", ms=600_000)
    assert [each["kind"] for each in lines(await export(settings, "jsonl", "until:5m tool:long"))] == ["req", "resp"]
    assert await export(settings, "jsonl", "since:5m tool:long") == ""


async def test_cut_error_or_name_ends_in_a_mark(settings, export):
    with Traffic(settings) as traffic:
        traffic.call("n" * 201, text="é" * 501, failed=True)
        traffic.call("n" * 200, text="é" * 500, failed=True)
    found = [(row["tool"], row["error"]) for row in rows(await export(settings, "csv"))]
    assert found == [("n" * 199 + "…", "é" * 499 + "…"), ("n" * 200, "é" * 500)]


async def test_jsonrpc_holds_whole_messages_only_and_counts_the_rest(settings):
    asked = request("tools/call", name="big")
    with Traffic(settings) as traffic:
        line = traffic.stdio().from_client(asked).from_server(b"starting", kind="stderr").from_server(b"junk")
        line.from_server(result(text="x" * (PAYLOAD_LIMIT + 1)))
    async with open_store(settings) as record:
        tally = exports.Tally()
        text = b"".join([piece async for piece in exports.write(record, "", "jsonrpc", tally)]).decode()
        cut = lines(b"".join([piece async for piece in exports.write(record, "kind:resp", "structured")]).decode())
    assert (lines(text), tally.incomplete) == ([asked], 1)
    assert [(event["type"], event["data"]["truncated"]) for event in cut] == [("tool_result", True)]


async def test_structured_gives_each_message_its_type(settings, export):
    methods = ["resources/list", "resources/read", "prompts/list", "prompts/get"]
    with Traffic(settings) as traffic:
        line = traffic.stdio().from_client(request("tools/call", name="add", arguments={"a": 1}))
        line.from_server(b"working", kind="stderr").from_server(result(content=[]))
        for method in methods:
            line.from_client(request(method)).from_server(result())
        line.from_server(request("roots/list")).from_client(result(roots=[]))
        line.from_client(request("tools/call", name="bad")).from_server(error()).from_server(b"junk")
        traffic.http(request("ping")).reply(status=502)
    events = lines(await export(settings, "structured"))
    assert all(list(event) == ["timestamp", "direction", "type", "data", "server", "caller"] for event in events)
    assert {(event["server"], event["caller"]) for event in events} == {("shop", "alice")}
    kinds = ["resource_list", "resource_read", "prompt_list", "prompt_get"]
    assert [(event["direction"], event["type"]) for event in events] == [
        *[("input", "tool_call"), ("output", "tool_result")],
        *[(direction, kind) for kind in kinds for direction in ("input", "output")],
        *[("output", "server_request"), ("input", "server_response")],
        *[("input", "tool_call"), ("output", "error"), ("output", "error")],
        *[("input", "server_request"), ("output", "error")],
    ]
    assert events[0]["data"] == {"toolName": "add", "params": {"a": 1}}
    assert events[1]["data"] == {"toolName": "add", "result": {"content": []}}
    assert events[13]["data"] == {"method": "tools/call", "toolName": "bad", "error": error()["error"]}
    assert events[-1]["data"]["error"]["httpStatus"] == 502


async def test_csv_cells_never_begin_a_formula(settings, export):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1", "x;=1+1", 'x;"=1', "x\n=1", "\x1b[2J"]
    with Traffic(settings) as traffic:
        for formula in formulas:
            traffic.call(formula, text=formula, failed=True, caller=formula)
        traffic.call("søg", text='a, "b"', failed=True, ms=12)
    text = await export(settings, "csv")
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]
    first, *_, last = rows(text)
    assert "\x1b" not in text
    assert first["tool"] == "'=1+1"
    assert (last["tool"], last["error"], last["duration_ms"], last["rpc_id"]) == ("søg", 'a, "b"', "12.0", "1")


async def har_entries(export, settings):
    """Checks what HAR 1.2 requires of every entry."""
    entries = json.loads(await export(settings, "har"))["log"]["entries"]
    both = {"httpVersion", "cookies", "headers", "headersSize", "bodySize"}
    for entry in entries:
        assert entry["request"].keys() >= both | {"method", "url", "queryString"}
        assert entry["response"].keys() >= both | {"status", "statusText", "content", "redirectURL"}
        assert datetime.fromisoformat(entry["startedDateTime"]).tzinfo
        assert entry["time"] == pytest.approx(sum(entry["timings"].values()))
        assert min(entry["timings"].values()) >= 0
    return entries


async def test_har_shows_a_streamed_reply_with_its_heads_and_timings(settings, export):
    asked, progress = request("tools/call", name="slow"), notification("notifications/progress", progress=1)
    with Traffic(settings) as traffic:
        line = traffic.http(asked, headers={"x-team": "a"})
        line.reply(end=False, headers={"content-type": "text/event-stream"}).from_server(progress)
        line.from_server(result(), end=True)
    (entry,) = await har_entries(export, settings)
    assert entry["request"]["url"] == "http://127.0.0.1:9/mcp"
    assert entry["request"]["headers"] == [{"name": "x-team", "value": "a"}]
    assert json.loads(entry["request"]["postData"]["text"]) == asked
    assert entry["response"]["content"]["text"] == f"data: {json.dumps(progress)}\n\ndata: {json.dumps(result())}\n\n"
    assert entry["timings"] == {"send": 0, "wait": 1, "receive": 2}


async def test_har_has_an_entry_for_each_round_and_for_failures(settings, export):
    with Traffic(settings) as traffic:
        ask = {"name": "refund", "_meta": stateless()}
        traffic.http(request("tools/call", **ask)).reply(result(resultType="input_required", requestState="x"))
        traffic.http(request("tools/call", 2, **ask, requestState="x")).reply(result(2))
        traffic.http(request("ping")).reply(b"Bad gateway", status=502, kind="http")
        line = traffic.stdio().from_client(request("tools/call", name="a b")).from_server(result())
        line.from_client(request("tools/call", 2, name="hang"))
    entries = await har_entries(export, settings)
    assert [entry["response"]["status"] for entry in entries] == [200, 200, 502, 200, 0]
    assert entries[0]["_call"]["id"] == entries[1]["_call"]["id"]
    assert entries[2]["response"]["content"]["text"] == "Bad gateway"
    assert entries[3]["request"]["url"] == "stdio://shop/tools/call/a%20b"


async def test_a_call_with_endless_frames_keeps_its_answer_and_says_what_is_left_out(settings, export):
    with Traffic(settings) as traffic:
        line = traffic.http(request("tools/call", name="chatty")).reply(notification("first"), end=False)
        line.from_server(*[notification("more")] * (call_frames.MOST_FRAMES + 48), result(text="at last"), end=True)
        traffic.call("next")
    chatty, _ = await har_entries(export, settings)
    assert "at last" in chatty["response"]["content"]["text"]
    assert "50 frames of this call are left out" in chatty["comment"]
    assert "50 more frames" in await export(settings, "html")


async def test_a_call_with_too_many_bytes_keeps_its_first_frames_and_its_answer(settings, export, monkeypatch):
    monkeypatch.setattr(call_frames, "MOST_BYTES", 15_000)
    with Traffic(settings) as traffic:
        line = traffic.http(request("tools/call", name="wordy")).reply(notification("first"), end=False)
        notes = [notification(f"note{number}", text="many words " * 900) for number in range(5)]
        line.from_server(*notes, result(text="at last"), end=True)
        traffic.call("next")
    wordy, _ = await har_entries(export, settings)
    assert sorted(re.findall(r"note\d|at last", json.dumps(wordy))) == ["at last", "note0", "note1"]
    assert "3 frames of this call are left out" in wordy["comment"]


async def test_the_report_shows_markup_as_text_and_loads_nothing(settings, export, tmp_path):
    from playwright.async_api import async_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with Traffic(settings, server=MARKUP, caller=MARKUP) as traffic:
        traffic.call(MARKUP, {MARKUP: MARKUP}, MARKUP, failed=True, headers={"x-note": MARKUP})
        traffic.call("fine")
        traffic.stdio().from_server(MARKUP.encode(), kind="stderr")
    report = tmp_path / "report.html"
    report.write_text(await export(settings, "html", '-"<script>absent"'), "utf-8")
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=chromium) as browser:
        page, seen = await browser.new_page(), []
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        await page.goto(report.as_uri())
        assert await page.locator("script, img").count() == 0
        assert MARKUP in await page.locator("body > pre").inner_text()
        await page.get_by_label("Only failures").check()
        assert await page.locator(".call:visible").count() == 1
        await page.locator(".failed > summary").click()
        assert MARKUP in await page.locator(".failed .inside").inner_text()
        assert seen == [report.as_uri()]


async def test_odd_traffic_breaks_no_format(any_settings, export):
    call = b'{"jsonrpc":"2.0","id":%b,"method":"tools/call","params":%b}'
    odd = [
        call % (rb'"\ud83d"', rb'{"name":"\ud83d\u0000","arguments":{"\udc00":1e999}}'),
        call % (b"1e999", b"[1]"),
        call % (b"null", b'{"name":"deep","arguments":%b}' % (b"[" * 600 + b"1," * 20_000 + b"1" + b"]" * 600)),
        call % (b"2", b'{"name":"\xff"}'),
        b"[%b,%b]" % (call % (b"3", b"null"), call % (b"4", b"{}")),
        b'{"jsonrpc":"2.0","id":1,"result":{},"error":null}',
        *(b"\xff\x00", b"null", b'"text"', b"[" * 5000, b""),
    ]
    with Traffic(any_settings) as traffic:
        for message in odd:
            traffic.http(message, target="http://[redacted:0]@[::1]:9/a b?k=[redacted:0]").reply(message)
            traffic.stdio().from_client(message).from_server(message).from_server(message, kind="stderr").close()
    texts = {format: await export(any_settings, format) for format in exports.FORMATS}
    for format in ("jsonl", "jsonrpc", "structured", "otlp"):
        assert lines(texts[format])
    assert len({entry["_call"]["id"] for entry in await har_entries(export, any_settings)}) == len(rows(texts["csv"]))
    assert len(texts["html"]) < 2 * len(texts["jsonl"])
