import asyncio
import json
import random
import subprocess
import sys

import pytest
from sqlalchemy import Connection, select, update

from mcp_audit.filters.parser import quote
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.opening import open_store
from mcp_audit.record.retention import removal
from mcp_audit.record.retention.payload_erasure import erase_payloads
from mcp_audit.record.search import index, index_building, text
from mcp_audit.record.store import selection
from mcp_audit.record.store.schema import blobs, frames
from mcp_audit.record.store.schema.search import search_bits
from tests.support.traffic import Traffic, request, result

BLOCK = 8
PIECES = [
    "Straße",
    "ΟΔΟΣ",
    "İzmir",
    "订单号",
    "😀",
    "a/b",
    '"q"',
    "C:\\new",
    "\n",
    "\\u0041b",
    "ann@ex.org",
    " ",
    "1042",
]
SECRET = "ghp_" + "aB3dE6gH9" * 4


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in (index, index_building, text):
        monkeypatch.setattr(module, "BLOCK", BLOCK)
    monkeypatch.setattr(selection, "_FIRST_INDEXED_WINDOW", selection._FIRST_WINDOW)


async def build(record):
    return [step async for step in index_building.build(record.database)]


async def found(record, query):
    lists = await record.calls(query, 1000), await record.frames(query, 1000, preview=0)
    return [[item.id for item in page.items] for page in lists]


def test_the_index_changes_no_result(any_settings):
    chance, texts = random.Random(1), []
    with Traffic(any_settings) as wire:
        for number in range(60):
            value = "".join(chance.choice(PIECES) + chance.choice("stuvwxyz") for _ in range(4))
            texts.append(value)
            for _ in range(chance.randrange(3)):
                value = json.dumps(value, ensure_ascii=chance.random() < 0.5)
            answer = result(f"id-{number}", text=value, padding="." * chance.choice([0, 0, 20_000]))
            data = json.dumps(answer, ensure_ascii=chance.random() < 0.5).replace("/", "\\/").replace("w", "\\u0077")
            arguments = {"n": number, "note": SECRET if number == 9 else ""}
            wire.http(request("tools/call", f"id-{number}", name="find", arguments=arguments)).reply(data.encode())
    queries = [SECRET, "arg.n:7", "id-17", "find", "absent-text", "word:izmir*", "订单,absent-text"]
    for value in chance.sample(texts, 40):
        start = chance.randrange(len(value) - 6)
        part = chance.choice([str, str.upper, str.lower])(value[start : start + chance.randint(5, 14)])
        queries.append(chance.choice([quote(part), "-" + quote(part), f"{quote(part[:4])}*{quote(part[4:])}"]))

    async def check():
        async with open_store(any_settings) as record:
            scanned = {query: await found(record, query) for query in queries}
            assert sum(bool(calls) for calls, _ in scanned.values()) > 35
            done, total = (await build(record))[-1]
            assert done == total > 10
            needles = record.filter("absent-text").terms[0].needles
            assert len(await record.database.read(index.ruled_out, needles)) == total
            await record.database.write(index.forget, [5 * BLOCK])
            assert {query: await found(record, query) for query in queries} == scanned

    asyncio.run(check())


@pytest.mark.parametrize("change", [erase_payloads, removal.remove])
def test_the_index_forgets_what_is_erased_or_removed(settings, change):
    with Traffic(settings) as wire:
        for number in range(20):
            wire.call("find", text="Wolfeschlegel" if number == 9 else "done")

    async def check():
        async with open_store(settings) as record:
            await build(record)
            _, [frame_id] = await found(record, "Wolfeschlegel")
            block, needles = frame_id // BLOCK, record.filter("Wolfeschlegel").terms[0].needles
            assert block not in await record.database.read(index.ruled_out, needles)
            read_before, _ = await record.database.read(index_building._read_block, block)
            read_before.bits = 1
            await record.indexer.amend(lambda db, batch: change(db, batch, [frame_id], Amendment("ann", "test")))
            await record.database.write(index_building._store_blocks, [read_before])
            bits = select(search_bits.c.bits).where(search_bits.c.block == block)
            assert await record.database.read(Connection.scalar, bits) is None
            await build(record)
            assert block in await record.database.read(index.ruled_out, needles)

    asyncio.run(check())


def test_a_block_with_a_damaged_blob_gets_no_bitmap_and_the_others_do(settings):
    with Traffic(settings) as wire:
        for number in range(50):
            wire.call("find", text="long " * 4000 if number == 9 else "done")

    async def check():
        async with open_store(settings) as record:
            await record.database.write(Connection.execute, update(blobs).values(data=b"damaged"))
            damaged = await record.database.read(Connection.scalar, select(frames.c.id).where(frames.c.blob_id > 0))
            await build(record)
            assert await record.database.read(index_building._missing_blocks) == [damaged // BLOCK]

    asyncio.run(check())


def test_building_leaves_numpy_to_the_helper_process(settings):
    with Traffic(settings) as wire:
        for _ in range(600):
            wire.call("find")
    program = """
import asyncio, sys
from mcp_audit.base.settings import load
from mcp_audit.record.opening import open_store
from mcp_audit.record.search import index, index_building

async def main():
    async with open_store(load()) as record:
        async for _ in index_building.build(record.database):
            pass
        print(await record.database.read(index.indexed_blocks), "numpy" in sys.modules)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["{0}", "False"]


def test_a_word_is_whole_and_in_arguments_or_results(settings):
    with Traffic(settings) as wire:
        wire.call("asked", {"order": 1042})
        wire.call("answered", text=json.dumps({"note": "order\n1042."}))
        wire.call("longer", {"order": 10421, "amount": 0.71042})
        wire.call("1042")
        image = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgoAAA/1042/AAAA=="}
        wire.http(request("tools/call", 1042, name="image")).reply(result(1042, content=[image]))

    async def check():
        async with open_store(settings) as record:
            assert [call.tool for call in (await record.calls("word:1042")).items] == ["answered", "asked"]
            assert len((await record.calls("1042")).items) == 5

    asyncio.run(check())


@pytest.mark.parametrize(("calls", "waits"), [(10, False), (350, False), (1000, True)])
async def test_building_waits_only_after_a_burst(settings, calls, waits):
    with Traffic(settings) as wire:
        for _ in range(calls):
            wire.call("any")
    async with open_store(settings) as record:
        assert index_building._is_busy(record) == waits
