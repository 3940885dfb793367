import itertools
import signal
import sqlite3
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import psutil
import pytest

from mcp_audit.base.net import free_port
from mcp_audit.record.store.migrate import VERSION_TABLE
from mcp_audit.relay.journal.writer import ACCESS_LOG
from tests.support.cli import eventually, read, run
from tests.support.postgres import Postgres
from tests.support.upstream import Proxy, Scripted, answer, call, event, http_request, read_until, result

INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}


@pytest.fixture
def server():
    with Scripted() as scripted:
        yield scripted


@contextmanager
def load(url):
    """Four clients that call without pause. Gives the status of each reply by id."""
    statuses, ids, stop = {}, itertools.count(1), threading.Event()

    def work():
        with httpx.Client(verify=False, trust_env=False, timeout=30) as client, suppress(httpx.TransportError):
            while not stop.is_set():
                number = next(ids)
                statuses[number] = client.post(url, json=call("work", number)).status_code

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def more_of(statuses, count=100):
    wanted = len(statuses) + count
    eventually(lambda: len(statuses) >= wanted)


def outcomes(calls):
    return sorted((int(found["rpc_id"]), found["status"]) for found in calls)


@pytest.mark.parametrize(
    ("flags", "config", "said"),
    [
        ("", "", "Give --target URL"),
        ("--target localhost:3000", "", "is not an HTTP URL"),
        ("--target http://me:hunter2@localhost:99999/", "", "'http://localhost:99999/', is not an HTTP URL"),
        ("--target {url} --listen {taken}", "", "the port is taken. Choose another address with --listen"),
        ("--target {url} --admin-listen {taken}", "", "the port is taken. Choose another address with --admin-listen"),
        ("--target {url}", "lisen = ':1'", "Did you mean 'listen'?"),
    ],
)
def test_a_bad_start_gives_one_line_and_exit_2(home, server, flags, config, said):
    home.mkdir()
    (home / "config.toml").write_text(config)
    flags = flags.format(url=server.url, taken=server.port).split()
    [line] = run("http", "--listen", free_port(), *flags, code=2).stderr.splitlines()
    assert said in line


def test_a_state_folder_that_cannot_be_made_is_named(home, server):
    home.write_text("a file")
    [line] = run("http", "--target", server.url, "--listen", free_port(), code=2).stderr.splitlines()
    assert "MCP_AUDIT_HOME" in line


@pytest.mark.parametrize("fault", ["damaged", "newer"])
def test_a_database_that_cannot_be_used_is_left_as_it_is(home, server, fault):
    home.mkdir()
    database = home / "audit.db"
    if fault == "damaged":
        database.write_bytes(b"not a database" * 100)
    else:
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute(f"CREATE TABLE {VERSION_TABLE} AS SELECT '9999' AS version_num")
    before = database.read_bytes()
    [line] = run("http", "--target", server.url, "--listen", 0, "--admin-listen", 0, code=2).stderr.splitlines()
    assert fault in line
    assert database.read_bytes() == before


def test_silence_outlasts_every_default_timeout_while_idle_sockets_expire(home, server, set_in_children):
    set_in_children("mcp_audit.relay.http.transport.IDLE_SECONDS", 0.3)
    server.script = lambda request: None if request.json["id"] == "silent" else answer(request)
    with Proxy(home, "--target", server.url, "--connect-timeout", "500ms") as proxy:
        waiting = proxy.raw(http_request("/", call("any", "silent")))
        [silent], started = eventually(lambda: server.requests), time.monotonic()
        proxy.client.post("/", json=call("any"))
        eventually(lambda: len(server.connections) == 1)
        eventually(lambda: time.monotonic() > started + 0.7)  # Past the connect timeout.
        silent.reply(result("silent"))
        with waiting:
            read_until(waiting, b"done")


def test_sigterm_lets_calls_finish_ends_streams_and_indexes_all(home, server):
    server.script = lambda request: request.stream() if request.method == "GET" else None
    proxy = Proxy(home, "--target", server.url, "--drain-timeout", "1s")
    with (
        proxy.raw(http_request("/", call("finishes", 1))) as finishes,
        proxy.raw(http_request("/", call("hangs", 2))) as hangs,
        proxy.raw(http_request("/", method="GET")) as stream,
    ):
        read_until(stream, b"200 OK")
        eventually(lambda: len(server.requests) == 3)
        family = proxy.family()
        proxy.process.terminate()
        eventually(lambda: has_stopped_listening(proxy))
        next(request for request in server.requests if b"finishes" in request.body).reply(result())
        assert b"connection: close" in read_until(finishes, b"done")
        assert read_until(hangs, b"stopped").startswith(b"HTTP/1.1 503")
        read_until(stream, b"0\r\n\r\n")
    assert proxy.process.wait(60) == 0
    assert not psutil.wait_procs(family, timeout=10)[1]
    with closing(sqlite3.connect(home / "audit.db")) as database:
        rows = database.execute("SELECT tool, status FROM calls ORDER BY tool").fetchall()
    assert rows == [("finishes", "ok"), ("hangs", "transport_error")]


