"""The errors with which the proxy answers in the server's place."""

from typing import Final

from mcp_audit.protocol.events import Verdict
from mcp_audit.relay.http.headers import Fields
from mcp_audit.relay.pipeline.refusal import DENIED, INTERNAL_ERROR, INVALID_REQUEST, Refusal, refuse

_CODES: Final = {400: INVALID_REQUEST, 413: INVALID_REQUEST}


class ProxyError(Exception):
    """Ends an exchange with a reply of our own: a JSON-RPC error that gives the reason, unless `body` is set."""

    content_type = b"application/json"

    def __init__(self, status: int, reason: str, fields: Fields | None = None, body: bytes | None = None) -> None:
        self.status = status
        self.reason = reason
        self.fields = fields or []
        self.body = body
        self.verdict: Verdict | None = "transport_error" if status >= 500 else "denied" if reason else None

    @classmethod
    def of(cls, refusal: Refusal) -> "ProxyError":
        fields = [(b"retry-after", b"%d" % refusal.retry_after)] if refusal.retry_after else []
        return cls(refusal.http_status, refusal.reason, fields, refusal.body or None)

    def text(self, request: bytes) -> bytes:
        code = INTERNAL_ERROR if self.status >= 500 else _CODES.get(self.status, DENIED)
        return self.body or refuse(request, code, self.reason).body or refuse(b"", code, self.reason).body


class NoAnswer(ProxyError):
    """Ends the exchange of a cancelled request with an empty event stream, or else with 202."""

    def __init__(self, reason: str, as_stream: bool) -> None:
        super().__init__(200 if as_stream else 202, reason)
        if as_stream:
            self.content_type = b"text/event-stream"

    def text(self, request: bytes) -> bytes:
        return b""


class AccessEnded(ProxyError):
    """Given to `Task.cancel`, it ends an exchange whose caller is no longer admitted."""

    def __init__(self, status: int, reason: str, challenge: bytes | None) -> None:
        super().__init__(status, reason, [(b"connection", b"close")])
        if challenge:
            self.fields.append((b"www-authenticate", challenge))
        self.verdict = "transport_error"  # `denied` would say that the server never got the call.
