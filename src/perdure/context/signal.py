"""A flag that can be polled, awaited, and set from any thread."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial

from perdure.context.bus import wake


class Signal:
    """One with a `source` follows it until `detach`, and can also be set alone, to stop just a part of the work."""

    __slots__ = ("_callbacks", "_lock", "_source", "is_set")

    def __init__(self, source: "Signal | None" = None) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._callbacks: dict[Callable[[], None], None] = {}
        self._source = source
        if source is not None:
            source.listen(self.set_alone)

    def detach(self) -> None:
        source, self._source = self._source, None
        if source is not None:
            source.forget(self.set_alone)

    def set(self) -> None:
        if (source := self._source) is None:
            self.set_alone()
        else:
            source.set()

    def set_alone(self) -> None:
        with self._lock:
            self.is_set = True
            callbacks = list(self._callbacks)
        for callback in callbacks:
            callback()

    def clear(self) -> None:
        self.is_set = False

    def listen(self, callback: Callable[[], None]) -> None:
        """Call back, in the setter's thread, whenever the signal is set; at once if it already is."""
        with self._lock:
            self._callbacks[callback] = None
            already = self.is_set
        if already:
            callback()

    def forget(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._callbacks.pop(callback, None)

    async def wait(self) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.listen(callback := partial(wake, waiter))
        try:
            await waiter
        finally:
            self.forget(callback)
