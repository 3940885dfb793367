import signal
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import h2.config
import h2.connection
import h2.events
import httpx
import pytest
import trustme

from mcp_audit.base.net import free_port
from tests.support.cli import eventually
from tests.support.upstream import Proxy, Scripted, call, egress_script, result, serving_as


def serve_http2(listener, context):
    context.set_alpn_protocols(["h2"])
    with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as sock:
        peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        peer.initiate_connection()
        while data := sock.recv(2**16):
            for ended in (found for found in peer.receive_data(data) if isinstance(found, h2.events.StreamEnded)):
                peer.send_headers(ended.stream_id, [(":status", "200"), ("content-type", "application/json")])
                peer.send_data(ended.stream_id, result(text="over h2"), end_stream=True)
            sock.sendall(peer.data_to_send())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    local = authority.issue_cert("127.0.0.1", "localhost")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("client", "listener"):
        local.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    demanding = serving_as(local)
    demanding.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(demanding)
    with ExitStack() as stack:
        secure, mutual, misnamed, plain, egress = (
            stack.enter_context(server)
            for server in (
                *(
                    Scripted(tls=tls)
                    for tls in (serving_as(local), demanding, serving_as(authority.issue_cert("x.example")))
                ),
                *(Scripted(), Scripted(egress_script)),
            )
        )
        h2_listener, mute = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        threading.Thread(target=serve_http2, args=(h2_listener, serving_as(local)), daemon=True).start()
        secure_egress = stack.enter_context(Scripted(egress_script, serving_as(local)))
        refusing = stack.enter_context(Scripted(lambda request: request.reply(b"", 407)))
        member = egress.url.replace("//", "//me:pass%40word-456@")
        mute_address = f"127.0.0.1:{mute.getsockname()[1]}"
        h2_url = f"https://127.0.0.1:{h2_listener.getsockname()[1]}"
        trust = f"ca_file = '{folder}/ca.pem'"
        servers = {
            "private": f"target = '{secure.url}', {trust}",
            "untrusted": f"target = '{secure.url}'",
            "misnamed": f"target = '{misnamed.url}', {trust}",
            "mutual": f"target = '{mutual.url}', {trust}, client_cert = '{folder}/client.pem'",
            "anonymous": f"target = '{mutual.url}', {trust}",
            "mute": f"target = 'https://{mute_address}', connect_timeout = '100ms'",
            "userinfo": f"target = 'http://me:pass%40word-123@127.0.0.1:{plain.port}'",
            "tunnel": f"target = '{secure.url}/mcp', {trust}, egress_proxy = '{member}'",
            "detour": f"target = '{plain.url}/mcp', egress_proxy = '{member}'",
            "nested": f"target = '{secure.url}', {trust}, egress_proxy = '{secure_egress.url}'",
            "tunnel-untrusted": f"target = '{secure.url}', egress_proxy = '{egress.url}'",
            "tunnel-refused": f"target = '{secure.url}', egress_proxy = '{refusing.url}'",
            "detour-refused": f"target = '{plain.url}', egress_proxy = '{refusing.url}'",
            "tunnel-mute": f"target = '{secure.url}', egress_proxy = '{mute_address}', connect_timeout = '100ms'",
            "blocked": f"target = '{plain.url}', egress_proxy = 'http://127.0.0.1:{free_port()}'",
            "h2": f"target = '{h2_url}', {trust}, egress_proxy = '{secure_egress.url}'",
        }
        config = "".join(
            f"servers.{name}-{kind} = {{ {text}, http2 = {http2} }}\n"
            for name, text in servers.items()
            for kind, http2 in (("direct", "false"), ("offered", "true"))
        )
        proxy = stack.enter_context(Proxy(folder / "home", "--tls-cert", folder / "listener.pem", config=config))
        proxy.url = proxy.client.base_url = proxy.url.replace("http", "https")
        yield SimpleNamespace(proxy=proxy, egress=egress, plain=plain, secure=secure, folder=folder)


@pytest.mark.parametrize("kind", ["direct", "offered"])
@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("private", 200, "done"),
        ("mutual", 200, "done"),
        ("untrusted", 502, "For a private CA, set ca_file"),
        ("misnamed", 502, "mismatch"),
        ("anonymous", 502, "127.0.0.1"),
        ("mute", 502, "timed out"),
        ("nested", 200, "done"),
        ("tunnel-untrusted", 502, "For a private CA, set ca_file"),
        ("tunnel-refused", 502, "The egress proxy would not connect to 127.0.0.1"),
        ("detour-refused", 502, "407 Proxy Authentication Required"),
        ("tunnel-mute", 502, "timed out"),
        ("blocked", 502, "through the egress proxy: connection refused"),
    ],
)
def test_a_secure_target_works_or_says_why_not(world, kind, name, status, said):
    reply = world.proxy.client.post(f"/{name}-{kind}", json=call("any"))
    assert (reply.status_code, said in reply.text) == (status, True), reply.text


def test_an_egress_proxy_tunnels_https_and_forwards_http(world):
    for name in ("tunnel", "detour"):
        assert world.proxy.client.post(f"/{name}-direct?a=%7e", json=call("any")).content == result()
    targets = [request.target for request in world.egress.requests[-2:]]
    assert targets == [f"127.0.0.1:{world.secure.port}", f"{world.plain.url}/mcp?a=%7e"]
    assert world.secure.requests[-1].target == "/mcp?a=%7e"
    credentials = [request.headers["proxy-authorization"] for request in world.egress.requests[-2:]]
    assert credentials == ["Basic " + b64encode(b"me:pass@word-456").decode()] * 2
    assert "proxy-authorization" not in world.secure.requests[-1].headers
    assert not world.proxy.holds("word-456")


def test_http2_is_spoken_where_it_is_asked_for(world):
    for _ in range(2):
        assert world.proxy.client.post("/h2-offered", json=call("any")).content == result(text="over h2")


def test_a_password_in_the_target_is_sent_and_never_shown(world):
    world.proxy.client.post("/userinfo-direct", json=call("userinfo"))
    assert world.plain.requests[-1].headers["authorization"] == "Basic bWU6cGFzc0B3b3JkLTEyMw=="
    world.proxy.recorded("tool:userinfo")
    assert not world.proxy.holds("word-123")
    assert not world.proxy.holds("bWU6cGFzc0B3b3JkLTEyMw")


def test_sighup_renews_the_listeners_certificate(world):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    with httpx.Client(verify=trusting, trust_env=False) as client:
        with pytest.raises(httpx.ConnectError):
            client.post(f"{world.proxy.url}/private-direct")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(world.folder / "listener.pem")
        world.proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: "Settings reloaded" in world.proxy.log)
        assert client.post(f"{world.proxy.url}/private-direct", json=call("any")).content == result()
