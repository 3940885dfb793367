"""Finds the owner of a session that another replica began, in the record that they share."""

import asyncio
import logging
from typing import Final

import httpx

from mcp_audit.base.settings import Settings, state
from mcp_audit.relay.http.claims import Claim
from mcp_audit.relay.http.errors import ProxyError

log = logging.getLogger("mcp_audit")

_WAITS_FOR_INDEX: Final = (0, 0.1, 0.2, 0.4, 0.8)
"""The other replica may need a moment to index the session."""


class SharedRecord:
    """Asks our own admin listener, so that the relay needs no database driver."""

    def __init__(self, settings: Settings, admin_url: str) -> None:
        headers = {"authorization": f"Bearer {state.admin_token(settings)}"}
        # The listener is our own child, whose certificate names the machine as others know it.
        self._client = httpx.AsyncClient(base_url=admin_url, headers=headers, verify=False, trust_env=False, timeout=2)

    @classmethod
    def of(cls, settings: Settings, admin_url: str | None) -> "SharedRecord | None":
        return cls(settings, admin_url) if admin_url and isinstance(state.database(settings), str) else None

    async def claim(self, server: str, fingerprint: str) -> Claim | None:
        """None if the record knows no owner. Raises ProxyError if it cannot be asked."""
        try:
            for wait in _WAITS_FOR_INDEX:
                await asyncio.sleep(wait)
                query = {"server": server, "fingerprint": fingerprint}
                reply = await self._client.get("/api/v1/session-owner", params=query)
                if caller := reply.raise_for_status().json()["caller"]:
                    return Claim(caller)
        except httpx.HTTPError as error:
            log.warning("Could not look up a session's owner in the shared record (%s).", type(error).__name__)
            reason = "mcp-audit cannot look up whose session this is. Try again later, or begin a new one."
            raise ProxyError(503, reason, [(b"retry-after", b"5")]) from None
        return None
