import json
from datetime import datetime

import pytest
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings.schema import Redact
from mcp_audit.features.session_files import reading
from mcp_audit.interfaces.cli.sources import record_of
from mcp_audit.protocol.lines import PAYLOAD_LIMIT
from mcp_audit.record.store.views import Frame
from tests.features.session_files.samples import SESSIONS, TOKEN, call, healthy, summary, text
from tests.support.traffic import Traffic, notification, request


def loaded(settings, *files):
    with record_of(settings, list(map(str, files))) as temporary:
        return summary(temporary)


def without_marks(file):
    """As 0.1.0 and log files have it."""
    frames = [json.loads(line) for line in file.read_bytes().splitlines()]
    file.write_text(
        "".join(json.dumps({name: each[name] for name in Frame.__struct_fields__}) + "\n" for each in frames)
    )
    return file


@pytest.mark.parametrize("session", SESSIONS)
def test_a_file_gives_the_same_calls_frames_and_findings_as_its_record(settings, author, export, session):
    with Traffic(author) as traffic:
        session(traffic)
    assert loaded(settings, export()) == summary(author) == loaded(settings, without_marks(export()))
    assert not settings.home.exists()


def test_a_file_holds_nothing_of_other_sessions_or_of_the_machine(author, export):
    healthy(author, cwd="/home/ada/shop", host_pid=424242, address="10.1.2.3")
    with Traffic(author, server="payroll") as traffic:
        traffic.call("salary")
    written = export().read_text()
    assert [word for word in ("/home/ada", "424242", "10.1.2.3", "payroll", "salary") if word in written] == []
    lines = [json.loads(line) for line in written.splitlines()]
    assert all(line.keys() >= set(Frame.__struct_fields__) for line in lines)
    assert len(lines[0]["session"].pop("fingerprint_check")) == 12
    offset = datetime.fromisoformat(lines[0]["at"]).astimezone().utcoffset().total_seconds()
    assert lines[0]["session"] == {"transport": "stdio", "command": ["server"], "utc_offset": offset}
    assert (lines[0]["format"], lines[-1]["end"]) == (1, True)


def test_a_file_holds_no_secret_that_the_record_let_through(author, export):
    with Traffic(replace(author, redact=Redact(enabled=False))) as traffic:
        line = traffic.stdio(("server", "--password", "plain-words")).from_client(call(1, note=TOKEN))
        line.from_server(f"using {TOKEN}".encode(), kind="stderr").close()
        traffic.http(call(1), headers={"authorization": "Basic plain-words"}, target=f"http://a/?key={TOKEN}").reply()
    stored, shared = export("").read_text(), export("session:s1,s2").read_text()
    assert [(word in stored, word in shared) for word in (TOKEN, "plain-words")] == [(True, False)] * 2
    assert len(reading.parse("file", shared.encode())) == 2


def test_an_event_that_a_resumed_stream_repeats_counts_once(settings, author, export):
    progress = notification("notifications/progress", progressToken=1, progress=1)
    with Traffic(author) as traffic:
        asked = request("tools/call", name="slow", _meta={"progressToken": 1})
        traffic.http(asked, session="a").reply(progress, end=False, event_id="1").close()
        resumed = traffic.http(verb="GET", session="a", headers={"last-event-id": "0"}).reply(end=False)
        resumed.from_server(progress, event_id="1").from_server(text(1), end=True, event_id="2")
    found = loaded(settings, export())
    assert found["calls"] == summary(author)["calls"]
    assert [kind for _, _, kind, *_ in found["frames"]].count("notif") == 1


def test_a_cut_message_still_pairs(settings, author, export):
    with Traffic(author) as traffic:
        traffic.stdio().from_client(call(1)).from_server(text(1, "x " * (PAYLOAD_LIMIT // 2))).close()
    with record_of(settings, [str(export())]) as temporary:
        again = export(name="again.jsonl", settings=temporary)
    answer = json.loads(again.read_bytes().splitlines()[2])
    assert (answer["kind"], answer["status"], answer["truncated"]) == ("resp", "ok", True)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\n")).rstrip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(author, export, saved):
    healthy(author)
    file = export()
    assert reading.parse("file", saved(file.read_text())) == reading.parse("file", file.read_bytes())


def test_a_file_that_is_cut_anywhere_is_refused(author, export):
    healthy(author)
    whole = export().read_bytes()
    for size in {*range(0, len(whole) - 1, 7), *(place + 1 for place, byte in enumerate(whole[:-1]) if byte == 10)}:
        with pytest.raises(AuditError, match=r"is empty|line \d+: "):
            reading.parse("file", whole[:size])
    with pytest.raises(AuditError, match="lacks its start"):
        reading.parse("file", whole.partition(b"\n")[2])


def test_an_older_export_that_lacks_an_answer_is_refused(author, export):
    healthy(author)
    lines = without_marks(export()).read_bytes().splitlines(keepends=True)
    with pytest.raises(AuditError, match="file, line 5: This request was answered"):
        reading.parse("file", b"".join(lines[:5]))


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"kind":"req"', b'"kind":7'), (b'"at":"2', b'"at":"9'), (b"{", b"[" * 5000), (b"tools", b"\xff"), (b"}}", b"}")],
)
def test_a_broken_line_is_named_by_its_number(author, export, old, new):
    healthy(author)
    lines = export().read_bytes().splitlines()
    lines[4] = lines[4].replace(old, new, 1)
    with pytest.raises(AuditError, match="file, line 6: "):
        reading.parse("file", b"\n" + b"\n".join(lines))


def test_joined_files_keep_their_sessions_apart(author, export):
    healthy(author)
    assert len(reading.parse("file", export().read_bytes() * 2)) == 2


def test_a_secret_in_a_file_is_redacted_as_it_is_read(settings, author, export):
    healthy(author)
    file = export()
    file.write_text(file.read_text().replace("done", TOKEN).replace('["server"]', f'["server","{TOKEN}"]'))
    with record_of(settings, [str(file)]) as temporary:
        stored = b"".join(path.read_bytes() for path in temporary.home.rglob("*") if path.is_file())
    assert b"[redacted:" in stored
    assert TOKEN.encode() not in stored
    assert not temporary.home.exists()
