"""Writes the formats that have one frame a line."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable

from mcp_audit.features.exports.formats import Tally
from mcp_audit.filters import Filter
from mcp_audit.protocol.constants import MESSAGE_KINDS
from mcp_audit.record.store import whole_calls
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import Frame


def _picks_calls(query: Filter, by_frame: bool) -> bool:
    """`kind:` and `dir:` ask for a part of each call. Without any term, both ways give the whole record."""
    return bool(query.terms) and not by_frame and query.keys.isdisjoint({"kind", "dir"})


async def count(record: Queries, query: Filter, by_frame: bool) -> int:
    if _picks_calls(query, by_frame):
        return len(await whole_calls.frame_ids(record, query))
    return await record.count_frames(query)


def frames(record: Queries, query: Filter, by_frame: bool) -> AsyncIterator[list[Frame]]:
    return whole_calls.all_frames(record, query) if _picks_calls(query, by_frame) else record.all_frames(query)


async def write(
    record: Queries, query: Filter, line: Callable[[Frame], bytes], tally: Tally, by_frame: bool
) -> AsyncGenerator[bytes]:
    async for batch in frames(record, query, by_frame):
        tally.done += len(batch)
        lines = [line(frame) for frame in batch]
        tally.incomplete += sum(
            frame.kind in MESSAGE_KINDS and not text for frame, text in zip(batch, lines, strict=True)
        )
        yield b"".join(lines)
