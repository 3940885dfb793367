"""The filter language: parse it, and match it in memory."""

from mcp_audit.filters.keys import KEYS
from mcp_audit.filters.parser import parse, quote
from mcp_audit.filters.terms import Facts, Filter

__all__ = ["KEYS", "Facts", "Filter", "parse", "quote"]
