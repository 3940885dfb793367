"""Named readers, through the real application."""

import re
from contextlib import asynccontextmanager

import httpx
import pytest
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import loader, state
from mcp_audit.interfaces.api.app import create_app, endpoints
from mcp_audit.protocol.events import Noted, Peer
from mcp_audit.protocol.trail_topics import START
from mcp_audit.record.opening import open_store
from mcp_audit.relay.http.reader_settings import ReaderSettings
from tests.support.approvals import held_calls
from tests.support.issuer import Issuer
from tests.support.traffic import Traffic, notification, request, result, stateless

FRONT_PROXY = {"caller_header": "X-User", "trusted_proxies": ["127.0.0.1"]}
GROUPS = {"finance": ["alice"], "others": ["outsider"]}


def with_table(settings, **table):
    loaded = loader.load_table(table, settings.home / "config.toml", {"home": settings.home})
    return replace(loaded, db=settings.db)


def key_of(name):
    return {"authorization": f"Bearer {name}-key"}


@asynccontextmanager
async def serving(settings, **table):
    settings = with_table(settings, **table)
    async with open_store(settings) as record:
        app = create_app(settings, record)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1/api/v1/") as client:
            client.app, client.record = app, record
            client.admin = {"authorization": f"Bearer {state.admin_token(settings)}"}
            yield client


def record_side(traffic, word, trace, **peer):
    """Traffic of every kind. Its names hold `word`, and its payloads `word-payload`."""
    text, secret = f"{word}-payload", "ghp_" + (word * 36)[:33] + "A1b"
    for version in ("1", "2"):
        tool = {"name": f"{word}_tool", "description": text + version, "inputSchema": {"type": "object"}}
        listing = traffic.http(request("tools/list", _meta=stateless(f"{word}-client")), **peer)
        listing.reply(result(resultType="complete", tools=[tool]))
    traffic.call(f"{word}_tool", {"note": text, "token": secret}, text, failed=True, client=f"{word}-client", **peer)
    meta = stateless(f"{word}-client", traceparent=f"00-{'a' * 32}-{'1' * 16}-01")
    traffic.http(request("resources/read", uri=f"file:///{text}", _meta=meta), headers={"x-note": text}, **peer).reply(
        result(resultType="complete", contents=[])
    )
    process = traffic.stdio(("server", text), **peer)
    process.from_client(request("initialize", capabilities={"experimental": {text: {}}}))
    process.from_server(
        result(capabilities={"experimental": {text: {}}}), notification("notifications/message", data=text)
    )
    process.from_server(text.encode(), kind="stderr")
    agent = Peer(peer["server"], "trail", peer["caller"], "user", trace_id=trace)
    traffic.append(Noted, 0, START, traffic.body({"taskIntent": text}), agent, trace)
    traffic.recorder.note("baseline/accept", {"server": f"outside {text}"})


@pytest.fixture
def two_sides(any_settings):
    with Traffic(any_settings) as traffic:
        record_side(traffic, "outside", "b" * 32, server="outside-hr", caller="outsider", token_groups=("outside",))
        record_side(traffic, "inside", "a" * 32, server="billing", caller="alice")
    return any_settings


async def walk(client, headers, searches):
    """Every operation of the OpenAPI document, with every id in the record. Gives each request and its answer."""
    record, document = client.record, (await client.get("openapi.json", headers=headers)).json()
    sessions = [f"s{number}" for number in range(1, 11)]
    calls = [str(call.id) for call in (await record.calls()).items]
    frames = [str(number) for number in range(1, await record.last_frame_id() + 1)]
    ids = {
        "sessions": sessions,
        "calls": calls,
        "frames": frames,
        "replay": calls,
        "trails": ["a" * 32, "b" * 32, *sessions],
        "baselines": ["billing", "outsid-hr", "OUTSIDE-HR"],
        "vocabulary": ["server", "method", "tool", "caller", "client", "group"],
        "approvals": ["1"],
        "findings": ["1"],
    }
    bodies = {"secrets/find": {"value": "ghp_" + ("outside" * 36)[:33] + "A1b"}, "secrets/hide": {"q": "text"}}
    answers = []
    for template, operations in document["paths"].items():
        path = template.removeprefix("/api/v1/")
        for method, operation in operations.items():
            names = {each["name"]: each["schema"] for each in operation["parameters"] if each["in"] == "query"}
            variants = [{"q": q} for q in searches] if "q" in names else [{}]
            if "format" in names:
                variants = [{"q": q, "format": each} for q in searches[:2] for each in names["format"]["enum"]]
            if "by" in names:
                variants += [{"by": "caller,client,server,tool", "q": q} for q in searches]
            if "dry_run" in names:
                variants = [{"dry_run": "true"}]
            if "a" in names:
                variants = [{"a": each, "b": each} for each in sessions]
            if path == "events":
                continue
            for some_id in ids[path.partition("/")[0]] if "{" in path else [""]:
                for params in variants:
                    url = re.sub(r"\{\w+\}", some_id, path)
                    answer = await client.request(method, url, params=params, json=bodies.get(path), headers=headers)
                    assert answer.status_code in (200, 400, 403, 404), (url, answer.text)
                    answers.append(
                        (f"{method} {url} {params}", answer.status_code, answer.text.replace(some_id or "\0", ""))
                    )
    return [*answers, ("GET events", 200, await first_events(client, headers))]


