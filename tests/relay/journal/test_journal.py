import os
import resource
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load, state
from mcp_audit.protocol.events import Body, Passed, Peer
from mcp_audit.relay.journal import reader
from mcp_audit.relay.journal import writer as journal
from mcp_audit.relay.journal.recorder import Recorder, RecordingError
from mcp_audit.relay.journal.writer import Journal
from tests.support import record, traffic


def event(number, size=10):
    return Passed(number, 1, "c2s", [Body(b"x" * size, size)])


def written(folder, events):
    writer = Journal(folder, "launch")
    for each in events:
        writer.append(each)
    writer.close()
    return journal.segment_path(folder, writer.run, 1)


def read_all(folder, limit=2**20):
    (run,), position, found, damaged = reader.runs(folder), reader.START, [], 0
    while True:
        read = run.read(position, limit)
        position, damaged = read.position, damaged + read.damaged
        found += [each.at for each in read.events]
        if read.exhausted:
            return found, damaged


@pytest.mark.parametrize("limit", [16, 100, 2**20])
def test_events_come_back_in_order_across_segments(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(journal, "SEGMENT_SIZE", 500)
    written(tmp_path, [event(number, number * 13 % 700) for number in range(60)])
    assert len(list(tmp_path.glob("*.seg"))) > 10
    assert read_all(tmp_path, limit) == (list(range(60)), 0)


def test_a_run_is_alive_until_its_writer_lets_go(tmp_path):
    writer = Journal(tmp_path, "launch")
    assert reader.runs(tmp_path)[0].alive
    writer.close()
    assert not reader.runs(tmp_path)[0].alive


def test_half_a_record_is_awaited_from_a_live_writer_and_given_up_from_a_dead_one(tmp_path):
    writer = Journal(tmp_path, "launch")
    writer.append(event(1))
    writer.append(event(2))
    path = journal.segment_path(tmp_path, writer.run, 1)
    os.truncate(path, path.stat().st_size - 3)
    assert read_all(tmp_path) == ([1], 0)
    writer.close()
    found, damaged = read_all(tmp_path)
    assert found == [1] and damaged > 0


def test_damage_costs_only_the_record_that_it_hits(tmp_path):
    path = written(tmp_path, [event(number) for number in range(8)])
    whole = path.read_bytes()

    @given(st.integers(len(journal.SIGNATURE), len(whole) - 1), st.integers(1, 255))
    def check(place, flip):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ flip]) + whole[place + 1 :])
        found, damaged = read_all(tmp_path)
        assert len(found) == 7 and found == sorted(found) and damaged

    check()


def test_a_newer_journal_is_left_alone(tmp_path):
    path = written(tmp_path, [event(1)])
    path.write_bytes(path.read_bytes().replace(b"journal 1", b"journal 2"))
    with pytest.raises(AuditError, match="newer mcp-audit"):
        read_all(tmp_path)


@pytest.fixture
def room():
    """Sets how large a file may grow, as a full disk would."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    signal.signal(signal.SIGXFSZ, handler)


LARGE = traffic.request("ping", padding="x" * 3_000_000)


async def test_a_failed_write_refuses_and_leaves_the_journal_whole(settings, room):
    with traffic.Traffic(settings) as wire:
        room(2_000_000)
        with pytest.raises(RecordingError, match="cannot be written"):
            wire.http(LARGE)
        room(None)
        wire.call("later")
    assert [call.tool for call in await record.calls(settings)] == ["later"]
    assert not await record.frames(settings, "kind:event method:recorder/damage")


async def test_forwarding_unrecorded_leaves_a_gap_on_record(room):
    settings = load(on_record_failure="forward")
    wire = traffic.Traffic(settings)
    recorder: Recorder = wire.recorder
    channel = recorder.open(Peer("shop", "stdio"))
    room(2_000_000)
    channel.passed("c2s", [wire.body(LARGE), wire.body(LARGE)])
    room(None)
    recorder.close()
    (gap,) = await record.frames(settings, "kind:event method:recorder/gap")
    assert gap.data["frames"] == 2


def test_closing_writes_the_events_that_wait_for_a_shared_write(settings):
    recorder = Recorder(settings)
    recorder.defer_while(["unsent"])
    recorder.note("test/deferred", {})
    [segment] = state.journal_folder(settings).glob("*.seg")
    assert b"test/deferred" not in segment.read_bytes()
    recorder.close()
    assert b"test/deferred" in segment.read_bytes() and b"recorder/stop" in segment.read_bytes()
