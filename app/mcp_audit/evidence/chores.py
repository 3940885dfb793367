import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcp_audit.record import Record


async def run(record: "Record", stopping: asyncio.Event) -> None:
    await stopping.wait()
