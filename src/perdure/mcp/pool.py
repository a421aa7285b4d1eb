"""A server's connections: one for each event loop and tenant."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure.mcp.connection import Connection

MAX_IDLE = 100  # connections kept for later calls, beside those in use


class ConnectionPool:
    def __init__(self) -> None:
        self._current: dict[tuple[asyncio.AbstractEventLoop, str], Connection] = {}  # least recently used first
        self._users: dict[Connection, int] = {}  # also of those that have been replaced while in use
        self._lock = threading.RLock()  # each thread may have a loop

    @contextmanager
    def use(self, tenant: str, start: Callable[[], Connection]) -> Iterator[Connection]:
        key = asyncio.get_running_loop(), tenant
        with self._lock:
            connection = self._current.pop(key, None)
            if connection is None or not connection.usable:
                if connection is not None and connection not in self._users:
                    connection.end()
                connection = start()
            self._current[key] = connection
            self._users[connection] = self._users.get(connection, 0) + 1
        try:
            yield connection
        finally:
            with self._lock:
                if others := self._users.pop(connection) - 1:
                    self._users[connection] = others
                elif not connection.usable:
                    connection.end_from_any_thread()
                self._trim()

    def end_all(self) -> list[Connection]:
        with self._lock:
            connections = list({*self._current.values(), *self._users})
            self._current.clear()
        for connection in connections:
            connection.end_from_any_thread()
        return connections

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        await asyncio.gather(*(connection.close() for connection in self.end_all() if connection.loop is loop))

    def _trim(self) -> None:
        idle = [key for key, connection in self._current.items() if connection not in self._users]
        for place, key in enumerate(reversed(idle)):
            if place >= MAX_IDLE or key[0].is_closed():
                self._current.pop(key).end_from_any_thread()
