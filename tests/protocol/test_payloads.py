import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.protocol.messages import split
from mcp_audit.relay.http.readers import ReplyReader, whole_body

MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"id": st.integers(), "result": st.dictionaries(st.text('}]{\n"a'), st.floats() | st.text())}
    ),
    min_size=1,
    max_size=4,
)
CUTS = st.lists(st.integers(0, 300), max_size=12).map(sorted)
WRITERS = {
    "lines": lambda message: json.dumps(message) + "\n",
    "crlf lines": lambda message: json.dumps(message) + "\r\n",
    "indented": lambda message: json.dumps(message, indent=1) + "\n",
    "events": lambda message: f": wait\n\nevent: message\ndata: {json.dumps(message)}\n\n",
}


def ids(payloads):
    return [json.loads(data)["id"] for whole, *_ in payloads for data, _ in split(whole)]


def feed(reader, chunk, last=False):
    inline = reader.feed_inline(chunk, last)
    return [each for step in reader.steps(chunk, last) for each in step] if inline is None else inline


@given(MESSAGES, st.sampled_from(list(WRITERS)), st.booleans(), CUTS)
def test_each_message_is_found_with_its_last_byte_whatever_the_label(messages, writer, labelled_sse, cuts):
    texts = [WRITERS[writer](message).encode() for message in messages]
    body, reader, found = b"".join(texts), ReplyReader(labelled_sse), []
    for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True):
        found += feed(reader, body[start:end])
        assert len(ids(found)) >= sum(len(b"".join(texts[: count + 1])) <= end for count in range(len(texts)))
    assert ids(found + feed(reader, b"", True)) == [message["id"] for message in messages]


@pytest.mark.parametrize("size", [10, 300_000, 17 * 2**20])
def test_a_line_of_any_length_is_given_with_its_newline(size):
    line, reader = b'{"id":1,"result":{"a":"%b"}}\n' % (b"}" * size), ReplyReader(False)
    found = [each for start in range(0, len(line), 2**16) for each in feed(reader, line[start : start + 2**16])]
    assert [size for _, size, _, _ in found] == [len(line)]
    assert ids(feed(reader, b'{"id":2,"result":{}}\n')) == [2]


def test_a_large_document_that_may_be_whole_is_flagged_until_the_body_ends():
    document, reader = json.dumps({"id": 1, "result": [{"a": 1}] * 50_000}, indent=1).encode(), ReplyReader(False)
    assert not [each for start in range(0, len(document), 2**16) for each in feed(reader, document[start:][: 2**16])]
    assert reader.format.may_be_whole
    assert feed(reader, b"", True) == [(document, len(document), None, None)]


@pytest.mark.parametrize("labelled_sse", [False, True])
def test_text_that_is_neither_is_kept(labelled_sse):
    page = b"<html>\nBad gateway\n</html>"
    assert [data for data, *_ in feed(ReplyReader(labelled_sse), page, True)] == [page]


@pytest.mark.parametrize("form", [b"data: %b\n\n", b"data: %b\r\n\r\n", b"data: %b\r\r", b"%b\n"])
def test_messages_past_the_allowance_are_kept_in_blocks_and_answers_apart(form, monkeypatch):
    monkeypatch.setattr("mcp_audit.relay.http.readers.MOST_MESSAGES", 100)
    answers = {9_000: b'{"id":1,"result":{}}', 19_998: b'{"id":2,"error" :{}}'}
    sent = [answers.get(number, b'{"method":"%d"}' % number) for number in range(20_000)]
    found = feed(ReplyReader(form.startswith(b"data")), b"".join(form % message for message in sent), True)
    assert len(found) < 1000 and set(answers.values()) <= {data.strip() for data, _, _, kind in found if not kind}
    assert b" ".join(data.replace(b"data:", b"") for data, *_ in found).split() == b" ".join(sent).split()


def test_json_lines_may_begin_with_a_byte_order_mark():
    assert ids(feed(ReplyReader(False), b'\xef\xbb\xbf{"id":1,"result":{}}\n{"id":2,"result":{}}\n')) == [1, 2]


LINES = [
    b"event: message",
    b"event: other",
    b"id: 7",
    b"id: ",
    b"id: \xc3\xa9",
    b'data: {"id":1}',
    b"data: ",
    b"",
    b": hi",
]
USUAL = [b'event: message\ndata: {"id":1}\n\n', b"id: a_1\r\nevent: message\r\ndata:  [1]\r\n\r\n", b'{"id":1}']


@given(
    st.lists(st.sampled_from(USUAL * 6 + [line + end for line in LINES for end in (b"\n", b"\r")]), max_size=4),
    st.booleans(),
)
def test_a_body_that_is_read_in_one_step_gives_what_the_reader_gives(parts, labelled_sse):
    body = b"".join(parts)
    assert whole_body(body, labelled_sse) in (None, feed(ReplyReader(labelled_sse), body, True))


def test_the_usual_bodies_are_read_in_one_step():
    assert whole_body(USUAL[0] + USUAL[1], True) == [(b'{"id":1}', 8, None, None), (b" [1]", 4, "a_1", None)]
    assert whole_body(USUAL[2], False) == [(USUAL[2], 8, None, None)]
