"""Writes a replay's new results into the session file that it came from. Every other line keeps its bytes."""

import json
import os
import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from stat import S_IMODE

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.files import replacing
from mcp_audit.base.settings import Settings
from mcp_audit.features.replay.planning import Ready
from mcp_audit.features.replay.recording import Object, RecordedCall, message_of, object_at, reply_in
from mcp_audit.features.replay.running import Replayed
from mcp_audit.features.replay.views import Pair
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.jsontext import UNREADABLE, is_json
from mcp_audit.record.store.views import Frame
from mcp_audit.relay.redaction.redactor import MARKER, Redactor


class _Line(Struct):
    at: datetime
    kind: str
    direction: str | None
    session_id: str | None
    call_id: int | None = None
    rpc_id: int | float | str | None = None


class SessionFile:
    """Read before the replay, so that a file which cannot take results is refused before anything is sent."""

    def __init__(self, name: str) -> None:
        self._path = Path(name)
        if not self._path.is_file():
            raise AuditError("--accept writes into a session file. Make one with: mcp-audit export session:ID -o FILE")
        self._as_read = self._read()
        self._encoding = json.detect_encoding(self._as_read)
        self._texts = self._as_read.decode(self._encoding).encode().splitlines(keepends=True)
        try:
            numbered = ((number, text.removeprefix(b"\xef\xbb\xbf")) for number, text in enumerate(self._texts))
            self._lines = {number: msgspec.json.decode(text, type=_Line) for number, text in numbered if text.strip()}
        except UNREADABLE:
            raise AuditError(f"--accept writes only our own jsonl. Import {name}, and export its session.") from None
        self._by_time, self._by_call = defaultdict[datetime, list[int]](list), defaultdict[object, list[int]](list)
        for number, line in self._lines.items():
            self._by_time[line.at].append(number)
            self._by_call[line.session_id, line.call_id].append(number)

    def accept(self, settings: Settings, ready: Ready, replayed: Replayed) -> tuple[int, int]:
        """How many differing calls got their new result, and how many could not."""
        redactor = Redactor(replace(settings, redact=replace(settings.redact, enabled=True)), ready.secrets)
        differing = [each for each in zip(replayed.outcome.calls, replayed.calls, strict=True) if each[0].differs]
        markers, accepted = self._markers(), 0
        for found, (before, after) in differing:
            if after and _can_be_accepted(found):
                answer = replayed.comparison.masks.as_in_first_run(before, after, found.masked)
                self._set_answer(before, answer, after.call.status, redactor)
                accepted += 1
        if not ready.same_key and self._markers() - markers:
            self._forget_key()
        if accepted:
            self._write()
        return accepted, len(differing) - accepted

    def _set_answer(self, call: RecordedCall, answer: Object, status: str, redactor: Redactor) -> None:
        frame, message = _with_answer(call, answer)
        number = self._line_of(frame)
        payload = redactor.text(dump(message))
        written = Raw(payload) if is_json(payload.encode()) else payload  # A message with NaN is kept as a string.
        has_markers = MARKER.search(payload) is not None
        self._edit(number, payload=written, size=len(payload.encode()), redacted=has_markers)
        line, old_status = self._lines[number], re.compile(rb'("status":\s*)"%b"' % call.call.status.encode())
        for other in self._by_call[line.session_id, line.call_id]:
            self._texts[other] = old_status.sub(rb'\1"%b"' % status.encode(), self._texts[other], count=1)

    def _line_of(self, frame: Frame) -> int:
        wanted = frame.kind, frame.direction, json.loads(bytes(frame.rpc_id))
        lines = ((number, self._lines[number]) for number in self._by_time[frame.at])
        found = [number for number, line in lines if (line.kind, line.direction, line.rpc_id) == wanted]
        if len(found) != 1:
            raise AuditError(f"Nothing was accepted: {self._path} has no single answer at {frame.at.isoformat()}.")
        return found[0]

    def _edit(self, number: int, **members: object) -> None:
        text = self._texts[number]
        start, end = text.index(b"{"), text.rindex(b"}") + 1
        edited = msgspec.json.encode(msgspec.json.decode(text[start:end], type=dict[str, Raw]) | members)
        self._texts[number] = text[:start] + edited + text[end:]

    def _markers(self) -> set[str]:
        return set(MARKER.findall(b"".join(self._texts).decode()))

    def _forget_key(self) -> None:
        """The file now has fingerprints of two keys, so it may claim neither."""
        for number, text in enumerate(self._texts):
            if b'"fingerprint_check"' in text:
                header = object_at(json.loads(text), "session")
                if header.pop("fingerprint_check", None):
                    self._edit(number, session=header)

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError as error:
            raise AuditError(f"Could not read {self._path}: {error.strerror}.") from None

    def _write(self) -> None:
        if self._read() != self._as_read:
            raise AuditError(f"Nothing was accepted: {self._path} changed during the replay.")
        mode = S_IMODE(self._path.stat().st_mode)
        with replacing(self._path) as file:
            file.write(b"".join(self._texts).decode().encode(self._encoding))
            os.chmod(file.name, mode)


def _can_be_accepted(found: Pair) -> bool:
    """Both runs must have a whole result. A crash, a timeout or a question that went missing is none."""
    has_results = bool(found.changes) and set(found.differs) <= {"status", "result"}
    return has_results and not _may_reveal_a_secret(found)


def _may_reveal_a_secret(found: Pair) -> bool:
    """Text in a marker's place may be a secret that only the recording's settings or environment knew of."""
    texts = ((each.before or "", each.after) for each in found.changes)
    return any(after and len(MARKER.findall(after)) < len(MARKER.findall(before)) for before, after in texts)


def _with_answer(call: RecordedCall, answer: Object) -> tuple[Frame, Object]:
    """The frame that has the call's answer, and its message with this answer instead."""
    old = call.answer()
    # The next page is asked for with the recorded cursor.
    if "nextCursor" in object_at(answer, "result") and (cursor := object_at(old, "result").get("nextCursor")):
        answer["result"]["nextCursor"] = cursor
    for frame in reversed(call.call.frames):
        message = (frame.direction == "s2c" and message_of(frame)) or {}
        for holder in (message, object_at(message, "result"), object_at(message, "params")):  # A task wraps its answer.
            if old and reply_in(holder) == old:
                for key in old.keys() - answer.keys():
                    del holder[key]
                holder |= answer
                return frame, message
    raise AssertionError("A call with changes has an answer.")
