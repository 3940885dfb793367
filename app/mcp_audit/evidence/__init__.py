"""The hash chain, and the only ways in which the record is made to forget."""

from mcp_audit.evidence.pruning import delete_session
from mcp_audit.evidence.removal import Removal

__all__ = ["Removal", "delete_session"]
