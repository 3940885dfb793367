"""The client's part: a handshake, then each call with its rounds, its task and the server's questions."""

import asyncio
import itertools
from typing import Any, Final

from mcp_audit.features.replay.link import NoMoreAnswers, ServerLink
from mcp_audit.features.replay.mirrors import mirrors
from mcp_audit.features.replay.planning import OutgoingCall
from mcp_audit.features.replay.recording import VERSION_KEY, Object, RecordedQuestion, key_of, object_at
from mcp_audit.protocol.difference import Number, dump

_MOST_ROUNDS: Final = 100
_ENDED: Final = ("completed", "failed", "cancelled")
_NO_RECORDED_ANSWER: Final = {
    "error": {"code": -32601, "message": "This is a replay, and the recording holds no answer."}
}


class NoAnswerError(Exception):
    def __init__(self, reason: str, server_gone: bool = False) -> None:
        super().__init__(reason)
        self.server_gone = server_gone


class Conversation:
    """One call at a time, so that each question belongs to the call under way."""

    def __init__(self, link: ServerLink, roots: RecordedQuestion | None) -> None:
        self._link, self._roots = link, roots
        self._ids = itertools.count(1)
        self._schemas: dict[str, Object] | None = None
        self._cursors: dict[str, Any] = {}
        """The server's current cursor for each recorded one."""
        self._waiting: Object | None = None
        self._task: Object | None = None
        self.first_id: int | None = None
        """The JSON-RPC id with which the latest call began."""
        self.notes: list[str] = []

    async def call(self, sending: OutgoingCall, timeout: float) -> Object:
        """The last response. Raises NoAnswerError."""
        self._sending, self._questions = sending, list(sending.questions)
        self.first_id, self.notes, self._task = None, [], None
        try:
            async with asyncio.timeout(timeout):
                return await self._call(sending)
        except TimeoutError:
            await self._cancel()
            raise NoAnswerError(f"No answer came within {timeout:g} s.") from None

    def unasked(self) -> int:
        """How many of the latest call's recorded elicitations the server did not repeat."""
        return sum(each.method == "elicitation/create" for each in self._questions)

    async def learn_schemas(self, sending: OutgoingCall, timeout: float) -> None:
        """Only a tool's schema says which arguments go into headers."""
        if self._schemas is not None:
            return
        page = {"_meta": {key: value for key, value in object_at(sending.params, "_meta").items() if "/" in key}}
        for _ in range(_MOST_ROUNDS):
            result = object_at(
                await self.call(OutgoingCall("tools/list", page, headers=sending.headers), timeout), "result"
            )
            if result.get("nextCursor") is None:
                return
            page = page | {"cursor": result["nextCursor"]}

    async def _call(self, sending: OutgoingCall) -> Object:
        params = sending.params
        if sending.original and "cursor" in params:
            params = params | {"cursor": self._cursors.get(dump(params["cursor"]), params["cursor"])}
        response = await self._request(sending.method, params)
        for _ in range(_MOST_ROUNDS):
            if (result := object_at(response, "result")).get("resultType") != "input_required":
                return await self._finish(sending, response, result)
            again = {"inputResponses": self._responses(result), "requestState": result.get("requestState")}
            kept = {key: value for key, value in params.items() if key not in again}
            response = await self._request(
                sending.method, kept | {k: v for k, v in again.items() if v not in (None, {})}
            )
        raise NoAnswerError(f"The server still asked for input after {_MOST_ROUNDS} rounds.")

    async def _finish(self, sending: OutgoingCall, response: Object, result: Object) -> Object:
        if sending.method == "initialize" and "error" not in response:
            await self._link.on_initialized(str(result.get("protocolVersion")))
            await self._send({"method": "notifications/initialized"})
        elif sending.method == "tools/list" and isinstance(tools := result.get("tools"), list):
            listed = {str(object_at(tool).get("name")): object_at(tool, "inputSchema") for tool in tools}
            self._schemas = (self._schemas or {}) | listed
        if sending.original and "nextCursor" in result:
            self._cursors[dump(object_at(sending.original.answer(), "result").get("nextCursor"))] = result["nextCursor"]
        if result.get("resultType") == "task":
            return await self._poll(response, result)
        if task_id := object_at(result, "task").get("taskId"):
            self._task = {"taskId": task_id}
            return await self._request("tasks/result", self._task)
        return response

    async def _poll(self, response: Object, state: Object) -> Object:
        meta = {key: value for key, value in object_at(self._sending.params, "_meta").items() if key != "progressToken"}
        self._task, answered = {"taskId": state.get("taskId"), "_meta": meta}, set[str]()
        polled = False
        while "error" not in response and not (state.get("status") in _ENDED and (polled or "result" in state)):
            fresh = {key: each for key, each in object_at(state, "inputRequests").items() if key not in answered}
            if fresh:
                answered.update(fresh)
                await self._request(
                    "tasks/update", self._task | {"inputResponses": self._responses({"inputRequests": fresh})}
                )
            interval = state.get("pollIntervalMs")
            await asyncio.sleep(min(max(float(interval.text) / 1000, 0.02), 5) if isinstance(interval, Number) else 0.2)
            response, polled = await self._request("tasks/get", self._task), True
            state = object_at(response, "result")
        return response

    async def _request(self, method: str, params: Object) -> Object:
        number = next(self._ids)
        self.first_id = self.first_id or number
        rpc_id = Number(str(number))
        request = self._waiting = {"jsonrpc": "2.0", "id": rpc_id, "method": method}
        headers = self._sending.headers
        if VERSION_KEY in object_at(params, "_meta"):
            schema = (self._schemas or {}).get(str(params.get("name")), {}) if method == "tools/call" else {}
            headers = headers | mirrors(method, params, schema)
        await self._link.send(request | {"params": params} if params else request, headers)
        response = await self._response(rpc_id)
        self._waiting = None
        return response

    async def _response(self, rpc_id: Number) -> Object:
        while True:
            item = await self._link.inbox.get()
            if isinstance(item, NoMoreAnswers):
                if item.rpc_id in (None, rpc_id):
                    raise NoAnswerError(item.reason, server_gone=item.rpc_id is None)
            elif "method" not in item:
                if item.get("id") in (rpc_id, rpc_id.text):
                    return item
            elif "id" in item:
                await self._send({"id": item["id"], **self._reply(str(item["method"]), object_at(item, "params"))})

    def _responses(self, result: Object) -> Object:
        replies = {
            key: self._reply(str(object_at(asked).get("method")), object_at(asked, "params"))
            for key, asked in object_at(result, "inputRequests").items()
        }
        if any("result" not in reply for reply in replies.values()):
            raise NoAnswerError("The server asked for input that the recording does not hold.")
        return {key: reply["result"] for key, reply in replies.items()}

    def _reply(self, method: str, params: Object) -> Object:
        """The recorded answer to this question, or else to the next one with its method. Consent is never made up."""
        if method == "ping":
            return {"result": {}}
        alike = [each for each in self._questions if each.method == method and each.reply]
        same = [each for each in alike if key_of(method, each.params) == key_of(method, params)]
        if found := next(iter(same or alike), None):
            self._questions.remove(found)
            if not same:
                self.notes.append(f"The server worded its {method} differently, and got the recorded answer.")
        elif method == "roots/list":
            found = self._roots or RecordedQuestion(method, {}, {"result": {"roots": []}})
        else:
            self.notes.append(f"The server asked {method}, and the recording holds no answer.")
            return {"result": {"action": "cancel"}} if method == "elicitation/create" else _NO_RECORDED_ANSWER
        return found.reply or _NO_RECORDED_ANSWER

    async def _send(self, message: Object) -> None:
        await self._link.send({"jsonrpc": "2.0", **message}, self._sending.headers)

    async def _cancel(self) -> None:
        waiting, self._waiting = self._waiting, None
        stateless = VERSION_KEY in object_at(self._sending.params, "_meta")
        try:
            async with asyncio.timeout(2):
                if self._task:
                    await self._request("tasks/cancel", self._task)
                elif waiting and waiting["method"] != "initialize":
                    if stateless and await self._link.close_request():
                        return
                    reason = {"requestId": waiting["id"], "reason": "The client stopped waiting."}
                    await self._send({"method": "notifications/cancelled", "params": reason})
        except (TimeoutError, NoAnswerError):
            pass  # Cancelling is best effort.
