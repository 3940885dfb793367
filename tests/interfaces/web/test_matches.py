"""The text that a search found is in sight."""

from playwright.sync_api import expect

from tests.support.traffic import request, result


def test_a_list_shows_the_match_at_each_width_and_offers_whole_words(visit, traffic):
    traffic.call("read", text="A long start. " * 9 + "Order 1042 is late." + " A long end." * 9)
    traffic.call("read", text="Order 10421")
    page = visit("calls?q=1042")
    page.get_by_role("link", name="Whole word only").click()
    expect(page.locator("td mark")).to_have_count(1)
    for name in ("frames", "calls"):
        page = visit(f"{name}?q=word:1042")
        for width in (860, 1200, 1440):
            page.set_viewport_size({"width": width, "height": 800})
            expect(page.locator("td mark")).to_be_in_viewport(ratio=0.95)
            assert page.locator("td mark").bounding_box()["width"] > 20


def test_a_call_opens_at_the_end_of_a_long_answer(visit, traffic):
    traffic.call("read", text="a line of the answer\n" * 30_000 + "LASTWORD")
    expect(visit("calls/1?find=LASTWORD").locator("mark.found")).to_be_in_viewport()


def test_a_call_opened_from_a_search_for_a_word_finds_only_that_word(visit, traffic):
    traffic.call("read", text="10421 0.1042 a-1042 " * 3000 + "order 1042.")
    page = visit("calls?q=word:1042")
    page.locator(".row-link").click()
    expect(page.locator(".find [role=status]")).to_have_text("1 of 1")


def test_a_prompt_is_named_beside_a_match(visit, traffic):
    traffic.http(request("prompts/get", name="review", arguments={"order": "1042"})).reply(result(messages=[]))
    expect(visit("calls?q=1042").locator("td.name")).to_have_text("prompts/get review")
