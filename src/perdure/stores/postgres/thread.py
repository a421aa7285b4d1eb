"""The thread that talks to PostgreSQL.

It has an event loop of its own, so leases are renewed even while user code blocks the caller's, and one pool serves
every loop in the process. A trip to it costs more than most statements, so those are sent from the caller's loop when
the pool has a connection to spare.
"""

import asyncio
import concurrent.futures
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import psycopg

from perdure.ports.store import Change
from perdure.stores.postgres.address import Address
from perdure.stores.postgres.database import Database, may_pass
from perdure.stores.postgres.leases import Leases
from perdure.stores.postgres.notifier import LEAST_HOLD, Notifier
from perdure.stores.watchers import Watchers
from perdure.types.errors import StoreError

T = TypeVar("T")
_CAN_LEND = sys.platform != "win32"  # psycopg cannot use the event loop that Windows has by default
# A forked child keeps its parent's, since freeing one would disturb the parent's sockets.
_open: set["DatabaseThread"] = set()


def is_being_cancelled() -> bool:
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


class DatabaseThread:
    def __init__(self, address: Address, watchers: Watchers[Change], listeners: Watchers[str]) -> None:
        self.pid = os.getpid()
        self.database = Database(address)
        self.notifier = Notifier(self.database, watchers, listeners)
        self.leases = Leases(self.database, self.announce)
        self.closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._watchers = watchers
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._lock = threading.RLock()  # the collector may close it from under itself
        self._is_open, self._is_woken = True, False
        self._callbacks: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        _open.add(self)
        threading.Thread(target=self._serve, name="perdure-postgres", daemon=True).start()

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._until_closed())
        finally:
            _open.discard(self)
            self.closed.set_result(None)

    async def _until_closed(self) -> None:
        self.leases.start()
        await self._closing.wait()
        await self.leases.close()
        await self.notifier.close()
        await self.database.close()

    def soon(self, function: Callable[..., None], *arguments: Any) -> None:
        """Have the thread call this. It is woken once for however many are waiting."""
        with self._lock:
            if self._is_open:
                self._callbacks.append((function, arguments))
                if not self._is_woken:
                    self._is_woken = True
                    self._loop.call_soon_threadsafe(self._run_callbacks)

    def later(self, function: Callable[..., None], *arguments: Any) -> None:
        """The same for what nobody waits for, which is held for more to join it."""
        with self._lock:
            if self._is_open:
                self._callbacks.append((function, arguments))
                if len(self._callbacks) == 1:
                    self._loop.call_soon_threadsafe(self._loop.call_later, LEAST_HOLD, self._run_callbacks)

    def _run_callbacks(self) -> None:
        with self._lock:
            callbacks, self._callbacks, self._is_woken = self._callbacks, [], False
        for function, arguments in callbacks:
            function(*arguments)

    def announce(self, session_id: str, change: Change) -> None:
        """Tell all who watch, here and in other processes. Safe from any thread."""
        self._watchers.notify(session_id, change)
        if asyncio.get_running_loop() is self._loop:
            self.notifier.announce(session_id, change)
        else:
            (self.soon if change == "inbox" else self.later)(self.notifier.announce, session_id, change)

    async def query(self, work: Callable[..., Awaitable[T]], *arguments: Any, may_wait: bool = True) -> T:
        """As `Database.run`, for work that opens no transaction, and so holds no lock if the caller's loop blocks."""
        database = self.database
        async with database.spares.turn():
            if _CAN_LEND and database.is_reachable:
                try:
                    on_spare = database.spares.start(work, arguments)
                    return await (on_spare or self.run(database.attempt(work, arguments, lends=True)))
                except (psycopg.Error, UnicodeError) as error:
                    if not may_pass(error):
                        raise database.explain(error) from None
        return await self.run(database.run(work, *arguments, may_wait=may_wait))

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if not self._is_open:
                work.close()
                raise self._closed_error()
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if is_being_cancelled():
                raise
            raise self._closed_error() from None

    def _closed_error(self) -> StoreError:
        return StoreError(f"The store {self.database.address} was closed while it was in use")

    def close(self) -> None:
        """Returns at once; `closed` tells when it is done."""
        if self.pid == os.getpid():
            self.soon(self._closing.set)
            with self._lock:
                self._is_open = False
