"""Writes the accepted baselines to a file, for the steps of a relay that opens no database."""

from collections import defaultdict
from typing import Final

from sqlalchemy import Connection, select

from mcp_audit.record.findings.tools.drift import REVISION, BaselineTable
from mcp_audit.record.publishing import Publication
from mcp_audit.record.store.marks import mark
from mcp_audit.record.store.schema.checks import findings
from mcp_audit.relay.policy.baselines import PUBLICATION, AcceptedTool, Published, ServerBaseline
from mcp_audit.relay.policy.definitions import INSTRUCTIONS


def accepted(connection: Connection) -> dict[str, ServerBaseline]:
    # A change stays blocked when another of the server's processes lists the accepted version again.
    is_open = findings.c.kind == "drift", findings.c.accepted_at.is_(None), findings.c.rule == "tool-changed"
    changed = defaultdict[str, set[str]](set)
    for server, tool in connection.execute(select(findings.c.server, findings.c.tool).where(*is_open).distinct()):
        changed[server].add(tool or "")
    found = {}
    for server, state in BaselineTable().everything(connection).items():
        state.upgrade()
        tools = {name: AcceptedTool(each.digests, each.hints) for name, each in state.accepted.items()}
        tools.pop(INSTRUCTIONS, None)
        if tools or state.set_at:
            differing = {name for name, new in state.changes.items() if new}
            found[server] = ServerBaseline(tools, frozenset(differing | changed[server]))
    return found


def _revision(connection: Connection) -> int:
    return mark(connection, REVISION)


BASELINES: Final = Publication(PUBLICATION, _revision, lambda connection, until: Published(until, accepted(connection)))
