"""What counts as a change between two runs, and what does not."""

import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta, timezone
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import settings as limits
from hypothesis import strategies as st
from msgspec.structs import replace

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.features import replay
from mcp_audit.features.replay import junit
from mcp_audit.features.replay.clock import TIME, Clock, are_current, moved
from mcp_audit.features.replay.mock import script
from mcp_audit.features.replay.mock.player import Player
from mcp_audit.protocol.difference import Ignored, compare, load
from tests.features.replay.stage import KEY, again, needs_token
from tests.support.traffic import Traffic, request, result, stateless
from tests.support.upstream import Scripted

FIRST, SECOND = datetime(2026, 3, 9, 14, 5, 7, 123456, UTC), datetime(2026, 11, 20, 9, 41, 30, 654321, UTC)
A, B, C, D = (f"{letter * 8}-1234-4abc-8def-0123456789ab" for letter in "abcd")
SPELLINGS = [
    datetime.isoformat,
    lambda at: at.astimezone(timezone(timedelta(hours=-5))).isoformat(timespec="milliseconds"),
    lambda at: f"{at + timedelta(hours=9):%Y-%m-%d %H:%M:%S}",
    lambda at: f"{at.month}/{at.day}/{at.year}, {at:%I:%M:%S %p}",
    lambda at: str(int(at.timestamp())),
    lambda at: str(int(at.timestamp() * 1000)),
    lambda at: str(at.timestamp()),
    *(
        lambda at, form=form: at.strftime(form)
        for form in (
            *("%Y-%m-%dT%H:%M:%SZ", "%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %Y %H:%M:%S GMT+0000", "%c", "%H:%M:%S"),
            *("%B %d, %Y at %I:%M %p", "%d.%m.%Y %H:%M", "%Y%m%dT%H%M%SZ", "%Y-%m-%d", "%A, %B %d, %Y"),
        )
    ),
]


def clock_at(moment):
    return Clock([(moment.timestamp(), moment.timestamp() + 1)])


@pytest.mark.parametrize("spell", SPELLINGS)
def test_time_is_masked_only_near_its_own_clock(spell):
    old, new, clocks = spell(FIRST), spell(SECOND), (clock_at(FIRST), clock_at(SECOND))
    assert TIME.findall(f"Made {new}, and paid.") == [new]
    assert are_current(old, new, *clocks)
    assert not are_current(old, spell(SECOND + timedelta(days=2, minutes=10)), *clocks)
    assert not are_current(new, old, *clocks)
    assert are_current(moved(new, clocks[1], clocks[0].start - clocks[1].start), new, *clocks)


def test_time_in_another_format_or_an_hour_ahead_is_a_change():
    clocks, hour = (clock_at(FIRST), clock_at(SECOND)), timedelta(hours=1)
    assert not are_current(SPELLINGS[4](FIRST), SPELLINGS[5](SECOND), *clocks)
    assert not are_current((FIRST + hour).isoformat(), (SECOND + hour).isoformat(), *clocks)
    assert not are_current("2026-03-09", "2026-03-10", clock_at(FIRST), clock_at(FIRST + hour))


@limits(derandomize=True, max_examples=60, deadline=None)
@given(st.from_regex(TIME, fullmatch=True))
def test_any_text_that_looks_like_a_time_can_be_judged(text):
    assert not are_current(text, text, Clock([]), Clock([]))
    assert TIME.fullmatch(moved(text, clock_at(FIRST), 86_400))


def write(settings, client, at, calls):
    """Each call is a tool's name, its arguments, and its result as text or as a value that goes inside text."""
    with Traffic(settings) as traffic:
        traffic.clock = times.from_datetime(at)
        for tool, arguments, answer in calls:
            traffic.call(tool, arguments, answer if isinstance(answer, str) else json.dumps(answer), client=client)


def elsewhere(settings):
    return replace(settings, redact=replace(settings.redact, fingerprint_key="another state folder"))


