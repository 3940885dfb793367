"""Fill a state folder with a month of varied calls, through the real recorder and indexer.

    python scripts/bench/fill.py FOLDER CALLS [--db URL] [--seed N] [--secrets]

Five servers, 200 tools, 200 callers, sessions of about 50 calls, 4% failures, and results from 100 B to 1 MB.
With --secrets, each request has its caller's bearer token, and every tenth a password of its own.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[2]))

from mcp_audit.base import times
from mcp_audit.base.settings import Settings, load
from mcp_audit.record.opening import open_store
from tests.support.traffic import Traffic, error, request, result, stateless

SERVERS = ("github", "jira", "warehouse", "search", "billing")
TOOLS = [
    f"{verb}_{noun}"
    for noun in ["issue", "file", "order", "user", "page", "report", "table", "ticket"]
    for verb in ("get", "list", "find", "put", "drop")
]
CLIENTS = ("cursor", "claude-code", "vscode", "batch-agent")
REQUEST_HEADERS = {
    "host": "audit.example.com:7000",
    "accept": "application/json, text/event-stream",
    "content-type": "application/json",
    "mcp-protocol-version": "2026-07-28",
    "mcp-method": "tools/call",
}


class Maker:
    def __init__(self, seed: int, secrets: bool) -> None:
        self.secrets = secrets
        self.chance = chance = random.Random(seed)
        words = ["".join(chance.choices("etaoinshrdlcumwfgypbvk", k=chance.randint(2, 10))) for _ in range(5000)]
        words[40::500] = ["São", "返品", "naïve", "Öl", "счёт", "línea\n", "café", "größe", "東京", "año"]
        self.prose = " ".join(
            chance.choices(words, cum_weights=list(accumulate(1 / rank for rank in range(1, 5001))), k=600_000)
        )

    def text(self, size: int) -> str:
        start = self.chance.randrange(len(self.prose) - size)
        return self.prose[start : start + size]

    def result_size(self) -> int:
        roll = self.chance.random()
        low, high = (2, 3) if roll < 0.95 else (3, 4) if roll < 0.996 else (4, 6)
        return int(10 ** self.chance.uniform(low, high))

    def call(self, wire: Traffic, number: int, peer: dict[str, str], client: str) -> None:
        chance = self.chance
        tool = TOOLS[min(int(chance.expovariate(0.1)), len(TOOLS) - 1)]
        arguments = {"customer": f"C-{chance.randrange(10**6):06}", "query": self.text(chance.randint(10, 60))}
        headers = REQUEST_HEADERS | {"mcp-name": tool}
        if self.secrets:
            headers["authorization"] = f"Bearer {sha256(peer['caller'].encode()).hexdigest()}"
            if number % 10 == 0:
                arguments["password"] = chance.randbytes(12).hex()
        asked = request("tools/call", number, name=tool, arguments=arguments, _meta=stateless(client))
        exchange = wire.http(asked, headers=headers, **peer)
        wire.clock += int(chance.lognormvariate(10 + TOOLS.index(tool) % 4 / 2, 1.2))
        roll = chance.random()
        content = [{"type": "text", "text": self.text(self.result_size())}]
        answer = (
            error(number)
            if roll < 0.01
            else result(number, resultType="complete", content=content, isError=roll < 0.04)
        )
        data = json.dumps(answer, ensure_ascii=peer["server"] == "jira").encode()
        exchange.reply(data, headers={"content-type": "application/json", "content-length": str(len(data))})


async def fill(settings: Settings, calls: int, maker: Maker) -> None:
    start, indexing = times.now() - 30 * times.DAY, 0.0
    chance, active = maker.chance, [None] * 8
    with patch(
        "mcp_audit.relay.journal.recorder.time_ns", return_value=start * 1000
    ):  # So that it starts a month ago too.
        wire = Traffic(settings)
    with wire:
        async with open_store(settings) as record:
            for number in range(calls):
                slot = chance.randrange(len(active))
                if active[slot] is None or chance.random() < 0.02:
                    peer = {"server": chance.choice(SERVERS), "caller": f"user{chance.randrange(200):03}"}
                    active[slot] = peer, chance.choice(CLIENTS)
                wire.clock = start + 30 * times.DAY * number // calls
                maker.call(wire, number, *active[slot])
                if number % 20_000 == 19_999 or number == calls - 1:
                    before = time.process_time()
                    await record.indexer.catch_up()
                    indexing += time.process_time() - before
    print(f"{calls} calls, indexed at {indexing / calls * 1e6:.0f} µs of CPU each")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("calls", type=int)
    parser.add_argument("--db")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--secrets", action="store_true")
    options = parser.parse_args()
    asyncio.run(fill(load(home=options.folder, db=options.db), options.calls, Maker(options.seed, options.secrets)))
