"""The one scheduler. While it has free places, it claims sessions that are due and dispatches each."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from perdure.engine.core.scope import Program
from perdure.engine.core.services import Services
from perdure.journal.due import Due
from perdure.ports.store import DUE_WORK, Claim, SessionInfo
from perdure.scheduling.shares import Shares
from perdure.types.errors import AgentError

_LOOK_SECONDS = 1.0  # an owner's death changes nothing in the store, so it is found only by looking
_CLAIM_MS = 10_000  # for a claimed session to reach its worker, after which it is claimed again
_FLEET_PAUSE = 0.02  # seconds between the looks of all idle workers together, on average
_LONGEST_RETRY = 8.0  # seconds, while the store is down
_SURVEY_SECONDS = 15
_logger = logging.getLogger("perdure")


class Dispatcher(Protocol):
    """Gets a claimed session to a place where it is run."""

    limits_each_program: bool  # each has `max_runs` places of its own

    async def connect(self) -> None: ...

    async def serve(self) -> None:
        """Until it is cancelled, or cannot go on."""
        ...

    def dispatch(self, info: SessionInfo, due: Due) -> "asyncio.Future[Any]":
        """The session holds its place until the result is done."""
        ...

    async def close(self) -> None: ...


class Scheduler:
    """Work waits in the store until there is a place for it, so a backlog costs nothing and its order can be chosen."""

    def __init__(
        self,
        services: Services,
        programs: Mapping[str, Program],
        dispatcher: Dispatcher,
        max_runs: int,
        share_by: str | None,
    ) -> None:
        self._services, self._dispatcher = services, dispatcher
        self._pools = {name: one.name if dispatcher.limits_each_program else "" for name, one in programs.items()}
        self._free = Counter(dict.fromkeys(self._pools.values(), max_runs))  # places, by pool
        self._shares = None if share_by is None else Shares(share_by)
        self._news, self._claiming = asyncio.Event(), asyncio.Lock()
        self._is_stopping = False
        self._rivals = 0  # other workers that have each of these programs

    async def run(self) -> None:
        """Until it is cancelled."""
        stop_watching = self._services.store.watch(DUE_WORK, lambda _: self._news.set())
        retry = _LOOK_SECONDS
        try:
            while True:
                try:
                    await self._look()
                    retry = _LOOK_SECONDS
                except AgentError as error:
                    _logger.warning("Work that is due cannot be taken up, and will be tried again: %s", error)
                    await asyncio.sleep(retry)
                    retry = min(retry * 2, _LONGEST_RETRY)
        finally:
            stop_watching()

    async def stop(self) -> None:
        """Claim no more. A claim that is under way is given back, so that others need not wait for it to run out."""
        self._is_stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS), self._claiming:
                pass

    async def _look(self) -> None:
        self._news.clear()
        async with self._claiming:
            has_lost, next_ms = await self._fill_places()
        cancel = None if next_ms is None else self._services.clock.call_at(next_ms, self._news.set)
        try:
            async with asyncio.timeout(_LOOK_SECONDS):
                if has_lost and self._rivals:  # every idle worker hears of every post, and one is enough
                    await asyncio.sleep(random.uniform(0, 2 * _FLEET_PAUSE * self._rivals))
                await self._news.wait()
        except TimeoutError:
            pass
        finally:
            if cancel is not None:
                cancel()

    async def _fill_places(self) -> tuple[bool, int | None]:
        """Returns whether it looked in vain, and when the next session falls due."""
        store, found, next_ms = self._services.store, 0, None
        while not self._is_stopping and (room := +self._free):
            now = self._services.clock.now_ms()
            programs = [name for name, pool in self._pools.items() if pool in room]
            claim = Claim(programs, now, now + _CLAIM_MS, min(room.values()))
            claimed = await (self._shares.claim(store, claim) if self._shares else store.claim(claim))
            found, next_ms = found + len(claimed.sessions), claimed.next_ms
            if self._is_stopping:
                await asyncio.gather(*(store.postpone(info.id, 0) for info, _ in claimed.sessions))
                break
            for info, due in claimed.sessions:
                self._dispatch(info, due)
            if len(claimed.sessions) < (1 if self._shares else claim.limit):
                return not found, next_ms
        return False, next_ms

    def _dispatch(self, info: SessionInfo, due: Due) -> None:
        self._free[pool := self._pools[due.program]] -= 1
        if self._shares:
            self._shares.take(info)
        self._dispatcher.dispatch(info, due).add_done_callback(partial(self._free_place, info, pool))

    def _free_place(self, info: SessionInfo, pool: str, _: object) -> None:
        if not self._free[pool]:
            self._news.set()
        self._free[pool] += 1
        if self._shares:
            self._shares.give_back(info)

    async def survey(self) -> None:
        """Until it is cancelled, count the other workers, and tell of work that none of them can take."""
        sightings: Counter[str] = Counter()  # in a row. A deploy may leave an agent with no worker for a moment.
        while True:
            with suppress(AgentError):  # `run` reports it
                queues = await self._services.store.queues(self._services.clock.now_ms())
                self._rivals = max(0, min((one.workers for one in queues if one.agent in self._pools), default=0) - 1)
                sightings = Counter({one.agent: sightings[one.agent] + 1 for one in queues if not one.workers})
                for one in queues:
                    if sightings[one.agent] == 2:
                        _logger.warning("No worker has %r, for which %d sessions are due", one.agent, one.due)
            await asyncio.sleep(_SURVEY_SECONDS)
