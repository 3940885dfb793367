"""Time redaction on results of several kinds, real source files among them. Run: python scripts/bench/redaction.py"""

import json
import random
import sysconfig
import tempfile
import timeit
from pathlib import Path

from mcp_audit.capture.redact import Redactor
from mcp_audit.settings import load


def answer(**result: object) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()


def rows(count: int, **more: str) -> list[dict[str, object]]:
    return [{"id": n, "name": f"user {n}", "url": f"https://shop.example/{n}?a=1&b=2", **more} for n in range(count)]


def cases() -> dict[str, list[bytes]]:
    files = random.Random(1).sample(sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")), 500)
    return {
        "rows": [answer(rows=rows(3000), nextPageToken="abc")],
        "rows with & escaped": [answer(rows=rows(3000)).replace(b"&", rb"\u0026")],
        "rows, then one secret": [answer(rows=rows(3000), api_key="abcdefgh")],
        "a secret in each row": [answer(rows=rows(3000, password="abcdefgh"))],
        "five rows, then one secret": [answer(rows=rows(5), api_key="abcdefgh")],
        "500 installed Python files": [answer(content=[{"text": path.read_text("latin-1")}]) for path in files],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        redact = Redactor(load(home=home)).payload
    for name, payloads in cases().items():
        best = min(timeit.repeat(lambda given=payloads: list(map(redact, given)), number=1, repeat=15)) * 1e6
        kilobytes = sum(map(len, payloads)) / 1000
        print(f"{name:<28}{kilobytes:>9.1f} KB{best:>10.0f} µs{best / kilobytes:>8.1f} µs a KB")
