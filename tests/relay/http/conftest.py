import itertools
import sys

import pytest
import trustme

from mcp_audit.base.net import free_port
from tests.support.cli import COMMAND
from tests.support.upstream import Proxy, Scripted, answer, egress_script, serving_as

_numbers = itertools.count()


def pytest_generate_tests(metafunc):
    if "front" in metafunc.fixturenames:
        servers = ["direct", "tunnel"] + ([] if metafunc.definition.get_closest_marker("own_server") else ["uvicorn"])
        metafunc.parametrize("front", servers, indirect=True, scope="session")


@pytest.fixture(scope="session")
def front(request, tmp_path_factory):
    """A proxy with several routes to one scripted server: directly, through an egress proxy, or under stock uvicorn."""
    folder, authority, is_tunnel = tmp_path_factory.mktemp("front"), trustme.CA(), request.param == "tunnel"
    authority.cert_pem.write_to_path(folder / "ca.pem")
    tls = serving_as(authority.issue_cert("127.0.0.1")) if is_tunnel else None
    with Scripted(tls=tls) as server, Scripted(egress_script) as egress:
        config = f"""
            target = "{server.url}/mcp"
            name = "scripted"
            ca_file = '{folder}/ca.pem'
            {f"egress_proxy = '{egress.url}'" if is_tunnel else ""}
            pass_paths = ["/oauth"]
            allow_origins = ["https://app.example"]
            allow_hosts = ["mcp.example"]
            [servers.named]
            target = "{server.url}/v1/mcp?tenant=a%2Fb&api_key=query-secret-123"
            headers = {{ Authorization = "Bearer upstream-secret-123" }}
            [servers.plain]
            target = "{server.url}/sse"
            [servers.impatient]
            target = "{server.url}/mcp"
            read_timeout = "200ms"
            [servers.down]
            target = "http://localhost:{free_port()}/mcp"
            {"egress_proxy = ''" if is_tunnel else ""}
        """
        # Nothing listens there: every test shows that a target on loopback is reached directly.
        env = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), f"http://127.0.0.1:{free_port()}")
        env |= {"NO_PROXY": "", "no_proxy": ""}
        command = [sys.executable, "-m", "tests.support.under_uvicorn"] if request.param == "uvicorn" else COMMAND
        with Proxy(folder / "home", config=config, env=env, command=command) as proxy:
            yield proxy, server
        assert "Traceback" not in proxy.log


@pytest.fixture
def proxy(front):
    return front[0]


@pytest.fixture
def server(front):
    front[1].script, front[1].requests = answer, []
    return front[1]


@pytest.fixture
def tool():
    """A name by which a test finds its own calls in a shared record."""
    return f"tool_{next(_numbers)}"
