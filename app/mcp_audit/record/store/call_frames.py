"""Calls with their frames, a bounded amount at a time."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Generic, TypeVar

from msgspec import Struct
from sqlalchemy import Connection, func, select

from mcp_audit.filters import Filter
from mcp_audit.protocol.constants import Direction, Kind
from mcp_audit.record.store import payloads, projection, sql, whole_frames
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.schema import blobs, frames
from mcp_audit.record.store.sql import Condition
from mcp_audit.record.store.views import Call, Frame

MOST_FRAMES = 2000
MOST_BYTES = 16 * 2**20
Sizes = dict[int, tuple[int, int]]
"""The number of frames and of bytes, by call id."""


class TextFrame(Struct, gc=False):
    """Some columns of a frame. It takes a quarter of the time of a `Frame` to read."""

    id: int
    call_id: int
    at: int
    direction: Direction | None
    kind: Kind
    size: int
    truncated: int
    rpc_id: str | None
    exchange_id: int | None
    http_status: int | None
    head: str | None
    blob_id: int | None
    blob_at: int | None
    payload: str | None
    """The whole text as it passed, its blob included."""


F = TypeVar("F", Frame, TextFrame)
Reader = Callable[[Connection, Condition], list[F]]
"""Gives the frames that meet a condition, in order."""


class CallFrames(Struct, Generic[F], gc=False):
    call: Call
    frames: list[F]
    left_out: int = 0
    """A subscription or a chatty call may have any number of frames. Those past the limits are only counted."""


def calls_with_previews(record: Queries, query: Filter, preview: int) -> AsyncIterator[list[CallFrames[Frame]]]:
    return _calls_with(partial(record.frames_where, preview=preview), record, query, preview)


def calls_with_texts(record: Queries, query: Filter) -> AsyncIterator[list[CallFrames[TextFrame]]]:
    def read(connection: Connection, where: Condition) -> list[TextFrame]:
        if not record.scope.payloads:
            bare = select(*projection.without_payloads(list(frames.c[TextFrame.__struct_fields__])))
            return list(starmap(TextFrame, connection.execute(bare.where(where).order_by(frames.c.id))))
        found = whole_frames.read(connection, TextFrame, where)
        stored = payloads.fetch(connection, {frame.blob_id for frame in found if frame.blob_id})
        for frame in found:
            if frame.blob_id in stored:
                whole = payloads.whole(frame.payload, payloads.expand(stored[frame.blob_id]), frame.blob_at)
                frame.payload = (whole or b"").decode(errors="backslashreplace")
        return found

    return _calls_with(read, record, query, MOST_BYTES + 1)


async def _calls_with(
    read: Reader[F], record: Queries, query: Filter, largest: int
) -> AsyncIterator[list[CallFrames[F]]]:
    """No frame counts for more than `largest` bytes."""
    async for batch in record.all_calls(query):
        sizes = await record.database.read(_measure, batch)
        for group in _groups(batch, sizes):
            if len(group) == 1:
                yield [await record.database.read(_within_limits, read, group[0], largest)]
            else:
                yield await record.database.read(_whole, read, group)


def _measure(connection: Connection, calls: Sequence[Call]) -> Sizes:
    wanted = sql.among(connection, frames.c.call_id, [call.id for call in calls])
    sums = select(frames.c.call_id, func.count(), func.sum(frames.c.size)).where(wanted).group_by(frames.c.call_id)
    return {call_id: (count, int(size)) for call_id, count, size in sql.many_rows(connection, sums)}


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


def _whole(connection: Connection, read: Reader[F], calls: Sequence[Call]) -> list[CallFrames[F]]:
    of_call: dict[int, list[F]] = {call.id: [] for call in calls}
    for frame in read(connection, sql.among(connection, frames.c.call_id, of_call)):
        of_call[frame.call_id or 0].append(frame)
    return list(map(CallFrames, calls, of_call.values()))


def _within_limits(connection: Connection, read: Reader[F], call: Call, largest: int) -> CallFrames[F]:
    """Past the limits only the last answer is kept, as it tells the outcome."""
    of_call, size = frames.c.call_id == call.id, 0
    stored_size = func.coalesce(blobs.c.size, func.length(frames.c.payload), 0)
    first = select(frames.c.id, stored_size).outerjoin(blobs, blobs.c.id == frames.c.blob_id).where(of_call)
    kept = set(connection.scalars(select(func.max(frames.c.id + 0)).where(of_call, frames.c.kind == "resp"))) - {None}
    for frame_id, own_size in connection.execute(first.order_by(frames.c.id).limit(MOST_FRAMES)).all():
        if size <= MOST_BYTES:
            kept.add(frame_id)
            size += min(own_size, largest)
    count = connection.scalar(select(func.count()).where(of_call)) or 0
    return CallFrames(call, read(connection, sql.among(connection, frames.c.id, kept)), count - len(kept))
