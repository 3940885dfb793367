"""Makes the journal's bodies from HTTP payloads, without holding up other calls."""

from typing import Final, Literal

from mcp_audit.base import offload
from mcp_audit.protocol import messages
from mcp_audit.protocol.events import Body
from mcp_audit.protocol.outline import outline
from mcp_audit.protocol.payloads import Payload
from mcp_audit.relay.journal.bodies import is_wide_text, make_body
from mcp_audit.relay.redaction.echoes import MOST_REMEMBERED, Secret
from mcp_audit.relay.redaction.redactor import Redactor

Expected = Literal["rpc", "anything", "tokens"]
"""What the payloads should hold. Where tokens are expected, only JSON-RPC is kept."""

QUICK_TO_REDACT: Final = 2**15
_QUICK_TO_SCAN: Final = 2**19
_QUICK_TO_PREFILTER: Final = 2**21


def redact_inline(
    redactor: Redactor, payloads: list[Payload], expected: Expected, events: bytes = b""
) -> list[Body] | None:
    """None if that would take long: await `redact` then. `events` are a short stream that holds all the payloads."""
    bodies, total, are_clean = [], 0, events and not redactor.may_change(events)
    for payload in payloads:
        data, size, event_id, kind = payload
        total += len(data)
        is_scanned = expected == "rpc" and data and total <= _QUICK_TO_PREFILTER
        if is_scanned and (are_clean or not redactor.may_change(data) or _is_clean(redactor, data, total)):
            bodies.append(Body(data, size, False, False, b"", event_id and redactor.event_id(event_id), kind))
        elif total <= QUICK_TO_REDACT:
            bodies.append(make_body(redactor, *(payload if expected == "rpc" else classified(payload, expected))))
        else:
            return None
    return bodies


def _is_clean(redactor: Redactor, data: bytes, total: int) -> bool:
    """Whether a closer scan, which spares a helper process, shows that the payload needs no change."""
    return QUICK_TO_REDACT < total <= _QUICK_TO_SCAN and not (is_wide_text(data) or redactor.suspects(data))


async def redact(redactor: Redactor, payloads: list[Payload], expected: Expected) -> list[Body]:
    size = sum(len(data) for data, *_ in payloads)
    if size <= QUICK_TO_REDACT:
        return _redact(redactor, payloads, expected)
    bodies, secrets = await offload.run(size, _redact_in_helper, redactor, payloads, expected)
    redactor.remember(secrets)
    return bodies


async def redact_one(redactor: Redactor, message: bytes) -> Body:
    return (await redact(redactor, [(message, len(message), None, None)], "rpc"))[0]


def _redact(redactor: Redactor, payloads: list[Payload], expected: Expected) -> list[Body]:
    return [make_body(redactor, *(each if expected == "rpc" else classified(each, expected))) for each in payloads]


def _redact_in_helper(
    redactor: Redactor, payloads: list[Payload], expected: Expected
) -> tuple[list[Body], list[Secret]]:
    bodies = _redact(redactor, payloads, expected)
    found = (redactor.recent.get(fingerprint) for body in bodies for fingerprint, _ in body.secrets)
    return bodies, list(filter(None, found))[-MOST_REMEMBERED:]


def of_refused_request(redactor: Redactor, start: bytes, size: int) -> Body:
    """A request that was refused unread. Its id, method and tool are kept if they come early."""
    return Body(b"", size, False, True, redactor.payload(outline(start)))


def classified(payload: Payload, expected: Expected) -> Payload:
    """Mark a payload as plain HTTP unless it is JSON-RPC."""
    data, size, event_id, kind = payload
    if data and not kind and messages.is_rpc(data if size == len(data) else outline(data)):
        return payload
    return b"" if expected == "tokens" else data, size, event_id, kind or ("http" if data else None)