async def first_events(client, headers):
    """The stream up to its first frames. httpx's ASGI transport would wait for its end."""
    pieces = []

    async def send(message):
        pieces.append(message.get("body", b""))
        if b"data:" in pieces[-1]:
            client.app.state.stopping.set()

    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": "GET", "path": "/api/v1/events"}
    await client.app(scope | {"query_string": b"after=0", "headers": fields}, None, send)
    return b"".join(pieces).decode()


SEARCHES = ["", "-tool:none", "kind:*", "-server:billing", "-group:finance", "payload"]


@pytest.mark.parametrize("scope", ["server:billing", "-caller:outsider", "group:finance", "-group:others"])
async def test_no_route_shows_anything_outside_the_scope(two_sides, scope):
    readers = {"audrey": {"key": "audrey-key", "role": "admin", "scope": scope}}
    async with serving(two_sides, readers=readers, groups=GROUPS) as client:
        answers = await walk(client, key_of("audrey"), SEARCHES)
        for asked, _, text in answers:
            assert "outside" not in text.replace(scope, "") or "openapi" in asked or "findings/rules" in asked, asked
        assert sum("inside-payload" in text for _, _, text in answers) > 20
        for path in ("stats", "servers"):
            own = (await client.get(path, headers=key_of("audrey"))).json()
            assert sum(item["calls"] for item in own["items"]) == 5
        found = await client.get("trails", params={"q": "outside-payload"}, headers=key_of("audrey"))
        assert found.json()["items"] == []  # A call outside the scope carries this trail's id.


async def test_no_route_shows_payloads_to_a_reader_without_them(two_sides):
    readers = {"audrey": {"key": "audrey-key", "role": "admin", "payloads": False}}
    async with serving(two_sides, readers=readers) as client:
        answers = await walk(client, key_of("audrey"), SEARCHES[:3])
        for asked, _, text in answers:
            assert "side-payload" not in text and "[redacted:" not in text, asked
        assert sum("inside_tool" in text for _, _, text in answers) > 20
        for path in (each.path for each in endpoints() if any(one.name == "q" for one in each.parameters)):
            for q in ("payload", "-payload", "arg.note:inside*"):
                if path != "secrets/find":
                    assert (await client.get(path, params={"q": q}, headers=key_of("audrey"))).status_code == 403, path


async def test_the_walk_finds_what_an_unlimited_reader_sees(settings):
    with Traffic(settings) as traffic:
        record_side(traffic, "outside", "b" * 32, server="outside-hr", caller="outsider")
    async with serving(settings) as client:
        answers = await walk(client, client.admin, [""])
    showing = {re.split("[ /]", asked)[1] for asked, _, text in answers if "outside" in text}
    lists = "sessions calls frames trails baselines vocabulary servers stats replay export secrets findings events"
    assert showing >= set(lists.split())


async def test_nothing_outside_the_scope_changes_an_answer(settings):
    with Traffic(settings) as traffic:
        traffic.call("pay", server="billing")
        async with serving(settings, readers={"audrey": {"key": "audrey-key", "scope": "server:billing"}}) as client:

            async def answers():
                pulse = (await client.get("pulse", headers=key_of("audrey"))).json()["last_frame_id"]
                hidden = await client.post("secrets/hide", json={"q": "tulips"}, headers=key_of("audrey"))
                return pulse, hidden.json(), (await client.get("calls?limit=1", headers=key_of("audrey"))).json()

            before = await answers()
            traffic.call("login", {"password": "tulips"}, server="hr")
            assert await answers() == before
            assert "hidden" in (await client.post("secrets/hide", json={"q": "tulips"}, headers=client.admin)).text


def test_every_route_states_its_role():
    roles = {f"{each.method} {each.path}": each.access and each.access.role for each in endpoints()}
    assert None not in roles.values()
    assert {name for name, role in roles.items() if role == "viewer" and not name.startswith("GET")} == {
        "POST secrets/find",
        "POST secrets/hide",
    }


async def test_each_role_may_do_what_those_below_it_may(settings):
    readers = {role: {"key": f"{role}-key", "role": role} for role in ("viewer", "operator", "admin")}
    asked = ("GET", "export"), ("POST", "replay/1"), ("POST", "baselines/a/accept"), ("POST", "approvals/a/approve")
    async with serving(settings, readers=readers, callers={"agent": {"key": "agent-key"}}) as client:

        async def statuses(name):
            requests = *asked, ("DELETE", "sessions/s1")
            return [(await client.request(*each, headers=key_of(name))).status_code for each in requests]

        assert await statuses("agent") == [401] * 5
        assert await statuses("viewer") == [200, 403, 403, 403, 403]
        assert await statuses("operator") == [200, 404, 404, 404, 403]
        assert await statuses("admin") == [200, 404, 404, 404, 404]


