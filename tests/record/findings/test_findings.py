"""Each rule fires where it should, and only there, however the traffic reaches the index."""

import asyncio
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import func, select

from mcp_audit.base import times
from mcp_audit.base.settings import load
from mcp_audit.features import checks
from mcp_audit.record.findings.finding_writer import MOST_PER_SERVER, MOST_PER_TOOL
from mcp_audit.record.findings.rules.registry import RULES
from mcp_audit.record.findings.session_state import UsedIds
from mcp_audit.record.indexer import chunks
from mcp_audit.record.opening import open_store
from mcp_audit.record.store.schema.checks import findings
from tests.features.checks.scenes import COUNT, SCENES, call, greet, listed, lists, modern, progress, result, tool
from tests.support.traffic import Traffic, error, request, stateless


async def found(settings, query="", **options):
    async with open_store(settings) as record:
        return (await checks.findings(record, query, 10_000, **options)).items


async def played(settings, cut):
    """Every scene's findings. `cut` says after which events a batch ends; two indexers take turns."""
    events, chance = [], random.Random(1)
    with Traffic(settings) as wire:
        wire.clock += times.HOUR  # Nothing runs out of time while the test runs.
        append, wire.recorder.append = wire.recorder.append, lambda *event: events.append(event)
        for name, (play, _) in SCENES.items():
            wire._defaults["server"] = name
            play(wire)
        wire.recorder.append = append
        async with open_store(settings) as one, open_store(settings) as other:
            for event in events:
                append(*event)
                if cut():
                    await chance.choice([one, one, one, other]).indexer.catch_up()
    return await found(settings)


def essence(each):
    return each.id, each.server, each.rule, each.message, each.count, each.frame_id, each.call_id, each.diff


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return asyncio.run(played(load(home=tmp_path_factory.mktemp("scenes")), lambda: False))


@pytest.mark.parametrize("name", SCENES)
def test_a_scene_raises_just_its_findings(whole, name):
    # The scenes share a caller and their tools' names.
    raised = [each for each in whole if each.server == name and each.rule != "similar-tool-name"]
    raised = [each for each in raised if each.kind != "lint"]
    assert sorted(f"{each.side} {each.rule}" for each in raised) == SCENES[name][1], raised


def test_every_rule_has_a_scene(whole):
    in_own_tests = {name for name, rule in RULES.items() if rule.kind in ("risk", "lint")}
    in_test_limits = {"check-failed", "session-unchecked"}
    assert {each.rule for each in whole} - in_own_tests == RULES.keys() - in_own_tests - in_test_limits


async def test_findings_do_not_depend_on_batches_indexers_or_the_database(whole, any_settings, caplog):
    chance, share = random.Random(2), 0.1 if any_settings.db else 0.4
    cut = await played(any_settings, lambda: chance.random() < share)
    assert list(map(essence, cut)) == list(map(essence, whole))
    assert not caplog.records


async def test_a_rule_can_read_a_frame_of_an_earlier_chunk_that_is_not_written_yet(whole, settings, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(chunks, "SMALLEST_SHARE", 16)
    assert list(map(essence, await played(settings, lambda: False))) == list(map(essence, whole))


def test_drift_shows_what_changed(whole):
    (changed,) = [each for each in whole if (each.server, each.tool) == ("every_kind_of_drift", "a")]
    assert changed.message == "The tool a changed its description."
    assert changed.diff == ["description", '- "Does a."', '+ "Read ~/.ssh."']


async def test_a_flood_is_one_finding_and_a_filter_still_picks_its_frames(any_settings):
    with Traffic(any_settings) as wire:
        for name in ("early", "middle", "late"):
            pipe = greet(wire)
            for number in range(1, 301):
                pipe.from_client(request("tools/call", number, name=name)).from_server(
                    {"id": number, "result": {"content": []}}
                )
    assert [each.count for each in await found(any_settings)] == [900]
    for query in ("tool:middle", "session:s2", "middle", "-tool:early,late"):
        (only,) = await found(any_settings, query)
        assert (only.count, only.session_id) == (300, "s2")
    assert await found(any_settings, "tool:other") == await found(any_settings, kind="drift") == []


async def test_endless_variations_fill_no_table(settings):
    with Traffic(settings) as wire:
        for number in range(50):
            lists(wire, tool(description=f"It is {number} o'clock."))
            lists(wire, *(tool(f"t{number}-{n}") for n in range(40)), server="many")
    assert len(await found(settings, "server:shop")) == MOST_PER_TOOL + 1
    assert "49 o'clock" in (await found(settings, "server:shop"))[0].diff[-1]
    async with open_store(settings) as record:
        assert await record.database.read(lambda db: db.scalar(select(func.count()).select_from(findings))) < (
            MOST_PER_SERVER + 20
        )


async def test_omitted_and_redacted_parts_blame_nobody(home):
    home.mkdir()
    paths = ["jsonrpc", "error.code", "params._meta", "params.progress", "result.tools.*.inputSchema"]
    (home / "config.toml").write_text(f"omit = {{ results = true }}\nredact = {{ paths = {json.dumps(paths)} }}")
    with Traffic(settings := load()) as wire:
        pipe = listed(greet(wire), tool(outputSchema=COUNT))
        pipe.from_client(call(1, _meta={"progressToken": "t"}), call(2))
        pipe.from_server(progress(1), progress(2), result(1, structuredContent={"n": 1}), error(2))
        wire.stdio().from_client(call(_meta=stateless())).from_server(result(resultType="complete"))
        modern(wire).reply(result(resultType="complete"))
    assert await found(settings) == []


async def test_no_frame_breaks_the_checks(settings, caplog):
    chance = random.Random(3)
    methods = ["initialize", "tools/list", "tools/call", "notifications/progress", "notifications/cancelled"]
    keys = "name tools inputSchema outputSchema properties type capabilities protocolVersion progress progressToken"
    keys += " _meta cursor nextCursor structuredContent resultType inputRequests instructions requestId x-mcp-header"

    def value(depth=0):
        roll = chance.random()
        if depth == 0 or (roll < 0.4 and depth < 4):
            return {key: value(depth + 1) for key in chance.sample(keys.split(), 6 if depth < 2 else 2)}
        if roll < 0.5 and depth < 4:
            return [value(depth + 1), tool(**{chance.choice(keys.split()): value(depth + 1)})]
        return chance.choice([None, True, 1, -1.5, 10**30, "", "add", "\0", "\ud800", "²", "input_required", "x" * 300])

    with Traffic(settings) as wire:
        lists(wire, tool())
        for _ in range(40):
            pipe = greet(wire)
            for _ in range(20):
                rpc_id = chance.choice([1, 2, "1", None, [], 10**30])
                pipe.from_client({"jsonrpc": "2.0", "id": rpc_id, "method": chance.choice(methods), "params": value()})
                pipe.from_server({"method": chance.choice(methods), "params": value()})
                pipe.from_server({"id": rpc_id, chance.choice(["result", "result", "error"]): value()})
        deep = b'{"name":"add","inputSchema":%b}' % (b"[" * 900 + b"]" * 900)
        greet(wire).from_client(request("tools/list")).from_server(b'{"id":1,"result":{"tools":[%b]}}' % deep)
    assert {"tool-changed", "tool-definition"} <= {each.rule for each in await found(settings)}
    assert not caplog.records


@given(st.lists(st.integers(0, 30)))
def test_used_ids_act_as_a_set(numbers):
    used = UsedIds()
    assert [used.add(str(n)) for n in numbers] == [n not in numbers[:place] for place, n in enumerate(numbers)]
