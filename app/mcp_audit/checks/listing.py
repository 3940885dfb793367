"""Follows each session's tool lists: joins their pages, passes them on to drift, and holds results to them."""

from mcp_audit.checks import pages
from mcp_audit.checks.drift import Drift, Listing
from mcp_audit.checks.history import History
from mcp_audit.checks.ledger import Ledger
from mcp_audit.checks.notes import Note
from mcp_audit.checks.pages import Page, Pages
from mcp_audit.checks.schemas import OutputSchema
from mcp_audit.indexer.batch import Seen
from mcp_audit.indexer.names import digest
from mcp_audit.protocol.messages import NO_ERROR, Message, Result, members
from mcp_audit.protocol.words import ASSUMED_VERSION, STATELESS_VERSION

_CREDENTIALS = ("key", "jwt", "header", "credential")
_UNLOCKING = ("elicitation", "roots", "sampling")
"""Client capabilities without which a server may hold tools back."""
_MOST_CHAINS, _MOST_PAGES, _CACHED = 16, 1000, 2000


class Lists:
    def __init__(self, ledger: Ledger, drift: Drift) -> None:
        self._ledger, self._drift = ledger, drift
        self._pages = Pages()
        self._by_frame: dict[int, Page | None] = {}
        self._outputs: dict[str, dict[str, OutputSchema]] = {}

    def begin(self, history: History) -> None:
        self._history = history
        if len(self._by_frame) + len(self._outputs) > _CACHED:
            self._by_frame, self._outputs = {}, {}

    def outdated(self, seen: Seen, note: Note) -> None:
        """The server's tools may no longer be those that it listed."""
        note.pages, note.unlisted = [], None
        self._outputs.pop(seen.session.id, None)

    def greeting(self, seen: Seen, note: Note, result: Result) -> None:
        if result.capabilities and not seen.frame.truncated:
            found = pages.instructions(result.instructions)
            self._drift.compare(
                Listing(seen, digest(seen.session.server), _revision(note, result), found, digest(found))
            )

    def page(self, seen: Seen, note: Note, message: Message) -> None:
        frame, result = seen.frame, message.result
        if frame.truncated:
            self.outdated(seen, note)
            return
        page = self._by_frame[frame.id] = self._pages.read(message, frame.blob_id)
        for rule, tool, fault in page.faults:
            self._ledger.violation(seen, rule, fault, tool=tool)
        request = self._history.request(frame)
        chain = _continue(note, request, frame.id, result.next_cursor)
        listing = Listing(seen, _audience(seen, note, request), _revision(note, result), page.definitions, page.digest)
        if chain and result.next_cursor is None:
            whole = {frame_id: each for frame_id in chain if (each := self._page(frame_id)) and each.whole}
            if len(whole) == len(chain):
                listing.whole = {frame_id: each.definitions for frame_id, each in whole.items()}
                listing.digest = digest([each.digest for each in whole.values()])
        self._drift.compare(listing)
        note.pages = chain or [frame.id]
        self._outputs.pop(seen.session.id, None)
        self._catch_up(seen, note, page)

    def result(self, seen: Seen, note: Note, tool: str, result: Result) -> None:
        """A tool's own, complete and unredacted result."""
        if not note.pages:
            note.unlisted = seen.frame.id, tool
            return
        if (outputs := self._outputs.get(seen.session.id)) is None:
            known = filter(None, map(self._page, note.pages))
            outputs = self._outputs[seen.session.id] = {name: it for page in known for name, it in page.outputs.items()}
        if (schema := outputs.get(tool)) and (fault := schema.fault(result.structured_content)):
            self._report(seen, tool, fault, seen.frame.id)

    def _catch_up(self, seen: Seen, note: Note, page: Page) -> None:
        if note.unlisted and note.unlisted[1] in page.outputs:
            (frame_id, tool), note.unlisted = note.unlisted, None
            message = self._history.message(frame_id, intact=True)
            if (
                message
                and message.kind == "resp"
                and message.error is NO_ERROR
                and (fault := page.outputs[tool].fault(message.result.structured_content))
            ):
                self._report(seen, tool, fault, frame_id)

    def _report(self, seen: Seen, tool: str, fault: str, frame_id: int) -> None:
        if self._history.run_is_whole(seen):  # Or else a newer list may have been missed.
            self._ledger.violation(seen, "output-schema", fault, tool=tool, frame_id=frame_id)

    def _page(self, frame_id: int) -> Page | None:
        if frame_id not in self._by_frame:
            message = self._history.message(frame_id)
            self._by_frame[frame_id] = self._pages.read(message) if message else None
        return self._by_frame[frame_id]


def _continue(note: Note, request: Message | None, frame_id: int, following: str | None) -> list[int] | None:
    """The frames of the list up to this page, if it was read from its start."""
    if request is None:
        return None
    cursor = request.params.cursor
    earlier = [] if cursor is None else note.chains.pop(digest(cursor), None)
    if earlier is None or len(earlier) >= _MOST_PAGES:
        return None
    if following is not None:
        note.chains = dict(list(note.chains.items())[-_MOST_CHAINS:]) | {digest(following): [*earlier, frame_id]}
    return [*earlier, frame_id]


def _revision(note: Note, result: Result) -> str:
    return STATELESS_VERSION if result.result_type and not note.version else note.version or ASSUMED_VERSION


def _audience(seen: Seen, note: Note, request: Message | None) -> str:
    stated, peer = request and request.params.meta.client_capabilities, seen.channel.peer
    declared = list(members(stated)) if stated else note.client_capabilities
    unlocked = None if declared is None else [name for name in _UNLOCKING if name in declared]
    return digest(seen.session.server, peer.caller if peer.identity in _CREDENTIALS else None, unlocked)
