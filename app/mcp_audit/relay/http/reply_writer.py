"""The half of a client's HTTP/1.1 connection that writes replies. `listener` adds the half that reads requests."""

import asyncio
import socket
import struct
import sys
from contextlib import suppress
from http import HTTPStatus
from typing import Final

from msgspec import Struct

from mcp_audit.protocol.layouts import AnyFields, lines
from mcp_audit.relay.http.client import RequestHead
from mcp_audit.relay.http.connection import BufferedConnection

_PHRASES: Final = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES: Final = [b"HTTP/1.1 %d %b\r\n" % (code, _PHRASES.get(code, b"")) for code in range(1000)]
_RESET_ON_CLOSE: Final = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)


class IncomingRequest(Struct, gc=False):
    head: RequestHead
    is_http11: bool
    keep_alive: bool
    body: bytes | bytearray = b""
    complete: bool = False
    wanted: bool = True
    """False once it is answered. The rest of its body is then dropped."""


class ReplyWriter(BufferedConnection):
    __slots__ = ("_answering", "_chunked", "_closing", "_drained", "_ended", "_reply_head")

    def __init__(self) -> None:
        super().__init__()
        self._answering: IncomingRequest | None = None
        self._drained: asyncio.Future[None] | None = None
        """Set while the client is slow to read."""
        self._reply_head = b""
        self._chunked = self._ended = self._closing = False

    def pause_writing(self) -> None:
        self._drained = self._loop.create_future()

    def resume_writing(self) -> None:
        drained, self._drained = self._drained, None
        if drained and not drained.done():
            drained.set_result(None)

    def start(self, status: int, fields: AnyFields) -> None:
        request = self._answering
        assert request
        head = _STATUS_LINES[status] + lines(fields)
        if self._closing or not (request.keep_alive and request.complete):
            request.keep_alive = False
            head += b"connection: close\r\n"
        self._chunked = (
            head.rfind(b"\ncontent-length:") < 0
            and status not in (204, 304)
            and request.head.method != "HEAD"
            and request.is_http11
        )
        self._reply_head = head + (b"transfer-encoding: chunked\r\n\r\n" if self._chunked else b"\r\n")

    async def write(self, chunk: bytes, last: bool) -> None:
        self._send(chunk, last)
        if self._drained:
            await self._drained

    def _send(self, chunk: bytes, last: bool) -> None:
        head, self._reply_head, self._ended = self._reply_head, b"", last
        if not self._chunked:
            self._write(head, chunk)
        elif chunk:
            self._write(b"%b%x\r\n" % (head, len(chunk)), chunk, b"\r\n0\r\n\r\n" if last else b"\r\n")
        else:
            self._write(head + b"0\r\n\r\n" if last else head)

    def _close(self) -> None:
        self._flush()
        self._transport.close()

    def _reject(self, status: int) -> None:
        if not (self._answering or self._transport.is_closing()):
            self._write(_STATUS_LINES[status] + b"content-length: 0\r\nconnection: close\r\n\r\n")
        self._close()

    def _reset(self) -> None:
        """A reply without a length ends where its connection does, so only a reset shows that it was cut."""
        if self._answering and not self._answering.is_http11 and not self._transport.is_closing():
            with suppress(OSError):
                self._transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE
                )
            self._flush()
            self._transport.abort()
        self._close()
