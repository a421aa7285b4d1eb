"""`Worker`: takes whatever is due for its agents and workflows."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

from perdure.engine.core.scope import Program, Runnable
from perdure.engine.sessions.host import Host
from perdure.scheduling.scheduler import Dispatcher, schedule
from perdure.scheduling.slices import Slices
from perdure.types.errors import AgentError, ConfigError
from perdure.types.settings import require_number
from perdure.types.text import new_id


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


class Worker:
    """Use it with `async with`, or await `run()` and call `stop()`."""

    def __init__(
        self,
        programs: Iterable[Runnable[Any, Any]],
        host: Callable[[], Host],
        dispatcher: Callable[[Slices, int], Dispatcher],
        max_runs: int,
        slice_seconds: float,
        grace: float | None,
    ) -> None:
        self._programs = programs_by_name(programs, "a worker")
        if not self._programs:
            raise ConfigError("A worker takes one or more agents or workflows")
        require_number("max_runs", max_runs, 1, inclusive=True)
        require_number("slice_seconds", slice_seconds)
        require_number("grace", grace, inclusive=True)
        self._host, self._new_dispatcher = host, dispatcher
        self._max_runs, self._slice_seconds, self._grace = int(max_runs), slice_seconds, grace
        self._connected: tuple[Slices, Dispatcher] | None = None
        self._stopping = asyncio.Event()
        self._token = new_id()

    async def connect(self) -> None:
        """Reach the store, and Temporal if there is one, or raise an error that says why not. `run` does this too."""
        if self._connected is None:
            slices = Slices(self._host(), self._programs, self._slice_seconds)
            await (dispatcher := self._new_dispatcher(slices, self._max_runs)).connect()
            await slices.host.store.offer(self._token, slices.names)
            self._connected = slices, dispatcher

    async def run(self) -> None:
        """Work until `stop`, and then until the steps under way have finished. Cancelling it cancels them."""
        await self.connect()
        assert self._connected is not None
        slices, dispatcher = self._connected
        services = slices.host.services
        services.on_close.add(self.stop)
        scheduling = asyncio.create_task(schedule(services, slices.names, dispatcher), context=contextvars.Context())
        stopping = asyncio.create_task(self._stopping.wait())
        grace: float | None = 0
        try:
            await asyncio.wait([scheduling, stopping], return_when=asyncio.FIRST_COMPLETED)
            grace = self._grace
        finally:
            services.on_close.discard(self.stop)
            self._connected = None
            for task in (scheduling, stopping):
                task.cancel()
            try:
                await slices.drain(grace)
            finally:
                await asyncio.wait([scheduling])
                if not services.is_closing:  # which ends the offer by itself
                    with suppress(AgentError):
                        await services.store.offer(self._token, [])
                await dispatcher.close()
        if not scheduling.cancelled() and isinstance(failure := scheduling.exception(), BaseExceptionGroup):
            raise failure.exceptions[0]

    def stop(self) -> None:
        """Take no more sessions, and hand each of those here over at its next step."""
        self._stopping.set()
        if self._connected is not None:
            self._connected[0].stop()

    async def __aenter__(self) -> Self:
        self._stopping.clear()
        await self.connect()
        self._running = asyncio.create_task(self.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._running
