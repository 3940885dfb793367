"""`inspect`: what a server offers, what that costs in a model's context, and what is wrong with it."""

from typing import TYPE_CHECKING, Any, Final

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.inspection.client import Client, Listing, RefusedError
from mcp_audit.features.replay.inspection.connecting import Target, connect
from mcp_audit.features.replay.inspection.questions import Answers
from mcp_audit.features.replay.inspection.views import Cost, Entry, Inspection, Remark, as_json, cost_of
from mcp_audit.features.replay.recording import Object, object_at
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.eras import META_PREFIX
from mcp_audit.record.findings.queries import findings
from mcp_audit.record.findings.rules import lint
from mcp_audit.record.findings.tools.pages import ToolPage

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_LISTS: Final = {
    "tools": ("tools", "tools/list", "tools"),
    "prompts": ("prompts", "prompts/list", "prompts"),
    "resources": ("resources", "resources/list", "resources"),
    "resource_templates": ("resources", "resources/templates/list", "resourceTemplates"),
}
"""The capability that declares each, its method, and the field of the result that holds it."""
_UNKNOWN_METHOD: Final = "-32601"
_MOST_FINDINGS: Final = 5000


async def inspect(record: "OpenRecord", target: Target) -> Inspection:
    async with connect(record, target, Answers()) as connection:
        client = connection.client
        listings = {name: await _list(client, *how) for name, how in _LISTS.items()}
    if not (connection.requests and connection.requests[-1].session_id):
        raise AuditError("The server was reached, but the record holds none of it. Is the state folder writable?")
    session = await record.session(connection.requests[-1].session_id)
    greeting = client.greeting
    info = object_at(greeting, "serverInfo") or object_at(greeting, "_meta", META_PREFIX + "serverInfo")
    entries = {name: list(map(_entry, listing.items)) for name, listing in listings.items()}
    instructions = _text(greeting.get("instructions"))
    return Inspection(
        server=session.server,
        session_id=session.id,
        server_name=_text(info.get("name")),
        server_version=_text(info.get("version")),
        protocol_version=client.protocol_version,
        transport=session.transport,
        capabilities=as_json(object_at(greeting, "capabilities")),
        instructions=instructions,
        **entries,
        totals={"instructions": cost_of(instructions or "")} | {name: _total(each) for name, each in entries.items()},
        findings=await _recorded_findings(record, session.id) + _lint(listings["tools"].items),
        errors=[f"{_LISTS[name][1]} is incomplete. {each.error}" for name, each in listings.items() if each.error],
    )


async def _list(client: Client, capability: str, method: str, field: str) -> Listing:
    """A server that declares nothing is asked for its tools all the same."""
    declared = {"tools", "prompts", "resources"}.intersection(object_at(client.greeting, "capabilities"))
    if capability not in (declared or {"tools"}):
        return Listing()
    listing = await client.list_all(method, field)
    is_optional = not declared or field == "resourceTemplates"
    if is_optional and isinstance(listing.error, RefusedError) and listing.error.code == _UNKNOWN_METHOD:
        listing.error = None
    return listing


async def _recorded_findings(record: "OpenRecord", session_id: str) -> list[Remark]:
    page = await findings(record, f"session:{session_id}", _MOST_FINDINGS)
    return [
        Remark(each.kind, each.rule, each.tool, each.message.removeprefix(f"Tool {each.tool}: "), each.diff)
        for each in reversed(page.items)
        if each.rule not in lint.OF_DEFINITIONS
    ]


def _lint(tools: list[Object]) -> list[Remark]:
    """Of the list as it was received, since the record keeps only so many findings of one message."""
    advice = ToolPage(dump(tools).encode()).advice
    return [Remark("lint", rule, tool, message, places) for (rule, tool, message), places in advice.items()]


def _entry(definition: Object) -> Entry:
    cost = cost_of(dump(definition))
    return Entry(cost.bytes, cost.tokens_estimate, _text(definition.get("name")) or "", as_json(definition))


def _total(entries: list[Entry]) -> Cost:
    return Cost(sum(each.bytes for each in entries), sum(each.tokens_estimate for each in entries))


def _text(value: Any) -> str | None:
    """Half a surrogate pair could not be written out."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else None
