"""The sending side of a cluster. It stores work and follows it, and asks Temporal only whether a worker is there."""

import asyncio
import time

from perdure.cluster.client import TemporalClient
from perdure.cluster.relay import Receiver
from perdure.cluster.settings import ClusterError, Temporal
from perdure.engine.core.live import Live
from perdure.engine.core.log import Log
from perdure.engine.sessions.workers import Relay, Workers
from perdure.stores.postgres.store import PostgresStore
from perdure.types.errors import AgentError

_RECHECK_SECONDS = 60  # how long a worker that has been seen is taken to be there


class TemporalWorkers(Workers):
    run_everything = True

    def __init__(self, settings: Temporal, store: PostgresStore) -> None:
        self._store, self._client = store, TemporalClient(settings, store)
        self._searches: dict[str, asyncio.Task[AgentError | None]] = {}  # each shared by all who wait for that agent
        self._seen: dict[str, float] = {}  # when each agent last had a worker

    def relay(self, log: Log, live: Live) -> Relay:
        return Receiver(self._store, log, live)

    async def until_none_has(self, program: str, patience: float) -> AgentError:
        while True:
            if program in self._seen:
                await asyncio.sleep(self._seen[program] + _RECHECK_SECONDS - time.monotonic())
            if (search := self._searches.get(program)) is None or search.done():
                search = self._searches[program] = asyncio.create_task(self._search(program))
            if error := await asyncio.shield(search):
                return ClusterError(f"{error} The prompt is stored, and runs once a worker can take it.")

    async def _search(self, program: str) -> AgentError | None:
        settings = self._client.settings
        left = max(settings.patience, self._store.address.wait_seconds if program in self._seen else 0)
        try:
            while not await self._client.has_worker(program):
                if left <= 0:  # counted, not clocked, so that an outage of Temporal uses none of it
                    return ClusterError(
                        f"No worker has the agent {program!r} for this store, on the task queue "
                        f"{settings.task_queue!r} of the namespace {settings.namespace!r}. "
                        "Start one with `perdure worker --agent MODULE:NAME`."
                    )
                await asyncio.sleep(0.5)
                left -= 0.5
        except AgentError as error:
            return error
        self._seen[program] = time.monotonic()
        return None
