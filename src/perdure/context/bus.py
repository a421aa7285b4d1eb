"""The event bus: ordered, thread-safe, and never blocked by a subscriber."""

from __future__ import annotations

import asyncio
import threading
import weakref
from asyncio import _get_running_loop as running_loop_or_none
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from perdure.types.event import AgentEvent

BUFFER = 10_000


def wake(waiter: asyncio.Future[Any]) -> None:
    """Complete a future from any thread."""
    if running_loop_or_none() is waiter.get_loop():
        if not waiter.done():
            waiter.set_result(None)
    else:
        with suppress(RuntimeError):  # its loop has closed
            waiter.get_loop().call_soon_threadsafe(wake, waiter)


class Listener:
    """Calls `deliver` for each event for as long as someone holds it."""

    __slots__ = ("__weakref__", "deliver")

    def __init__(self, deliver: Callable[[AgentEvent], None]) -> None:
        self.deliver = deliver


class Subscription:
    """Events in the order of their emission. When the buffer is full the oldest is dropped and counted in `missed`."""

    __slots__ = ("__weakref__", "_bus", "_closed", "_events", "_type", "_waiters", "buffer", "missed")

    def __init__(self, bus: EventBus, event_type: str = "*", buffer: int | None = BUFFER) -> None:
        self.missed = 0
        self.buffer = buffer
        self._bus = bus
        self._type = None if event_type == "*" else event_type
        self._events: deque[AgentEvent] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._closed = False

    def deliver(self, event: AgentEvent) -> None:
        if self._type is not None and event.event_type != self._type:
            return
        if self.buffer is not None and len(self._events) >= self.buffer:
            with suppress(IndexError):  # the reader got there first
                self._events.popleft()
                self.missed += 1
        self._events.append(event)
        while self._waiters:
            wake(self._waiters.pop())

    async def recv(self) -> AgentEvent | None:
        """The next event, or None once the subscription is closed and drained."""
        return await anext(self, None)

    def close(self) -> None:
        """Take no more events. Those already buffered can still be read."""
        self._bus.remove(self)
        with self._bus.lock:
            self._closed = True
            while self._waiters:
                wake(self._waiters.pop())

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Subscription:
        return self

    async def __anext__(self) -> AgentEvent:
        while self._events or await self.arrival():
            try:
                return self._events.popleft()
            except IndexError:  # another thread got there first
                continue
        raise StopAsyncIteration

    def take_ready(self) -> AgentEvent | None:
        """For a subscription with only one reader."""
        return self._events.popleft() if self._events else None

    async def arrival(self) -> bool:
        while not self._events:
            with self._bus.lock:
                if self._events:
                    break
                if self._closed:
                    return False
                if self._waiters:
                    self._waiters = [waiter for waiter in self._waiters if not waiter.done()]
                self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self._bus.awaited.add(waiter)
            try:
                await waiter
            finally:
                self._bus.awaited.discard(waiter)
        return True


class EventBus:
    """Holds its receivers weakly, so that one that is dropped is freed.

    A session has a bus of its own, which passes a run's events `upstream` to its caller's. So the reader of a run gets
    only that session's events, however many sessions share the context.
    """

    __slots__ = ("_receivers", "awaited", "lock", "upstream")

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # asyncio holds tasks weakly too, so without this a reader in a task that nobody keeps would be collected.
        self.awaited: set[asyncio.Future[None]] = set()
        self._receivers: tuple[weakref.ref[Subscription | Listener], ...] = ()
        self.upstream: EventBus | None = None

    @property
    def shared(self) -> EventBus:
        """The one to which a context's subscribers listen."""
        return self.upstream or self

    def add(self, receiver: Subscription | Listener) -> None:
        with self.lock:
            self._receivers = (*(ref for ref in self._receivers if ref() is not None), weakref.ref(receiver))

    def remove(self, receiver: Subscription | Listener) -> None:
        with self.lock:
            self._receivers = tuple(ref for ref in self._receivers if ref() not in (None, receiver))

    def emit(self, event: AgentEvent) -> None:
        with self.lock:
            for ref in self._receivers:
                if (receiver := ref()) is not None:
                    receiver.deliver(event)
            if (upstream := self.upstream) is not None:
                upstream.emit(event)
