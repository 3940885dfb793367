"""An API route as data, from which both the route and its OpenAPI entry are made."""

import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, Literal

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings.readers import Role
from mcp_audit.record.opening import OpenRecord

PREFIX = "/api/v1/"
MAX_ITEMS = 1000


class Parameter(Struct, frozen=True):
    name: str
    help: str
    schema: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "string"})
    required: bool = False


class Access(Struct, frozen=True):
    """Who may use a route. Its handler gets the record as the reader may see it, and `request.state.reader`.

    The defaults refuse every reader with limits. They suit a route that reads past the methods of `Queries`.
    """

    role: Role
    scopes: Literal["none", "servers", "any"] = "none"
    """Which scopes it keeps to. `servers` are those that have only `server:` terms."""
    needs_payloads: bool = True
    event: Literal["access/read", "access/export", "access/replay"] | None = "access/read"
    """Its entry in the access log. None if it shows no traffic, or records an event of its own."""


READ = Access("viewer", "any", needs_payloads=False)
READ_PAYLOADS = Access("viewer", "any")
DESCRIBE = Access("viewer", "any", needs_payloads=False, event=None)


class Endpoint(Struct, frozen=True):
    path: str
    """Below the prefix, such as `calls/{id}`."""
    summary: str
    handler: Callable[[Request, OpenRecord], Awaitable[Any]]
    """Gives a Response, or an object to send as JSON."""
    returns: Any
    """The type of that object, or the media types of the Response as a tuple."""
    parameters: tuple[Parameter, ...] = ()
    method: str = "GET"
    body: Any = None
    """The type of the JSON request body, if there is one."""
    access: Access | None = None
    """A route without it is open to nobody."""


class Problem(Struct):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    detail: str


FILTER = Parameter("q", "A filter.")
PAGING = (
    Parameter(
        "limit", "The most items to give.", {"type": "integer", "minimum": 1, "maximum": MAX_ITEMS, "default": 50}
    ),
    Parameter("cursor", "The `next_cursor` of the page before."),
)


def number(request: Request, name: str, low: int, high: int) -> int | None:
    """A whole-number query parameter, if it was given."""
    if (text := request.query_params.get(name)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", text) or not low <= int(text) <= high:
        raise AuditError(f"The parameter {name!r} is {text!r}. Give a whole number from {low} to {high}.")
    return int(text)


def flag(request: Request, name: str) -> bool:
    """A query parameter that is false unless it was given as true."""
    if (text := request.query_params.get(name, "false").lower()) not in ("true", "false"):
        raise AuditError(f"The parameter {name!r} is {text!r}. Give 'true' or 'false'.")
    return text == "true"


def choice(request: Request, parameter: Parameter) -> str | None:
    """A query parameter that must be one of the values in its schema, if it was given."""
    given, choices = request.query_params.get(parameter.name), parameter.schema["enum"]
    if given is not None and given not in choices:
        raise AuditError(f"The parameter {parameter.name!r} is {given!r}. Give {' or '.join(map(repr, choices))}.")
    return given


def query(request: Request) -> str:
    return " ".join(request.query_params.getlist("q"))


def paging(request: Request) -> tuple[int, str | None]:
    return number(request, "limit", 1, MAX_ITEMS) or 50, request.query_params.get("cursor")


def problem(status: int, detail: str, headers: dict[str, str] | None = None, kind: str = "about:blank") -> Response:
    document = Problem(kind, HTTPStatus(status).phrase, status, detail.encode(errors="replace").decode())
    return Response(msgspec.json.encode(document), status, headers, "application/problem+json")
