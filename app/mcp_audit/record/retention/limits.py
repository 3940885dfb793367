"""Limits of age and size, turned into the times up to which traffic or payloads must go."""

from typing import TYPE_CHECKING

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, func, select

from mcp_audit.base import text, times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings.schema import SMALLEST_STORE, Retention
from mcp_audit.record.evidence.entries import IS_BOOKKEEPING, IS_ERASABLE
from mcp_audit.record.retention import pruning, space
from mcp_audit.record.retention.pruning import EARLIEST, ShouldStop
from mcp_audit.record.retention.removal import Removal, counted
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.sql import Condition

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_GOAL = 0.95
"""Going a little below a limit leaves room until the next pass."""
_FRAME_OVERHEAD = 300
"""About what a frame takes beside its payload, with its indexes and its share of a call."""
_PAGE = 5000


class Limits(Struct, frozen=True):
    before: int | None = None
    size: int | None = None
    payloads_before: int | None = None
    payloads_size: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None and self.size < SMALLEST_STORE:
            raise AuditError(f"A size limit of {text.size(self.size)} leaves room for nothing. Give at least 1MB.")

    @classmethod
    def of(cls, retention: Retention) -> "Limits":
        whole, payloads = (
            None if age is None else times.now() - age.microseconds
            for age in (retention.max_age, retention.payload_max_age)
        )
        return cls(whole, retention.max_size, payloads, retention.payload_max_size)


class Pruned(Struct):
    removed: Removal
    payloads: int
    """Frames that stay, without their payloads."""

    def __bool__(self) -> bool:
        return bool(self.removed.frames or self.payloads)

    def __str__(self) -> str:
        payloads = f"the payloads of {counted(self.payloads, 'frame')}"
        if not self.removed.frames:
            return payloads
        return f"{self.removed}, and {payloads}" if self.payloads else str(self.removed)


async def count(record: "OpenRecord", limits: Limits) -> Pruned:
    """What `apply` would do. For a limit on the whole size, that is an estimate."""

    def read(connection: Connection) -> Pruned:
        cut = _or_earliest(limits.before)
        if limits.size is not None and (used := space.used(connection)) > limits.size:
            frame_size = space.payload_bytes(connection) + _FRAME_OVERHEAD
            excess = _total(connection, frame_size, ~IS_BOOKKEEPING) * (1 - limits.size * _GOAL / used)
            cut = max(cut, _time_at_size(connection, frame_size, ~IS_BOOKKEEPING, EARLIEST, excess))
        due = pruning.expiring(cut, _payload_cut(connection, limits)).subquery()
        return Pruned(pruning.count_until(connection, cut), pruning.count(connection, due))

    return await record.database.read(read)


async def apply(record: "OpenRecord", limits: Limits, by: str, should_stop: ShouldStop = bool) -> Pruned:
    """Payloads go before the whole size is measured, so that no more frames are removed than must be."""
    removed = await pruning.remove_until(record, _or_earliest(limits.before), by, should_stop)
    expired = await pruning.expire_until(record, await record.database.read(_payload_cut, limits), by, should_stop)
    if limits.size is not None and await record.database.read(space.used) > limits.size:
        removed += await _shrink(record, round(limits.size * _GOAL), by, should_stop)
    if pruned := Pruned(removed, expired.frames):
        await pruning.tidy(record)
    return pruned


async def _shrink(record: "OpenRecord", goal: int, by: str, should_stop: ShouldStop) -> Removal:
    """What a frame frees is known only roughly, so each round goes half the way and measures again."""

    def next_cut(connection: Connection, after: int) -> int:
        if (excess := space.used(connection) - goal) <= 0:
            return after
        frame_size = space.payload_bytes(connection) + _FRAME_OVERHEAD
        return _time_at_size(connection, frame_size, ~IS_BOOKKEEPING, after, max(excess / 2, goal / 100))

    total, cut, began = Removal(), EARLIEST, times.now()
    while not should_stop():
        previous, cut = cut, min(began, await record.database.read(next_cut, cut))
        if cut <= previous:
            break
        total += await pruning.remove_until(record, cut, by, should_stop)
    return total


def _payload_cut(connection: Connection, limits: Limits) -> int:
    cut, limit = _or_earliest(limits.payloads_before), limits.payloads_size
    if limit is None or space.used(connection) <= limit:
        return cut
    floor, frame_size = pruning.expired_until(connection)[0], space.payload_bytes(connection)
    total = _total(connection, frame_size, IS_ERASABLE & (frames.c.at > floor))
    return (
        max(cut, _time_at_size(connection, frame_size, IS_ERASABLE, floor, total - limit * _GOAL))
        if total > limit
        else cut
    )


def _total(connection: Connection, frame_size: ColumnElement[int], where: Condition) -> int:
    return int(connection.scalar(select(func.sum(frame_size)).select_from(frames).where(where)) or 0)


def _time_at_size(
    connection: Connection, frame_size: ColumnElement[int], where: Condition, at: int, amount: float
) -> int:
    """The time by which the frames after `at` weigh this much, or else that of the last."""
    query = select(frames.c.at, frame_size).where(where).order_by(frames.c.at).limit(_PAGE)
    while rows := connection.execute(query.where(frames.c.at > at)).all():
        for at, size in rows:
            if (amount := amount - size) <= 0:
                return int(at)
    return at


def _or_earliest(cut: int | None) -> int:
    return EARLIEST if cut is None else cut
