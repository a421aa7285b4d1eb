"""Connections that the pool has lent out, so that a caller's event loop can use one with no trip through the thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from psycopg.pq import TransactionStatus

from perdure.stores.postgres.connection import Connection

T = TypeVar("T")


class Spares:
    """Safe from any thread. An idle connection belongs to no event loop."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.RLock()  # the collector may close the store from under it
        self._idle: list[Connection] = []
        self._unusable: list[Connection] = []
        self._in_use: dict[Connection, asyncio.Task[Any]] = {}
        self._turns: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._idle) + len(self._unusable) + len(self._in_use)

    def add(self, db: Connection) -> bool:
        with self._lock:
            if has_room := len(self) < self._most:
                self._idle.append(db)
            return has_room

    def turn(self) -> asyncio.Semaphore:
        """Under load it is cheaper to wait for a spare than to go through the thread."""
        if (turns := self._turns.get(loop := asyncio.get_running_loop())) is None:
            with self._lock:
                self._turns = {other: theirs for other, theirs in self._turns.items() if not other.is_closed()}
                turns = self._turns[loop] = asyncio.Semaphore(max(self._most, 1))
        return turns

    def start(self, work: Callable[..., Awaitable[T]], arguments: tuple[Any, ...]) -> asyncio.Future[T] | None:
        """Call `work(connection, *arguments)` if one is idle. Who cancels that does not wait for the server."""
        with self._lock:
            if not self._idle:
                return None
            db = self._idle.pop()
            task = self._in_use[db] = asyncio.ensure_future(work(db, *arguments))
        outcome: asyncio.Future[T] = task.get_loop().create_future()

        def finish(_: object) -> None:
            self._put_back(db)
            if task.cancelled():
                outcome.cancel()
            elif (error := task.exception()) is None and not outcome.done():
                outcome.set_result(task.result())
            elif error is not None and not outcome.done():
                outcome.set_exception(error)

        task.add_done_callback(finish)
        outcome.add_done_callback(lambda _: task.cancel())
        return outcome

    def _put_back(self, db: Connection) -> None:
        with self._lock:
            del self._in_use[db]
            if self._is_closed:
                db.pgconn.finish()
            else:
                (self._idle if db.pgconn.transaction_status == TransactionStatus.IDLE else self._unusable).append(db)

    def recall(self) -> list[Connection]:
        """Take away all that are not at work. One whose event loop has closed is at work no more."""
        with self._lock:
            stranded = [db for db, task in self._in_use.items() if task.get_loop().is_closed()]
            for db in stranded:
                del self._in_use[db]
                db.pgconn.finish()
            recalled, self._idle, self._unusable = [*self._idle, *self._unusable, *stranded], [], []
            return recalled

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._most = True, 0
            for db in self.recall():
                db.pgconn.finish()
