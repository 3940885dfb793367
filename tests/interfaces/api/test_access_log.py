"""The access log, through the API and commands."""

import asyncio
import errno
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

import mcp_audit
from mcp_audit.base.settings import state
from mcp_audit.base.users import local_user
from mcp_audit.interfaces.cli.main import cli
from mcp_audit.record import access_log
from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention.erasure import Erasure
from mcp_audit.relay.http.reader_settings import ReaderSettings
from mcp_audit.relay.http.settings_changes import log_changes
from tests.interfaces.api.test_readers import key_of, serving, with_table
from tests.support import record as recorded
from tests.support.traffic import Traffic

READERS = {"audrey": {"key": "audrey-key", "scope": "server:shop"}}


def pay(settings):
    with Traffic(settings) as traffic:
        traffic.call("pay", {"to": "zoe@example.com", "password": "tulips"})
        traffic.call("hire", server="hr")


async def entries(settings):
    return [(frame.method, frame.data) for frame in await recorded.frames(settings, access_log.ENTRIES)]


def command(*words):
    done = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


@pytest.mark.parametrize("has_entries", [False, True])
async def test_api_shows_nothing_that_it_cannot_log(settings, monkeypatch, has_entries):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pay(settings)
    async with serving(settings, readers=READERS) as client:
        await client.get("calls/2" if has_entries else "pulse", headers=client.admin)
        await client.get("pulse", headers=client.admin)
        files = set(state.journal_folder(settings).iterdir())
        with monkeypatch.context() as disk:
            disk.setattr(os, "write", no_space)
            paths = "calls/1", "calls/1", "calls?q=zoe", "calls?q=zoe", "export?format=csv"
            answers = await asyncio.gather(*(client.get(path, headers=key_of("audrey")) for path in paths))
            assert [(each.status_code, "access log" in each.text) for each in answers] == [(503, True)] * 5
            assert (await client.get("calls/1", headers=key_of("stranger"))).status_code == 401
        assert set(state.journal_folder(settings).iterdir()) <= files
        assert "zoe" in (await client.get("calls/1", headers=key_of("audrey"))).text
    assert "GET calls/1" in str(await entries(settings))


async def test_reads_are_folded_and_exports_and_refusals_are_named(any_settings):
    pay(any_settings)
    async with serving(any_settings, readers=READERS) as client:
        for _ in range(2):
            for path in ("pulse", "calls/1", "calls?q=zoe", "export?format=csv", "calls/2", "checkpoint"):
                await client.get(path, headers=key_of("audrey"))
            await client.get("calls?q=chosen-by-a-stranger", headers=key_of("stranger"))
        listed = (await client.get("access", headers=client.admin)).json()["items"][::-1]
        assert (await client.get("frames", headers=client.admin)).text.count("access/") == 0
    assert [(each["method"], each["payload"].get("what"), each["payload"].get("q")) for each in listed] == [
        ("access/read", "GET calls/1", None),
        ("access/read", "GET calls", "zoe"),
        ("access/export", "GET export", None),
        ("access/denied", "GET calls/2", None),
        ("access/denied", "GET checkpoint", None),
        ("access/denied", None, None),
        ("access/export", "GET export", None),
    ]
    who = {"reader": "audrey", "identity": "key", "via": "api", "address": "127.0.0.1"}
    assert listed[0]["payload"] == who | {"what": "GET calls/1"}
    assert not await recorded.frames(any_settings, "kind:event method:recorder/crash")


async def test_entries_hold_no_secret(settings):
    pay(settings)
    token = "ghp_" + "Ab1" * 12
    async with serving(settings, readers=READERS) as client:
        admin_token = client.admin["authorization"].split()[1]
        secrets = ("tulips", token, "audrey-key", admin_token, "hunter2x")
        for q in ("tulips", f"caller:{token}", f'"{token}', "audrey-key", admin_token, "arg.password:hunter2x"):
            await client.get("calls", params={"q": q}, headers=client.admin)
        await client.get(f"calls/{token}", headers=client.admin)
        await client.post("secrets/find", json={"value": "tulips"}, headers=client.admin)
    found = await entries(settings)
    assert len(found) == 8
    assert [secret for secret in secrets if secret in str(found)] == []


async def test_a_password_that_the_record_does_not_know_is_told_from_an_id(settings):
    passwords = ["Tr0ub4dor" + "&3", "Summer" + "2024!", "p@ss" + "w0rd"]
    others = ["ORD-1042", "zoe1@example.com", "https://a.example/1?b=2&c", "/data/q3#1.pdf"]
    async with serving(settings) as client:
        for q in passwords + others:
            await client.get("calls", params={"q": q}, headers=client.admin)
    assert [data["q"] for _, data in await entries(settings)] == ["[hidden]"] * 3 + others


async def test_a_reader_cannot_choose_what_their_entry_leaves_out(settings):
    async with serving(settings, readers=READERS) as client:
        await client.get("calls?q=zoe", headers={"x-mcp-audit-key": "audrey-key", "authorization": "Bearer zoe"})
    assert [data["q"] for _, data in await entries(settings)] == ["zoe"]


