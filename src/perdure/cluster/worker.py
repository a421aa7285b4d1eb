"""`Worker`: a process that runs sessions for the cluster."""

from __future__ import annotations

import asyncio
import logging
import random
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from temporalio import activity
from temporalio import worker as sdk
from temporalio.exceptions import ApplicationError

from perdure.cluster.scheduler import Scheduler
from perdure.cluster.settings import ClusterError, Temporal, shared
from perdure.cluster.slice import Slice
from perdure.cluster.workflow import SLICE, SessionWorkflow
from perdure.engine.definition import Binding, Definition
from perdure.engine.host import DepsFactory
from perdure.stores import open_store
from perdure.types.errors import AgentError, ConfigError, describe
from perdure.types.settings import require_number

if TYPE_CHECKING:
    from perdure.agent import Agent

_logger = logging.getLogger("perdure")
_SWEEP_SIZE = 500
_GOODBYE_SECONDS = 5  # for telling Temporal that the last slices have ended


class Worker:
    """Use it with `async with`, or await `run()` and call `stop()`.

    Args:
        agents: Those that it runs. Senders name them by `name`.
        store: `postgresql://…`.
        temporal: `HOST:PORT`, or a `Temporal`.
        deps: As for `Runtime`. It is entered once for each slice of a run.
        max_runs: How many sessions of each agent it works on at once.
        slice_seconds: After so long, a session finishes its step and goes to the back of the queue.
        grace: Seconds that a stop gives the steps that are under way. By default they take as long as they need.
    """

    def __init__(
        self,
        *agents: Agent[Any, Any],
        store: str,
        temporal: str | Temporal,
        deps: DepsFactory | None = None,
        max_runs: int = 100,
        slice_seconds: float = 60,
        grace: float | None = None,
    ) -> None:
        if not agents or not all(isinstance(agent, Definition) for agent in agents):
            raise ConfigError("A worker takes one or more agents: Worker(agent, store=…, temporal=…)")
        if len({agent.name for agent in agents}) < len(agents):
            raise ConfigError("Two of a worker's agents have the same name. Give each its own, with Agent(name=…).")
        if deps is not None and not callable(deps):
            raise ConfigError("Worker(deps=) takes a function of a session's id and metadata")
        require_number("max_runs", max_runs)
        require_number("slice_seconds", slice_seconds)
        require_number("grace", grace, inclusive=True)
        self._agents = agents
        self._store = shared(open_store(store))
        self._scheduler = Scheduler(Temporal._of(temporal), self._store)
        self._deps, self._max_runs, self._slice_seconds, self._grace = deps, int(max_runs), slice_seconds, grace
        self._slices: dict[asyncio.Task[str | None], Slice] = {}
        self._stopping = asyncio.Event()

    async def connect(self) -> None:
        """Reach both servers now, or raise an error that says why not. `run` does this too."""
        try:
            await self._store.identity()
            await self._scheduler.client()
        except BaseException:
            await self._store.close()
            raise

    async def run(self) -> None:
        """Work until `stop`, and then until the steps under way have finished. Cancelling it cancels them."""
        await self.connect()
        pollers = [await self._poller(agent) for agent in self._agents]
        polling = [asyncio.create_task(poller.run()) for poller in pollers]
        chores = [asyncio.create_task(one) for one in (self._stopping.wait(), self._sweep())]
        grace: float | None = 0
        try:
            done, _ = await asyncio.wait([*polling, *chores], return_when=asyncio.FIRST_COMPLETED)
            grace = self._grace
        finally:
            self.stop()
            for task in chores:
                task.cancel()
            await self._drain([asyncio.create_task(poller.shutdown()) for poller in pollers], grace)
        for task in done:
            if error := task.exception():
                raise ClusterError(f"The worker cannot go on: {describe(error.__cause__ or error)}") from error

    def stop(self) -> None:
        """Take no more sessions, and hand each of those here over at its next step."""
        self._stopping.set()
        for one in self._slices.values():
            one.end()

    async def _drain(self, goodbyes: list[asyncio.Task[None]], grace: float | None) -> None:
        try:
            if self._slices:
                await asyncio.wait(self._slices, timeout=grace)
        finally:
            for task in self._slices:
                task.cancel()
            if self._slices:
                await asyncio.wait(self._slices)
            await asyncio.wait(goodbyes, timeout=_GOODBYE_SECONDS)
            await self._store.close()

    async def __aenter__(self) -> Self:
        await self.connect()
        self._running = asyncio.create_task(self.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._running

    async def _poller(self, agent: Definition) -> sdk.Worker:
        @activity.defn(name=SLICE)
        async def run_slice(session_id: str) -> bool:
            try:
                return await self._run_slice(agent, session_id)
            except Exception as error:
                is_bug = not isinstance(error, AgentError)
                _logger.error("Session %r will be tried again: %s", session_id, describe(error), exc_info=is_bug)
                kind = type(error).__name__
            # Out here it has no cause attached, which might quote the conversation.
            raise ApplicationError("The slice failed; see the worker's log", type=kind)

        return sdk.Worker(
            await self._scheduler.client(),
            task_queue=await self._scheduler.queue_of(agent.name),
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

    async def _run_slice(self, agent: Definition, session_id: str) -> bool:
        """Says whether this agent has more to do in the session."""
        if self._stopping.is_set():
            return True
        one = Slice(self._store, Binding(agent), self._deps)
        task = asyncio.create_task(one.run(session_id, self._slice_seconds))
        self._slices[task] = one
        task.add_done_callback(self._slices.pop)
        beat = (activity.info().heartbeat_timeout or timedelta(seconds=10)).total_seconds() / 5
        while not task.done():
            try:
                if not (await asyncio.wait([task], timeout=beat))[0]:
                    activity.heartbeat()
            except asyncio.CancelledError:  # Temporal has given up on this attempt, but a call may be under way
                one.end()
        next_agent = agent.name if task.cancelled() else task.result()
        if next_agent not in (None, agent.name):
            assert next_agent is not None
            await self._scheduler.hand_over(session_id, next_agent)
        return next_agent == agent.name

    async def _sweep(self) -> None:
        """Hand over the sessions that Temporal may never have heard of, as when a sender died just after storing."""
        names, quiet = [agent.name for agent in self._agents], self._store.address.lease_seconds
        while True:
            with suppress(AgentError):  # the next sweep will find them again
                for session_id, agent in await self._store.claim_unattended(names, quiet, _SWEEP_SIZE):
                    await self._scheduler.hand_over(session_id, agent, is_news=False)
            await asyncio.sleep(quiet * random.uniform(0.25, 0.5))
