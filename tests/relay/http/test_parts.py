import gzip
import re
import zlib

import brotli
import httpx
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load
from mcp_audit.relay.http import legacy
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.direct import DirectTransport
from mcp_audit.relay.http.encoding import Decoder, UndecodableError
from mcp_audit.relay.http.server import listener_tls
from tests.support.upstream import Scripted

PACKERS = {
    b"gzip": lambda data: gzip.compress(data[:5]) + gzip.compress(data[5:]),
    b"Deflate": zlib.compress,
    b"br": lambda data: brotli.compress(data, quality=2),
    b"zstd": lambda data: zstandard.compress(data[:5]) + zstandard.compress(data[5:]),
    b"gzip, identity,zstd": lambda data: zstandard.compress(gzip.compress(data)),
}
CUTS = st.lists(st.integers(0, 200), max_size=12).map(sorted)


def pieces(data, cuts):
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@given(st.sampled_from(list(PACKERS)), st.binary(), st.integers(1, 5000), CUTS)
def test_decoding_does_not_depend_on_chunks(encoding, data, times, cuts):
    decoder, packed = Decoder(encoding, 2**30), PACKERS[encoding](data * times)
    assert b"".join(piece for chunk in pieces(packed, cuts) for piece in decoder.feed(chunk)) == data * times


@pytest.mark.parametrize("encoding", PACKERS)
def test_decoding_stops_soon_after_its_limit(encoding):
    made = []
    with pytest.raises(OverflowError):
        made.extend(map(len, Decoder(encoding, 2**20).feed(PACKERS[encoding](bytes(2**25)))))
    assert sum(made) < 2**23


@pytest.mark.parametrize("encoding", [*PACKERS, b"novel", b"gzip," * 9])
def test_what_is_not_in_its_encoding_is_undecodable(encoding):
    with pytest.raises(UndecodableError):
        list(Decoder(encoding, 2**20).feed(b'{"jsonrpc":"2.0","method":"ping"}'))


@given(
    st.sampled_from([b"", b": hi\n", b": hi\n\n", b"retry: 5\n\n", b"\xef\xbb\xbf", b"id: 1\ndata:\n\n"]),
    st.sampled_from([b"event: endpoint\ndata: /old\n\n", b"data:/old\n: note\nevent:endpoint\n\n"]),
    st.sampled_from([b"\n", b"\r", b"\r\n"]),
    CUTS,
)
def test_only_the_endpoint_of_a_legacy_stream_changes(before, endpoint, line_end, cuts):
    first, rest = (before + endpoint).replace(b"\n", line_end), b"data: /old and on".replace(b"\n", line_end)
    stream = legacy.Stream(lambda reference: b"/new" + reference)
    forwarded = b"".join(stream.forward(chunk, False) for chunk in pieces(first + rest, cuts))
    assert forwarded == first.replace(b"/old", b"/new/old") + rest


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("listen = ':1'\nheaders.Authorization = 'Bearer x'", "Configure callers"),
        ("listen = ':1'\nservers.a.target = 'http://u:p@localhost'", "credential that is added for a"),
        ("listen = '0.0.0.0:1'\nservers.a.target = 'http://localhost/?api_key=x'", "credential that is added for a"),
        ('headers.X = "a\\nb"', "line break"),
        ("headers.Content-Length = '1'", "cannot be set"),
        ("servers.'a/b'.target = 'http://localhost'", "cannot be a path"),
        ("servers.a = { target = 'https://localhost', ca_file = 'none.pem' }", "Could not load ca_file"),
        ("servers.a = { target = 'https://localhost', client_cert = 'config.toml' }", "Could not load the certificate"),
        ("tls_cert = 'none.pem'", "Could not load the certificate"),
        ("tls_key = 'key.pem'", "Set tls_cert too"),
        ("egress_proxy = 'ftp://localhost'", "egress proxy"),
        ("public_url = 'gateway'", "public_url"),
        ("trusted_proxies = ['front']", "trusted_proxies"),
        ("caller_header = 'X-User'", "Anyone could send"),
        ("callers = { a.key = 'same', b.key = 'same' }", "same key"),
        ("callers.a.key = ' '", "empty"),
        ("jwt = { issuer = 'http://login.example', audience = 'a' }", "Use an https:// URL"),
        ("workers = 0", "workers"),
    ],
)
def test_unsafe_or_unusable_settings_are_refused(home, config, said):
    home.mkdir()
    (home / "config.toml").write_text(config)
    with pytest.raises(AuditError, match=re.escape(said)):
        listener_tls(ProxyConfig(load(target="http://localhost")).settings)


@pytest.mark.parametrize(
    "more", [{"listen": "127.0.0.1:1"}, {"allow_anonymous": True}, {"callers": {"a": {"key": "a-key"}}}]
)
def test_a_credential_may_be_added_on_loopback_for_known_callers_or_on_request(more):
    site = ProxyConfig(
        load(**{"target": "http://localhost", "listen": ":1", "headers": {"X-Api-Key": "x-value"}, **more})
    )
    assert "x-value" in site.secrets


@pytest.mark.parametrize(("host", "direct"), [("far.example", False), ("near.example", True), ("[::1]:9", True)])
def test_the_environments_proxy_is_for_other_machines(monkeypatch, host, direct):
    monkeypatch.setenv("http_proxy", "localhost:9")
    monkeypatch.setenv("no_proxy", "near.example")
    [route] = ProxyConfig(load(target=f"http://{host}")).routes.all.values()
    assert (route.upstream.transport.egress is None) == direct


async def test_the_default_transport_works_in_a_plain_httpx_client():
    async def body():
        yield b'{"id":'
        yield b"7}"

    with (
        Scripted() as one,
        Scripted(lambda request: (request.stream(), request.chunk(b"a"), request.chunk(b""))) as two,
    ):
        async with httpx.AsyncClient(transport=DirectTransport()) as client:
            for _ in range(2):
                assert (await client.post(f"{one.url}/mcp?a=%7e", content=body())).json()["id"] == 7
                assert (await client.get(two.url)).text == "a"
            assert (len(one.connections), one.requests[0].target) == (1, "/mcp?a=%7e")
            with pytest.raises(httpx.LocalProtocolError):
                await client.get(two.url, headers={"a": "b\r\nc: d"})
            two.script = lambda request: request.stream()
            with pytest.raises(httpx.ReadTimeout):
                await client.get(two.url, timeout=0.05)
