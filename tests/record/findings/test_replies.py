"""Replies that hold a result which no client takes."""

import pytest

from tests.support import cli
from tests.support.traffic import notification, request, result, stateless

ANSWER = result(resultType="complete", content=[])
HEADERS = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "echo", "accept": "*/*"}


def call(wire):
    return wire.http(request("tools/call", name="echo", _meta=stateless(progressToken=1)), headers=HEADERS)


@pytest.mark.parametrize(("media_type", "code"), [("text/event-stream", 0), ("application/json", 1)])
def test_only_an_event_stream_may_hold_a_notification(wire, media_type, code):
    progress = notification("notifications/progress", progressToken=1, progress=1)
    call(wire).reply(progress, ANSWER, headers={"content-type": media_type})
    assert ("holds a message that is no response" in cli.run("check", code=code).stdout) == bool(code)


@pytest.mark.parametrize("status", [302, 401, 404, 500])
def test_a_result_under_an_http_error_fails_as_that_error_alone(wire, status):
    call(wire).reply(ANSWER, status=status, headers={"content-type": "application/json"})
    report = cli.run("check", code=1).stdout
    assert f"http_error: HTTP {status}" in report and "Failed: error." in report
