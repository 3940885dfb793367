"""The step for `action = "ask"`: holds a call until the record says that a person has approved it."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Final, Self

import msgspec
from msgspec.structs import replace

from mcp_audit.base import offload, times
from mcp_audit.base.settings import Settings
from mcp_audit.protocol import approvals, messages
from mcp_audit.protocol.approvals import Answers, Note, Question
from mcp_audit.protocol.messages import Message
from mcp_audit.relay.journal.recorder import RecordingError
from mcp_audit.relay.pipeline.drift_block import DriftBlock
from mcp_audit.relay.pipeline.refusal import DENIED, Refusal, refuse
from mcp_audit.relay.pipeline.rules import Rules
from mcp_audit.relay.pipeline.step import Request, Step, WaitingClient
from mcp_audit.relay.published import Subscription

_POLL_EVERY: Final = 0.05
_PROGRESS_EVERY: Final = 2 * times.SECOND
_ID_LETTERS: Final = "bcdfghjkmnpqrstvwxz"
"""They spell no word, and nothing that a redaction pattern for numbers would match."""
_LONGEST_TEXT: Final = 200
_LEFT: Final = "The client left while the call waited for approval, so it was not sent."


class Approvals(Step):
    name = "approvals"

    def __init__(self, settings: Settings, previous: Self | None) -> None:
        self._settings = settings
        self._answers = Subscription(settings, approvals.PUBLICATION, Answers())
        self._callers: list[str | None] = previous._callers if previous else []
        """One for each call that this process holds. The record counts those of all processes, if it is reachable."""

    async def on_request(self, request: Request) -> Refusal | None:
        if not request.needs_approval:
            return None
        settings, caller, found = self._settings, request.sender.caller, request.messages()
        if messages.is_batch(request.body) or [message.kind for message in found] != ["req"]:
            return _refuse(request, "This needs approval, so send it as one request with an id, and not in a batch.")
        if (
            len(self._callers) >= settings.max_approvals
            or self._callers.count(caller) >= settings.max_approvals_per_caller
        ):
            return _refuse(request, approvals.TOO_MANY)
        self._callers.append(caller)
        try:
            return await self._hold(request, found[0], await self._question(request, *request.needs_approval))
        finally:
            self._callers.remove(caller)

    async def _question(self, request: Request, rule: str, reason: str) -> Question:
        settings, sender = self._settings, request.sender
        return Question(
            "".join(secrets.choice(_ID_LETTERS) for _ in range(10)),
            rule[:_LONGEST_TEXT],
            reason[:_LONGEST_TEXT],
            approvals.digest(sender.server),
            approvals.digest(sender.caller),
            await offload.run_if_large(len(request.body), _digest, request.body, sender.redact or bytes),
            settings.approval_timeout.microseconds,
            settings.max_approvals_per_caller,
            settings.max_approvals,
        )

    async def _hold(self, request: Request, message: Message, question: Question) -> Refusal | None:
        client, rpc_id = request.client, bytes(message.id)
        assert client
        request.note(rpc_id, approvals.REQUESTED, question)
        try:
            refusal = await self._wait(request, client, message, question) or await _check_again(request, client)
            if refusal or client.has_left():
                return refusal or _refuse(request, _LEFT)
            request.note(rpc_id, approvals.USED, Note(question.id))
            request.needs_approval = None
            return None
        finally:
            if request.needs_approval:
                with suppress(RecordingError):
                    request.note(rpc_id, approvals.UNUSED, Note(question.id))

    async def _wait(
        self, request: Request, client: WaitingClient, message: Message, question: Question
    ) -> Refusal | None:
        started = needed = told_at = times.now()
        is_granted = False
        while (now := times.now()) < started + question.timeout_us:
            if client.has_left():
                return _refuse(request, _LEFT)
            published = self._answers.current()
            if published.indexed_until < needed:
                self._answers.ask_for_newer()
            elif question.id not in published.calls:
                return Refusal(200, _LEFT, b"", is_cancelled=True)
            elif answer := published.calls[question.id]:
                if not answer.granted:
                    return _refuse(request, answer.reason)
                if is_granted:
                    return None
                is_granted, needed = True, now  # A cancellation may still be in the journal of another worker.
            if message.params.meta.progress_token and now - told_at >= _PROGRESS_EVERY and client.takes_notifications():
                told_at, progress = now, _progress(message, question, now - started)
                request.note(bytes(message.id), approvals.PROGRESS, msgspec.Raw(progress))
                await client.notify(progress)
            await asyncio.sleep(_POLL_EVERY)
        return _refuse(request, f"Nobody approved this call in time. {question.reason}")


async def _check_again(request: Request, client: WaitingClient) -> Refusal | None:
    """Rules and baselines may have changed while the call waited. It has been counted against its limits already."""
    for step in client.current_steps():
        if isinstance(step, Rules):
            sender = replace(request.sender, redact=None)
            decision = await offload.run_if_large(len(request.body), step.policy.decide, request.body, sender)
            if decision.error:
                return refuse(request.summary, *decision.error)
        elif isinstance(step, DriftBlock) and (refusal := await step.on_request(request)):
            return refusal
    return None


def _digest(body: bytes, redact: Callable[[bytes], bytes]) -> str:
    return approvals.request_digest(redact(body))


def _progress(message: Message, question: Question, waited: int) -> bytes:
    # Progress must rise. Ours stays near zero, so that the server's can follow it.
    params = {
        "progressToken": message.params.meta.progress_token,
        "progress": waited // times.SECOND / 10**6,
        "message": f"Waiting for approval. {question.reason}",
    }
    return msgspec.json.encode({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})


def _refuse(request: Request, reason: str) -> Refusal:
    return refuse(request.summary, DENIED, reason)