def test_sigterm_waits_for_an_answer_that_is_due_on_a_legacy_stream(home, server):
    def script(request):
        if request.method == "POST":
            return request.reply(b"Accepted", 202)
        request.stream()
        return request.chunk(b"event: endpoint\ndata: /messages?sessionId=1\n\n")

    server.script = script
    with Proxy(home, "--target", f"{server.url}/sse", "--drain-timeout", "1m") as proxy:
        with proxy.raw(http_request("/sse", method="GET")) as stream:
            read_until(stream, b"endpoint")
            proxy.client.post("/messages?sessionId=1", json=call("slow"))
            proxy.process.send_signal(signal.SIGINT)
            eventually(lambda: has_stopped_listening(proxy))
            server.requests[0].chunk(event(result()))
            assert result() in read_until(stream, b"\n0\r\n\r\n")
        assert proxy.process.wait(30) == 0


def test_after_kill_9_each_call_that_the_server_ran_is_on_record_once(home, server):
    proxy = Proxy(home, "--target", server.url)
    with load(proxy.url) as statuses:
        more_of(statuses, 300)
        proxy.kill()
    with Proxy(home, "--target", server.url) as proxy:
        eventually(lambda: not proxy.items("calls", "status:pending"))
        recorded = outcomes(proxy.calls(count=len(server.requests)))
    assert set(Counter(number for number, _ in recorded).values()) == {1}
    assert {request.json["id"] for request in server.requests} <= dict(recorded).keys()
    assert {dict(recorded)[number] for number in statuses} == {"ok"}


def test_a_session_goes_on_across_a_restart_and_stays_its_callers(home, server):
    config = f"target = '{server.url}'\ncallers.alice.key = 'alice-key'\ncallers.bob.key = 'bob-key'"
    server.script = lambda it: it.reply(result(it.json["id"]), 200, "Mcp-Session-Id: s-1")
    with Proxy(home, config=config) as proxy:
        proxy.client.post("/", json=INITIALIZE, headers={"authorization": "Bearer alice-key"})
    with Proxy(home) as proxy:
        for who, status in (("bob", 403), ("alice", 200)):
            headers = {"authorization": f"Bearer {who}-key", "mcp-session-id": "s-1"}
            assert proxy.client.post("/", json=call("after", 2), headers=headers).status_code == status
        assert len({found["session_id"] for found in proxy.calls("caller:alice", 2)}) == 1


def test_traffic_goes_on_while_the_database_is_locked_or_the_indexer_dead(home, server):
    with Proxy(home, "--target", server.url) as proxy:
        with load(proxy.url) as statuses, closing(sqlite3.connect(home / "audit.db", timeout=30)) as database:
            database.execute("BEGIN EXCLUSIVE")
            more_of(statuses, 200)
            database.rollback()
            proxy.family()[1].kill()
            more_of(statuses)
        assert set(statuses.values()) == {200}
    assert outcomes(read("calls")) == [(number, "ok") for number in sorted(statuses)]


def test_nothing_is_lost_or_doubled_while_postgresql_is_stopped(home, server):
    with Postgres() as postgres, Proxy(home, "--target", server.url, "--db", postgres.create_database("a")) as proxy:
        with load(proxy.url) as statuses:
            proxy.calls()
            postgres.stop()
            more_of(statuses)
            postgres.start()
        assert set(statuses.values()) == {200}
        assert outcomes(proxy.calls(count=len(statuses))) == [(number, "ok") for number in sorted(statuses)]


@contextmanager
def full_disk(proxy, room=10):
    """No file of the relay's may grow by more than `room` past the journal's present size."""
    if not hasattr(psutil, "RLIMIT_FSIZE"):
        pytest.skip("Needs Linux, to limit another process's files")
    proxy.client.post("/", json=call("first", text="x" * 4096))
    relay = proxy.family()[0]
    [segment] = (each for each in proxy.home.rglob("*.seg") if ACCESS_LOG not in str(each.relative_to(proxy.home)))
    relay.rlimit(psutil.RLIMIT_FSIZE, (segment.stat().st_size + room, psutil.RLIM_INFINITY))
    yield
    relay.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))


