"""Our HTTP/2 client against the h2 library, which checks all that it is sent."""

import asyncio
import ssl
from contextlib import suppress

import httpx
import pytest
import trustme
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived, PingAckReceived, RequestReceived, StreamEnded
from h2.settings import SettingCodes, Settings
from hyperframe.frame import DataFrame, GoAwayFrame

from mcp_audit.relay.http.direct import DirectTransport
from mcp_audit.relay.http.transport import Origin, ReplyStream, UpstreamRequest


class Server:
    """Calls `script` with each whole request, which is in `headers` and `body`."""

    def __init__(self):
        self.settings, self.events, self.opened = {}, [], 0
        self.closed = asyncio.Event()
        self.script = lambda: (self.head(), self.data(self.body, end_stream=True))

    async def serve(self, reader, writer):
        self.opened += 1
        config = H2Configuration(client_side=False, validate_outbound_headers=False, normalize_outbound_headers=False)
        peer = H2Connection(config)
        peer.local_settings = Settings(client=False, initial_values=self.settings)
        peer.initiate_connection()
        writer.write(peer.data_to_send())
        with suppress(OSError):
            while data := await reader.read(2**16):
                self.peer, self.writer = peer, writer
                for event in peer.receive_data(data):
                    self.events.append(type(event))
                    if isinstance(event, RequestReceived):
                        self.stream, self.headers, self.body = event.stream_id, event.headers, b""
                    elif isinstance(event, DataReceived):
                        self.body += event.data
                        peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                    elif isinstance(event, StreamEnded):
                        self.script()
                writer.write(peer.data_to_send())
        writer.close()
        self.closed.set()

    def head(self, *fields, status="200", **options):
        self.peer.send_headers(self.stream, [(":status", status), *fields], **options)
        self.raw()

    def data(self, body, end_stream=False, **options):
        for start in range(0, len(body) or 1, 16_000):
            is_last = start + 16_000 >= len(body)
            self.peer.send_data(self.stream, body[start : start + 16_000], end_stream and is_last, **options)
        self.raw()

    def raw(self, data=b""):
        self.writer.write(self.peer.data_to_send() + data)

    def send(self, body=b"", *fields, method="POST"):
        fields = [(b"host", b"mcp.example"), *fields]
        return self.transport.send(UpstreamRequest(method, self.origin, b"/a?b=%7e", fields, body))

    async def fetch(self, *args, **options):
        return b"".join([chunk async for chunk in ReplyStream(await self.send(*args, **options))])


@pytest.fixture(scope="module")
def contexts():
    authority = trustme.CA()
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    for context in (serving, trusting):
        context.set_alpn_protocols(["h2"])
    return serving, trusting


@pytest.fixture
async def server(contexts):
    server = Server()
    async with await asyncio.start_server(server.serve, "127.0.0.1", ssl=contexts[0]) as listener:
        server.origin = Origin("https", "127.0.0.1", listener.sockets[0].getsockname()[1])
        server.transport = DirectTransport(contexts[1])
        yield server
        await server.transport.aclose()


@pytest.mark.parametrize("settings", [{}, {SettingCodes.INITIAL_WINDOW_SIZE: 2**20}])
async def test_bodies_of_any_size_pass_over_one_connection(server, settings):
    server.settings = settings
    for size in (0, 1, 2**14, 2**14 + 1, 2**16, 3_000_000, 5):
        body = (bytes(range(251)) * (size // 251 + 1))[:size]
        assert await server.fetch(body) == body
    assert server.opened == 1


async def test_settings_that_change_between_calls_are_followed(server):
    await server.fetch()
    server.peer.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 100, SettingCodes.HEADER_TABLE_SIZE: 0})
    for body in (b"a", b"b" * 5000):
        assert await server.fetch(body) == body


async def test_headers_pass_as_they_are_however_long(server):
    sent = [(b"a", b"1"), (b"a", b"2"), (b"long", b"\xff" * 20_000)]
    server.script = lambda: (server.head(status="103"), server.head(*sent, status="401", end_stream=True))
    reply = await server.send(b"", *sent, (b"connection", b"keep-alive"), (b"spaced", b"x "))
    assert (reply.status_code, reply.fields, reply.take(), reply.done) == (401, sent, b"", True)
    pseudo = [(b":method", b"POST"), (b":scheme", b"https"), (b":path", b"/a?b=%7e"), (b":authority", b"mcp.example")]
    assert server.headers == [*pseudo, *sent, (b"spaced", b"x")]


