"""Follows each session's tool lists: joins their pages, passes them on to drift, and validates results against them."""

from mcp_audit.protocol.constants import ASSUMED_VERSION, STATELESS_VERSION
from mcp_audit.protocol.jsontext import has_non_finite
from mcp_audit.protocol.messages import NO_ERROR, Message, Result
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.record.findings import limits
from mcp_audit.record.findings.callers import GATING_CAPABILITIES, audience_key
from mcp_audit.record.findings.finding_writer import FindingWriter
from mcp_audit.record.findings.history import History
from mcp_audit.record.findings.rules import lint
from mcp_audit.record.findings.rules.base import UncheckedError
from mcp_audit.record.findings.rules.envelope import keys_among
from mcp_audit.record.findings.session_state import SessionState
from mcp_audit.record.findings.tools import pages
from mcp_audit.record.findings.tools.drift import DriftDetector, ToolListing
from mcp_audit.record.findings.tools.lint import DUPLICATE
from mcp_audit.record.findings.tools.output_schemas import OutputSchemas
from mcp_audit.record.findings.tools.pages import PageCache, ToolPage

_CREDENTIALS = ("key", "jwt", "header", "credential")
"""Client capabilities without which a server may hold tools back."""
_MOST_CHAINS = 16


class ToolListTracker:
    def __init__(self, writer: FindingWriter, drift: DriftDetector) -> None:
        self._writer, self._drift = writer, drift
        self._pages, self._schemas = PageCache(), OutputSchemas()

    def begin(self, history: History) -> None:
        self._history = history

    def invalidate(self, state: SessionState) -> None:
        """The server's tools may no longer be those that it listed."""
        state.pages, state.unlisted, state.replaced_list = [], None, None

    def handshake(self, seen: ParsedFrame, state: SessionState, result: Result) -> None:
        if result.capabilities and not seen.frame.truncated:
            found = pages.instructions(result.instructions)
            self._drift.compare(
                ToolListing(seen, digest(seen.session.server), _revision(state, result), found, digest(found))
            )

    def page(self, seen: ParsedFrame, state: SessionState, message: Message) -> None:
        frame, revision = seen.frame, _revision(state, message.result)
        if frame.truncated:
            self.invalidate(state)
            return
        page = self._pages.read(message, seen.data, frame.id, frame.blob_id)
        request = self._history.request(frame)
        listing = ToolListing(seen, _audience(seen, state, request), revision, page.definitions, page.digest)
        is_unfinished = seen.channel.answered and frame.call_id
        state.replaced_list = (frame.call_id or 0, self._known_pages(state, frame.at)) if is_unfinished else None
        state.pages = [frame.id]
        try:
            if page.unchecked:
                raise UncheckedError(page.unchecked)
            if request:
                self._join(listing, state, page, request.params.cursor, message.result.next_cursor)
        except UncheckedError as limit:
            self._writer.report(seen, "list-unchecked", str(limit))
        self._drift.compare(listing)
        for rule, tool, fault in (*page.faults(revision >= STATELESS_VERSION), *page.lint):
            self._writer.report(seen, rule, fault, tool=tool)
        self._validate_earlier_result(seen, state, page)

    def result(self, seen: ParsedFrame, state: SessionState, tool: str, result: Result) -> None:
        """A tool's own, complete result."""
        known = self._known_pages(state, seen.frame.at) if state.replaced_list else state.pages
        if not known:
            state.unlisted = seen.frame.id, tool
            return
        for frame_id in reversed(known):
            if (page := self._page(frame_id)) and tool in page.definitions:
                if schema := page.outputs.get(tool):
                    self._validate(seen, tool, schema, result, seen.frame.id)
                return

    def _known_pages(self, state: SessionState, at: int) -> list[int]:
        """The latest list that the client could read by this time."""
        if state.replaced_list:
            call_id, earlier = state.replaced_list
            if (status := self._history.status(call_id, at)) == "pending":
                return earlier
            state.pages, state.replaced_list = state.pages if status == "ok" else earlier, None
        return state.pages

    def _join(
        self, listing: ToolListing, state: SessionState, page: ToolPage, cursor: str | None, following: str | None
    ) -> None:
        """Give the listing its place in a list that was read from its start, and the whole list if it ends one."""
        frame = listing.seen.frame
        earlier = [] if cursor is None else state.chains.pop(digest(cursor), None)
        if earlier is None:
            return
        state.listed_bytes = frame.size + (state.listed_bytes if earlier else 0)
        if len(earlier) >= limits.MOST_PAGES or state.listed_bytes > limits.LARGEST_LIST:
            raise UncheckedError(
                f"A list has more than {limits.MOST_PAGES:,} pages or {limits.LARGEST_LIST >> 20} MiB."
            )
        if state.listed_bytes > lint.LARGEST_LIST >= state.listed_bytes - frame.size:
            self._writer.report(listing.seen, *lint.LARGE_LIST)
        state.pages = chain = [*earlier, frame.id]
        listing.page_number = len(chain) if page.whole or page.definitions else None
        # A cursor that does not advance ends the list once it brings no other tools.
        stuck = cursor is not None and following == cursor and self._adds_nothing(page, earlier[-1])
        if following is not None and not stuck:
            state.chains = dict(list(state.chains.items())[-_MOST_CHAINS:]) | {digest(following): chain.copy()}
            if following:
                return
            listing.may_continue = True
        names, digests = set[str](), []
        for frame_id in chain:
            if not (each := self._page(frame_id)) or not each.whole:
                return
            for name in () if stuck else sorted(names & each.definitions.keys()):
                self._writer.report(listing.seen, DUPLICATE.rule, DUPLICATE.message, tool=name)
            names.update(each.definitions)
            digests.append(each.digest)
            if len(names) > limits.MOST_TOOLS:
                raise UncheckedError(f"A list has more than {limits.MOST_TOOLS:,} tools.")
        listing.frames, listing.all_names, listing.digest = chain, names, digest(digests)

    def _adds_nothing(self, page: ToolPage, previous_frame: int) -> bool:
        previous = self._page(previous_frame)
        return previous is not None and page.definitions.keys() <= previous.definitions.keys()

    def _validate_earlier_result(self, seen: ParsedFrame, state: SessionState, page: ToolPage) -> None:
        if state.unlisted and state.unlisted[1] in page.outputs:
            (frame_id, tool), state.unlisted = state.unlisted, None
            message = self._history.message(frame_id)
            if message and message.kind == "resp" and message.error is NO_ERROR:
                self._validate(seen, tool, page.outputs[tool], message.result, frame_id)

    def _validate(self, seen: ParsedFrame, tool: str, schema: str, result: Result, frame_id: int) -> None:
        if self._may_be_hidden(seen, result, frame_id):
            return
        try:
            rule, fault = "output-schema", self._schemas.fault(schema, result.structured_content)
        except UncheckedError as limit:
            rule, fault = "output-unchecked", str(limit)
        if fault and fault.lower().endswith(("minimum.", "maximum.")) and self._may_hold_nan(frame_id):
            return  # NaN is read as 0 here, but in the Python SDK it passes every bound.
        if fault and self._history.run_has_no_gaps(seen):  # Or else a newer list may have been missed.
            self._writer.report(seen, rule, fault, tool=tool, frame_id=frame_id)

    def _may_be_hidden(self, seen: ParsedFrame, result: Result, frame_id: int) -> bool:
        """Whether redaction may have removed the structured content."""
        if result.structured_content or (frame_id == seen.frame.id and not seen.frame.redacted):
            return False
        return b"[redacted:" in self._history.payload(frame_id)

    def _may_hold_nan(self, frame_id: int) -> bool:
        data = self._history.payload(frame_id)
        return b"NaN" in data and has_non_finite(data)

    def _page(self, frame_id: int) -> ToolPage | None:
        if page := self._pages.by_frame.get(frame_id):
            return page
        message = self._history.message(frame_id)
        return self._pages.read(message, self._history.payload(frame_id), frame_id) if message else None


def _revision(state: SessionState, result: Result) -> str:
    return STATELESS_VERSION if result.result_type and not state.version else state.version or ASSUMED_VERSION


def _audience(seen: ParsedFrame, state: SessionState, request: Message | None) -> str:
    stated, peer = request and request.params.meta.client_capabilities, seen.channel.peer
    declared = keys_among(stated, *GATING_CAPABILITIES) if stated else state.client_capabilities
    unlocked = None if declared is None else [name for name in GATING_CAPABILITIES if name in declared]
    return audience_key(seen.session.server, peer.caller if peer.identity in _CREDENTIALS else None, unlocked)
