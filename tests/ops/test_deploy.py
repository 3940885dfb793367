"""The settings file and the procedures of docs/deploy.md."""

import re
import shutil
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.ops.stack import ROOT
from tests.support.cli import eventually, read, run
from tests.support.issuer import Issuer
from tests.support.upstream import Proxy, Scripted, call

[SETTINGS] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
NAMES = re.findall(r"\[servers\.(\w+)\]\ntarget", SETTINGS)
SECRETS = {"GITHUB_TOKEN": "github-secret-1", "TICKETS_KEY": "tickets-secret-1", "CI_KEY": "ci-secret-1"}
SECRETS["PROMETHEUS_KEY"] = "prometheus-secret-1"
SECRETS["HOOK_SECRET"] = "whsec_" + "A" * 44
CI = {"authorization": "Bearer ci-secret-1"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The file as it is printed, but for the addresses of the servers and the issuer."""
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate, folder = authority.issue_cert("127.0.0.1"), tmp_path / "etc"
    certificate.configure_cert(serving)
    (folder / "tls").mkdir(parents=True)
    certificate.cert_chain_pems[0].write_to_path(folder / "tls/mcp.pem")
    certificate.private_key_pem.write_to_path(folder / "tls/mcp.key")
    authority.cert_pem.write_to_path(folder / "tls/internal-ca.pem")
    for name, value in (SECRETS | {"MCP_AUDIT_CONFIG": str(folder / "config.toml")}).items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        peers = {name: stack.enter_context(Scripted(tls=serving if name == "billing" else None)) for name in NAMES}
        peers["siem"] = stack.enter_context(Scripted(lambda request: request.reply()))
        peers["login"] = stack.enter_context(Issuer())
        local = re.sub(r"https://(?!mcp\.)(\w+)\.example\.com", lambda found: peers[found[1]].url, SETTINGS)
        (folder / "config.toml").write_text(local)
        trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        client = stack.enter_context(httpx.Client(verify=trust, trust_env=False, timeout=30))

        def post(proxy, server, tool, headers):
            return client.post(f"https://127.0.0.1:{proxy.port}/{server}", json=call(tool), headers=headers)

        def person(email):
            return peers["login"].bearer(aud="https://mcp.example.com", email=email)

        yield SimpleNamespace(peers=peers, client=client, post=post, person=person)


def test_the_file_serves_five_servers_to_200_people_on_two_replicas(site, tmp_path, postgres_url, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_DB", postgres_url)
    visits = [(f"user{number}@example.com", NAMES[number % 5]) for number in range(200)]

    def counted(proxy):
        key = {"authorization": "Bearer prometheus-secret-1"}
        text = site.client.get(proxy.admin_url.replace("http:", "https:") + "/metrics", headers=key).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == "mcp_audit_calls_total")

    with Proxy(tmp_path / "one", wait=False) as one, Proxy(tmp_path / "two") as two:
        one.wait_until_ready()
        for number, (email, server) in enumerate(visits):
            assert "result" in site.post((one, two)[number % 2], server, "look", site.person(email)).json()
        assert site.post(one, "wiki", "look", {}).status_code == 401
        assert "finance team" in site.post(one, "billing", "refund_order", CI).json()["error"]["message"]
        assert "result" in site.post(two, "billing", "refund_order", site.person("a@finance.example.com")).json()
        assert "error" in site.post(two, "files", "move_file", site.person("b@agency.example")).json()
        eventually(lambda: (counted(one), counted(two)) == (102, 102))
        eventually(lambda: any(b"refund_order" in request.body for request in site.peers["siem"].requests))
    assert sorted((each["caller"], each["server"]) for each in read("calls", "tool:look status:ok")) == sorted(visits)
    sent = {name: {request.headers.get("authorization") for request in site.peers[name].requests} for name in NAMES}
    assert sent == {name: {None} for name in NAMES} | {"github": {"Bearer github-secret-1"}}
    run("verify")


def test_a_restored_backup_goes_on_with_its_chain(site, home, tmp_path, monkeypatch):
    restored, checkpoint = tmp_path / "restored", tmp_path / "checkpoint"
    restored.mkdir()
    with Proxy(home) as proxy:
        site.post(proxy, "wiki", "before", CI).raise_for_status()
        run("checkpoint", "-o", checkpoint)
        run("backup", restored / "audit.db")
    run("verify", "--db", restored / "audit.db")
    for name in ("chain.key", "node.id", "redaction.key"):
        shutil.copy(home / name, restored)
    monkeypatch.setenv("MCP_AUDIT_HOME", str(restored))
    with Proxy(restored) as proxy:
        site.post(proxy, "wiki", "after", CI).raise_for_status()
    assert [each["tool"] for each in read("calls")] == ["after", "before"]
    run("verify", "--checkpoint", checkpoint)
