import re
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from mcp_audit.base import times
from mcp_audit.base.settings import load
from mcp_audit.interfaces.tui import view
from tests.support.traffic import Traffic, error, notification, request, result, stateless


def hang(traffic, tool, client="night-job"):
    return traffic.http(request("tools/call", name=tool, arguments={}, _meta=stateless(client)))


def timer(line):
    return re.search(r"\d:\d\d:\d\d(?![.\d])|\d+\.\d s", line.split("pending", 1)[1])[0]


async def test_empty_record_says_how_to_record_and_then_shows_the_first_session(viewing, traffic):
    async with viewing(size=(80, 24)) as user:
        await user.sees("mcp-audit -- COMMAND", "mcp-audit http --target URL", "mcp-audit demo")
        await user.press("enter", "j", "G", "c")
        await user.sees("Select a session")
        traffic.call("get_order")
        await user.sees("s1", "shop", "test-client", without="mcp-audit demo")


async def test_session_leads_to_its_frames_and_a_frame_to_its_call(viewing, any_settings):
    with Traffic(any_settings) as traffic:
        traffic.call("get_order", {"order": 9007199254740993}, "shipped", ms=42)
    async with viewing(settings=any_settings, size=(120, 80)) as user:
        await user.is_on("s1")
        await user.press("enter")
        await user.is_on("← resp")
        assert re.search(r"get_order +ok +42.0 ms", user.row)
        await user.press("k", "enter")
        await user.sees("call 1", '"order": 9007199254740993', '"text": "shipped"', "POST /mcp")
        await user.press("escape")
        await user.is_on("→ req")
        await user.press("escape")
        await user.is_on("test-client")


async def test_hung_call_in_an_old_session_is_named_at_once_and_is_two_keys_away(viewing, traffic):
    traffic.http(request("subscriptions/listen", _meta=stateless("listener")))
    hang(traffic, "sync_warehouse")
    for number in range(60):
        traffic.call("get_order", client=f"client-{number}")
    hang(traffic, "later_tool", "other-job")
    async with viewing(size=(80, 24)) as user:
        await user.sees("2 pending, longest", "sync_warehouse on shop in s2")
        assert "pending" in user.row
        await user.press("h")
        await user.is_on("sync_warehouse")
        assert "slow" in user.row and "later_tool" in user.screen and "subscriptions" not in user.screen
        await user.press("enter")
        await user.sees("Waiting", '"name": "sync_warehouse"')
        await user.press("o")
        await user.is_on("→ req")
        await user.sees("night-job → shop")


async def test_timer_runs_until_the_answer_comes(viewing, traffic):
    traffic.clock = times.now()
    exchange = hang(traffic, "build_report")
    async with viewing(size=(120, 70)) as user:
        await user.is_on("pending")
        await user.press("enter")
        await user.is_on("→ req")
        first = timer(user.row)
        await user.until(lambda: timer(user.row) != first)
        await user.press("enter")
        await user.sees("Waiting")
        exchange.reply(result(content=[{"type": "text", "text": "the report"}]))
        await user.sees("Took", "the report", "No call is pending", without="Waiting")


@pytest.mark.parametrize(("slow", "marked"), [(None, {"long"}), ("200ms", {"middling", "long"}), ("1m", set())])
async def test_slow_mark_follows_the_setting(viewing, traffic, slow, marked):
    tools = {"quick": 5, "middling": 300, "long": 1500}
    for tool, ms in tools.items():
        traffic.call(tool, ms=ms)
    async with viewing(settings=load(slow=slow)) as user:
        await user.press("a")
        await user.sees(*tools)
        assert {tool for tool in tools if "slow" in user.line(f" {tool} ")} == marked


async def test_stderr_stands_out_and_opens_by_itself(viewing, traffic):
    server = traffic.stdio().from_client(request("tools/call", name="get_order", arguments={"a": "plainly"}))
    server.from_server(result(content=[])).from_server(b"Traceback: no such table", kind="stderr")
    async with viewing(size=(80, 24)) as user:
        await user.is_on("s1")
        await user.press("enter")
        await user.is_on("Traceback: no such table")
        assert user.colour("Traceback") not in (user.colour("plainly"), user.colour("No call"))
        await user.press("r")
        await user.sees("Select a call")
        await user.press("enter")
        await user.sees("frame ", "Traceback: no such table", without="DETAIL")


async def test_stream_follows_until_the_cursor_leaves_and_again_on_f(viewing, traffic):
    for number in range(30):
        traffic.call(f"tool_{number}")
    async with viewing() as user:
        await user.enter(":", "frames")
        await user.is_on("tool_29")
        traffic.call("second")
        await user.is_on("second")
        await user.press("k", "k")
        traffic.call("third")
        await user.sees("↓ more", without="following")
        assert "tool_29" in user.row
        await user.press("f")
        await user.is_on("third")


