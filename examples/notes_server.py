"""A small stdio server for the other examples to talk to."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("notes")
notes: dict[str, str] = {}


@server.tool()
def add_note(title: str, text: str) -> str:
    """Keep a note under a title."""
    notes[title] = text
    return f"Saved {title}."


@server.resource("notes://all")
def all_notes() -> str:
    return "\n".join(f"{title}: {text}" for title, text in notes.items())


@server.prompt()
def summarize(title: str) -> str:
    return f"Summarize this note: {notes[title]}"


if __name__ == "__main__":
    server.run()
