"""Answers one client from a script, under the ids and tokens of its live requests."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import Any, Final

from mcp_audit.base.text import printable
from mcp_audit.features.replay.mock import defaults
from mcp_audit.features.replay.mock.foreign_secrets import ForeignSecrets
from mcp_audit.features.replay.mock.script import Script
from mcp_audit.features.replay.recording import (
    VERSION_KEY,
    Object,
    RecordedCall,
    RecordedQuestion,
    message_of,
    object_at,
    reply_in,
)
from mcp_audit.protocol.constants import STATELESS_VERSION
from mcp_audit.protocol.difference import dump
from mcp_audit.protocol.eras import META_PREFIX

log = logging.getLogger("mcp_audit")

Send = Callable[[Object], Awaitable[None]]

_INVALID_PARAMS: Final = -32602
_CACHED: Final = ("tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read")
_MOST_OPEN: Final = 1000


class _UnrecordedError(Exception):
    def __init__(self, message: str, code: int = _INVALID_PARAMS) -> None:
        super().__init__(message)
        self.code = code


class _LiveCall:
    """The recorded calls that a live call may repeat. Each of the client's answers narrows them down."""

    def __init__(self, candidates: list[RecordedCall]) -> None:
        self.candidates, self._asked = candidates, 0

    def question(self) -> RecordedQuestion | None:
        return self._question_of(self.candidates[0])

    def narrow(self, reply: Object, hidden: Object, foreign: ForeignSecrets | None) -> None:
        question = self.question()
        assert question
        wanted = {dump(reply, sort=True), dump(hidden, sort=True)}
        alike = [each for each in self.candidates if (own := self._question_of(each)) and _reply_text(own) in wanted]
        if not alike and foreign:
            replies = ((each, self._question_of(each)) for each in self.candidates)
            alike = [each for each, own in replies if own and foreign.match(own.reply, reply)]
        # A model's answer may differ from the recorded one. A person's may not: a refusal must not get the result.
        if not alike and question.method == "elicitation/create":
            call_id = self.candidates[0].call.id
            raise _UnrecordedError(
                f"No recorded call got this answer. The nearest, call {call_id}, got {_reply_text(question)}."
            )
        self.candidates, self._asked = alike or self.candidates, self._asked + 1

    def _question_of(self, each: RecordedCall) -> RecordedQuestion | None:
        questions = [question for question in each.questions if question.method != "roots/list"]
        return questions[self._asked] if self._asked < len(questions) else None


