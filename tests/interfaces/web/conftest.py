import asyncio
import threading
from concurrent.futures import Future

import pytest
from playwright.sync_api import expect, sync_playwright

from mcp_audit.base.settings import load, state
from mcp_audit.interfaces.api.listener import Listener
from mcp_audit.record.opening import open_store
from tests.interfaces.web.browser import find_chromium, launch
from tests.support.traffic import Traffic

expect.set_options(timeout=30_000)


class Site:
    """The admin listener, on a thread of its own because Playwright takes this one's event loop."""

    def __init__(self, address="127.0.0.1:0"):
        settings, ready = load(admin_listen=address), Future()
        self.token = state.admin_token(settings)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(settings, ready)), daemon=True)
        self._thread.start()
        self.url, self._stop = ready.result(60)

    async def _serve(self, settings, ready):
        listener, stopping, loop = Listener(settings), asyncio.Event(), asyncio.get_running_loop()
        async with open_store(settings) as record:
            listener.attach(record)
            ready.set_result((listener.url, lambda: loop.call_soon_threadsafe(stopping.set)))
            await listener.serve(stopping)

    def stop(self):
        if self._thread.is_alive():
            self._stop()
            self._thread.join(60)

    def restart(self):
        self.stop()
        self.__init__(self.url.removeprefix("http://"))


# Not for the session: while Playwright runs, no asyncio test can.
@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def site(home):
    running = Site()
    yield running
    running.stop()


@pytest.fixture
def traffic(settings):
    with Traffic(settings) as recording:
        yield recording


@pytest.fixture
def page(browser, site):
    """A tab that is not signed in. A script error, a breach of the CSP or a request elsewhere fails the test."""
    faults = []
    with browser.new_context(
        base_url=site.url, viewport={"width": 1300, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        context.on("request", lambda request: site.url in request.url or faults.append(request.url))
        yield context.new_page()
    assert not faults


@pytest.fixture
def visit(page, site):
    """Opens a view in a browser that has signed in, and waits until it has loaded."""
    page.add_init_script(f"localStorage.setItem('mcp-audit.token', {site.token!r})")

    def open_view(path):
        page.evaluate("document.querySelector('.view')?.remove()")
        page.goto(f"/#/{path}")
        page.wait_for_selector(".view[aria-busy=false]", state="attached")
        return page

    return open_view