@pytest.fixture
def compared(settings, record):
    async def run(old, new, first_settings=settings, **tolerance):
        write(first_settings, "old", FIRST, old)
        write(settings, "new", SECOND, new)
        await record.indexer.catch_up()
        return await replay.diff(record, "s1", "s2", replay.Tolerance(**tolerance))

    return run


def answers(*texts):
    return [(f"tool_{number}", {}, text) for number, text in enumerate(texts)]


def order(number, **more):
    return [("create_order", {}, {"id": number, **more}), ("get_order", {"id": number}, f"Order {number} is open.")]


SAME = {
    "prose": (answers(f"{A} at {FIRST:%c}", f"See {A}."), answers(f"{B} at {SECOND:%c}", f"See {B}.")),
    "text in base64": tuple(
        answers({"blob": b64encode(f"{name} of {at:%X}".encode()).decode()}) for name, at in ((A, FIRST), (B, SECOND))
    ),
    "keys": (answers({A: {"n": 1}, C: {"n": 2}}), answers({B: {"n": 1}, D: {"n": 2}})),
    "client's own UUID": ([("get", {"id": A}, A)], [("get", {"id": B}, B)]),
    "number": (order(1), order(9)),
    "number in prose": tuple(
        [("add_note", {}, f"Created note #{n} with 1 tag."), ("read", {"note_id": n}, f"Note {n}: milk")]
        for n in (1, 4)
    ),
    "two kinds": tuple(
        [
            ("create_customer", {}, {"id": customer}),
            ("create_order", {"customer_id": customer}, {"id": number}),
            ("ship", {"order_id": number, "customer_id": customer, "boxes": 1}, "Sent."),
        ]
        for customer, number in ((1, 1), (5, 9))
    ),
    "cursor": tuple(
        [("search", {}, {"next": at}), ("search", {"after": at}, "End.")] for at in ("eyJvIjo1fQ==", "e3k4Ij9/a2==")
    ),
    "in a URL": tuple(
        [("open", {}, {"id": f"T-{n}"}), ("fetch", {"url": f"https://x.example/t/T-{n}?a=1"}, "Yes.")] for n in (1, 2)
    ),
    "echo in other words": tuple([("add_todo", {}, f"{n}"), ("finish", {"todo_id": n}, f"Paid #{n}")] for n in (1, 2)),
    "serial": tuple([("buy", {}, {"got": n}), ("track", {"what": n}, f"{n}: sent")] for n in ("ord_48", "ord_90")),
    "parent": tuple([("create_ticket", {}, {"id": n}), ("add_comment", {"id": n}, "Added.")] for n in (5, 6)),
    "number as a key": tuple([order(n)[0], ("get_order", {"id": n}, {str(n): "open"})] for n in (5, 6)),
    "list of ids": tuple([("new_tags", {}, {"ids": ids}), ("use", {"ids": ids}, "Yes.")] for ids in ([1, 2], [7, 8])),
}
CHANGED = {
    "total beside a time": (answers(f"70 at {FIRST.isoformat()}"), answers(f"84 at {SECOND.isoformat()}")),
    "two UUIDs became one": (answers(A, B), answers(C, C)),
    "one UUID became two": (answers(A, A), answers(B, C)),
    "UUIDs swapped": (answers([A, B]), answers([B, A])),
    "UUID changed in one place": (answers(A, f"See {A}"), answers(B, f"See {A}")),
    "UUID that was asked for": ([("get", {"id": A}, A)], [("get", {"id": A}, B)]),
    "nil UUID": (answers(A), answers("00000000-0000-0000-0000-000000000000")),
    "checksum": (answers("9e107d9d372bb6826bd81d3542a419d6"), answers("e4d909c290d0fb1ca068ffaddf22cbd0")),
    "total that is passed on": tuple([("price", {}, {"total": n}), ("pay", {"total": n}, "Paid.")] for n in (70, 84)),
    "due date that is passed on": tuple(
        [("plan", {}, {"due": due}), ("remind", {"ref": due}, "Yes.")]
        for due in ("2031-05-01T10:00:00Z", "2031-05-02T10:00:00Z")
    ),
    "count that moved as the id did": (order(1, count=1), order(9, count=9)),
    **{
        f"quantity that moved as the id did: {text}": tuple(
            [order(n)[0], ("get_order", {"id": n}, text.format(n=n))] for n in (2, 3)
        )
        for text in ("Order {n} has {n} in it", "{n} items in order {n}", "Total {n}", "{n}")
    },
    "old id in the answer": (order(1), [order(9)[0], ("get_order", {"id": 9}, "Order 1 is open.")]),
    "another thing's id": tuple(
        [("create_order", {}, {"id": n}), ("delete_customer", {"id": n}, "Gone.")] for n in (1, 9)
    ),
    "another entry": tuple(
        [("list_files", {}, [{"id": n, "name": name}]), ("delete_file", {"id": n}, "Gone.")]
        for n, name in ((1, "a"), (2, "b"))
    ),
    "secret under one key": (answers({"password": KEY}), answers({"password": KEY + "!"})),
}


