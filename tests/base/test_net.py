import sys

import pytest

from mcp_audit.base import net


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems may hand out a port that is in TIME_WAIT.")
def test_a_free_port_is_handed_out_once():
    ports = [net.free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)


def test_a_server_can_listen_on_a_free_port():
    port = net.free_port()
    with net.bind(f"127.0.0.1:{port}", "--listen") as listener:
        assert listener.getsockname() == ("127.0.0.1", port)