async def test_a_stream_is_relayed_as_it_comes_without_padding_or_trailers(server):
    server.script = server.head
    reply = await server.send()
    for chunk in (b"one", b"two"):
        server.data(chunk, pad_length=7)
        await reply.more()
        assert (reply.take(), reply.done) == (chunk, False)
    server.peer.send_headers(server.stream, [("trailing", "x")], end_stream=True)
    server.raw()
    await reply.more()
    assert (reply.take(), reply.done, reply.fields) == (b"", True, [])


async def test_the_last_bytes_of_a_stated_length_wait_for_the_end(server):
    server.script = lambda: (server.head(("content-length", "2")), server.data(b"a"), server.data(b"b"))
    reply = await server.send()
    await reply.more()
    assert reply.take() == b"a"
    server.data(b"", end_stream=True)
    await reply.more()
    assert (reply.take(), reply.done) == (b"b", True)


@pytest.mark.parametrize(("method", "status"), [("HEAD", "200"), ("GET", "304")])
async def test_a_reply_that_has_no_body_may_state_a_length(server, method, status):
    server.script = lambda: server.head(("content-length", "5"), status=status, end_stream=True)
    assert await server.fetch(method=method) == b""


async def test_a_server_that_is_going_away_finishes_the_call_and_gets_no_other(server):
    echo = server.script
    server.script = lambda: (server.raw(GoAwayFrame(last_stream_id=server.stream).serialize()), echo())
    assert [await server.fetch(body) for body in (b"one", b"two")] == [b"one", b"two"]
    assert server.opened == 2


FAULTS = {
    "refused": lambda server: server.raw(GoAwayFrame(last_stream_id=0).serialize()),
    "closed": lambda server: server.writer.close(),
    "reset": lambda server: (server.head(), server.data(b"a"), server.peer.reset_stream(server.stream)),
    "cut": lambda server: (server.head(), server.data(b"a"), server.writer.close()),
    "short": lambda server: (server.head(("content-length", "2")), server.data(b"a", end_stream=True)),
    "long": lambda server: (server.head(("content-length", "1")), server.data(b"ab", end_stream=True)),
    "two lengths": lambda server: server.head(("content-length", "0"), ("content-length", "1"), end_stream=True),
    "line break": lambda server: server.head(("a", "b\r\nc: d"), end_stream=True),
    "bad name": lambda server: server.head(("a b", "c"), end_stream=True),
    "no head": lambda server: server.raw(DataFrame(server.stream, b"a", flags=["END_STREAM"]).serialize()),
    "other protocol": lambda server: server.raw(b"HTTP/1.1 200 OK\r\n\r\n"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_broken_reply_never_looks_finished_and_the_call_is_not_repeated(server, fault):
    server.script = lambda: FAULTS[fault](server)
    with pytest.raises(httpx.TransportError):
        await server.fetch(b"call")
    assert server.events.count(RequestReceived) == 1


async def test_pings_are_answered_and_do_not_put_off_the_read_timeout(server, contexts):
    server.transport, server.script = DirectTransport(contexts[1], read_timeout=0.2), server.head
    waiting = asyncio.ensure_future((await server.send()).more())
    while not waiting.done():
        server.peer.ping(b"12345678")
        server.raw()
        await asyncio.wait([waiting], timeout=0.02)
    assert isinstance(waiting.exception(), httpx.ReadTimeout)
    assert PingAckReceived in server.events


async def test_a_slow_reader_holds_the_server_back_and_leaving_closes_the_socket(server):
    server.script = server.head
    reply = await server.send()
    with pytest.raises(TimeoutError):
        for _ in range(100):
            server.data(bytes(2**20))
            await asyncio.wait_for(server.writer.drain(), 0.2)
    assert 0 < len(reply.take()) < 2**21
    reply.abandon()
    await server.closed.wait()


async def test_an_endless_stream_has_its_windows_topped_up(server, monkeypatch):
    monkeypatch.setattr("mcp_audit.relay.http.http2._LARGEST", 2**18 - 1)
    server.script = server.head
    reply, received = await server.send(), 0
    for _ in range(100):
        server.data(bytes(10_000))  # h2 raises if a window is used up.
        await reply.more()
        received += len(reply.take())
    assert received == 1_000_000
