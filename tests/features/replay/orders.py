"""A real SDK server that issues ids, times and secrets. `python orders.py` serves stdio.

FIRST_ID is its first order's number. TAX raises totals, DUE moves the due date, and ID_TYPE=int changes a schema.
"""

import json
import os
import secrets
import uuid
from datetime import UTC, datetime
from itertools import count

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("orders", log_level="CRITICAL")
numbers, orders, issued = count(int(os.environ.get("FIRST_ID", "1"))), {}, {}
Id = int if os.environ.get("ID_TYPE") == "int" else str


def _known(value, among):
    if value not in among:
        raise ToolError("There is no such thing.")
    return among[value]


@server.tool()
def create_order(quantity: int) -> dict[str, object]:
    order = {"id": next(numbers), "reference": str(uuid.uuid4()), "created_at": datetime.now(UTC).isoformat()}
    orders[order["id"]] = order | {"quantity": quantity}
    return order


@server.tool()
def get_order(order_id: int) -> str:
    order, tax = _known(order_id, orders), int(os.environ.get("TAX", "0"))
    printed = f" Printed {datetime.now(UTC):%a, %d %b %Y %H:%M:%S} GMT." if tax else ""
    return (
        f"Order {order_id} ({order['reference']}) of {order['created_at']}: total {order['quantity'] * 10 + tax}, "
        f"due {os.environ.get('DUE', '2031-05-01')}.{printed}"
    )


@server.tool()
def start_report() -> str:
    issued[handle := f"rep_{secrets.token_hex(8)}"] = "ready"
    return f"Started. Poll with handle {handle}."


@server.tool()
def poll(query: str) -> str:
    return _known(json.loads(query)["handle"], issued)


@server.tool()
def log_in() -> dict[str, object]:
    issued[token := secrets.token_hex(20)] = "ada"
    return {"access_token": token, "password": "-".join(["the", "same", "each", "time"]) + os.environ.get("SALT", "")}


@server.tool()
def whoami(access_token: str) -> str:
    return _known(access_token, issued)


@server.tool()
def describe(id: Id) -> str:
    return "A thing."


@server.resource("order://{number}")
def receipt(number: str) -> str:
    return f"Quantity {_known(int(number), orders)['quantity']}."


server.run()
