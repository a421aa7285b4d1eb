"""What all requests share: the agents, their runtime, and the server's start and end."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from perdure.engine.core.scope import Runnable
from perdure.runtime import Runtime
from perdure.scheduling.schedule import Schedule
from perdure.server.digests import Digests
from perdure.server.errors import Refusal, refusal_for, stopping
from perdure.server.kept_threads import Threads
from perdure.server.limits import ServerLimits, Streams
from perdure.server.work import Work
from perdure.types.errors import ConfigError, NotFoundError, SessionError, StoreError

_STREAMS_REMEMBERED = 10_000
_LAST_WORDS = 1  # seconds that a stream has, once the runtime is closed, to deliver what it holds


class Service:
    def __init__(
        self,
        agents: Sequence[Runnable[Any, Any]],
        runtime: Runtime,
        limits: ServerLimits,
        schedules: Sequence[Schedule],
    ) -> None:
        for agent in agents:
            if not isinstance(agent, Runnable):
                raise ConfigError(f"A server takes Agent objects and workflows, not {type(agent).__name__}")
        self.agents = {agent.name: agent for agent in agents}
        self.runtime, self.limits = runtime, limits
        self.store = runtime.internal.store
        self.work = Work(agents, runtime, limits, schedules)
        self.digests = Digests(self.store)
        self.threads = Threads(self.store)
        self.writers: set[asyncio.Task[None]] = set()  # of the open streams
        self.missed: OrderedDict[tuple[str, str], bool] = (
            OrderedDict()
        )  # by session and run: did its last stream break?
        self._streams = Streams(limits.max_streams)
        self._drain: asyncio.Task[None] | None = None

    def agent(self, name: str | None) -> Runnable[Any, Any]:
        """The agent of this name, which may be left out where there is only one."""
        if name is None and len(self.agents) == 1:
            return next(iter(self.agents.values()))
        if name is not None and name in self.agents:
            return self.agents[name]
        choice = f"Choose from: {', '.join(self.agents)}" if self.agents else "This server was started without any"
        if name is None:
            raise ConfigError(f"Name an agent. {choice}.")
        raise NotFoundError(f"There is no agent {name[:80]!r}. {choice}.")

    def require_room_to_wait(self) -> None:
        """Counts this request among `max_streams` until it ends."""
        self._streams.take()

    def note_stream(self, key: tuple[str, str], *, has_missed: bool) -> None:
        self.missed[key] = has_missed
        self.missed.move_to_end(key)
        if len(self.missed) > _STREAMS_REMEMBERED:
            self.missed.popitem(last=False)

    def explain(self, error: Exception) -> Refusal:
        is_from_closing = self.is_stopping and type(error) in (SessionError, StoreError)
        return stopping() if is_from_closing else refusal_for(error)

    @property
    def is_stopping(self) -> bool:
        return self._drain is not None

    def open(self) -> None:
        self._drain = None
        self.runtime.__enter__()
        self.work.start()

    def drain(self) -> asyncio.Task[None]:
        """Take nothing new, let current steps finish, and end every stream."""
        self._drain = self._drain or asyncio.create_task(self._close())
        return self._drain

    async def _close(self) -> None:
        try:
            await self.work.close()
            if self.writers:
                await asyncio.wait(self.writers, timeout=_LAST_WORDS)
        finally:
            for writer in self.writers:
                writer.cancel()
