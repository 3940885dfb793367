"""The estimate of tokens stays near a real tokenizer's count."""

import base64
import json
import random

import pytest

from mcp_audit.base import tokens

DEFINITION = {
    "name": "search_orders",
    "description": "Search the shop's orders by customer, status or date. Returns up to 50 orders, newest first.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "customerId": {"type": "string", "description": "The customer's ID, such as C-10442."},
            "status": {"type": "string", "enum": ["open", "shipped", "refunded"]},
            "limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": 20},
        },
        "required": ["customerId"],
    },
}
ICON = {"src": "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(600)).decode()}
ROWS = [{"id": 1000 + 37 * n, "total": n * 12.25, "at": f"2026-03-{n + 1:02}T09:12:40Z"} for n in range(20)]
CHINESE = {"description": "根据关键词搜索知识库中的文档，并返回最相关的结果。"}


@pytest.mark.parametrize(("value", "counted"), [(DEFINITION, 102), (ICON, 554), (ROWS, 543), (CHINESE, 19)])
def test_the_estimate_is_within_15_percent_of_o200k_base(value, counted):
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    assert tokens.in_text(text) == pytest.approx(counted, rel=0.15)


def test_nothing_takes_no_tokens_and_a_byte_takes_one():
    assert (tokens.in_text(""), tokens.in_bytes(0), tokens.in_bytes(1), tokens.in_bytes(400)) == (0, 0, 1, 100)
