"""HTTP/2 to a server (RFC 9113), with headers decoded by hpack.

A connection carries one stream at a time, as in HTTP/1.1. So a slow client holds back no other, TCP does the flow
control of replies, and a call is cancelled by closing its connection. That needs little of the protocol. The h2 library
has all of it, but takes as much CPU as the rest of a call, and drops the reply that follows a server's GOAWAY.
"""

import asyncio
import re
import struct
from functools import lru_cache
from typing import Final, cast

import hpack
import httpx
from hpack.hpack import encode_integer

from mcp_audit.relay.http.headers import HOP_BY_HOP, Fields, joined
from mcp_audit.relay.http.server_connection import UNREAD_LIMIT, ServerConnection
from mcp_audit.relay.http.transport import IdlePool, UpstreamRequest

_PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _PRIORITY, _RST_STREAM, _SETTINGS = range(5)
_PUSH_PROMISE, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = range(5, 10)
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE = 2, 4

_FRAME_HEAD: Final = struct.Struct("!IBI")
"""The length and the type in one number, the flags, and the stream."""
_SETTING: Final = struct.Struct("!HI")
_FRAME_SIZE: Final = 2**14
_FIRST_WINDOW: Final = 2**16 - 1
_LARGEST: Final = 2**31 - 1
"""Of windows and of stream ids."""
_NO_HEADER_TABLE: Final = b"\x20"
_NOT_SENT: Final = HOP_BY_HOP | {b"host"}
_FIELD_NAME: Final = re.compile(rb"[a-z0-9!#$%&'*+.^_`|~-]+")
_CONTROL: Final = re.compile(rb"[\0-\x08\n-\x1f\x7f]")


class _InvalidReply(Exception):
    pass


