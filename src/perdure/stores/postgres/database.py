"""Connections, and waiting out the times when there are none."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import psycopg
from psycopg_pool import AsyncConnectionPool

from perdure.stores.postgres.address import Address
from perdure.stores.postgres.schema import set_up
from perdure.types.errors import StoreError

T = TypeVar("T")
Connection = psycopg.AsyncConnection[Any]
RETRY_SECONDS = 0.2
_OUTAGE_GAP = 5  # seconds without a request, after which a failure starts a new outage

_logger = logging.getLogger("perdure")
_PASSING = ("08", "40", "57P")  # SQLSTATEs: connection lost, deadlock, server stopping or starting
_REMEDIES = {
    "53100": "Free some space on the server, then resume",
    "25006": "Name the primary server, with a role that may write",
    "42501": "The role must own the schema `perdure`, or be allowed to create it",
}


async def rows(db: Connection, sql: str, values: Sequence[Any] = ()) -> list[Any]:
    cursor = await db.execute(sql.encode(), values, binary=True)
    return await cursor.fetchall() if cursor.rownumber is not None else []


@asynccontextmanager
async def transaction(db: Connection) -> AsyncIterator[None]:
    async with db.transaction():
        await db.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")  # so a frozen client holds no lock
        yield


async def is_pooled(db: Connection) -> bool:
    """Whether a pooler such as PgBouncer stands in between. One gives out process ids of its own making."""
    cursor = await db.execute("SELECT pg_backend_pid()", prepare=False)
    return await cursor.fetchone() != (db.info.backend_pid,)


async def _configure(db: Connection) -> None:
    if await is_pooled(db):  # each statement may go to another server connection, so none may leave anything there
        db.prepare_threshold = None
    else:
        await db.execute("SET default_transaction_isolation = 'read committed'")


class Database:
    """Belongs to one event loop."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.store_id = ""  # known once the database has been reached
        self._pool: AsyncConnectionPool[Connection] | None = None  # None while it is out of reach
        self._outage: tuple[float, float] | None = None  # its first failure and its latest
        self._turns = asyncio.Semaphore(address.pool_size)  # so that the pool times out only if it cannot connect
        self._opening: asyncio.Task[AsyncConnectionPool[Connection]] | None = None

    async def connect(self) -> Connection:
        """A connection outside the pool."""
        db = await psycopg.AsyncConnection.connect(autocommit=True, **self.address.parameters)
        try:
            await _configure(db)
        except BaseException:
            await db.close()
            raise
        return db

    async def run(self, work: Callable[..., Awaitable[T]], *arguments: Any, may_wait: bool = True) -> T:
        """Call `work(connection, *arguments)`, and again if the connection is lost, so it must be safe to repeat.

        A database that has never been reached is not waited for, since its URL is more likely wrong.
        """
        began = time.monotonic()
        while True:
            try:
                result = await self._attempt(work, arguments)
            except (psycopg.Error, UnicodeError) as error:
                if not (self.store_id and _may_pass(error) and may_wait and self._is_worth_waiting(began)):
                    raise self._explain(error) from None
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._outage = None
                return result

    def _is_worth_waiting(self, began: float) -> bool:
        """An outage is waited for once, not again by each request that follows the first to give up."""
        now = time.monotonic()
        first, last = self._outage or (now, now)
        self._outage = (first if began - last < _OUTAGE_GAP else now, now)
        return now - min(began, self._outage[0]) < self.address.wait_seconds

    async def _attempt(self, work: Callable[..., Awaitable[T]], arguments: Sequence[Any]) -> T:
        await self._open_pool()
        async with self._turns:
            pool, db = await self._open_pool(), None
            try:
                db = await pool.getconn()
                return await work(db, *arguments)
            except psycopg.OperationalError as error:
                if (db is None or db.closed) and self._pool is pool:  # its other connections are likely dead too
                    _logger.warning("Lost the connection to %s, and will keep trying: %s", self.address, _line(error))
                    self._pool = None
                    await pool.close(timeout=1)
                raise
            finally:
                if db is not None:
                    await pool.putconn(db)

    async def _open_pool(self) -> AsyncConnectionPool[Connection]:
        if self._pool is not None:
            return self._pool
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> AsyncConnectionPool[Connection]:
        async with await self.connect() as db:  # a pool would keep the reason for a failure to itself
            self.store_id = await set_up(db, str(self.address))
        pool: AsyncConnectionPool[Connection] = AsyncConnectionPool(
            kwargs={"autocommit": True, **self.address.parameters},
            configure=_configure,
            min_size=1,
            max_size=self.address.pool_size,
            timeout=5,
            reconnect_timeout=0,
            name="perdure",
            open=False,
        )
        await pool.open()
        self._pool = pool
        return pool

    def _explain(self, error: Exception) -> StoreError:
        remedy = _REMEDIES.get(getattr(error, "sqlstate", None) or "")
        if remedy is None and _may_pass(error):
            remedy = "Check the URL and the server. Nothing stored is lost"
        return StoreError(f"The store {self.address} cannot be used: {_line(error)}.{f' {remedy}.' if remedy else ''}")

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            await pool.close(timeout=1)


def _may_pass(error: Exception) -> bool:
    return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(_PASSING)


def _line(error: Exception) -> str:
    """The lines after the first may quote a row."""
    return str(error).strip().partition("\n")[0].rstrip(".")
