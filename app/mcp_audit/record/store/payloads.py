"""Where payloads live: small ones as text in their frame, others compressed in `blobs`, each once."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal

import zstandard
from blake3 import blake3
from sqlalchemy import Connection, select

from mcp_audit.protocol.messages import pick
from mcp_audit.protocol.rows import INLINE_LIMIT, FrameRow
from mcp_audit.record.store import sql
from mcp_audit.record.store.database import StoreError
from mcp_audit.record.store.schema import blobs, frames

PLACEHOLDER = b"null"
"""A list's result is stored as a blob of its own. This takes its place in the frame's payload, at `blob_at`."""

Algorithm = Literal["blake3", "sha256"]
_BLAKE3 = b"\x03"
"""Stands before a BLAKE3 digest. The blobs of version 0.1 have a plain SHA-256, which takes five times as long."""
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(1, hash_log=12, min_match=6)
"""So small a table fits the processor's first cache. That saves a tenth of the time, for about 5% more bytes."""


def digest_of(content: bytes, algorithm: Algorithm = "blake3") -> bytes:
    return _BLAKE3 + blake3(content).digest() if algorithm == "blake3" else hashlib.sha256(content).digest()


def algorithm_of(digest: bytes) -> Algorithm:
    return "sha256" if len(digest) == 32 else "blake3"


def move_to_blobs(connection: Connection, frames: Iterable[FrameRow], new_id: Callable[[], int]) -> dict[int, bytes]:
    """Store the frames' bytes, and point the frames at them. Gives the digest of each blob by its id."""
    contents: dict[bytes, bytes] = {}
    frame_digests: list[tuple[FrameRow, bytes]] = []
    for frame in frames:
        content = _detach(frame)
        digest = digest_of(content)
        contents[digest] = content
        frame_digests.append((frame, digest))
    if not contents:
        return {}
    ids = sql.ids_of(connection, blobs.c.digest, list(contents))
    compress, rows = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compress, []
    for digest, content in contents.items():
        if digest not in ids:
            ids[digest] = new_id()
            rows.append((ids[digest], digest, len(content), compress(content)))
    sql.insert(connection, blobs, rows)
    for frame, digest in frame_digests:
        frame.blob_id = ids[digest]
    return {blob_id: digest for digest, blob_id in ids.items()}


def _detach(frame: FrameRow) -> bytes:
    content, frame.payload = frame.payload, None
    assert isinstance(content, bytes)
    if frame.kind == "resp" and (frame.method or "").endswith("/list") and not frame.truncated:
        result = bytes(pick(content, "result")[0])
        start = content.find(result)
        if start > 0 and len(content) - len(result) < INLINE_LIMIT:
            frame.payload = (content[:start] + PLACEHOLDER + content[start + len(result) :]).decode()
            frame.blob_at = start
            return result
    return content


def fetch(connection: Connection, blob_ids: Collection[int]) -> dict[int, bytes]:
    """Blobs by id, still compressed."""
    if not blob_ids:
        return {}
    query = select(blobs.c.id, blobs.c.data).where(sql.among(connection, blobs.c.id, blob_ids))
    return dict(connection.execute(query).all())


def stored_payload(connection: Connection, frame_id: int, intact: bool = False) -> bytes:
    """Empty if the frame is gone, cut or erased, or if it is to be `intact` and was redacted."""
    columns = frames.c["payload", "blob_id", "blob_at", "truncated", "redacted"]
    row = connection.execute(select(*columns).where(frames.c.id == frame_id)).first()
    return payload_of(connection, row, intact) if row else b""


def payload_of(connection: Connection, frame: Any, intact: bool = False) -> bytes:
    """Like `stored_payload`, for a frame's row."""
    if frame.truncated or (intact and frame.redacted):
        return b""
    blob = fetch(connection, [frame.blob_id] if frame.blob_id else []).get(frame.blob_id)
    return whole(frame.payload, blob and expand(blob), frame.blob_at) or b""


def expand(compressed: bytes, most: int | None = None) -> bytes:
    """A blob's content, or only its first bytes."""
    try:
        if most is not None and most < zstandard.frame_content_size(compressed):
            return zstandard.ZstdDecompressor().stream_reader(compressed).read(most)
        return zstandard.decompress(compressed)
    except zstandard.ZstdError:
        raise StoreError("A stored payload is damaged. Run mcp-audit verify to find it.") from None


def whole(text: str | None, blob: bytes | None, blob_at: int | None) -> bytes | None:
    """A payload from its frame's columns and its expanded blob."""
    if text is None:
        return blob
    envelope = text.encode()
    if blob is None or blob_at is None:
        return envelope
    return envelope[:blob_at] + blob + envelope[blob_at + len(PLACEHOLDER) :]
