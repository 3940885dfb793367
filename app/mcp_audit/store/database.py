"""Connections and transactions, alike on SQLite and PostgreSQL."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from mcp_audit.errors import AuditError
from mcp_audit.files import private
from mcp_audit.settings import state
from mcp_audit.store import sql

P = ParamSpec("P")
T = TypeVar("T")

_LOCK = 0x6D63705F61756469
_PRAGMAS = (
    "synchronous = FULL",  # Journal segments are deleted after a commit, so it has to outlast a power cut.
    "secure_delete = ON",
    "cache_size = -8000",
    "wal_autocheckpoint = 2000",
    "journal_size_limit = 33554432",
)


class StoreError(AuditError):
    """The database cannot be used as it is."""


class UnavailableError(StoreError):
    """The database cannot be used just now."""


class BusyError(UnavailableError):
    """Another writer holds the lock."""


class Database:
    """Runs plain functions of a connection, each in a transaction of its own."""

    def __init__(self, place: Path | str) -> None:
        self.path = place if isinstance(place, Path) else None
        """The file, for SQLite."""
        self.engine = _sqlite(place) if isinstance(place, Path) else _postgres(place)
        self.name = str(self.path or self.engine.url.set(drivername="postgresql"))
        self.patience = 30.0
        """Seconds to wait for another writer."""

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """All that `work` reads is of one moment."""
        begin = "BEGIN" if self.path else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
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
        begin = "BEGIN IMMEDIATE" if self.path else f"BEGIN; SELECT pg_advisory_xact_lock({_LOCK})"
        return await self.bare(_transaction, begin, lambda connection: work(connection, *args, **kwargs))

    async def bare(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Outside any transaction, as maintenance needs."""
        with self._explained():
            async with self.engine.connect() as connection:
                return await connection.run_sync(work, *args, **kwargs)

    async def close(self) -> None:
        await self.engine.dispose()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise self._explain(error.orig or error, error.connection_invalidated) from error
        except Exception as error:
            # The drivers' errors come unwrapped from connecting and from `store.sql`.
            if type(error).__module__.startswith(("asyncpg", "sqlite3")) or (
                self.path is None and isinstance(error, OSError)
            ):
                raise self._explain(error, False) from error
            raise

    def _explain(self, error: BaseException, lost: bool) -> StoreError:
        code = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None) or ""
        cause = str(error).partition("\n")[0].rpartition("'>: ")[2].rstrip(".") or type(error).__name__
        if code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "55P03")):
            return BusyError(f"The database {self.name} is locked. End the transaction that holds it.")
        if code.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            return StoreError(f"The database {self.name} is damaged: {cause}. Restore a backup, or use another --db.")
        if code.startswith(("SQLITE_FULL", "53100")):
            return UnavailableError(f"The disk of the database {self.name} is full. Free some space.")
        if lost or code.startswith(("08", "53", "57")) or not (code or self.path):
            return UnavailableError(f"Could not reach the database {self.name}: {cause}. Is it running?")
        return StoreError(f"Could not use the database {self.name}: {cause}. Check --db and its permissions.")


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


def _sqlite(path: Path) -> AsyncEngine:
    try:
        if not path.exists():  # SQLite gives its other files the mode of this one.
            state.folder(path.parent)
            os.close(private(str(path), os.O_CREAT | os.O_RDWR))
    except OSError as error:
        raise StoreError(f"Could not create the database {path}: {error.strerror}. Use another --db.") from None
    engine = create_async_engine(
        URL.create("sqlite+aiosqlite", database=str(path)),
        isolation_level="AUTOCOMMIT",
        connect_args={"timeout": 1},
        max_overflow=-1,
        hide_parameters=True,
        pool_use_lifo=True,
    )

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        try:
            connection.run_async(lambda raw: raw.executescript("".join(f"PRAGMA {line};" for line in _PRAGMAS)))
        except sqlite3.Error:
            connection.close()  # Its thread would keep the process alive.
            raise

    return engine


def _postgres(address: str) -> AsyncEngine:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        raise StoreError("--db is not a valid URL. Give a path, or postgresql://USER:PASSWORD@HOST/NAME.") from None
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise StoreError(
            f"--db cannot be a {url.drivername}:// URL. Give a SQLite file's path, or a postgresql:// URL."
        )
    try:
        import asyncpg
    except ImportError:
        raise StoreError("PostgreSQL needs the extra 'postgres'. Install with: pip install '.[postgres]'") from None
    # asyncpg reads the URL itself, so that sslmode and libpq's other parameters work.
    dsn = url.set(drivername="postgresql").render_as_string(hide_password=False)
    options = {"lock_timeout": "1s", "idle_in_transaction_session_timeout": "10min", "jit": "off"}
    options["plan_cache_mode"] = "force_custom_plan"
    return create_async_engine(
        url.set(drivername="postgresql+asyncpg", query={}),
        async_creator=lambda: asyncpg.connect(dsn, timeout=5, command_timeout=600, server_settings=options),
        isolation_level="AUTOCOMMIT",
        hide_parameters=True,
        pool_use_lifo=True,
    )
