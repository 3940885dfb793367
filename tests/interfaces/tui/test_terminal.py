"""The real command on a real terminal."""

import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.support.cli import COMMAND, eventually, run


class Terminal:
    def __init__(self, folder):
        self._tmux, self._folder = ["tmux", "-u", "-f", "/dev/null", "-S", "socket"], folder

    def tmux(self, *arguments):
        done = subprocess.run([*self._tmux, *arguments], cwd=self._folder, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *arguments, piped=""):
        line = f"{piped and f'cat {piped} | '}{shlex.join([*COMMAND, *arguments])}; echo exit $?; read _"
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", line, ";", "set", "set-clipboard", "on")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def sees(self, words):
        return eventually(lambda: words in (screen := self.tmux("capture-pane", "-p")) and screen)

    def processes(self):
        return psutil.Process(int(self.tmux("display", "-p", "#{pane_pid}"))).children(recursive=True)


@pytest.fixture
def terminal(tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    yield (made := Terminal(tmp_path))
    made.tmux("kill-server")


def test_bare_command_opens_the_viewer_and_keeps_up_with_fast_typing(terminal, traffic):
    traffic.call("query_stock", text="\x1b]0;retitled\x07", client="first")
    traffic.call("get_order", client="second")
    traffic.stdio().from_server(b"\x1b]0;retitled\x07", kind="stderr")
    terminal.start()
    terminal.sees("second")
    terminal.press(":frames kind:stderr", "Enter")
    terminal.sees(r"\u001b]0;")
    assert "retitled" not in terminal.tmux("display", "-p", "#{pane_title}")
    terminal.press("a", "/tool:query*", "Enter")
    eventually(lambda: "get_order" not in terminal.sees("query_stock"))
    terminal.press("y")
    terminal.sees("Copied call 1")
    eventually(lambda: terminal.tmux("list-buffers"))
    assert '"tool": "query_stock"' in terminal.tmux("show-buffer")
    terminal.press("q")
    assert terminal.sees("exit 0").strip() == "exit 0"


def test_a_piped_session_file_is_shown_and_keys_still_work(terminal, traffic, tmp_path):
    traffic.call("query_stock", client="shared")
    run("export", "session:s1", "-o", tmp_path / "one.jsonl")
    traffic.call("get_order", client="private")
    terminal.start("view", "-", piped="one.jsonl")
    assert "private" not in terminal.sees("shared")
    terminal.press("Enter")
    terminal.sees("query_stock")
    terminal.press("C-c")
    terminal.sees("exit 0")


def test_sigterm_gives_the_terminal_back(terminal):
    terminal.start("view", "--slow", "200ms", "-tool:ping")
    terminal.sees("No sessions match")
    terminal.processes()[0].terminate()
    assert terminal.sees("exit 0").strip() == "exit 0"


def test_quitting_in_the_middle_of_a_query_ends_the_process(terminal, traffic, home):
    traffic.call("get_order")
    run("sessions")
    with closing(sqlite3.connect(home / "audit.db")) as database:  # Listing sessions now takes seconds.
        database.executescript("""
            ALTER TABLE sessions RENAME TO stored;
            CREATE VIEW sessions AS SELECT * FROM stored WHERE
                (WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 8000000) SELECT max(i) FROM n)
        """)
    terminal.start()
    terminal.sees("q quit")
    terminal.press("q")
    assert terminal.sees("exit 0").strip() == "exit 0"


def test_demo_opens_the_viewer_on_a_hung_call_and_leaves_nothing_running(terminal):
    terminal.start("demo", "--view")
    terminal.sees("sync_warehouse on demo")
    started = terminal.processes()
    terminal.press("C-c")
    terminal.sees("exit 0")
    assert psutil.wait_procs(started, 30)[1] == []


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [([], "needs a terminal"), (["--slow", "soon"], "'soon' is not a length of time"), (["tol:x"], "mean 'tool'")],
)
def test_wrong_call_is_explained(arguments, reason):
    assert reason in run("view", *arguments, code=2).stderr
