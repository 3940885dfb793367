"""Totals and chain links add up over the batches of a transaction, and are written after the last."""

from itertools import count

import pytest
from sqlalchemy import Connection, func, select

from mcp_audit.record.indexer import chunks, transaction
from mcp_audit.record.indexer.writer import BatchWriter
from mcp_audit.record.opening import open_store
from mcp_audit.record.store.database import StoreError
from mcp_audit.record.store.schema import counters
from tests.record.evidence.scenes import verified
from tests.record.store.test_rollups import assert_rollups_match_calls
from tests.support.traffic import Traffic, request, result


async def test_batches_that_were_rolled_back_are_counted_and_sealed_once(any_settings, monkeypatch):
    store_rows, batches = BatchWriter.store_rows, count(1)

    def fail_after_the_fourth(*arguments):
        store_rows(*arguments)
        if next(batches) == 4:
            raise StoreError("The disk failed.")

    async with open_store(any_settings) as record:
        with Traffic(any_settings) as traffic:
            unnamed = traffic.stdio().from_client(request("ping")).from_server(result())
            for _ in range(10):
                traffic.call("search")
            unnamed.from_client(request("initialize", 2, clientInfo={"name": "one"})).from_server(result(2)).close()
        monkeypatch.setattr(chunks, "FULL_AT", 4)
        monkeypatch.setattr(transaction, "CHUNK_BYTES", 1)
        monkeypatch.setattr(BatchWriter, "store_rows", fail_after_the_fourth)
        with pytest.raises(StoreError, match="The disk failed"):
            await record.indexer.catch_up()
        assert await record.count_calls() == 0
        await record.indexer.catch_up()
        counted = select(func.sum(counters.c.value)).where(counters.c.metric == "calls")
        assert await record.database.read(Connection.scalar, counted) == await record.count_calls() == 12
        assert (await record.stats("client:one")).total.calls == 2
        await assert_rollups_match_calls(record)
        await verified(record)
