from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.protocol.lines import MARGIN, PAYLOAD_LIMIT, Lines
from mcp_audit.protocol.sse import SseParser


def events(*chunks):
    parser = SseParser()
    return [(event.name, event.data, event.id) for chunk in chunks for event in parser.feed(chunk)]


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_a_stream_gives_the_same_events_whole_and_byte_by_byte(end):
    lines = [
        "\ufeffid: 1",
        "data:",
        "",
        ": ping",
        "",
        "event: note",
        "data: é語🚀\u2028",
        "data:  two",
        "retry: 5",
        "",
        "data",
        "data: x",
        "",
        "",
    ]
    stream = end.join(lines).encode()
    expected = [(b"message", b"", b"1"), (b"note", "é語🚀\u2028\n two".encode(), None), (b"message", b"\nx", None)]
    assert events(stream) == expected
    assert events(*(stream[index : index + 1] for index in range(len(stream)))) == expected


@given(
    st.lists(
        st.sampled_from([b"data", b"id", b"event", b":", b" ", b"\r", b"\n", b"x", b"\0", b"\xef\xbb\xbf", b"\xff"]),
        max_size=60,
    ),
    st.lists(st.integers(0, 1000), max_size=10),
)
def test_chunk_boundaries_change_nothing(words, places):
    stream = b"".join(words)
    assert events(*cut(stream, places)) == events(stream)


@given(
    st.lists(st.text().filter(lambda text: text and "\r" not in text), max_size=5),
    st.sampled_from(["\n", "\r", "\r\n"]),
)
def test_written_events_are_read_back(texts, end):
    stream = "".join("".join(f"data: {line}{end}" for line in text.split("\n")) + end for text in texts)
    assert [data.decode() for _, data, _ in events(stream.encode())] == texts


def test_an_event_ended_by_cr_does_not_wait_for_the_next_chunk():
    assert events(b"data: x\r\r") == [(b"message", b"x", None)]


def test_an_unfinished_event_is_not_delivered_but_can_be_recorded():
    parser = SseParser()
    assert parser.feed(b"data: one\ndata: tw") == []
    assert parser.rest().data == b"one\ntw"


def test_an_endless_event_is_kept_within_the_limit_with_its_true_size():
    parser = SseParser()
    parser.feed(b"data: start")
    for _ in range(20):
        parser.feed(b"x" * 2**20)
    (event,) = parser.feed(b"end\n\n")
    assert event.size == 20 * 2**20 + 8
    assert len(event.data) <= PAYLOAD_LIMIT + 3 * MARGIN
    assert event.data.startswith(b"startx") and event.data.endswith(b"xend")


@given(st.binary(), st.lists(st.integers(0, 1000), max_size=10))
def test_lines_lose_no_byte(data, places):
    lines = Lines()
    found = [line for chunk in cut(data, places) for line, _ in lines.feed(chunk)]
    assert b"\n".join([*found, lines.rest()[0]]) == data
