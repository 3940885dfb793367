from sqlalchemy import Connection

from mcp_audit.indexer.batch import Batch
from mcp_audit.settings import Settings


class Findings:
    def __init__(self, settings: Settings) -> None:
        pass

    def reset(self) -> None:
        pass

    def apply(self, connection: Connection, batch: Batch) -> None:
        pass
