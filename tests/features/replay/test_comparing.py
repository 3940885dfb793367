"""What counts as a change between two runs, and what does not."""

import json
import re
import time
from base64 import b64encode
from datetime import UTC, datetime, timedelta, timezone
from hashlib import sha256
from uuid import NAMESPACE_DNS, uuid3, uuid5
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
from tests.support.cli import run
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


def passed_on(tool, name, *values):
    """Two runs in which a tool gives a value, and a later call accepts whatever it is sent."""
    return tuple([(tool, {}, {name: value}), ("use", {name: value}, "Yes.")] for value in values)


def ahead(*seconds):
    """Two runs with a time that lies so far ahead of each one's clock."""
    moments = (at + timedelta(seconds=lead) for at, lead in zip((FIRST, SECOND), seconds, strict=True))
    return tuple(answers({"expires_at": at.isoformat()}) for at in moments)


def three_orders(*numbers):
    created = [("create_order", {}, {"id": n}) for n in numbers]
    return [*created, order(numbers[0])[1], ("list_orders", {}, [{"id": n} for n in numbers])]


SAME = {
    "ids that no later call sends": (three_orders(1, 2, 3), three_orders(40, 41, 42)),
    "ids that overlap": (three_orders(1, 2, 3), three_orders(2, 3, 4)),
    "hex that is all digits": passed_on("save", "note_id", "note_a81f3c9e", "note_12345678"),
    "base64 that seems to have a prefix": passed_on("save", "id", "Xk29vLq8Ab3dE5fG", "ab_9vLq8Zz3dE5fQ"),
    "hex that seems to be a UUID": passed_on("save", "id", "e97e0e6df7d7b11110223e88eca8ef1c", A.replace("-", "")),
    "ids from zero": passed_on("save", "id", 0, 3),
    "random id from a lookup": passed_on("find_user", "id", A, B),
    "cursor from a lookup": passed_on("search", "cursor", "page_17", "page_18"),
    "new id that a lookup repeats": tuple([order(n)[0], ("search", {}, [{"id": n}]), order(n)[1]] for n in (1, 9)),
    "expiry": ahead(45, 46),
    "time of the server's start": ahead(-40, -1),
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
DOUBTFUL = {
    "lookup": passed_on("find_customer", "customer_id", 17, 18),
    "lookup in prose": tuple(
        [("top", {}, f"Top: BUG-{n}"), ("close", {"ticket": f"BUG-{n}"}, "Yes.")] for n in (17, 99)
    ),
    "digest": passed_on("store", "sha256", *(sha256(each).hexdigest() for each in (b"a", b"b"))),
    "unnamed digest": passed_on("store", "blob", *(sha256(each).hexdigest() for each in (b"a", b"b"))),
    "version 5 UUID": passed_on("save", "id", *(str(uuid5(NAMESPACE_DNS, each)) for each in "ab")),
    "other prefix": passed_on("save", "id", "ord_a81f3c9e", "cus_b92e4d0f"),
    "UUID became a number": passed_on("save", "id", A, "17"),
    "cut id": passed_on("save", "id", "ord_a81f3c9e", "ord_"),
}
CHANGED = {
    **{
        f"broken id that is passed on: {new}": passed_on("save", "id", old, new)
        for old, broken in {
            "ord_a81f3c9e": ("undefined", "ord_undefined", "[object Object]", "None", "ord_00000000"),
            5123: (0, -1, -5123, 5123.5),
            A: ("00000000-0000-0000-0000-000000000000",),
        }.items()
        for new in broken
    },
    "id that was issued twice": (three_orders(1, 2, 3), three_orders(40, 41, 41)),
    "broken id that no later call sends": (three_orders(1, 2, 3), three_orders(40, 41, 0)),
    "version 3 UUID": tuple(answers(str(uuid3(NAMESPACE_DNS, each))) for each in "ab"),
    "checksum that looks like a UUID": tuple(answers({"md5": each.replace("-", "")}) for each in (A, B)),
    "expiry that has passed": ahead(45, -30),
    "expiry that came closer": ahead(45, 15),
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


@pytest.mark.parametrize("name", DOUBTFUL)
async def test_doubtful_value_differs_until_its_argument_is_named(compared, name):
    found = await compared(*DOUBTFUL[name])
    assert found.differs
    assert not any(each.carried for each in found.calls)
    argument = re.search(r"--carry (\w+)", " ".join(found.calls[0].notes))[1]
    assert not (await compared([], [], carry=(argument,))).differs


async def test_naming_an_argument_lets_no_broken_id_pass(compared):
    assert (await compared(*passed_on("save", "id", 17, -1), carry=("id",))).differs


@pytest.mark.parametrize(("old", "new"), [((5, 5), (7, 8)), ((5, 6), (7, 7))])
async def test_id_that_repeats_in_one_run_differs_and_the_latest_is_sent(compared, old, new):
    found = await compared(order(old[0]) + order(old[1]), order(new[0]) + order(new[1]))
    assert [each.differs for each in found.calls] == [[], [], ["result"], []]
    assert "issued this id twice" in found.calls[2].notes[0]
    assert found.calls[3].carried[0].after == str(new[1])


async def test_id_that_is_never_sent_differs_with_advice(compared):
    assert "--ignore" in (await compared(order(1)[:1], order(9)[:1])).calls[0].notes[0]


@pytest.mark.parametrize("name", ["text", "content", "*xt"])
async def test_short_name_hides_only_data(compared, name):
    old, new = ({"text": n, "content": n} for n in (1, 2))
    found = await compared(answers({"md5": "a"}, "70", old), answers({"md5": "b"}, "84", new), ignore=(name,))
    assert [each.differs for each in found.calls[:2]] == [["result"], ["result"]]
    assert sum(len(each.changes) for each in found.calls[2:]) == 1


@pytest.mark.parametrize("path", ["$.result.content", "content[*].text", "content[0]", "result.content[0].text"])
async def test_changed_result_that_is_ignored_whole_fails(compared, path):
    found = await compared(answers("70"), answers("84"), ignore=(path,))
    assert (found.calls[0].differs, "--mask" in found.calls[0].notes[0]) == (["unchecked"], True)


@pytest.mark.parametrize("form", ["%c", "%I:%M:%S %p"])
def test_file_keeps_the_zone_of_its_local_times(settings, tmp_path, form):
    files = [tmp_path / "old.jsonl", tmp_path / "new.jsonl"]
    with pytest.MonkeyPatch.context() as patch:
        for number, (file, at, zone) in enumerate(zip(files, (FIRST, SECOND), ("EST5", "IST-5:30"), strict=True), 1):
            patch.setenv("TZ", zone)
            time.tzset()
            write(settings, file.name, at, answers(f"Made {at.astimezone():{form}}."))
            run("export", f"session:s{number}", "-o", file)
    time.tzset()
    assert "(current time)" in run("diff", *files).stdout
    files[0].write_text(files[0].read_text().replace(',"utc_offset":-18000', ""))
    assert "Set TZ" in run("diff", *files, code=1).stdout


def test_accepted_local_time_moves_into_the_zone_of_the_file():
    here, there = (Clock([(FIRST.timestamp(), FIRST.timestamp())], hours * 3600) for hours in (1, -5))
    assert [moved(text, here, 0, there) for text in ("15:05:07", "14:05:07")] == ["09:05:07", "14:05:07"]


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
