"""Redacts what a file holds as live traffic is redacted. Nothing that a file says of itself is taken on trust."""

from msgspec.structs import replace

from mcp_audit.base.settings import Settings
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.protocol.events import Body, Closed, Event, Kinds, Noted, Opened, Passed, Peer, Replaced, Replied
from mcp_audit.protocol.headers import split_head
from mcp_audit.record.retention.stored_text import StoredTextRedactor
from mcp_audit.relay.journal.bodies import make_body
from mcp_audit.relay.redaction.echoes import Echoes
from mcp_audit.relay.redaction.known import known_secrets
from mcp_audit.relay.redaction.redactor import Redactor


def redacted(settings: Settings, captures: list[Capture]) -> list[Capture]:
    known = {secret for each in captures for secret in known_secrets(each.peer.command or (), {}, settings)}
    redactor = _EventRedactor(settings, known)
    return [replace(each, peer=redactor.peer(each.peer), events=redactor.events(each.events)) for each in captures]


class _EventRedactor:
    def __init__(self, settings: Settings, known: set[str]) -> None:
        self._live, self._stored = Redactor(settings, known), StoredTextRedactor(settings, known)

    def peer(self, peer: Peer) -> Peer:
        texts = {name: getattr(peer, name) for name in ("server", "caller", "target", "filter")}
        changed = {name: self._stored.text(text) for name, text in texts.items() if text}
        return replace(peer, command=peer.command and self._stored.command(peer.command), **changed)

    def events(self, events: list[Event]) -> list[Event]:
        echoes = Echoes()
        return [echoes.follow(self._event(event), self._live.recent) for event in events]

    def _event(self, event: Event) -> Event:
        """The peer in an event is left for the journal to replace."""
        if isinstance(event, Opened):
            body = event.body and self._body(event.body)
            head = event.head and self._head(event.head, hide_mirrors=bool(body and body.secrets))
            return replace(event, head=head, body=body, secrets=self._live.kinds(head))
        if isinstance(event, Replied):
            head = self._head(event.head, hide_mirrors=False)
            return replace(event, head=head, bodies=list(map(self._body, event.bodies)), secrets=self._live.kinds(head))
        if isinstance(event, Passed):
            return replace(event, bodies=list(map(self._body, event.bodies)))
        if isinstance(event, Replaced):
            return replace(event, body=self._body(event.body), step=self._live.text(event.step))
        if isinstance(event, Noted):
            return replace(event, body=self._body(event.body))
        if isinstance(event, Closed) and event.detail:
            return replace(event, detail=self._live.text(event.detail))
        return event

    def _body(self, body: Body) -> Body:
        data, kinds = body.data, Kinds()
        if was_redacted := b"[redacted:" in data:  # Version 0.1.0 left a part of some secrets beside their markers.
            data, kinds = self._stored.payload(data)
        new = make_body(self._live, data, None, body.event_id, body.kind)
        return replace(
            new,
            size=body.size,
            redacted=new.redacted or body.redacted or was_redacted,
            truncated=new.truncated or body.truncated,
            outline=new.outline or self._live.payload(body.outline),
            secrets=new.secrets + kinds,
        )

    def _head(self, head: bytes, hide_mirrors: bool) -> bytes:
        start, headers = split_head(head.decode())
        fields = [(self._live.payload(name.encode()), value.encode()) for name, value in headers]
        return self._live.head(start.encode(), fields, hide_mirrors=hide_mirrors)
