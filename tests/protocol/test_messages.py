import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.protocol import outcome
from mcp_audit.protocol.jsontext import indented, unescape
from mcp_audit.protocol.messages import id_text, parse, split
from mcp_audit.protocol.outline import outline

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["id", "method", "params", "result", "error", "name", "_meta", "isError", "task"]), inner
        )
    ),
    max_leaves=12,
)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('{"id":0,"method":"ping"}', "req"),
        ('{"id":null,"method":"ping"}', "req"),
        ('{"method":"ping","params":[1]}', "notif"),
        ('{"id":1,"result":null}', "resp"),
        ('{"error":"broken"}', "resp"),
        ('{"id":1,"result":{"text":"half a pair \\ud83d"}}', "resp"),
        ('{"id":1}', "invalid"),
        ('{"id":1,"method":5}', "invalid"),
    ],
)
def test_messages_are_told_apart(text, kind):
    assert parse(text.encode()).kind == kind


def test_a_field_of_the_wrong_type_spoils_no_other():
    message = parse(b'{"id":1,"method":"tools/call","params":{"name":"x","uri":7,"_meta":3}}')
    assert (message.params.name, message.params.uri) == ("x", None)


def test_a_null_error_beside_a_result_is_success():
    assert outcome.of_response(parse(b'{"id":1,"result":{},"error":null}')) == ("ok", None)


def test_members_of_a_batch_stay_as_they_were_sent():
    members = [b'{"id": 1.0, "method":"a\\ud800"}', b"5", b'{"id":2,"result":{}}']
    found = split(b"[" + b" ,\n".join(members) + b"]")
    assert [data for data, _ in found] == members
    assert [message and message.kind for _, message in found] == ["req", None, "resp"]


def test_ids_keep_their_type_whatever_their_escapes():
    assert [id_text(parse(b'{"id":%b}' % raw).id) for raw in (b"1", b'"1"', b'"\\u0031"')] == ["1", '"1"', '"1"']


@given(values)
def test_any_json_is_read_without_error(value):
    for data, message in split(json.dumps(value).encode()):
        assert (message is not None) == isinstance(json.loads(data), dict)


@given(st.text())
def test_unescaping_agrees_with_json(text):
    assert unescape(json.dumps(text)[1:-1].encode()).decode() == text


@pytest.mark.parametrize("order", [("id", "result"), ("result", "id")])
@pytest.mark.parametrize("whole", [True, False])
def test_an_outline_keeps_id_and_outcome_from_either_end(order, whole):
    fields = {"id": 'a"b', "result": {"content": [{"id": 9, "text": 'x"{' * 100_000}], "isError": True}}
    text = json.dumps({name: fields[name] for name in order}).encode()
    text = text if whole else text[:70_000] + b"\0" + text[-70_000:]
    assert json.loads(outline(text)) == {"id": 'a"b', "result": {"isError": True}}


def test_padding_hides_no_tool_name_from_the_outline():
    padding = "x" * 200_000
    text = json.dumps(
        {"id": 1, "a": padding, "method": "tools/call", "params": {"name": "drop", "b": padding}}
    ).encode()
    assert parse(outline(text)).params.name == "drop"


def test_indenting_keeps_values_and_never_swells_a_payload_beyond_reason():
    assert indented(b'{"a":1.0,"a":[9007199254740993]}') == '{\n  "a": 1.0,\n  "a": [\n    9007199254740993\n  ]\n}'
    deep = b"[" * 500 + b"0," * 200_000 + b"0" + b"]" * 500
    assert indented(deep) == deep.decode()
