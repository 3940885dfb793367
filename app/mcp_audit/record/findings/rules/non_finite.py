"""`NaN` and `Infinity`, which Python writes and reads as JSON and other languages reject."""

from collections.abc import Iterable

from mcp_audit.protocol.jsontext import has_non_finite
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.record.findings.rules.base import Fault, Rule
from mcp_audit.record.findings.session_state import SessionState

RULES = [Rule("non-finite-number", "protocol", "A message holds no NaN, Infinity or -Infinity.")]
FAULT = "non-finite-number", "A message holds NaN or Infinity, which is not JSON. Many peers reject it."


def check(seen: ParsedFrame, _state: SessionState) -> Iterable[Fault]:
    if not seen.frame.truncated and has_non_finite(seen.data):
        return [FAULT]
    return ()
