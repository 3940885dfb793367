"""The two directions of messages: record each line, then let it go on."""

from itertools import groupby
from typing import Final

import msgspec

from mcp_audit.protocol import messages
from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.lines import Lines
from mcp_audit.relay.journal.recorder import RecordingError
from mcp_audit.relay.stdio.pipes import PipeWriter
from mcp_audit.relay.stdio.recording import Recording

_INTERNAL_ERROR: Final = -32603
_TAIL: Final = 64
_MANY_LINES: Final = 1000
_SHORTEST_MESSAGE: Final = len(b'{"method":"a"}')

Line = tuple[bytes, int]


class LineFlow:
    """Forwards bytes as they arrive, all but the bracket that would complete a message not yet recorded."""

    def __init__(self, direction: Direction, recording: Recording, onward: PipeWriter, client: PipeWriter) -> None:
        self._direction, self._recording, self._onward, self._client = direction, recording, onward, client
        self._lines = Lines()
        self._held = b""
        self._begun = False
        self.calls = 0
        """How many requests the client has sent, or answers the server."""

    def feed(self, chunk: bytes) -> None:
        if not self._begun and chunk.find(b"\n") == (size := len(chunk) - 1):  # Nearly always: one whole line.
            if self._record([(chunk[:size], size)]):
                self._onward.write(chunk)
            return
        lines, data = self._lines.feed(chunk), self._held + chunk
        if lines and not self._record(lines if len(lines) < _MANY_LINES else _with_blocks(lines)):
            # A line that has begun is ended short, so that its reader discards it.
            data = b"\n" * self._begun + data[data.rindex(b"\n") + 1 :]
        if chunk[-1] == 10:
            self._held, self._begun = b"", False
        else:
            tail = data[-_TAIL:].rpartition(b"\n")[2]
            keep = len(tail) - len(tail.rstrip()) + 1 if tail.rstrip().endswith((b"}", b"]")) else 0
            data, self._held, self._begun = data[: len(data) - keep], data[len(data) - keep :], True
        self._onward.write(data)

    def finish(self) -> None:
        last = self._lines.rest()
        if last[1] and self._record([last]):
            self._onward.write(self._held)
        self._onward.close()

    def _record(self, lines: list[Line]) -> bool:
        recording, bodies, asking = self._recording, [], self._direction == "c2s"
        for line, size in lines:
            bodies.append(body := recording.body(line, size))
            if (message := messages.parse(body.outline or line)) and message.id:
                self.calls += (message.method is not None) == asking
        try:
            recording.record(self._direction, bodies)
        except RecordingError as error:
            for body, (line, _) in zip(bodies, lines, strict=True):
                self._tell_client_withheld(body.outline or line, str(error))
            return False
        return True

    def _tell_client_withheld(self, line: bytes, reason: str) -> None:
        """Tell the client of each request or answer that was withheld, so that it does not wait."""
        kind, error = "req" if self._direction == "c2s" else "resp", {"code": _INTERNAL_ERROR, "message": reason}
        for _, message in messages.split(line):
            if message and message.id and message.kind == kind:
                self._client.insert_line(msgspec.json.encode({"jsonrpc": "2.0", "id": message.id, "error": error}))


def _with_blocks(lines: list[Line]) -> list[Line]:
    """Join each run of lines that cannot be messages, so that a flood of them is not a row each."""
    joined: list[Line] = []
    for may_be_message, run in groupby(lines, lambda line: line[1] >= _SHORTEST_MESSAGE and b"{" in line[0]):
        if may_be_message:
            joined += run
        else:
            texts, sizes = zip(*run, strict=True)
            joined.append((b"\n".join(texts), sum(sizes) + len(sizes) - 1))
    return joined
