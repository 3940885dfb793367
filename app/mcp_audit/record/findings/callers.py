"""The keys under which the checks keep what they know of a caller."""

from collections.abc import Collection, Sequence
from itertools import combinations, product
from typing import Final

from sqlalchemy import Connection, delete, select, update

from mcp_audit.protocol.pairing.names import digest
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema.checks import audiences, baselines, listings

GATING_CAPABILITIES: Final = ("elicitation", "roots", "sampling")


def audience_key(server: str, caller: str | None, capabilities: Sequence[str] | None) -> str:
    return digest(server, caller, capabilities)


def caller_key(caller: str | None) -> str:
    return digest({"caller": caller})


def rename_caller(connection: Connection, names: Collection[str], pseudonym: str) -> None:
    """Leave no key that a guess of the name could be tried against."""
    sets = [None, *(list(each) for size in range(4) for each in combinations(GATING_CAPABILITIES, size))]
    servers = connection.scalars(select(baselines.c.server).union(select(listings.c.server))).all()
    renamed = {
        audience_key(server, name, each): audience_key(server, pseudonym, each)
        for server, name, each in product(servers, names, sets)
    }
    in_use = select(listings.c.audience).where(sql.among(connection, listings.c.audience, renamed)).distinct()
    for key in connection.scalars(in_use).all():
        connection.execute(update(listings).where(listings.c.audience == key).values(audience=renamed[key]))
    connection.execute(
        delete(audiences).where(sql.among(connection, audiences.c.key, [*renamed, *map(caller_key, names)]))
    )
