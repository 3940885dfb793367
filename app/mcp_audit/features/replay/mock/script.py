"""A session's calls, indexed by method and parameters for the mock server."""

import difflib
import heapq
from collections import defaultdict
from typing import Final

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.mock.foreign_secrets import ForeignSecrets
from mcp_audit.features.replay.overrides import strings
from mcp_audit.features.replay.recording import (
    HANDSHAKES,
    Object,
    RecordedCall,
    key_of,
    object_at,
    read_session,
    significant_params,
)
from mcp_audit.protocol.constants import ANSWERED
from mcp_audit.protocol.difference import compare, dump, load
from mcp_audit.record.search.key_checks import SessionKeys
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import SessionDetail
from mcp_audit.relay.redaction.redactor import MARKER, Redactor

_MOST_COMPARED: Final = 500
_LONGEST_HINT: Final = 400


async def read(record: Queries, session_id: str) -> "Script":
    session = await record.session(session_id)
    same_key = await record.database.read(SessionKeys(record.settings).is_own, session.id)
    script = Script(session, await read_session(record, session), Redactor(record.settings), same_key)
    if not script.calls:
        raise AuditError(f"{session.id} holds no request that can be read. Its payloads may have been erased.")
    return script


class Script:
    def __init__(self, session: SessionDetail, calls: list[RecordedCall], redactor: Redactor, same_key: bool) -> None:
        """`same_key` says that the redactor's key made the session's fingerprints."""
        self.session, self._redactor, self.same_key = session, redactor, same_key
        self.calls = [each for each in calls if each.is_operation and each.request]
        self._by_key = defaultdict[str, list[RecordedCall]](list)
        self._markers = set[str]()
        for each in self.calls:
            key = key_of(each.call.method, each.params)
            self._by_key[key].append(each)
            self._markers.update(MARKER.findall(key + dump([question.reply for question in each.questions])))
        marked = ((key, load(key)) for key in self._by_key if not same_key and MARKER.search(key))
        # Arguments that `omit` left out whole would match any.
        self._with_markers = [(key, asked) for key, asked in marked if not isinstance(asked[1].get("arguments"), str)]
        self.stateless = any(each.stateless and each.call.status == "ok" for each in self.calls)

    def redacted(self, params: Object) -> Object:
        """Live parameters as the record would hold them, so that a secret matches its marker."""
        if not self._markers:
            return params
        hidden = object_at(load(self._redactor.text(dump({"params": params}))), "params")
        # The recorder also knew secrets by their value alone, from its settings or the server's environment.
        for _, container, key in strings(hidden):
            marker = f"[redacted:{self._redactor.fingerprint(container[key].encode(errors='replace'))}]"
            container[key] = marker if marker in self._markers else container[key]
        return hidden

    def find(self, method: str, params: Object, secrets: ForeignSecrets) -> list[RecordedCall]:
        """The calls that asked for the same, oldest first."""
        found = self._by_key.get(key_of(method, params)) or self._by_key.get(key_of(method, self.redacted(params)), [])
        if not found and self._with_markers:
            live = load(key_of(method, params))
            found = next((self._by_key[key] for key, asked in self._with_markers if secrets.match(asked, live)), [])
        # Skip attempts that ended in a 401 or a dropped connection, if the client's retry was answered.
        return [each for each in found if each.call.status in ANSWERED] or found

    def greeting(self) -> Object:
        """The recorded answer to either handshake, if there is one."""
        handshakes = (each for each in self.calls if each.call.method in HANDSHAKES and each.call.status == "ok")
        return next((object_at(each.answer(), "result") for each in handshakes), {})

    def nearest(self, method: str, params: Object) -> str:
        """Says that a call is not recorded, and which one comes nearest."""
        asked = significant_params(object_at(load(self._redactor.text(dump({"params": params}))), "params"))
        titles = defaultdict[str, list[RecordedCall]](list)
        for first, *_ in self._by_key.values():
            titles[_title(first.call.method, first.params)].append(first)
        title = _title(method, asked)
        same_method = [each for each in titles if each.partition(" ")[0] == method] or list(titles)
        closest = title if title in titles else difflib.get_close_matches(title, same_method[:_MOST_COMPARED], 1, 0)[0]
        likely = heapq.nsmallest(_MOST_COMPARED, titles[closest], lambda each: _differing_arguments(each.params, asked))
        rated = ((compare(significant_params(each.params), asked), each) for each in likely)
        changes, best = min(rated, key=lambda found: len(found[0]))
        places = ", ".join(change.path for change in changes[:5]) if best.call.method == method else "its method"
        arguments = dump(best.params.get("arguments") or {})[:_LONGEST_HINT]
        return (
            f"Session {self.session.id} holds no such {title}. The nearest recorded is call {best.call.id}: "
            f"{closest} {arguments}, which differs in {places}."
        )


def _differing_arguments(recorded: Object, asked: Object) -> int:
    """How many arguments differ: a quick measure, to pick those worth comparing in depth."""
    old, new = object_at(recorded, "arguments"), object_at(asked, "arguments")
    return sum(old.get(name) != new.get(name) for name in old | new)


def _title(method: str, params: Object) -> str:
    return f"{method[:100]} {str(params.get('name') or params.get('uri') or '')[:200]}".strip()
