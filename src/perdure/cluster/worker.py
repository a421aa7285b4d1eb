"""`Worker`: a worker of a cluster that needs no `Runtime`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from perdure.cluster.dispatch import ThroughTemporal
from perdure.cluster.settings import Temporal, settings_of, shared
from perdure.engine.core.scope import Runnable
from perdure.engine.core.services import DepsFactory, Services
from perdure.engine.sessions.host import Host
from perdure.scheduling import worker
from perdure.scheduling.schedule import Schedule
from perdure.stores import open_store
from perdure.types.budget import Budget, checked_budgets
from perdure.types.errors import ConfigError


class Worker(worker.Worker):
    """Use it with `async with`, or await `run()` and call `stop()`.

    Args:
        agents: The agents and workflows that it runs. Senders name them by `name`.
        store: `postgresql://…`.
        temporal: `HOST:PORT`, or a `Temporal`.
        deps: As for `Runtime`. It is entered once for each slice of a run.
        max_runs: How many sessions of each agent it works on at once.
        slice_seconds: After so long, a session finishes its step and gives its place to one that has waited.
        schedules: As for `Runtime.worker`, and so is `share_by`.
        grace: Seconds that a stop gives the steps that are under way. By default they take as long as they need.
        budgets: As for a `Runtime`.
    """

    def __init__(
        self,
        *agents: Runnable[Any, Any],
        store: str,
        temporal: str | Temporal,
        deps: DepsFactory | None = None,
        max_runs: int = 100,
        slice_seconds: float = 60,
        schedules: Sequence[Schedule] = (),
        share_by: str | None = None,
        grace: float | None = None,
        budgets: Sequence[Budget] = (),
    ) -> None:
        if deps is not None and not callable(deps):
            raise ConfigError("Worker(deps=) takes a function of a session's id and metadata")
        self._store = shared(open_store(store))
        settings = worker.Settings(max_runs, share_by, slice_seconds, grace)
        dispatcher = partial(ThroughTemporal, settings_of(temporal), settings)
        services = partial(Services, self._store, deps=deps, budgets=checked_budgets(budgets))
        super().__init__(agents, schedules, settings, lambda: Host(services()), dispatcher)

    async def connect(self) -> None:
        """Reach both servers now, or raise an error that says why not. `run` does this too."""
        try:
            await super().connect()
        except BaseException:
            await self._store.close()
            raise

    async def run(self) -> None:
        """Work until `stop`, and then until the steps under way have finished. Cancelling it cancels them."""
        try:
            await super().run()
        finally:
            await self._store.close()
