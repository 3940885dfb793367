"""`erase --caller`."""

import json
import subprocess

import pytest
from sqlalchemy import select

from mcp_audit.base.settings import load
from mcp_audit.base.users import local_user
from mcp_audit.protocol.rows import CallRow, SessionRow
from mcp_audit.record.evidence import seal
from mcp_audit.record.findings.callers import audience_key, caller_key
from mcp_audit.record.opening import open_store
from mcp_audit.record.store.schema import calls, sessions
from tests.features.checks.scenes import tool
from tests.record.evidence.scenes import files_holding
from tests.support import cli
from tests.support.approvals import held_calls
from tests.support.traffic import Traffic, request, result
from tests.support.upstream import Proxy, Scripted, call

ZOE = "zoe@example.com"


def totals():
    return [(each["tool"], each["calls"], each["response_bytes"]) for each in cli.read("stats")]


def test_a_person_is_erased_and_totals_and_checkpoints_stay(any_settings, home, tmp_path):
    with Traffic(any_settings) as traffic:
        traffic.call("pay", {"note": "her own words"}, caller=ZOE, address="203.0.113.77")
        traffic.call("pay", caller="Zoe@Example.com", address="203.0.113.77")
        traffic.call("mail", {"to": f"Write to {ZOE.upper()}."})
        traffic.call("mail", {"to": f"chloe.{ZOE}, x{ZOE} and {ZOE}.au"})
        traffic.http(request("tools/call", name="hang"), caller=ZOE, address="203.0.113.77")
        cli.run("checkpoint", "-o", tmp_path / "checkpoint")
        before = totals()
        assert "Did you mean" in cli.run("erase", "--caller", "zoe@example.org", "--yes", code=2).stderr
        assert "--caller" in cli.run("erase", ZOE, "--dry-run").stdout
        assert "No secret" not in cli.run("erase", "--caller", ZOE, "--yes").stderr
        assert totals() == before
        cli.run("verify", "--checkpoint", tmp_path / "checkpoint")
    callers = [each["caller"] for each in reversed(cli.read("calls"))]
    assert callers[0] == callers[1] == callers[4] != callers[2]
    assert len(cli.read("calls", f"caller:{callers[0]}")) == 3
    assert [each["id"] for each in cli.read("calls", ZOE)] == [4], "only a longer address may stay"
    cli.run("erase", "chloe", "--yes")
    cli.run("verify", "--checkpoint", tmp_path / "checkpoint")
    for text in (ZOE, "Zoe@Example.com", "203.0.113.77", "her own words"):
        assert not files_holding(home, text.encode())


def test_the_name_also_leaves_rules_and_session_owners(home):
    config = f'callers."{ZOE}".key = "zoe-key"\ncallers.ci.key = "ci-key"\n'
    config += f'[[rules]]\naction = "deny"\nmatch = "tool:drop -caller:{ZOE}"'
    with Scripted(lambda request: request.reply(b"{}", 200, "Mcp-Session-Id: s-1")) as server:
        with Proxy(home, "--target", server.url, config=config) as proxy:
            for key in ("zoe-key", "ci-key"):
                proxy.client.post("/", json=call("drop"), headers={"authorization": f"Bearer {key}"})
        cli.run("erase", "--caller", ZOE, "--yes")
        assert not proxy.holds(ZOE)
    assert "-caller:erased-" in cli.read("calls", "caller:ci")[0]["rule"]
    cli.run("verify")


def test_pruning_forgets_a_caller_with_their_last_session(home):
    with Traffic(load()) as traffic:
        traffic.call("pay", caller=ZOE)
    cli.run("prune", "--older-than", "1ms", "--yes")
    cli.run("erase", "nothing", "--yes")
    assert not files_holding(home, ZOE.encode())


def test_erasing_an_approver_keeps_the_calls_that_they_approved(home):
    with Traffic(load()) as traffic, held_calls(load(), abc={"path": "quarterly"}):
        traffic.call("pay", caller=local_user())
        cli.run("approve", "abc")
    assert "and of 0 calls" in cli.run("erase", "--caller", local_user(), "--dry-run").stdout
    cli.run("erase", "--caller", local_user(), "--yes")
    assert len(cli.read("calls", "quarterly")) == 1
    assert not cli.read("calls", f"word:{local_user()}")
    cli.run("verify")


@pytest.mark.parametrize("name", ["text", "tools", "user", "ci"])
def test_a_name_that_is_also_part_of_the_structure_erases_only_real_mentions(home, name):
    blocks = [
        {"type": "text", "text": json.dumps({name: 1}), "annotations": {"audience": ["user"]}},
        {"type": "image", "mimeType": "text/plain", "data": f"AAAA/{name}/AAAA"},
    ]
    with Traffic(load()) as traffic:
        traffic.call("pay", {"note": f"I am {name}"}, caller=name)
        traffic.http(request("tools/call", name=name, arguments={name: "quarterly"})).reply(result(1, content=blocks))
        traffic.call("mail", {"to": name, "note": "birthday"})
        traffic.call("mail", {"note": json.dumps({"cc": [name], "about": "birthday"})})
    assert "their 1 call and of 2 calls" in cli.run("erase", "--caller", name, "--dry-run").stdout
    assert "Kept 1 call in which" in cli.run("erase", "--caller", name, "--yes").stdout
    assert [len(cli.read("calls", text)) for text in ("quarterly", "birthday")] == [1, 0]


def test_an_address_is_a_mention_even_as_a_key(home):
    with Traffic(load()) as traffic:
        traffic.call("pay", caller=ZOE)
        traffic.call("rate", {"scores": {ZOE: 3}})
    cli.run("erase", "--caller", ZOE, "--yes")
    assert not files_holding(home, ZOE.encode())


async def test_no_digest_is_left_to_try_a_guessed_name_against(settings, home, tmp_path):
    def row_digests(connection):
        rows = [SessionRow(*row) for row in connection.execute(select(sessions))]
        rows += [CallRow(*row) for row in connection.execute(select(calls).where(calls.c.status == "pending"))]
        return set(map(seal.row_digest, rows))

    def held():
        stored = subprocess.check_output(["cat", *home.glob("audit.db*")])  # Closing a file here would drop its locks.
        return {each for each in digests if each in stored}

    digests = {caller_key(ZOE).encode(), audience_key("shop", ZOE, None).encode()}
    with Traffic(settings, caller=ZOE) as traffic:
        traffic.http(request("tools/list"), identity="key").reply(result(tools=[tool()]))
        slow = traffic.http(request("tools/call", name="slow"), identity="key")
        for step in (lambda: traffic.http(request("tools/call", name="hang")), lambda: slow.reply(result()), bool):
            async with open_store(settings) as record:
                digests |= await record.database.read(row_digests)
            step()
        assert held() == digests
        cli.run("checkpoint", "-o", tmp_path / "checkpoint")
        cli.run("erase", "--caller", ZOE, "--yes")
        assert held() == set()
        cli.run("verify", "--checkpoint", tmp_path / "checkpoint")
        cli.run("checkpoint", "--session", "s1", "-o", tmp_path / "proof")
        cli.run("verify", "--proof", tmp_path / "proof")
