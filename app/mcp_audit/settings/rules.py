"""The tables of the settings file that decide which calls pass."""

from typing import Literal

from mcp_audit.settings.values import Section


class Rule(Section, frozen=True):
    action: Literal["allow", "deny"]
    match: str = ""
    reason: str | None = None


class Limit(Section, frozen=True):
    rate: str
    match: str = ""