@pytest.mark.parametrize("name", SAME)
async def test_no_change(compared, name):
    found = await compared(*SAME[name])
    assert not found.differs, replay.report.diff_lines(found)
    assert any(each.masked for each in found.calls)
    assert (await compared([], [], strict=True)).differs


@pytest.mark.parametrize("name", CHANGED)
async def test_change(compared, name):
    found = await compared(*CHANGED[name])
    assert found.differs
    if "another" in name or "passed on" in name:
        assert not any(each.carried for each in found.calls)


async def test_argument_can_be_named_as_one_that_holds_issued_values(compared):
    runs = [[("create_ticket", {}, {"id": n}), ("add_comment", {"on": n}, "Added.")] for n in (1, 9)]
    assert (await compared(*runs)).differs
    assert not (await compared([], [], carry=("on",))).differs


async def test_own_pattern_masks_only_what_it_matches(compared):
    found = await compared(
        answers("Took 5 ms: 70", "Took 5 ms"), answers("Took 9 ms: 84", "Took 12 ms"), mask=(r"\d+ ms",)
    )
    assert [(each.differs, each.masked[0].after) for each in found.calls] == [(["result"], "9 ms"), ([], "12 ms")]


@pytest.mark.parametrize(
    "tolerance",
    [{"mask": (".*",)}, {"mask": (".+",)}, {"mask": ("(",)}, {"ignore": ("*",)}, {"ignore": ("$.result.*",)}],
)
async def test_tolerance_that_is_broken_or_hides_everything_is_refused(compared, tolerance):
    with pytest.raises(AuditError, match=r"The mask|nothing to compare"):
        await compared(answers("a"), answers("b"), **tolerance)


@pytest.mark.parametrize(("second", "differs"), [(KEY, False), (KEY + "!", True), (None, True)])
async def test_fingerprints_of_another_key_must_be_replaced_one_for_one(compared, settings, second, differs):
    def calls(password):
        return [("sign_in", {"password": KEY}, {"password": KEY}), ("show", {}, {"password": password})]

    assert (await compared(calls(KEY), calls(second), elsewhere(settings))).differs == differs


async def test_mock_binds_each_marker_of_another_key_to_one_secret(settings, record):
    calls = [
        ("sign_in", {"password": KEY, "as": "ada"}, "In."),
        ("sign_in", {"password": "wrong-one", "as": "ada"}, "No."),
    ]
    write(elsewhere(settings), "old", FIRST, calls)
    await record.indexer.catch_up()
    player, said = Player(await script.read(record, "s1")), []

    async def hear(message):
        said.append(message["result"]["content"][0]["text"] if "result" in message else None)

    for password, name in [(KEY, "bob"), (KEY, "ada"), ("wrong-one", "ada"), (KEY, "ada"), ("a-third-one", "ada")]:
        await player.receive(request("tools/call", name="sign_in", arguments={"password": password, "as": name}), hear)
    assert said == [None, "In.", "No.", "In.", None]


