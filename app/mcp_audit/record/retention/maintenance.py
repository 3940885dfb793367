"""Background work of a long-running indexer: retention, and clearing its journals after another process erases."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from mcp_audit.base.tasks import wait
from mcp_audit.record.retention import journals
from mcp_audit.record.retention import limits as retention
from mcp_audit.record.retention.limits import Limits
from mcp_audit.record.store.marks import mark

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

log = logging.getLogger("mcp_audit")

_POLL_EVERY = 2.0
_PASS_EVERY = 60.0
_FIRST_PASS = 1.0
"""Soon, as the indexer that shims share may not live long."""


async def run(record: "OpenRecord", stopping: asyncio.Event) -> None:
    scrubbed, due, pause = 0, 0.0, _FIRST_PASS
    while not await wait(stopping, pause):
        if scrubbed != (newest := await record.database.read(mark, "last_amendment")):
            await journals.scrub(record)
            scrubbed = newest
        if time.monotonic() >= due:
            due = time.monotonic() + await _retain(record, stopping)
        pause = _POLL_EVERY


async def _retain(record: "OpenRecord", stopping: asyncio.Event) -> float:
    """Gives the seconds until the next pass."""
    wanted, began = record.settings.retention, time.monotonic()
    if (limits := Limits.of(wanted)) == Limits():
        return float("inf")
    if pruned := await retention.apply(record, limits, "retention", stopping.is_set):
        log.info("Retention removed %s.", pruned)
    ages = [age / 10 for age in (wanted.max_age, wanted.payload_max_age) if age is not None]
    # A size can be outgrown at any moment, but measuring a large record should not keep it busy.
    sizes = [0.0] if wanted.max_size is not None or wanted.payload_max_size is not None else []
    return max(min([_PASS_EVERY, *ages, *sizes]), 10 * (time.monotonic() - began))
