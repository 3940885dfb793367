"""Every check and every rule. A new kind of finding is one file like `non_finite.py`, and one row in `CHECKS`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from msgspec import Struct

from mcp_audit.protocol.constants import MESSAGE_KINDS
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.record.findings.rules import across_servers, lint, non_finite, results, risky_text
from mcp_audit.record.findings.rules import base as rules
from mcp_audit.record.findings.rules.base import Fault, Rule
from mcp_audit.record.findings.session_state import SessionState


class Check(Struct, frozen=True):
    run: Callable[[ParsedFrame, SessionState], Iterable[Fault]]
    """Gives the faults of one frame, which are blamed on its sender. Their texts must quote no payload."""
    frames: Sequence[str]
    """The kinds of frame that it is run on. Frames that the recorder wrote or refused are left out."""
    rules: Sequence[Rule]
    only_salvaged: bool = False
    """Run it only on messages that are not strict JSON, or have a field of the wrong type."""


CHECKS: Final = [
    Check(non_finite.check, MESSAGE_KINDS, non_finite.RULES, only_salvaged=True),
    Check(results.check, ("resp",), results.RULES),
]

RULES: Final = {
    rule.name: rule
    for rule in (
        *rules.of_kind("protocol", rules.PROTOCOL),
        *rules.of_kind("drift", rules.DRIFT),
        *(rule for check in CHECKS for rule in check.rules),
        *risky_text.RULES,
        *across_servers.RULES,
        *lint.RULES,
        *rules.of_kind("unchecked", rules.UNCHECKED),
    )
}
KINDS: Final = tuple(dict.fromkeys(rule.kind for rule in RULES.values()))
