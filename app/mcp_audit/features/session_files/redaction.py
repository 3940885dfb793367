"""Redacts what a file holds as live traffic is redacted. Nothing that a file says of itself is taken on trust."""

from msgspec.structs import replace

from mcp_audit.base.settings import Settings
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.protocol.events import Body, Closed, Event, Noted, Opened, Passed, Peer, Replaced, Replied
from mcp_audit.protocol.headers import split_head
from mcp_audit.relay.journal.bodies import make_body
from mcp_audit.relay.redaction.known import known_secrets
from mcp_audit.relay.redaction.redactor import Redactor


def redacted(settings: Settings, captures: list[Capture]) -> list[Capture]:
    known = {secret for each in captures for secret in known_secrets(each.peer.command or (), {}, settings)}
    redactor = Redactor(settings, known)
    return [
        replace(each, peer=_peer(redactor, each.peer), events=[_event(redactor, event) for event in each.events])
        for each in captures
    ]


def _peer(redactor: Redactor, peer: Peer) -> Peer:
    texts = {name: getattr(peer, name) for name in ("server", "caller", "target", "filter")}
    changed = {name: redactor.text(text) for name, text in texts.items() if text}
    return replace(peer, command=peer.command and redactor.command(peer.command), **changed)


def _event(redactor: Redactor, event: Event) -> Event:
    if isinstance(event, Opened):
        body = event.body and _body(redactor, event.body)
        head = event.head and _head(redactor, event.head, bool(body and (body.redacted or body.truncated)))
        return replace(event, head=head, body=body, secrets=redactor.kinds(head))
    if isinstance(event, Replied):
        head, bodies = _head(redactor, event.head, False), [_body(redactor, each) for each in event.bodies]
        return replace(event, head=head, bodies=bodies, secrets=redactor.kinds(head))
    if isinstance(event, Passed):
        return replace(event, bodies=[_body(redactor, each) for each in event.bodies])
    if isinstance(event, Replaced):
        return replace(event, body=_body(redactor, event.body), step=redactor.text(event.step))
    if isinstance(event, Noted):
        return replace(event, body=_body(redactor, event.body))
    if isinstance(event, Closed) and event.detail:
        return replace(event, detail=redactor.text(event.detail))
    return event


def _body(redactor: Redactor, body: Body) -> Body:
    new = make_body(redactor, body.data, None, body.event_id, body.kind)
    return replace(
        new,
        size=body.size,
        redacted=new.redacted or body.redacted,
        truncated=new.truncated or body.truncated,
        outline=new.outline or redactor.payload(body.outline),
    )


def _head(redactor: Redactor, head: bytes, hide_mirrors: bool) -> bytes:
    start, headers = split_head(head.decode())
    fields = [(redactor.payload(name.encode()), value.encode()) for name, value in headers]
    if hide_mirrors and all(
        value.startswith(b"[redacted:") for name, value in fields if name.startswith(b"mcp-param-")
    ):
        hide_mirrors = False  # They are hidden already.
    return redactor.head(start.encode(), fields, hide_mirrors=hide_mirrors)