async def test_searched_text_is_erased_and_the_record_verifies(any_settings):
    pay(any_settings)
    async with serving(any_settings) as client:
        for q in ("tool:pay", "zoe@example.com"):
            await client.get("calls", params={"q": q}, headers=client.admin)
        await Erasure(client.record, "-server:shop").run()
        await Erasure(client.record, "zoe@example.com").run()
        await client.get("calls", params={"q": "tool:pay caller:Zoe@example.com"}, headers=client.admin)
        searched = [data and data["q"] for _, data in await entries(any_settings)]
        assert searched == ["tool:pay", None, "tool:pay [erased]"]
        assert (await verify(client.record)).ok
        assert not [file for file in any_settings.home.rglob("*") if file.is_file() and b"zoe@" in file.read_bytes()]


async def test_a_search_on_another_node_does_not_bring_erased_text_back(settings, postgres_url, tmp_path):
    first, shared = replace(settings, db=postgres_url), {"fingerprint_key": "shared" * 6}
    second = replace(first, home=tmp_path / "second")
    pay(first)
    pay(second)
    async with serving(first, redact=shared) as one, serving(second, redact=shared) as other:
        await other.record.indexer.catch_up()
        await Erasure(one.record, "zoe@example.com").run()
        await other.get("calls", params={"q": "tool:pay zoe@example.com"}, headers=other.admin)
    assert [data["q"] for _, data in await entries(second)] == ["tool:pay [erased]"]


async def test_a_locked_database_holds_up_no_read_and_loses_no_entry(settings, caplog):
    pay(settings)
    async with open_store(settings) as record:
        path = record.database.path
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with serving(settings) as client:
            for number in (1, 2):
                answer = await client.get(f"calls/{number}", headers=client.admin)
                assert answer.status_code == 200 and "mcp-audit-lag-seconds" not in answer.headers
        for words in (["show", "1"], ["calls", "zoe"]):
            await asyncio.to_thread(command, *words)
    assert "behind" not in caplog.text
    assert [data["what"] for _, data in await entries(settings)] == ["GET calls/1", "GET calls/2", "show 1", "calls"]


def test_commands_are_logged_but_not_verify_or_reads_of_a_copy(settings, tmp_path):
    pay(settings)
    for words in (["show", "1"], ["verify"], ["export", "tool:pay"], ["backup", tmp_path / "backup.db"]):
        command(*words)
    who = {"reader": local_user(), "identity": "user", "via": "command"}
    expected = [
        ("access/read", who | {"what": "show 1"}),
        ("access/export", who | {"what": "export", "q": "tool:pay"}),
        ("access/export", who | {"what": "backup"}),
    ]
    for copy in (tmp_path / "backup.db", shutil.copy(tmp_path / "backup.db", settings.home / "copy.db")):
        before = copy.read_bytes()
        for words in (["show", "1"], ["calls", "tool:pay"], ["export"], ["verify"]):
            command(*words, "--db", copy)
        assert copy.read_bytes() == before
    assert asyncio.run(entries(settings)) == expected


@pytest.mark.parametrize(
    ("config", "given"),
    [
        ("", "ghp" + "_" + "aB3dE6gH9" * 4),
        ("[redact]\npatterns = ['73[0-9]{6}']", "73914286"),
        ("[callers.ci]\nkey = '73914286'", "73914286"),
    ],
)
def test_secret_that_is_given_as_an_id_is_not_logged(settings, config, given):
    pay(settings)
    (settings.home / "config.toml").write_text(config)
    CliRunner().invoke(cli, ["show", given])
    assert [data["what"] for _, data in asyncio.run(entries(settings))] == ["show [hidden]"]


def test_whatever_shows_traffic_is_logged(settings):
    pay(settings)
    for words in (["check", "--fail-on", "error"], ["follow", "1"], ["risks"], ["baseline"]):
        command(*words)
    with mcp_audit.open_record() as record:
        for _ in range(2):
            assert record.calls("tool:pay") and record.call(1)
    assert [(data["via"], data["what"], data.get("q")) for _, data in asyncio.run(entries(settings))] == [
        *(("command", what, None) for what in ("check", "follow 1", "risks", "baseline")),
        ("library", "calls", "tool:pay"),
        ("library", "call 1", None),
    ]


async def test_a_change_of_settings_names_what_changed_and_no_value(settings):
    first = {"callers": {"bob": {"key": "one"}, "eve": {"key": "two"}}, "rules": [{"action": "deny", "name": "all"}]}
    second = {"callers": {"bob": {"key": "three"}}, "readers": READERS, "admin_token": "four"}
    for table in (first, first, second, second):
        loaded = with_table(settings, **table)
        log_changes(loaded, ReaderSettings.of(loaded), "http", "start")
    changes = {
        "callers": {"removed": ["eve"], "changed": ["bob"]},
        "readers": {"added": ["audrey"]},
        "rules": {"removed": ["all"]},
        "settings": {"changed": ["admin_token"]},
    }
    assert await entries(settings) == [("settings/changed", {"command": "http", "cause": "start", **changes})]
