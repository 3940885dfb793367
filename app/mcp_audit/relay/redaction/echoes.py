"""Hides a secret that a client sent where the server repeats it, as in `Invalid key: …`, with no name beside it."""

import json
import re
from collections.abc import Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.protocol.events import Body, Event, Kinds, Opened, Passed, Replaced, Replied

MOST_REMEMBERED: Final = 8
"""Of one client's secrets. Each costs a search of every answer."""

# A client chooses its secrets, and must not be able to hide a word, a number, a date or a part of the protocol.
_UNLIKE_OTHER_TEXT: Final = re.compile(
    rb"""(?x) (?!.*modelcontextproto) (?=.*[bcdg-kmo-qv-zA-DF-Z])  # A letter that JSON has only in strings.
    (?: (?=.*[0-9]) [ -~\x80-\xff]{8,4096}
      | (?=(?:[^A-Z]*+[A-Z]){4}) [!-~\x80-\xff]{12,4096}
      | (?=.*[-!#$%&*@]) [!-~\x80-\xff]{16,4096}
      | [A-Za-z]{20,4096} )"""
).fullmatch
_BEFORE_AN_ECHO: Final = re.compile(rb'(?<![0-9A-Za-z\\])(?<!"id":")(?<!"id": ")|(?<=\\[nrt])|(?<=\\u00[23][0-9a-f])')


class Secret(Struct, frozen=True, gc=False):
    spellings: tuple[bytes, ...]
    """As it stands in a JSON string."""
    plain: bytes
    fingerprint: str
    kind: str

    @staticmethod
    def of(value: bytes, fingerprint: str, kind: str) -> "Secret | None":
        """None if other text could be mistaken for it."""
        if kind in ("omitted", "custom") or not _UNLIKE_OTHER_TEXT(value):
            return None
        if value.isalnum():
            return Secret((value,), value, fingerprint, kind)
        text = value.decode(errors="replace")
        escaped = [json.dumps(text, ensure_ascii=only_ascii)[1:-1].encode() for only_ascii in (False, True)]
        spellings = dict.fromkeys([*escaped, *(each.replace(b"/", b"\\/") for each in escaped)])
        return Secret(tuple(spellings), value, fingerprint, kind)


class Echoes(dict[str, Secret]):
    """The secrets that one client sent last, by fingerprint."""

    _spellings: tuple[bytes, ...] = ()

    def follow(self, event: Event, known: Mapping[str, Secret]) -> Event:
        """Learn from what the client sent, or give what the server sent without the echoes."""
        if type(event) is Opened:
            self.learn(event.body.secrets + event.secrets if event.body else event.secrets, known)
        elif type(event) is Passed and event.direction == "c2s":
            for body in event.bodies:
                self.learn(body.secrets, known)
        elif not self:
            pass
        elif type(event) is Replied:
            text = b"".join([event.head, *[body.data for body in event.bodies]])
            if max(map(text.find, self._spellings), default=0) < 0:
                return event
            (head, kinds), bodies = self._hide(event.head, is_json=False), list(map(self._in_body, event.bodies))
            if kinds or bodies != event.bodies:
                return replace(event, head=head, secrets=event.secrets + kinds, bodies=bodies)
        elif type(event) is Passed:
            return replace(event, bodies=list(map(self._in_body, event.bodies)))
        elif type(event) is Replaced and event.direction == "s2c":
            return replace(event, body=self._in_body(event.body))
        return event

    def learn(self, kinds: Kinds, known: Mapping[str, Secret]) -> None:
        has_new = False
        for fingerprint, _ in kinds:
            if secret := self.pop(fingerprint, None):
                self[fingerprint] = secret
            elif secret := known.get(fingerprint):
                self[fingerprint], has_new = secret, True
        if has_new:
            while len(self) > MOST_REMEMBERED:
                del self[next(iter(self))]
            self._spellings = tuple({text for each in tuple(self.values()) for text in (each.plain, *each.spellings)})

    def _in_body(self, body: Body) -> Body:
        data, kinds = self._hide(body.data, is_json=body.kind is None)
        # Other clients share the baseline that is made from a list of tools.
        if not kinds or b'"inputSchema"' in data:
            return body
        return replace(body, data=data, redacted=True, secrets=body.secrets + kinds)

    def _hide(self, data: bytes, is_json: bool) -> tuple[bytes, Kinds]:
        kinds = Kinds()
        for secret in tuple(self.values()):  # Another thread may learn one meanwhile.
            for spelling in secret.spellings if is_json else (*secret.spellings, secret.plain):
                if data.find(spelling) >= 0 and (hidden := _with_marker(data, spelling, secret.fingerprint)) != data:
                    data, kinds = hidden, (*kinds, (secret.fingerprint, secret.kind))
        return data, kinds


def _with_marker(data: bytes, spelling: bytes, fingerprint: str) -> bytes:
    marker = b"[redacted:%b]" % fingerprint.encode()
    pieces, position = list[bytes](), 0
    while (start := data.find(spelling, position)) >= 0:
        is_echo = _BEFORE_AN_ECHO.match(data, start) and not data.endswith(b"[redacted:", 0, start)
        pieces += data[position:start], marker if is_echo else spelling
        position = start + len(spelling)
    return b"".join([*pieces, data[position:]])
