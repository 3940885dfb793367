"""Traffic to keep and to forget, and plain SQL to meddle with it."""

import subprocess
import sys
from contextlib import asynccontextmanager
from unittest import mock

import zstandard
from sqlalchemy import text

from mcp_audit.base import times
from mcp_audit.record.evidence.verification import verify
from mcp_audit.record.store.schema import metadata
from tests.support.traffic import Traffic, error, notification, request, result, stateless

CUSTOMER = "zoe.quill@example.com"
TOOLS = [
    {"name": f"tool{n}", "description": "Does a thing. " * 10, "inputSchema": {"type": "object"}} for n in range(9)
]
_GREP = """
import pathlib, sys
for path in pathlib.Path(sys.argv[1]).rglob("*"):
    if path.is_file() and sys.argv[2].encode() in path.read_bytes():
        print(path.name)
"""


def traffic_from(settings, at):
    """A recorder that started at a time in the past."""
    with mock.patch("mcp_audit.relay.journal.recorder.time_ns", lambda: at * 1000):
        traffic = Traffic(settings)
    traffic.clock = at
    return traffic


@asynccontextmanager
async def shop(record):
    """Sessions s1 (stateless HTTP), s2 (stdio, with a pending call) and s3 (another caller)."""
    with traffic_from(record.settings, times.now() - times.MINUTE) as traffic:
        traffic.call("search", {"q": "hats"})
        traffic.call("search", {"q": "socks"}, "x" * 20_000)
        traffic.call("refund", {"order": 7}, "No such order.", failed=True)
        await record.indexer.catch_up()
        server = traffic.stdio(("files", "--root", "/srv"), server="files")
        server.from_client(request("initialize", 1, capabilities={"roots": {}}, clientInfo={"name": "desk"}))
        server.from_server(result(1, protocolVersion="2025-11-25", capabilities={"tools": {}}))
        server.from_client(request("tools/list", 2)).from_server(result(2, tools=TOOLS))
        server.from_client(request("resources/read", 3, uri="file:///a")).from_server(error(3))
        server.from_client(request("resources/read", 4, uri="file:///slow"))
        await record.indexer.catch_up()
        server.from_server(b"warming up", kind="stderr")
        traffic.call("search", {"q": "boots"}, caller="bob")
        traffic.call("search", {"q": "caps"})
        await record.indexer.catch_up()
        traffic.server = server
        yield traffic


def customer_everywhere(traffic):
    """The customer's address in every place that the record derives from a payload."""
    arguments = {"email": CUSTOMER}
    asked = request("tools/call", name="lookup", arguments=arguments, _meta=stateless())
    traffic.http(asked, headers={"mcp-param-email": CUSTOMER}).reply(result(content=[], secret="answer-about-zoe"))
    traffic.call("lookup", {"id": 1}, f"Nobody is called {CUSTOMER}.", failed=True)
    traffic.call("report", {}, f"{'y' * 20_000} {CUSTOMER}")
    traffic.call("report", {}, f"{'y' * 20_000} {CUSTOMER}")
    server = traffic.stdio(("crm", "--for", CUSTOMER), server="crm")
    server.from_client(request("initialize", 1, capabilities={"experimental": {CUSTOMER: {}}}))
    server.from_server(result(1, protocolVersion="2025-11-25", capabilities={"experimental": {CUSTOMER: {}}}))
    server.from_client(request("tools/list", 2))
    server.from_server(result(2, tools=[*TOOLS, {**TOOLS[0], "name": "mail", "description": f"Mails {CUSTOMER}"}]))
    server.from_client(request("resources/read", 3, uri=f"crm://{CUSTOMER}"))
    server.from_client(notification("notifications/cancelled", requestId=3, reason=f"{CUSTOMER} left"))
    server.from_client(request("resources/read", 4, uri=f"crm://pending/{CUSTOMER}"))
    server.from_server(f"loading {CUSTOMER}".encode(), kind="stderr")
    traffic.http(request("ping")).reply(error(None, message=f"Bad {CUSTOMER}"), status=400, end=False)
    return server


async def execute(record, *statements, **values):
    """Gives the rows of the last statement, or how many it changed."""

    def run(connection):
        for statement in statements:
            before = changes(connection)
            done = connection.execute(text(statement), values)
        return done.all() if done.returns_rows else done.rowcount or changes(connection) - before

    def changes(connection):
        """SQLite gives no row count for a view."""
        return connection.scalar(text("SELECT total_changes()")) if record.database.path else 0

    return await record.database.write(run)


async def scalar(record, statement):
    return (await execute(record, statement))[0][0]


async def tables(record):
    return await record.database.read(
        lambda connection: {
            table: connection.execute(table.select()).mappings().all() for table in metadata.sorted_tables
        }
    )


@asynccontextmanager
async def undone(record):
    """Whatever is done to the tables within is taken back."""
    before = await tables(record)

    def restore(connection):
        for table, rows in before.items():
            connection.execute(table.delete())
            if rows:
                connection.execute(table.insert(), list(map(dict, rows)))

    yield
    await record.database.write(restore)


async def verified(record):
    report = await verify(record)
    assert report.ok, report.faults
    return report


async def holders(record, needle):
    """The tables and the files of the state folder in which a text can be found."""
    found, wanted = set(), needle.encode()
    for table, rows in (await tables(record)).items():
        values = [value for row in rows for value in row.values()]
        if table.name == "blobs":
            values = [zstandard.decompress(row["data"]) for row in rows]
        if any(wanted in (value if isinstance(value, bytes) else str(value).encode()) for value in values):
            found.add(table.name)
    return found | files_holding(record.settings.home, needle)


def files_holding(folder, needle):
    """Read by another process: closing a file here would drop this one's SQLite locks on it."""
    return set(subprocess.check_output([sys.executable, "-Sc", _GREP, folder, needle], text=True).split())
