"""Connections: one pool for each event loop, shared by every model, and closed with its loop."""

import asyncio
import atexit
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.client_proto import ResponseHandler

_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.TCPConnector, AsyncGenerator[None, None]]] = {}
_inherited: list[object] = []

idle_since: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by protocol, for connections that were pooled


class _Protocol(ResponseHandler):
    """aiohttp runs its parser again for each event that is read. Once for each arrival of bytes, or pause, will do."""

    _may_hold_input = False

    def data_received(self, data: bytes) -> None:
        self._may_hold_input |= bool(data)
        super().data_received(data)

    def pause_reading(self) -> None:
        self._may_hold_input = True
        super().pause_reading()

    def resume_reading(self, *arguments: Any, **options: Any) -> None:
        if self._may_hold_input:
            self._may_hold_input = False
            super().resume_reading(*arguments, **options)


class _Pool(aiohttp.TCPConnector):
    def __init__(self) -> None:
        super().__init__(limit=_most_connections(), keepalive_timeout=50)
        protocol: type[ResponseHandler] = _Protocol
        self._factory = partial(protocol, loop=asyncio.get_running_loop())


async def pool_of(loop: asyncio.AbstractEventLoop) -> aiohttp.TCPConnector:
    return (_pools.get(loop) or await _open_pool())[0]


def _most_connections() -> int:
    """No cap, except that it is better to wait for a connection than to run out of file descriptors."""
    if sys.platform == "win32":
        return 0
    import resource

    return max(0, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4)


async def _open_pool() -> tuple[aiohttp.TCPConnector, AsyncGenerator[None, None]]:
    for other in list(_pools):
        if other.is_closed():
            _close_pool(other)
    loop = asyncio.get_running_loop()
    connector = _Pool()
    pool = _pools[loop] = connector, _close_with_loop(loop, connector)
    await anext(pool[1])
    return pool


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, connector: aiohttp.TCPConnector
) -> AsyncGenerator[None, None]:
    """Parked until `asyncio.run` finalises the loop's generators, which is the only shutdown hook that a loop has."""
    try:
        yield
    finally:
        _pools.pop(loop, None)
        await connector.close()


def _close_pool(loop: asyncio.AbstractEventLoop) -> None:
    """For a loop that was never shut down properly."""
    if not (pool := _pools.pop(loop, None)):
        return

    async def close() -> None:
        await pool[1].aclose()

    with suppress(StopIteration, RuntimeError, TimeoutError):
        if loop.is_closed():
            close().send(None)  # with no loop there is nothing to wait for
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(close(), loop).result(timeout=1)
        else:
            loop.run_until_complete(close())


@atexit.register
def _close_pools() -> None:
    for loop in list(_pools):
        _close_pool(loop)


def _leave_pools_to_the_parent() -> None:
    # Kept from the collector: closing them here would take their sockets out of the parent's selector too.
    _inherited.extend(_pools.values())
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pools_to_the_parent)
