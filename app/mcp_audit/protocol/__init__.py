"""Bytes to frames, and what MCP means by them. No I/O and no clock."""
