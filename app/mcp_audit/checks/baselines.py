"""Showing and accepting baselines."""

from typing import TYPE_CHECKING

from sqlalchemy import Connection, and_, func, select, update

from mcp_audit import times
from mcp_audit.checks import definitions
from mcp_audit.checks.definitions import INSTRUCTIONS
from mcp_audit.checks.drift import Standing
from mcp_audit.checks.shelf import Shelf
from mcp_audit.checks.views import Baseline
from mcp_audit.errors import AuditError, NotFoundError, suggestion
from mcp_audit.indexer.batch import Batch
from mcp_audit.indexer.names import digest
from mcp_audit.store.queries import Queries
from mcp_audit.store.schema import checks as tables
from mcp_audit.store.schema.checks import findings
from mcp_audit.store.sql import Condition

if TYPE_CHECKING:
    from mcp_audit.record import Record


async def baselines(record: Queries) -> list[Baseline]:
    def read(connection: Connection) -> list[Baseline]:
        return [_view(connection, name, each) for name, each in standings(connection).items()]

    return await record.database.read(read)


async def baseline(record: Queries, server: str) -> Baseline:
    def read(connection: Connection) -> Baseline:
        return _view(connection, *standings(connection, server).popitem())

    return await record.database.read(read)


async def accept(record: "Record", server: str, reviewed: str | None = None) -> Baseline:
    """Make the server, as it was last seen, its own baseline. The result's `changes` are those that were accepted.

    `reviewed` is the `digest` of the baseline as it was shown.
    """

    def work(connection: Connection, batch: Batch) -> Baseline:
        shelf = Shelf(tables.baselines, Standing)
        name = _named(shelf.everything(connection), server)
        standing, now = shelf.one(connection, name), times.now()
        before = _view(connection, name, standing)
        if reviewed is not None and reviewed != before.digest:
            raise AuditError(f"{name!r} has changed again since it was shown. Review it once more, then accept.")
        if not before.changes and not before.open_findings:
            return before
        merged = standing.accepted | standing.changes
        standing.accepted, standing.changes = {tool: each for tool, each in merged.items() if each}, {}
        standing.generation, standing.accepted_at = standing.generation + 1, now
        shelf.store(connection)
        connection.execute(update(findings).where(_open_drift(name)).values(accepted_at=now))
        accepted = [{"rule": change.rule, "tool": change.tool} for change in before.changes]
        batch.add_event(now, "baseline/accept", {"server": name, "changes": accepted})
        after = _view(connection, name, standing)
        after.changes = before.changes
        return after

    return await record.indexer.amend(work)


def standings(connection: Connection, server: str | None = None) -> dict[str, Standing]:
    found = Shelf(tables.baselines, Standing).everything(connection)
    if server is None:
        return {name: each for name, each in found.items() if each.accepted or each.set_at}
    name = _named(found, server)
    return {name: found[name]}


def _named(found: dict[str, Standing], server: str) -> str:
    """Letter case counts only where it tells two servers apart."""
    known = [name for name, each in found.items() if each.accepted or each.set_at]
    alike = [name for name in known if name.casefold() == server.casefold()]
    if server in known or len(alike) == 1:
        return server if server in known else alike[0]
    advice = suggestion(server, known) if known else "A server gets one when a client lists its tools."
    raise NotFoundError(f"There is no baseline for {server!r}. {advice}")


def _open_drift(server: str) -> Condition:
    return and_(findings.c.server == server, findings.c.kind == "drift", findings.c.accepted_at.is_(None))


def _view(connection: Connection, server: str, standing: Standing) -> Baseline:
    accepted = standing.accepted
    return Baseline(
        server,
        times.to_datetime(standing.set_at) if standing.set_at else None,
        times.to_datetime(standing.accepted_at) if standing.accepted_at else None,
        sorted(accepted.keys() - {INSTRUCTIONS}),
        [definitions.explained(name, accepted.get(name), new) for name, new in sorted(standing.changes.items())],
        connection.scalar(select(func.count()).where(_open_drift(server))) or 0,
        digest(standing.generation, sorted((name, new and new.digests) for name, new in standing.changes.items()))[:16],
    )
