"""Sends recorded calls again, compares two sessions, and serves a session as a mock server."""

from mcp_audit.features.replay import report
from mcp_audit.features.replay.planning import Ready, plan
from mcp_audit.features.replay.running import run
from mcp_audit.features.replay.session_diff import diff
from mcp_audit.features.replay.views import Options, Outcome, Plan, SessionDiff, Tolerance

__all__ = ["Options", "Outcome", "Plan", "Ready", "SessionDiff", "Tolerance", "diff", "plan", "report", "run"]
