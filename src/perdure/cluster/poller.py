"""One agent's task queue: the activities by which Temporal has this worker run a slice."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio import worker as sdk

from perdure.cluster.client import TemporalClient
from perdure.cluster.relay import transmit
from perdure.cluster.settings import shared
from perdure.cluster.workflow import FIRST_SLICE, SLICE, SessionWorkflow
from perdure.journal.due import Due
from perdure.scheduling.slices import Slices
from perdure.scheduling.worker import Settings

Slice = asyncio.Task[bool]
_ROOM_SECONDS = 10  # that a slice waits for room on a full worker, before it goes back to Temporal's queue
_SPARE_TASKS = 100  # of workflows, beside those that last as long as their first slice


class Poller:
    """Each activity says whether the session needs another slice at once. Anything else is claimed afresh."""

    def __init__(self, program: str, settings: Settings, slices: Slices) -> None:
        self._program, self._settings, self._slices = program, settings, slices
        self._store = shared(slices.host.store)
        self._room = asyncio.Semaphore(int(settings.max_runs))
        self._expected: dict[str, asyncio.Future[Slice]] = {}  # the sessions that this worker has just claimed
        self._watchers: set[Slice] = set()

    async def worker(self, client: TemporalClient) -> sdk.Worker:
        max_runs = int(self._settings.max_runs)
        return sdk.Worker(
            await client.connected(),
            task_queue=await client.queue_of(self._program),
            workflows=[SessionWorkflow],
            activities=[self._first_slice, self._later_slice],
            max_concurrent_activities=max_runs,
            max_concurrent_local_activities=max_runs + _SPARE_TASKS,
            max_concurrent_workflow_tasks=max_runs + _SPARE_TASKS,
            max_cached_workflows=2 * (max_runs + _SPARE_TASKS),  # a local activity ends if its workflow is evicted
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),  # the worker that has it cached may be dead
            max_heartbeat_throttle_interval=timedelta(seconds=self._store.address.lease_seconds / 3),
            graceful_shutdown_timeout=timedelta(days=365),
            disable_eager_activity_execution=True,  # which would let a new slice jump the queue
            workflow_runner=sdk.UnsandboxedWorkflowRunner(),
            build_id="perdure",  # by default the SDK hashes every loaded module
        )

    @contextmanager
    def expecting(self, session_id: str) -> Iterator[asyncio.Future[Slice]]:
        """Gives the session's first slice, once that has started here. It may start elsewhere, or not at all."""
        started = self._expected[session_id] = asyncio.get_running_loop().create_future()
        try:
            yield started
        finally:
            if self._expected.get(session_id) is started:
                del self._expected[session_id]

    @activity.defn(name=FIRST_SLICE)
    async def _first_slice(self, session_id: str) -> bool:
        if (started := self._expected.pop(session_id, None)) is None or self._room.locked():
            return True
        await self._room.acquire()
        started.set_result(task := self._start(session_id))
        return await asyncio.shield(task)

    @activity.defn(name=SLICE)
    async def _later_slice(self, session_id: str) -> bool:
        async def work() -> bool:
            try:
                async with asyncio.timeout(_ROOM_SECONDS):
                    await self._room.acquire()
            except TimeoutError:
                return True
            return await asyncio.shield(self._start(session_id))

        working = asyncio.create_task(work())
        beat = (activity.info().heartbeat_timeout or timedelta(seconds=10)).total_seconds() / 5
        try:
            while not (await asyncio.wait([working], timeout=beat))[0]:
                activity.heartbeat()
            return working.result()
        finally:
            working.cancel()  # which leaves a slice that has started to end by itself

    def _start(self, session_id: str) -> Slice:
        """Call it with room taken."""
        slice = self._slices.start(session_id, partial(transmit, store=self._store))
        self._watchers.add(task := asyncio.create_task(self._outcome(slice)))
        task.add_done_callback(self._watchers.discard)
        return task

    async def _outcome(self, slice: "asyncio.Task[Due | None]") -> bool:
        await asyncio.wait([slice])
        is_full = self._room.locked()
        self._room.release()
        if is_full or self._settings.share_by is not None or slice.cancelled():
            return False  # only the store knows who else is waiting, and whose turn it is
        due, now = slice.result(), self._slices.host.services.clock.now_ms()
        return due is not None and due.program == self._program and due.has_come(now)
