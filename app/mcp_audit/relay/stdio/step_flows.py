"""The two directions of messages while the pipeline has steps. A line goes on only after they have seen it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from mcp_audit.base import offload
from mcp_audit.protocol import messages
from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.lines import PAYLOAD_LIMIT, Lines
from mcp_audit.protocol.outline import outline
from mcp_audit.relay.journal.recorder import RecordingError
from mcp_audit.relay.pipeline.pipeline import Pipeline, Replacement
from mcp_audit.relay.pipeline.refusal import INTERNAL_ERROR, RATE_LIMITED, Refusal, refuse, refuse_unreadable
from mcp_audit.relay.pipeline.step import Request, Sender, Step
from mcp_audit.relay.stdio.flows import Line, LineFlow
from mcp_audit.relay.stdio.pipes import PipeWriter
from mcp_audit.relay.stdio.recording import Recording

T = TypeVar("T")
_MOST_WAITING = 1000
"""Each takes a thread."""
_Steps = asyncio.Task[Refusal | Replacement | None]


class StepRunner:
    """The flows are threads that block on pipes, so steps get an event loop in a thread of its own."""

    def __init__(self, pipeline: Pipeline, sender: Sender) -> None:
        self.pipeline = pipeline
        self.sender = sender
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="mcp-audit-steps", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Returns once `work` has finished, or has begun to wait for something."""
        return self.finish(self._first_turn(work))

    def finish(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _first_turn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        await asyncio.sleep(0)
        return task

    def call(self, function: Any, *arguments: Any) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        self.call(self._loop.stop)

    def _run(self) -> None:
        offload.keep_in_this_thread()  # There is no other caller to delay.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()


class _Notes:
    """Holds what steps say of a request until the request itself is recorded."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._lock = threading.Lock()
        self._held: list[Callable[[], None]] | None = []

    def decided(self, rpc_id: bytes, rule: str) -> None:
        self._add(partial(self._recording.decided, rpc_id, rule))

    def noted(self, rpc_id: bytes, topic: str, data: bytes) -> None:
        self._add(partial(self._recording.noted, rpc_id, topic, data))

    def release(self) -> None:
        with self._lock:
            held, self._held = self._held or [], None
            for write in held:
                write()

    def _add(self, write: Callable[[], None]) -> None:
        with self._lock:
            if self._held is None:
                write()
            else:
                self._held.append(write)


class _StepFlow(LineFlow):
    def __init__(
        self, direction: Direction, recording: Recording, onward: PipeWriter, client: PipeWriter, runner: StepRunner
    ) -> None:
        super().__init__(direction, recording, onward, client)
        self._runner = runner

    def feed(self, chunk: bytes) -> None:
        for line in self._lines.feed(chunk):
            self._take(line, b"\n")

    def finish(self) -> None:
        if (last := self._lines.rest())[1]:
            self._take(last, b"")
        self._onward.close()

    def _take(self, line: Line, ending: bytes) -> None:
        raise NotImplementedError

    def _send(self, data: bytes, ending: bytes, replacement: Replacement | None) -> None:
        if replacement:
            try:
                self._recording.replaced(self._direction, replacement.data, replacement.step)
            except RecordingError as error:
                return self._tell_client_withheld(data, str(error))
            data = replacement.data.replace(b"\n", b" ")
        return self._onward.write(data + ending)


class ClientFlow(_StepFlow):
    """A line whose step waits does not hold up the lines after it."""

    def __init__(self, recording: Recording, server: PipeWriter, client: PipeWriter, runner: StepRunner) -> None:
        super().__init__("c2s", recording, server, client, runner)
        self._waiting: dict[threading.Thread, tuple[str, _Steps]] = {}
        """Each with the id of its request."""
        self._has_left = False

    def has_left(self) -> bool:
        return self._has_left

    def takes_notifications(self) -> bool:
        return True

    async def notify(self, message: bytes) -> None:
        await asyncio.to_thread(self._client.insert_line, message)

    def current_steps(self) -> Sequence[Step]:
        return self._runner.pipeline.steps

    def finish(self) -> None:
        if (last := self._lines.rest())[1]:
            self._take(last, b"")
        self._has_left = True
        # The server's input stays open for the lines that still wait.
        threading.Thread(target=self._close_after_waiting, daemon=True).start()

    def _close_after_waiting(self) -> None:
        for thread in list(self._waiting):
            thread.join()
        self._onward.close()

    def _take(self, line: Line, ending: bytes) -> None:
        data, size = line
        if size > PAYLOAD_LIMIT:
            return self._refuse(line, refuse_unreadable(outline(data), f"it is larger than {PAYLOAD_LIMIT >> 20} MiB"))
        if b"\r" in data.strip():  # White space to JSON, but the end of a line to Python's and Java's readers.
            return self._refuse(line, refuse_unreadable(data, "it has a carriage return inside its line"))
        runner = self._runner
        if runner.pipeline.needs_client and (message := messages.parse(data)) and message.method == "initialize":
            name = messages.part(message.params.client_info, messages.Implementation).name
            runner.sender = replace(runner.sender, client=name)
        if self._waiting:
            self._stop_cancelled(data)
        notes = _Notes(self._recording)
        task = runner.start(runner.pipeline.on_request(Request(runner.sender, data, data, notes, self)))
        if not task.done():
            return self._wait_for(task, line, ending, notes)
        if isinstance(outcome := task.result(), Refusal):
            return self._refuse(line, outcome, notes)
        return self._send(data, ending, outcome) if self._record_with(line, notes) else None

    def _stop_cancelled(self, data: bytes) -> None:
        """The server would get the cancellation first, and then run the request."""
        if (message := messages.parse(data)) and message.method == "notifications/cancelled":
            for rpc_id, task in list(self._waiting.values()):
                if rpc_id and rpc_id == messages.id_text(message.params.request_id):
                    self._runner.call(task.cancel)

    def _record_with(self, line: Line, notes: _Notes) -> bool:
        if not self._record([line]):
            return False
        try:
            notes.release()
        except RecordingError as error:
            self._tell_client_withheld(line[0], str(error))
            return False
        return True

    def _wait_for(self, task: _Steps, line: Line, ending: bytes, notes: _Notes) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            self._runner.call(task.cancel)
            return self._refuse(
                line, refuse(line[0], RATE_LIMITED, "Too many requests are waiting in mcp-audit."), notes
            )
        if not self._record_with(line, notes):
            return self._runner.call(task.cancel)
        done = threading.Event()
        self._runner.call(task.add_done_callback, lambda _: done.set())
        thread = threading.Thread(target=partial(self._resume, task, done, line[0], ending), daemon=True)
        request = messages.parse(line[0])
        self._waiting[thread] = messages.id_text(request.id) if request and request.id else "", task
        return thread.start()

    def _resume(self, task: _Steps, done: threading.Event, data: bytes, ending: bytes) -> None:
        done.wait()
        if not task.cancelled():
            if error := task.exception():
                self._tell_client_withheld(data, str(error))
            elif isinstance(outcome := task.result(), Refusal):
                self.calls -= 1
                self._answer(outcome)
            else:
                self._send(data, ending, outcome)
        del self._waiting[threading.current_thread()]

    def _refuse(self, line: Line, refusal: Refusal, notes: _Notes | None = None) -> None:
        with suppress(RecordingError):
            self._recording.record("c2s", [self._recording.body(*line)], "denied")
            if notes:
                notes.release()
        self._answer(refusal)

    def _answer(self, refusal: Refusal) -> None:
        if refusal.body:
            with suppress(RecordingError):
                self._recording.record("s2c", [self._recording.body(refusal.body)], "denied")
            self._client.insert_line(refusal.body)


class ServerFlow(_StepFlow):
    """Keeps the server's order, so a step that waits holds up the lines after it."""

    def __init__(self, recording: Recording, client: PipeWriter, runner: StepRunner, limit: int) -> None:
        super().__init__("s2c", recording, client, client, runner)
        self._lines = Lines(limit)

    def _take(self, line: Line, ending: bytes) -> None:
        data, size = line
        if not self._record([line]):
            return
        if size > len(data):
            refusal = refuse(outline(data), INTERNAL_ERROR, "The server's message is larger than max_body.")
            self._send(data, ending, Replacement(refusal.body, "max_body"))
        elif not self._runner.pipeline.may_replace(data):
            self._send(data, ending, None)
        else:
            self._send(data, ending, self._runner.finish(self._runner.pipeline.on_response(data, self._runner.sender)))
