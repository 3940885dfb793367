"""An event stream that we begin while a step holds a request. The reply follows on it later."""

from typing import Final

from mcp_audit.protocol import messages
from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.protocol.lines import PAYLOAD_LIMIT
from mcp_audit.relay.http import cors
from mcp_audit.relay.http.client import Client
from mcp_audit.relay.http.encoding import Decoder
from mcp_audit.relay.http.errors import ProxyError
from mcp_audit.relay.http.headers import joined, without
from mcp_audit.relay.http.request import ClientRequest
from mcp_audit.relay.pipeline.refusal import INTERNAL_ERROR, refuse

_FIELDS: Final = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_EVENT_START: Final = b"event: message\ndata: "
_ON_ONE_LINE: Final = bytes.maketrans(b"\r\n", b"  ")


class EarlyStream:
    """Takes the client's place. The head has gone, so the reply's status and fields reach only the record."""

    def __init__(self, client: Client, request: ClientRequest) -> None:
        self._client, self.task = client, client.task
        self._request = request
        self._other = b""
        """The start of a reply that is no success."""

    def begin(self) -> None:
        request = self._request
        request.fields = [*without(request.fields, b"accept-encoding"), (b"accept-encoding", b"identity")]
        head = ProxyError(200, "", list(_FIELDS))
        cors.share(head, request)
        self._client.start(200, head.fields)

    async def insert(self, message: bytes, last: bool = False) -> None:
        await self._client.write(b"%b%b\n\n" % (_EVENT_START, message.translate(_ON_ONE_LINE)), last)

    async def read(self) -> tuple[bytes, bool]:
        return await self._client.read()

    def start(self, status: int, fields: AnyFields) -> None:
        encodings = joined(fields, b"content-encoding")
        self._decoder = Decoder(encodings, self._request.config.settings.max_body) if encodings else None
        self._status = status
        self._type = joined(fields, b"content-type").partition(b";")[0].strip().lower() if status == 200 else b""
        self._before = _EVENT_START

    async def write(self, chunk: bytes, last: bool) -> None:
        if self._decoder:
            chunk = b"".join(self._decoder.feed(chunk))
        if self._type == b"text/event-stream":
            await self._client.write(chunk, last)
        elif self._type == b"application/json":
            before, self._before = self._before, b""
            await self._client.write(before + chunk.translate(_ON_ONE_LINE) + (b"\n\n" if last else b""), last)
        else:
            self._other = (self._other + chunk)[:PAYLOAD_LIMIT]
            if last:
                await self.insert(self._as_answer(), True)

    def _as_answer(self) -> bytes:
        message = messages.parse(self._other)
        if message and message.kind == "resp" and bytes(message.id) not in (b"", b"null"):
            return self._other
        return refuse(self._request.summary, INTERNAL_ERROR, f"The server answered with HTTP {self._status}.").body
