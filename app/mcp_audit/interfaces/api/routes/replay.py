"""Replaying calls and comparing sessions. No command is run from here, and no URL can be named."""

import msgspec
from starlette.requests import Request

from mcp_audit.base.errors import AuditError, ForbiddenError
from mcp_audit.features import replay
from mcp_audit.interfaces.api.endpoint import READ_PAYLOADS, Access, Endpoint, Parameter, flag
from mcp_audit.interfaces.api.readers import ADMIN
from mcp_audit.protocol.jsontext import UNREADABLE
from mcp_audit.record.opening import OpenRecord

_TARGET = Parameter("target", "The name of a configured server, in place of the recorded one.")
_SET = Parameter("set", "Edit an argument, as PATH=VALUE. May be repeated.")
_SIDES = (Parameter("a", "The earlier session.", required=True), Parameter("b", "The later one.", required=True))
_TOLERANCE = (
    Parameter("ignore", "A path that does not count. May be repeated."),
    Parameter("mask", "An RE2 expression for text that may vary. May be repeated."),
    Parameter("strict", "With true, current times, fresh UUIDs and issued values count as differences."),
)


class ReplayOrder(replay.Options, frozen=True, kw_only=True):
    yes: bool = False
    """Must be true: a replay repeats side effects."""
    digest: str | None = None
    """That of the plan which was agreed to."""


def _check_target(record: OpenRecord, options: replay.Options) -> None:
    if options.target and record.scope.terms:
        raise ForbiddenError("A reader with a scope can replay only to the recorded server.")


async def _plan(request: Request, record: OpenRecord) -> replay.Plan:
    given = request.query_params
    options = replay.Options(target=given.get("target"), set=tuple(given.getlist("set")))
    _check_target(record, options)
    return (await replay.plan(record, request.path_params["id"], options)).plan


async def _run(request: Request, record: OpenRecord) -> replay.Outcome:
    try:
        order = msgspec.json.decode(await request.body() or b"{}", type=ReplayOrder)
    except UNREADABLE as error:
        raise AuditError(f'The body cannot be used: {error}. Send an object such as {{"yes": true}}.') from None
    _check_target(record, order)
    ready = await replay.plan(record, request.path_params["id"], order)
    if not order.yes:
        raise AuditError('A replay repeats side effects. GET this URL to see what it sends, then send {"yes": true}.')
    if order.digest not in (None, ready.plan.digest):
        raise AuditError("Nothing was sent: the session has gained calls since that plan. Look at the new one.")
    reader = request.state.reader
    return await replay.run(record, ready, "admin" if reader is ADMIN else reader.name)


async def _diff(request: Request, record: OpenRecord) -> replay.SessionDiff:
    given = request.query_params
    if not (given.get("a") and given.get("b")):
        raise AuditError("Give two sessions, as 'a' and 'b'.")
    ignore, mask = tuple(given.getlist("ignore")), tuple(given.getlist("mask"))
    tolerance = replay.Tolerance(ignore=ignore, mask=mask, strict=flag(request, "strict"))
    return await replay.diff(record, given["a"], given["b"], tolerance)


ENDPOINTS = [
    Endpoint(
        "replay/{id}",
        "Show what a replay would send, and where.",
        _plan,
        replay.Plan,
        (_TARGET, _SET),
        access=Access("operator", "servers"),
    ),
    Endpoint(
        "replay/{id}",
        "Replay a call or a session.",
        _run,
        replay.Outcome,
        method="POST",
        body=ReplayOrder,
        access=Access("operator", "servers", event="access/replay"),
    ),
    Endpoint(
        "diff",
        "Compare two sessions.",
        _diff,
        replay.SessionDiff,
        (*_SIDES, *_TOLERANCE),
        access=READ_PAYLOADS,
    ),
]
