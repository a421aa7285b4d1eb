"""One line for all of a model's requests, from any task, loop or thread."""

import asyncio
import math
import os
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from time import monotonic

_LONGEST_GUESS = 30.0  # seconds of cool-down, where the server names none


class Throttle:
    """Holds requests to the limits that were set, and to what the provider turns out to accept.

    A 429 starts a cool-down that every request waits out. Letting them all go at its end would only repeat it, so
    few may then await a status at once, and more as the provider accepts them.
    """

    def __init__(self, max_concurrency: int | None, requests_per_minute: float | None) -> None:
        self._max_running = max_concurrency or math.inf
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self.accepted = 0  # requests that the provider has taken, ever
        self._next_start = 0.0
        self._cool_until = 0.0
        self._cooled_at = 0.0
        self._accepted_before = 0  # the latest cool-down
        self._head_start = math.inf
        self._strikes = 0  # cool-downs in a row with nothing accepted between them
        self.forget_requests()
        _throttles.add(self)

    def forget_requests(self) -> None:
        self._lock = threading.RLock()
        self._line: OrderedDict[asyncio.Event, asyncio.AbstractEventLoop] = OrderedDict()
        self._running = 0
        self._unanswered = 0

    @property
    def cool_down(self) -> float:
        """Seconds that are left of it."""
        return max(0.0, self._cool_until - monotonic())

    async def enter(self) -> float:
        """Wait for a turn, and return when it began. Call `answered` and then `leave`, whatever happens."""
        with self._lock:
            if not self._line and not self._wait(now := monotonic()):
                return self._admit(now)
            self._line[turn := asyncio.Event()] = asyncio.get_running_loop()
        try:
            while True:
                with self._lock:
                    wait = self._wait(now := monotonic()) if next(iter(self._line)) is turn else math.inf
                    if not wait:
                        return self._admit(now)
                    turn.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if wait == math.inf else wait):
                        await turn.wait()
        finally:
            with self._lock:
                self._line.pop(turn, None)
                self._wake_first()

    def answered(self, accepted: bool) -> None:
        with self._lock:
            self._unanswered -= 1
            self.accepted += accepted
            self._wake_first()

    def leave(self) -> None:
        with self._lock:
            self._running -= 1
            self._wake_first()

    def rate_limited(self, began: float, retry_after: float | None) -> None:
        with self._lock:
            now = monotonic()
            if began >= self._cooled_at:  # otherwise it was already on its way when the last cool-down started
                taken = self.accepted - self._accepted_before
                self._strikes = 0 if taken else min(self._strikes + 1, 10)
                self._cooled_at, self._accepted_before = now, self.accepted
                self._head_start = min(taken // 8, 32)
                if retry_after is None:
                    retry_after = min(0.25 * 2**self._strikes, _LONGEST_GUESS)
            self._cool_until = max(self._cool_until, now + (retry_after or 0))

    def _wait(self, now: float) -> float:
        if self._running >= self._max_running:
            return math.inf
        if (start := max(self._cool_until, self._next_start)) > now:
            return start - now
        # Time widens it too, so that one silent request cannot hold up the rest.
        window = 1 + self._head_start + (self.accepted - self._accepted_before) / 4 + (now - self._cool_until)
        return 1.0 if self._unanswered + 1 > window else 0.0

    def _admit(self, now: float) -> float:
        self._running += 1
        self._unanswered += 1
        if self._interval:
            self._next_start = max(self._next_start, now - 0.01) + self._interval  # makes up for a late timer
        return now

    def _wake_first(self) -> None:
        while self._line:
            turn, loop = next(iter(self._line.items()))
            try:
                loop.call_soon_threadsafe(turn.set)
                return
            except RuntimeError:  # its loop was closed under it
                del self._line[turn]


_throttles: weakref.WeakSet[Throttle] = weakref.WeakSet()


def _forget_the_parents_requests() -> None:
    for throttle in _throttles:
        throttle.forget_requests()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_requests)
