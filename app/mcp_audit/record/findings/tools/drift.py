"""Compares what a server lists with its baseline."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from mcp_audit.base import times
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.protocol.rows import IMPORTED
from mcp_audit.record.findings import limits
from mcp_audit.record.findings.finding_writer import MOST_PER_FRAME, OVERFLOW_MESSAGE, FindingRow, FindingWriter
from mcp_audit.record.findings.state_table import StateTable
from mcp_audit.record.findings.tools import definitions
from mcp_audit.record.findings.tools.definitions import changed_fields
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import set_mark
from mcp_audit.record.store.schema.checks import audiences, baselines, listings
from mcp_audit.relay.policy.definitions import INSTRUCTIONS, Definition, define

REVISION = "baselines"
"""The mark that changes whenever a baseline does."""
LEARNING_PERIOD = times.DAY
"""For this long after a baseline is set, a new audience's first list may add tools to it."""


class BaselineState(Struct):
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
    last_seen: dict[int, int] = {}
    """When each open finding last occurred. Drift stays open after its frames are gone."""
    choices_sorted: bool = False
    """False if it was stored by 0.1.0, whose definitions keep the order of choices and the spelling of numbers."""
    next_page_to_learn: int | None = None
    """While the very first list has not been read to its end."""
    removed_lists: tuple[int, int] | None = None
    """The times of the first and the last of its lists that were deleted or pruned."""

    def upgrade(self) -> None:
        if not self.choices_sorted:
            for old in filter(None, (*self.accepted.values(), *self.changes.values())):
                if text := old.text:
                    new = define(text.encode(), [])
                    old.fields, old.digests = new.fields, old.digests | new.digests
            self.choices_sorted = True


class BaselineTable(StateTable[BaselineState]):
    def __init__(self) -> None:
        super().__init__(baselines, BaselineState)

    def store(self, connection: Connection) -> bool:
        if changed := super().store(connection):
            set_mark(connection, REVISION, times.now())
        return changed


class Audience(Struct):
    """The tools that one credential gets with one set of client capabilities. Servers list by both."""

    listed: list[str] | None = None
    gone: list[str] = []
    generation: int = 0
    partial: bool = False
    """It has never read a list to its end, and `listed` holds the pages that it reads."""
    pages_read: int = 0


class ToolListing(Struct):
    """A page of tools, or the server's instructions."""

    seen: ParsedFrame
    audience: str
    revision: str
    definitions: dict[str, Definition]
    digest: str
    """Of the whole list if this completes one, or else of the page."""
    page_number: int | None = None
    """Counts from 1, if the list was read from its start."""
    frames: list[int] | None = None
    """Those of all pages, if this is the last of a complete list."""
    all_names: set[str] | None = None
    """The tools of that complete list."""
    may_continue: bool = False
    """It ends in an empty cursor. Most servers mean that as the end, but some have a further page."""


