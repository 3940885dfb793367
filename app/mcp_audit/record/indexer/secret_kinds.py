"""Stores the kind of each redacted secret, which the marker in the stored text does not show."""

from sqlalchemy import Connection

from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema.secrets import BLOCK, secret_kinds


class SecretKinds(Stage):
    """Stores each secret's kind once for each block of frames, however many calls carry it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._block = -1
        self._stored: set[tuple[str, str]] = set()
        self._rows: list[tuple[int, str, str]] = []

    def apply(self, connection: Connection, batch: Batch) -> None:
        for frame_id, kinds in batch.secrets:
            if frame_id // BLOCK != self._block:
                self._block, self._stored = frame_id // BLOCK, set()
            if not self._stored.issuperset(kinds):
                self._rows += [(frame_id, *pair) for pair in kinds if pair not in self._stored]
                self._stored.update(kinds)

    def store(self, connection: Connection) -> None:
        rows, self._rows = self._rows, []
        sql.upsert(connection, secret_kinds, rows, "keep")
