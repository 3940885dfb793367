"""A baseline as a file to check in: sorted, indented, and the same on every machine."""

import os
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.protocol import difference
from mcp_audit.protocol.jsontext import UNREADABLE
from mcp_audit.protocol.messages import members
from mcp_audit.record.findings.tools import pages
from mcp_audit.record.findings.tools.drift import BaselineState
from mcp_audit.relay.policy.definitions import INSTRUCTIONS, Definition, define

Definitions = dict[str, Definition]


class _ToolEntry(Struct, forbid_unknown_fields=True):
    revisions: list[str]
    definition: Raw


class _ServerEntry(Struct, forbid_unknown_fields=True, kw_only=True):
    instructions: str | msgspec.UnsetType | None = msgspec.UNSET
    """Unset if no handshake was seen."""
    tools: dict[str, _ToolEntry]


class _BaselineDocument(Struct, forbid_unknown_fields=True):
    servers: dict[str, _ServerEntry]


def dump(states: dict[str, BaselineState]) -> bytes:
    servers = {name: _server(name, state) for name, state in states.items() if state.set_at}
    if not servers:
        raise AuditError("No tool list is on record. Record a client that lists the tools, then try again.")
    try:
        return msgspec.json.format(msgspec.json.encode(_BaselineDocument(servers)), indent=2) + b"\n"
    except UNREADABLE:
        raise AuditError("A tool's definition is nested too deeply to be written. Name another server.") from None


def _server(server: str, state: BaselineState) -> _ServerEntry:
    found = _ServerEntry(tools={})
    for name, each in sorted(state.accepted.items()):
        if (text := each.text) is None:
            raise AuditError(
                f"Part of the baseline of {server!r} was erased. Record a client that lists its tools again."
            )
        if name == INSTRUCTIONS:
            found.instructions = difference.load(bytes(members(text.encode()).get("instructions", b"null")))
        else:
            found.tools[name] = _ToolEntry(each.revisions, Raw(text.encode()))
    return found


def load(path: Path) -> dict[str, Definitions]:
    remedy = f"Write one with: mcp-audit baseline -o {'NEW_FILE' if os.path.exists(path) else path}"
    try:
        file = msgspec.json.decode(path.read_text("utf-8-sig"), type=_BaselineDocument)
    except OSError as error:
        raise AuditError(f"Could not read {path}: {error.strerror}. {remedy}") from None
    except UNREADABLE as error:
        raise AuditError(f"{path} is not a baseline file in UTF-8: {error}. {remedy}") from None
    return {name: _definitions(server) for name, server in file.servers.items()}


def _definitions(server: _ServerEntry) -> Definitions:
    found = {name: define(tool.definition, tool.revisions) for name, tool in server.tools.items()}
    return found if server.instructions is msgspec.UNSET else found | pages.instructions(server.instructions)
