import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit import filters, times
from mcp_audit.errors import AuditError
from mcp_audit.filters import Facts

MARCH_FIRST = 1_772_323_200 * times.SECOND
NOW = MARCH_FIRST + 13 * times.HOUR
ARGUMENTS = {"city": "São Paulo", "url": "https://a.example/x?y=1,2", "note": json.dumps({"who": "ΟΔΥΣΣΕΥΣ 語🚀"})}
CALL = Facts(
    method="tools/call",
    tool="Delete_File",
    rpc_id='"7"',
    server="my shop",
    caller="alice",
    status="tool_error",
    http_status=200,
    duration=1_500_000,
    at=MARCH_FIRST + 12 * times.HOUR,
    payloads=[json.dumps({"jsonrpc": "2.0", "params": {"arguments": ARGUMENTS, "_meta": {"hidden": 1}}}).encode()],
)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "tool:delete_*",
            "TOOL:x,DELETE_FILE",
            "-tool:read*",
            "tool:*e_f*",
            'server:"my shop"',
            "server:'my shop'",
        ),
        *("server:“my shop”", "id:7", "status:error", "status:Tool_Error", "status:slow", "status:200", "status:2xx"),
        *("duration:>500ms", "duration:<=1.5s", "since:2h", "since:2026-03-01", "until:2026-03-01", "since:2026/3/1"),
        *(
            "since:today",
            "until:2026-03-01T14:30+02:00",
            'since:"2026-03-01 11:00"',
            "-client:anything",
            "caller:alice",
        ),
        *(
            "são",
            '"SÃO PAULO"',
            "οδυσσευς",
            "語🚀",
            "https://a.example/x?y=1,2",
            "são*paulo",
            "nothing,delete",
            "-nothing",
        ),
    ],
)
def test_matches(text):
    assert filters.parse(text, now=NOW).matches(CALL)


@pytest.mark.parametrize(
    "text",
    [
        *("tool:delete", 'tool:"delete_*"', "tool:delete_* -caller:alice", "caller:Alice", "status:ok", "status:404"),
        *("duration:>1.5s", "since:30m", "until:yesterday", "client:*", "jsonrpc", "hidden", "00e3", "-são"),
    ],
)
def test_does_not_match(text):
    assert not filters.parse(text, now=NOW).matches(CALL)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("tol:x", "Did you mean 'tool'"),
        ("status:pendng", "Did you mean 'pending'"),
        ("tool:", "A value must follow"),
        ("duration:500ms", ">500ms or <500ms"),
        ("duration:>500", "a number and a unit"),
        ("since:01/03/2026", "year first"),
        ("since:2026-02-30", "not a time"),
        ('"open', "never closes"),
        ("x" * 5000, "Shorten"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(text, advice):
    with pytest.raises(AuditError, match=advice):
        filters.parse(text)


@pytest.mark.parametrize("key", filters.KEYS)
def test_each_key_reads_its_own_example(key):
    assert filters.parse(filters.KEYS[key].example).keys == {key}


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1), st.booleans())
def test_quoted_text_is_found_however_it_was_escaped(text, escaped):
    payload = json.dumps({"result": {"text": f"<{text}>"}}, ensure_ascii=escaped).encode()
    assert filters.parse(filters.quote(text)).matches(Facts(payloads=[payload]))
    assert filters.parse(f"tool:{filters.quote(text)}").matches(Facts(tool=text))


@given(st.lists(st.sampled_from([*filters.KEYS, *":-,*\" \\'<>=9é", "1s", "2026-01-01", "ok"])).map("".join))
def test_any_text_parses_or_gets_a_message(text):
    try:
        assert filters.parse(text).matches(CALL) in (True, False)
    except AuditError as error:
        assert "\n" not in str(error)
