import json
import time
from types import SimpleNamespace

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from mcp_audit.base.net import free_port
from tests.support.issuer import Issuer
from tests.support.upstream import JSON, Proxy, Scripted, answer, call, http_request, read_until, result

ALICE = {"authorization": "Bearer alice-key-123"}
BOB = {"authorization": "bearer  bob-key-123"}
SCOPES = ["a:/b", "c"]
APP = "https://app.example"
PUBLIC = "https://gateway.example/audit"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Scripted() as server, Issuer() as issuer:
        config = f"""
            public_url = "{PUBLIC}"
            trusted_proxies = ["127.0.0.2/31"]
            allow_origins = ["{APP}"]
            caller_header = "X-User"
            jwt = {{ issuer = "{issuer.url}", audience = ["second", "audit"], claim = "email", scopes = {SCOPES} }}
            callers = {{ alice.key = "alice-key-123", bob.key = "bob-key-123" }}
            servers.open = {{ target = "{server.url}/mcp", pass_paths = ["/token"] }}
            servers.keyed = {{ target = "{server.url}/mcp", headers.X-Api-Key = "upstream-key-123" }}
            servers.down = {{ target = "http://127.0.0.1:{free_port()}/mcp" }}
            rules = [
                {{ action = "deny", match = "tool:delete_* -caller:alice", reason = "Deletes need an operator." }},
                {{ action = "deny", match = "client:unvetted method:tools/call" }},
            ]
            limits = [{{ match = "tool:scarce", rate = "1/h" }}]
        """
        with Proxy(tmp_path_factory.mktemp("team") / "home", config=config) as proxy:
            yield SimpleNamespace(proxy=proxy, server=server, issuer=issuer)
        assert "Traceback" not in proxy.log


@pytest.fixture
def proxy(team):
    return team.proxy


@pytest.fixture
def server(team):
    team.server.script, team.server.requests = answer, []
    return team.server


def identity(proxy, tool):
    session = proxy.api(f"sessions/{proxy.recorded(f'tool:{tool}')['session_id']}")
    return session["caller"], session["identity"]


@pytest.mark.parametrize(
    ("headers", "forwarded"),
    [
        (ALICE, None),
        ({"x-mcp-audit-key": "alice-key-123", "authorization": "Bearer the-servers-own"}, "Bearer the-servers-own"),
        ({"x-mcp-audit-key": "alice-key-123", **ALICE}, None),
    ],
)
def test_a_key_names_its_caller_and_is_never_forwarded(proxy, server, tool, headers, forwarded):
    proxy.client.post("/open", json=call(tool), headers=headers).raise_for_status()
    assert server.requests[0].headers.get("authorization") == forwarded
    assert "x-mcp-audit-key" not in server.requests[0].headers
    assert identity(proxy, tool) == ("alice", "key")
    assert not proxy.holds("alice-key-123")


@pytest.mark.parametrize(
    ("headers", "how"),
    [({}, "address"), ({"authorization": "Bearer alice"}, "credential"), ({"x-user": "alice"}, "address")],
)
def test_an_unknown_caller_gets_401_and_is_recorded(proxy, server, tool, headers, how):
    reply = proxy.client.post("/keyed", json=call(tool, 7), headers=headers)
    assert (reply.status_code, reply.json()["id"], server.requests) == (401, 7, [])
    assert proxy.recorded(f"tool:{tool}")["status"] == "denied"
    assert identity(proxy, tool)[1] == how


def test_a_strangers_large_body_is_not_kept(proxy, tool):
    assert proxy.client.post("/open", json=call(tool, text="filler" * 10**6)).status_code == 401
    assert proxy.recorded(f"tool:{tool}")["request_bytes"] > 6 * 10**6
    assert not proxy.holds("fillerfiller")


def test_a_verified_token_names_its_caller_and_is_not_forwarded(team, proxy, server, tool):
    headers = team.issuer.bearer()
    for name in ("other", tool):
        proxy.client.post("/open", json=call(name), headers=headers).raise_for_status()
    assert [request.headers.get("authorization") for request in server.requests] == [None, None]
    assert identity(proxy, tool) == ("carol@example.com", "jwt")


