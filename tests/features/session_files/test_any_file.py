"""Whatever a file holds, it is refused with a message, or all of it is stored."""

import asyncio
import json
import random

import pytest

from mcp_audit.base.errors import AuditError
from mcp_audit.features.session_files import reading, temporary
from mcp_audit.record.opening import open_store
from mcp_audit.record.store import health
from tests.features.session_files.samples import HELLO, SESSIONS, WELCOME, call, text
from tests.features.session_files.test_other_formats import log
from tests.support.traffic import Traffic

ROUNDS = 60
ODD = [
    None,
    True,
    0,
    -1,
    202,
    2**70,
    1e308,
    "",
    "\0",
    "\ud800",
    "http://[",
    "c2s",
    "s2c",
    "event",
    "req",
    "GET /",
    [],
    {},
]


def changed(value, rng):
    """A copy with one value, at any depth, replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = changed(value[key], rng)
        return copy
    return rng.choice(ODD)


@pytest.mark.parametrize("name", ["all.jsonl", "all.har", "mcpsnoop"])
def test_odd_values_never_get_past_the_reader_to_harm_the_indexer(settings, author, export, name):
    with Traffic(author) as traffic:
        for session in SESSIONS:
            session(traffic)
    if name == "mcpsnoop":
        more = {"conn_id": "a", "status": 200, "batch": False, "truncated": False, "redacted": True}
        whole = log(
            "http", ("c2s", HELLO, more), ("s2c", WELCOME, more), ("c2s", call(1), more), ("s2c", text(1), more)
        )
    else:
        written = export("", name).read_text()
        whole = [json.loads(each) for each in ([written] if name == "all.har" else written.splitlines())]
    rng, captures, refused = random.Random(1), [], 0
    for _ in range(ROUNDS):
        lines = changed(whole, rng)
        try:
            captures += reading.parse(
                "file", "\n".join(map(json.dumps, lines if isinstance(lines, list) else [])).encode()
            )
        except AuditError:
            refused += 1

    async def set_aside(own):
        async with open_store(own, catch_up=False) as record:
            await record.wait_until_indexed()
            return await record.database.read(health.count_set_aside)

    with temporary.temporary_record(settings) as own:
        temporary.add(own, captures)
        assert asyncio.run(set_aside(own)) == 0
    assert 0 < refused < ROUNDS
