"""The rows that the indexer writes together."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct, field

from mcp_audit.protocol.events import Kinds
from mcp_audit.protocol.messages import Message
from mcp_audit.protocol.pairing.state import Channel
from mcp_audit.protocol.rows import CallRow, Counts, FrameRow, SessionRow

FULL_AT = 10_000
"""A batch takes no further event once it has this many frames."""


class ParsedFrame(Struct, gc=False):
    """A frame of traffic, with what was known as it passed."""

    frame: FrameRow
    data: bytes
    message: Message | None
    session: SessionRow
    channel: Channel
    batched: bool
    own: bool
    """The recorder refused this frame, or wrote it itself."""
    secrets: Kinds = ()


class Ids(Struct, gc=False):
    """The last id of each kind that was given out. Ids never decrease, even when rows are deleted."""

    generation: int = 0
    """Rises with every write, so that an indexer knows when its memory is out of date."""
    frame: int = 0
    call: int = 0
    session: int = 0
    blob: int = 0
    deadline: int = 0
    """When the next thing that is open runs out of time; 0 for never."""
    latest: int = 0
    """The latest time of any frame."""
    lateness: int = 0
    """The most by which a frame's time has been before that of a frame with a lower id."""


class Batch(Struct):
    node_id: int
    ids: Ids
    unwritten_calls: dict[int, CallRow] = {}
    """Begun by earlier batches of this transaction, and still open. Most end before their row must be written."""
    frames: list[FrameRow] = []
    events: list[FrameRow] = []
    """The frames that `add_event` made."""
    blob_frames: list[FrameRow] = []
    """The frames whose payloads are yet to go to blobs."""
    parsed: list[ParsedFrame] = []
    """Only until the stages have inspected them."""
    inspected_events: int = 0
    """How many of `events` the stages have inspected."""
    calls: dict[int, CallRow] = {}
    """New or changed."""
    sessions: dict[str, SessionRow] = {}
    """New or changed."""
    opening_frames: list[int] = []
    """The first frame of each new call."""
    finished: list[CallRow] = []
    counts: Counts = field(default_factory=Counter)
    digests: dict[int, bytes] = {}
    """The SHA-256 of each blob that the frames use."""
    secrets: list[tuple[int, Kinds]] = []
    """Frame ids, each with the kinds of the secrets that were redacted in that frame."""
    group_sets: dict[int, str] = {}
    """Those of the new calls."""
    set_aside: list[int] = []
    """The frames that hold events which could not be indexed."""

    @property
    def is_full(self) -> bool:
        return len(self.frames) >= FULL_AT

    def release(self) -> None:
        """Free the rows. The stages keep a batch until the next one, and two would take twice the memory."""
        for rows in (self.frames, self.events, self.calls, self.opening_frames, self.finished):
            rows.clear()

    def add_event(
        self, at: int, topic: str, data: Any, run_id: int | None = None, session_id: str | None = None
    ) -> FrameRow:
        """Add a frame for an event of the recorder's own, such as the end of a session."""
        self.ids.frame += 1
        payload = msgspec.json.encode(data).decode()
        frame = FrameRow(
            self.ids.frame, self.node_id, run_id, session_id, None, at, None, "event", method=topic, payload=payload
        )
        self.frames.append(frame)
        self.events.append(frame)
        return frame
