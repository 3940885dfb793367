"""Calls with their frames, a bounded amount at a time."""

from collections.abc import AsyncIterator, Iterator, Sequence

from msgspec import Struct
from sqlalchemy import Connection, func, select

from mcp_audit.filters import Filter
from mcp_audit.record.store import sql
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.views import Call, Frame

MOST_FRAMES = 2000
MOST_BYTES = 16 * 2**20
Sizes = dict[int, tuple[int, int]]
"""The number of frames and of bytes, by call id."""


class CallFrames(Struct, gc=False):
    call: Call
    frames: list[Frame]
    left_out: int = 0
    """A subscription or a chatty call may have any number of frames. Those past the limits are only counted."""


async def calls_with_frames(
    record: Queries, query: Filter, preview: int | None = None
) -> AsyncIterator[list[CallFrames]]:
    async for batch in record.all_calls(query):
        sizes = await record.database.read(_measure, batch)
        for group in _groups(batch, sizes):
            if len(group) == 1:
                yield [await _within_limits(record, group[0], preview)]
            else:
                of_call = await record.frames_of(group, preview)
                yield [CallFrames(call, of_call[call.id]) for call in group]


def _measure(connection: Connection, calls: Sequence[Call]) -> Sizes:
    wanted = sql.among(connection, frames.c.call_id, [call.id for call in calls])
    sums = select(frames.c.call_id, func.count(), func.sum(frames.c.size)).where(wanted).group_by(frames.c.call_id)
    return {call_id: (count, int(size)) for call_id, count, size in connection.execute(sums)}


def _groups(calls: Sequence[Call], sizes: Sizes) -> Iterator[list[Call]]:
    group, count, size = list[Call](), 0, 0
    for call in calls:
        own_count, own_size = sizes.get(call.id, (0, 0))
        if group and (count + own_count > MOST_FRAMES or size + own_size > MOST_BYTES):
            yield group
            group, count, size = [], 0, 0
        group.append(call)
        count, size = count + own_count, size + own_size
    yield group


async def _within_limits(record: Queries, call: Call, preview: int | None) -> CallFrames:
    """Past the limits only the last answer is kept, as it tells the outcome."""
    kept, answer, size, count = list[Frame](), list[Frame](), 0, 0
    async for batch in record.all_frames(also=frames.c.call_id == call.id, preview=preview):
        count += len(batch)
        for frame in batch:
            if len(kept) < MOST_FRAMES and size <= MOST_BYTES:
                kept.append(frame)
                size += len(frame.payload)
            elif frame.kind == "resp":
                answer = [frame]
    return CallFrames(call, kept + answer, count - len(kept) - len(answer))
