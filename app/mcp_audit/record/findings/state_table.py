"""State that outlasts a batch, kept so that any indexer can go on from it."""

from collections.abc import Collection
from typing import Generic, TypeVar

import msgspec
from sqlalchemy import Connection, Table, select

from mcp_audit.record.store import sql

T = TypeVar("T")

_CACHED, _CACHED_BYTES = 2000, 2**24
_encode = msgspec.msgpack.Encoder().encode


def _fingerprint(value: bytes) -> tuple[int, int]:
    return len(value), hash(value)


class StateTable(Generic[T]):
    """A table of keys and values, cached. What was taken from it is written back if it has changed."""

    def __init__(self, table: Table, shape: type[T]) -> None:
        self._table, self._shape = table, shape
        self._decode = msgspec.msgpack.Decoder(shape).decode
        self._empty = _encode(shape())
        self._values: dict[str, T] = {}
        self._stored: dict[str, tuple[int, int]] = {}
        """The length and hash of each stored value."""
        self._taken: set[str] = set()

    def take(self, connection: Connection, keys: Collection[str]) -> dict[str, T]:
        """A key that is not there yet gets an empty value."""
        if missing := [key for key in keys if key not in self._values]:
            key_column, _ = self._table.columns
            stored: dict[str, bytes] = dict(
                connection.execute(select(self._table).where(sql.among(connection, key_column, missing))).all()
            )
            for key in missing:
                self._values[key] = self._decode(stored[key]) if key in stored else self._shape()
                self._stored[key] = _fingerprint(stored.get(key) or self._empty)
        self._taken.update(keys)
        return {key: self._values[key] for key in keys}

    def one(self, connection: Connection, key: str) -> T:
        return self.take(connection, [key])[key]

    def everything(self, connection: Connection) -> dict[str, T]:
        key_column, _ = self._table.columns
        return self.take(connection, sorted(connection.scalars(select(key_column))))

    def store(self, connection: Connection) -> bool:
        """Whether anything had changed."""
        if not self._taken:
            return False
        current = {key: _encode(self._values[key]) for key in self._taken}
        changed = [(key, value) for key, value in current.items() if _fingerprint(value) != self._stored[key]]
        sql.upsert(connection, self._table, changed)
        self._stored |= {key: _fingerprint(value) for key, value in changed}
        self._taken = set()
        if len(self._values) > _CACHED or sum(length for length, _ in self._stored.values()) > _CACHED_BYTES:
            self._values, self._stored = {}, {}
        return bool(changed)
