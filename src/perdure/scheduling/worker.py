"""`Worker`: takes whatever is due for its agents and workflows."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

from msgspec import Struct

from perdure.engine.core.scope import Program, Runnable
from perdure.engine.sessions.host import Host
from perdure.scheduling.schedule import Schedule, checked_schedules
from perdure.scheduling.scheduler import Dispatcher, Scheduler
from perdure.scheduling.slices import Slices
from perdure.types.errors import AgentError, ConfigError
from perdure.types.settings import require_number
from perdure.types.text import new_id, require_name


def programs_by_name(given: Iterable[Runnable[Any, Any]], where: str) -> dict[str, Program]:
    """Under each name whose runs they can carry on. Where several can, it is the one that reaches the most."""
    found: dict[str, Program] = {}
    named: dict[str, Program] = {}
    for one in given:
        if not isinstance(one, Runnable):
            raise ConfigError(f"{where} takes agents and workflows, not {one!r}")
        for name, program in one.internal.reached.items():
            found[name] = max(found.get(name, one.internal), one.internal, key=lambda first: len(first.names))
            if named.setdefault(name, program) is not program:
                raise ConfigError(
                    f"Two agents or workflows given to {where} have the same name, {name!r}. "
                    "Give each its own, with name=."
                )
    return found


class Settings(Struct, frozen=True):
    max_runs: int
    share_by: str | None
    slice_seconds: float
    grace: float | None

    def __post_init__(self) -> None:
        if self.max_runs is None or self.slice_seconds is None:
            raise ConfigError("A worker's max_runs and slice_seconds must be numbers, not None")
        require_number("max_runs", self.max_runs, 1, inclusive=True)
        require_number("slice_seconds", self.slice_seconds)
        require_number("grace", self.grace, inclusive=True)
        if self.share_by is not None:
            require_name(self.share_by, "share_by, a metadata key,")


class Worker:
    """Use it with `async with`, or await `run()` and call `stop()`."""

    def __init__(
        self,
        programs: Iterable[Runnable[Any, Any]],
        schedules: Iterable[Schedule],
        settings: Settings,
        host: Callable[[], Host],
        dispatcher: Callable[[Slices], Dispatcher],
    ) -> None:
        self._schedules = checked_schedules(schedules)
        self._programs = programs_by_name([*programs, *(one.agent for one in self._schedules)], "a worker")
        if not self._programs:
            raise ConfigError("A worker takes one or more agents, workflows or schedules")
        self._settings, self._host, self._new_dispatcher = settings, host, dispatcher
        self._connected: tuple[Slices, Dispatcher] | None = None
        self._stopping = asyncio.Event()
        self._token = new_id()

    async def connect(self) -> None:
        """Reach the store, and Temporal if there is one, or raise an error that says why not. `run` does this too."""
        if self._connected is None:
            slices = Slices(host := self._host(), self._programs, self._settings.slice_seconds)
            await (dispatcher := self._new_dispatcher(slices)).connect()
            await host.store.offer(self._token, slices.names)
            self._connected = slices, dispatcher

    async def run(self) -> None:
        """Work until `stop`, and then until the steps under way have finished. Cancelling it cancels them."""
        await self.connect()
        assert self._connected is not None
        (slices, dispatcher), settings = self._connected, self._settings
        services = slices.host.services
        # More places than the runtime lets work would only keep sessions from other workers.
        places = int(min(settings.max_runs, services.max_runs or settings.max_runs))
        scheduler = Scheduler(services, self._programs, dispatcher, places, settings.share_by)
        duties = [self._stopping.wait(), dispatcher.serve(), scheduler.run(), scheduler.survey()]
        duties += [one.internal.keep(services) for one in self._schedules]
        tasks = [asyncio.create_task(duty, context=contextvars.Context()) for duty in duties]
        services.on_close.add(self.stop)
        if services.is_closing:
            self.stop()
        grace: float | None = 0
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            grace = settings.grace
            if not services.is_closing:
                await scheduler.stop()
        finally:
            services.on_close.discard(self.stop)
            self._connected = None
            for task in tasks:
                task.cancel()
            try:
                await slices.drain(grace)
            finally:
                await asyncio.wait(tasks)
                await dispatcher.close()
                if not services.is_closing:  # which ends the offer by itself
                    with suppress(AgentError):
                        await services.store.offer(self._token, [])
        for task in done:
            task.result()

    def stop(self) -> None:
        """Take no more sessions, and hand each of those here over at its next step."""
        self._stopping.set()
        if self._connected is not None:
            self._connected[0].stop()

    async def __aenter__(self) -> Self:
        self._stopping = asyncio.Event()
        await self.connect()
        self._running = asyncio.create_task(self.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._running