@pytest.mark.parametrize(
    "changes",
    [
        *({"exp": 1}, {"exp": None}, {"nbf": 2**33}, {"aud": "other"}, {"aud": None}, {"iss": "other"}),
        *({"email": None}, {"algorithm": "none"}, {"algorithm": "HS256", "key": "k" * 32}),
        {"key": ec.generate_private_key(ec.SECP256R1())},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_bad_token_is_refused_and_its_claims_are_not_believed(team, proxy, server, tool, changes):
    reply = proxy.client.post("/open", json=call(tool), headers=team.issuer.bearer(**changes))
    assert (reply.status_code, server.requests) == (401, [])
    assert identity(proxy, tool)[1] == "credential"


def test_a_rotated_key_is_fetched_and_a_token_stops_working_when_it_expires(team, proxy, server):
    team.issuer.keys["second"] = ec.generate_private_key(ec.SECP256R1())
    assert proxy.client.post("/open", json=call("any"), headers=team.issuer.bearer(kid="second")).status_code == 200
    expires = time.time() + 0.3
    headers = team.issuer.bearer(exp=expires)
    while time.time() <= expires:
        proxy.client.post("/open", json=call("any"), headers=headers)
        time.sleep(0.02)
    assert proxy.client.post("/open", json=call("any"), headers=headers).status_code == 401


@pytest.mark.parametrize("path", ["/open", "/audit/open"])
def test_the_challenge_leads_to_the_issuer(team, proxy, path):
    metadata = "/.well-known/oauth-protected-resource/audit/open"
    assert (
        f'resource_metadata="https://gateway.example{metadata}"' in proxy.client.post(path).headers["www-authenticate"]
    )
    document = proxy.client.get(metadata).json()
    assert (document["resource"], document["authorization_servers"]) == (f"{PUBLIC}/open", [team.issuer.url])


def test_the_challenge_and_the_metadata_name_the_scopes(proxy):
    assert proxy.client.post("/open").headers["www-authenticate"].endswith(', scope="a:/b c"')
    assert proxy.client.get("/.well-known/oauth-protected-resource/open").json()["scopes_supported"] == SCOPES


@pytest.mark.parametrize(
    ("method", "path", "who", "status"),
    [
        *(("POST", "/open", {}, 401), ("POST", "/open", BOB, 200), ("POST", "/down", ALICE, 502)),
        *(("POST", "/nowhere", ALICE, 404), ("GET", "/.well-known/oauth-protected-resource/open", {}, 200)),
    ],
)
def test_a_browser_at_an_allowed_origin_can_read_our_own_answers(proxy, server, method, path, who, status):
    def send(origin):
        body = call("delete_page") if method == "POST" else None
        return proxy.client.request(method, path, json=body, headers={**who, "origin": origin})

    reply = send(APP)
    assert (reply.status_code, reply.headers["access-control-allow-origin"], server.requests) == (status, APP, [])
    assert "www-authenticate" in reply.headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in send("https://other.example").headers


@pytest.mark.parametrize("path", ["/down", "/nowhere", "/.well-known/oauth-protected-resource/open"])
def test_a_preflight_that_no_server_answers_lets_the_request_follow(proxy, server, path):
    asked = {"origin": APP, "access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    reply = proxy.client.options(path, headers=asked)
    assert (reply.status_code, reply.headers["access-control-allow-headers"]) == (200, "authorization")
    assert proxy.client.options(path, headers={**asked, "origin": "https://other.example"}).status_code == 403
    assert not server.requests


def test_a_servers_reply_gets_no_cors_headers_from_us(proxy, server):
    reply = proxy.client.post("/open", json=call("any"), headers={**ALICE, "origin": APP})
    assert reply.content == result() and "access-control-allow-origin" not in reply.headers


def test_discovery_and_preflight_need_no_caller_and_get_no_credential(proxy, server):
    proxy.client.get("/keyed/.well-known/anything", headers={"mcp-session-id": "anothers"}).raise_for_status()
    assert "mcp-session-id" not in server.requests[0].headers
    proxy.client.options("/keyed", headers={"access-control-request-method": "POST"}).raise_for_status()
    assert [request.headers.get("x-api-key") for request in server.requests] == [None, None]
    assert proxy.client.request("GET", "/keyed/.well-known/anything", json=call("any")).status_code == 413
    assert proxy.client.post("/keyed/.well-known/anything", json=call("any")).status_code == 401


def test_a_trusted_proxy_names_the_caller_and_the_address(proxy, server, tool):
    headers = {"x-user": "dave", "x-forwarded-for": "192.0.2.1, 198.51.100.7:4711, 127.0.0.3"}
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2", verify=False)) as front:
        front.post(f"{proxy.url}/open", json=call(tool), headers=headers).raise_for_status()
    assert "x-user" not in server.requests[0].headers
    session = proxy.api(f"sessions/{proxy.recorded(f'tool:{tool}')['session_id']}")
    assert (session["caller"], session["identity"], session["address"]) == ("dave", "header", "198.51.100.7")


def test_rewritten_urls_name_the_public_url(proxy, server):
    server.script = lambda request: request.reply(b"", 307, f"Location: {server.url}/mcp/")
    assert proxy.client.post("/open", headers=ALICE).headers["location"] == f"{PUBLIC}/open/mcp/"


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
@pytest.mark.parametrize("path", ["/open", "/keyed", "/open?session_id=decoy"])
def test_one_caller_cannot_use_anothers_session(proxy, server, tool, method, path):
    server.script = lambda request: request.reply(result(), 200, JSON, f"Mcp-Session-Id: {tool}")
    proxy.client.post("/open", json=call("any"), headers=ALICE)
    assert proxy.client.request(method, path, headers={**BOB, "mcp-session-id": tool}).status_code == 403
    assert len(server.requests) == 1
    assert (
        proxy.client.request(method, path.partition("?")[0], headers={**ALICE, "mcp-session-id": tool}).status_code
        == 200
    )


def test_a_server_that_echoes_a_respelt_id_does_not_change_its_owner(proxy, server, tool):
    server.script = lambda request: request.reply(result(), 200, JSON, f"Mcp-Session-Id: {tool}")
    proxy.client.post("/open", json=call("any"), headers=ALICE)
    proxy.client.post("/open", json=call("any"), headers={**BOB, "mcp-session-id": tool.upper()})
    assert proxy.client.post("/open", json=call("any"), headers={**BOB, "mcp-session-id": tool}).status_code == 403


def legacy_script(request):
    if request.method == "POST":
        return request.reply(b"Accepted", 202)
    request.stream()
    return request.chunk(b"event: endpoint\ndata: /messages?session_id=abc\n\n")


def test_one_caller_cannot_use_anothers_legacy_session(proxy, server):
    server.script = legacy_script
    with proxy.raw(http_request("/open", b"", "Authorization: Bearer alice-key-123", method="GET")) as stream:
        read_until(stream, rb"data: /audit/open/messages\?session_id=abc")
        queries = {"session_id=abc": 403, "x=1&session_id=%61bc": 403, "session_id=ABC": 404}
        for query, status in queries.items():
            assert proxy.client.post(f"/open/messages?{query}", json=call("any"), headers=BOB).status_code == status
        with_decoy = proxy.client.post("/open/messages?session_id=abc", headers={**BOB, "mcp-session-id": "decoy"})
        assert with_decoy.status_code == 403
        assert proxy.client.post("/open/messages?session_id=abc", json=call("any"), headers=ALICE).status_code == 202


def test_a_denied_call_gets_its_reason_and_never_reaches_the_server(proxy, server):
    error = proxy.client.post("/open", json=call("delete_all", 7), headers=BOB).json()
    assert (error["id"], error["error"]["message"], server.requests) == (7, "Deletes need an operator.", [])
    assert proxy.client.post("/open", json=call("delete_all"), headers=ALICE).content == result()
    found = {each["caller"]: each["status"] for each in proxy.calls("tool:delete_all", 2)}
    assert found == {"bob": "denied", "alice": "ok"}


def test_a_legacy_client_gets_the_denial_on_its_stream(proxy, server):
    server.script = legacy_script
    with proxy.raw(http_request("/keyed", b"", "Authorization: Bearer bob-key-123", method="GET")) as stream:
        read_until(stream, b"session_id=abc")
        server.requests[0].chunk(b"data: half")
        assert (
            proxy.client.post("/keyed/messages?session_id=abc", json=call("delete_x"), headers=BOB).status_code == 202
        )
        server.requests[0].chunk(b" an event\n\n")
        received = read_until(stream, rb"(?s)(?=.*operator)(?=.*an event)")
        assert b"data: half an event\n\n" in received and b"event: message\ndata: {" in received
    assert (proxy.recorded("tool:delete_x")["status"], len(server.requests)) == ("denied", 1)


def test_a_rule_knows_the_client_that_began_the_session(proxy, server, tool):
    server.script = lambda request: request.reply(result(), 200, JSON, f"Mcp-Session-Id: {tool}")
    initialize = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"clientInfo": {"name": "unvetted"}}}
    proxy.client.post("/open", json=initialize, headers=ALICE)
    assert "error" in proxy.client.post("/open", json=call(tool), headers={**ALICE, "mcp-session-id": tool}).json()


def test_a_rate_limit_says_when_to_come_back(proxy, server):
    replies = [proxy.client.post("/open", json=call("scarce"), headers=who) for who in (ALICE, ALICE, BOB)]
    assert ["retry-after" in reply.headers for reply in replies] == [False, True, False]
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"delete_all","name":"fine"}}', {}),
        (b'{"jsonrpc":"2.0","id":1,', {}),
        (json.dumps(call("fine")).encode(), {"content-encoding": "novel"}),
        (json.dumps(call("fine")).encode(), {"mcp-name": "delete_all"}),
    ],
)
def test_under_rules_an_unclear_body_is_refused(proxy, server, body, headers):
    assert proxy.client.post("/open", content=body, headers={**BOB, **headers}).status_code == 400
    assert not server.requests


def test_token_requests_and_replies_pass_and_are_never_stored(proxy, server, tool):
    server.script = lambda request: request.reply(b'{"unusual_name":"opaque-grant"}')
    reply = proxy.client.post("/open/token", data={"unusual": "opaque-proof"}, headers=ALICE)
    assert (server.requests[0].body, reply.json()) == (b"unusual=opaque-proof", {"unusual_name": "opaque-grant"})
    server.script = answer
    proxy.client.post("/open/token", json=call(tool), headers=ALICE)
    assert proxy.recorded(f"tool:{tool}")["status"] == "ok"
    assert not proxy.holds("opaque-")
