"""An agent gives its own account of a task, and the report sets it beside the calls that were recorded."""

import asyncio
import sys
from pathlib import Path

import mcp_audit


async def main() -> None:
    command = [sys.executable, str(Path(__file__).with_name("notes_server.py"))]
    async with (
        mcp_audit.connect(command, name="notes") as client,
        mcp_audit.trace("note-taker", "Write down the release plan") as trail,
    ):

        @mcp_audit.traced
        async def add_note(**note: str) -> None:
            await client.call_tool("add_note", note)  # It never looks at the answer, and so misses an error.

        trail.record("INPUT_SNAPSHOT", "The user says: 周五发布，周四冻结。")
        trail.record("DECISION", "Keep one note for each date, so that each can move alone.")
        await add_note(title="release", text="Ship on Friday.")
        await add_note(title="freeze")
        change = {"filePath": "PLAN.md", "before": "# Plan\nShip: open", "after": "# Plan\nShip: Friday"}
        trail.record("VERIFICATION", "The plan has its date.", change)
    print(f"See the report with: mcp-audit trails {trail.id}")


if __name__ == "__main__":
    asyncio.run(main())
