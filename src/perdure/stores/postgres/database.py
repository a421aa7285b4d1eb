"""Connections, and waiting out the times when there are none."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg_pool import AsyncConnectionPool

from perdure.stores.postgres.address import Address
from perdure.stores.postgres.connection import Connection, configure
from perdure.stores.postgres.schema import set_up
from perdure.stores.postgres.spares import Spares
from perdure.types.errors import StoreError

T = TypeVar("T")
RETRY_SECONDS = 0.2
_LENT_SECONDS = 1  # after which an idle spare goes back to the pool
_OUTAGE_GAP = 5  # seconds without a request, after which a failure starts a new outage

_logger = logging.getLogger("perdure")
_PASSING = ("08", "40", "57P")  # SQLSTATEs: connection lost, deadlock, server stopping or starting
_REMEDIES = {
    "53100": "Free some space on the server, then resume",
    "25006": "Name the primary server, with a role that may write",
    "42501": "The role must own the schema `perdure`, or be allowed to create it",
}


class Database:
    """Belongs to one event loop, but for `spares`, `is_reachable` and `explain`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.store_id = ""  # known once the database has been reached
        self._pool: AsyncConnectionPool[Connection] | None = None  # None while it is out of reach
        self._outage: tuple[float, float] | None = None  # its first failure and its latest
        self._turns = asyncio.Semaphore(address.pool_size)  # so that the pool times out only if it cannot connect
        self._opening: asyncio.Task[AsyncConnectionPool[Connection]] | None = None
        self.spares = Spares(address.pool_size - 1)  # one is kept, for when a blocked loop has all the others
        self._lenders: dict[Connection, AsyncConnectionPool[Connection]] = {}
        self._recalling: asyncio.Task[None] | None = None

    @property
    def is_reachable(self) -> bool:
        return self._pool is not None

    async def connect(self) -> Connection:
        """A connection outside the pool."""
        db = await Connection.connect(autocommit=True, **self.address.parameters)
        try:
            await configure(db)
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
                result = await self.attempt(work, arguments)
            except (psycopg.Error, UnicodeError) as error:
                if not (self.store_id and may_pass(error) and may_wait and self._is_worth_waiting(began)):
                    raise self.explain(error) from None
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

    async def attempt(self, work: Callable[..., Awaitable[T]], arguments: Sequence[Any], lends: bool = False) -> T:
        """With `lends`, the connection is a spare afterwards."""
        await self._open_pool()
        await self._turns.acquire()
        pool, db, is_lent = None, None, False
        try:
            pool = await self._open_pool()
            db = await pool.getconn()
            result = await work(db, *arguments)
            if is_lent := lends and self.spares.add(db):
                self._lenders[db] = pool
                self._recalling = self._recalling or asyncio.create_task(self._recall_spares())
            return result
        except psycopg.OperationalError as error:
            if pool and (db is None or db.closed) and self._pool is pool:  # its other connections are likely dead too
                _logger.warning("Lost the connection to %s, and will keep trying: %s", self.address, _line(error))
                self._pool = None
                await self._take_back_spares()
                await pool.close(timeout=1)
            raise
        finally:
            if not is_lent:
                await self._give_back(pool, db)

    async def _give_back(self, pool: AsyncConnectionPool[Connection] | None, db: Connection | None) -> None:
        try:
            if pool is not None and db is not None:
                await pool.putconn(db)
        finally:
            self._turns.release()

    async def _recall_spares(self) -> None:
        while self._lenders:
            await asyncio.sleep(_LENT_SECONDS)
            await self._take_back_spares()
        self._recalling = None

    async def _take_back_spares(self) -> None:
        recalled = [(self._lenders.pop(db), db) for db in self.spares.recall()]
        await asyncio.shield(asyncio.gather(*(self._give_back(pool, db) for pool, db in recalled)))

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
            connection_class=Connection,
            kwargs={"autocommit": True, **self.address.parameters},
            configure=configure,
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

    def explain(self, error: Exception) -> StoreError:
        remedy = _REMEDIES.get(getattr(error, "sqlstate", None) or "")
        if remedy is None and may_pass(error):
            remedy = "Check the URL and the server. Nothing stored is lost"
        return StoreError(f"The store {self.address} cannot be used: {_line(error)}.{f' {remedy}.' if remedy else ''}")

    async def close(self) -> None:
        self.spares.close()
        pool, self._pool = self._pool, None
        if pool is not None:
            await pool.close(timeout=1)


def may_pass(error: Exception) -> bool:
    return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(_PASSING)


def _line(error: Exception) -> str:
    """The lines after the first may quote a row."""
    return str(error).strip().partition("\n")[0].rstrip(".")
