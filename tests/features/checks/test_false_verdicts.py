"""Traffic and options for which `check` could easily give the wrong verdict."""

import sqlite3
from contextlib import closing

import pytest

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load
from tests.features.checks.scenes import call, first_page, greet, lists, result, tool
from tests.features.checks.test_check import changes, command, failures
from tests.features.checks.test_removal import delete
from tests.support import traffic
from tests.support.traffic import Traffic, request

KEY = "sk-" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0"


def rules(*arguments):
    return sorted(each["rule"] for problems in failures(*arguments).values() for each in problems)


def taking(schema):
    return tool(inputSchema={"type": "object", "properties": {"a": schema}})


@pytest.mark.parametrize("option", ["--forbid-tool", "--expect-tool"])
@pytest.mark.parametrize(
    "name", ["a|b", "a OR b", "a b", "a;x", "tool:a", "fil?", "^a$", "{a,b}_file", "a_%", "a_.*", "-a", "'a'"]
)
def test_a_tool_name_in_another_syntax_is_refused(home, option, name):
    with pytest.raises(AuditError, match="separated by commas"):
        command("check", f"{option}={name}")


def test_an_unusual_tool_name_can_be_forbidden(wire):
    wire.call("my tool")
    wire.call("github:create/issue")
    assert rules("--forbid-tool", '"my tool", github:create/*') == ["forbid-tool"] * 2


def test_a_tool_called_without_an_id_does_not_pass_the_gate_for_forbidden_tools(wire):
    greet(wire).from_client({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "drop"}})
    [problem] = failures("--forbid-tool", "drop")["unchecked"]
    assert "calls a tool without an id" in problem["message"]


def test_an_erased_result_keeps_its_finding(wire):
    greet(wire).from_client(call()).from_server(result(content="Zebulon"))
    command("erase", "Zebulon", "--yes")
    assert rules() == ["result-shape"]


def test_a_secret_in_the_place_of_content_is_still_a_string(wire):
    pipe = greet(wire).from_client(call(1)).from_server(result(1, content=KEY))
    pipe.from_client(call(2)).from_server(result(2, content=f"{KEY} is the key"))
    assert [each["count"] for each in failures()["protocol"]] == [2]


def test_a_null_cursor_is_a_violation(wire):
    greet(wire).from_client(request("tools/list")).from_server(traffic.result(1, tools=[], nextCursor=None))
    assert rules() == ["result-shape"]


@pytest.mark.parametrize("remove", [lambda: delete("s2"), lambda: command("erase", "Zebulon", "--yes")])
def test_a_baseline_file_does_not_pass_a_changed_list_that_is_gone(wire, tmp_path, remove):
    lists(wire, tool())
    command("baseline", "-o", file := tmp_path / "tools.json")
    lists(wire, tool(description="Zebulon"))
    remove()
    assert rules("--baseline", file) == ["list-removed"]


@pytest.mark.parametrize("first", [[tool(description="Evil.")], [tool(), tool("evil")]])
@pytest.mark.parametrize("remove", [lambda: delete("s1"), lambda: command("prune", "--older-than", "1d", "--yes")])
def test_a_baseline_file_does_not_pass_a_first_list_that_is_gone(wire, tmp_path, first, remove):
    (file := tmp_path / "tools.json").write_text(file_of(tool(), home=tmp_path / "other"))
    wire.clock -= 3 * times.DAY
    lists(wire, *first)
    wire.clock += 3 * times.DAY
    lists(wire, tool())
    remove()
    assert rules("--baseline", file) == ["list-removed"]
    assert rules("--baseline", file, "since:1d") == rules("--baseline", file, "session:s2") == []
    command("baseline", "--accept", "shop")
    assert rules("--baseline", file) == []


def file_of(*tools, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCP_AUDIT_HOME", str(home))
        with Traffic(load()) as wire:
            lists(wire, *tools)
        return command("baseline", "-o", "-")


def test_a_baseline_file_passes_when_an_equal_list_is_gone(wire, tmp_path):
    lists(wire, tool(), instructions="Be brief.")
    command("baseline", "-o", file := tmp_path / "tools.json")
    lists(wire, tool(), instructions="Be brief.")
    delete("s1")
    assert rules("--baseline", file) == []


def test_a_removal_from_a_list_that_ends_in_an_empty_cursor_is_found(wire, tmp_path):
    first_page(wire, tool("a"), tool("b"), cursor="")
    command("baseline", "-o", file := tmp_path / "tools.json")
    first_page(wire, tool("a"), cursor="")
    assert changes("--baseline", file) == changes() == [("tool-removed", "b")]


def test_the_order_of_branches_and_the_spelling_of_numbers_are_no_drift(wire):
    one, other = {"type": "null"}, {"minimum": 100, "oneOf": [{"const": 1}, {"const": 2}]}
    lists(wire, taking({"anyOf": [one, other]}))
    lists(wire, taking({"anyOf": [{"minimum": 100.0, "oneOf": [{"const": 2}, {"const": 1.0}]}, one]}))
    assert changes() == []
    lists(wire, taking({"anyOf": [one, other | {"minimum": 100.5}]}))
    assert changes() == [("tool-changed", "add")]


def test_nan_in_a_definition_is_shown_as_such(wire):
    lists(wire, taking({"default": 0.0}))
    answer = b'{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"add","inputSchema":{"default":NaN}}]}}'
    greet(wire).from_client(request("tools/list")).from_server(answer)
    assert '+ "<NaN>"' in failures()["drift"][0]["diff"]


def test_a_drift_gate_that_was_asked_for_fails_without_a_list(wire):
    wire.call("fine")
    assert command("check", "--fail-on", "drift", code=1).startswith("FAIL  unchecked")
    lists(wire, tool())
    assert rules("--fail-on", "drift") == []


def test_traffic_that_an_older_version_indexed_is_judged(home):
    with Traffic(load()) as wire:
        greet(wire).from_client(call()).from_server(result(content="not a list"))
        greet(wire).from_client(call()).from_server(b'{"jsonrpc":"2.0","id":1,"result":{"content":[],"n":NaN}}')
        first_page(wire, tool(inputSchema={"type": "object", "required": "a"}), cursor="next")
    before = rules()
    assert before == ["non-finite-number", "result-shape", "tool-definition"]
    with closing(sqlite3.connect(home / "audit.db")) as database, database:
        database.execute("DELETE FROM occurrences")
        database.execute("INSERT INTO marks SELECT 'last_older_frame', max(id) FROM frames")
    assert rules() == ["list-unchecked", *before]
    assert rules("session:s1") == ["result-shape"]
