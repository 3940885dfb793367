import random

import httptools
import pytest

from mcp_audit.protocol.layouts import KnownLayouts, lines

NAMES = [b"Host", b"Content-Type", b"Mcp-Name", b"mcp-name", b"Date", b"TraceParent", b"ETag", b"X-Date", b"X-%s"]
VALUES = [b"a", b"b c", b"", b" a", b"a ", b"a\t", b"%b", b"%(date)b", b"100%", b"\xc3\xa9", b"a\xff", b"date: x"]


def parsed(head):
    class Fields(list):
        def on_header(self, name, value):
            self.append((name.lower(), value.rstrip(b" \t")))

    httptools.HttpRequestParser(fields := Fields()).feed_data(head + b"\r\n\r\n")
    return list(fields)


def head_of(*fields):
    return b"\r\n".join([b"POST /mcp HTTP/1.1", *fields])


def test_a_known_layout_gives_the_fields_that_the_parser_would():
    rng, known, found = random.Random(7), KnownLayouts(), 0
    for _ in range(20_000):
        names = rng.choices(NAMES, k=rng.randrange(4))
        head = head_of(*(name + rng.choice([b": ", b": ", b":"]) + rng.choice(VALUES) for name in names))
        if fields := known.find(head):
            found += 1
            assert list(fields) == parsed(head)
            assert lines(fields) == lines(parsed(head))
        else:
            known.learn(head, parsed(head))
    assert found > 5000


@pytest.mark.parametrize(
    ("other", "peer", "is_known"),
    [
        ((b"Authorization: one", b"Mcp-Name: fetch", b"Content-Length: 4567"), "here", True),
        ((b"Authorization: two", b"Mcp-Name: search", b"Content-Length: 12"), "here", False),
        ((b"Authorization: one", b"Mcp-Name: search", b"Content-Length: 12"), "there", False),
        ((b"Authorization: one", b"Mcp-Name: search\nHost: x", b"Content-Length: 12"), "here", False),
        ((b"Authorization: one", b"Mcp-Name: a\0", b"Content-Length: 12"), "here", False),
        ((b"Authorization: one", b"Content-Length: 12"), "here", False),
    ],
)
def test_heads_share_a_layout_only_if_nothing_but_their_varying_values_differ(other, peer, is_known):
    known, head = KnownLayouts(), head_of(b"Authorization: one", b"Mcp-Name: search", b"Content-Length: 12")
    known.learn(head, parsed(head), peer="here")
    assert (known.find(head_of(*other), peer) is not None) == is_known


def test_old_layouts_are_forgotten():
    known, heads = KnownLayouts(), [head_of(b"X-Number: %d" % number) for number in range(5000)]
    for head in heads:
        known.learn(head, parsed(head))
    assert known.find(heads[0]) is None
    assert list(known.find(heads[-1])) == [(b"x-number", b"4999")]