def test_a_full_disk_gives_503_until_there_is_room(home, server):
    with Proxy(home, "--target", server.url) as proxy:
        with full_disk(proxy):
            reply = proxy.client.post("/", json=call("refused", 7))
        assert (reply.status_code, reply.json()["id"]) == (503, 7)
        assert "Free space" in reply.json()["error"]["message"]
        assert "journal cannot be written" in proxy.log
        proxy.client.post("/", json=call("last")).raise_for_status()
        assert [found["tool"] for found in proxy.calls(count=2)] == ["first", "last"]
        assert len(server.requests) == 2

        server.script = lambda request: None
        with proxy.raw(http_request("/", call("ran"))) as sock:
            eventually(lambda: len(server.requests) == 3)
            server.script = answer
            with full_disk(proxy):
                server.requests[2].reply(result(text="never seen"))
                assert read_until(sock, b"Free space").startswith(b"HTTP/1.1 503")


def test_calls_that_share_a_failed_journal_write_are_not_forwarded(home, server):
    with Proxy(home, "--target", server.url) as proxy, ExitStack() as stack:
        server.script = lambda request: None
        sockets = [stack.enter_context(proxy.raw(http_request("/", call("warm")))) for _ in range(8)]
        eventually(lambda: len(server.requests) == 8)
        server.script = answer
        for request in list(server.requests):  # The proxy then has a connection ready for each call.
            request.reply(result())
        for sock in sockets:
            read_until(sock, b"done")
        relay = proxy.family()[0]
        with full_disk(proxy, room=1000):  # Enough for the first call's event, which is written alone.
            relay.suspend()
            eventually(lambda: relay.status() == psutil.STATUS_STOPPED)
            for number, sock in enumerate(sockets):
                sock.sendall(http_request("/", call("together", number)))
            relay.resume()
            statuses = [read_until(sock, b"}}")[9:12] for sock in sockets]
        assert sorted(statuses)[1:] == [b"503"] * 7
        assert len(server.requests) == 9
        proxy.client.post("/", json=call("last")).raise_for_status()
        assert [found["tool"] for found in proxy.calls(count=18)].count("together") == 8


def test_a_full_disk_can_be_told_to_let_traffic_pass(home, server):
    with Proxy(home, "--target", server.url, "--on-record-failure", "forward") as proxy:
        with full_disk(proxy):
            assert proxy.client.post("/", json=call("unrecorded")).content == result()
        eventually(lambda: "mcp_audit_unrecorded_frames_total 2" in proxy.client.get(f"{proxy.admin_url}/metrics").text)


def test_sighup_reloads_every_worker_without_dropping_a_stream(home, server):
    server.script = lambda request: request.stream() if request.method == "GET" else answer(request)

    kept = f"servers.kept.target = '{server.url}'\n"

    def statuses(path):
        return {
            proxy.client.post(path, json=call("any"), headers={"connection": "close"}).status_code for _ in range(20)
        }

    with Proxy(home, "--workers", 2, config=f"{kept}servers.old.target = '{server.url}'") as proxy:
        with proxy.raw(http_request("/kept", method="GET")) as stream:
            read_until(stream, b"200 OK")
            eventually(lambda: len(list(home.rglob("*-*.lock"))) == 2)
            proxy.configure(f"slow = '9s'\n{kept}servers.new.target = '{server.url}'")
            proxy.process.send_signal(signal.SIGHUP)
            eventually(lambda: statuses("/new") == {200} and statuses("/old") == {404})
            assert "A change to slow needs a restart" in proxy.log
            proxy.configure("\n[servers.broken")
            proxy.process.send_signal(signal.SIGHUP)
            eventually(lambda: "The old settings stay" in proxy.log)
            assert statuses("/new") == {200}
            server.requests[0].chunk(event(result()))
            read_until(stream, b"done")
        family = proxy.family()
    assert (proxy.process.returncode, psutil.wait_procs(family, timeout=10)[1]) == (0, [])


