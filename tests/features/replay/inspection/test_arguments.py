"""Words from the command line get the types that a tool's schema gives them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.inspection.arguments import typed
from mcp_audit.protocol.difference import dump, load

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {
    "count": INTEGER,
    "loop": {"$ref": "#/$defs/loop"},
    "address": {"type": "object", "properties": {"zip": STRING, "floor": {"$ref": "#/$defs/count"}}},
}


def sent(schema, *words, **options):
    root = {"type": "object", "properties": {"a": schema}, "$defs": DEFINITIONS}
    return dump(typed(root, words, **options)["a"])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "007", '"007"'),
        (STRING, "42", '"42"'),
        (STRING, '{"x":1}', r'"{\"x\":1}"'),
        (STRING, "x=y", '"x=y"'),
        (STRING, "", '""'),
        (INTEGER, "9007199254740993", "9007199254740993"),
        (INTEGER, "007", "7"),
        (INTEGER, "5.0", "5"),
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "number"}, ".5", "0.5"),
        ({"type": "boolean"}, "True", "true"),
        ({"$ref": "#/$defs/count"}, "3", "3"),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "3", "3"),
        ({"anyOf": [INTEGER, NULL]}, "null", "null"),
        ({"anyOf": [STRING, NULL]}, "12", '"12"'),
        ({"anyOf": [STRING, NULL]}, "null", '"null"'),
        ({"type": ["string", "integer"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "012", '"012"'),
        ({"type": ["string", "integer"]}, "1.5", '"1.5"'),
        ({"oneOf": [{"const": "auto"}, INTEGER]}, "auto", '"auto"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        (load('{"enum": [1, 2]}'), "1", "1"),
        ({"type": "array", "items": INTEGER}, "[1, 2]", "[1,2]"),
        ({"type": "array", "items": INTEGER}, "1,2", "[1,2]"),
        ({"type": "array", "items": STRING}, "1", '["1"]'),
        ({"type": "array", "items": STRING}, "Smith, Jo", '["Smith, Jo"]'),
        ({"type": "array", "items": {"$ref": "#/$defs/address"}}, '{"zip":"1"}', '[{"zip":"1"}]'),
        ({"anyOf": [{"$ref": "#/$defs/address"}, NULL]}, '{"floor":1}', '{"floor":1}'),
        ({}, "12", "12"),
        ({}, "NaN", '"NaN"'),
        ({"$ref": "#/$defs/loop"}, "word", '"word"'),
        ({"$ref": "urn:elsewhere"}, "[1]", "[1]"),
    ],
)
def test_a_value_gets_the_type_of_its_schema(schema, text, expected):
    assert sent(schema, f"a={text}") == expected


def test_paths_repeats_and_json():
    assert sent({"$ref": "#/$defs/address"}, "a.zip=01234", "a.floor=2") == '{"zip":"01234","floor":2}'
    assert sent({"type": "array", "items": STRING}, "a=1", "a=2") == '["1","2"]'
    assert sent(STRING, "a:=null") == "null"
    assert typed({"properties": {"a.b": STRING}}, ["a.b=1"]) == {"a.b": "1"}
    assert typed({"properties": {"a": {}}, "additionalProperties": STRING}, ["b=1"]) == {"b": "1"}


@pytest.mark.parametrize(
    ("schema", "words", "said"),
    [
        (INTEGER, ["a=1.5"], "a takes an integer, not '1.5'"),
        ({"type": "number"}, ["a=NaN"], "a takes a number"),
        ({"type": "boolean"}, ["a=1"], "a takes true or false"),
        ({"enum": ["red", "green"]}, ["a=blue"], "a takes red or green"),
        ({"type": "array", "items": INTEGER}, ["a=x"], "with each item an integer"),
        ({"type": "array", "items": STRING}, ["a=[x"], "a takes a JSON array"),
        ({"type": "object"}, ["a={x}"], "a takes a JSON object"),
        (STRING, ["aa=1"], "no argument 'aa'. Did you mean 'a'"),
        (STRING, ["a=1", "a=2"], "given twice"),
        (STRING, ["a=1", "a.b=2"], "no object"),
        (STRING, ["a"], "is not NAME=VALUE"),
        (STRING, ["a:=word"], "not valid JSON"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_the_cause(schema, words, said):
    with pytest.raises(AuditError, match=said):
        sent(schema, *words)


def test_a_missing_value_is_refused_unless_checks_are_off():
    schema = {"properties": {"a": INTEGER}, "required": ["a"]}
    with pytest.raises(AuditError, match=r"required for a \(an integer\)"):
        typed(schema, [])
    assert typed(schema, ["b=x"], check=False) == {"b": "x"}
    assert sent(INTEGER, "a=x", check=False) == '"x"'


KEYWORDS = st.sampled_from(["type", "items", "anyOf", "allOf", "properties", "enum", "const", "$ref", "required", "a"])
SCHEMAS = st.recursive(
    st.sampled_from([None, True, "array", "integer", "string", "#", "#/properties/a", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(SCHEMAS, st.text('[]{}",.-e01a ', max_size=6))
def test_any_schema_gives_json_or_a_message(schema, text):
    try:
        value = sent(schema, f"a={text}")
    except AuditError:
        return
    assert dump(load(value)) == value


@pytest.mark.parametrize("word", ["a=1e999", "a=-.5e999", "a=nan", "a:=[1e999]", "a:=Infinity"])
def test_a_number_that_is_not_finite_is_refused(word):
    with pytest.raises(AuditError, match=r"takes a number|not valid JSON"):
        sent({"type": "number"}, word)
