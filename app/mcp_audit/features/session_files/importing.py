"""Takes files into the user's record: all of them or none, and each session once."""

import os
from collections import defaultdict
from typing import TYPE_CHECKING, Literal

from filelock import AsyncFileLock
from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.base.users import local_user
from mcp_audit.features.session_files import duplicates, journal
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.features.session_files.duplicates import Contents, Key, StoredSessions
from mcp_audit.features.session_files.redaction import redacted
from mcp_audit.protocol.events import Noted
from mcp_audit.protocol.rows import IMPORTED
from mcp_audit.record.retention.pruning import delete_session
from mcp_audit.relay.redaction.redactor import Redactor

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord


class Imported(Struct):
    """What became of one session of a file."""

    file: str
    server: str
    outcome: Literal["imported", "replaced", "skipped"]
    """`replaced` if it took the place of a shorter copy, and `skipped` if the record had all of it."""
    sessions: list[str]
    """Where the record holds it."""
    incomplete: bool
    """The file's recorder lost frames."""


class _Candidate(Struct, eq=False):
    capture: Capture
    contents: Contents
    outcome: Literal["imported", "replaced", "skipped"] = "imported"

    def report(self, sessions: list[str]) -> Imported:
        return Imported(self.capture.source, self.contents.server, self.outcome, sessions, self.capture.incomplete)

    def is_from_same_export(self, other: "_Candidate") -> bool:
        """Whether one recorder wrote both into one file, which makes them two sessions."""
        return (self.capture.source, self.capture.part) == (other.capture.source, other.capture.part)


async def import_captures(record: "OpenRecord", captures: list[Capture]) -> list[Imported]:
    for each in captures:
        # It would stay at the top of every list, and beyond the reach of retention.
        if max(event.at for event in each.events) > times.now() + times.DAY:
            raise AuditError(f"Nothing was imported: {each.source} holds times that lie in the future.")
    captures = redacted(record.settings, captures)
    candidates = [_Candidate(_marked(each), duplicates.of_capture(each)) for each in captures]
    _skip_repeats(candidates)
    stored, shorter = StoredSessions(record), list[str]()
    async with AsyncFileLock(state.journal_note(record.settings, "import"), mode=0o600):
        await record.wait_until_indexed()  # Another import may have come first.
        for candidate in candidates:
            if candidate.outcome != "skipped":
                shorter += await _compare(record, candidate, await stored.copies_of(candidate.contents))
        if new := [each.capture for each in candidates if each.outcome != "skipped"]:
            journal.append(record.settings, new, IMPORTED, [_import_note(record.settings, new)])
            await record.wait_until_indexed()
        for session_id in dict.fromkeys(shorter):
            await delete_session(record, session_id)
        return [each.report(list(await stored.copies_of(each.contents))) for each in candidates]


def _import_note(settings: Settings, captures: list[Capture]) -> Noted:
    names = dict.fromkeys(os.path.basename(each.source) for each in captures)
    return journal.note("recorder/import", {"files": list(map(Redactor(settings).text, names)), "by": local_user()})


def _marked(capture: Capture) -> Capture:
    """Every list of calls or frames shows the caller, so the mark there keeps a file from speaking for a real one."""
    claimed = (capture.peer.caller or "").removeprefix(IMPORTED + ":")
    caller = f"{IMPORTED}:{claimed}" if claimed not in ("", IMPORTED) else IMPORTED
    return replace(capture, peer=replace(capture.peer, caller=caller))


def _skip_repeats(candidates: list[_Candidate]) -> None:
    """Of the copies of one session among the files, only the longest is taken."""
    taken = defaultdict[object, list[_Candidate]](list)
    for each in sorted(candidates, key=lambda each: (-len(each.contents.requests()), -len(each.contents.messages))):
        requests = each.contents.requests()
        others = {other for key in requests for other in taken.get(key, ())}
        if same := [other.contents for other in others if not other.contents.contradicts(each.contents)]:
            if not requests <= _requests(same):
                raise _overlap(each, "another of the files")
            each.outcome = "skipped"
            continue
        for other in others:
            if not each.is_from_same_export(other) and each.contents.shares_most_requests(other.contents):
                raise _edited(each, f"a session in {other.capture.source}", "Import only one of them.")
        for key in requests:
            taken[key].append(each)


async def _compare(record: "OpenRecord", candidate: _Candidate, stored: dict[str, Contents]) -> list[str]:
    """Sets the outcome by the copies that the record holds, and gives the ids of those that are to be replaced."""
    if not stored:
        return []
    for name, each in stored.items():
        if each.contradicts(candidate.contents):
            raise _edited(candidate, name, f"To replace that session, first run: mcp-audit prune --session {name}")
    known, offered = _requests(list(stored.values())), candidate.contents.requests()
    has_more_messages = len(candidate.contents.messages) > sum(len(each.messages) for each in stored.values())
    are_imported = all([(await record.session(name)).imported for name in stored])
    if offered < known or (offered == known and not (has_more_messages and are_imported)):
        candidate.outcome = "skipped"
        return []
    if not (known <= offered and are_imported):
        raise _overlap(candidate, ", ".join(stored))
    candidate.outcome = "replaced"
    return list(stored)


def _requests(sessions: list[Contents]) -> set[Key]:
    return {key for each in sessions for key in each.requests()}


def _edited(candidate: _Candidate, other: str, remedy: str) -> AuditError:
    return AuditError(
        f"Nothing was imported: {candidate.capture.source} is a copy of {other} with other contents, and its calls "
        f"would count twice. {remedy}"
    )


def _overlap(candidate: _Candidate, other: str) -> AuditError:
    return AuditError(
        f"Nothing was imported: {candidate.capture.source} shares some of its calls with {other}, and they would "
        "count twice. To look at the file without importing it, run: mcp-audit view FILE"
    )