class Http2Connection(ServerConnection):
    def __init__(self, idle: IdlePool[ServerConnection], read_timeout: float | None) -> None:
        super().__init__(idle, read_timeout)
        self._decoder = hpack.Decoder(UNREAD_LIMIT)
        self._stream = -1
        self._going_away = self._bodiless = self._block_ends_stream = False
        self._partial_frame = self._header_block = self._last_chunk = b""
        self._missing: int | None = None
        """Bytes to come of a body whose length was stated."""
        self._body = memoryview(b"")
        """What is yet to be sent of the request."""
        self._initial_window = self._connection_window = self._stream_window = _FIRST_WINDOW
        self._received = 0
        """Bytes since the server's windows were last topped up."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        settings = _SETTING.pack(_ENABLE_PUSH, 0) + _SETTING.pack(_INITIAL_WINDOW_SIZE, _LARGEST // 2)
        self._write(_PREFACE + _frame(_SETTINGS, 0, 0, settings) + _window_update(0, _LARGEST // 2 - _FIRST_WINDOW))

    def write(self, request: UpstreamRequest) -> None:
        if self.failure:
            raise self.failure
        self.status, self.fields, self.complete, self._bodiless = 0, [], False, request.method == "HEAD"
        self._stream += 2
        self._body, self._stream_window = memoryview(request.body), self._initial_window
        block = _header_block(request)
        kind, flags, frames = _HEADERS, 0 if request.body else _END_STREAM, b""
        while len(block) > _FRAME_SIZE:
            frames += _frame(kind, flags, self._stream, block[:_FRAME_SIZE])
            kind, flags, block = _CONTINUATION, 0, block[_FRAME_SIZE:]
        self._write(frames + _frame(kind, flags | _END_HEADERS, self._stream, block), self._data_frames())

    def data_received(self, data: bytes) -> None:
        data, start, before = self._partial_frame + data, 0, (self.status, self.unread)
        try:
            while len(data) - start >= _FRAME_HEAD.size and not self.failure:
                length_and_kind, flags, stream = _FRAME_HEAD.unpack_from(data, start)
                length, payload_start = length_and_kind >> 8, start + _FRAME_HEAD.size
                if length > _FRAME_SIZE:
                    raise _InvalidReply
                if payload_start + length > len(data):
                    break
                start = payload_start + length
                self._on_frame(length_and_kind & 0xFF, flags, stream & _LARGEST, data[payload_start:start])
        except (_InvalidReply, hpack.HPACKError, struct.error):
            self._fail(httpx.RemoteProtocolError("its reply is not valid HTTP/2"))
        self._partial_frame = data[start:]
        if self.unread > UNREAD_LIMIT and not (self.complete or self.failure):
            self._pause()
        if self.complete or (self.status, self.unread) != before:  # A PING must not restart read_timeout.
            self._wake()

    def _data_frames(self) -> bytes:
        """As much of the request's body as the server's windows allow."""
        frames = []
        while (size := min(len(self._body), _FRAME_SIZE, self._connection_window, self._stream_window)) > 0:
            part, self._body = self._body[:size], self._body[size:]
            self._connection_window -= size
            self._stream_window -= size
            frames.append(_frame(_DATA, 0 if self._body else _END_STREAM, self._stream, part))
        return b"".join(frames)

    def _on_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        is_ours = stream == self._stream and not self.complete
        if kind == _DATA and is_ours:
            self._on_data(flags, payload)
        elif kind in (_HEADERS, _CONTINUATION) and is_ours:
            self._on_header_part(kind, flags, payload)
        elif kind in (_DATA, _HEADERS, _CONTINUATION, _PUSH_PROMISE):
            raise _InvalidReply
        elif kind == _WINDOW_UPDATE:
            increment = int.from_bytes(payload) & _LARGEST
            self._connection_window += increment if stream == 0 else 0
            self._stream_window += increment if is_ours else 0
            self._write(self._data_frames())
        elif kind == _SETTINGS and not flags & _ACK:
            window = dict(_SETTING.iter_unpack(payload)).get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._stream_window += window - self._initial_window
            self._initial_window = window
            self._write(_frame(_SETTINGS, _ACK, 0, b""), self._data_frames())
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, payload))
        elif kind == _RST_STREAM and is_ours:
            self._fail(httpx.RemoteProtocolError(f"it reset the stream (HTTP/2 error {int.from_bytes(payload)})"))
        elif kind == _GOAWAY:
            self._going_away = True
            last_served = int.from_bytes(payload[:4]) & _LARGEST
            if self.complete or last_served < self._stream:
                self._fail(httpx.RemoteProtocolError("it is closing the connection, and did not take the request"))

    def _on_header_part(self, kind: int, flags: int, payload: bytes) -> None:
        if kind == _HEADERS:
            self._block_ends_stream = bool(flags & _END_STREAM)
            payload = _unpadded(flags, payload)[5 if flags & _HAS_PRIORITY else 0 :]
        self._header_block += payload
        if len(self._header_block) > UNREAD_LIMIT:
            raise _InvalidReply
        if flags & _END_HEADERS:
            fields = cast(Fields, self._decoder.decode(self._header_block, raw=True))
            self._header_block = b""
            if not self.status:  # Trailers are dropped.
                self._on_head(fields)
            if self._block_ends_stream:
                self._on_end()

    def _on_head(self, fields: Fields) -> None:
        """The fields go on to the client in HTTP/1.1, where a line break or a wrong length would forge a reply."""
        (first, code), *fields = fields or [(b"", b"")]
        length = joined(fields, b"content-length")
        if first != b":status" or len(code) != 3 or not (code + length).isdigit() or len(length) > 18:
            raise _InvalidReply
        if any(not _FIELD_NAME.fullmatch(name) or _CONTROL.search(value) for name, value in fields):
            raise _InvalidReply
        if (status := int(code)) >= 200:
            self.status, self.fields = status, fields
            self._missing = 0 if self._bodiless or status in (204, 304) else int(length) if length else None

    def _on_data(self, flags: int, payload: bytes) -> None:
        chunk = _unpadded(flags, payload)
        if not self.status or (self._missing is not None and len(chunk) > self._missing):
            raise _InvalidReply
        if self._missing:
            self._missing -= len(chunk)
        if self._missing == 0:  # The last bytes of a stated length must come together with the end of the reply.
            self._last_chunk += chunk
        elif chunk:
            self.chunks.append(chunk)
        self.unread += len(chunk)
        self._received += len(payload)
        if flags & _END_STREAM:
            self._on_end()
        elif self._received > _LARGEST // 4:
            self._write(_window_update(0, self._received) + _window_update(self._stream, self._received))
            self._received = 0

    def _on_end(self) -> None:
        if self._missing or not self.status:
            raise _InvalidReply
        self.chunks.append(self._last_chunk)
        self._last_chunk, self.complete = b"", True
        is_spent = self._stream == _LARGEST or self._received > _LARGEST // 4
        self.reusable = not (self._body or self._going_away or is_spent)


def _frame(kind: int, flags: int, stream: int, payload: bytes | memoryview) -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def _window_update(stream: int, increment: int) -> bytes:
    return _frame(_WINDOW_UPDATE, 0, stream, increment.to_bytes(4))


def _unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & _PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise _InvalidReply
    return payload[1 : len(payload) - payload[0]]


def _header_block(request: UpstreamRequest) -> bytes:
    """Every field is a literal that is never indexed (RFC 7541, 6.2.3): compressing costs more than it saves."""
    fields = [(b":method", request.method.encode()), (b":scheme", b"https"), (b":path", request.target)]
    fields.append((b":authority", joined(request.fields, b"host")))
    fields += [(name, value.strip(b" \t")) for name, value in request.fields if name not in _NOT_SENT]
    literals = [b"\x10%b%b%b%b" % (_length(len(name)), name, _length(len(value)), value) for name, value in fields]
    return _NO_HEADER_TABLE + b"".join(literals)


@lru_cache(1024)
def _length(size: int) -> bytes:
    return bytes(encode_integer(size, 7))
