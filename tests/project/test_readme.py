"""The README's commands and settings, as they are printed."""

import re
import shlex
from pathlib import Path

from tests.support.cli import run
from tests.support.upstream import Proxy, Scripted, call

README = (Path(__file__).parents[2] / "README.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def commands(program):
    lines = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    return [words[1:] for words in lines if words[0] == program]


def test_the_first_command_records_a_server(home):
    name, option, target = commands("scripts/run")[0]
    with Scripted() as server, Proxy(home, option, target.replace("http://localhost:3000", server.url)) as proxy:
        assert proxy.client.post("/mcp", json=call("add")).json()["result"]
        assert (name, proxy.recorded("tool:add")["status"]) == ("http", "ok")


def test_the_commands_find_the_demos_traffic(tmp_path):
    run(*commands("scripts/run")[1])
    said = {" ".join(words): run(*words, cwd=tmp_path).stdout for words in commands("mcp-audit")}
    assert "connect_carrier" in said["calls status:error since:1h"]
    assert "sync_warehouse" in said["stats"]
    assert "apologise" in said["calls word:1042 since:7d"]
    assert "refund_order" in (tmp_path / "refunds.csv").read_text("utf-8")
    assert "The record verifies" in said["verify"]


def test_the_teams_settings_name_callers_add_a_credential_and_deny(home):
    [settings], secrets = blocks("toml"), {"GITHUB_TOKEN": "github-secret", "ALICE_KEY": "alice-secret"}
    with Scripted() as server:
        local = settings.replace("https://mcp.example.com", server.url)
        with Proxy(home, config=local, env=secrets) as proxy:
            assert proxy.client.post("/github", json=call("get_issue")).status_code == 401
            for tool in ("get_issue", "delete_issue"):
                proxy.client.post("/github", json=call(tool), headers={"authorization": "Bearer alice-secret"})
            assert [each["status"] for each in proxy.calls("caller:alice", 2)] == ["ok", "denied"]
        assert [each.headers["authorization"] for each in server.requests] == ["Bearer github-secret"]
