"""The commands that list a search's results show the text that matched."""

from mcp_audit.base.settings import load
from mcp_audit.record.opening import OpenRecord
from tests.features.checks.test_check import command
from tests.support import cli
from tests.support.traffic import Traffic, request, result


def test_sessions_and_tail_show_the_match(home, monkeypatch):
    async def only_what_is_recorded(record, query, **_):
        yield (await record.frames(query, preview=10)).items

    monkeypatch.setattr(OpenRecord, "follow", only_what_is_recorded)
    with Traffic(load()) as traffic:
        traffic.call("read", text="A long start. " * 300 + "Order 1042 is late.")
    assert "Order 1042" in cli.run("sessions", "1042").stdout
    assert cli.read("sessions", "1042")[0]["match"]["text"] == "1042"
    assert command("tail", "1042").count("Order 1042 is late") == 2


def test_a_prompt_is_named_once_with_or_without_a_match(home):
    with Traffic(load()) as traffic:
        traffic.http(request("prompts/get", name="review", arguments={"order": "1042"})).reply(result(messages=[]))
    for words in ([], ["1042"]):
        shown = cli.run("calls", *words).stdout
        assert "prompts/get review" in shown and shown.count("review") == 1
