"""Sessions of every kind, and what a record says of them."""

import asyncio
import json

from mcp_audit.protocol.events import Replaced
from mcp_audit.record.findings.queries import findings
from mcp_audit.record.opening import open_store
from tests.support import record
from tests.support.traffic import Traffic, error, notification, request, result, stateless

HELLO = request("initialize", 0, protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "app"})
WELCOME = result(0, protocolVersion="2025-11-25", capabilities={"tools": {}}, serverInfo={"name": "x", "version": "1"})
READY = notification("notifications/initialized")
TOKEN = "ghp_" + "a1B2c3D4e5F6g7H8i9J0" * 2


def call(rpc_id, tool="echo", **arguments):
    return request("tools/call", rpc_id, name=tool, arguments=arguments)


def text(rpc_id, words="done", **more):
    return result(rpc_id, content=[{"type": "text", "text": words}], **more)


def healthy(settings, **peer):
    with Traffic(settings) as traffic:
        line = traffic.stdio(**peer).from_client(HELLO).from_server(WELCOME).from_client(READY)
        line.from_client(call(1, word="é語")).from_server(text(1)).from_client(call(2, "wipe")).from_server(text(2))
        line.close()


def over_stdio(traffic):
    line = traffic.stdio(("server", "--fast")).from_client(HELLO).from_server(WELCOME).from_client(READY)
    line.from_server(b"starting", kind="stderr").from_server(b"a banner")
    line.from_client(call(1), call(2, token=TOKEN)).from_server(request("roots/list", 1)).from_client(
        result(1, roots=[])
    )
    line.from_server(text(2, isError=True), b'{"jsonrpc":"2.0","id":1,"result":{"content":[],"n":NaN}}')
    line.from_client(call(3)).from_server(error(3, message="Not here."), verdict="denied")
    line.from_client(call(4)).from_client(notification("notifications/cancelled", requestId=4))
    line.from_client(call(5)).from_server(text(5, "as it came"))
    traffic.append(Replaced, 1, "s2c", traffic.body(text(5, "as delivered")), "filter")
    line.from_client(call(1)).from_server(text(1)).from_client(call(6)).close(detail="The server exited with 3.")


def over_http(traffic):
    named = {"session": "abc", "headers": {"mcp-session-id": "abc"}}
    traffic.http(HELLO).reply(WELCOME, **named)
    traffic.http(READY, **named).reply(status=202)
    stream = traffic.http(verb="GET", **named).reply(end=False)
    slow = traffic.http(call(1), **named).reply(notification("notifications/message", data="x"), end=False)
    traffic.http([call(2), call(3)], **named).reply([text(3), error(2)])
    stream.from_server(request("ping", 1))
    traffic.http(result(1), **named).reply(status=202)
    slow.from_server(text(1), end=True)
    traffic.http(call(4), **named).reply(b"<h1>Bad gateway</h1>", status=502)
    traffic.http(call(5), **named).reply(error(5, message="No."), verdict="denied")
    traffic.http(call(6), **named).reply(error(6, message="Refused."), status=502, verdict="transport_error")
    traffic.http(call(7), **named).reply(end=False).close("broken", "The server reset the connection.")
    traffic.http(call(8), **named).reply(end=False).close()
    traffic.http(b"{not json", **named).reply(status=400)
    traffic.http(call(9), **named).reply(b"", end=False, event_id="2").close()
    traffic.http(verb="GET", session="abc", headers={"last-event-id": "2"}).reply(text(9))
    chunked = traffic.http(call(10), **named).reply(text(10), end=False, headers={"content-type": "application/json"})
    chunked.close("broken", "The server hung up.")
    stream.close("client_left")
    traffic.http(verb="DELETE", **named).reply()


def over_sse(traffic):
    stream = traffic.http(verb="GET").reply(end=False).join("abc").from_server(b"/messages?s=1", kind="http")
    for question, answer in ((HELLO, WELCOME), (READY, None), (call(1), text(1)), (call(2), None)):
        traffic.http(question, session="abc").reply(b"Accepted", status=202, kind="http")
        if answer:
            stream.from_server(answer)
    stream.close("client_left")


def without_session(traffic):
    traffic.call("echo", {"n": 1})
    asks = {"name": "refund", "arguments": {}, "_meta": stateless()}
    traffic.http(request("tools/call", **asks)).reply(result(resultType="input_required", requestState="a"))
    traffic.http(request("tools/call", 2, requestState="a", **asks)).reply(text(2, resultType="complete"))
    traffic.http(request("tools/call", **asks)).reply(end=False).close("client_left")
    traffic.http(request("tools/call", **asks)).reply(status=401)


SESSIONS = [over_stdio, over_http, over_sse, without_session]


def summary(settings):
    """All that a record says of its traffic, less the ids that it gave out."""

    async def read():
        async with open_store(settings) as opened:
            found = (await findings(opened, opened.filter(""), 100)).items
        calls, frames = await record.calls(settings), await record.frames(settings, "-kind:event")
        return {
            "sessions": [
                (each.server, each.transport, each.inferred, each.client) for each in await record.sessions(settings)
            ],
            "calls": [
                (each.method, each.tool, each.status, each.error, each.http_status, each.duration_ms) for each in calls
            ],
            "frames": [
                (
                    each.at,
                    each.direction,
                    each.kind,
                    each.data if each.kind != "resp" else json.dumps(each.data),
                    each.head,
                )
                for each in frames
            ],
            "findings": sorted((each.rule, each.count) for each in found if each.kind != "risk"),
        }

    return asyncio.run(read())