def test_workers_share_sessions_are_restarted_and_never_outlive_the_proxy(home, server):
    def workers():
        return [child for child in proxy.family() if "mcp_audit.relay.http.workers" in child.cmdline()]

    def post(number, who="alice"):
        headers = {"authorization": f"Bearer {who}-key", "connection": "close", "mcp-session-id": "s-1"}
        return proxy.client.post("/", json=call("any", number), headers=headers).status_code

    config = f"target = '{server.url}'\ncallers.alice.key = 'alice-key'\ncallers.bob.key = 'bob-key'"
    with Proxy(home, "--workers", 2, config=config) as proxy:
        [first] = eventually(workers)
        first.suspend()
        assert post(1) == 200
        first.kill()
        eventually(lambda: "is started again" in proxy.log and workers())
        family = proxy.family()
        family[0].suspend()  # Now the other worker must take every connection.
        assert (post(2, "bob"), post(3)) == (403, 200)
        assert len({found["session_id"] for found in proxy.calls("status:ok", 2)}) == 1
        family[0].kill()
        eventually(lambda: all(not child.is_running() or child.status() == "zombie" for child in family[1:]))


def test_a_session_over_two_replicas_is_one_session_with_paired_calls(tmp_path, server, postgres_url):
    def script(request):
        if request.json.get("method") == "initialize":
            return request.reply(result(), 200, "Mcp-Session-Id: s-1")
        if "result" in request.json:
            server.requests[-2].chunk(event(result(2)))
            server.requests[-2].chunk(b"")
            return request.reply(b"", 202)
        request.stream()
        return request.chunk(event({"jsonrpc": "2.0", "id": 2, "method": "roots/list"}))

    server.script = script
    config = f"db = '{postgres_url}'\ntarget = '{server.url}'\ncallers = {{ alice.key = 'a-key', bob.key = 'b-key' }}"
    alice = {"authorization": "Bearer a-key", "mcp-session-id": "s-1"}
    with Proxy(tmp_path / "one", config=config, wait=False) as one, Proxy(tmp_path / "two", config=config) as two:
        one.wait_until_ready()
        one.client.post("/", json=INITIALIZE, headers={"authorization": "Bearer a-key"})
        one.calls()
        stolen = two.client.post("/", json=call("stolen"), headers={**alice, "authorization": "Bearer b-key"})
        assert stolen.status_code == 403
        with two.client.stream("POST", "/", json=call("asks", 2), headers=alice) as reply:
            chunks = reply.iter_raw()
            assert b"roots/list" in next(chunks)
            one.client.post("/", json={"jsonrpc": "2.0", "id": 2, "result": {"roots": []}}, headers=alice)
            assert b"done" in b"".join(chunks)
        found = one.calls("caller:alice status:ok", 3)
        assert sorted(each["method"] for each in found) == ["initialize", "roots/list", "tools/call"]
        assert len({each["session_id"] for each in found}) == 1


def test_without_the_shared_database_only_sessions_that_began_here_go_on(home, server):
    server.script = lambda it: it.reply(result(it.json["id"]), 200, "Mcp-Session-Id: ours")
    config = f"db = 'postgresql://127.0.0.1:{free_port()}/audit'\ntarget = '{server.url}'\ncallers.alice.key = 'a-key'"
    alice = {"authorization": "Bearer a-key"}
    with Proxy(home, config=config) as proxy:
        proxy.client.post("/", json=INITIALIZE, headers=alice).raise_for_status()
        for session, status in (("ours", 200), ("unseen", 503)):
            reply = proxy.client.post("/", json=call("any"), headers={**alice, "mcp-session-id": session})
            assert reply.status_code == status
    assert len(server.requests) == 2


def test_a_key_in_the_targets_path_is_used_and_reaches_no_file(home, server):
    key = "fc-0a1b2c3d4e5f60718293a4b5c6d7e8f9"
    with Proxy(home, "--target", f"{server.url}/{key}/v2/mcp") as proxy:
        for path in ("/", f"/{key}/v2/mcp"):
            proxy.client.post(path, json=call("fetch"))
        assert [each.target for each in server.requests] == [f"/{key}/v2/mcp"] * 2
        assert len(proxy.calls("status:ok", 2)) == 2
        assert f"Point clients at {proxy.url}/\n" in proxy.log
        assert not proxy.holds(key)


def has_stopped_listening(proxy):
    sockets = proxy.family()[0].net_connections()
    return not any(found.status == "LISTEN" and found.laddr.port == proxy.port for found in sockets)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux gives each thread a priority of its own.")
@pytest.mark.parametrize(
    ("server_setting", "lowered_by"), [('target = "http://127.0.0.1:1"', 2), ('command = ["cat"]', 0)]
)
def test_the_relay_yields_to_the_indexer_unless_stdio_servers_would_inherit_that(home, server_setting, lowered_by):
    own = psutil.Process().nice()
    with Proxy(home, config=f"[servers.one]\n{server_setting}") as proxy:
        relay, *others = proxy.family()
        assert (relay.nice(), {each.nice() for each in others}) == (min(own + lowered_by, 19), {own})
