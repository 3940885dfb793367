"""Verifies a session's proof, with no database and no state folder."""

import codecs
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import msgspec

from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.rows import SessionRow
from mcp_audit.record.evidence import links, seal
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.proof import FORMAT, AnyLine, ChainLine, EndLine, FrameLine, LinkLine, SessionLine
from mcp_audit.record.evidence.report import ChainWalk, Trust, VerificationReport
from mcp_audit.record.store import payloads

_decode = msgspec.json.Decoder(AnyLine).decode
_UNREADABLE = msgspec.DecodeError, UnicodeDecodeError, OverflowError


def verify_proof(path: Path, trust: Trust) -> VerificationReport:
    try:
        with path.open("rb") as file:
            # An editor or a mail program may change line endings or add a byte order mark.
            lines = filter(None, (line.removeprefix(codecs.BOM_UTF8).strip() for line in file))
            first = next(lines, b"")
            return _ProofVerifier(_session(path, first), trust).run(first, lines)
    except OSError as error:
        raise AuditError(f"Could not read {path}: {error.strerror}. Check the path.") from None


def _session(path: Path, line: bytes) -> SessionRow:
    try:
        opening = _decode(line)
    except _UNREADABLE:
        opening = None
    if not isinstance(opening, SessionLine) or not opening.format.startswith("mcp-audit proof "):
        raise AuditError(f"{path} is not a session's proof. Make one with: mcp-audit checkpoint --session ID -o FILE")
    if opening.format not in (FORMAT, "mcp-audit proof 1"):
        raise AuditError(f"The proof {path} was made by a newer mcp-audit. Upgrade to verify it.")
    return opening.session


class _ProofVerifier:
    def __init__(self, session: SessionRow, trust: Trust) -> None:
        self._session, self._trust, self._report = session, trust, VerificationReport(sessions=1)
        self._checkpoints = trust.valid_checkpoints(self._report)
        self._chain: tuple[ChainLine, ChainWalk] | None = None
        self._leaves: dict[int, bytes] = {}
        self._last_shown = 0
        self._unsigned = False
        self._sealing_frame: tuple[int, bytes] = 0, b""

    def run(self, first: bytes, rest: Iterator[bytes]) -> VerificationReport:
        report, digest, closed = self._report, sha256(first + b"\n"), False
        for number, text in enumerate(rest, 2):
            try:
                if isinstance(line := _decode(text), EndLine) and not closed:
                    closed = True
                    self._close(line, digest.hexdigest())
                elif closed or not self._take(line):
                    report.add(Fault(0, f"Line {number} does not belong there."))
            except _UNREADABLE:
                report.add(Fault(0, f"Line {number} is not a line of a proof."))
            digest.update(text + b"\n")
        if not closed:
            report.add(Fault(0, "The proof has lost its end."))
        return report

    def _take(self, line: AnyLine) -> bool:
        if isinstance(line, ChainLine):
            self._end_chain()
            self._trust.check_key(line.head, self._report)
            self._chain = line, ChainWalk(self._report, line.head, self._checkpoints, line.frame, line.hash)
            self._report.nodes += 1
        elif isinstance(line, FrameLine) and self._chain and len(self._leaves) < seal.LINK_FRAMES:
            self._frame(line)
        elif isinstance(line, LinkLine) and self._chain and links.well_formed(line.link):
            self._link(line, self._chain[1])
        else:
            return False
        return True

    def _frame(self, line: FrameLine) -> None:
        frame, report, flags = line.frame, self._report, seal.flags_of(line.frame)
        blob = line.blob_base64 if line.blob is None else line.blob.encode()
        digest = None if blob is None else payloads.digest_of(blob, line.blob_hash)
        try:
            self._leaves[frame.id] = seal.check(frame, digest, line.call)
            if line.resealed and line.resealed.leaf == self._leaves[frame.id]:
                self._leaves[frame.id] = line.resealed.linked_leaf(frame, line.call)
                report.rewritten += 1
            if frame.session_id != self._session.id:
                raise seal.MismatchError("is of another session")
        except seal.MismatchError as error:
            self._leaves[frame.id] = b""
            report.add(Fault(frame.id, f"Frame {frame.id} {error}."))
        if flags & seal.SESSION:
            self._sealing_frame = max(
                self._sealing_frame, (frame.id, seal.sealed_row_digest(frame.seal or b"", seal.SESSION))
            )
        self._last_shown = frame.id
        report.frames += 1
        report.erased += bool(flags & seal.ERASED)
        report.calls += bool(flags & seal.OPENS)

    def _link(self, line: LinkLine, walk: ChainWalk) -> None:
        link, shown, self._leaves = line.link, self._leaves, {}
        if (shown or line.leaves) and all(shown.values()):
            leaves = [leaf or shown.pop(number, b"") for number, leaf in enumerate(line.leaves, link.first_frame)]
            if shown or not links.agrees(link, leaves):
                problem = f"Frames {link.first_frame} to {link.last_frame} are not those of their link."
                self._report.add(Fault(link.first_frame, problem))
        walk.step(link)
        self._unsigned = link.signed is None
        if not self._unsigned:
            walk.check_signature(link)

    def _end_chain(self) -> None:
        if self._chain is None:
            return
        (origin, walk), last = self._chain, self._last_shown
        if self._leaves:
            self._report.add(Fault(min(self._leaves), f"Frame {min(self._leaves)} is in no link."))
        if self._unsigned:
            walk.compare(origin.head, origin.head.is_valid("head"))
        covering = {each.frame for each in self._checkpoints if each.node == origin.head.node and each.frame >= last}
        if self._trust.checkpoints and not covering - walk.awaited.keys():
            problem = f"The proof reaches no checkpoint of node {origin.head.node} that was made after frame {last}."
            self._report.add(
                Fault(0, f"{problem} Ask for a proof that is made with --checkpoint and such a checkpoint.")
            )

    def _close(self, line: EndLine, digest: str) -> None:
        self._end_chain()
        report, (frame, session_digest) = self._report, self._sealing_frame
        if session_digest != seal.row_digest(self._session):
            report.add(Fault(frame, f"The row of session {self._session.id} is not as its frames sealed it."))
        self._trust.check_key(line.signed, report)
        if line.signed.hash != digest or not line.signed.is_valid("proof"):
            report.add(Fault(0, "The lines of the proof are not those that its exporter signed."))
        report.signed_at = line.signed.signed_at
