"""Reads the body of a client's request into it, and undoes its content encoding, both within `max_body`."""

import re
from collections.abc import Iterator
from time import monotonic
from typing import Final

from mcp_audit.base import offload
from mcp_audit.protocol.layouts import LaidOutFields
from mcp_audit.protocol.outline import LARGEST_READ_INLINE
from mcp_audit.relay.http.client import Client
from mcp_audit.relay.http.encoding import Decoder, UndecodableError
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.headers import joined
from mcp_audit.relay.http.request import ClientRequest

_QUICK_TO_DECODE: Final = 2**13
_LARGEST_STATED: Final = 2**32
_JSON_START: Final = re.compile(rb"(?:\xef\xbb\xbf)?[\s\[]*+\{\s*+\"")


def take_from_head(request: ClientRequest) -> bool:
    """Whether the body came with the head, and is within the limit. If not, await `read_whole`."""
    body = request.head.body
    if body is None or request.anonymous or len(body) > request.config.settings.max_body:
        return False
    request.body = request.plain = body
    request.complete = True
    return True


async def read_whole(request: ClientRequest, client: Client) -> None:
    """Raises ProxyError if the body is over the limit."""
    limit = 0 if request.anonymous else request.config.settings.max_body
    if _stated_length(request) > limit:
        raise _too_large(limit)
    request.body, request.complete = await client.read()
    request.plain = request.body
    if not request.complete:
        await read_rest(request, client, limit)
    if len(request.body) > limit:
        raise _too_large(limit)


async def read_rest(request: ClientRequest, client: Client, limit: int) -> None:
    """Read to the end of the body, or stop once past `limit`."""
    body = bytearray(request.body)
    try:
        while not request.complete and len(body) <= limit:
            chunk, request.complete = await client.read()
            body += chunk
    finally:
        request.body = request.plain = bytes(body)


def size(request: ClientRequest) -> int:
    """As the client states it, if that is possible at all."""
    stated = _stated_length(request)
    return stated if len(request.body) < stated <= _LARGEST_STATED else len(request.body)


def decode_inline(request: ClientRequest) -> bool:
    """Undo the content encoding. False if the result is large: await `decode_in_steps` then."""
    if len(request.body) > _QUICK_TO_DECODE:
        return False
    try:
        pieces = list(_decoded(request, min(LARGEST_READ_INLINE, request.config.settings.max_body)))
    except OverflowError:
        return False
    _keep_decoded(request, pieces)
    return True


async def decode_in_steps(request: ClientRequest) -> None:
    pieces, pause_at, limit = [], 0.0, request.config.settings.max_body
    try:
        for piece in _decoded(request, limit):
            pieces.append(piece)
            if monotonic() > pause_at:
                await offload.take_turn()
                pause_at = monotonic() + offload.TURN_SECONDS
    except OverflowError:
        raise _too_large(limit) from None
    _keep_decoded(request, pieces)


def _stated_length(request: ClientRequest) -> int:
    fields = request.fields
    return int((fields.values if isinstance(fields, LaidOutFields) else dict(fields)).get(b"content-length", 0))


def _decoded(request: ClientRequest, limit: int) -> Iterator[bytes]:
    try:
        yield from Decoder(joined(request.fields, b"content-encoding"), limit).feed(request.body)
    except UndecodableError as error:
        request.unreadable = str(error)


def _keep_decoded(request: ClientRequest, pieces: list[bytes]) -> None:
    if request.unreadable:  # Many servers ignore the header, and would run what is in fact plain JSON.
        pieces = [request.body] if _JSON_START.match(request.body, 0, 2**16) else []
    request.plain = b"".join(pieces)


def _too_large(limit: int) -> ProxyError:
    reason = f"The request is larger than mcp-audit's limit of {limit:,} bytes. Send less, or raise max_body."
    return ProxyError(413, reason)
