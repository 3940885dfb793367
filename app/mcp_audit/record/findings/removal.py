"""Removes what was derived from frames that are erased or deleted. Call these within `Indexer.amend`."""

from collections.abc import Collection, Iterable
from functools import cached_property

from sqlalchemy import Connection, delete, exists, func, or_, select, update

from mcp_audit.protocol.messages import members
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.protocol.rows import FrameRow
from mcp_audit.record.findings.tools.drift import BaselineTable
from mcp_audit.record.findings.tools.stored_lists import HAS_PAYLOAD, StoredLists
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.schema.checks import findings, listings, occurrences, session_notes
from mcp_audit.relay.policy.definitions import INSTRUCTIONS, Definition

_MOST_LISTS = 200
"""How many of a server's latest different lists are searched for another copy of a definition."""


def forget_frames(connection: Connection, gone: Collection[FrameRow]) -> None:
    """Drop the findings of frames that are gone, but for open drift, which only accepting closes."""
    frame_ids = {frame.id: frame.at for frame in gone}
    _note_removed_lists(connection, frame_ids)
    connection.execute(delete(listings).where(sql.among(connection, listings.c.frame_id, frame_ids)))
    if connection.execute(delete(occurrences).where(sql.among(connection, occurrences.c.frame_id, frame_ids))).rowcount:
        closed = or_(findings.c.kind != "drift", findings.c.accepted_at.is_not(None))
        connection.execute(delete(findings).where(closed, ~exists().where(occurrences.c.finding_id == findings.c.id)))


def _note_removed_lists(connection: Connection, times: dict[int, int]) -> None:
    table = BaselineTable()
    removed = select(*listings.c["frame_id", "server"]).where(sql.among(connection, listings.c.frame_id, times))
    for frame_id, server in connection.execute(removed).all():
        baseline = table.one(connection, server)
        span = (*(baseline.removed_lists or ()), times[frame_id])
        baseline.removed_lists = min(span), max(span)
    table.store(connection)


def erase_definitions(connection: Connection, frame_ids: Collection[int]) -> None:
    """Erase the text of each definition that was taken from the frames and that no other frame holds."""
    table, gone = BaselineTable(), set(frame_ids)
    for server, baseline_state in table.everything(connection).items():
        copies = _Copies(connection, server)
        baseline_state.upgrade()
        for name, definition in (*baseline_state.accepted.items(), *baseline_state.changes.items()):
            if definition and not gone.isdisjoint((definition.frame_id, *definition.also_from)):
                _move_or_erase(definition, copies.frames_with(name, definition.digests.items()))
        for side in ("before", "after"):
            _forget_side(connection, server, side, gone, copies)
    table.store(connection)


def forget_sessions(connection: Connection, session_ids: Collection[str]) -> None:
    connection.execute(delete(session_notes).where(sql.among(connection, session_notes.c.session_id, session_ids)))


class _Copies:
    """The frames that still hold a server's definitions."""

    def __init__(self, connection: Connection, server: str) -> None:
        self._connection, self._server = connection, server

    def frames_with(self, name: str, digests: Iterable[tuple[str, str]]) -> list[int]:
        """Frames that together hold all these fields of the tool; none if a field is in no frame."""
        found = {self._frames.get((name, field, value), 0) for field, value in digests}
        return [] if 0 in found else sorted(found)

    @cached_property
    def _frames(self) -> dict[tuple[str, str, str], int]:
        latest = func.max(listings.c.frame_id)
        distinct = (
            select(frames.c.method, latest)
            .join_from(listings, frames, frames.c.id == listings.c.frame_id)
            .where(listings.c.server == self._server, HAS_PAYLOAD)
            .group_by(frames.c.method, listings.c.digest)
        )
        lists, found = StoredLists(self._connection), dict[tuple[str, str, str], int]()
        for method, frame_id in self._connection.execute(distinct.order_by(latest.desc()).limit(_MOST_LISTS)).all():
            for name, definition in (lists.read(method, frame_id) or {}).items():
                for field, value in definition.digests.items():
                    found.setdefault((name, field, value), frame_id)
        return found


def _move_or_erase(definition: Definition, holders: list[int]) -> None:
    if holders:
        definition.frame_id, definition.also_from = holders[0], tuple(holders[1:])
    elif definition.digests:
        definition.fields = None


def _forget_side(connection: Connection, server: str, side: str, gone: set[int], copies: _Copies) -> None:
    source = findings.c[f"{side}_frame_id"]
    taken = select(findings.c.id, findings.c.tool, findings.c[side]).where(
        findings.c.server == server, sql.among(connection, source, gone), findings.c[side] != "{}"
    )
    for finding_id, tool, text in connection.execute(taken).all():
        fields = [(field, digest(bytes(value).decode())) for field, value in members(text.encode()).items()]
        holders = copies.frames_with(tool or INSTRUCTIONS, fields)
        change = {source.name: holders[0]} if len(holders) == 1 else {side: None}
        connection.execute(update(findings).where(findings.c.id == finding_id).values(change))
