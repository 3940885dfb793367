"""The commands as people run them, beside recorders that are live or were killed."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import httpx
import pytest
from click.testing import CliRunner

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load, state
from mcp_audit.interfaces.api.app import create_app
from mcp_audit.interfaces.cli.main import cli
from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention.backup import backup
from tests.record.evidence.scenes import CUSTOMER, holders, scalar, traffic_from, verified
from tests.support.cli import COMMAND, run
from tests.support.traffic import Traffic, request

ECHO = "import sys\nfor line in sys.stdin: print(line.replace('method', 'result'), end='', flush=True)"


def command(*arguments, code=0):
    """In this process, which is quicker."""
    done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


@pytest.fixture
def recorded(settings):
    with traffic_from(settings, times.now() - 40 * times.DAY) as traffic:
        traffic.call("search", {"q": "hats"})
        traffic.clock = times.now() - times.HOUR
        traffic.call("lookup", {"email": CUSTOMER})
    return settings


def test_verify_names_the_first_bad_frame_and_exits_1(recorded):
    assert "The record verifies: 2 sessions, 2 calls and 6 frames" in run("verify").stdout
    with closing(sqlite3.connect(state.database(recorded))) as database, database:
        database.execute("UPDATE frames SET payload = replace(payload, 'done', 'fine') WHERE id IN (3, 5)")
    assert "First: Frame 3 or the row of call 1 was changed." in run("verify", code=1).stdout
    assert [fault["frame"] for fault in json.loads(command("verify", "--json", code=1))["faults"]] == [3, 5]


def test_a_third_party_needs_only_files(recorded, tmp_path, monkeypatch):
    head, key, proof, copy = (tmp_path / name for name in ("head", "key", "proof", "copy.db"))
    head.write_bytes(b"\xef\xbb\xbf" + 2 * command("checkpoint").replace("\n", "\r\n").encode())
    key.write_bytes(command("checkpoint", "--public-key").replace("\n", "\r\n").encode())
    assert key.read_text() == (recorded.home / "chain.pub").read_text()
    command("checkpoint", "--session", "s2", "-o", proof)
    command("backup", copy)
    monkeypatch.setenv("MCP_AUDIT_HOME", str(tmp_path / "auditor"))
    for subject in (("--proof", proof), ("--db", copy)):
        assert "through 1 checkpoint" in command("verify", *subject, "--checkpoint", head, "--public-key", key)
        assert "taken on trust" in command("verify", *subject)
    assert "no chain of node" in command("verify", "--checkpoint", head, code=1)


def test_commands_that_delete_count_first_and_need_consent(recorded):
    for arguments, what in [
        (("erase", CUSTOMER), "the payloads of 2 frames (1 call)"),
        (("prune", "--older-than", "30d", "--payloads-only"), "the payloads of 2 frames"),
        (("prune", "--older-than", "30 days"), "1 session, 1 call and 3 frames"),
        (("prune", "--session", "s2"), "1 session, 1 call and 2 frames"),
    ]:
        before = command("checkpoint")
        assert what in command(*arguments, "--dry-run", "--yes")
        with pytest.raises(AuditError, match="Nothing was done"):
            command(*arguments)
        assert command("checkpoint") == before
        assert what in command(*arguments, "--yes")
        command("verify")
    assert "Nothing matches" in command("erase", CUSTOMER)
    assert "Nothing to remove" in command("prune", "--older-than", "2001-01-01")


def test_erase_says_what_it_cannot_reach(recorded, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_LOG_FILE", "/var/log/mcp.jsonl")
    assert "Beyond reach: log files such as /var/log/mcp.jsonl, exports, backups" in command("erase", "hats", "-y")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("erase --yes", "The filter is empty"),
        ("prune --yes", "Say what to remove"),
        ("prune --older-than 30 --yes", "is not a time"),
        ("prune --older-than 2999-01-01 --yes", "still to come"),
        ("prune --max-size 500 --yes", "room for nothing"),
        ("prune --session s9 --yes", "There is no session"),
        ("verify --db typo.db", "There is no record at"),
        ("verify --checkpoint home/node.id", "is not a checkpoint"),
        ("verify --public-key home/node.id", "holds no Ed25519 public key"),
        ("verify --proof absent", "Could not read"),
        ("backup home/audit.db --overwrite", "is the record itself"),
        ("backup home/node.id", "exists already"),
        ("backup home", "is not a file"),
        ("backup no/such/folder.db", "Could not write"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(recorded, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    state.node_name(recorded)
    with pytest.raises(AuditError, match=message):
        command(*arguments.split())


async def test_the_api_deletes_a_session_and_gives_proofs(recorded):
    headers = {"authorization": f"Bearer {state.admin_token(recorded)}"}
    async with open_store(recorded) as record:
        transport = httpx.ASGITransport(create_app(recorded, record))
        async with httpx.AsyncClient(transport=transport, base_url="http://admin/api/v1", headers=headers) as api:
            assert b"hats" in (await api.get("sessions/s1/proof")).content
            assert (await api.get("checkpoint")).json()["items"][0]["frame"] == 7  # The proof was logged.
            assert (await api.delete("sessions/s1", headers={"authorization": ""})).status_code == 401
            assert (await api.delete("sessions/s1?dry_run=perhaps")).status_code == 400
            for path in ("sessions/s1?dry_run=true", "sessions/s1"):
                assert (await api.delete(path)).json() == {"sessions": 1, "calls": 1, "frames": 2}
            assert (await api.delete("sessions/s1")).status_code == 404
        await verified(record)


async def test_verify_and_backup_hold_while_traffic_flows(record, tmp_path):
    stopping, done = asyncio.Event(), threading.Event()

    def flow():
        with Traffic(record.settings) as traffic:
            while not done.wait(0.005):
                traffic.call("search")

    async with open_store(record.settings) as resident, asyncio.TaskGroup() as tasks:
        tasks.create_task(asyncio.to_thread(flow))
        tasks.create_task(resident.indexer.run(stopping))
        try:
            sizes = set()
            while len(sizes) < 4:
                sizes.add((await verified(record)).frames)
            if record.database.path:
                await backup(record.database, tmp_path / "copy.db")
                async with open_store(load(db=str(tmp_path / "copy.db"))) as copy:
                    assert (await verified(copy)).frames >= max(sizes)
        finally:
            stopping.set()
            done.set()


async def test_the_record_of_a_killed_shim_verifies(record):
    shim = subprocess.Popen([*COMMAND, "--", sys.executable, "-c", ECHO], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with shim:
        for number in range(20):
            shim.stdin.write(json.dumps(request("ping", number)).encode() + b"\n")
            shim.stdin.flush()
            shim.stdout.readline()
        shim.kill()
    await record.indexer.catch_up()
    assert await scalar(record, "SELECT count(*) FROM frames WHERE method = 'recorder/crash'") == 1
    assert (await verified(record)).calls == 20


SLOWLY = """
import sys
from mcp_audit.interfaces.cli.main import cli
from mcp_audit.record.retention import erasure
from mcp_audit.record.retention import pruning
pruning._STEP_FRAMES = erasure._STEP = 10
pruning.PAUSE = erasure.PAUSE = 0.001
cli(sys.argv[1:])
"""


@pytest.mark.parametrize("arguments", [("erase", CUSTOMER), ("prune", "--older-than", "1d")], ids=["erase", "prune"])
async def test_a_command_that_is_killed_midway_leaves_a_sound_record_and_can_be_finished(record, arguments):
    with traffic_from(record.settings, times.now() - 2 * times.DAY) as traffic:
        for _ in range(600):
            traffic.call("lookup", {"email": CUSTOMER}, CUSTOMER)
    await record.indexer.catch_up()
    untouched = await record.last_frame_id()
    with subprocess.Popen([sys.executable, "-c", SLOWLY, *arguments, "--yes"]) as process:
        while await record.last_frame_id() < untouched + 3:
            assert process.poll() is None
            await asyncio.sleep(0.003)
        process.kill()
    assert 0 < await record.count_calls(CUSTOMER) < 600
    report = await verify(record)
    assert report.ok
    assert bool(report.warnings) == (arguments[0] == "erase")
    await asyncio.to_thread(command, *arguments, "--yes")
    assert not (await verified(record)).warnings
    assert await (holders(record, CUSTOMER) if arguments[0] == "erase" else record.count_calls()) in (set(), 0)


def test_the_first_verify_in_a_new_state_folder_trusts_its_own_key(settings):
    with Traffic(settings) as traffic:
        traffic.call("search")
    done = CliRunner().invoke(cli, ["verify", "--json"])
    assert (done.exit_code, json.loads(done.stdout)["warnings"]) == (0, [])
