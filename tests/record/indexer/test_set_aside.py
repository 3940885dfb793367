"""The indexer always moves on."""

import json
import signal
import subprocess
import sys

import pytest
from hypothesis import Phase, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load
from mcp_audit.protocol import outcome
from mcp_audit.protocol.events import Body, Closed, Joined, Noted, Opened, Passed, Peer, Replied
from mcp_audit.protocol.pairing import frame_pairing, pairer, plain_calls
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.record.evidence import verification
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import health
from mcp_audit.relay.journal.recorder import Recorder
from tests.support import cli, record
from tests.support.traffic import Traffic, error, request, result

FAIL_ON_POISON = """
from mcp_audit.protocol.pairing import frame_pairing, pairer, plain_calls
fill = pairer.fill
def failing(frame, data, body, batch):
    if b"poison" in data:
        {failure}
    fill(frame, data, body, batch)
pairer.fill = frame_pairing.fill = plain_calls.fill = failing
"""


@pytest.fixture
def bug(monkeypatch):
    """Makes the indexer fail on any payload with the word `poison`, until `undo` is called."""
    with monkeypatch.context() as patch:
        for module in (pairer, frame_pairing, plain_calls):
            patch.setattr(module, "fill", module.fill)
        exec(FAIL_ON_POISON.format(failure="raise KeyError(data)"), {})
        yield patch


def traffic_with_poison(settings):
    with Traffic(settings) as wire:
        wire.call("before")
        wire.call("bad_request", {"text": "poison for zoe@example.com"}, caller="bob")
        for _ in range(30):
            wire.call("between")
        wire.call("bad_answer", text="poison")
        wire.call("after")


async def outcomes(settings):
    return [(call.tool, call.status) for call in await record.calls(settings, "-tool:between")]


async def test_an_event_that_fails_is_set_aside_shown_and_indexed_later(any_settings, bug, caplog, tmp_path):
    traffic_with_poison(any_settings)
    assert await outcomes(any_settings) == [("before", "ok"), ("bad_answer", "unanswered"), ("after", "ok")]
    assert len(await record.calls(any_settings, "tool:between status:ok")) == 30
    assert "3 events are set aside" in caplog.text and "zoe@" not in caplog.text
    [kept] = await record.frames(any_settings, "zoe@example.com")
    assert (kept.method, kept.caller) == ("recorder/set_aside", "bob") and "KeyError" in kept.head
    assert "3 events are set aside" in cli.run("verify").stderr
    assert "could not be indexed" in cli.run("check", "--fail-on", "drift", code=1).stdout

    bug.undo()
    cli.run("checkpoint", "-o", tmp_path / "checkpoint")
    assert cli.run("reindex").stdout == "Indexed 3 events.\n"
    assert {("bad_request", "ok"), ("bad_answer", "ok")} < set(await outcomes(any_settings))
    assert {each["errors"] for each in cli.read("stats") + cli.read("sessions")} == {0}
    cli.run("verify", "--checkpoint", tmp_path / "checkpoint")
    [answered] = await record.calls(any_settings, "tool:bad_answer")
    assert answered.frames[-1].data["result"]["content"][0]["text"] == "poison"
    assert [frame.kind for frame in await record.frames(any_settings, "zoe@example.com")] == ["req"]
    assert cli.run("verify").stderr == ""
    assert "apart from its exchange" in cli.run("check", "tool:bad_answer", "--fail-on", "protocol", code=1).stdout


async def test_a_late_answer_on_stdio_gives_its_call_its_outcome(settings, bug):
    with Traffic(settings) as wire:
        pipe = wire.stdio().from_client(request("tools/call", name="pay"))
        pipe.from_server(result(isError=True, content=[{"type": "text", "text": "poison"}])).close()
    assert await outcomes(settings) == [("pay", "unanswered")]
    bug.undo()
    cli.run("reindex")
    [call] = await record.calls(settings)
    assert (call.status, call.error, call.frames[-1].kind) == ("tool_error", "poison", "resp")
    cli.run("verify")


async def test_probes_that_an_older_version_stored_as_errors_are_corrected(any_settings, monkeypatch, tmp_path):
    with monkeypatch.context() as as_released, Traffic(any_settings) as wire:
        as_released.setattr(outcome, "of_probe", lambda result, _: result)
        as_released.setattr(CallTracker, "_end_ignored_probes", lambda *_: None)
        for code in (-32601, -32603):
            wire.http(request("server/discover")).reply(error(code=code))
        pipe = wire.stdio().from_client(request("server/discover"), request("initialize", 2))
        pipe.from_server(result(2)).close()
        assert len(await record.calls(any_settings, "status:error")) == 3
    cli.run("checkpoint", "-o", tmp_path / "checkpoint")
    assert "Corrected 2 probes" in cli.run("reindex").stdout
    statuses = [call.status for call in await record.calls(any_settings)]
    assert statuses == ["unsupported", "rpc_error", "unsupported", "ok"]
    assert [sum(each["errors"] for each in cli.read(name)) for name in ("stats", "sessions")] == [1, 1]
    cli.run("verify", "--checkpoint", tmp_path / "checkpoint")


