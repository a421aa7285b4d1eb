"""The one scheduler. It claims the sessions that are due and that nobody is working on, and dispatches each."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from perdure.engine.core.services import Services
from perdure.journal.due import Due
from perdure.ports.store import DUE_WORK, Claim, SessionInfo
from perdure.types.errors import AgentError

_LOOK_SECONDS = 1.0  # an owner's death changes nothing in the store, so it is found only by looking
_CLAIM_MS = 10_000  # for a claimed session to reach its worker, after which it is claimed again
_logger = logging.getLogger("perdure")


class Dispatcher(Protocol):
    """Gets a claimed session to a place where it is run."""

    @property
    def room(self) -> int:
        """How many sessions it can take now."""
        ...

    async def connect(self) -> None: ...

    async def serve(self, has_room: Callable[[], None]) -> None:
        """Until it is cancelled. It calls `has_room` when `room` has grown."""
        ...

    async def dispatch(self, info: SessionInfo, due: Due) -> None: ...

    async def close(self) -> None: ...


async def schedule(services: Services, programs: Sequence[str], dispatcher: Dispatcher) -> None:
    """Until it is cancelled, or the dispatcher cannot go on."""
    news = asyncio.Event()
    stop_watching = services.store.watch(DUE_WORK, lambda _: news.set())
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(dispatcher.serve(news.set))
            while True:
                news.clear()
                next_ms = await _dispatch_due(services, programs, dispatcher, news)
                cancel = None if next_ms is None else services.clock.call_at(next_ms, news.set)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_SECONDS):
                        await news.wait()
                if cancel is not None:
                    cancel()
    finally:
        stop_watching()


async def _dispatch_due(
    services: Services, programs: Sequence[str], dispatcher: Dispatcher, news: asyncio.Event
) -> int | None:
    """Returns when the next session falls due."""
    if not (room := dispatcher.room):
        return None
    now = services.clock.now_ms()
    try:
        claimed = await services.store.claim(Claim(programs, now, now + _CLAIM_MS, room))
        await asyncio.gather(*(dispatcher.dispatch(info, due) for info, due in claimed.sessions))
    except AgentError as error:
        _logger.warning("Work that is due cannot be taken up, and will be tried again: %s", error)
        await asyncio.sleep(_LOOK_SECONDS)
        return None
    if len(claimed.sessions) == room:
        news.set()
    return claimed.next_ms
