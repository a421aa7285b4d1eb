"""Temporal as the way from the scheduler to a slice."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio import worker as sdk

from perdure.cluster.client import TemporalClient
from perdure.cluster.relay import transmit
from perdure.cluster.settings import ClusterError, Temporal, shared
from perdure.cluster.workflow import SLICE, SessionWorkflow
from perdure.journal.due import Due
from perdure.ports.store import SessionInfo
from perdure.scheduling.scheduler import Dispatcher
from perdure.scheduling.slices import Slices
from perdure.types.errors import describe

_AT_A_TIME = 100  # sessions that are claimed and handed to Temporal, which queues them however many there are
_GOODBYE_SECONDS = 5  # for telling Temporal that the last slices have ended


class ThroughTemporal(Dispatcher):
    def __init__(self, settings: Temporal, slices: Slices, max_runs: int) -> None:
        self._store = shared(slices.host.store)
        self._client = TemporalClient(settings, self._store)
        self._slices, self._max_runs = slices, max_runs
        self._goodbyes: list[asyncio.Task[None]] = []

    @property
    def room(self) -> int:
        return _AT_A_TIME

    async def connect(self) -> None:
        await self._store.identity()
        await self._client.connected()

    async def serve(self, has_room: Callable[[], None]) -> None:
        pollers = [await self._poller(name) for name in self._slices.names]
        polling = [asyncio.create_task(poller.run()) for poller in pollers]
        try:
            done, _ = await asyncio.wait(polling, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._goodbyes = [asyncio.create_task(poller.shutdown()) for poller in pollers]
        if error := done.pop().exception():
            raise ClusterError(f"The worker cannot go on: {describe(error.__cause__ or error)}") from error

    async def dispatch(self, info: SessionInfo, due: Due) -> None:
        await self._client.hand_over(info.id, due.program)

    async def close(self) -> None:
        if self._goodbyes:
            await asyncio.wait(self._goodbyes, timeout=_GOODBYE_SECONDS)

    async def _poller(self, program: str) -> sdk.Worker:
        @activity.defn(name=SLICE)
        async def run_slice(session_id: str) -> bool:
            """Says whether the slice was cut short. Anything else that is left is claimed afresh."""
            task = self._slices.start(session_id, partial(transmit, store=self._store))
            beat = (activity.info().heartbeat_timeout or timedelta(seconds=10)).total_seconds() / 5
            while not (await asyncio.wait([task], timeout=beat))[0]:
                activity.heartbeat()
            due = None if task.cancelled() else task.result()
            return (
                due is not None and due.program == program and due.has_come(self._slices.host.services.clock.now_ms())
            )

        return sdk.Worker(
            await self._client.connected(),
            task_queue=await self._client.queue_of(program),
            workflows=[SessionWorkflow],
            activities=[run_slice],
            max_concurrent_activities=self._max_runs,
            max_cached_workflows=0,  # histories are short, and a cache would tie each to a worker that may die
            max_heartbeat_throttle_interval=timedelta(seconds=self._store.address.lease_seconds / 3),
            graceful_shutdown_timeout=timedelta(days=365),
            disable_eager_activity_execution=True,  # which would let a new slice jump the queue
            workflow_runner=sdk.UnsandboxedWorkflowRunner(),
            build_id="perdure",  # by default the SDK hashes every loaded module
        )
