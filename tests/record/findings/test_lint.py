"""Lint findings: what raises each, what does not, and when they fail `check`."""

import json

import pytest

from mcp_audit.features import checks
from mcp_audit.features.checks import gates
from mcp_audit.record.findings.tools.pages import ToolPage
from mcp_audit.record.opening import open_store
from tests.features.checks.scenes import JSON, call, greet, listed, lists, modern, paged, result, tool
from tests.support.cli import run
from tests.support.traffic import notification, request, stateless


def taking(schema, name="a", **top):
    return tool(inputSchema={"type": "object", "properties": {name: schema}, **top})


def advice(*tools):
    page = ToolPage(json.dumps(tools).encode())
    return [(rule, *places) for (rule, _, _), places in page.advice.items()]


async def stored(settings):
    async with open_store(settings) as record:
        return (await checks.findings(record, "", 1000, kind="lint")).items


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (tool("read file"), ("name-characters",)),
        (tool("files.read"), ("name-characters",)),
        (tool("größe"), ("name-characters",)),
        (tool("n" * 65), ("name-length",)),
        (tool(description=" "), ("missing-description",)),
        (tool(description=None), ("missing-description",)),
        (tool(description="d" * 4097), ("large-definition",)),
        (taking({"enum": [f"value {n}" for n in range(1000)]}), ("large-definition",)),
        (taking({"description": "Anything."}), ("untyped-property", "inputSchema.a")),
        (taking(True), ("untyped-property", "inputSchema.a")),
        (taking({"type": "object", "properties": {"b": {}}}), ("untyped-property", "inputSchema.a.b")),
        (taking({"$ref": "#/$defs/gone"}), ("dangling-ref", "inputSchema.a")),
        (taking({"$ref": "#gone"}), ("dangling-ref", "inputSchema.a")),
        (tool(outputSchema={"type": "object", "$ref": "#/type/0"}), ("dangling-ref", "outputSchema")),
        (taking({"$ref": "https://schemas.example/a.json"}), ("external-ref", "inputSchema.a")),
        (taking({"$ref": "other.json#/a"}), ("external-ref", "inputSchema.a")),
        (taking({"anyOf": [{"type": "array"}]}), ("refused-schema", "inputSchema.a")),
        (taking({"type": "string"}, oneOf=[{"required": ["a"]}]), ("refused-schema", "inputSchema.oneOf")),
        (taking({"type": "string"}, "ids[]"), ("refused-schema", "inputSchema.ids[]")),
        (taking({"type": "str"}), ("refused-schema", "inputSchema.properties.a.type")),
        (taking({"type": "string", "required": True}), ("refused-schema", "inputSchema.properties.a.required")),
    ],
)
def test_a_flaw_is_named_with_its_place(definition, expected):
    assert advice(definition) == [expected]


@pytest.mark.parametrize(
    "definition",
    [
        tool("Read_file-2" + "n" * 53),
        taking({"$ref": "#/$defs/a~1b%20c"}, **{"$defs": {"a/b c": {"type": "string"}}}),
        taking({"$ref": "#"}),
        taking({"$ref": "#item"}, **{"$defs": {"b": {"$anchor": "item"}}}),
        taking({"$ref": "urn:own#/$defs/b"}, **{"$id": "urn:own", "$defs": {"b": True}}),
        taking({"type": "array", "items": {}}),
        taking({"type": "object", "default": {"$ref": "data", "properties": {"b": {}}}}),
        taking({"type": "string"}, "properties"),
        taking({"type": "object", "if": {"properties": {"b": {"minimum": 1}}}}),
        taking({"type": "array", "items": [{}]}, **{"$schema": "http://json-schema.org/draft-07/schema#"}),
        taking("[redacted:0123456789ab]"),
    ],
)
def test_a_sound_definition_raises_nothing(definition):
    assert advice(definition) == []


async def test_duplicates_are_found_on_one_page_and_across_pages(wire, settings):
    lists(wire, tool("same"), tool("same"), tool("twin"), tool("twin", description="Other."))
    paged(wire, [tool("split"), tool("once")], [tool("split")])
    assert sorted((each.rule, each.tool) for each in await stored(settings)) == [
        ("duplicate-name", name) for name in ("same", "split", "twin")
    ]


async def test_text_counts_as_a_large_result_and_an_image_does_not(wire, settings):
    pipe, much = greet(wire), "word " * 11_000
    results = {
        "text": {"content": [{"type": "text", "text": much}]},
        "embedded": {"content": [{"type": "resource", "resource": {"uri": "a:b", "text": much}}]},
        "structured": {"structuredContent": {"text": much}},
        "image": {"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA" * 20_000}]},
        "modest": {"content": [{"type": "text", "text": much[:40_000]}]},
    }
    for number, (name, fields) in enumerate(results.items(), 1):
        pipe.from_client(request("tools/call", number, name=name)).from_server(result(number, **fields))
    assert sorted((each.rule, each.tool) for each in await stored(settings)) == [
        ("large-result", name) for name in ("embedded", "structured", "text")
    ]


async def test_a_long_list_of_flawed_tools_hides_no_rule(wire, settings):
    lists(wire, *(tool(f"tool {n}", description="word " * 80) for n in range(300)), tool("last", description=None))
    assert {each.rule for each in await stored(settings)} == {"large-list", "name-characters", "missing-description"}


async def test_deprecated_features_are_found_in_both_eras(wire, settings):
    greet(wire).from_client(request("logging/setLevel", 1)).from_server(request("roots/list", 2))
    greet(wire).from_server(notification("notifications/message", level="info"))
    asked = {"a": {"method": "sampling/createMessage", "params": {}}}
    modern(wire).reply(result(resultType="input_required", inputRequests=asked), headers=JSON)
    pipe = wire.stdio().from_client(request("server/discover", _meta=stateless()))
    pipe.from_server(result(resultType="complete", capabilities={"logging": {}}))
    found = sorted((each.side, each.message.split("deprecates ")[1].split(",")[0]) for each in await stored(settings))
    assert found == [
        ("client", "logging over MCP"),
        *(("server", each) for each in ("logging over MCP", "sampling", "the capability logging", "the roots feature")),
    ]


def test_lint_fails_check_only_when_it_is_named(wire):
    listed(greet(wire), taking({}, "query")).from_client(call()).from_server(result()).close()
    run("check")
    report = run("check", "--fail-on", "all,lint", code=1).stdout
    assert "A property has no type" in report
    assert "inputSchema.query" in report


async def test_the_lint_gate_fails_if_the_tools_were_never_listed(wire, settings):
    greet(wire).from_client(call()).from_server(result())
    async with open_store(settings) as record:
        report = await gates.check(record, "", gates.CheckOptions(fail_on=["lint"]))
    assert [problem.rule for gate in report.gates for problem in gate.problems] == ["no-tool-list"]
