"""The search index: for each full block of frames, a bitmap of the grams in their payloads and ids.

It only rules blocks out. The others are scanned, as is each block without a bitmap, so the index changes no result.
Whatever changes or removes a frame calls `forget`, and `index_building` then makes that block's bitmap again.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection, LargeBinary, delete, func, select

from mcp_audit.filters.text import Needle
from mcp_audit.record.search import grams
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import frames
from mcp_audit.record.store.schema.search import BLOCK, PART, search_bits, search_blocks

_MOST_GRAMS = 24


def all_blocks(connection: Connection) -> range:
    """From that of the oldest frame to that of the newest, which may still grow."""
    oldest, newest = (connection.scalar(select(end(frames.c.id))) for end in (func.min, func.max))
    return range(0) if oldest is None or newest is None else range(oldest // BLOCK, newest // BLOCK + 1)


def indexed_blocks(connection: Connection) -> set[int]:
    return set(connection.scalars(select(search_blocks.c.block)).all())


def ruled_out(connection: Connection, needles: Iterable[Needle]) -> set[int]:
    """The blocks that hold none of the needles."""
    blocks = indexed_blocks(connection)
    for needle in needles:
        possible = blocks
        for gram in sorted(grams.of_needle(needle.pieces))[:_MOST_GRAMS]:
            if possible:
                possible = _having(connection, possible, gram)
        blocks = blocks - possible
    return blocks


def forget(connection: Connection, frame_ids: Collection[int]) -> None:
    blocks = {frame_id // BLOCK for frame_id in frame_ids}
    for table in (search_blocks, search_bits):
        connection.execute(delete(table).where(sql.among(connection, table.c.block, blocks)))


def _having(connection: Connection, blocks: set[int], gram: int) -> set[int]:
    """Those of the blocks in whose bitmap this hash is set."""
    position, bit = divmod(gram, 8)
    part, offset = divmod(position, PART)
    byte = select(func.substr(search_bits.c.bits, offset + 1, 1, type_=LargeBinary)).where(
        search_bits.c.block == search_blocks.c.block, search_bits.c.part == part % search_blocks.c.parts
    )
    query = select(search_blocks.c.block, byte.scalar_subquery()).where(
        sql.among(connection, search_blocks.c.block, blocks), search_blocks.c.parts > 0
    )
    return {block for block, value in connection.execute(query).all() if value is None or value[0] >> bit & 1}
