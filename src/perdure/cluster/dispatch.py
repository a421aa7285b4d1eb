"""Temporal as the way from the scheduler to a slice."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio import worker as sdk
from temporalio.client import WorkflowHandle
from temporalio.exceptions import TemporalError

from perdure.cluster.client import TemporalClient
from perdure.cluster.relay import transmit
from perdure.cluster.settings import ClusterError, Temporal, shared
from perdure.cluster.workflow import SLICE, SessionWorkflow
from perdure.journal.due import Due
from perdure.ports.store import SessionInfo
from perdure.scheduling.scheduler import Dispatcher
from perdure.scheduling.slices import Slices
from perdure.scheduling.worker import Settings
from perdure.types.errors import AgentError, describe

T = TypeVar("T")
_GOODBYE_SECONDS = 5  # for telling Temporal of the last sessions that were claimed, and of the last slices
_RETRY_SECONDS = 5
_logger = logging.getLogger("perdure")


class ThroughTemporal(Dispatcher):
    """A session holds a place of the worker that claimed it, whichever worker Temporal gives it to."""

    limits_each_program = True

    def __init__(self, temporal: Temporal, settings: Settings, slices: Slices) -> None:
        self._store = shared(slices.host.store)
        self._client = TemporalClient(temporal, self._store)
        self._slices, self._settings = slices, settings
        self._requests: set[asyncio.Task[Any]] = set()  # that are seen through at the end
        self._places: set[asyncio.Task[None]] = set()
        self._quiet_until = 0.0

    async def connect(self) -> None:
        await self._store.identity()
        await self._client.connected()

    async def serve(self) -> None:
        pollers = [await self._poller(name) for name in self._slices.names]
        polling = [asyncio.create_task(poller.run()) for poller in pollers]
        try:
            done, _ = await asyncio.wait(polling, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for poller in pollers:
                _start(poller.shutdown(), self._requests)
        if error := done.pop().exception():
            raise ClusterError(f"The worker cannot go on: {describe(error.__cause__ or error)}") from error

    def dispatch(self, info: SessionInfo, due: Due) -> "asyncio.Task[None]":
        handing_over = _start(self._client.hand_over(info.id, due.program), self._requests)
        return _start(self._hold_place(handing_over), self._places)

    async def _hold_place(self, handing_over: "asyncio.Task[WorkflowHandle[Any, Any]]") -> None:
        """For one slice at most, after which a long run takes turns with others in Temporal's own queue."""
        try:
            workflow = await asyncio.shield(handing_over)
        except AgentError as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _RETRY_SECONDS
                _logger.warning("Work that is due cannot be handed over, and will be tried again: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)
            return
        with suppress(TimeoutError, TemporalError):
            async with asyncio.timeout(self._settings.slice_seconds):
                await workflow.result()

    async def close(self) -> None:
        if self._requests:
            await asyncio.wait(self._requests, timeout=_GOODBYE_SECONDS)
        for task in (left := [*self._places, *self._requests]):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _poller(self, program: str) -> sdk.Worker:
        @activity.defn(name=SLICE)
        async def run_slice(session_id: str) -> bool:
            """Says whether the slice was cut short. Anything else that is left is claimed afresh."""
            task = self._slices.start(session_id, partial(transmit, store=self._store))
            beat = (activity.info().heartbeat_timeout or timedelta(seconds=10)).total_seconds() / 5
            while not (await asyncio.wait([task], timeout=beat))[0]:
                activity.heartbeat()
            if task.cancelled() or (due := task.result()) is None or self._settings.share_by is not None:
                return False  # whose turn it is can be chosen only in the store
            return due.program == program and due.has_come(self._slices.host.services.clock.now_ms())

        return sdk.Worker(
            await self._client.connected(),
            task_queue=await self._client.queue_of(program),
            workflows=[SessionWorkflow],
            activities=[run_slice],
            max_concurrent_activities=int(self._settings.max_runs),
            max_cached_workflows=0,  # histories are short, and a cache would tie each to a worker that may die
            max_heartbeat_throttle_interval=timedelta(seconds=self._store.address.lease_seconds / 3),
            graceful_shutdown_timeout=timedelta(days=365),
            disable_eager_activity_execution=True,  # which would let a new slice jump the queue
            workflow_runner=sdk.UnsandboxedWorkflowRunner(),
            build_id="perdure",  # by default the SDK hashes every loaded module
        )


def _start(work: Coroutine[Any, Any, T], among: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
    among.add(task := asyncio.create_task(work))
    task.add_done_callback(among.discard)
    return task