async def test_pause_holds_rows_and_timers(viewing, traffic, monkeypatch):
    hang(traffic, "stuck")
    async with viewing() as user:
        await user.press("a")
        await user.sees("1 pending", "slow")
        await user.press("p")
        await user.until(lambda: "paused" in user.screen and not user.app.view.reading)
        frozen, paused_at = user.screen, user.app.clock.now
        traffic.call("newcomer")
        await user.app.record.catch_up()
        monkeypatch.setattr(view, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))  # A reload is due.
        await user.app._poll()
        user.app._tick()
        await user.pilot.pause()
        assert not user.app.view.reading and user.app.clock.now == paused_at
        assert user.screen == frozen
        await user.press("p")
        await user.sees("newcomer", without="paused")


async def test_long_list_is_paged_and_never_held_whole(viewing, traffic):
    for number in range(1, 1001):
        traffic.call(f"t{number:04}")
    async with viewing() as user:
        await user.press("a")
        await user.is_on("t1000")
        for keys, tool in [
            (["ctrl+f"] * 5, "t0900"),
            (["ctrl+b", "j"], "t0919"),
            (["G"], "t0001"),
            (["k", "ctrl+b"], "t0022"),
            (["g"], "t1000"),
        ]:
            await user.press(*keys)
            await user.is_on(tool)
            assert len(user.app.view.window.rows) < 100


async def test_filter_narrows_and_a_wrong_one_is_explained_and_kept_for_mending(viewing, traffic):
    traffic.call("get_order", client="first")
    traffic.call("refund", {"customer": "Zoë"}, failed=True, client="second")
    async with viewing() as user:
        await user.enter("/", "staus:error")
        await user.sees("Did you mean 'status'?", "/staus:error")
        await user.press("ctrl+u", *"sta", "tab", *"e", "tab")
        await user.sees("/status:error")
        await user.press("enter")
        await user.sees("second", without="first")
        await user.enter("/", "nowhere")
        await user.sees("No sessions match")
        await user.press("escape")
        await user.sees("first", "second")


async def test_filter_given_at_start_goes_along_into_a_session(viewing, traffic):
    traffic.call("get_order")
    traffic.call("refund", {"customer": "Zoë"})
    async with viewing("zoë") as user:
        await user.is_on("s1")
        await user.press("enter")
        await user.sees("refund", without="get_order")


async def test_routine_http_heads_are_left_out_unless_asked_for_and_failures_never(viewing, traffic):
    hang(traffic, "streamed").reply(end=False).from_server(result(content=[]), end=True)
    traffic.http(verb="GET").reply(status=401)
    async with viewing() as user:
        await user.enter(":", "frames")
        await user.sees("← resp", "401")
        assert user.screen.count("streamed") == 2
        await user.enter("/", "kind:*")
        await user.until(lambda: user.screen.count("streamed") == 3)


async def test_tool_summary_sorts_and_leads_to_the_calls(viewing, traffic):
    for _ in range(3):
        traffic.call("busy", ms=10)
    traffic.call("odd, name*", failed=True)
    traffic.call("elsewhere", client="another")
    async with viewing() as user:
        await user.is_on("s2")
        await user.press("j", "s")
        await user.is_on("busy")
        assert re.search(r"busy +3 +0 +0 +10.0 ms", user.row) and "elsewhere" not in user.screen
        received, estimated = re.search(r"(\d+) B +(\d+)", user.row).groups()
        assert "EST. TOKENS" in user.screen and int(estimated) == pytest.approx(int(received) / 4, abs=1)
        await user.press("tab")
        await user.is_on("odd, name*")
        await user.press("enter")
        await user.sees("tool_error", without="busy")


async def test_capabilities_stand_side_by_side(viewing, traffic):
    hello = request("initialize", capabilities={"sampling": {}}, clientInfo={"name": "desk", "version": "2"})
    answer = result(protocolVersion="2025-11-25", capabilities={"logging": {}}, serverInfo={"name": "orders"})
    traffic.stdio(["node", "my server.js"]).from_client(hello).from_server(answer)
    async with viewing(size=(80, 24)) as user:
        await user.is_on("s1")
        await user.press("c")
        await user.sees("desk", "orders", "2025-11-25", "node 'my server.js'")
        assert re.search(r'"sampling": \{\} +"logging": \{\}', user.screen)


