"""Each node's Ed25519 key, and the signed heads of the chains. PyNaCl takes 6 MB less than `cryptography`."""

import base64
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey
from sqlalchemy import Connection, select

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.files import replacing
from mcp_audit.base.settings import Settings, state
from mcp_audit.record.store.schema import nodes
from mcp_audit.record.store.schema.evidence import chain_heads

Purpose = Literal["head", "link", "proof"]
"""A signature is good for one purpose only, so that an old link cannot be passed off as the head."""

PRIVATE, PUBLIC = "chain.key", "chain.pub"
_DER_PREFIX = bytes.fromhex("302a300506032b6570032100")
"""All that stands before an Ed25519 public key in a PEM file (RFC 8410)."""


class Statement(Struct, frozen=True):
    """A node's signed claim that its chain had this hash after this frame. A checkpoint holds one for each head."""

    node: str
    frame: int
    hash: str
    signed_at: datetime
    public_key: str
    signature: str

    def is_valid(self, purpose: Purpose) -> bool:
        try:
            message = _message(purpose, self.node, self.frame, self.hash, times.from_datetime(self.signed_at))
            VerifyKey(bytes.fromhex(self.public_key)).verify(message, bytes.fromhex(self.signature))
        except (BadSignatureError, ValueError, TypeError):
            return False
        return True


class HeadRow(Struct):
    node_id: int
    frame: int
    hash: bytes
    signed_at: int
    public_key: bytes
    signature: bytes
    kept_at: int
    """When a signature was last kept in a link."""

    def statement(self, node: str) -> Statement:
        signed_at = times.to_datetime(self.signed_at)
        return Statement(node, self.frame, self.hash.hex(), signed_at, self.public_key.hex(), self.signature.hex())


class Signer:
    """This node's key. It is made on first use."""

    def __init__(self, settings: Settings) -> None:
        self.node = state.node_name(settings)
        try:
            self._key = SigningKey(bytes.fromhex(state.secret(settings, PRIVATE)))
        except ValueError:
            raise AuditError(f"{settings.home / PRIVATE} is not a key. Restore it from a copy.") from None
        self.public_key = bytes(self._key.verify_key)
        if not (settings.home / PUBLIC).exists():
            with replacing(settings.home / PUBLIC) as file:
                file.write(pem(self.public_key.hex()).encode())

    def sign(self, purpose: Purpose, frame: int, digest: bytes, at: int) -> bytes:
        return self._key.sign(_message(purpose, self.node, frame, digest.hex(), at)).signature

    def owns(self, head: Statement) -> bool:
        return head.node == self.node and head.public_key == self.public_key.hex()


def _message(purpose: Purpose, node: str, frame: int, digest: str, at: int) -> bytes:
    return f"mcp-audit {purpose} 1\n{node}\n{frame}\n{digest}\n{at}\n".encode()


def heads(connection: Connection) -> dict[int, Statement | None]:
    """The head of each node that has a chain; None if its row is not even well formed."""
    found: dict[int, Statement | None] = {}
    named = select(nodes.c.name, chain_heads).outerjoin_from(chain_heads, nodes, nodes.c.id == chain_heads.c.node_id)
    for name, *row in connection.execute(named.order_by(chain_heads.c.node_id)).all():
        try:
            found[row[0]] = HeadRow(*row).statement(str(name))
        except (AttributeError, TypeError, OverflowError):
            found[row[0]] = None
    return found


def pem(public_key: str) -> str:
    encoded = base64.b64encode(_DER_PREFIX + bytes.fromhex(public_key)).decode()
    return f"-----BEGIN PUBLIC KEY-----\n{encoded}\n-----END PUBLIC KEY-----\n"


def read_public_keys(paths: Iterable[Path]) -> frozenset[str]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    found = set[str]()
    for path in paths:
        try:
            blocks = re.findall(r"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----", _text(path))
            loaded = [load_pem_public_key(block.encode()) for block in blocks]
        except (ValueError, UnsupportedAlgorithm):
            loaded = []
        usable = {key.public_bytes_raw().hex() for key in loaded if isinstance(key, Ed25519PublicKey)}
        if not usable:
            raise AuditError(f"{path} holds no Ed25519 public key. Get one with: mcp-audit checkpoint --public-key")
        found |= usable
    return frozenset(found)


def read_checkpoints(paths: Iterable[Path]) -> list[Statement]:
    """A file may hold any number of checkpoints, one after another."""
    found: list[Statement] = []
    for path in paths:
        try:
            statements = msgspec.json.Decoder(Statement).decode_lines(_text(path))
        except msgspec.DecodeError as error:
            raise AuditError(f"{path} is not a checkpoint ({error}). Make one with: mcp-audit checkpoint") from None
        if not statements:
            raise AuditError(f"{path} is empty. Make a checkpoint with: mcp-audit checkpoint")
        found += statements
    return found


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise AuditError(f"Could not read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise AuditError(f"{path} is not UTF-8 text. Save it as that.") from None
