"""Reading back from the journal: one run, or a session's events."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

from perdure.context.bus import Subscription
from perdure.engine.core.log import entries_of
from perdure.engine.sessions.owner import SessionOwner
from perdure.engine.sessions.waiters import RunWaiter
from perdure.journal.entries import Entry, RunEnded, RunResumed, RunStarted, run_key
from perdure.journal.events import StateChanged, source_after, stored_event
from perdure.journal.report import Report
from perdure.types.errors import NotFoundError, StoreError
from perdure.types.event import AgentEvent
from perdure.types.lifecycle import AgentState


async def entries_of_run(owner: SessionOwner, run_id: str, last: int) -> AsyncIterator[tuple[int, Entry]]:
    store, run = owner.services.store, owner.log.state.run
    first = run.start if run and run.id == run_id else (await store.find(owner.id, run_key(run_id)) or (None,))[0]
    if first is None:
        return
    later: list[tuple[int, Entry]] | None = None  # what follows its end is the run's only if it is then retried
    async for seq, entry in owner.log.entries(first, last):
        if type(entry) is RunStarted and seq != first:
            return
        if later is not None and type(entry) is not RunResumed:
            later.append((seq, entry))
            continue
        for numbered in later or ():
            yield numbered
        later = [] if type(entry) is RunEnded else None
        yield seq, entry


async def report_of(owner: SessionOwner, waiter: RunWaiter, *, if_ended: bool = False) -> Report:
    """With `if_ended`, a run that has parked is not read, and its report has only its status."""
    report = Report()
    if if_ended and (run := owner.log.state.run) and run.id == waiter.run_id and run.is_parked:
        report.status = "paused"
        return report
    async for _, entry in entries_of_run(owner, waiter.run_id, waiter.last):
        report.add(entry)
    return report


async def stored_events(owner: SessionOwner, after: int, last: int) -> AsyncGenerator[AgentEvent, None]:
    source = owner.live.source if after else owner.info.agent
    async for seq, entry in entries_of(owner.services.store, owner.id, after + 1, last):
        yield stored_event(seq, entry, source := source_after(entry, source))


class _Refresher:
    """Keeps an owner up to date with what other processes write."""

    def __init__(self, owner: SessionOwner) -> None:
        self._owner = owner
        self._is_stale = self._is_reading = False
        self.stop = owner.watch(self.notify)

    def notify(self, _change: object = None) -> None:
        self._is_stale = True
        if not self._is_reading and self._owner.log.lease is None:
            self._is_reading = True
            self._owner.services.spawn(self._read())

    async def _read(self) -> None:
        try:
            with suppress(StoreError):  # the next change brings another try
                while self._is_stale:
                    self._is_stale = False
                    await self._owner.log.catch_up()
        except NotFoundError:
            self._owner.live.move_to(AgentState.SHUTDOWN)
        finally:
            self._is_reading = False


async def follow(owner: SessionOwner, after: int, *, with_reasoning: bool = False) -> AsyncGenerator[AgentEvent, None]:
    """Each stored event after this number, once, and the live ones from now on, until the session is closed."""
    refresher = _Refresher(owner)
    try:
        refresher.notify()
        is_first = True
        while owner.live.state != AgentState.SHUTDOWN:
            bus, last = owner.live.bus, owner.log.stored  # not the context's, which other sessions may share
            bus.add(feed := Subscription(bus))
            opening, is_first = owner.live.text_so_far(with_reasoning=with_reasoning) if is_first else [], False
            async for event in stored_events(owner, after, last):
                yield event
            for event in opening:
                yield event
            after = max(after, last)
            async for event in feed:
                if feed.missed:  # a slow reader loses live events, and goes back to the journal for the rest
                    break
                if event.seq is None or event.seq > after:
                    after = event.seq or after
                    yield event
                if type(event.data) is StateChanged and event.data.state == AgentState.SHUTDOWN:
                    return
    finally:
        refresher.stop()
