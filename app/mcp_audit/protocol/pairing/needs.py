"""What must be fetched from the database before a batch of events can be paired."""

from mcp_audit.protocol.events import (
    Joined,
    Noted,
    Opened,
)
from mcp_audit.protocol.pairing.channels import UNKNOWN_PEER
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.parsing import ParsedEvent, parse_event
from mcp_audit.protocol.pairing.resumption import resumes
from mcp_audit.protocol.pairing.sessions import Key, named_key


def unknown_session_keys(pairer: Pairer, events: list[ParsedEvent]) -> set[Key]:
    """The keys that pairing these events may look up, and that no session in memory has."""
    held = [parse_event(channel.run_id, channel.held[0]) for channel in pairer.state.holding.values()]
    keys = {parsed.session_key for parsed in (*events, *held)}
    if joins := [(parsed.run_id, event) for parsed in events if type(event := parsed.event) is Joined]:
        opened = {(each.run_id, event.channel): event for each in events if isinstance(event := each.event, Opened)}
        for run_id, join in joins:
            stream = opened.get((run_id, join.channel)) or pairer.state.channels.get((run_id, join.channel))
            keys.add(named_key(stream.peer if stream else UNKNOWN_PEER, join.session))
    return {key for key in keys if key and not pairer.sessions.find(key)}


def finished_session_ids(events: list[ParsedEvent]) -> set[str]:
    notes = (event for parsed in events if type(event := parsed.event) is Noted)
    return {note.session for note in notes if note.session and not note.peer}


def resumed_event_ids(pairer: Pairer, events: list[ParsedEvent]) -> dict[str, set[str]]:
    """For each stored session, the SSE ids that these events bring on its resumed streams."""
    found, resumed = dict[str, set[str]](), dict[tuple[int, int], str]()
    if not [body for parsed in events for _, _, body in parsed.pieces if body.event_id]:
        return found
    for parsed in events:
        event = parsed.event
        if isinstance(event, Opened):
            if parsed.session_key and resumes(event) and (session := pairer.sessions.find(parsed.session_key)):
                resumed[parsed.run_id, event.channel] = session.id
        elif event_ids := [clean(body.event_id) for _, _, body in parsed.pieces if body.event_id]:
            channel = pairer.state.channels.get(key := (parsed.run_id, event.channel))
            if session_id := channel.session_id if channel and channel.resumes else resumed.get(key):
                found.setdefault(session_id, set()).update(event_ids)
    return found
