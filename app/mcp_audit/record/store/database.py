"""Connections and transactions, alike on SQLite and PostgreSQL."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError, DisconnectionError
from sqlalchemy.util import greenlet_spawn

from mcp_audit.base.files import private
from mcp_audit.base.settings import state
from mcp_audit.record.store import postgres, sql
from mcp_audit.record.store.errors import BusyError, RejectedDataError, StoreError, UnavailableError, explain

__all__ = ["BusyError", "Database", "RejectedDataError", "StoreError", "UnavailableError"]

P = ParamSpec("P")
T = TypeVar("T")

_LOCK = 0x6D63705F61756469
_POSTGRES_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {postgres.LOCAL_SETTINGS}"
_POSTGRES_WRITE = f"BEGIN; {postgres.LOCAL_SETTINGS}; SELECT pg_advisory_xact_lock({_LOCK})"
_PRAGMAS = (
    "synchronous = FULL",  # Journal segments are deleted after a commit, so it has to outlast a power cut.
    "fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "secure_delete = ON",
    "cache_size = -4000",
    "threads = 2",  # For sorts that outgrow the cache, such as statistics by caller.
    "wal_autocheckpoint = 1000",
    "journal_size_limit = 33554432",
)


class Database:
    """Runs plain functions of a connection, each in a transaction of its own."""

    def __init__(self, place: Path | str) -> None:
        self.path = place if isinstance(place, Path) else None
        """The file, for SQLite."""
        if isinstance(place, Path):
            self.engine, self.name = _sqlite(place), str(place)
        else:
            connector = postgres.Connector(place)
            self.engine, self.name = _postgres(connector), connector.name
        self.patience = 30.0
        """Seconds to wait for another writer."""

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`work` reads one consistent snapshot."""
        begin = "BEGIN" if self.path else _POSTGRES_READ
        return await self.bare(_transaction, begin, lambda connection: work(connection, *args, **kwargs))

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Writers take turns, on every node."""
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return await self.try_write(work, *args, **kwargs)
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.01)

    async def try_write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `write`, but raises BusyError after about a second."""
        begin = "BEGIN IMMEDIATE" if self.path else _POSTGRES_WRITE
        return await self.bare(_transaction, begin, lambda connection: work(connection, *args, **kwargs))

    async def is_free(self) -> bool:
        """Whether a write could begin within a tenth of a second."""
        try:
            await self.bare(_try_sqlite_lock if self.path else _try_postgres_lock)
        except BusyError:
            return False
        return True

    async def bare(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Outside any transaction, as maintenance needs."""
        with self._explained():
            # As `AsyncConnection.run_sync` does it. Importing that loads the ORM, a sixth of a command's time.
            connection = await greenlet_spawn(self.engine.connect)
            try:
                return await greenlet_spawn(lambda: work(connection, *args, **kwargs))
            finally:
                await asyncio.shield(greenlet_spawn(connection.close))

    async def close(self) -> None:
        await greenlet_spawn(self.engine.dispose)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        remote = self.path is None
        try:
            yield
        except DBAPIError as error:
            raise explain(error.orig or error, self.name, remote=remote, lost=error.connection_invalidated) from error
        except Exception as error:
            # The drivers' errors come unwrapped from connecting and from `store.sql`.
            from_network = remote and isinstance(error, OSError) and error.filename is None
            if from_network or type(error).__module__.startswith(("asyncpg", "sqlite3")):
                raise explain(error, self.name, remote=remote, lost=False) from error
            raise


def _transaction(connection: Connection, begin: str, work: Callable[[Connection], T]) -> T:
    try:
        sql.command(connection, begin)
        result = work(connection)
        sql.command(connection, "COMMIT")
    except BaseException:
        try:
            if not connection.invalidated:
                sql.command(connection, "ROLLBACK")
        except Exception:  # No transaction had begun, or the connection is lost. A new one is safe in either case.
            connection.invalidate()
        raise
    return result


def _try_sqlite_lock(connection: Connection) -> None:
    sql.command(connection, "PRAGMA busy_timeout = 100")
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        sql.command(connection, "ROLLBACK")
    finally:
        sql.command(connection, "PRAGMA busy_timeout = 1000")


def _try_postgres_lock(connection: Connection) -> None:
    _transaction(connection, f"BEGIN; SET LOCAL lock_timeout = '100ms'; SELECT pg_advisory_xact_lock({_LOCK})", bool)


def _sqlite(path: Path) -> Engine:
    try:
        if not path.exists():  # SQLite gives its other files the mode of this one.
            state.folder(path.parent)
            os.close(private(str(path), os.O_CREAT | os.O_RDWR))
    except OSError as error:
        raise StoreError(f"Could not create the database {path}: {error.strerror}. Use another --db.") from None
    engine = create_engine(
        URL.create("sqlite+aiosqlite", database=str(path)),
        isolation_level="AUTOCOMMIT",
        connect_args={"timeout": 1},
        max_overflow=-1,
        hide_parameters=True,
        pool_use_lifo=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, pool_entry: Any) -> None:
        try:
            connection.run_async(lambda raw: raw.executescript("".join(f"PRAGMA {line};" for line in _PRAGMAS)))
            sql.add_keep_row(connection, pool_entry.info)
        except sqlite3.Error:
            connection.close()  # Its thread would keep the process alive.
            raise

    return engine


def _postgres(connector: postgres.Connector) -> Engine:
    if not find_spec("asyncpg"):
        raise StoreError("PostgreSQL needs the extra 'postgres'. Install with: pip install '.[postgres]'")
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine(
        "postgresql+asyncpg://",
        async_creator=connector.connect,
        isolation_level="AUTOCOMMIT",
        hide_parameters=True,
        pool_use_lifo=True,
    ).sync_engine

    @event.listens_for(engine, "checkout")
    def replace_if_closed(connection: Any, *_: object) -> None:
        """After a restart of the server, the pool holds connections that it has closed."""
        if connection.driver_connection.is_closed():
            raise DisconnectionError

    return engine
