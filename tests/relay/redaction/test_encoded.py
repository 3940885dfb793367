"""Tokens in base64 and hex."""

import base64
import json
import random
import re
import textwrap

import pytest

from mcp_audit.relay.redaction import encoded, providers
from mcp_audit.relay.redaction.redactor import Redactor

TOKENS = [b"ghp_" + b"a1B" * 12, b"AKIA" + b"Q7" * 8, b"glpat-" + b"x9Y" * 7]


@pytest.mark.parametrize("token", TOKENS, ids=len)
@pytest.mark.parametrize("before", [b"", b"=", b"k=", b"ke=", b"key="])
@pytest.mark.parametrize("after", [b"", b"\n", b" and more"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.b16encode])
def test_the_token_is_covered_wherever_it_starts(token, before, after, encode):
    text = b"see " + encode(before + token + after)
    (span,) = encoded.find(text)
    assert span.secret == token
    other = b"see " + encode(before + bytes(byte ^ 0xFF for byte in token) + after)
    assert (other[: span.start], other[span.end :]) == (text[: span.start], text[span.end :])


def test_random_bytes_hold_none():
    assert not list(encoded.find(base64.b64encode(random.Random(1).randbytes(2_000_000))))


def examples(shape, chance):
    """Tokens of a shape, from the parse tree of its pattern."""

    def made(items):
        return "".join(piece(str(kind), value) for kind, value in items)

    def piece(kind, value):
        if kind == "BRANCH":
            return made(chance.choice(value[1]))
        if kind == "MAX_REPEAT":
            return "".join(made(value[2]) for _ in range(value[0] + (value[1] > value[0] and chance.random() < 0.5)))
        if kind == "IN":
            return made([chance.choice(value)])
        if kind == "RANGE":
            return chr(chance.randint(*value))
        return {"AT": "", "CATEGORY": chance.choice("aZ3k9Q")}.get(kind, kind == "LITERAL" and chr(value))

    tree = re._parser.parse(shape.replace("[:alnum:]", "A-Za-z0-9"))
    return [made(tree).encode() for _ in range(40)]


@pytest.mark.parametrize("kind", sorted(providers.PROVIDERS.keys() - {"twilio-key"}))
def test_every_providers_token_is_found(kind):
    chance = random.Random(1)
    tokens = list(filter(providers.at_start, examples(providers.PROVIDERS[kind], chance)))
    assert len(tokens) > 10
    for token in tokens:
        encode = chance.choice([base64.b64encode, base64.urlsafe_b64encode, base64.b16encode])
        text = b"see " + encode(b"my key is ="[chance.randrange(12) :] + token + b"\n")
        assert token in [span.secret for span in encoded.find(text)]


@pytest.mark.parametrize(("encode", "width"), [(base64.b64encode, 60), (base64.b64encode, 76), (base64.b16encode, 60)])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n    "])
def test_a_token_that_a_line_break_divides_is_hidden(settings, encode, width, line_end):
    redactor, token = Redactor(settings), TOKENS[0]
    marker = redactor.text(token.decode())
    for length in range(57):
        lines = textwrap.wrap(encode(b"#" * length + b"\nA=" + token + b"\nB=2\n" * 20).decode(), width)
        kept = json.loads(redactor.text(json.dumps({"content": line_end.join(lines)})))["content"]
        before, after = ("".join(part.split()) for part in kept.split(marker))
        assert len("".join(lines)) - len(before + after) - len(encode(token)) in range(-2, 3)
