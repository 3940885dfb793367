import math
import random

import pytest

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError, NotFoundError
from mcp_audit.filters import Facts
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import selection, statistics
from tests.support.traffic import Traffic, error, notification, request, result, stateless

TEXTS = ["plain", "Ölpreis", "100%_sure", "返品 🚀", 'say "hi"\n', "x" * 9000 + "Needle", "a/b\\c"]
FILTERS = [
    *(
        "",
        "tool:read_*",
        "tool:READ_FILE,ölen",
        "-tool:read_file",
        "tool:none",
        "tool:*",
        "method:resources/*",
        "-method:tools/call",
    ),
    *(
        "id:1",
        "id:a*",
        'id:"a_1"',
        "-id:1",
        "dir:s2c",
        "status:error",
        "status:ok",
        "status:401",
        "-status:200",
        "status:slow",
    ),
    *(
        "status:pending,denied",
        "server:b",
        "caller:alice",
        "-caller:alice",
        "caller:ALICE",
        "client:desk*",
        "-client:desk-1",
        "session:s2",
    ),
    *(
        "duration:>500ms",
        "duration:<10ms",
        "-duration:>1s",
        "since:36h",
        "until:12h",
        "since:50h until:3h server:a",
        "-since:1d",
    ),
    *(
        "ölpreis",
        "ÖLPREIS -tool:ölen",
        "needle",
        "-needle",
        "0%_s",
        "%",
        "🚀",
        '"\\"hi\\""',
        "a/b\\c",
        "read_",
        "resources",
        "a_1",
        "plain,返品 -ölen",
    ),
    "absent",
]


@pytest.fixture
async def record(any_settings):
    chance = random.Random(7)
    with Traffic(any_settings) as wire:
        for age in sorted((chance.randrange(times.MINUTE, 3 * times.DAY) for _ in range(260)), reverse=True):
            wire.clock = times.now() - age
            peer = {"server": chance.choice("ab"), "caller": chance.choice(["alice", "bob"])}
            rpc_id, meta = (
                chance.choice([1, "1", "a_1", "ab1", 22]),
                stateless(chance.choice(["desk-1", "Desk-2", "cli"])),
            )
            method = chance.choice(["tools/call"] * 4 + ["resources/read"])
            name = chance.choice(["read_file", "read_dir", "Ölen"])
            exchange = wire.http(
                request(method, rpc_id, name=name, arguments={"text": chance.choice(TEXTS)}, _meta=meta), **peer
            )
            wire.clock += round(chance.lognormvariate(10, 2.5)) % (50 * times.SECOND)
            fate = chance.randrange(12)
            if fate == 0:
                exchange.reply(status=401)
            elif fate == 1:
                exchange.reply(error(rpc_id), status=403, verdict="denied")
            elif fate == 2:
                exchange.reply(notification("notifications/message"), request("ping"), end=False)
            else:
                exchange.reply(result(rpc_id, text=chance.choice(TEXTS), isError=fate == 3))
        async with open_store(any_settings) as opened:
            yield opened


async def everything(pages, *arguments, **options):
    found, cursor = [], None
    while True:
        page = await pages(*arguments, cursor=cursor, **options)
        found += page.items
        if not (cursor := page.next_cursor):
            return found


def facts(call, session, **own):
    at = times.from_datetime(call.started_at)
    known = {
        name: getattr(call, name)
        for name in ("method", "tool", "direction", "server", "session_id", "caller", "status", "http_status")
    }
    duration = times.now() - at if call.duration_ms is None else round(call.duration_ms * 1000)
    payloads = [bytes(frame.payload) for frame in call.frames if frame.kind != "http"]
    known |= {
        "rpc_id": bytes(call.rpc_id).decode(),
        "client": session.client,
        "duration": duration,
        "at": at,
        "payloads": payloads,
    }
    return Facts(**known | own)


