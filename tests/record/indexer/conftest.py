import pytest

from mcp_audit.record.indexer import chunks, transaction
from mcp_audit.record.indexer.writer import BatchWriter
from tests.support.traffic import Traffic


@pytest.fixture(
    params=["one chunk", "a chunk for each event", "a batch for each event", "a transaction for each event"]
)
def wire(request, settings, monkeypatch):
    """Traffic that must give the same record however it is cut into chunks and batches, and whoever indexes each."""
    if request.param != "one chunk":
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
        monkeypatch.setattr(chunks, "SMALLEST_SHARE", 16)
    if request.param == "a batch for each event":
        monkeypatch.setattr(transaction, "CHUNK_BYTES", 1)
    if request.param == "a transaction for each event":
        store = BatchWriter.store_state
        monkeypatch.setattr(transaction, "_MOST_CHUNKS", 1)
        monkeypatch.setattr(BatchWriter, "store_state", lambda self, *rest: (store(self, *rest), self.forget()))
    with Traffic(settings) as traffic:
        yield traffic
