"""The rules about HTTP heads belong to Streamable HTTP."""

import pytest

from tests.support import cli
from tests.support.traffic import request, stateless


@pytest.mark.parametrize("is_legacy", [False, True])
def test_rules_about_heads_do_not_bind_the_legacy_transport(wire, is_legacy):
    if is_legacy:
        wire.http(verb="GET").reply(end=False).join("one")
    probe = request("server/discover", _meta=stateless())
    wire.http(probe, session="one", headers={"mcp-method": "ping"}).reply(headers={"content-type": "text/plain"})
    wire.http(request("ping", 2), session="one", headers={"mcp-protocol-version": "2026-07-28"}).reply(status=202)
    report = cli.run("check", "--format", "json", code=None).stdout
    rules = ["missing-header", "header-mismatch", "content-type", "missing-meta"]
    assert [rule for rule in rules if rule in report] == ([] if is_legacy else rules)