async def test_sql_picks_the_very_calls_and_frames_that_match_in_memory(record, monkeypatch):
    monkeypatch.setattr(selection, "_FIRST_WINDOW", 40)
    sessions = {each.id: each for each in await everything(record.sessions, limit=30)}
    calls = [call async for batch in record.all_call_details() for call in batch]
    for text in FILTERS:
        query = record.filter(text)
        expected = [call for call in reversed(calls) if query.matches(facts(call, sessions[call.session_id]))]
        assert [call.id for call in await everything(record.calls, query, limit=70)] == [
            call.id for call in expected
        ], text
        assert (await record.stats(query)).total.calls == await record.count_calls(query) == len(expected), text
        assert bool(expected) != (text in ("absent", "tool:none", "caller:ALICE")), text
        frames = sorted(
            frame.id
            for call in calls
            for frame in call.frames
            if query.matches(
                facts(
                    call,
                    sessions[call.session_id],
                    method=frame.method,
                    rpc_id=None if bytes(frame.rpc_id) == b"null" else bytes(frame.rpc_id).decode(),
                    direction=frame.direction,
                    at=times.from_datetime(frame.at),
                    payloads=[bytes(frame.payload)] * (frame.kind != "http"),
                )
            )
        )
        assert [frame.id for frame in await everything(record.frames, query, limit=200)] == frames, text


async def test_sessions_are_picked_by_their_own_fields_or_by_their_calls(record):
    for text in ("caller:bob", "client:cli server:a", "status:denied", "needle caller:alice", "kind:notif"):
        expected = {call.session_id for call in await everything(record.calls, text, limit=500)}
        assert {each.id for each in await everything(record.sessions, text, limit=25)} == expected != set(), text


async def test_rollups_give_the_same_counts_as_the_calls_and_nearly_the_same_percentiles(record, monkeypatch):
    for text in (
        "",
        "since:50h",
        "since:49h until:90m -tool:read_dir",
        "status:error server:a",
        "since:20h",
        "since:7d",
        "client:desk-1",
        "since:7d -client:desk-1 status:ok",
    ):
        query = record.filter(text)
        exact, steps = await record.stats(query), await record.timeline(query)
        with monkeypatch.context() as patch:
            patch.setattr(statistics, "EXACT_UP_TO", 0)
            rolled, rolled_steps = await record.stats(query), await record.timeline(query)
        assert exact.exact and not rolled.exact and exact.statuses == rolled.statuses
        assert [point.calls for point in steps.items] == [point.calls for point in rolled_steps.items]
        assert sum(point.calls for point in steps.items) == exact.total.calls
        for one, other in zip([exact.total, *exact.items], [rolled.total, *rolled.items], strict=True):
            assert (one.calls, one.errors, one.pending, one.response_bytes) == (
                other.calls,
                other.errors,
                other.pending,
                other.response_bytes,
            )
            assert [other.p50_ms or 0, other.p99_ms or 0] == pytest.approx(
                [one.p50_ms or 0, one.p99_ms or 0], rel=0.045
            )


async def test_percentiles_are_by_nearest_rank(record):
    durations = sorted(call.duration_ms for call in await everything(record.calls, "-status:pending", limit=500))
    total = (await record.stats()).total
    assert (total.p50_ms, total.p95_ms) == tuple(
        durations[math.ceil(share * len(durations)) - 1] for share in (0.5, 0.95)
    )


async def test_an_unknown_id_or_cursor_is_named(any_settings):
    async with open_store(any_settings) as record:
        for some_id in ("7", "s7", "nonsense", "9" * 30, "s\0", "", "٣"):
            with pytest.raises(NotFoundError):
                await record.call_or_session(some_id)
        with pytest.raises(AuditError, match="not a cursor"):
            await record.calls(cursor="1;DROP")


async def test_a_period_finds_frames_that_were_stored_long_after_their_time(any_settings):
    days = [9, 7, 5, 3, 1, 8, 4, 6]
    async with open_store(any_settings) as record:
        with Traffic(any_settings) as wire:
            for age in days:
                wire.clock = times.now() - age * times.DAY + times.HOUR
                wire.http(request("ping", age))
                await record.catch_up()
            for since in range(10):
                for until in range(since):
                    page = await record.frames(f"kind:req since:{since}d until:{until * 24 * 60 + 1}m")
                    found = [int(bytes(frame.rpc_id)) for frame in page.items]
                    assert found == [age for age in days if until < age <= since]
