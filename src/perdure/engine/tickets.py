"""What callers in this process are waiting for."""

from __future__ import annotations

import asyncio
import contextvars
import weakref
from typing import Any

from perdure.context import AgentContext
from perdure.context.bus import EventBus, Subscription
from perdure.engine.definition import Binding
from perdure.journal.entries import RunEnded, RunPaused


class Ticket:
    """Done once its item has left the inbox."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.is_posted = False
        self.error: BaseException | None = None
        self._done = asyncio.Event()

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self._done.set()

    async def wait(self) -> None:
        await self._done.wait()
        if self.error is not None:
            raise self.error


class RunTicket(Ticket):
    """Done once its run has ended or paused. While there is one, this process works on the session."""

    def __init__(self, run_id: str, key: str, binding: Binding) -> None:
        super().__init__(key)
        self.run_id = run_id
        self.binding = binding
        self.context: AgentContext[Any] | None = None  # the caller's, for this run alone
        self.variables = contextvars.copy_context()  # tools see those of whoever sent the prompt
        self.cause: Exception | None = None  # of a failure in this process
        self.ending: RunEnded | RunPaused | None = None  # if it came while this ticket waited
        self.attendants = 0  # callers with the last of whom the run stops
        self.last = 0  # once done, the journal's length at that moment
        self._bus: EventBus | None = None  # set while the run is the one whose events flow
        self._feeds: list[weakref.ref[Subscription]] = []

    @property
    def is_flowing(self) -> bool:
        return self._bus is not None

    def feed(self, bus: EventBus) -> Subscription:
        """All of this run's events from now on, however slowly they are read."""
        feed = Subscription(bus, buffer=None)
        self._feeds.append(weakref.ref(feed))
        if self.is_done:
            feed.close()
        elif self._bus is not None:
            bus.add(feed)
        return feed

    def flow(self, bus: EventBus) -> None:
        if self._bus is None:
            self._bus = bus
            for feed in self._live_feeds():
                bus.add(feed)

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(error)
        self._bus = None
        for feed in self._live_feeds():
            feed.close()

    def _live_feeds(self) -> list[Subscription]:
        return [feed for ref in self._feeds if (feed := ref()) is not None]
