"""The Starlette application: routes, who may use them, and errors as problem documents."""

import asyncio
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from mcp_audit.base.errors import AuditError, CredentialsNeededError, ForbiddenError, NotFoundError, suggestion
from mcp_audit.base.settings import Settings
from mcp_audit.filters.scope import Scope
from mcp_audit.interfaces.api import openapi, routes
from mcp_audit.interfaces.api.access_entries import credential_of, log_request
from mcp_audit.interfaces.api.endpoint import DESCRIBE, PREFIX, Access, Endpoint, problem
from mcp_audit.interfaces.api.readers import NotSignedInError, Reader, Readers
from mcp_audit.record.opening import OpenRecord
from mcp_audit.record.search.fingerprints import FingerprintKeys
from mcp_audit.record.search.typed_secrets import hide_in_error
from mcp_audit.record.store.database import StoreError, UnavailableError

Handler = Callable[[Request], Awaitable[Response]]

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_SANDBOX = "default-src 'none'; sandbox"


def _route_modules() -> Iterator[ModuleType]:
    for module in pkgutil.iter_modules(routes.__path__):
        yield importlib.import_module(f"{routes.__name__}.{module.name}")


def endpoints() -> list[Endpoint]:
    found = [endpoint for module in _route_modules() for endpoint in getattr(module, "ENDPOINTS", ())]

    async def describe(_request: Request, _record: OpenRecord) -> object:
        return openapi.document(found)

    found.append(Endpoint("openapi.json", "Describe this API.", describe, dict, access=DESCRIBE))
    return found


def create_app(settings: Settings, record: OpenRecord | None = None, reloaded: Path | None = None) -> Starlette:
    """Until `app.state.record` is set, the API answers 503. `reloaded` is the file with reloaded readers."""
    readers = Readers(settings, reloaded)
    by_path = defaultdict[str, dict[str, Handler]](dict)
    for each in endpoints():
        by_path[PREFIX + each.path][each.method] = _authenticated(each, readers)
    api = [_route(path, handlers) for path, handlers in by_path.items()]
    public = [route for module in _route_modules() for route in getattr(module, "ROUTES", ())]
    app = Starlette(
        routes=[*api, *public],
        exception_handlers=dict.fromkeys((AuditError, HTTPException, Exception), _error_response),
    )
    app.router.redirect_slashes = False
    app.state.settings, app.state.record, app.state.readers = settings, record, readers
    app.state.stopping = asyncio.Event()
    return app


def _route(path: str, handlers: dict[str, Handler]) -> Route:
    """One route handles all the methods of a path, so that a 405 response lists them all."""

    async def handle(request: Request) -> Response:
        return await handlers["GET" if request.method == "HEAD" else request.method](request)

    return Route(path, handle, methods=list(handlers))


def _authenticated(endpoint: Endpoint, readers: Readers) -> Handler:
    known = [parameter.name for parameter in endpoint.parameters]

    async def answer(request: Request) -> Response:
        reader = request.state.reader = await readers.identify(request)
        readers.refuse_other_sites(request, reader)
        _authorise(reader, endpoint.access)
        if unknown := [name for name in request.query_params if name not in known]:
            advice = suggestion(unknown[0], known) if known else "This route takes none."
            raise AuditError(f"There is no parameter {unknown[0]!r}. {advice}")
        record: OpenRecord | None = request.app.state.record
        if record is None:
            raise UnavailableError("The database cannot be reached. Traffic is kept in the journal meanwhile.")
        record = readers.view(record, reader)
        await record.refresh()
        lag = record.lag
        response = await endpoint.handler(request, record)
        if not isinstance(response, Response):
            response = Response(msgspec.json.encode(response), media_type="application/json")
        if isinstance(response, StreamingResponse):
            response.body_iterator = _while_admitted(response.body_iterator, response.media_type, request, readers)
        response.headers.update(_HEADERS)
        if lag:
            response.headers["mcp-audit-lag-seconds"] = f"{lag:.3f}"
        response.headers.setdefault("content-security-policy", _SANDBOX)
        return response

    async def handle(request: Request) -> Response:
        try:
            response = await answer(request)
        except Exception as error:
            await log_request(request, endpoint, readers.address(request), error)
            raise
        await log_request(request, endpoint, readers.address(request), None)
        return response

    return handle


def _authorise(reader: Reader, access: Access | None) -> None:
    if reader.role is None:
        raise ForbiddenError(f"{reader.name} is not a reader. Ask to be added under [readers] in the settings.")
    if access is None:
        raise ForbiddenError("This route states no role, so nobody may use it.")
    if not reader.has_role(access.role):
        raise ForbiddenError(f"This needs the role {access.role}, and yours is {reader.role}.")
    if access.needs_payloads and not reader.payloads:
        raise ForbiddenError("This would show payloads, which you may not see.")
    if reader.scope and access.scopes == "none":
        raise ForbiddenError("This covers the whole record, and you may see only a part.")
    if access.scopes == "servers" and not Scope.parse(reader.scope).has_whole_servers:
        raise ForbiddenError("This covers all the callers of a server, and you may see only some.")


async def _while_admitted(
    pieces: AsyncIterable[Any], media_type: str | None, request: Request, readers: Readers
) -> AsyncIterator[Any]:
    """A stream ends when its reader's access changes, or their token expires."""
    async for piece in pieces:
        reader = None
        with suppress(AuditError):
            reader = await readers.identify(request)
        if reader != request.state.reader:
            if media_type == "text/event-stream":
                return
            raise ForbiddenError("The reader's access has changed.")  # So that the download does not look whole.
        if piece:
            yield piece


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        detail = f"There is no such route. See {PREFIX}openapi.json." if error.status_code == 404 else error.detail
        return problem(error.status_code, detail, dict(error.headers or {}))
    if not isinstance(error, AuditError):
        return problem(500, "The request failed. The recorder's log says why.")
    if isinstance(error, NotSignedInError):
        return problem(401, str(error), {"www-authenticate": "Bearer"})
    detail = _without_secrets(request, str(error))
    if isinstance(error, ForbiddenError):
        return problem(403, detail)
    if isinstance(error, CredentialsNeededError):
        return problem(400, detail, kind="urn:mcp-audit:credentials-needed")
    if isinstance(error, NotFoundError):
        return problem(404, detail)
    return problem(503 if isinstance(error, StoreError) else 400, detail)


def _without_secrets(request: Request, message: str) -> str:
    """Other people's keys are not looked for, since hiding one would confirm a guess."""
    record: OpenRecord | None = request.app.state.record
    keys = record.secret_search.keys if record else FingerprintKeys(request.app.state.settings)
    typed = [*request.path_params.values(), *chain(*request.query_params.multi_items())]
    return hide_in_error(message, typed, keys, [credential_of(request)])
