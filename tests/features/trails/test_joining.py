"""What the agent says, beside what the wire saw."""

import os
import re
import sys
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import mcp_audit
from mcp_audit.base import times
from mcp_audit.base.users import local_user
from mcp_audit.features.trails import claims, reading, report
from mcp_audit.features.trails.diffs import diff
from mcp_audit.features.trails.views import ObservedCall, TrailDetail, TrailEvent
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention import pruning
from tests.support.traffic import Traffic, request, result

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_calls_through_connect_belong_to_the_trail_and_contradict_a_false_claim(mode):
    async with mcp_audit.connect(
        [sys.executable, "-m", "mcp_audit.interfaces.demo.server"], name="desk", mode=mode
    ) as client:
        await client.call_tool("get_order", {"order": 1001})
        async with mcp_audit.trace("clerk", "Find orders") as trail:
            await client.call_tool("get_order", {"order": 777})
            trail.record("EXECUTION", "Found it", {"toolName": "mcp__desk__get_order", "status": "success"})
            await mcp_audit.wrap_agent(client).call_tool("get_order", {"order": 778})
    found = mcp_audit.open_record().trail(trail.id)
    call, claim, second, admitted = found.timeline
    assert (call.tool, call.status, call.inferred, call.flagged) == ("get_order", "tool_error", False, True)
    assert (claim.call_id, admitted.call_id, admitted.level, found.flags) == (call.id, second.id, "error", 1)
    text = report.render(found)
    assert f"**Flag:** Claims success, but call {call.id} of get\\_order ended as tool\\_error." in text
    assert "no order" not in text


async def test_other_calls_are_inferred_from_the_host_or_caller_within_the_span(any_settings):
    me = {"caller": local_user(), "identity": "user"}
    with Traffic(any_settings, caller="stranger") as wire, mcp_audit.trace("other", "Else") as other:

        def call(tool, **peer):
            wire.clock = times.now() - 1000
            wire.call(tool, ms=1, **peer)

        call("too early", **me)
        with mcp_audit.trace("agent", "Task") as trail:
            call("linked", trace_id=trail.id)
            header = {"traceparent": trail.traceparent}
            wire.clock = times.now() - 1000
            wire.http(request("tools/call", name="by header"), headers=header).reply(result())
            call("hosted", host_pid=os.getpid())
            call("mine", **me)
            call("only in a span", trace_id="f" * 32, instance="span", **me)
            call("of another trail", trace_id=other.id, instance="other", **me)
            call("audit_record_event", **me)
            call("a stranger's", instance="stranger")
        call("too late", **me)
    async with open_store(any_settings) as record:
        found = await reading.trail(record, trail.id)
    assert [(each.tool, each.link) for each in found.timeline] == [
        ("linked", "trace"),
        ("by header", "trace"),
        ("hosted", "host"),
        ("mine", "caller"),
        ("only in a span", "caller"),
    ]


@pytest.mark.parametrize(
    ("story", "flagged"),
    [
        ("ok success", []),
        ("bad success", [1]),
        ("bad error", []),
        ("bad ok success", []),
        ("ok bad success", [2]),
        ("bad success ok success", [1]),
        ("ok bad success error", []),
        ("ok bad success ok error success", []),
        ("ok bad success success", [2]),
        ("bad error success", [2]),
        ("bad ok success ok verified", []),
        ("bad verified", [1]),
        ("success bad", [0]),
        ("ok neighbour success", []),
        ("neighbour success", [1]),
        ("success", []),
    ],
)
def test_a_claim_is_held_to_the_call_that_it_speaks_of(story, flagged):
    assert [int(event.id) for event in compared(story) if event.flag] == flagged


@pytest.mark.parametrize(
    ("story", "verdicts"),
    [
        ("ok success verified", "confirmed not_seen"),
        ("ok success ok verified", "confirmed confirmed"),
        ("success", "not_seen"),
        ("ok success success success", "confirmed not_seen not_seen"),
        ("cancelled success", "contradicted"),
        ("cancelled error", "confirmed"),
        ("ok error", "contradicted"),
        ("pending success", "not_seen"),
    ],
)
def test_each_claim_gets_a_verdict(story, verdicts):
    assert [event.verdict for event in compared(story)] == verdicts.split()
    assert compared("success", calls_deleted=True)[0].verdict == "deleted"


