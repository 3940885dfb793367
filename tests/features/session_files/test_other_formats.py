"""mcpsnoop's logs, and HTTP archives."""

import asyncio
import base64
import json

import pytest

from mcp_audit.base.errors import AuditError
from mcp_audit.features.session_files import reading
from mcp_audit.interfaces.cli.sources import record_of
from tests.features.session_files.samples import HELLO, READY, SESSIONS, TOKEN, WELCOME, call, summary, text
from tests.support import record
from tests.support.traffic import Traffic, error, notification, request, result

URL = "https://shop.example/mcp"
SENT = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25", ":path": "/mcp"}
IN_SESSION = SENT | {"Mcp-Session-Id": "f3a9c1d07be24c55"}


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        lines = content if isinstance(content, list) else [content]
        indent = None if lines is content else 2
        (tmp_path / "capture").write_text("".join(json.dumps(each, indent=indent) + "\n" for each in lines))
        return str(tmp_path / "capture")

    return saved


def load(settings, file):
    with record_of(settings, [file]) as temporary:
        return summary(temporary), asyncio.run(record.sessions(temporary))


def outcomes(found):
    return [(tool or method, status) for method, tool, status, *_ in found["calls"]]


def log(transport, *lines):
    return [
        {"session_id": "s", "server_label": "x", "seq": number, "ts": f"2026-03-01T15:00:{number:02}.123456789+01:00"}
        | {"transport": transport, "direction": direction, **({"raw": raw} if raw else {}), **(more or [{}])[0]}
        for number, (direction, raw, *more) in enumerate(lines, 1)
    ]


def entry(second, sent, content=None, *, status=200, url=URL, headers=SENT, replied=(), ms=10, **more):
    def pairs(fields):
        return [{"name": name, "value": value} for name, value in dict(fields).items()]

    posted = {"method": "POST", "postData": {"text": json.dumps(sent)}} if sent else {"method": "GET"}
    return {
        "startedDateTime": f"2026-03-01T14:00:{second:02}.000Z",
        "time": ms,
        "request": {"url": url, "headers": pairs(headers), **posted},
        "response": {"status": status, "headers": pairs(replied), "content": content or {}, **more},
        "timings": {"ssl": None, "receive": ms - 1},
    }


def document(message):
    return {"mimeType": "application/json", "text": json.dumps(message)}


def stream(*messages, first=""):
    events = "".join(f"event: message\r\ndata: {json.dumps(each)}\r\n\r\n" for each in messages)
    return {"mimeType": "text/event-stream", "text": first + events}


def archive(*entries):
    return {"log": {"version": "1.2", "entries": list(entries)}}


def test_an_mcpsnoop_log_of_stdio(settings, saved, command):
    lines = log(
        "stdio",
        ("meta", {"command": ["node", "server.js"], "cwd": "/home/ada"}),
        *(("c2s", HELLO), ("s2c", WELCOME), ("c2s", READY), ("stderr", None, {"text": "ready"})),
        ("c2s", call(1, note="[REDACTED]"), {"redacted": True}),
        ("s2c", text(1, "[REDACTED]")),
    )
    found, [session] = load(settings, saved(lines))
    assert outcomes(found) == [("initialize", "ok"), ("echo", "ok")]
    assert (session.command, session.cwd, session.started_at.hour) == (["node", "server.js"], None, 14)
    assert [kind for _, _, kind, *_ in found["frames"]].count("stderr") == 1
    assert str(found["frames"]).count("[REDACTED]") == 1
    assert "Passed" in command("check", saved(lines))
    assert "Traffic is missing" in command("check", saved(lines[:4] + lines[5:]), code=1)
    with pytest.raises(AuditError, match="line 3: It is not a line of an mcpsnoop log"):
        reading.read(saved([*lines[:2], {"seq": 3}]))


def test_an_mcpsnoop_log_of_http_pairs_within_each_connection(settings, saved):
    def on(connection, status=0, **more):
        return {"conn_id": connection, "status": status, **more}

    lines = log(
        "http",
        *(
            ("c2s", HELLO, on("a")),
            ("s2c", WELCOME, on("a", 200)),
            ("c2s", READY, on("a")),
            ("s2c", None, on("a", 202)),
        ),
        *(("c2s", call(1, "one"), on("a")), ("c2s", call(1, "two"), on("b"))),
        *(("s2c", request("ping", 7), on("c", 200)), ("c2s", result(7), on("d")), ("s2c", None, on("d", 202))),
        *(("s2c", error(1), on("b", 200)), ("s2c", text(1), on("a", 200))),
        *(("c2s", call(2, "three"), on("a", batch=True)), ("c2s", call(3, "four"), on("a", batch=True))),
        *(("s2c", None, on("a", 502)), ("c2s", call(4, "five"), on("a")), ("s2c", None, on("e", 200))),
    )
    found, [_] = load(settings, saved(lines))
    assert outcomes(found)[1:] == [
        *(("one", "ok"), ("two", "rpc_error"), ("ping", "ok")),
        *(("three", "http_error"), ("four", "http_error"), ("five", "unanswered")),
    ]


