"""Recorded calls, read back as what was asked, what was answered, and what the server asked in between."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

from msgspec import Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.protocol.difference import Number, dump, load
from mcp_audit.protocol.eras import MAY_ASK, META_PREFIX
from mcp_audit.record.search.time_zones import utc_offset
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import CallDetail, Frame, SessionDetail

Object = dict[str, Any]

VERSION_KEY: Final = META_PREFIX + "protocolVersion"
HANDSHAKES: Final = ("initialize", "server/discover")
QUESTIONS: Final = ("elicitation/create", "sampling/createMessage", "roots/list")
MOST_CALLS: Final = 50_000
MOST_BYTES: Final = 2**29

_INCIDENTAL: Final = ("_meta", "task", "requestState", "inputResponses")
_ZERO_FRACTION: Final = re.compile(r"\.0+$")


class RecordedQuestion(Struct):
    """What the server asked of the client, in either era."""

    method: str
    params: Object
    reply: Object | None
    """`{"result": …}` or `{"error": …}`; None if the record holds none."""


class RecordedCall(Struct):
    call: CallDetail
    request: Object | None
    """None if it was cut, erased or unreadable."""
    questions: list[RecordedQuestion]
    utc_offset: int | None = None
    """That of the machine that recorded it, in seconds. None stands for this machine's."""

    @property
    def name(self) -> str | None:
        return self.call.tool or self.call.subject

    @property
    def params(self) -> Object:
        return object_at(self.request, "params")

    @property
    def stateless(self) -> bool:
        return VERSION_KEY in object_at(self.params, "_meta")

    @property
    def is_operation(self) -> bool:
        """False for what only the transport, or the server, began."""
        call = self.call
        return call.direction == "c2s" and not call.method.startswith("HTTP ") and call.http_status not in (307, 308)

    def answer(self) -> Object | None:
        """`{"result": …}` or `{"error": …}` after all rounds and polls; None if the record holds none."""
        for frame in reversed(self.call.frames):
            if frame.direction != self.call.direction and (found := _final(frame, self.call.method)):
                return found
        return None


def object_at(value: Any, *keys: str) -> Object:
    """The object at a path, or an empty one: peers may send anything."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def message_of(frame: Frame) -> Object | None:
    with suppress(ValueError):
        if not frame.truncated and isinstance(message := load(frame.as_sent()), dict):
            return message
    return None


def reply_in(holder: Object) -> Object | None:
    return next(({key: holder[key]} for key in ("error", "result") if holder.get(key) is not None), None)


def final_answer(response: Object) -> Object | None:
    """`{"result": …}` or `{"error": …}`. The last poll of a task has the answer inside its result."""
    result = object_at(response, "result")
    return ("taskId" in result and reply_in(result)) or reply_in(response)


def significant_params(params: Object) -> Object:
    """The parameters that say what is asked for."""
    return {key: value for key, value in params.items() if key not in _INCIDENTAL and value not in (None, {})}


def key_of(method: str, params: Object) -> str:
    """Equal for the same request from any client: JavaScript has no way to send `1.0`."""
    return dump([method, load(dump(significant_params(params)), number=_by_value)], sort=True)


async def read_session(record: Queries, session: SessionDetail) -> list[RecordedCall]:
    """Oldest first, the server's own requests included."""
    if session.transport == "trail":
        raise AuditError(f"{session.id} is an agent's trail and holds no MCP traffic. See: mcp-audit trails")
    if session.calls > MOST_CALLS:
        raise AuditError(f"{session.id} has {session.calls:,} calls; the limit is {MOST_CALLS:,}. Take a shorter one.")
    return await _with_zone(record, session, _with_questions(await _read(record, f"session:{session.id}")))


async def read_call(record: Queries, call: CallDetail) -> list[RecordedCall]:
    """The call, and then its session's handshakes and questions."""
    around = await _read(record, f"session:{call.session_id} method:{','.join(HANDSHAKES + QUESTIONS)}")
    calls = _with_questions([recorded(call), *(other for other in around if other.call.id != call.id)])
    return await _with_zone(record, await record.session(call.session_id), calls)


def recorded(call: CallDetail) -> RecordedCall:
    first = next((frame for frame in call.frames if frame.kind == "req"), None)
    return RecordedCall(call, message_of(first) if first else None, list(_rounds(call)))


def as_question(asked: RecordedCall) -> RecordedQuestion:
    return RecordedQuestion(asked.call.method, asked.params, asked.answer())


async def _read(record: Queries, query: str) -> list[RecordedCall]:
    found, size = list[RecordedCall](), 0
    async for batch in record.all_call_details(query):
        size += sum(call.request_bytes + call.response_bytes for call in batch)
        if size > MOST_BYTES:
            raise AuditError(f"The session holds more than {MOST_BYTES >> 20} MiB. Take a shorter one, or one call.")
        found += (recorded(call) for call in batch if call.frames)
    return found


async def _with_zone(record: Queries, session: SessionDetail, calls: list[RecordedCall]) -> list[RecordedCall]:
    offset = await record.database.read(utc_offset, session) if session.imported else None
    for each in calls:
        each.utc_offset = offset
    return calls


def _with_questions(calls: list[RecordedCall]) -> list[RecordedCall]:
    """On a shared channel nothing ties a question to its call, so it goes to those that were open throughout."""
    asked = [each for each in calls if each.call.direction == "s2c" and each.call.method in QUESTIONS]
    asked.sort(key=lambda each: each.call.frames[0].id)
    starts = [each.call.frames[0].id for each in asked]
    taken = set[int]()
    askers = [each for each in calls if each.call.method in MAY_ASK and each.call.frames]
    # Servers ask in the order in which they were called, so each open call gets one question before any gets two.
    for greedy in (False, True):
        for each in askers:
            first, last = each.call.frames[0].id, each.call.frames[-1].id
            for other in asked[bisect_left(starts, first) : bisect_left(starts, last)]:
                if other.call.id not in taken and other.call.parent_id in (None, each.call.id):
                    taken.add(other.call.id)
                    each.questions.append(as_question(other))
                    if not greedy:
                        break
    return calls


def _rounds(call: CallDetail) -> Iterator[RecordedQuestion]:
    open_questions: Object = {}
    for frame in call.frames if len(call.frames) > 2 else ():
        message = message_of(frame)
        for key, response in object_at(message, "params", "inputResponses").items():
            if question := object_at(open_questions.pop(key, None)):
                yield RecordedQuestion(str(question.get("method")), object_at(question, "params"), {"result": response})
        open_questions |= object_at(message, "result", "inputRequests") | object_at(message, "params", "inputRequests")


def _final(frame: Frame, method: str) -> Object | None:
    if frame.kind not in ("resp", "notif") or (message := message_of(frame)) is None:
        return None
    result = object_at(message, "result")
    if frame.kind == "notif":
        return reply_in(object_at(message, "params")) if frame.method == "notifications/tasks" else None
    if frame.method not in (method, "tasks/result", None) or result.get("resultType") == "task":
        return reply_in(result)
    deferred = result.get("resultType") == "input_required" or "taskId" in object_at(result, "task")
    return None if deferred else reply_in(message)


def _by_value(text: str) -> Number:
    return Number(_ZERO_FRACTION.sub("", text))
