"""The web page's files, which hold no data and need no token, and the routes that only the page needs."""

import hashlib
import re
from datetime import datetime
from functools import cache
from pathlib import Path

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mcp_audit.base import times
from mcp_audit.base.errors import NotFoundError
from mcp_audit.filters.keys import KEYS
from mcp_audit.filters.parser import quote
from mcp_audit.interfaces import web
from mcp_audit.interfaces.api.endpoint import DESCRIBE, READ, Endpoint, Parameter
from mcp_audit.interfaces.api.readers import Reader
from mcp_audit.protocol.constants import FAILURES
from mcp_audit.record.approvals.listing import count_waiting
from mcp_audit.record.opening import OpenRecord
from mcp_audit.record.store.conditions import NAMED
from mcp_audit.record.store.views import Frame

_MAX_SUGGESTIONS = 50
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
# Spelt out because Windows' registry often calls `.js` plain text, and a browser then refuses the module.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class Pulse(Struct):
    now: datetime
    last_frame_id: int
    approvals: int
    """How many calls wait for approval."""


class FilterKey(Struct):
    name: str
    help: str
    example: str


class Vocabulary(Struct):
    keys: list[FilterKey]
    failures: list[str]
    slow_ms: float


@cache
def _files() -> dict[str, bytes]:
    """Files by path. Assets get a content hash in their path, so browsers can cache them until an upgrade."""
    folder = Path(web.__file__).with_name("static")
    paths = sorted(path for path in folder.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    prefix = f"static/{hashlib.sha256(b''.join(files.values())).hexdigest()[:12]}/"
    page = files.pop("index.html").replace(b'"static/', f'"{prefix}'.encode())
    return {"index.html": page} | {prefix + name: content for name, content in files.items()}


def _send(name: str, caching: str) -> Response:
    if name not in _files():
        raise NotFoundError("The page has no such file. Reload it.")
    return Response(_files()[name], 200, _HEADERS | {"cache-control": caching}, _TYPES[Path(name).suffix])


async def _page(_request: Request) -> Response:
    return _send("index.html", "no-cache")


async def _file(request: Request) -> Response:
    return _send(f"static/{request.path_params['path']}", "max-age=31536000, immutable")


async def _me(request: Request, _record: OpenRecord) -> Reader:
    reader: Reader = request.state.reader
    return reader


async def _pulse(_request: Request, record: OpenRecord) -> Pulse:
    newest = await record.last_visible_frame_id()
    return Pulse(times.to_datetime(times.now()), newest, await count_waiting(record))


async def _vocabulary(_request: Request, record: OpenRecord) -> Vocabulary:
    keys = [FilterKey(name, key.help, key.example) for name, key in KEYS.items()]
    return Vocabulary(keys, sorted(FAILURES), record.settings.slow.microseconds / 1000)


async def _values(request: Request, record: OpenRecord) -> list[str]:
    if (key := request.path_params["key"]) not in KEYS:
        raise NotFoundError(f"There is no filter key {key!r}. The keys are {', '.join(KEYS)}.")
    part = request.query_params.get("containing", "").casefold()
    values = await record.names(key) if key in NAMED else KEYS[key].choices
    found = sorted((value for value in values if part in value.casefold()), key=lambda it: it.casefold().find(part))
    return [value if re.fullmatch(r"[\w./@-]+", value) else quote(value) for value in found[:_MAX_SUGGESTIONS]]


async def _frame(request: Request, record: OpenRecord) -> Frame:
    return await record.frame(request.path_params["id"])


ROUTES = [Route("/", _page), Route("/static/{path:path}", _file)]
ENDPOINTS = [
    Endpoint("me", "Say who is signed in, and what they may do.", _me, Reader, access=DESCRIBE),
    Endpoint(
        "pulse",
        "Give the recorder's time and its newest frame's id, to tell whether anything is new.",
        _pulse,
        Pulse,
        access=DESCRIBE,
    ),
    Endpoint(
        "vocabulary",
        "List the filter's keys, the statuses that are failures, and what is slow.",
        _vocabulary,
        Vocabulary,
        access=DESCRIBE,
    ),
    Endpoint(
        "vocabulary/{key}",
        f"Suggest up to {_MAX_SUGGESTIONS} values of a filter key, spelt as a filter needs them.",
        _values,
        list[str],
        (Parameter("containing", "Only values that contain this text."),),
        access=DESCRIBE,
    ),
    Endpoint("frames/{id}", "Show a frame, with its whole payload.", _frame, Frame, access=READ),
]
