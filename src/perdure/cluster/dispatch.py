"""Temporal as the way from the scheduler to a slice."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from temporalio.client import WorkflowHandle
from temporalio.exceptions import TemporalError

from perdure.cluster.client import TemporalClient
from perdure.cluster.poller import Poller
from perdure.cluster.settings import ClusterError, Temporal, shared
from perdure.journal.due import Due
from perdure.ports.store import SessionInfo
from perdure.scheduling.scheduler import Dispatcher
from perdure.scheduling.slices import Slices
from perdure.scheduling.worker import Settings
from perdure.types.errors import AgentError, describe

T = TypeVar("T")
_GOODBYE_SECONDS = 5  # for telling Temporal of the last sessions that were claimed, and of the last slices
_RETRY_SECONDS = 5
_EAGER_SECONDS = 1.0  # after which a workflow may have started on another worker, so Temporal is asked for its end
_logger = logging.getLogger("perdure")


class ThroughTemporal(Dispatcher):
    """A session holds a place of the worker that claimed it, whichever worker Temporal gives it to."""

    limits_each_program = True

    def __init__(self, temporal: Temporal, settings: Settings, slices: Slices) -> None:
        self._store = shared(slices.host.store)
        self._client = TemporalClient(temporal, self._store)
        self._seconds = settings.slice_seconds
        self._pollers = {name: Poller(name, settings, slices) for name in slices.names}
        self._requests: set[asyncio.Task[Any]] = set()  # that are seen through at the end
        self._places: set[asyncio.Task[None]] = set()
        self._quiet_until = 0.0

    async def connect(self) -> None:
        await self._store.identity()
        await self._client.connected()

    async def serve(self) -> None:
        workers = [await poller.worker(self._client) for poller in self._pollers.values()]
        polling = [asyncio.create_task(worker.run()) for worker in workers]
        try:
            done, _ = await asyncio.wait(polling, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for worker in workers:
                _start(worker.shutdown(), self._requests)
        if error := done.pop().exception():
            raise ClusterError(f"The worker cannot go on: {describe(error.__cause__ or error)}") from error

    def dispatch(self, info: SessionInfo, due: Due) -> "asyncio.Task[None]":
        return _start(self._hold_place(info.id, due.program), self._places)

    async def _hold_place(self, session_id: str, program: str) -> None:
        """For one slice, after which a long run takes turns with others in Temporal's own queue."""
        with self._pollers[program].expecting(session_id) as first_slice:
            if (workflow := await self._hand_over(session_id, program)) is None:
                return
            await asyncio.wait([first_slice], timeout=_EAGER_SECONDS)
            if not first_slice.done():  # a busy worker is slow to start it, and must not pay for a second slice then
                ended = _start(self._wait_for_end(workflow), self._places)
                either: list[asyncio.Future[Any]] = [first_slice, ended]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                ended.cancel()
        if first_slice.done():
            await asyncio.wait([first_slice.result()])

    async def _wait_for_end(self, workflow: WorkflowHandle[Any, Any]) -> None:
        with suppress(TimeoutError, TemporalError):
            async with asyncio.timeout(self._seconds):
                await workflow.result()

    async def _hand_over(self, session_id: str, program: str) -> WorkflowHandle[Any, Any] | None:
        try:
            return await asyncio.shield(_start(self._client.hand_over(session_id, program), self._requests))
        except AgentError as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _RETRY_SECONDS
                _logger.warning("Work that is due cannot be handed over, and will be tried again: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)
            return None

    async def close(self) -> None:
        if self._requests:
            await asyncio.wait(self._requests, timeout=_GOODBYE_SECONDS)
        for task in (left := [*self._places, *self._requests]):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)


def _start(work: Coroutine[Any, Any, T], among: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
    among.add(task := asyncio.create_task(work))
    task.add_done_callback(among.discard)
    return task
