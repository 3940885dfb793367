"""Makes a frame of each piece of an event, and gives it to the call that it belongs to."""

from mcp_audit.protocol.constants import Direction
from mcp_audit.protocol.events import (
    Verdict,
)
from mcp_audit.protocol.messages import NO_ERROR, Message, is_batch
from mcp_audit.protocol.pairing.batch import Batch, ParsedFrame
from mcp_audit.protocol.pairing.calls import CallTracker
from mcp_audit.protocol.pairing.frames import fill
from mcp_audit.protocol.pairing.names import clean, clean_id
from mcp_audit.protocol.pairing.parsing import (
    FrameData,
    is_junk,
)
from mcp_audit.protocol.pairing.resumption import Resumption
from mcp_audit.protocol.pairing.sessions import SessionTracker
from mcp_audit.protocol.pairing.state import Channel
from mcp_audit.protocol.rows import FrameRow, SessionRow


class FramePairer:
    """For one batch."""

    def __init__(self, batch: Batch, sessions: SessionTracker, calls: CallTracker, resumption: Resumption) -> None:
        self._batch, self._sessions, self._calls, self._resumption = batch, sessions, calls, resumption

    def add(
        self,
        channel: Channel,
        at: int,
        direction: Direction,
        found: list[FrameData],
        head: str | None,
        verdict: Verdict | None,
    ) -> FrameRow:
        """Store each frame, and return the last."""
        batch, session = self._batch, self.session_of(channel, at)
        batch.sessions[session.id] = session
        if at > session.last_at:
            session.last_at = at
        ids, status = batch.ids, channel.http_status if direction == "s2c" else None
        for data, message, body in found:
            ids.frame = number = ids.frame + 1
            kind, whole = message.kind if message else body.kind or "invalid", data is body.data
            size = body.size if whole else len(data)
            frame = FrameRow(
                number, batch.node_id, channel.run_id, session.id, channel.exchange_id, at, direction, kind, size
            )
            frame.http_status, frame.head, head = status, head, None
            batch.frames.append(frame)
            if message is None:
                if channel.answered is not None and kind == "invalid" and size and is_junk(data):
                    channel.has_junk = True
                self._unreadable(channel, frame)
            elif not (
                channel.resumes and body.event_id and self._resumption.attach_if_repeated(frame, message, body.event_id)
            ):
                self._pair(channel, session, frame, message, direction, verdict)
            fill(frame, data, body, batch)
            if verdict and frame.call_id is None:
                frame.status = verdict
            batched = not whole and message is not None and is_batch(body.data)
            batch.parsed.append(
                ParsedFrame(frame, data, message, session, channel, batched, verdict is not None, body.secrets)
            )
        if direction == "s2c" and verdict is None:
            channel.last_call_id = frame.call_id
        return frame

    def _pair(
        self,
        channel: Channel,
        session: SessionRow,
        frame: FrameRow,
        message: Message,
        direction: Direction,
        verdict: Verdict | None,
    ) -> None:
        if frame.kind == "req":
            self._calls.request(channel, session, frame, message, direction)
            if direction == "s2c":
                channel.asked_client = True
        elif frame.kind == "resp" and (frame.http_status or 0) >= 300 and message.error is NO_ERROR:
            frame.rpc_id = clean_id(message.id) if message.id else None
            self._unreadable(channel, frame)  # No client takes a result from an HTTP error.
        elif frame.kind == "resp":
            if not (verdict and direction == "c2s"):
                self._calls.response(channel, session, frame, message, direction, verdict)
            if frame.call_id is None and not channel.requests:
                self._unreadable(channel, frame)
        else:
            frame.method = clean(message.method or "")
            if not verdict:
                self._calls.notification(channel, session, frame, message, direction)

    def _unreadable(self, channel: Channel, frame: FrameRow) -> None:
        """A reply that answers no request still belongs to the call of its exchange."""
        call = channel.call_id and frame.direction == "s2c" and self._calls.attach(frame, channel.call_id, channel)
        if call and (channel.requests or call.rpc_id is None):
            call.http_status = channel.http_status
            # Plain HTTP in a reply that succeeds, such as "Accepted" or a ping, is no part of the answer.
            if frame.kind != "http" or (channel.http_status or 0) >= 300:
                call.response_bytes += frame.size

    def session_of(self, channel: Channel, at: int) -> SessionRow:
        session = self._sessions.get(channel.session_id) if channel.session_id else None
        if session is None:  # Deleted while its traffic goes on, or begun during a gap in the record.
            session = self._sessions.start(channel.peer, at, None, inferred=not channel.named)
            channel.session_id = session.id
        return session
