"""Links a call to the earlier results that its arguments repeat, and to the later arguments that repeat its result."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cache

from msgspec import Struct

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.features.flows import texts
from mcp_audit.features.flows.matching import Piece, PieceIndex, is_secret, proof
from mcp_audit.record.store.caller_calls import METHODS, CallerCall, caller_calls
from mcp_audit.record.store.queries import Queries

DEFAULT_WITHIN = "1h"
MOST_LINKS = 500
CAVEAT = "Only copied text is seen, as it was or in base64, hex or URL encoding. Paraphrase is not seen."
_MOST_RESULTS_WITH_PHRASE, _MOST_RESULTS_WITH_NAME = 5, 20
"""What stands in more different results than this, of as many different requests, is boilerplate."""


class FlowLink(Struct):
    from_call: int
    """The call whose result held the text."""
    to_call: int
    """The later call whose arguments held it."""
    text: str
    """Decoded, if it was encoded. A secret is shown by its fingerprint."""


class FlowCall(Struct):
    id: int
    server: str
    method: str
    tool: str | None
    status: str
    started_at: datetime


class Flow(Struct):
    caller: str | None
    calls: list[FlowCall]
    """The calls that were followed and those that are linked to them, in order of their start."""
    links: list[FlowLink]
    searched: int
    """How many of the caller's calls were searched."""
    incomplete: int
    """How many of those have a payload that is cut, erased or expired."""
    more: bool
    """Further links were left out."""
    caveat: str = CAVEAT


async def follow(record: Queries, call_id: str, within: str = DEFAULT_WITHIN, neighbours: int = 0) -> Flow:
    """Follow a call, and as many `neighbours` on each side, among its caller's calls `within` that time of it."""
    span = times.parse_duration(within)
    call = await record.call(call_id, preview=0)
    if call.method not in METHODS:
        raise AuditError(f"Call {call.id} is {call.method}. Only {', '.join(METHODS)} can be followed.")
    at = times.from_datetime(call.started_at)
    calls = await caller_calls(record, call.caller, max(0, at - span), min(at + span, 2**62))
    place = next((place for place, each in enumerate(calls) if each.id == call.id), None)
    if place is None:
        raise AuditError(f"Call {call.id} has just been deleted.")
    followed = range(max(0, place - neighbours), min(len(calls), place + neighbours + 1))
    links, more = await asyncio.to_thread(_links, calls, followed, place)
    shown = {calls[each].id for each in followed} | {end for link in links for end in (link.from_call, link.to_call)}
    views = [
        FlowCall(each.id, each.server, each.method, each.tool, each.status, times.to_datetime(each.started_at))
        for each in calls
        if each.id in shown
    ]
    return Flow(call.caller, views, links, len(calls), sum(not each.is_whole for each in calls), more)


def _links(calls: list[CallerCall], followed: range, centre: int) -> tuple[list[FlowLink], bool]:
    """Calls are given by their place in the list. Past the limit, links nearest to the centre are kept."""

    @cache
    def arguments(place: int) -> str:
        return texts.arguments(calls[place].requests)

    results = [texts.result(call.responses) for call in calls]
    index = PieceIndex(text for place in followed for text in (arguments(place), results[place]))
    found_in = cache(index.found_in)
    holders = defaultdict[Piece, list[int]](list)
    for place, text in enumerate(results):
        for piece in found_in(text):
            holders[piece].append(place)

    def is_boilerplate(piece: Piece, places: list[int]) -> bool:
        most = _MOST_RESULTS_WITH_NAME if isinstance(piece, str) else _MOST_RESULTS_WITH_PHRASE
        if is_secret(piece) or len({results[place] for place in places}) <= most:
            return False
        # A page that is read again and again is still one source.
        return len({(calls[place].server, calls[place].tool, arguments(place)) for place in places}) > most

    # A result that only repeats its own call's arguments is not where they came from.
    sources = {
        piece: [place for place in places if piece not in found_in(arguments(place))]
        for piece, places in holders.items()
        if not is_boilerplate(piece, places)
    }
    followed_sources = {
        piece: own for piece, places in sources.items() if (own := [place for place in places if place in followed])
    }

    def links_to(target: int) -> Iterator[FlowLink]:
        candidates, shared = sources if target in followed else followed_sources, defaultdict[int, set[Piece]](set)
        for piece in found_in(arguments(target)) if candidates else ():
            for source in candidates.get(piece, ()):
                if source < target and _end(calls[source]) <= calls[target].started_at:
                    shared[source].add(piece)
        for source in sorted(shared, reverse=True):
            if text := proof(arguments(target), shared[source]):
                yield FlowLink(calls[source].id, calls[target].id, text)

    links: list[FlowLink] = []
    for target in sorted(range(followed.start, len(calls)), key=lambda place: abs(place - centre)):
        for link in links_to(target):
            if len(links) == MOST_LINKS:
                return _in_order(links), True
            links.append(link)
    return _in_order(links), False


def _end(call: CallerCall) -> int:
    return call.started_at + (call.duration_us or 0)


def _in_order(links: list[FlowLink]) -> list[FlowLink]:
    return sorted(links, key=lambda link: (link.to_call, link.from_call))