class DriftDetector:
    def __init__(self, writer: FindingWriter) -> None:
        self._writer = writer
        self._baselines = BaselineTable()
        self._audiences = StateTable(audiences, Audience)

    def begin(self, connection: Connection) -> None:
        self._connection = connection
        self._listings: list[tuple[object, ...]] = []
        self._sizes: dict[tuple[str, str], int] = {}

    def store(self) -> None:
        self._baselines.store(self._connection)
        self._audiences.store(self._connection)
        sql.insert(self._connection, listings, self._listings)

    def compare(self, listing: ToolListing) -> None:
        frame, session = listing.seen.frame, listing.seen.session
        audience = self._audiences.one(self._connection, listing.audience)
        known_to_continue = listing.may_continue and audience.pages_read > (listing.page_number or 0)
        pages = ",".join(map(str, listing.frames)) if listing.frames and not known_to_continue else None
        self._listings.append((frame.id, session.server, listing.audience, listing.revision, listing.digest, pages))
        if session.identity == IMPORTED:
            return  # A file must neither set nor change what a server is held to.
        baseline, place = self._baselines.one(self._connection, session.server), digest(session.target, session.command)
        baseline.upgrade()
        if session.replay_of is None:
            baseline.place = place
        elif baseline.place != place:
            return  # A replay against another build says nothing about this server.
        is_complete = listing.all_names is not None and not listing.may_continue
        learning = _is_learning(baseline, audience, listing)
        for name, definition in listing.definitions.items():
            if name in baseline.accepted:
                self._compare_known(baseline, listing, name, definition)
            elif name == INSTRUCTIONS or (learning and name not in baseline.changes):
                self._store_definition(listing, "accepted", baseline.accepted, name, _seen_in(listing, definition))
            else:
                self._report_drift(baseline, listing, name, _seen_in(listing, definition))
        if learning and frame.method == "tools/list" and (listing.definitions or is_complete):
            if baseline.set_at is None or listing.page_number == baseline.next_page_to_learn:
                baseline.next_page_to_learn = None if is_complete else (listing.page_number or 0) + 1
            baseline.set_at = baseline.set_at or frame.at
        audience.pages_read = max(audience.pages_read, listing.page_number or 0)
        names = set(listing.definitions) if listing.all_names is None else listing.all_names
        if is_complete:
            audience.partial = False
            self._compare_names(baseline, audience, listing, names)
        elif (listing.page_number == 1 or listing.all_names) and _is_furthest_page(audience, listing):
            audience.partial = True  # For a client that stops here, the pages so far are the list.
            self._compare_names(baseline, audience, listing, names)

    def _compare_known(self, baseline: BaselineState, listing: ToolListing, name: str, definition: Definition) -> None:
        old = baseline.accepted[name]
        if old.digests != definition.digests or old.fields is None or listing.revision not in old.revisions:
            new = _seen_in(listing, definition)
            if changed_fields(old, new):
                self._report_drift(baseline, listing, name, new)
                return
            _merge_fields(old, new)
        baseline.changes.pop(name, None)

    def _compare_names(
        self, baseline: BaselineState, audience: Audience, listing: ToolListing, listed: set[str]
    ) -> None:
        # An addition that is listed no longer must not be accepted later.
        for name in set(audience.listed or ()).difference(listed, baseline.accepted):
            baseline.changes.pop(name, None)
        missed_before = audience.gone if audience.generation == baseline.generation else []
        gone = sorted({*(audience.listed or ()), *missed_before}.difference(listed).intersection(baseline.accepted))
        audience.listed, audience.gone, audience.generation = sorted(listed), gone, baseline.generation
        baseline.changes.update(dict.fromkeys(gone))
        for name in gone[: MOST_PER_FRAME + 1]:
            self._report_drift(baseline, listing, name, None)

    def _report_drift(self, baseline: BaselineState, listing: ToolListing, name: str, new: Definition | None) -> None:
        if new:
            self._store_definition(listing, "changes", baseline.changes, name, new)
        old, seen = baseline.accepted.get(name), listing.seen
        found = definitions.drift(name, old, new)
        row = FindingRow(0, seen.session.server, "drift", found.rule, "server", found.tool, found.message)
        if self._writer.is_full(seen, "drift"):
            row.tool, row.message = None, OVERFLOW_MESSAGE
        else:
            row.before, row.after = definitions.sides(old, new)
            row.before_frame_id = old.frame_id if old else None
            row.after_frame_id = new.frame_id if new else None
        # An excerpt may be the same for two versions.
        variant = new.digests if new and (row.after or "").endswith("characters)") else row.after
        baseline.last_seen[self._writer.drift(seen, row, baseline.generation, variant)] = seen.frame.at

    def _store_definition(
        self, listing: ToolListing, part: str, kept: dict[str, Any], name: str, new: Definition
    ) -> None:
        """Put a definition into one part of a baseline, if there is room."""
        if (key := (listing.seen.session.server, part)) not in self._sizes:
            self._sizes[key] = sum(each.size for each in kept.values() if each)
        if replaced := kept.pop(name, None):
            self._sizes[key] -= replaced.size
        if len(kept) > limits.MOST_TOOLS or self._sizes[key] + new.size > limits.LARGEST_BASELINE:
            message = f"The baseline is full at {limits.MOST_TOOLS:,} tools or {limits.LARGEST_BASELINE >> 20} MiB."
            self._writer.report(listing.seen, "list-unchecked", message)
        else:
            kept[name] = new
            self._sizes[key] += new.size


def _is_learning(baseline: BaselineState, audience: Audience, listing: ToolListing) -> bool:
    """Whether unknown tools enter the baseline: they do on a page that the audience reads for the first time."""
    if baseline.set_at is not None and listing.seen.channel.peer.strict_baseline:
        return listing.page_number is not None and listing.page_number == baseline.next_page_to_learn
    if baseline.set_at is not None and listing.seen.frame.at - baseline.set_at >= LEARNING_PERIOD:
        return False
    if audience.listed is not None and not audience.partial:
        return False
    return listing.page_number is None or listing.page_number > audience.pages_read


def _is_furthest_page(audience: Audience, listing: ToolListing) -> bool:
    return listing.page_number == audience.pages_read and (audience.partial or audience.listed is None)


def _seen_in(listing: ToolListing, definition: Definition) -> Definition:
    return replace(definition, revisions=[listing.revision], frame_id=listing.seen.frame.id)


def _merge_fields(old: Definition, new: Definition) -> None:
    """Take in what an equal definition adds: the fields of another revision, or the text of an erased one."""
    if old.fields is None and old.digests.items() <= new.digests.items():
        old.fields, old.frame_id = {}, new.frame_id
    elif new.digests.keys() - old.digests.keys():
        old.also_from += (new.frame_id,)
    if old.fields is not None:
        old.fields = {**(new.fields or {}), **old.fields}
    old.digests = new.digests | old.digests
    old.revisions = sorted({*old.revisions, *new.revisions})[-16:]
