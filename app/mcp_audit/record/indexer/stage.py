"""What the indexer runs on its rows before it writes them."""

from sqlalchemy import Connection

from mcp_audit.protocol.pairing.batch import Batch


class Stage:
    """Its methods run within the indexer's transaction. Each does nothing unless it is overridden."""

    def reset(self) -> None:
        """Forget what is cached: another process has written, or a transaction failed."""

    def inspect(self, connection: Connection, batch: Batch) -> None:
        """After each chunk. `batch.parsed` holds the chunk's messages, and its large payloads are in blobs."""

    def apply(self, connection: Connection, batch: Batch) -> None:
        """After each batch, before its rows are written."""

    def store(self, connection: Connection) -> None:
        """After the transaction's last batch. Write what has added up."""