@pytest.mark.parametrize(
    ("names", "call_ids"),
    [
        ("mcp__bank__search", [None]),
        ("mcp__git__search", [None]),
        ("mcp__docs__search mcp__docs__search", [1, None]),
        ("GitHub.search mcp__plugin_github_github__search", [2, None]),
        ("search mcp__github__search search", [1, 2, None]),
        ("functions.search", [2]),
    ],
)
def test_a_claim_that_names_a_server_is_confirmed_only_by_that_server(names, call_ids):
    calls = [
        ObservedCall(number, NOON, "s1", server, "tools/call", "search", "ok", number, "trace", False)
        for number, server in enumerate(("docs", "server-github"), 1)
    ]
    later = NOON + timedelta(seconds=1)
    events = [
        TrailEvent("e", later, "EXECUTION", "info", "", {"toolName": name, "status": "ok"}) for name in names.split()
    ]
    claims.compare(events, calls)
    assert [event.call_id for event in events] == call_ids


def compared(story, **options):
    events, calls = [], []
    statuses = {
        "ok": "ok",
        "bad": "tool_error",
        "neighbour": "tool_error",
        "cancelled": "cancelled",
        "pending": "pending",
    }
    for place, word in enumerate(story.split()):
        at = NOON + timedelta(seconds=place)
        if word in statuses:
            link, status = "caller" if word == "neighbour" else "trace", statuses[word]
            calls.append(ObservedCall(place, at, "s1", "shop", "tools/call", "buy", status, 5, link, link != "trace"))
        else:
            phase, status = ("VERIFICATION", "success") if word == "verified" else ("EXECUTION", word)
            events.append(TrailEvent(str(place), at, phase, "info", "", {"toolName": "buy", "status": status}))
    claims.compare(events, calls, **options)
    return events


@cache
def rendered(text):
    event = TrailEvent("e", NOON, "DECISION", "info", text, {text + "k": text, "before": "-", "after": text + "+"})
    trail = TrailDetail(
        "0" * 32, "s1", "a" + text, None, text, "active", NOON, NOON, None, None, 1, 0, 0, text, 0, 0, True, 0, [event]
    )
    return MarkdownIt("commonmark").enable("table").render(report.render(trail))


_MARKUP = [
    "\n",
    "\r",
    " ",
    "    ",
    "- ",
    "# ",
    "1. ",
    "*observed*",
    "```",
    "`",
    "<b>",
    "[a](b)",
    "|",
    "===",
    "---",
    "\\",
    "语",
]


@given(st.lists(st.sampled_from(_MARKUP), max_size=12).map("".join))
def test_an_agent_cannot_write_markup_into_its_report(text):
    def tags(html):
        return [tag for tag in re.findall(r"<(\w+)", html) if tag not in ("p", "blockquote")]

    assert tags(rendered(text)) == tags(rendered("x"))


_LINES = st.lists(st.sampled_from("abc"), min_size=1, max_size=4)


@given(_LINES, _LINES)
def test_a_short_diff_holds_both_sides(old, new):
    lines = diff("\n".join(old), "\n".join(new))
    assert [line[1:] for line in lines if line[0] in " -"] == (old if old != new else [])
    assert [line[1:] for line in lines if line[0] in " +"] == (new if old != new else [])


def test_diffs_take_json_and_long_texts():
    assert diff({"b": 1, "a": 2}, {"a": 2, "b": 3}) == [" {", '   "a": 2,', '-  "b": 1', '+  "b": 3', " }"]
    assert diff(None, "new") == ["+new"]
    assert len(diff("a\nb\n" * 20_000, "b\nc\n" * 20_000)) == 80_001


async def test_a_trail_says_when_traffic_from_its_time_was_deleted(settings):
    with Traffic(settings) as wire:
        wire.call("earlier", server="other")
        with mcp_audit.trace("agent", "Task") as trail:
            wire.clock = times.now() - 1000
            wire.call("pay", failed=True, ms=1, trace_id=trail.id)
    async with open_store(settings) as record:
        (call,) = (await reading.trail(record, trail.id)).timeline
        await pruning.delete_session(record, "s1")
        assert (await reading.trail(record, trail.id)).removals == 0
        await pruning.delete_session(record, call.session_id)
        found = await reading.trail(record, trail.id)
    assert (found.calls, found.removals) == (0, 1)
    assert "contradictions may be missing" in report.render(found)