async def test_commands_open_screens_and_a_wrong_one_is_explained(viewing, traffic):
    traffic.call("get_order")
    async with viewing() as user:
        await user.enter(":", "show 1")
        await user.sees("call 1", "get_order")
        await user.enter(":", "show 99")
        await user.sees("There is no call '99'")
        await user.press("escape")
        await user.enter(":", "sesions")
        await user.sees("Did you mean 'sessions'?")
        await user.press("escape", "?")
        await user.sees("ctrl-f ctrl-b")
        await user.enter(":", "sessions")
        await user.is_on("test-client")
        assert len(user.app.views) == 1


async def test_markup_and_escapes_stay_text_on_every_screen(viewing, traffic):
    nasty = "[/b][@click=app.quit]\x1b[2J\x9b\u202e"
    traffic.call(nasty, {nasty: nasty}, nasty, failed=True, client=nasty, server=nasty)
    traffic.stdio().from_server(nasty.encode(), kind="stderr")
    async with viewing(size=(200, 60)) as user:
        for command in ("sessions", "frames", "calls", "tools", "show 1"):
            await user.enter(":", command)
            await user.until(lambda: "[/b][@click=app.quit]" in user.screen and not user.app.view.reading)
            assert not re.search("[\x1b\x9b\u202e]", user.screen)
        await user.press("y")
        await user.sees("Copied")
        assert "[/b]" in user.app.clipboard and not re.search("[\x1b\x9b\u202e]", user.app.clipboard)
        await user.enter(":", "[/b]")
        await user.sees("There is no command '[/b]'")


async def test_ten_megabytes_can_be_scrolled_and_searched(viewing, traffic):
    traffic.call("dump", text="ab " * 1_700_000 + "NEEDLE" + " cd" * 1_700_000 + " last words")
    async with viewing() as user:
        await user.enter(":", "frames")
        await user.is_on("10.2 MB")
        await user.press("enter")
        await user.sees("ab ab ab", "← resp")
        await user.enter("/", "needle")
        await user.sees("NEEDLE", "50%")
        await user.press("G")
        await user.sees("words")
        await user.press("y")
        await user.sees("Export it with e")
        assert user.app.clipboard == ""


async def test_progress_results_and_errors_read_as_words(viewing, traffic):
    progress = notification("notifications/progress", progressToken=1, progress=2, total=4, message="Week 2")
    hang(traffic, "report").reply(progress, error(message="No such month."))
    traffic.call("get_order", text="It has\nshipped.")
    async with viewing() as user:
        await user.enter(":", "frames")
        await user.sees("  2/4 Week 2", "  No such month.", "  It has shipped.", without="_meta")


async def test_unusable_database_is_reported_and_the_viewer_recovers(viewing, traffic, home):
    traffic.call("get_order")
    async with viewing(size=(200, 24)) as user:
        await user.press("a")
        await user.is_on("get_order")
        with closing(sqlite3.connect(home / "audit.db", isolation_level=None, timeout=30)) as database:
            database.execute("ALTER TABLE calls RENAME TO away")
            await user.sees("Could not use the database", "get_order")
            database.execute("ALTER TABLE away RENAME TO calls")
        traffic.call("refund")
        await user.sees("refund", without="Could not")


async def test_mouse_selects_and_opens(viewing, traffic):
    traffic.call("get_order", client="older")
    traffic.call("refund", client="newer")
    async with viewing() as user:
        await user.is_on("newer")
        await user.pilot.click(offset=(10, 3))
        await user.is_on("older")
        await user.pilot.double_click(offset=(10, 3))
        await user.is_on("get_order")


async def test_any_size_of_terminal_keeps_the_selection(viewing, traffic):
    for number in range(50):
        traffic.call(f"tool_{number}")
    async with viewing() as user:
        await user.press("a")
        await user.is_on("tool_49")
        await user.press("j", "j")
        for size in ((8, 3), (30, 6), (250, 70)):
            await user.pilot.resize_terminal(*size)
        await user.sees("tool_0 ")
        assert "tool_47" in user.row


async def test_open_call_shows_an_answer_that_comes_after_its_cancellation(viewing, traffic):
    line = traffic.stdio().from_client(request("tools/call", name="sync"))
    line.from_client(notification("notifications/cancelled", requestId=1))
    async with viewing() as user:
        await user.is_on("s1")
        await user.enter(":", "show 1")
        await user.sees("notifications/cancelled")
        line.from_server(result(content=[], note="too late"))
        await user.until(lambda: "too late" in user.app.view.text())


async def test_empty_list_does_not_claim_there_is_nothing_while_the_record_is_behind(viewing, monkeypatch):
    monkeypatch.setattr("mcp_audit.interfaces.tui.app.Viewer.is_behind", True)
    async with viewing() as user:
        await user.sees("in what is indexed so far", without="Nothing has been recorded")
