"""HTTP header fields, as pairs of bytes with lower-case names."""

from typing import Final

from mcp_audit.protocol.layouts import AnyFields, Field

Fields = list[Field]

HOP_BY_HOP: Final = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer transfer-encoding upgrade".split()
)
ORDINARY_CONNECTION: Final = frozenset((None, b"keep-alive", b"close"))
"""Values of `Connection` that name no further field to drop."""


def joined(fields: AnyFields, name: bytes) -> bytes:
    return b",".join(value for key, value in fields if key == name)


def without(fields: AnyFields, *names: bytes) -> Fields:
    return [field for field in fields if field[0] not in names]


def connection_options(fields: AnyFields) -> set[bytes]:
    """The fields that `Connection` keeps to one hop. It cannot hide from one side what the record shows of it."""
    names = (name.strip() for name in joined(fields, b"connection").lower().split(b","))
    return {name for name in names if not name.startswith((b"mcp-", b"content-"))}
