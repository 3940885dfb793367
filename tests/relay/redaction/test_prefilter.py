"""The prefilter may only rule out what no hint matches."""

import random
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mcp_audit.relay.redaction import prefilter
from mcp_audit.relay.redaction.detector import Detector
from mcp_audit.relay.redaction.names import Names
from tests.relay.redaction import corpus
from tests.relay.redaction.test_detection import FORMS, made_up

KNOWN = [made_up(20, 5), "p@ss w(rd]é" + made_up(4)]


@pytest.fixture(scope="module")
def detector():
    made = Detector(Names(["pin"], []), known=KNOWN)
    made.prefilter.compile()
    assert not made.prefilter.may_match(b'{"url":"https://example.com/a","to":"ann@example.com"}')
    assert not made.prefilter.may_match(rb'{"url":"https:\/\/example.com\/?a=1\u0026b=2"}')
    return made


def test_nothing_that_has_a_hint_is_ruled_out(detector):
    samples = [text for part in ("tuned", "harmless") for text, _ in corpus.samples(part)]
    texts = [form(text).encode() for text in (*samples, *KNOWN, '"pin": 1') for form in FORMS.values()]
    chance = random.Random(1)
    for text in chance.choices(texts, k=20_000):
        start, place = chance.randrange(len(text)), chance.randrange(len(text))
        texts += text[start : start + 60], text[:place] + bytes([chance.randrange(256)]) + text[place + 1 :]
    hinted = [text for text in texts if detector.suspects(text)]
    assert len(hinted) > 10_000
    assert [text for text in hinted if not detector.prefilter.may_match(text)] == []
    for event in (b"data: %b\n\n", b"data: {}\r\n\r\ndata: %b\r\n\r\n"):  # The proxy scans a short stream as a whole.
        assert [text for text in hinted if not detector.prefilter.may_match(event % text)] == []


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_text_made_from_each_hint_is_not_ruled_out(detector, data):
    for hint in [hint for hint, rule in detector._rules if rule]:  # The others only ask for a look behind escapes.
        with warnings.catch_warnings(action="ignore"):
            pattern = re.compile(hint.replace(b"[:alnum:]", b"A-Za-z0-9"))
        if len(hint) < 1000:  # The corpus covers the long ones, from which Hypothesis draws slowly.
            assert detector.prefilter.may_match(data.draw(st.from_regex(pattern, fullmatch=True)))


def test_it_compiles_once_enough_has_come_and_serves_any_thread():
    made = prefilter.Prefilter([b"needle", b"://a@"], {})
    assert made.may_match(bytes(prefilter.COMPILE_AFTER))
    for thread in threading.enumerate():
        if thread.name == "prefilter":
            thread.join()
    texts = [b"x" * 100_000 + end for end in (b"needle", b"://a@", b"@", b"")] * 50
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(made.may_match, texts)) == [True, True, False, False] * 50


def test_a_pattern_that_hyperscan_refuses_leaves_everything_to_the_full_scan():
    made = prefilter.Prefilter([rb"(a)\1", b"://a@"], {})
    made.compile()
    assert made.may_match(b"harmless")