@pytest.mark.parametrize(
    "command", [("erase", "zoe@example.com"), ("erase", "caller:bob"), ("prune", "--older-than", "1s")]
)
async def test_erasure_and_retention_reach_what_is_set_aside(settings, home, bug, command):
    traffic_with_poison(settings)
    await record.calls(settings)
    assert b"zoe@" in (home / "audit.db").read_bytes()
    cli.run(*command, "--yes")
    cli.run("erase", "nothing-else", "--yes")
    assert not any(b"zoe@" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    cli.run("verify")


def test_an_event_that_kills_the_process_is_set_aside(settings):
    with Traffic(settings) as wire:
        wire.call("bad", text="poison")
        wire.call("after")
    script = (
        FAIL_ON_POISON.format(failure="import os; os.kill(os.getpid(), 9)")
        + "import mcp_audit; print(*(each.tool for each in mcp_audit.open_record().calls()))"
    )
    runs = []
    while not runs or runs[-1].returncode:
        runs.append(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False))
        assert len(runs) < 6 and runs[-1].returncode in (0, -signal.SIGKILL)
    assert runs[-1].stdout == "after bad\n" and "1 event is set aside" in runs[-1].stderr


async def test_a_failure_that_lies_in_no_event_sets_nothing_aside(settings, monkeypatch):
    with Traffic(settings) as wire:
        wire.call("kept")
    with monkeypatch.context() as patch:
        patch.setattr("mcp_audit.record.indexer.writer._note_lateness", lambda _: 1 / 0)
        with pytest.raises(AuditError, match="ZeroDivisionError"):
            await record.calls(settings)
    assert await outcomes(settings) == [("kept", "ok")]
    assert not await record.frames(settings, "kind:invalid")


async def test_a_journal_that_jammed_version_0_1_0_is_indexed(any_settings):
    with Traffic(any_settings) as wire:
        for size in (2**63, 2**63 - 1, 2**63 - 1):
            peer, body = Peer("shop", "http"), Body(b"", size, False, True, b"{}")
            wire.append(Opened, 100 + size % 7, peer, b"POST /mcp", body)
            wire.append(Replied, 100 + size % 7, 413, b"413", [], None, True, "denied")
        events = [Body(b"1", 1)] * 60_000 + [wire.body(result())]
        wire.http(request("tools/call", name="flood")).reply(end=False)
        wire.append(Passed, 1, "s2c", events, True)
    async with open_store(any_settings, catch_up=False) as opened:
        await opened.wait_until_indexed()
        assert [call.status for call in (await opened.calls()).items] == ["ok", "denied", "denied", "denied"]
        assert await opened.database.read(health.count_set_aside) == 0


NUMBERS = st.sampled_from([0, 1, -1, 200, 202, 404, 2**31, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)])
TEXTS = st.sampled_from(["", "a", "\0", "→" * 300, "recorder/stop", "session/start", "record/erase"])
WORDS = "id method params result error name taskId status task requestState resultType requestId _meta tools"
SCALARS = st.sampled_from([None, True, 1, "1", "", 1e308, float("nan"), 2**70, "\0", "\ud800", "completed", "working"])
VALUES = st.recursive(
    SCALARS | st.sampled_from(["input_required", "task"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=4),
    max_leaves=6,
)
METHODS = st.sampled_from(["initialize", "tools/call", "tools/list", "tasks/get", "notifications/cancelled", "\0"])
MESSAGES = st.fixed_dictionaries({}, optional={"id": SCALARS, "method": METHODS, "params": VALUES, "result": VALUES})
DATA = (MESSAGES | st.lists(MESSAGES, max_size=3)).map(lambda value: json.dumps(value).encode()) | st.binary(max_size=8)
KINDS = st.sampled_from([None, None, None, "stderr", "invalid", "http"])
BODIES = st.builds(
    Body, DATA, NUMBERS, st.booleans(), st.sampled_from([False] * 4 + [True]), DATA, st.none() | TEXTS, KINDS
)
PEERS = st.builds(
    Peer,
    TEXTS,
    st.sampled_from(["http", "stdio", "trail"]),
    st.none() | TEXTS,
    host_pid=st.sampled_from([*range(9), 2**63]),
)
HEADS = st.sampled_from([b"", b"POST /", b"GET /\nlast-event-id: a", b"DELETE /", b"\xff\0", b" "])
SESSIONS = st.sampled_from([None, "a", "b"])
VERDICTS = st.sampled_from([None, None, None, "denied", "transport_error"])
PLAUSIBLE_TIMES = [times.now() - times.DAY * days for days in (0, *[2] * 30)]
START = st.sampled_from([*PLAUSIBLE_TIMES, -1, 2**62, 2**64 - 1]), st.integers(1, 3)
EVENTS = st.one_of(
    st.builds(Opened, *START, PEERS, HEADS, st.none() | BODIES, SESSIONS),
    st.builds(Replied, *START, NUMBERS, HEADS, st.lists(BODIES, max_size=2), SESSIONS, st.booleans(), VERDICTS),
    st.builds(Passed, *START, st.sampled_from(["c2s", "s2c"]), st.lists(BODIES, max_size=2), st.booleans(), VERDICTS),
    st.builds(Joined, *START, TEXTS),
    st.builds(Closed, *START, st.sampled_from(["complete", "client_left", "broken"]), st.none() | TEXTS),
    st.builds(Noted, *START, TEXTS, BODIES, st.none() | PEERS, SESSIONS, st.booleans()),
)


@hypothesis_settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(EVENTS, min_size=20, max_size=40))
async def test_arbitrary_events_are_indexed_to_their_end_and_verify(any_settings, events):
    recorder = Recorder(load())
    for event in events:
        recorder.append(event, 1)
    recorder.close()
    async with open_store(any_settings, catch_up=False) as opened:
        await opened.wait_until_indexed()
        assert not list(opened.indexer.folder.glob("*.seg"))
        assert (await verification.verify(opened)).faults == []
        async for frames in opened.all_frames(""):
            assert all(frame.pretty() is not None for frame in frames)
        assert (await opened.stats("")).total.calls == await opened.count_calls("")
