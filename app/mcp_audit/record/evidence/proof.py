"""The lines of a session's proof, and how they are written.

A proof holds the session's frames in full and, of all others, only digests: enough to follow each chain from the
session's first link to a signature.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from hashlib import sha256
from typing import IO, TYPE_CHECKING

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, select

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.rows import CallRow, FrameRow, SessionRow
from mcp_audit.record.evidence import entries, keys, links, mutable_rows, seal
from mcp_audit.record.evidence.keys import Signer, Statement
from mcp_audit.record.evidence.links import ExaminedLink, Rows
from mcp_audit.record.evidence.seal import HASH, Link, Resealed
from mcp_audit.record.retention import removal
from mcp_audit.record.store import payloads
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.schema.evidence import chain_links

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

FORMAT = "mcp-audit proof 2"
"""Format 1 has no `blob_hash`, and no call with a rule or groups."""
_PAGE = 200


class ProofLine(Struct, tag_field="line", omit_defaults=True, forbid_unknown_fields=True):
    pass


class SessionLine(ProofLine, tag="session"):
    format: str
    session: SessionRow


class ChainLine(ProofLine, tag="chain"):
    """Where a node's chain stood before the first link that follows."""

    node_id: int
    head: Statement
    frame: int
    hash: bytes


class StoredFrame(FrameRow):
    payload: str | None = None


class FrameLine(ProofLine, tag="frame"):
    frame: StoredFrame
    call: CallRow | None = None
    blob: str | None = None
    blob_base64: bytes | None = None
    """Stands for a blob that is not text."""
    resealed: Resealed | None = None
    blob_hash: payloads.Algorithm = "sha256"


class LinkLine(ProofLine, tag="link"):
    link: Link
    leaves: list[bytes | None] = []
    """None for each of the frames shown since the link before."""


class EndLine(ProofLine, tag="end"):
    """The exporting node's signature of all the lines before, which states that no frame of the session is left out."""

    signed: Statement


AnyLine = SessionLine | ChainLine | FrameLine | LinkLine | EndLine


async def write(record: "OpenRecord", session_id: str, checkpoints: Sequence[Statement] = ()) -> AsyncIterator[bytes]:
    """The chains are followed on to `checkpoints`, so that a third party who holds those can compare."""
    name, signer = (await record.whole_session(session_id)).id, Signer(record.settings)
    # Spooled, so that a slow reader holds no transaction open and a fault is known before the first byte.
    spool = tempfile.TemporaryFile(dir=record.settings.home)  # noqa: SIM115
    try:
        await record.database.read(lambda connection: _sign(_lines(connection, name, checkpoints), signer, spool))
    except BaseException:
        spool.close()
        raise
    return _pieces(spool)


async def _pieces(spool: IO[bytes]) -> AsyncIterator[bytes]:
    with spool:
        spool.seek(0)
        while piece := await asyncio.to_thread(spool.read, 2**20):
            yield piece


def _sign(lines: Iterator[ProofLine], signer: Signer, file: IO[bytes]) -> None:
    digest, shown = sha256(), 0
    for line in lines:
        file.write(text := msgspec.json.encode(line) + b"\n")
        digest.update(text)
        shown += isinstance(line, FrameLine)
    now = times.now()
    signature = signer.sign("proof", shown, digest.digest(), now).hex()
    signed = Statement(
        signer.node, shown, digest.hexdigest(), times.to_datetime(now), signer.public_key.hex(), signature
    )
    file.write(msgspec.json.encode(EndLine(signed)) + b"\n")


def _lines(connection: Connection, name: str, checkpoints: Sequence[Statement]) -> Iterator[ProofLine]:
    if problems := mutable_rows.altered_sessions(connection, [name]):
        raise _cannot_prove(problems[0])
    yield from (SessionLine(FORMAT, session) for session in removal.load_sessions(connection, [name]))
    heads = keys.heads(connection)
    for node in connection.scalars(select(frames.c.node_id).where(frames.c.session_id == name).distinct()).all():
        if (head := heads.get(node)) is None:
            raise _cannot_prove("The session's chain has no signed head.")
        until = max((each.frame for each in checkpoints if each.node == head.node), default=0)
        yield from _chain(connection, name, node, head, until)


def _chain(connection: Connection, name: str, node: int, head: Statement, until: int) -> Iterator[ProofLine]:
    own, passed = chain_links.c.node_id == node, None
    for rows, result in _session_links(connection, name, node):
        link = result.link
        if passed is None:
            yield (origin := _origin(connection, node, head, link.first_frame))
            passed = origin.frame
        if link.first_frame > passed + 1:
            yield from map(
                _link_line,
                links.read(connection, own, chain_links.c.first_frame.between(passed + 1, link.first_frame - 1)),
            )
        shown = {
            number: frame for number in link.ids if (frame := rows.frames.get(number)) and frame.session_id == name
        }
        yield from (_shown(connection, frame, rows, result.resealed.get(frame.id)) for frame in shown.values())
        yield LinkLine(
            _link_line(link).link, [None if number in shown else result.leaves[number] for number in link.ids]
        )
        passed = link.last_frame
    for link in links.read(connection, own, chain_links.c.first_frame > (passed or 0)):
        yield _link_line(link)
        if link.signed and link.last_frame >= until:
            return


def _session_links(connection: Connection, name: str, node: int) -> Iterator[tuple[Rows, ExaminedLink]]:
    ours = select(frames.c.id).where(frames.c.session_id == name, frames.c.node_id + 0 == node)
    passed = 0
    while ids := connection.scalars(ours.where(frames.c.id > passed).order_by(frames.c.id).limit(_PAGE)).all():
        containing = links.containing(connection, ids)
        if unlinked := set(ids).difference(*(link.ids for link in containing)):
            raise _cannot_prove(f"Frame {min(unlinked)} is not in the chain.")
        for window in links.windows(iter(containing)):
            rows, results = links.examine(connection, window, deep=True)
            for result in results:
                if result.faults:
                    raise _cannot_prove(result.faults[0].problem)
                yield rows, result
        passed = containing[-1].last_frame


def _origin(connection: Connection, node: int, head: Statement, first: int) -> ChainLine:
    earlier = chain_links.c.node_id == node, chain_links.c.first_frame < first, chain_links.c.signed.is_not(None)
    row = connection.execute(
        select(chain_links).where(*earlier).order_by(chain_links.c.first_frame.desc()).limit(1)
    ).first()
    if row and (link := Link(*row)).signed:
        return ChainLine(node, head, link.last_frame, link.signed[:HASH])
    return ChainLine(node, head, *entries.start(connection).of(node))


def _link_line(link: Link) -> LinkLine:
    return LinkLine(msgspec.structs.replace(link, amended=None))


def _shown(connection: Connection, frame: FrameRow, rows: Rows, resealed: Resealed | None) -> FrameLine:
    of_call = seal.flags_of(frame) & (seal.OPENS | seal.ENDS | seal.PENDING)
    shown = FrameLine(StoredFrame(*msgspec.structs.astuple(frame)), rows.calls[frame.call_id] if of_call else None)
    shown.resealed = resealed
    if frame.blob_id:
        blob = payloads.expand(payloads.fetch(connection, [frame.blob_id])[frame.blob_id])
        shown.blob_hash = payloads.algorithm_of(rows.blobs[frame.blob_id])
        try:
            shown.blob = blob.decode()
        except UnicodeDecodeError:
            shown.blob_base64 = blob
    return shown


def _cannot_prove(problem: str) -> AuditError:
    return AuditError(f"No proof can be made. {problem} Run mcp-audit verify.")
