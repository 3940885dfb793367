"""Turns payloads into what the journal holds, without holding up other calls."""

import asyncio
from typing import Final

from mcp_audit.capture.events import Body
from mcp_audit.capture.recorder import Recorder
from mcp_audit.protocol import messages
from mcp_audit.protocol.outline import outline
from mcp_audit.proxy.readers import Payload

QUICK_TO_REDACT: Final = 2**13
_QUICK_TO_SCAN: Final = 2**19


def quickly(recorder: Recorder, payloads: list[Payload]) -> list[Body] | None:
    """None if that would take long: await `in_thread` then."""
    bodies, total = [], 0
    for data, size, event_id, kind in payloads:
        total += size
        if total <= QUICK_TO_REDACT or not data:
            bodies.append(recorder.body(data, size, event_id, kind))
        elif total <= _QUICK_TO_SCAN and not recorder.redactor.suspects(data):
            bodies.append(Body(data, size, False, False, b"", event_id, kind))
        else:
            return None
    return bodies


async def in_thread(recorder: Recorder, payloads: list[Payload]) -> list[Body]:
    return await asyncio.to_thread(lambda: [recorder.body(*payload) for payload in payloads])


def sketch(recorder: Recorder, start: bytes, size: int) -> Body:
    """A request that was refused unread. Its id, method and tool are kept if they come early."""
    return Body(b"", size, False, True, recorder.redactor.payload(outline(start)))


def unless_rpc(payload: Payload, secret: bool) -> Payload:
    """Mark a body as plain HTTP unless it is JSON-RPC, where either may be expected."""
    data, size, event_id, kind = payload
    if kind or not data:
        return (b"", size, event_id, kind) if secret else payload
    found = messages.split(data if size == len(data) else outline(data))
    if any(message and (message.jsonrpc or message.method) for _, message in found):
        return payload
    return b"" if secret else data, size, event_id, "http"
