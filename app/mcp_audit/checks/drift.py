"""Compares what a server lists with its baseline."""

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from mcp_audit import times
from mcp_audit.checks import definitions
from mcp_audit.checks.definitions import INSTRUCTIONS, Definition, changed_fields
from mcp_audit.checks.ledger import FindingRow, Ledger
from mcp_audit.checks.shelf import Shelf
from mcp_audit.indexer.batch import Seen
from mcp_audit.indexer.names import digest
from mcp_audit.store import sql
from mcp_audit.store.schema.checks import audiences, baselines, listings

LEARNING = times.DAY
"""For this long after a baseline is set, a new audience's first list may add tools to it."""
_MOST_CHANGES = 5000


class Standing(Struct):
    """A server's baseline, and how the server was last seen to differ from it."""

    accepted: dict[str, Definition] = {}
    changes: dict[str, Definition | None] = {}
    """None for a tool that is gone."""
    generation: int = 0
    """Rises with each acceptance."""
    set_at: int | None = None
    accepted_at: int | None = None
    place: str | None = None
    """A digest of the server's URL or command."""


class Audience(Struct):
    """The tools that one credential gets with one set of client capabilities. Servers list by both."""

    listed: list[str] | None = None
    gone: list[str] = []
    generation: int = 0


class Listing(Struct):
    """A page of tools, or the server's instructions."""

    seen: Seen
    audience: str
    revision: str
    definitions: dict[str, Definition]
    digest: str
    """Of the whole list if this completes one, or else of the page."""
    whole: dict[int, dict[str, Definition]] | None = None
    """Every page by its frame, if this is the last of a complete list."""


class Drift:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._standings = Shelf(baselines, Standing)
        self._audiences = Shelf(audiences, Audience)

    def begin(self, connection: Connection) -> None:
        self._connection = connection
        self._listings: list[tuple[object, ...]] = []

    def store(self) -> None:
        self._standings.store(self._connection)
        self._audiences.store(self._connection)
        sql.insert(self._connection, listings, self._listings)

    def compare(self, listing: Listing) -> None:
        frame, session = listing.seen.frame, listing.seen.session
        pages = listing.whole and ",".join(map(str, listing.whole))
        self._listings.append((frame.id, session.server, listing.audience, listing.revision, listing.digest, pages))
        standing, place = self._standings.one(self._connection, session.server), digest(session.target, session.command)
        if session.replay_of is None:
            standing.place = place
        elif standing.place != place:
            return  # A replay against another build says nothing about this server.
        audience = self._audiences.one(self._connection, listing.audience)
        learning = audience.listed is None and (standing.set_at is None or frame.at - standing.set_at < LEARNING)
        for name, definition in listing.definitions.items():
            if name in standing.accepted:
                self._known(standing, listing, name, definition)
            elif name == INSTRUCTIONS:
                standing.accepted[name] = _seen_in(listing, definition)
            elif not learning or name in standing.changes:
                self._report(standing, listing, name, _seen_in(listing, definition))
        if listing.whole:
            if learning:
                _learn(standing, listing, listing.whole)
            self._membership(standing, audience, listing, set[str]().union(*listing.whole.values()))

    def _known(self, standing: Standing, listing: Listing, name: str, definition: Definition) -> None:
        old = standing.accepted[name]
        if old.digests != definition.digests or old.fields is None or listing.revision not in old.revisions:
            new = _seen_in(listing, definition)
            if changed_fields(old, new):
                self._report(standing, listing, name, new)
                return
            _complete(old, new)
        standing.changes.pop(name, None)

    def _membership(self, standing: Standing, audience: Audience, listing: Listing, listed: set[str]) -> None:
        # An addition that is listed no longer must not be accepted later.
        for name in set(audience.listed or ()).difference(listed, standing.accepted):
            standing.changes.pop(name, None)
        missed_before = audience.gone if audience.generation == standing.generation else []
        gone = sorted({*(audience.listed or ()), *missed_before}.difference(listed).intersection(standing.accepted))
        audience.listed, audience.gone, audience.generation = sorted(listed), gone, standing.generation
        for name in gone:
            self._report(standing, listing, name, None)

    def _report(self, standing: Standing, listing: Listing, name: str, new: Definition | None) -> None:
        if len(standing.changes) < _MOST_CHANGES or name in standing.changes:
            standing.changes[name] = new
        old, seen = standing.accepted.get(name), listing.seen
        found, (before, after) = definitions.drift(name, old, new), definitions.sides(old, new)
        row = FindingRow(0, seen.session.server, "drift", found.rule, "server", found.tool, found.message)
        row.before, row.before_frame_id = before, old.frame_id if old else None
        row.after, row.after_frame_id = after, new.frame_id if new else None
        self._ledger.drift(seen, row, standing.generation, after)


def _seen_in(listing: Listing, definition: Definition) -> Definition:
    return replace(definition, revisions=[listing.revision], frame_id=listing.seen.frame.id)


def _learn(standing: Standing, listing: Listing, pages: dict[int, dict[str, Definition]]) -> None:
    standing.set_at = standing.set_at or listing.seen.frame.at
    for frame_id, page in pages.items():
        for name in page.keys() - standing.accepted.keys() - standing.changes.keys():
            standing.accepted[name] = replace(page[name], revisions=[listing.revision], frame_id=frame_id)


def _complete(old: Definition, new: Definition) -> None:
    """Take in what an equal definition adds: the fields of another revision, or the text of an erased one."""
    if old.fields is None and old.digests.items() <= new.digests.items():
        old.fields, old.frame_id = {}, new.frame_id
    elif new.digests.keys() - old.digests.keys():
        old.also_from += (new.frame_id,)
    if old.fields is not None:
        old.fields = {**(new.fields or {}), **old.fields}
    old.digests = new.digests | old.digests
    old.revisions = sorted({*old.revisions, *new.revisions})[-16:]