def test_a_browsers_archive(settings, saved):
    encoded = {"text": base64.b64encode(json.dumps(text(2)).encode()).decode(), "encoding": "base64"}
    issued = {"content-type": "text/event-stream", "mcp-session-id": IN_SESSION["Mcp-Session-Id"]}
    file = saved(
        archive(
            entry(0, None, {"mimeType": "text/html", "text": "<p>private</p>"}, headers={}),
            entry(0, request("eth_call"), document(result()), url="https://chain.example/", headers={}),
            {"request": "odd"},
            entry(1, HELLO, stream(WELCOME), replied=issued, headers=SENT | {"Authorization": f"Bearer {TOKEN}"}),
            entry(2, READY, status=202, headers=IN_SESSION),
            entry(3, call(1, "ask"), stream(request("ping", 9), text(1)), ms=2000, headers=IN_SESSION),
            entry(4, result(9), status=202, headers=IN_SESSION),
            entry(7, call(3, "blocked"), status=0, _error="net::ERR_FAILED", headers=IN_SESSION),
            entry(6, call(2, "encoded"), encoded, headers=IN_SESSION),
            entry(8, call(4, "dropped"), {"size": 90}, headers=IN_SESSION),
        )
    )
    found, [session] = load(settings, file)
    assert outcomes(found) == [
        *(("initialize", "ok"), ("ask", "ok"), ("ping", "ok")),
        *(("encoded", "ok"), ("blocked", "transport_error"), ("dropped", "unanswered")),
    ]
    assert (session.server, session.target, found["calls"][1][-1]) == ("shop.example", URL, 2000)
    assert [word for word in (TOKEN, "private", ":path", "f3a9c1d07be24c55") if word in str(found)] == []


def test_an_archive_of_http_with_sse(settings, saved):
    posts = "https://shop.example/messages?sessionId=f3a9c1d07be24c55"
    asks = request("tools/call", name="echo", _meta={"progressToken": 5})
    step = notification("notifications/progress", progressToken=5, progress=1)
    answers = stream(WELCOME, step, text(1), first="event: endpoint\ndata: /messages?sessionId=f3a9c1d07be24c55\n\n")
    sent = [
        entry(number, each, status=202, url=posts, headers={}) for number, each in enumerate((HELLO, READY, asks), 1)
    ]
    found, [session] = load(settings, saved(archive(entry(0, None, answers, url="https://shop.example/sse"), *sent)))
    assert outcomes(found) == [("initialize", "ok"), ("echo", "ok")]
    assert (session.transport, session.target) == ("sse", "https://shop.example/sse")
    assert "f3a9c1d07be24c55" not in str(found)
    methods = [data["method"] for _, _, kind, data, _ in found["frames"] if kind in ("req", "notif")]
    assert methods[-2:] == ["tools/call", "notifications/progress"]


@pytest.mark.parametrize(
    ("creator", "written"), [("mitmproxy", "ZÃ¼rich"), ("mitmproxy", "Zürich"), ("Firefox", "Zürich")]
)
def test_text_that_mitmproxy_misread_is_restored(creator, written):
    content = {"mimeType": "text/event-stream", "text": f"data: {json.dumps(text(1, written), ensure_ascii=False)}\n\n"}
    whole = archive(entry(1, call(1), content))
    whole["log"]["creator"] = {"name": creator}
    [capture] = reading.parse("file", json.dumps(whole).encode())
    assert "Zürich" in capture.events[2].bodies[0].data.decode()


@pytest.mark.parametrize("session", SESSIONS)
def test_our_own_archive_gives_the_same_calls(settings, author, export, session):
    with Traffic(author) as traffic:
        session(traffic)
    found, sessions = load(settings, str(export(name="session.har")))
    assert outcomes(found) == outcomes(summary(author))
    assert [each.server for each in sessions] == ["shop"]


def test_a_broken_archive_names_the_place(saved):
    whole = json.dumps(archive(entry(1, HELLO), entry(2, READY)), indent=2)
    for content, message in (
        (whole.replace('"time": 10,', '"time": 10', 1), "line 8: The HTTP archive is broken"),
        (whole[:-2], f"line {whole.count(chr(10))}: The HTTP archive is broken"),
        (whole.replace("14:00:02", "late"), "entry 2: It cannot be read"),
        (json.dumps(archive(entry(0, None, headers={}))), "holds no MCP traffic"),
    ):
        with pytest.raises(AuditError, match=message):
            reading.parse("file", content.encode())
