"""Inline calls on scripted transports, where a test chooses what happens within one turn of the event loop."""

import asyncio
import gc
import itertools
import weakref
from functools import partial

import pytest

from mcp_audit.base.settings import load, state
from mcp_audit.protocol.layouts import KnownLayouts
from mcp_audit.relay.http import http1, inline, listener
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.connection import Outbox
from mcp_audit.relay.http.exchange import STOPPING
from mcp_audit.relay.http.http1 import Http1Connection
from mcp_audit.relay.http.proxy import Proxy
from mcp_audit.relay.http.transport import IdlePool, Origin, UpstreamRequest
from mcp_audit.relay.journal.recorder import Recorder
from tests.support.upstream import call, http_request, result


class ScriptedTransport(asyncio.Transport):
    """Keeps each write, with what the journal held at that moment."""

    def __init__(self, protocol, journal):
        super().__init__({"peername": ("127.0.0.1", 1)})
        self.protocol, self.journal, self.writes, self.closed = protocol, journal, [], False
        protocol.connection_made(self)

    def writelines(self, parts):
        self.writes.append((b"".join(parts), b"".join(path.read_bytes() for path in self.journal.rglob("*.seg"))))

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self.closed

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    abort = close


class Line:
    """A proxy with one client, and one connection to its server."""

    def __init__(self):
        config = ProxyConfig(load(target="http://127.0.0.1:1/mcp"))
        self.proxy = proxy = Proxy(config, Recorder(config.settings))
        proxy.share_journal_writes(Outbox.of(asyncio.get_running_loop()))
        journal, upstream = state.journal_folder(config.settings), config.routes[b"/mcp"].route.upstream
        pool = upstream.transport._pools[upstream.destination]
        self.server = ScriptedTransport(Http1Connection(pool, None), journal)
        pool.put(self.server.protocol)
        connection = listener.ClientConnection(proxy.handle, set(), set(), partial(inline.start, proxy))
        self.client, self.task = ScriptedTransport(connection, journal), connection.task

    def ask(self, tool):
        self.client.protocol.data_received(http_request("/mcp", call(tool)))

    def answer(self, text):
        body = result(1, text)
        self.server.protocol.data_received(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
async def line(settings, monkeypatch):
    """Its next call is relayed inline."""
    monkeypatch.setattr("mcp_audit.relay.http.transport.IDLE_SECONDS", 600)
    monkeypatch.setattr(listener, "_layouts", KnownLayouts())
    line = Line()
    for step in (line.ask, line.answer) * 2:
        step("warm_up")
        await settle()
    line.client.writes, line.server.writes = [], []
    yield line
    line.client.close()
    await line.task
    line.proxy.recorder.close()


async def test_a_repeated_call_needs_no_turn_of_the_task(line):
    line.ask("search")
    assert len(line.proxy.under_way) == 1
    line.answer("found")
    assert not line.proxy.under_way


async def test_each_message_is_in_the_journal_before_it_is_sent(line):
    line.ask("first")
    await settle()
    line.answer("first answer")
    line.ask("second")  # Its event waits for the end of the turn, since bytes are waiting too.
    await settle()
    writes = [*line.server.writes, *line.client.writes]
    assert [sent.partition(b"\r\n\r\n")[2] in journal for sent, journal in writes] == [True] * 3


async def test_a_reply_that_comes_just_after_a_cancellation_is_not_forwarded(line):
    line.ask("slow")
    await settle()
    line.task.cancel(STOPPING)
    line.answer("late")
    await settle()
    assert [sent[:12] for sent, _ in line.client.writes] == [b"HTTP/1.1 503"]
    assert (line.proxy.under_way, line.server.closed, line.client.closed) == ({}, True, True)


async def test_a_request_that_comes_just_after_a_cancellation_does_not_stay_open(line):
    line.task.cancel(STOPPING)
    line.ask("late")
    await settle()
    assert (line.proxy.under_way, line.client.closed) == ({}, True)


async def test_a_layout_is_freed_once_it_is_forgotten(line):
    line.ask("search")
    layout = weakref.ref(line.client.protocol._answering.head.fields.layout)
    line.answer("found")
    line.client.close()
    await line.task
    listener._layouts = KnownLayouts()
    gc.collect()
    assert layout() is None


def read_reply(method, pieces, folder):
    connection = Http1Connection(IdlePool(), None)
    ScriptedTransport(connection, folder)
    connection.write(UpstreamRequest(method, Origin("http", "server", None), b"/", [], b""))
    for piece in pieces:
        connection.data_received(piece)
    body, failure = b"".join(connection.chunks), str(connection.failure)
    return connection.status, list(connection.fields), body, connection.complete, connection.reusable, failure


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK", b"HTTP/1.0 200 OK", b"HTTP/1.1 204 OK", b"\r\nHTTP/1.1 200 OK"])
@pytest.mark.parametrize(
    "field", [b"X: y", b"Connection: close", b"Transfer-Encoding: chunked", b"Content-Length: 5", b"Upgrade: h2c"]
)
async def test_a_reply_with_a_known_head_is_read_as_the_parser_reads_it(start, field, monkeypatch, tmp_path):
    def reply(length, body):
        return b"%b\r\n%b\r\nContent-Length: %b\r\n\r\n%b" % (start, field, length, body)

    lengths, bodies = (b"5", b"05", b"0", b"+5", b"5 "), (b"hello", b"", b"hell", b"hello!", b"0\r\n\r\n")
    for method, length, body, cut in itertools.product(("POST", "HEAD"), lengths, bodies, (0, 9, -2)):
        sent = reply(length, body)
        pieces = list(filter(None, (sent[:cut], sent[cut:])))
        monkeypatch.setattr(http1, "_layouts", KnownLayouts())
        expected = read_reply(method, pieces, tmp_path)
        read_reply("POST", [reply(b"5", b"hello")], tmp_path)
        assert read_reply(method, pieces, tmp_path) == expected, sent
