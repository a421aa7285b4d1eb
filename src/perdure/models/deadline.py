"""Giving up on a silent server."""

import asyncio
from time import monotonic
from typing import Protocol


class _Readable(Protocol):
    def set_exception(self, exc: BaseException) -> None: ...


class Deadline:
    """Fails a read at the time `at`. Putting that off costs an assignment: the timer catches up when it fires."""

    __slots__ = ("_idle", "_reading", "_timer", "at")

    def __init__(self, at: float, idle: float) -> None:
        self.at = at
        self._idle = min(idle, 3600)
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, reading: _Readable) -> None:
        self._reading = reading
        if self._timer is None:
            self._check()

    def shorten(self, seconds: float) -> None:
        self.at = monotonic() + min(seconds, self._idle)
        self.cancel()
        self._check()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        if (left := self.at - monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(min(left, self._idle), self._check)
        else:
            self._timer = None
            self._reading.set_exception(TimeoutError())
