import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import trustme
import yaml

from tests.ops.stack import DOCKER, ROOT, proxy_service
from tests.support.upstream import Proxy, Scripted, call

DOCKERFILE = (ROOT / "Dockerfile").read_text()
TRAFFIC = "mcp_audit.interfaces.demo.traffic"


def test_no_port_leaves_loopback(compose):
    ports = [(name, port) for name, service in compose().items() for port in service.get("ports", ())]
    assert [(name, port["target"]) for name, port in ports if port.get("host_ip") != "127.0.0.1"] == []


def test_grafana_has_no_account_and_visitors_only_look(compose):
    variables = compose()["grafana"]["environment"]
    assert variables["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert variables["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"
    assert not [name for name in variables if "PASSWORD" in name]


def test_provisioning_names_what_compose_provides(compose):
    services = compose()
    mounts = {mount["target"]: Path(mount["source"]) for mount in services["grafana"]["volumes"]}

    def provisioned(kind):
        [path] = mounts[f"/etc/grafana/provisioning/{kind}"].iterdir()
        return yaml.safe_load(path.read_text())

    [provider], [source] = provisioned("dashboards")["providers"], provisioned("datasources")["datasources"]
    first_page = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[provider["options"]["path"]] / first_page.relative_to(provider["options"]["path"])).is_file()
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    config = yaml.safe_load((Path(services["prometheus"]["volumes"][0]["source"]) / "prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    admin_port = re.search(r"MCP_AUDIT_ADMIN_LISTEN=(:\d+)", DOCKERFILE)[1]
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": [f"proxy{admin_port}"]}]
    assert services["proxy"]["entrypoint"][1] == f"http://demo{services['demo']['entrypoint'][-1]}/mcp"


def test_the_build_context_is_what_the_image_copies():
    copied = {
        path for line in re.findall(r"^COPY (?!--from)(?:--\S+ )?(.*) \S+$", DOCKERFILE, re.M) for path in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / path).exists() for path in copied)


@pytest.mark.parametrize("way", ["target", "file", "named file", "servers"])
def test_a_real_server_gets_none_of_the_demos_traffic(compose, home, way):
    with Scripted() as real, Scripted() as demo:
        home.mkdir()
        target, variables = f"{real.url}/mcp", {}
        service = compose(**{"MCP_AUDIT_TARGET": target} if way == "target" else {})["proxy"]
        if way == "file":
            (home / "config.toml").write_text(f'target = "{target}"')
        if way == "named file":
            (home / "team.toml").write_text(f'target = "{target}"')
            variables["MCP_AUDIT_CONFIG"] = home / "team.toml"
        if way == "servers":
            variables["MCP_AUDIT_SERVERS"] = json.dumps({"mcp": {"target": target}})
        with proxy_service(service, home, f"{demo.url}/mcp", **variables) as (process, url, _):
            httpx.post(f"{url}/mcp", json=call("mine"), timeout=30).raise_for_status()
            assert not [child for child in process.children(recursive=True) if TRAFFIC in child.cmdline()]
        assert [request.json for request in real.requests] == [call("mine")]
        assert not demo.requests


def health(port, **variables):
    variables["MCP_AUDIT_ADMIN_LISTEN"] = f":{port}"
    return subprocess.run([sys.executable, DOCKER / "healthcheck.py"], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("tls", [False, True])
def test_the_health_check_follows_the_admin_listener(home, tmp_path, tls):
    pem = str(tmp_path / "admin.pem")
    trustme.CA().issue_cert("audit.example.com").private_key_and_cert_chain_pem.write_to_path(pem)
    variables = {"MCP_AUDIT_ADMIN_TLS_CERT": pem, "MCP_AUDIT_ADMIN_TLS_KEY": pem} if tls else {}
    with Scripted() as server, Proxy(home, "--target", server.url, env=variables) as proxy:
        port = proxy.admin_url.rpartition(":")[2]
        well = health(port, http_proxy=server.url, https_proxy=server.url, **variables)
    assert (well.returncode, json.loads(well.stdout)["status"]) == (0, "ok")
    gone = health(port, **variables)
    assert gone.returncode == 1
    assert "does not answer" in gone.stderr