@pytest.mark.parametrize(
    "pattern", ["id", "type", "properties", "*d", "description", "name", "tools", "properties.id", "required"]
)
def test_short_name_hides_nothing_of_a_definition(pattern):
    def listing(kind):
        schema = {"properties": {"id": {"type": kind}}, "required": [kind]}
        tools, prompts = {"id": {"description": kind, "inputSchema": schema}}, {"p": {"arguments": [{"name": kind}]}}
        return load(json.dumps({"result": {"tools": tools, "prompts": prompts, "hit": {"inputSchema": schema}}}))

    old, new = listing("string"), listing("integer")
    changes = compare(old, new)
    assert compare(old, new, Ignored([pattern])) == changes
    assert compare(old, new, Ignored([change.path for change in changes])) == []


async def test_results_that_were_omitted_under_another_key_cannot_be_compared(settings, record):
    omitting = replace(settings, omit=replace(settings.omit, results=True))
    write(elsewhere(omitting), "old", FIRST, answers("70"))
    write(omitting, "new", SECOND, answers("84"))
    await record.indexer.catch_up()
    found = await replay.diff(record, "s1", "s2")
    assert (found.differs, found.calls[0].differs) == (True, ["unchecked"])
    report = ElementTree.fromstring(junit.of_diff(found))
    assert (report.get("errors"), report.get("failures")) == ("1", "0")


async def test_tool_list_that_failed_in_one_session_fails_the_diff(settings, record):
    with Traffic(settings) as traffic:
        for client, status in (("old", 200), ("new", 500)):
            listing = [result(tools=[])] if status == 200 else []
            traffic.http(request("tools/list", _meta=stateless(client))).reply(*listing, status=status)
            traffic.call("pay", client=client)
    await record.indexer.catch_up()
    found = await replay.diff(record, "s1", "s2")
    assert (found.same, found.differs) == (1, True)


@pytest.mark.parametrize(("recorded", "reason"), [(401, "unchecked"), (500, "status")])
async def test_replay_that_only_got_refusals_fails(settings, record, recorded, reason):
    with Scripted(needs_token) as server:
        with Traffic(settings) as traffic:
            asked = request("tools/call", name="pay\x1b\uffff", _meta=stateless())
            traffic.http(asked, target=server.url).reply(status=recorded)
        outcome = await again(record, 1)
    assert (outcome.differs, outcome.calls[0].differs) == (True, [reason])
    assert (await record.session(outcome.session_id)).ended_at
    assert ElementTree.fromstring(junit.of_replay(outcome)).find(".//testcase/*").get("type") == reason


async def test_replay_that_fails_at_the_handshake_ends_its_session(settings, record):
    with Scripted(needs_token) as server:
        with Traffic(settings) as traffic:
            traffic.http(request("tools/call", name="pay"), target=server.url, session="one").reply(result(content=[]))
        with pytest.raises(
            AuditError, match=r"HTTP 401, so it needs other credentials, such as an Authorization header\.$"
        ):
            await again(record, "s1")
    assert (await record.session("s2")).ended_at


async def test_question_that_the_server_no_longer_asks_is_a_difference(settings, record):
    question = {"method": "elicitation/create", "params": {"message": "Go on?"}}
    done = {"resultType": "complete", "content": [{"type": "text", "text": "done"}], "isError": False}
    with Scripted(needs_token) as server:
        with Traffic(settings) as traffic:
            first = request("tools/call", name="wipe", _meta=stateless())
            asking = result(resultType="input_required", inputRequests={"q": question}, requestState="s")
            traffic.http(first, target=server.url).reply(asking)
            first["params"] |= {"requestState": "s", "inputResponses": {"q": {"action": "accept"}}}
            traffic.http(first | {"id": 2}, target=server.url).reply(result(2, **done))
        outcome = await again(record, 1, headers={"authorization": "right"})
    assert outcome.calls[0].differs == ["questions"]
