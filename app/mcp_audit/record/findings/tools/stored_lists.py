"""Reads tool lists back from the frames that hold them."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, case, func, select

from mcp_audit.filters import Filter
from mcp_audit.protocol.messages import parse
from mcp_audit.record.findings.tools import pages
from mcp_audit.record.store.conditions import Conditions
from mcp_audit.record.store.database import Database
from mcp_audit.record.store.payloads import stored_payload
from mcp_audit.record.store.projection import FRAME_SOURCE
from mcp_audit.record.store.schema import frames, sessions
from mcp_audit.record.store.schema.checks import listings
from mcp_audit.relay.policy.definitions import Definition

T = TypeVar("T")

HAS_PAYLOAD = frames.c.payload.is_not(None) | frames.c.blob_id.is_not(None)


def distinct_listings(connection: Connection, scope: Filter) -> list[Any]:
    """The latest of each different list that each audience got, oldest first. Erased copies are a last resort."""
    source = FRAME_SOURCE.join(listings, listings.c.frame_id == frames.c.id)
    latest = (
        select(func.coalesce(func.max(case((HAS_PAYLOAD, listings.c.frame_id))), func.max(listings.c.frame_id)))
        .select_from(source)
        .where(frames.c.id.in_(select(listings.c.frame_id)), Conditions(connection).on_frames(scope.terms))
        .group_by(
            *listings.c["server", "audience", "revision", "digest"], listings.c.pages.is_(None), sessions.c.identity
        )
        .correlate(None)
    )
    rows = select(
        listings, *frames.c["method", "call_id", "session_id"], *sessions.c["started_at", "identity"]
    ).select_from(source)
    return list(connection.execute(rows.where(listings.c.frame_id.in_(latest)).order_by(listings.c.frame_id)))


async def read_lists(database: Database, work: Callable[["StoredLists"], T]) -> T:
    """Run `work` in one read transaction."""
    return await database.read(lambda connection: work(StoredLists(connection)))


class StoredLists:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._pages = connection, pages.PageCache()

    def distinct(self, scope: Filter) -> list[Any]:
        return distinct_listings(self._connection, scope)

    def read(self, method: str, frame_id: int) -> dict[str, Definition] | None:
        """The tools of a page, or the instructions of a handshake. None if the payload is gone."""
        data = stored_payload(self._connection, frame_id)
        if (message := parse(data)) is None or message.kind != "resp":
            return None
        if method != "tools/list":
            return pages.instructions(message.result.instructions)
        return self._pages.read(message, data, frame_id).definitions

    def names(self, frame_ids: str) -> set[str] | None:
        """The tools of a complete list, from `listings.pages`."""
        names = set[str]()
        for frame_id in frame_ids.split(","):
            if (page := self.read("tools/list", int(frame_id))) is None:
                return None
            names.update(page)
        return names
