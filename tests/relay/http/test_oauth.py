"""Discovery, sign-in and a tool call by the official client, against a local authorization server."""

import asyncio
import json
import time
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer

from mcp_audit.base.net import free_port
from tests.support.upstream import JSON, Proxy, Scripted, serving

METADATA = "/.well-known/oauth-protected-resource"


class AuthorizationServer(Scripted):
    """Signs everyone in as erin, with a token whose audience is the resource that the client asked for."""

    def __init__(self):
        super().__init__(self._handle)
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.issued = []

    async def verify_token(self, token):
        claims = jwt.decode(token, self.key.public_key(), ["ES256"], options={"verify_aud": False})
        return AccessToken(token=token, client_id="client", scopes=[], resource=claims["aud"])

    def _handle(self, request):
        url = urlsplit(request.target)
        asked = dict(parse_qsl(url.query or request.body.decode()))
        if url.path == "/authorize":
            back = urlencode({"code": "a-code", "state": asked["state"], "iss": self.url})
            return request.reply(b"", 302, f"Location: {asked['redirect_uri']}?{back}")
        if url.path == "/register":
            return request.reply(json.dumps({**request.json, "client_id": "client"}).encode(), 201)
        if url.path == "/token":
            claims = {"iss": self.url, "sub": "erin", "aud": asked["resource"], "exp": int(time.time()) + 300}
            self.issued.append(jwt.encode(claims, self.key, "ES256"))
            return request.reply(json.dumps({"access_token": self.issued[-1], "token_type": "Bearer"}).encode())
        document = {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            "keys": [jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)],
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register",
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
        }
        return request.reply(json.dumps(document).encode())


def greeter(**options):
    server = MCPServer("greeter", log_level="CRITICAL", **options)
    server.tool("greet")(lambda: "Hello.")
    return server.streamable_http_app()


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        issuer, scripted, port = (
            stack.enter_context(AuthorizationServer()),
            stack.enter_context(Scripted()),
            free_port(),
        )

        def protected(checks_audience, resource=None):
            own = free_port()
            auth = AuthSettings(
                issuer_url=issuer.url,
                resource_server_url=resource or f"http://127.0.0.1:{own}/mcp",
                validate_token_resource=checks_audience,
            )
            return stack.enter_context(serving(greeter(auth=auth, token_verifier=issuer), own)) + "/mcp"

        lenient = protected(False)
        config = f"""
            target = "{lenient}"
            servers.lenient = {{ target = "{lenient}" }}
            servers.strict.target = "{protected(True)}"
            servers.told.target = "{protected(True, f"http://127.0.0.1:{port}/told")}"
            servers.untouched = {{ target = "{lenient}", oauth_rewrite = false }}
            servers.scripted.target = "{scripted.url}/mcp"
        """
        proxy = stack.enter_context(Proxy(tmp_path_factory.mktemp("oauth") / "home", config=config, port=port))
        yield SimpleNamespace(proxy=proxy, issuer=issuer, lenient=lenient, scripted=scripted)


async def sign_in_and_greet(url):
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False, verify=False) as browser:
        visits = []

        async def open_url(page):
            visits.append(asyncio.create_task(browser.get(page)))

        async with Client(url, auth=BrowserAuth("tests", open_url=open_url)) as client:
            greeting = await client.call_tool("greet")
        await asyncio.gather(*visits)
    return greeting.content[0].text


@pytest.mark.parametrize("path", ["/mcp", "/", "/lenient", "/told"])
async def test_the_official_client_signs_in_through_the_proxy(world, path):
    before = len(world.proxy.items("calls", "tool:greet status:ok"))
    assert await sign_in_and_greet(world.proxy.url + path) == "Hello."
    assert world.proxy.calls("tool:greet status:ok", before + 1)[-1]["caller"].startswith("credential-")
    assert not world.proxy.holds(world.issuer.issued[-1].rpartition(".")[2])


async def test_a_server_that_insists_on_its_own_audience_rejects_the_token(world):
    issued = len(world.issuer.issued)
    with pytest.raises(Exception, match="token was rejected"):
        await sign_in_and_greet(f"{world.proxy.url}/strict")
    assert len(world.issuer.issued) > issued
    assert world.proxy.calls("server:strict caller:credential-* status:401")


def test_the_rewrite_can_be_turned_off(world):
    challenge = world.proxy.client.post("/untouched").headers["www-authenticate"]
    assert f"{world.lenient.removesuffix('/mcp')}{METADATA}/mcp" in challenge
    assert world.proxy.client.get(f"{METADATA}/untouched").json()["resource"] == world.lenient


@pytest.mark.parametrize("kept_at", [METADATA, f"{METADATA}/mcp", f"/mcp{METADATA}", f"{METADATA}/other"])
def test_metadata_is_found_wherever_the_server_keeps_it(world, kept_at):
    def script(request):
        if request.target == kept_at:
            return request.reply(b'{"resource":"%b/mcp","n":1.0}' % world.scripted.url.encode())
        challenge = f'WWW-Authenticate: Bearer resource_metadata="{world.scripted.url}{kept_at}", scope="a b"'
        return request.reply(b"", 401, challenge, JSON)

    world.scripted.script = script
    _, pointer, *rest = world.proxy.client.post("/scripted").headers["www-authenticate"].split('"')
    assert (pointer.startswith(world.proxy.url), rest) == (True, [", scope=", "a b", ""])
    assert world.proxy.client.get(pointer).text == f'{{"resource":"{world.proxy.url}/scripted","n":1.0}}'


async def test_the_official_client_signs_in_to_the_proxy_itself(world, home):
    port = free_port()
    with serving(greeter()) as url:
        config = f"jwt = {{ issuer = '{world.issuer.url}', audience = 'http://127.0.0.1:{port}/mcp' }}"
        with Proxy(home, "--target", f"{url}/mcp", config=config, port=port) as proxy:
            assert await sign_in_and_greet(f"{proxy.url}/mcp") == "Hello."
            assert proxy.recorded("tool:greet")["caller"] == "erin"
