"""What callers in this process are waiting for. A session's owner works only for its waiters."""

import asyncio
import contextvars
import weakref
from collections.abc import Mapping
from typing import Literal

from perdure.context.bus import EventBus, Subscription
from perdure.engine.core.scope import Caller
from perdure.journal.entries import Ending, run_key

Until = Literal["parks", "needs_others", "ends"]  # the second waits through timers, and nothing else


class Waiter:
    """Done once its item has left the inbox."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.posted: int | None = None  # what `Log.note_inbox_change` gave, once the item is known to be stored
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


class RunWaiter(Waiter):
    """Done once its run has ended or parked. Until then the run is its caller's, if it `may_run` it."""

    def __init__(self, run_id: str, caller: Caller, *, may_run: bool = True, until: Until = "parks") -> None:
        super().__init__(run_key(run_id))
        self.run_id, self.caller, self.may_run, self.until = run_id, caller, may_run, until
        self.takes_over = False  # it runs the run even if that names another agent
        self.attends = False  # the run stops when the last waiter that attends it has gone
        self.then_serves: list[str] = []  # queued runs that its caller carries on next, if their senders are gone
        self.asked: set[str] = set()  # pending calls that have been put to the caller's `approve`
        self.variables = contextvars.copy_context()  # tools see those of whoever sent the prompt
        self.cause: BaseException | None = None  # of a failure in this process
        self.ending: Ending | None = None  # if it came while this waited
        self.last = 0  # once done, the journal's length at that moment
        self._bus: EventBus | None = None  # set while the run is the one whose events flow
        self._feeds: list[weakref.ref[Subscription]] = []

    def can_run(self, program: str) -> bool:
        return self.may_run and (self.takes_over or program in self.caller.program.names)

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
        if self._bus is None and not self.is_done:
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


class WorkerWaiter(Waiter):
    """Runs whatever is due for these callers and is nobody else's. Done when there is no more, or its slice is over."""

    def __init__(self, callers: Mapping[str, Caller]) -> None:
        super().__init__("")
        self.callers = callers  # by each name of their programs
        self.is_slice_over = False
        self.has_had_lease = False
