"""What the access log says of a request to the API."""

from typing import Final

from starlette.requests import Request

from mcp_audit.base.errors import ForbiddenError, NotFoundError
from mcp_audit.interfaces.api.endpoint import PREFIX, Endpoint, query
from mcp_audit.interfaces.api.readers import NotSignedInError, Reader
from mcp_audit.record.access_log import Visitor
from mcp_audit.record.opening import OpenRecord
from mcp_audit.record.store.errors import UnavailableError
from mcp_audit.relay.http.callers import KEY_FIELD

_LOGGED_PARAMETERS: Final = ("format", "a", "b", "target")


def credential_of(request: Request) -> str:
    return request.headers.get("authorization", "").rpartition(" ")[2]


async def log_request(request: Request, endpoint: Endpoint, address: str, error: BaseException | None) -> None:
    """Raises UnavailableError if the answer must be withheld, because its entry cannot be written."""
    record: OpenRecord | None = request.app.state.record
    reader: Reader | None = getattr(request.state, "reader", None)
    credential = credential_of(request)
    if record is None:
        return
    if reader is None:
        # The page asks `me` to learn whether to show its form. Nothing that a stranger chose goes into the record.
        if isinstance(error, NotSignedInError) and (credential or endpoint.path != "me"):
            reason = "The key or token is not known." if credential else "The request has no key or token."
            await record.access_log.add("access/denied", Visitor(None, None, "api", address), {"reason": reason})
        return
    if reader.identity == "header" or KEY_FIELD.decode() in request.headers:
        credential = ""  # It may be unchecked, and a reader must not choose what is left out of their entry.
    visitor = Visitor(reader.name, reader.identity, "api", address)
    details = {"what": f"{endpoint.method} {request.url.path.removeprefix(PREFIX)}", "q": query(request)}
    details |= {name: request.query_params.get(name, "") for name in _LOGGED_PARAMETERS}
    if isinstance(error, ForbiddenError) or (isinstance(error, NotFoundError) and reader.scope):
        reason = str(error) if isinstance(error, ForbiddenError) else "It is outside the scope, or does not exist."
        await record.access_log.add("access/denied", visitor, {**details, "reason": reason}, credential)
    elif endpoint.access and (event := endpoint.access.event):
        outcome = "failed" if error else None
        is_logged = await record.access_log.add(event, visitor, {**details, "outcome": outcome}, credential)
        # A replay has been sent by now, and an error would invite sending it again.
        if not (is_logged or error or event == "access/replay"):
            raise UnavailableError("The access log cannot be written, so reads are refused. Is the disk full?")
