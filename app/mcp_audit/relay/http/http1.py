"""HTTP/1.1 to a server, parsed by httptools."""

from typing import Any

import httptools
import httpx

from mcp_audit.relay.http.headers import joined
from mcp_audit.relay.http.server_connection import UNREAD_LIMIT, ServerConnection
from mcp_audit.relay.http.transport import IdlePool, UpstreamRequest

_field_line = b": ".join


def request_head(request: UpstreamRequest) -> bytes:
    start = b"%b %b HTTP/1.1" % (request.method.encode(), request.target)
    return b"\r\n".join((start, *map(_field_line, request.fields), b"\r\n"))


class Http1Connection(ServerConnection):
    __slots__ = ("_bodiless", "_parser", "on_body")

    def __init__(self, idle: IdlePool[ServerConnection], read_timeout: float | None) -> None:
        super().__init__(idle, read_timeout)
        self.on_body = self.chunks.append
        self._bodiless = False
        self._parser: Any = httptools.HttpResponseParser(self)

    def write(self, request: UpstreamRequest) -> None:
        if self.failure:
            raise self.failure
        self.status, self.fields, self.complete, self._bodiless = 0, [], False, request.method == "HEAD"
        self._write(request_head(request), request.body)

    def data_received(self, data: bytes) -> None:
        self.unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._fail(httpx.RemoteProtocolError("its reply is not valid HTTP"))
        if self.unread > UNREAD_LIMIT and not self.complete:
            if not self.status:
                return self._fail(httpx.RemoteProtocolError("its reply's headers are too large"))
            self._pause()
        return self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status and not (exc or self.failure or self.complete):
            framing = joined(self.fields, b"content-length") or joined(self.fields, b"transfer-encoding")
            self.complete = not framing
        super().connection_lost(exc)
        self._parser = None

    def on_message_begin(self) -> None:
        if self.complete:
            raise httpx.RemoteProtocolError("a reply to no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Trailers are dropped.
            self.fields.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.fields = []
        else:
            self.status, self.complete, self.reusable = status, self._bodiless, False

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            unsent = self._transport.get_write_buffer_size()
            self.reusable = self._parser.should_keep_alive() and not (unsent or self._bodiless)
