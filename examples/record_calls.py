"""Use a server's tools, resources and prompts, with all of it recorded."""

import asyncio
import sys
from pathlib import Path

import mcp_audit


async def main() -> None:
    command = [sys.executable, str(Path(__file__).with_name("notes_server.py"))]
    async with mcp_audit.connect(command, name="notes") as client:
        print("Tools:", [tool.name for tool in (await client.list_tools()).tools])
        await client.call_tool("add_note", {"title": "plan", "text": "Ship on Friday."})
        await client.call_tool("add_note", {"title": "no text"})  # Fails, to give read_record.py something to find.

        for resource in (await client.list_resources()).resources:
            print("Resource:", (await client.read_resource(resource.uri)).contents)
        for prompt in (await client.list_prompts()).prompts:
            print("Prompt:", (await client.get_prompt(prompt.name, {"title": "plan"})).messages)


if __name__ == "__main__":
    asyncio.run(main())
