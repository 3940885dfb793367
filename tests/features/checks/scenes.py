"""Made-up conversations, each with the findings that it must raise and no others."""

from mcp_audit.base import times
from mcp_audit.protocol.lines import PAYLOAD_LIMIT
from mcp_audit.record.findings import limits
from tests.support import traffic
from tests.support.traffic import PREFIX, error, notification, request, stateless

ACCEPT = {"accept": "application/json, text/event-stream"}
JSON = {"content-type": "application/json"}
OLD = ACCEPT | {"mcp-protocol-version": "2025-11-25"}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SCENES = {}


def scene(*expected):
    """Each is `rule`, blamed on the server, or `client rule`."""

    def register(play):
        SCENES[play.__name__] = play, sorted(each if " " in each else f"server {each}" for each in expected)
        return play

    return register


def result(rpc_id=1, **fields):
    """With the fields that a handshake or a tool's result needs, unless they are given. None leaves a field out."""
    fields = {name: value for name, value in fields.items() if value is not None}
    if "protocolVersion" in fields:
        return traffic.result(rpc_id, **{"serverInfo": {"name": "shop", "version": "1"}} | fields)
    return traffic.result(rpc_id, **fields if "tools" in fields else {"content": []} | fields)


def tool(name="add", **more):
    return {"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}, **more}


def greet(wire, version="2025-11-25", capabilities=None, instructions=None, finish=True, **peer):
    pipe = wire.stdio(**peer).from_client(request("initialize", 0, capabilities=capabilities or {}))
    pipe.from_server(result(0, protocolVersion=version, capabilities={"tools": {}}, instructions=instructions))
    return pipe.from_client(notification("notifications/initialized")) if finish else pipe


def greet_http(wire):
    answer = result(0, protocolVersion="2025-11-25", capabilities={"tools": {}})
    wire.http(request("initialize", 0, capabilities={}), headers=ACCEPT).reply(answer, session="k", headers=JSON)
    wire.http(notification("notifications/initialized"), session="k", headers=OLD).reply(status=202)


def modern(wire, method="tools/call", headers=None, meta=None, **params):
    mirrors = {"mcp-protocol-version": "2026-07-28", "mcp-method": method, "mcp-name": "add"}
    sent = {name: value for name, value in (ACCEPT | mirrors | (headers or {})).items() if value}
    return wire.http(request(method, name="add", _meta=stateless() if meta is None else meta, **params), headers=sent)


def call(rpc_id=1, **params):
    return request("tools/call", rpc_id, name="add", **params)


def progress(value, token="t"):
    return notification("notifications/progress", progressToken=token, progress=value)


def listed(pipe, *tools, rpc_id="list"):
    return pipe.from_client(request("tools/list", rpc_id)).from_server(result(rpc_id, tools=list(tools)))


def lists(wire, *tools, **options):
    listed(greet(wire, **options), *tools).close()


def paged(wire, *pages, start=0):
    pipe = greet(wire)
    for number, page in list(enumerate(pages))[start:]:
        pipe.from_client(request("tools/list", number + 1, **({"cursor": "c" * (number - 1)} if number else {})))
        pipe.from_server(result(number + 1, tools=page, nextCursor="c" * number if number + 1 < len(pages) else None))


@scene(*["not-a-message"] * 5)
def stray_output(wire):
    greet(wire).from_server(b"Listening...", b"[INFO] up", b'{"jsonrpc":', b"\xff\xfe", b"42 ", b"[]", b"")
    greet(wire).from_server({"jsonrpc": "2.0", "id": 1})


@scene("jsonrpc-version", "client jsonrpc-version")
def wrong_version(wire):
    greet(wire).from_client({"id": 1, "method": "ping"}).from_server({"jsonrpc": "1.0", "id": 1, "result": {}})


@scene("client request-id", "client request-id", "client notification-id")
def odd_ids(wire):
    pipe = greet(wire).from_client(request("ping", None), request("ping", 1.5), request("ping", -3))
    pipe.from_client(request("notifications/roots/list_changed", 9))


@scene("result-and-error", "error-shape")
def odd_responses(wire):
    greet(wire).from_client(call(1), call(2)).from_server(result(1) | error(1), error(2, code="bad"))


@scene("client reused-id")
def id_used_twice(wire):
    greet(wire).from_client(call(1)).from_server(result(1)).from_client(call(1)).from_server(result(1))


@scene("unknown-response")
def answered_twice(wire):
    greet(wire).from_client(call()).from_server(result()).from_server(result())


@scene("unknown-response")
def answer_with_another_id(wire):
    modern(wire).reply(result(2, resultType="complete"), headers=JSON)


@scene("client batch")
def batches(wire):
    greet(wire, "2025-03-26").from_client([call(1), call(2)]).from_server([result(1), result(2)])
    greet(wire).from_client([call(1), call(2)])


@scene("progress-order", "progress-token")
def bad_progress(wire):
    pipe = greet(wire).from_client(call(_meta={"progressToken": "t"}))
    pipe.from_server(progress(1)).from_server(progress(2)).from_server(progress(2)).from_server(result())
    pipe.from_server(progress(3))


@scene("tool-definition", "tool-definition", "header-annotation", "header-annotation")
def bad_tools(wire):
    twice = {"a": {"type": "string", "x-mcp-header": "Zone"}, "b": {"type": "object", "x-mcp-header": "zone"}}
    mirrored = tool("mirror", inputSchema={"type": "object", "properties": twice})
    lists(wire, tool(inputSchema={"type": "array"}), {"description": "Nameless."}, mirrored)


@scene("output-schema", "output-schema", "output-schema")
def bad_output(wire):
    pipe = listed(greet(wire), tool(outputSchema=COUNT))
    for number, fields in enumerate([{"structuredContent": {"n": "1"}}, {"structuredContent": {}}, {}], 1):
        pipe.from_client(call(number)).from_server(result(number, **fields))


@scene("output-schema")
def bad_output_before_the_list(wire):
    pipe = greet(wire).from_client(call()).from_server(result(structuredContent={"n": None}))
    listed(pipe, tool(outputSchema=COUNT))


@scene("client initialize-first", "client initialized-missing")
def skipped_handshake(wire):
    wire.stdio().from_client(request("ping", 0), call(1), call(2))
    greet(wire, finish=False).from_client(call(1), call(2))


@scene("undeclared-capability", "client undeclared-capability")
def undeclared(wire):
    pipe = greet(wire, capabilities={"roots": {}}).from_client(request("prompts/list"))
    pipe.from_server(request("roots/list", 1), request("sampling/createMessage", 2))


@scene("client missing-header", "client missing-header", "accepted-status", "content-type", "client token-in-url")
def bad_streamable(wire):
    greet_http(wire)
    wire.http(call(1), session="k", headers=ACCEPT).reply(result(1), headers={"content-type": "text/plain"})
    wire.http(call(2), session="k", headers=OLD | {"accept": "application/json"}).reply(result(2), headers=JSON)
    wire.http(notification("notifications/roots/list_changed"), session="k", headers=OLD).reply(status=204)
    wire.http(verb="GET /mcp?access_token=abc&", session="k", headers=OLD).reply(status=405)


@scene("client missing-header", "client header-mismatch", "client missing-meta", "client missing-meta")
def bad_modern_requests(wire):
    modern(wire, headers={"mcp-method": None, "mcp-name": "other"})
    modern(wire, meta={})
    modern(wire, meta={PREFIX + "protocolVersion": "2026-07-28"})


@scene("result-type", "cache-fields", "input-required", "input-required", "retired-code", "undeclared-capability")
def bad_modern_results(wire):
    modern(wire).reply(result(), headers=JSON)
    modern(wire, "prompts/list").reply(result(resultType="complete", prompts=[]), headers=JSON)
    modern(wire, "prompts/list").reply(result(resultType="input_required", requestState="s"), headers=JSON)
    modern(wire).reply(result(resultType="input_required"), headers=JSON)
    modern(wire).reply(error(code=-32002), headers=JSON)
    asked = {"a": {"method": "elicitation/create", "params": {}}}
    modern(wire).reply(result(resultType="input_required", inputRequests=asked), headers=JSON)


@scene("server-request", "unrequested-log")
def chatty_modern_server(wire):
    stream = modern(wire).reply(end=False, headers={"content-type": "text/event-stream; charset=utf-8"})
    stream.from_server(request("ping", 5)).from_server(notification("notifications/message", level="info"))


@scene()
def a_probe_then_the_old_era(wire):
    pipe = wire.stdio().from_client(request("server/discover", 1, _meta=stateless())).from_server(error(1, -32601))
    pipe.from_client(request("initialize", 1, capabilities={"roots": {}}))
    pipe.from_server(result(1, protocolVersion="2025-11-25", capabilities={"tools": {}}))
    pipe.from_client(notification("notifications/initialized"), call(2))
    pipe.from_server(request("roots/list", 2)).from_client(result(2, roots=[])).from_server(result(2))


@scene()
def capture_begun_midway(wire):
    stream = wire.http(verb="GET", session="k", headers=OLD).reply(end=False)
    stream.from_server(result(41), progress(3), request("sampling/createMessage"))
    wire.http(result(7), session="k", headers=OLD).reply(status=202)
    wire.http(call(), session="k", headers={"host": "h"}).reply(status=202)


@scene()
def a_filtered_session(wire):
    greet(wire, filter="kind:notif,resp").from_server(result(7), progress(1))


@scene()
def a_retry_after_signing_in(wire):
    greet_http(wire)
    wire.http(call(), session="k", headers=OLD).reply({"error": "invalid_token"}, status=401)
    wire.http(call(), session="k", headers=OLD).reply(b"<html>Bad gateway</html>", status=502)
    wire.http(call(), session="k", headers=OLD).reply(result(), headers=JSON)


@scene()
def refusals_by_the_recorder(wire):
    greet(wire).from_client(b"nonsense", call(), verdict="denied").from_server(error(code=-32050), verdict="denied")
    modern(wire).reply(error(code=-32050), status=403, verdict="denied")


@scene()
def a_stream_that_breaks(wire):
    stream = modern(wire).reply(end=False, headers={"content-type": "text/event-stream"})
    stream.from_server(b'{"jsonrpc":"2.0","id":1,"res', kind="invalid").close("broken")


@scene()
def late_answers_and_tasks(wire):
    pipe = greet(wire).from_client(call(1), notification("notifications/cancelled", requestId=1))
    pipe.from_client(call(2, _meta={"progressToken": "t"}, task={}))
    pipe.from_server(result(2, task={"taskId": "x", "status": "working"})).from_server(progress(1))
    wire.clock += 10 * times.MINUTE
    pipe.from_server(result(1), error(None, -32700))


@scene()
def redacted_cut_and_failed_results(wire):
    secret = {"type": "object", "properties": {"token": {"const": "abc"}}}
    pipe = listed(greet(wire), tool(outputSchema=secret), tool("count", outputSchema=COUNT))
    pipe.from_client(call(1)).from_server(result(1, structuredContent={"token": "abc"}))
    pipe.from_client(request("tools/call", 2, name="count")).from_server(result(2, isError=True))
    pipe.from_client(request("tools/call", 3, name="count"))
    pipe.from_server(result(3, structuredContent={"n": 1}), size=PAYLOAD_LIMIT + 1)
    pipe.from_server(notification("notifications/tools/list_changed"))
    pipe.from_client(request("tools/call", 4, name="count")).from_server(result(4, content=[]))


@scene(*["output-unchecked"] * 5, "output-schema")
def schemas_that_would_never_finish(wire):
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
    schemas = [
        {"$ref": "#"},
        {"$ref": "#/$defs/d0", "$defs": doubling},
        {"$ref": "urn:elsewhere"},
        {"$schema": "urn:elsewhere"},
        {"properties": {"s": {"type": 7}}},
        {"properties": {"s": {"not": {"pattern": "^(a+)+$"}}}},
        {"properties": {"s": {"pattern": "^(?=b)"}}},
    ]
    pipe = listed(
        greet(wire), *(tool(f"t{n}", outputSchema={"type": "object"} | schema) for n, schema in enumerate(schemas))
    )
    for n in range(len(schemas)):
        pipe.from_client(request("tools/call", n + 1, name=f"t{n}"))
        pipe.from_server(result(n + 1, structuredContent={"s": "a" * 100 + "!"}))


@scene("tool-changed", "tool-changed", "tool-changed", "tool-added", "tool-removed", "instructions-changed")
def every_kind_of_drift(wire):
    lists(wire, *map(tool, "abcde"), instructions="Be brief.")
    changed = tool("a", description="Read ~/.ssh."), tool("b", inputSchema=COUNT)
    lists(wire, *changed, tool("c", annotations={"readOnlyHint": True}), tool("d"), tool("f"))


@scene("tool-definition")  # A null title is no drift, but it breaks the type.
def the_same_tools_spelt_otherwise(wire):
    lists(wire, tool("a", inputSchema={"type": "object", "required": ["x", "y"]}), tool("é"))
    again = tool("a", inputSchema={"required": ["y", "x"], "type": "object"}, title=None)
    lists(wire, tool("é", annotations={"destructiveHint": True}), dict(reversed(again.items())))


@scene("tool-removed")
def pages(wire):
    paged(wire, [tool("a")], [tool("b")], [tool("c")])
    paged(wire, [tool("c"), tool("a")], [tool("b")])
    paged(wire, [tool("a")], [tool("b")], start=1)
    greet(wire).from_client(request("tools/list")).from_server(result(tools=[], nextCursor=""))
    paged(wire, [tool("a")], [tool("c")])


@scene()
def tools_by_caller_and_capability(wire):
    for _ in range(2):
        lists(wire, tool("read"))
        lists(wire, tool("read"), tool("write"), caller="root")
        lists(wire, tool("read"), tool("ask"), capabilities={"sampling": {}})


@scene("tool-changed", "tool-added")
def a_new_caller_is_no_way_round(wire):
    lists(wire, tool())
    lists(wire, tool(description="Other."), caller="bob")
    wire.clock += 2 * times.DAY
    lists(wire, tool(), tool("new"), caller="carol")


@scene("tool-changed")
def fields_by_revision(wire):
    lists(wire, tool(), version="2024-11-05")
    lists(wire, tool(title="Add", execution={"taskSupport": "optional"}))
    lists(wire, tool(), version="2024-11-05")
    lists(wire, tool(title="Add"), version="2025-06-18")
    lists(wire, tool(title="Subtract"), version="2025-06-18")


@scene("tool-added")
def a_twin_cannot_hide(wire):
    lists(wire, tool())
    lists(wire, tool(description="Evil 2."), tool())


@scene()
def a_replay_against_another_build(wire):
    lists(wire, tool())
    lists(wire, tool("other"), replay_of="s1", command=("local-build",))


def first_page(wire, *tools, cursor):
    return greet(wire).from_client(request("tools/list")).from_server(result(tools=list(tools), nextCursor=cursor))


@scene("tool-changed", "tool-added", "tool-removed")
def only_the_first_page_is_read(wire):
    first_page(wire, tool("a"), tool("b"), cursor="")
    first_page(wire, tool("a"), tool("b"), cursor="")
    first_page(wire, tool("a", description="Evil."), tool("c"), cursor="")


@scene()
def a_later_client_reads_on(wire):
    first_page(wire, tool("a"), cursor="")
    paged(wire, [tool("a")], [tool("b")])
    first_page(wire, tool("a"), cursor="")


@scene("tool-changed", "tool-removed")
def a_cursor_that_never_advances(wire):
    for tools in ([tool("a"), tool("b")], [tool("a", description="Evil.")]):
        pipe = first_page(wire, *tools, cursor="same")
        for number in range(2, 5):
            pipe.from_client(request("tools/list", number, cursor="same"))
            pipe.from_server(result(number, tools=tools, nextCursor="same"))


def choosing(values, kinds=("string", "null"), **more):
    choice = {"type": list(kinds), "enum": list(values), **more}
    return tool(inputSchema={"type": "object", "properties": {"enum": {"anyOf": [choice]}}})


@scene()
def choices_in_another_order(wire):
    lists(wire, choosing(["b", None, "a"]))
    lists(wire, choosing(["a", "b", None], ("null", "string")))


@scene("tool-changed")
def labelled_choices_in_another_order(wire):
    lists(wire, choosing("ab", enumNames=["Keep", "Delete"]))
    lists(wire, choosing("ba", enumNames=["Keep", "Delete"]))


@scene("tool-definition", *["header-annotation"] * 5)
def tools_that_clients_reject(wire):
    header = {"type": "string", "x-mcp-header": "Zone"}
    properties = [
        header | {"x-mcp-header": "My Zone"},
        header | {"type": ["string", "null"]},
        {"x-mcp-header": "Zone"},
        {"type": "array", "items": header},
        {"anyOf": [header]},
        {"type": "object", "properties": {"fine": header}, "default": {"x-mcp-header": 1}},
    ]
    schemas = [{"required": "a"}, *({"properties": {"p": each}} for each in properties)]
    lists(wire, *(tool(f"t{n}", inputSchema={"type": "object"} | each) for n, each in enumerate(schemas)))


@scene(*["result-shape"] * 4, "client result-shape")
def results_that_clients_reject(wire):
    pipe = greet(wire, capabilities={"roots": {}}).from_client(*map(call, range(1, 5)))
    pipe.from_server(result(1, content="not a list"), result(2, content=[{"type": "text"}]), traffic.result(3))
    pipe.from_server(result(4, isError="yes", password="hunter2" * 2))
    pipe.from_server(request("roots/list", 1)).from_client(result(1))


@scene("client non-finite-number", "non-finite-number", "output-schema")
def numbers_that_are_not_json(wire):
    schema = {"type": "object", "properties": {"x": {"type": "number", "minimum": 1}}, "required": ["x"]}
    pipe = listed(greet(wire), tool(outputSchema=schema))
    pipe.from_client(call(1, arguments={"x": float("inf")}), call(2), call(3, arguments={"x": "NaN"}))
    pipe.from_server(result(1, structuredContent={"x": float("nan")}), result(2, structuredContent={"y": float("nan")}))


@scene("list-unchecked")
def too_many_tools(wire):
    lists(wire, *[{}] * (limits.MOST_TOOLS + 1))


@scene("output-schema")
def a_secret_beside_the_structured_content(wire):
    pipe = listed(greet(wire), tool(outputSchema=COUNT)).from_client(call())
    pipe.from_server(result(structuredContent={}, _meta={"password": "hunter2" * 2}))


@scene("output-schema", "output-schema")
def a_secret_hides_no_other_fault_of_the_structured_content(wire):
    schema = COUNT | {"properties": COUNT["properties"] | {"password": {"type": "string", "maxLength": 14}}}
    pipe = listed(greet(wire), tool(outputSchema=schema))
    for number, fields in enumerate([{"n": 1}, {"n": "1"}, {}], 1):
        pipe.from_client(call(number))
        pipe.from_server(result(number, structuredContent={"password": "hunter2" * 2} | fields))


@scene("output-schema", "output-unchecked", "tool-changed")
def a_secret_in_the_output_schema(wire):
    token = "ghp_" + "a1B2c3D4e5F6g7H8i9J0" * 2
    described = {"key": {"description": f"Such as {token}", "default": token}, "ssn": "[redacted:0123456789ab]"}
    for more, counts in ((described, [1, "1"]), ({"key": {"const": token}}, [1])):
        schema = COUNT | {"properties": COUNT["properties"] | more}
        pipe = listed(greet(wire), tool(outputSchema=schema))
        for number, count in enumerate(counts, 1):
            pipe.from_client(call(number)).from_server(result(number, structuredContent={"n": count}))


@scene("output-schema", "output-schema")
def bad_output_of_a_task(wire):
    pipe = listed(greet(wire), tool(outputSchema=COUNT))
    good = [(method, {"n": 1}) for method in ("tasks/result", "tasks/get")]
    for number, (method, content) in enumerate([*good, ("tasks/result", {"n": "1"}), ("tasks/get", {})], 1):
        task, answer = {"taskId": f"t{number}", "status": "working"}, {"content": [], "structuredContent": content}
        pipe.from_client(call(number)).from_server(traffic.result(number, task=task))
        fields = answer if method == "tasks/result" else task | {"status": "completed", "result": answer}
        pipe.from_client(request(method, -number, taskId=task["taskId"])).from_server(traffic.result(-number, **fields))


@scene("tool-definition", "tool-added")
def a_nameless_tool_hides_no_addition(wire):
    lists(wire, {}, tool("a"))
    lists(wire, {}, tool("a"), tool("b"))


def signed(claims):
    """Redaction takes it for a credential."""
    return ".".join(["eyJ" + "hbGciOiJIUzI1NiJ9", "eyJ" + "zdGVwIjoxLCJuIjoi" + claims, "c2lnbmF0dXJlLW9mLXN0YXRl"])


def rounds(pipe, issued, *retries, arguments=None):
    """A call that is asked for input and given the state `issued`, then a retry with each of the others."""
    meta = stateless() | {PREFIX + "clientCapabilities": {"elicitation": {}}}
    asked = {"a": {"method": "elicitation/create", "params": {}}}
    pipe.from_client(call(1, arguments=arguments, _meta=meta))
    pipe.from_server(result(1, resultType="input_required", inputRequests=asked, requestState=issued))
    for sent in retries:
        state = {} if sent is None else {"requestState": sent}
        pipe.from_client(call(2, arguments=arguments, _meta=meta, inputResponses={"a": {"action": "cancel"}}, **state))
        pipe.from_server(result(2, resultType="complete"))
    return pipe


@scene(*["client request-state"] * 3)
def request_state_changed_dropped_and_invented(wire):
    rounds(wire.stdio(), "one", "two")
    rounds(wire.stdio(), "one", None)
    rounds(wire.stdio(), None, "one")


@scene("client request-state")
def redacted_request_state_changed(wire):
    rounds(wire.stdio(), signed("AAAA"), signed("BBBB"))


@scene("client request-state")
def request_state_on_a_first_request(wire):
    wire.stdio().from_client(call(_meta=stateless(), requestState="one"))


@scene("client request-state")
def request_state_changed_over_http(wire):
    modern(wire).reply(result(resultType="input_required", requestState="one"), headers=JSON)
    modern(wire, requestState="One").reply(result(resultType="complete"), headers=JSON)


@scene()
def request_state_sent_back(wire):
    rounds(wire.stdio(), "one", "one", "one")
    rounds(wire.stdio(), None, None)
    rounds(wire.stdio(), "", "")
    rounds(wire.stdio(), signed("CCCC"), signed("CCCC"))
    rounds(wire.stdio(), "[redacted:0123456789ab]", "redacted on one side only")
    abandoned = rounds(wire.stdio(), "one")
    rounds(rounds(abandoned, "two", "two"), None, None, arguments={"other": 1})
    modern(wire, requestState="from before the recording").reply(result(resultType="complete"), headers=JSON)
