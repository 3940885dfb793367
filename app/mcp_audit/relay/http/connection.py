"""What the connections to clients and to servers have in common."""

import asyncio
from collections.abc import Callable
from typing import Final, cast
from weakref import WeakKeyDictionary

_WORTH_A_WRITE: Final = 2**14


class Outbox(list["BufferedConnection"]):
    """The connections of one event loop that have bytes to send at the end of its turn."""

    write_journal: Callable[[], bool] | None = None
    """Called before any bytes go out. If it gives False, the connections are cut off instead."""

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Outbox":
        return _outboxes.setdefault(loop, Outbox())

    def flush(self) -> None:
        is_recorded = self.write_journal is None or self.write_journal()
        connections = self.copy()
        self.clear()
        for connection in connections:
            connection.send_unsent(is_recorded)


_outboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, Outbox] = WeakKeyDictionary()


class BufferedConnection(asyncio.Protocol):
    """A connection on which one task waits at a time.

    Small writes go out together at the end of the event loop's turn. A write to a socket evicts the interpreter from
    the processor's caches, so running all the Python first and all the writes after it saves a fifth of the CPU.
    """

    __slots__ = ("_loop", "_outbox", "_paused", "_transport", "_unsent", "_waiter", "on_wake")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._outbox = Outbox.of(self._loop)
        self._waiter: asyncio.Future[None] | None = None
        self._unsent: tuple[bytes, ...] = ()
        self._paused = False
        self.on_wake: Callable[[], None] | None = None
        """Called once, in place of waking a task."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send_unsent(self, is_recorded: bool) -> None:
        parts, self._unsent = self._unsent, ()
        if not is_recorded:
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.writelines(parts)

    def _flush(self) -> None:
        if self._unsent:
            self._outbox.flush()

    def _write(self, before: bytes, body: bytes = b"", after: bytes = b"") -> None:
        outbox = self._outbox
        if len(body) >= _WORTH_A_WRITE or self._unsent:
            if not self._unsent:
                outbox.append(self)
            self._unsent += tuple(filter(None, (before, body, after)))
            outbox.flush()
        elif whole := before + body + after:
            self._unsent = (whole,)
            if not outbox:
                self._loop.call_soon(outbox.flush)
            outbox.append(self)

    def _more(self) -> asyncio.Future[None]:
        """Done at the next `_wake`."""
        if self._paused:
            self._paused = False
            self._transport.resume_reading()
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def _wake(self) -> None:
        if callback := self.on_wake:
            self.on_wake = None
            callback()
        elif waiter := self._waiter:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)

    def _pause(self) -> None:
        self._paused = True
        self._transport.pause_reading()
