"""The record in other formats."""

from mcp_audit.exports.formats import FORMATS, Format, Tally, count, find_format, write

__all__ = ["FORMATS", "Format", "Tally", "count", "find_format", "write"]
