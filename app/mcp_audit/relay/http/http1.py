"""HTTP/1.1 to a server, parsed by httptools."""

from typing import Any

import httptools
import httpx

from mcp_audit.protocol.layouts import KnownLayouts, lines
from mcp_audit.relay.http.headers import Fields, joined
from mcp_audit.relay.http.server_connection import UNREAD_LIMIT, ServerConnection
from mcp_audit.relay.http.transport import IdlePool, UpstreamRequest

_KEPT_OPEN_OK = 200, True
_layouts = KnownLayouts()


def request_head(request: UpstreamRequest) -> bytes:
    return b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method.encode(), request.target, lines(request.fields))


class Http1Connection(ServerConnection):
    __slots__ = ("_bodiless", "_head_so_far", "_parser", "on_body")

    def __init__(self, idle: IdlePool[ServerConnection], read_timeout: float | None) -> None:
        super().__init__(idle, read_timeout)
        self.on_body = self.chunks.append
        self._bodiless = False
        self._head_so_far = bytearray()
        self._parser: Any = httptools.HttpResponseParser(self)

    def write(self, request: UpstreamRequest) -> None:
        if self.failure:
            raise self.failure
        self.status, self.complete, self._bodiless = 0, False, request.method == "HEAD"
        self._write(request_head(request), request.body)

    def data_received(self, data: bytes) -> None:
        self.unread += len(data)
        if not self.status:
            if not (self._head_so_far or self.complete or self._bodiless) and self._read_without_parser(data):
                return self._wake()
            self._head_so_far += data
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._fail(httpx.RemoteProtocolError("its reply is not valid HTTP"))
        if self.unread > UNREAD_LIMIT and not self.complete:
            if not self.status:
                return self._fail(httpx.RemoteProtocolError("its reply's headers are too large"))
            self._pause()
        return self._wake()

    def _read_without_parser(self, data: bytes) -> bool:
        """Take a whole reply with a known layout and a stated length. False if `data` is anything else.

        The parser has refused any layout with both a length and chunks.
        """
        end = data.find(b"\r\n\r\n")
        fields = _layouts.find(data[:end]) if end > 0 else None
        if not (fields and fields.layout.start_line == _KEPT_OPEN_OK):
            return False
        if fields.values.get(b"content-length") != b"%d" % (len(data) - end - 4):
            return False
        self.status, self.fields, self.complete = 200, fields, True
        self.reusable = not self._transport.get_write_buffer_size()
        self.chunks.append(data[end + 4 :])
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status and not (exc or self.failure or self.complete):
            framing = joined(self.fields, b"content-length") or joined(self.fields, b"transfer-encoding")
            self.complete = not framing
        super().connection_lost(exc)
        self._parser = None

    def on_message_begin(self) -> None:
        if self.complete:
            raise httpx.RemoteProtocolError("a reply to no request")

    def on_headers_complete(self) -> None:
        """The parser has checked the head, so each line ends in CRLF and each further line is one field."""
        start, status = self._head_so_far, self._parser.get_status_code()
        end = start.find(b"\r\n\r\n", start.find(b"/"))  # Empty lines may come before `HTTP/`.
        if status < 200:
            del start[:end]
            return
        head = bytes(start[:end]).lstrip()
        start.clear()
        self.status, self.complete, self.reusable = status, self._bodiless, False
        self.fields = _layouts.find(head) or _split_and_learn(head, status, self._parser.should_keep_alive())

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            unsent = self._transport.get_write_buffer_size()
            self.reusable = self._parser.should_keep_alive() and not (unsent or self._bodiless)


def _split_and_learn(head: bytes, status: int, keeps_alive: bool) -> Fields:
    parts = [line.partition(b":") for line in head.split(b"\r\n")[1:]]
    fields = [(name.lower(), value.lstrip(b" \t")) for name, _, value in parts]
    _layouts.learn(head, fields, (status, keeps_alive))
    return fields
