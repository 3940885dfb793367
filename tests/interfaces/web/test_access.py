import re

import httpx
import pytest
from playwright.sync_api import expect

from mcp_audit.filters import KEYS


def test_link_signs_in_and_the_token_travels_only_as_a_header(page, site, traffic):
    traffic.call("get_order")
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(f"/#token={site.token}")
    expect(page.get_by_role("link", name="get_order")).to_be_visible()
    assert site.token not in page.url + "".join(addresses) + page.content()
    assert page.context.cookies() == []

    other = page.context.new_page()
    other.goto("/#/calls/1")
    expect(other.get_by_role("heading", name="get_order")).to_be_visible()

    other.goto("/#token=wrong")
    expect(other.get_by_role("heading", name="Tools and methods")).to_be_visible()

    other.get_by_role("button", name="Sign out").click()
    for tab in (other, page):
        expect(tab.get_by_label("Admin token")).to_be_visible()
        assert "get_order" not in tab.content()
        assert site.token not in tab.evaluate("JSON.stringify(localStorage)")


def test_link_to_a_view_leads_there_after_signing_in(page, site, traffic):
    traffic.call("get_order")
    traffic.call("drop_table", failed=True)
    page.goto("/#/calls?q=status%3Aerror")
    page.get_by_label("Admin token").fill("wröng 語")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That is not this recorder's token.")
    page.get_by_label("Admin token").fill(f" {site.token} ")
    page.keyboard.press("Enter")
    expect(page.locator(".row-link")).to_have_text(["drop_table"])


def test_token_that_no_longer_holds_leads_to_the_form(visit, site, monkeypatch):
    page = visit("calls")
    monkeypatch.setenv("MCP_AUDIT_ADMIN_TOKEN", "another-token-that-is-long-enough-to-be-allowed")
    site.restart()
    expect(page.get_by_label("Admin token")).to_be_visible()


def test_page_says_when_the_recorder_is_gone_and_goes_on_when_it_is_back(visit, site, traffic):
    page = visit("calls")
    site.stop()
    expect(page.locator("#offline")).to_contain_text("Is mcp-audit still running?")
    traffic.call("get_order")
    site.restart()
    expect(page.locator(".row-link")).to_have_text(["get_order"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_files_need_no_token_and_carry_a_strict_policy(site):
    with httpx.Client(base_url=site.url, trust_env=False) as client:
        policy = client.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        script = re.search(r'src="(static/.*main.js)"', client.get("/").text)[1]
        assert client.get(script).headers["content-type"].startswith("text/javascript")
        for path in ("/static/%2e%2e/app.py", "/static/js/main.js", script.replace("main", "none")):
            assert client.get(path).status_code == 404
        for path in ("pulse", "vocabulary", "vocabulary/tool", "frames/1"):
            assert client.get(f"/api/v1/{path}").status_code == 401


@pytest.fixture
def api(site):
    headers = {"authorization": f"Bearer {site.token}"}
    with httpx.Client(base_url=f"{site.url}/api/v1", headers=headers, trust_env=False, timeout=60) as client:
        yield client


def test_every_suggested_value_is_a_filter_for_just_that_value(api, traffic):
    tools = ["plain", "two words", 'say "hi"', "a,b", "star*", "back\\slash", "返品", "it's"]
    for tool in [*tools, "starling"]:
        traffic.call(tool)
    assert [key["name"] for key in api.get("vocabulary").json()["keys"]] == list(KEYS)
    found = [api.get("calls", params={"q": f"tool:{value}"}).json() for value in api.get("vocabulary/tool").json()]
    assert sorted([call["tool"] for call in page["items"]] for page in found) == sorted(
        [tool] for tool in [*tools, "starling"]
    )
    assert api.get("vocabulary/status", params={"containing": "ERR"}).json()[0] == "error"
    assert api.get("vocabulary/colour").status_code == 404


def test_frame_is_found_by_its_id_or_not_at_all(api, traffic):
    traffic.call("get_order")
    first = api.get("frames").json()["items"][0]
    assert api.get(f"frames/{first['id']}").json() == first
    assert {api.get(f"frames/{name}").status_code for name in ("999", "x", "9" * 30, "²")} == {404}
