"""Removes what was derived from frames that are erased or deleted. Call these within `Indexer.amend`."""

from collections.abc import Collection

from sqlalchemy import Connection, delete, exists, update

from mcp_audit.checks.drift import Standing
from mcp_audit.checks.shelf import Shelf
from mcp_audit.store import sql
from mcp_audit.store.schema.checks import baselines, findings, listings, occurrences, session_notes


def forget(connection: Connection, frame_ids: Collection[int], *, erased: bool) -> None:
    """Drop the frames' findings. If they are `erased`, so is the text of each definition that was taken from them."""
    connection.execute(delete(listings).where(sql.among(connection, listings.c.frame_id, frame_ids)))
    if connection.execute(delete(occurrences).where(sql.among(connection, occurrences.c.frame_id, frame_ids))).rowcount:
        connection.execute(delete(findings).where(~exists().where(occurrences.c.finding_id == findings.c.id)))
    if not erased:
        return
    for side in ("before", "after"):
        taken = sql.among(connection, findings.c[f"{side}_frame_id"], frame_ids)
        connection.execute(update(findings).where(taken).values({side: None}))
    shelf, gone = Shelf(baselines, Standing), set(frame_ids)
    for standing in shelf.everything(connection).values():
        for definition in filter(None, (*standing.accepted.values(), *standing.changes.values())):
            if definition.frame_id in gone or not gone.isdisjoint(definition.also_from):
                definition.fields = None
    shelf.store(connection)


def forget_sessions(connection: Connection, session_ids: Collection[str]) -> None:
    connection.execute(delete(session_notes).where(sql.among(connection, session_notes.c.session_id, session_ids)))
