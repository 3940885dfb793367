"""Alembic's scripts. mcp-audit runs them by itself when it opens a database."""
