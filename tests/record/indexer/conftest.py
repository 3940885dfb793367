import pytest

from mcp_audit.record.indexer import batch_reader, indexer
from mcp_audit.record.indexer.writer import BatchWriter
from tests.support.traffic import Traffic


@pytest.fixture(params=["one batch", "a batch for each event", "a transaction for each event"])
def wire(request, settings, monkeypatch):
    """Traffic that must give the same record however it is cut into batches, and whoever indexes each."""
    if request.param != "one batch":
        monkeypatch.setattr(batch_reader, "BATCH_BYTES", 1)
        monkeypatch.setattr(batch_reader, "SMALLEST_SHARE", 16)
    if request.param == "a transaction for each event":
        store = BatchWriter.store_state
        monkeypatch.setattr(indexer, "_BATCHES_AT_ONCE", 1)
        monkeypatch.setattr(BatchWriter, "store_state", lambda self, *rest: (store(self, *rest), self.forget()))
    with Traffic(settings) as traffic:
        yield traffic
