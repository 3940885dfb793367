"""Time every view of the web page in Chromium, on an existing large record.

    python scripts/bench/web.py FOLDER

Make FOLDER with scripts/bench/fill.py. Nothing is added to it: the 10 MB payloads and the 1,000 calls a second go
into a scratch record. A view's time runs from a fresh load of its address until its data has been painted.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from playwright.sync_api import Browser, Page, sync_playwright

from mcp_audit.base import times
from mcp_audit.base.settings import load, state
from tests.interfaces.web.browser import launch
from tests.support.cli import COMMAND
from tests.support.traffic import Traffic, request, result, stateless

RATE = 1000
SECONDS = 4
PAINTED = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  while (!document.querySelector(".view[aria-busy=false]")) await frame();
  await frame();
  const trouble = document.querySelector(".error-box").innerText;
  if (trouble) throw new Error(trouble);
  return performance.now();
}"""
WATCH_STALLS = """{
  let last = performance.now();
  window.stall = 0;
  setInterval(() => {
    window.stall = Math.max(window.stall, performance.now() - last);
    last = performance.now();
  }, 10);
}"""


@contextmanager
def signed_in(browser: Browser, home: Path) -> Iterator[Page]:
    command = [*COMMAND, "serve", "--listen", "127.0.0.1:0"]
    environment = os.environ | {"MCP_AUDIT_HOME": str(home)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.match(r"Web page +(\S+)", line)))
            with browser.new_context(base_url=url) as context:
                context.add_init_script(WATCH_STALLS)
                page = context.new_page()
                page.goto(f"/#token={state.admin_token(load(home=home))}")
                page.evaluate(PAINTED)
                yield page
        finally:
            server.terminate()


def open_view(page: Page, path: str) -> float:
    page.goto("about:blank")
    page.goto(f"/#/{path}", wait_until="commit")
    return page.evaluate(PAINTED)


def report(label: str, opening: float, page: Page, more: str = "") -> None:
    print(f"{label:<46} opens in {opening:5.0f} ms, longest stall {page.evaluate('stall'):4.0f} ms{more}", flush=True)


def stored(page: Page) -> None:
    open_view(page, "overview")
    print(f"{page.locator('.tile b').first.inner_text()} calls stored; medians of 3")
    tool = page.get_by_role("table", name="Tools").locator(".row-link").first.get_attribute("href")[2:]
    paths = ["overview", "overview?q=since:24h", "calls", "calls?q=status:error", tool, "sessions", "frames"]
    for name in ("calls", "sessions"):
        open_view(page, name)
        paths.append(page.locator(".row-link").first.get_attribute("href")[2:])
    for path in [*paths, "findings", "trails"]:
        report(path, statistics.median(open_view(page, path) for _ in range(3)), page)


def large(page: Page, traffic: Traffic) -> None:
    contents = {"10 MB of text": "word " * 2_000_000, "10 MB of small objects": [{"n": 1}] * 1_000_000}
    for number, (label, content) in enumerate(contents.items(), 1):
        traffic.http(request("tools/call", name="large", _meta=stateless())).reply(result(content=content, end="fin"))
        open_view(page, "calls")
        page.wait_for_selector(f".row-link >> nth={number - 1}")
        opening = open_view(page, f"calls/{number}")
        page.get_by_role("button", name="Show all").click()
        page.get_by_text('"fin"').wait_for()
        report(f"{label}, then Show all", opening, page)


def flow(traffic: Traffic, stop: threading.Event) -> None:
    started, sent = time.monotonic(), 0
    while not stop.wait(0.01):
        while sent < RATE * (time.monotonic() - started):
            traffic.clock = times.now()
            traffic.call(f"tool_{sent % 20}", {"n": sent}, ms=1, failed=sent % 25 == 0)
            sent += 1


def live(page: Page, traffic: Traffic) -> None:
    stop = threading.Event()
    writer = threading.Thread(target=flow, args=(traffic, stop))
    writer.start()
    try:
        for path in ("calls", "frames", "overview", "sessions/s1"):
            opening = open_view(page, path)
            page.wait_for_timeout(1000 * SECONDS)
            behind = ""
            if path in ("calls", "frames"):
                age = page.locator("main time").first.evaluate("time => Date.now() - Date.parse(time.dateTime)")
                behind = f", newest row {age} ms old"
            report(f"{path} at {RATE:,} calls a second", opening, page, behind)
    finally:
        stop.set()
        writer.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder.")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = launch(playwright)
        with signed_in(browser, folder) as page:
            stored(page)
        os.environ.pop("MCP_AUDIT_DB", None)
        with signed_in(browser, Path(scratch)) as page, Traffic(load(home=Path(scratch))) as traffic:
            large(page, traffic)
            live(page, traffic)


if __name__ == "__main__":
    main()
