import re

from playwright.sync_api import expect

from mcp_audit.base import times
from mcp_audit.filters import KEYS
from tests.support.traffic import request, result, stateless


def test_empty_record_says_how_to_record_and_fills_by_itself(visit, traffic):
    for view in ("calls", "sessions", "frames", "overview"):
        page = visit(view)
        expect(page.locator(".empty")).to_contain_text("mcp-audit http --target")
    traffic.call("get_order")
    expect(page.get_by_role("link", name="get_order")).to_be_visible()
    expect(page.locator(".empty")).to_be_hidden()


def test_wrong_addresses_and_filters_say_what_is_wrong(visit, traffic):
    traffic.call("get_order")
    expect(visit("calls/99").locator(".empty")).to_contain_text("There is no call '99'")
    expect(visit("sessions/s99").locator(".empty")).to_contain_text("There is no session 's99'")
    expect(visit("constructor").locator(".empty")).to_contain_text("There is no such view")
    expect(visit("calls?q=tool:none").locator(".empty")).to_contain_text("No calls match")
    page = visit("overview?q=tol:x")
    expect(page.get_by_role("alert")).to_contain_text("'tool'")
    expect(page.get_by_role("combobox")).to_be_focused()


def test_overview_counts_sorts_and_leads_to_the_calls(visit, traffic):
    for ms in (10, 20, 30):
        traffic.call("quick", ms=ms)
    traffic.call("slow one", ms=2500, failed=True)
    page = visit("overview")
    expect(page.locator(".tile b")).to_have_text(["4", "1", "0", "2.5 s"])
    tools = page.get_by_role("table", name="Tools")
    expect(tools.locator("tbody tr").first.locator("td")).to_contain_text(["quick", "shop", "3", "0", "20 ms", "30 ms"])
    tools.get_by_role("button", name="p95").click()
    page.reload()
    expect(tools.locator(".row-link")).to_have_text(["slow one", "quick"])
    tools.get_by_role("link", name="slow one").click()
    expect(page.get_by_role("combobox")).to_have_value('server:shop tool:"slow one"')
    expect(page.locator(".row-link")).to_have_text(["slow one"])


def test_overview_estimates_tokens_where_they_leave_room_for_the_name(visit, traffic, page):
    traffic.call("wordy", text="word " * 3000)
    tools = visit("overview").get_by_role("table", name="Tools")
    expect(tools.locator("tbody td")).to_contain_text(["15.1 kB", "3.78K"])
    for width, has_tokens in ((1200, True), (960, False)):
        page.set_viewport_size({"width": width, "height": 800})
        expect(tools.get_by_role("button", name="Est. tokens")).to_be_visible(visible=has_tokens)
        assert tools.locator("tbody td").first.bounding_box()["width"] > 80


def test_step_of_a_chart_opens_its_calls(visit, traffic):
    traffic.clock = times.from_datetime(times.to_datetime(0).replace(year=2024))
    traffic.call("early", failed=True)
    traffic.clock += 9 * times.MINUTE + 58 * times.SECOND
    traffic.call("late", failed=True)
    traffic.call("fine")
    page = visit("overview?q=since:2024-01-01T00:00Z until:2024-01-01T00:10Z")
    page.get_by_role("application", name="Failures").focus()
    expect(page.locator(".chart .key b")).to_have_text(["1"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("table", name="Calls").locator(".row-link")).to_have_text(["late"])


def test_hung_call_stands_out_and_its_timer_runs_by_the_recorders_clock(visit, traffic, page):
    hung = traffic.http(request("tools/call", name="sync", _meta=stateless()))
    traffic.http(request("subscriptions/listen", 2, _meta=stateless()))
    page.add_init_script("const real = Date.now; Date.now = () => real() + 864e5")
    waiting = visit("overview").get_by_role("table", name="Waiting")
    expect(waiting.locator(".row-link")).to_have_text(["sync"])
    expect(timer := waiting.locator(".slow")).to_have_text(re.compile(r"^[1-3] min"))
    expect(timer).not_to_have_text(timer.inner_text())
    waiting.get_by_role("link", name="sync").click()
    expect(page.locator(".heading .badge")).to_have_text("pending")
    hung.reply(result(content=[{"type": "text", "text": "at last"}]))
    expect(page.locator(".heading .badge")).to_have_text("ok")
    expect(page.locator(".tree").last).to_contain_text("at last")


def test_filter_is_completed_and_a_call_opened_by_keyboard_alone(visit, traffic):
    for tool in ("get_order", "find order", "get_user"):
        traffic.call(tool)
    page = visit("calls")
    options = page.get_by_role("option")
    page.keyboard.press("/")
    expect(options).to_contain_text([key.help for key in KEYS.values()])
    page.keyboard.type("-to")
    expect(options).to_have_count(1)
    page.keyboard.press("Tab")
    page.keyboard.type("fin")
    expect(options).to_have_text(['"find order"'])
    for key in ("ArrowDown", "Enter", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".row-link")).to_have_text(["get_user", "get_order"])
    for key in ("j", "j", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="get_order")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("combobox")).to_have_value('-tool:"find order"')
    expect(page.get_by_role("link", name="get_order")).to_be_focused()
    page.keyboard.press("3")
    expect(page.get_by_role("table", name="Sessions")).to_be_visible()
    page.keyboard.press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()


def test_paused_list_stands_still_until_it_is_resumed(visit, traffic):
    traffic.call("first")
    page = visit("calls")
    page.keyboard.press("p")
    traffic.call("second")
    for _ in range(3):
        page.wait_for_event("response", lambda response: "pulse" in response.url)
    assert page.locator(".row-link").all_inner_texts() == ["first"]
    page.get_by_role("button", name="Paused").click()
    expect(page.locator(".row-link")).to_have_text(["second", "first"])


def test_older_calls_follow_without_gap_or_repeat(visit, traffic):
    for number in range(130):
        traffic.call(f"t{number}")
    page = visit("calls")
    traffic.call("t130")
    expect(page.locator(".row-link").first).to_have_text("t130")
    page.get_by_role("button", name="Show older").click()
    expect(page.locator(".row-link")).to_have_text([f"t{number}" for number in range(130, -1, -1)])
    expect(page.get_by_role("button", name="Show older")).to_have_count(0)


def test_views_fit_a_phone_and_follow_the_theme(visit, traffic, page):
    traffic.call("a_very_long_name_" * 20, {"text": "x" * 500}, failed=True)
    page.set_viewport_size({"width": 360, "height": 700})
    for view in ("overview", "calls", "calls/1", "sessions", "sessions/s1", "frames", "findings", "trails"):
        assert visit(view).evaluate("document.documentElement.scrollWidth") <= 360, view
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
