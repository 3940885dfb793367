"""The evidence for a risk or lint finding. It is read from the frame on request, so erasure removes it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from sqlalchemy import Connection, select

from mcp_audit.protocol.messages import parse
from mcp_audit.record.findings.risks.detector import content
from mcp_audit.record.findings.rules import across_servers, lint, risky_results
from mcp_audit.record.findings.rules.base import UncheckedError
from mcp_audit.record.findings.rules.risky_results import Risk
from mcp_audit.record.findings.tools.drift import BaselineTable
from mcp_audit.record.findings.tools.pages import PageCache, ToolFault
from mcp_audit.record.findings.views import Finding
from mcp_audit.record.store.payloads import stored_payload
from mcp_audit.record.store.schema import frames


def add_evidence(connection: Connection, found: Iterable[Finding], may_name: Callable[[str], bool]) -> None:
    """Fill the `diff` of each risk and lint finding. `may_name` tells which other servers the reader may learn of."""

    @cache
    def risks_in(frame_id: int) -> list[Risk]:
        method = connection.scalar(select(frames.c.method).where(frames.c.id == frame_id))
        with suppress(UncheckedError):
            return risks_of(method, stored_payload(connection, frame_id))
        return []

    @cache
    def offers() -> dict[str, list[tuple[str, str]]]:
        by_skeleton: dict[str, list[tuple[str, str]]] = {}
        for server, state in BaselineTable().everything(connection).items():
            for tool in sorted({*state.accepted, *state.changes}) if may_name(server) else ():
                by_skeleton.setdefault(across_servers.skeleton(tool), []).append((server, tool))
        return by_skeleton

    @cache
    def advice_in(frame_id: int) -> dict[ToolFault, list[str]]:
        data = stored_payload(connection, frame_id)
        return PageCache().read(message, data, frame_id).advice if (message := parse(data)) else {}

    for finding in found:
        if finding.rule in lint.OF_DEFINITIONS and finding.frame_id:
            message = finding.message.removeprefix(f"Tool {finding.tool}: ")
            finding.diff = advice_in(finding.frame_id).get((finding.rule, finding.tool, message), [])
        if finding.kind != "risk" or finding.frame_id is None:
            continue
        if finding.rule == across_servers.NOTE:
            alike = offers().get(across_servers.skeleton(finding.tool), []) if finding.tool else []
            pairs = [(f"server {server}", tool) for server, tool in alike if server != finding.server]
        elif finding.rule == "secret-crossed":
            markers = across_servers.MARKER.finditer(stored_payload(connection, finding.frame_id))
            pairs = [
                ("request", marker[0].decode())
                for marker in markers
                if finding.message.endswith(across_servers.secret_message(marker[1].decode()))
            ][:1]
        else:
            pairs = [
                (risk.place, risk.evidence)
                for risk in risks_in(finding.frame_id)
                if risk.tool == finding.tool and finding.message.endswith(risk.message)
            ]
        finding.diff = [line for place, text in pairs for line in (place, f"+ {text}")]


def risks_of(method: str | None, data: bytes) -> list[Risk]:
    """The risks in the text of a stored response."""
    if method not in risky_results.METHODS or (message := parse(data)) is None:
        return []
    return risky_results.scan(method, content(method, message, data)).risks
