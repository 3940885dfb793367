"""What a verification found, and which keys it trusted."""

from bisect import insort
from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from mcp_audit.base import times
from mcp_audit.record.evidence.keys import Signer, Statement
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.seal import HASH, Link

_LISTED = 20


class VerificationReport(Struct):
    ok: bool = True
    frames: int = 0
    erased: int = 0
    removed: int = 0
    """Frames that were pruned or deleted, and accounted for."""
    rewritten: int = 0
    """Frames that were redacted, or lost their event id, after they were sealed."""
    set_aside: int = 0
    """Events that are sealed like any frame, but could not be indexed."""
    calls: int = 0
    sessions: int = 0
    nodes: int = 0
    signed_at: datetime | None = None
    checkpoints: int = 0
    """How many of those given were found in the chain."""
    fault_count: int = 0
    faults: list[Fault] = []
    """The earliest of them."""
    warnings: list[str] = []

    def add(self, *faults: Fault) -> None:
        for fault in faults:
            self.ok, self.fault_count = False, self.fault_count + 1
            insort(self.faults, fault, key=lambda each: each.frame or 2**63)
            del self.faults[_LISTED:]

    def include(self, part: "VerificationReport") -> None:
        """Add the report on some frames."""
        self.add(*part.faults)
        self.fault_count += part.fault_count - len(part.faults)
        self.frames += part.frames
        self.erased += part.erased
        self.removed += part.removed
        self.rewritten += part.rewritten


class Trust(Struct, frozen=True):
    """What is known from outside the database."""

    public_keys: frozenset[str] = frozenset()
    checkpoints: Sequence[Statement] = ()
    own: Signer | None = None
    sole: bool = False
    """The database is the state folder's own, so no other node is expected in it."""

    def check_key(self, signed: Statement, report: VerificationReport) -> None:
        expected = self.public_keys or {each.public_key for each in self.checkpoints if each.node == signed.node}
        if not expected and self.own and (self.sole or self.own.node == signed.node):
            expected = {self.own.public_key.hex()}
        if not expected:
            warning = (
                f"The key of node {signed.node} was taken on trust: whoever could rewrite what it signed could "
                "replace it too. Give it with --public-key."
            )
            if warning not in report.warnings:
                report.warnings.append(warning)
        elif signed.public_key not in expected:
            fault = Fault(
                0, f"Node {signed.node} did not sign with a trusted key. If its key is good, give it with --public-key."
            )
            if fault not in report.faults:
                report.add(fault)

    def valid_checkpoints(self, report: VerificationReport) -> list[Statement]:
        valid = []
        for each in dict.fromkeys(self.checkpoints):
            if each.is_valid("head") and (not self.public_keys or each.public_key in self.public_keys):
                valid.append(each)
            else:
                report.add(Fault(0, f"The checkpoint at frame {each.frame} is not signed with a trusted key."))
        return valid


class ChainWalk:
    """Follows one node's chain link by link, and compares it with what was signed on the way."""

    def __init__(
        self, report: VerificationReport, signer: Statement, checkpoints: list[Statement], frame: int, digest: bytes
    ):
        self.frame, self.hash = frame, digest
        self.explained = False
        """Whether a fault since the last good signature has been named already, and more precisely."""
        self._report, self._signer, self._since = report, signer, 0
        self.awaited: dict[int, list[Statement]] = {}
        for each in checkpoints:
            if each.node == signer.node:
                self.awaited.setdefault(each.frame, []).append(each)
        self._compare_checkpoints()

    def step(self, link: Link) -> None:
        self._since = self._since or link.first_frame
        self.frame, self.hash = link.last_frame, link.after(self.hash)
        self._compare_checkpoints()

    def check_signature(self, link: Link) -> None:
        """Check the signature that a link keeps. A good one lets the walk go on past a fault."""
        statement = kept_statement(link, self._signer)
        is_valid = statement.is_valid("link")
        self.compare(statement, is_valid)
        if is_valid:
            self.hash = bytes.fromhex(statement.hash)

    def compare(self, statement: Statement, is_valid: bool) -> None:
        node, since = self._signer.node, self._since or self.frame + 1
        if not is_valid:
            self._report.add(Fault(since, f"The signature of node {node} at frame {statement.frame} is not valid."))
        elif (statement.frame, statement.hash) != (self.frame, self.hash.hex()) and not self.explained:
            span = f"{min(since, statement.frame)} to {max(statement.frame, self.frame)}"
            self._report.add(Fault(since, f"Frames {span} are not those that node {node} signed."))
        self._since, self.explained = 0, False

    def _compare_checkpoints(self) -> None:
        for each in self.awaited.pop(self.frame, ()):
            if each.hash == self.hash.hex():
                self._report.checkpoints += 1
            else:
                self._report.add(rewritten(each))


def kept_statement(link: Link, signer: Statement) -> Statement:
    signed = link.signed if isinstance(link.signed, bytes) else b""
    at = times.to_datetime(link.at)
    return Statement(signer.node, link.last_frame, signed[:HASH].hex(), at, signer.public_key, signed[HASH:].hex())


def rewritten(checkpoint: Statement) -> Fault:
    problem = f"The chain of node {checkpoint.node} up to frame {checkpoint.frame} is not the one in the checkpoint."
    return Fault(checkpoint.frame, f"{problem} It was rewritten.")