async def test_a_token_gives_the_role_of_its_name_or_group_and_otherwise_none(settings):
    readers = {
        "security": {"group": "security", "role": "operator"},
        "Carol@example.com": {"scope": "server:billing"},
        "audrey": {"key": "audrey-key", "role": "admin"},
    }
    with Issuer() as issuer:
        jwt = {"issuer": issuer.url, "audience": "audit", "claim": "email", "groups_claim": "groups"}
        async with serving(settings, readers=readers, jwt=jwt, admin_audience="audit") as client:

            async def role(**claims):
                answer = await client.get("me", headers=issuer.bearer(**claims))
                return answer.json().get("role", answer.status_code)

            assert await role(groups=["security"]) == "viewer"
            assert await role(email="dan@example.com", groups=["security"]) == "operator"
            assert [await role(email=name) for name in ("dan@example.com", "audrey", "security")] == [403] * 3
            assert await role(aud="other") == 401
        async with serving(settings, readers=readers, jwt=jwt, admin_audience="page") as client:
            assert (await role(), await role(aud="page")) == (401, "viewer")
        async with serving(settings, readers=readers, jwt=jwt, **FRONT_PROXY) as client:
            assert await role() == 401
        with pytest.raises(AuditError, match="admin_audience"):
            ReaderSettings.of(with_table(settings, readers=readers, jwt=jwt))


async def test_where_there_are_readers_the_metrics_need_one_without_a_scope(settings):
    readers = {
        "audrey": {"key": "audrey-key", "scope": "server:shop"},
        "scraper": {"key": "scraper-key", "payloads": False},
    }
    async with serving(settings, readers=readers) as client:
        tried = {}, key_of("audrey"), key_of("scraper"), client.admin
        answers = [await client.get("http://127.0.0.1/metrics", headers=each) for each in tried]
        assert [answer.status_code for answer in answers] == [401, 403, 200, 200]
        assert (await client.get("http://127.0.0.1/healthz")).status_code == 200


async def test_a_header_counts_only_from_a_trusted_proxy_and_from_our_own_page(settings):
    async with serving(settings, readers={"sam": {"role": "admin"}}, **FRONT_PROXY) as client:

        async def status(*fields):
            return (await client.delete("sessions/s1", headers=[("x-user", "sam"), *fields])).status_code

        for own in ((), [("sec-fetch-site", "same-origin")], [("origin", "http://127.0.0.1")]):
            assert await status(*own) == 404
        for other in ("cross-site", "same-site"):
            assert await status(("sec-fetch-site", other)) == 403
        for origin in ("https://other.example", "http://127.0.0.1:3000", "null"):
            assert await status(("origin", origin)) == 403
        assert await status(("host", "rebound.example"), ("sec-fetch-site", "same-origin")) == 403
        assert await status(("x-user", "sam")) == 401
    async with serving(settings, readers={"sam": {}}, **FRONT_PROXY | {"trusted_proxies": ["10.0.0.1"]}) as client:
        assert await status() == 401


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"key": "k", "scope": "tool:pay"}, "only have the keys"),
        ({"key": "k", "scope": "billing"}, "only have the keys"),
        ({"key": "k", "scope": " "}, "scope is empty"),
        ({"key": "k", "scope": "-group:contractor"}, "no group"),
        ({"key": "k", "role": "owner"}, "cannot be 'owner'"),
        ({"key": "agent-key"}, "same key as callers.agent"),
        ({"key": " "}, "readers.audrey.key: it is empty"),
        ({}, "Nobody can sign in"),
    ],
)
def test_a_reader_that_cannot_work_is_refused(settings, entry, reason):
    with pytest.raises(AuditError, match=reason):
        ReaderSettings.of(with_table(settings, readers={"audrey": entry}, callers={"agent": {"key": "agent-key"}}))


async def test_an_operator_approves_only_the_calls_of_others_in_their_scope(settings):
    readers = {
        "Alice": {"key": "alice-key", "role": "operator"},
        "bob": {"key": "bob-key", "role": "operator", "scope": "server:billing"},
        "sam": {"key": "sam-key", "role": "operator", "scope": "server:files"},
    }
    with held_calls(settings, one={"path": "/a"}):
        async with serving(settings, readers=readers) as client:
            for name, waiting, status in (("alice", 1, 403), ("bob", 0, 404), ("sam", 1, 200)):
                assert len((await client.get("approvals", headers=key_of(name))).json()["items"]) == waiting
                assert (await client.get("pulse", headers=key_of(name))).json()["approvals"] == waiting
                assert (await client.post("approvals/one/approve", headers=key_of(name))).status_code == status
            assert (await client.record.frames("method:approval/granted")).items[0].data["by"] == "sam"