class Player:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._times_answered, self._secrets = Counter[int](), ForeignSecrets()
        self._open: dict[str, Any] = {}
        """Calls that wait for a further round, and the answers of tasks, by the handles that the client got."""
        self._asking: dict[str, asyncio.Future[Object]] = {}

    async def receive(self, message: Object, send: Send) -> None:
        """Returns once a request has its answer."""
        if "method" not in message:
            if (waiting := self._asking.get(str(message.get("id")))) and not waiting.done():
                waiting.set_result(reply_in(message) or {})
        elif "id" in message:
            await send({"jsonrpc": "2.0", "id": message["id"], **await self._reply(message, send)})

    async def _reply(self, request: Object, send: Send) -> Object:
        method, params = str(request["method"]), object_at(request, "params")
        if method.startswith("tasks/") and isinstance(self._open.get(task_id := str(params.get("taskId"))), dict):
            return self._result_of(task_id) if method == "tasks/result" else {"result": self._task(task_id)}
        try:
            reply = await self._answer(request, method, params, send)
        except _UnrecordedError as error:
            log.warning("%s", printable(str(error)))
            return {"error": {"code": error.code, "message": f"mcp-audit mock: {error}"}}
        result = object_at(reply, "result")
        object_at(result, "_meta").pop(META_PREFIX + "related-task", None)
        if _is_stateless(params):
            if result.setdefault("resultType", "complete") == "complete" and method in (*_CACHED, "server/discover"):
                result |= {"ttlMs": 0, "cacheScope": "private"} | result
        elif "task" in params:
            return {"result": {"task": self._task(self._keep(reply))}}
        elif self._script.stateless:
            for key in ("resultType", "ttlMs", "cacheScope"):
                result.pop(key, None)
        return reply

    async def _answer(self, request: Object, method: str, params: Object, send: Send) -> Object:
        if method in ("initialize", "server/discover"):
            self._times_answered, self._secrets = Counter(), ForeignSecrets()
            return defaults.greeting(self._script, method, params)
        if method == "subscriptions/listen":
            meta = {META_PREFIX + "subscriptionId": request["id"]}
            await send(_notification("notifications/subscriptions/acknowledged", {"_meta": meta, "notifications": {}}))
            await asyncio.Future()
        if found := self._script.find(method, params, self._secrets):
            return await self._play(found, params, send)
        if (default := defaults.unrecorded(self._script, method, params)) is not None:
            return {"result": default}
        known = any(each.call.method == method for each in self._script.calls)
        raise _UnrecordedError(self._script.nearest(method, params), _INVALID_PARAMS if known else -32601)

    async def _play(self, found: list[RecordedCall], params: Object, send: Send) -> Object:
        live = self._open.pop(str(params.get("requestState")), None)
        if isinstance(live, _LiveCall):
            self._answer_question(live, {"result": object_at(params, "inputResponses").get("question")})
        else:  # Equal calls get their answers in the recorded order, and then the last one again.
            position = min(self._times_answered[found[0].call.id], len(found) - 1)
            self._times_answered[found[0].call.id] += 1
            live = _LiveCall(found[position:] + found[:position])
        while question := live.question():
            asked = {"method": question.method, "params": {k: v for k, v in question.params.items() if k != "_meta"}}
            if _is_stateless(params):
                more = {"inputRequests": {"question": asked}, "requestState": self._keep(live)}
                return {"result": {"resultType": "input_required", **more}}
            self._answer_question(live, await self._ask(asked, send))
        chosen = live.candidates[0]
        for notification in _notifications(chosen, params):
            await send(notification)
        if (answer := chosen.answer()) is None:
            call = chosen.call
            why = "its result was cut or erased" if call.status == "ok" else f"its status is {call.status}"
            raise _UnrecordedError(f"The record holds no answer to call {call.id}: {why}.", -32603)
        return answer

    def _answer_question(self, live: _LiveCall, reply: Object) -> None:
        hidden = self._script.redacted({"inputResponses": {"question": reply.get("result")}})
        foreign = None if self._script.same_key else self._secrets
        live.narrow(reply, {"result": object_at(hidden, "inputResponses").get("question")}, foreign)

    async def _ask(self, question: Object, send: Send) -> Object:
        rpc_id = secrets.token_hex(8)
        waiting = self._asking[rpc_id] = asyncio.Future()
        try:
            await send({"jsonrpc": "2.0", "id": rpc_id, **question})
            return await waiting
        finally:
            del self._asking[rpc_id]

    def _keep(self, value: _LiveCall | Object) -> str:
        if len(self._open) >= _MOST_OPEN:
            del self._open[next(iter(self._open))]
        self._open[handle := secrets.token_hex(8)] = value
        return handle

    def _result_of(self, task_id: str) -> Object:
        kept: Object = self._open[task_id]
        meta = object_at(kept, "result", "_meta") | {META_PREFIX + "related-task": {"taskId": task_id}}
        return {"result": object_at(kept, "result") | {"_meta": meta}} if "result" in kept else kept

    def _task(self, task_id: str) -> Object:
        kept, now = self._open[task_id], datetime.now(UTC).isoformat()
        status = "failed" if "error" in kept or object_at(kept, "result").get("isError") else "completed"
        return {"taskId": task_id, "status": status, "createdAt": now, "lastUpdatedAt": now, "ttl": None}


def _is_stateless(params: Object) -> bool:
    return str(object_at(params, "_meta").get(VERSION_KEY, "")) >= STATELESS_VERSION


def _reply_text(question: RecordedQuestion) -> str:
    return dump(question.reply, sort=True)


def _notification(method: str, params: Object) -> Object:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def _notifications(chosen: RecordedCall, params: Object) -> Iterator[Object]:
    """Progress and log messages, as far as this client asked for them."""
    meta = object_at(params, "_meta")
    for frame in chosen.call.frames:
        if frame.kind == "notif" and frame.direction == "s2c" and (recorded := object_at(message_of(frame), "params")):
            if frame.method == "notifications/progress" and "progressToken" in meta:
                yield _notification(frame.method, recorded | {"progressToken": meta["progressToken"]})
            elif frame.method == "notifications/message" and (
                META_PREFIX + "logLevel" in meta or not _is_stateless(params)
            ):
                yield _notification(frame.method, recorded)
