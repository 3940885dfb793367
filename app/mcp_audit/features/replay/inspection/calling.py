"""`call`: one call of one tool."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from mcp_audit.base import tokens
from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.features.replay.inspection import arguments
from mcp_audit.features.replay.inspection.client import Client
from mcp_audit.features.replay.inspection.connecting import Target, connect
from mcp_audit.features.replay.inspection.questions import Answers
from mcp_audit.features.replay.inspection.views import CallOutcome, as_json
from mcp_audit.features.replay.recording import Object, final_answer, object_at
from mcp_audit.protocol.constants import STATELESS_VERSION
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.lines import PAYLOAD_LIMIT

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord


class ToolCall(Struct):
    tool: str
    words: Sequence[str]
    """Each is `NAME=VALUE` or `NAME:=JSON`."""
    arguments: Object
    """The words add to these."""
    answers: Answers
    check: bool
    """Whether to refuse a call that does not fit the server's tool list."""


async def call(record: "OpenRecord", target: Target, wanted: ToolCall) -> CallOutcome:
    for word in (*wanted.words, *wanted.answers.words):
        arguments.split(word)  # A mistake in these need not wait for the server to start.
    async with connect(record, target, wanted.answers) as connection:
        response = await connection.client.request("tools/call", await _params(connection.client, wanted))
    call_ids = [each.call_id for each in connection.requests if each.method == "tools/call" and each.call_id]
    if not call_ids:
        raise AuditError(f"The call is not in the record. The answer was: {dump(response)[:500]}")
    recorded = await record.call(call_ids[-1], preview=1)
    if any(frame.kind == "resp" and frame.size > PAYLOAD_LIMIT for frame in recorded.frames):
        raise AuditError(f"The answer is over 16 MiB, which is too large to show. See: mcp-audit show {recorded.id}")
    if recorded.status in ("transport_error", "http_error"):
        raise AuditError(f"The call failed: {recorded.error}")
    ((field, value),) = (final_answer(response) or {"result": None}).items()
    return CallOutcome(
        call_id=recorded.id,
        session_id=recorded.session_id,
        status=recorded.status,
        duration_ms=recorded.duration_ms,
        result=as_json(value) if field == "result" else None,
        error=as_json(value) if field == "error" else None,
        bytes=len(dump(value).encode()),
        tokens_estimate=tokens.in_text(dump(_without_media(value))),
        unanswered=[note.encode(errors="replace").decode() for note in wanted.answers.unanswered],
    )


async def _params(client: Client, wanted: ToolCall) -> Object:
    listing = await client.list_all("tools/list", "tools")
    tools = {str(tool.get("name")): tool for tool in reversed(listing.items)}
    if wanted.tool not in tools and wanted.check:
        if listing.error:
            raise listing.error
        known = suggestion(wanted.tool, tools) if tools else "It lists none."
        raise AuditError(f"The server has no tool {wanted.tool!r}. {known}")
    tool = tools.get(wanted.tool, {})
    try:
        given = arguments.typed(object_at(tool, "inputSchema"), wanted.words, wanted.arguments, check=wanted.check)
    except AuditError as error:
        raise AuditError(f"{wanted.tool} was not called. {error}") from None
    params: Object = {"name": wanted.tool, "arguments": given}
    if object_at(tool, "execution").get("taskSupport") == "required" and client.protocol_version != STATELESS_VERSION:
        params["task"] = {}
    return params


def _without_media(result: Any) -> Any:
    if not isinstance(blocks := object_at(result).get("content"), list):
        return result
    texts = [each for each in blocks if "data" not in object_at(each) and "blob" not in object_at(each, "resource")]
    return result | {"content": texts}
