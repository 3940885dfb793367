"""Matches events to the observed calls that they report, and gives each claim a verdict. Nothing here does I/O."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import get_args

from mcp_audit.features.trails.views import Link, ObservedCall, TrailEvent
from mcp_audit.protocol.constants import FAILURES

_PREFIX = re.compile(r"__|[./:]")
_PREFIXES_TRIED = 4
_NAME_NO_SERVER = frozenset(["mcp", "server", "servers", "tool", "tools", "function", "functions", "default", "api"])
_STATUSES = {"ok": "success", "succeeded": "success", "completed": "success", "failed": "error", "failure": "error"}


def failed(call: ObservedCall) -> bool:
    return call.status in FAILURES


def compare(events: list[TrailEvent], calls: list[ObservedCall], calls_deleted: bool = False) -> None:
    """Give each claim its verdict and its call. Both lists are oldest first."""
    by_tool: dict[str, list[ObservedCall]] = defaultdict(list)
    for call in calls:
        if call.tool:
            by_tool[call.tool].append(call)
    claims: dict[tuple[frozenset[str], str], list[TrailEvent]] = defaultdict(list)
    for event in events:
        name = event.metadata.get("toolName")
        if isinstance(name, str) and _status(event) in ("success", "error"):
            event.verdict = "deleted" if calls_deleted else "not_seen"
            if tool := next((each for each in _spellings(name) if each in by_tool), None):
                claims[_words(name.removesuffix(tool)), tool].append(event)
    taken: set[int | None] = set()
    for server, tool in sorted(claims, key=lambda key: not key[0]):  # Claims that name a server choose first.
        candidates = _most_closely_linked(_on_server(server, by_tool[tool]))
        _match_claims(
            made := claims[server, tool], [call for call in candidates if call.id not in taken], calls_deleted
        )
        taken.update(claim.call_id for claim in made)


def _status(event: TrailEvent) -> str:
    said = str(event.metadata.get("status")).lower()
    return _STATUSES.get(said, said)


def _spellings(name: str) -> Iterator[str]:
    """Hosts show a model the tool `search` as `mcp__github__search`, `github.search` and the like."""
    for _ in range(_PREFIXES_TRIED):
        yield name
        name = _PREFIX.split(name, maxsplit=1)[-1]


def _words(server: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", server.casefold())) - _NAME_NO_SERVER


def _on_server(named: frozenset[str], calls: list[ObservedCall]) -> list[ObservedCall]:
    """A host may know a server by a longer or a shorter name than the record does: `github` for `server-github`."""
    if not named:
        return calls
    servers = {server: _words(server) for server in {call.server for call in calls}}
    same = {server for server, words in servers.items() if words == named}
    alike = same or {server for server, words in servers.items() if words and (words < named or named < words)}
    return [call for call in calls if call.server in alike]


def _most_closely_linked(calls: list[ObservedCall]) -> list[ObservedCall]:
    """If some calls carry the trail's id, those that are only inferred do not count."""
    best = min({call.link for call in calls}, key=get_args(Link).index, default=None)
    return [call for call in calls if call.link == best]


def _match_claims(claims: list[TrailEvent], calls: list[ObservedCall], calls_deleted: bool) -> None:
    """Each call confirms one claim at most."""
    # Reported errors are matched first, so that neither a retry nor concurrent calls contradict a true claim.
    errors, successes = ([claim for claim in claims if _status(claim) == status] for status in ("error", "success"))
    free = _assign_latest(errors, filter(_did_not_succeed, calls))
    free = _assign_latest(successes, [*free, *(call for call in calls if not _did_not_succeed(call))])
    free.sort(key=_ended, reverse=True)
    for claim in claims:
        if claim.call_id is not None:
            continue
        earlier = bisect_right(calls, claim.at, key=lambda call: call.at)
        if free:  # It was made before its call had ended, or says the opposite of what happened.
            _assign(claim, free.pop())
        elif earlier and _status(claim) == "success" and _did_not_succeed(calls[earlier - 1]) and not calls_deleted:
            _assign(claim, calls[earlier - 1])


def _did_not_succeed(call: ObservedCall) -> bool:
    return call.status not in ("ok", "pending")


def _assign_latest(claims: list[TrailEvent], calls: Iterable[ObservedCall]) -> list[ObservedCall]:
    """Give each claim the free call that ended last before it. Returns the calls that are still free."""
    later, earlier = sorted(calls, key=_ended, reverse=True), list[ObservedCall]()
    for claim in claims:
        while later and _ended(later[-1]) <= claim.at:
            earlier.append(later.pop())
        if earlier:
            _assign(claim, earlier.pop())
    return earlier + later


def _ended(call: ObservedCall) -> datetime:
    return call.at + timedelta(milliseconds=call.duration_ms or 0)


def _assign(claim: TrailEvent, call: ObservedCall) -> None:
    claim.call_id = call.id
    if call.status == "pending":  # Its outcome has not been seen.
        claim.verdict = "not_seen"
    elif (_status(claim) == "error") == _did_not_succeed(call):
        claim.verdict = "confirmed"
    else:
        claim.verdict, call.flagged = "contradicted", True
        said = "success" if _status(claim) == "success" else "an error"
        claim.flag = f"Claims {said}, but call {call.id} of {call.tool} ended as {call.status}."
        if call.inferred:
            claim.flag += " That call is inferred to be the agent's."
