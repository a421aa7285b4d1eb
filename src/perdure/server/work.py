"""Admitting runs, and seeing them through when no client is there to wait for them."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from perdure.agent import Agent
from perdure.journal.entries import RunStarted, Steered, run_key
from perdure.ports.store import Query, SessionInfo
from perdure.run import Run
from perdure.runtime import Listing, Runtime
from perdure.server.errors import Refusal, over_limit
from perdure.server.limits import ServerLimits
from perdure.session import Session
from perdure.types.errors import RunError, SessionError, describe
from perdure.types.input import AgentInput
from perdure.types.text import now_ms, require_name

SWEEP_SECONDS = 15.0
AnySession = Session[Any, Any]
_logger = logging.getLogger("perdure.server")


class Work:
    def __init__(self, agents: Mapping[str, Agent[Any, Any]], runtime: Runtime, limits: ServerLimits) -> None:
        self._agents, self._runtime, self._store, self._limits = agents, runtime, runtime._store, limits
        self._attended: dict[str, tuple[AnySession, set[str]]] = {}  # each with the ids of its runs
        self._tasks: set[asyncio.Task[None]] = set()
        self._admitted: Counter[str] = Counter()  # sessions whose run is still on its way into the store
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._sweeper: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._agents and (self._sweeper is None or self._sweeper.done()):
            # With a context of its own, so that resumed runs see nothing of the request that happened to come first.
            self._sweeper = asyncio.create_task(self._sweep_for_ever(), context=contextvars.Context())

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper])
        await self._runtime.close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def open(self, info: SessionInfo) -> AnySession:
        """With its agent, if that is served here."""
        if agent := self._agents.get(info.agent):
            return await self._runtime.session(agent, info.id, metadata=info.metadata)
        return await self._runtime.open(info.id)

    @contextmanager
    def admitting(self, session_id: str) -> Iterator[None]:
        """Holds a place among `max_runs`. A paused session takes none, even with prompts waiting in it."""
        if len(self._attended) + len(self._admitted) >= self._limits.max_runs:
            working = {id for id, (session, _) in self._attended.items() if session.status != "paused"}
            if session_id not in (working := working | self._admitted.keys()) and len(working) >= self._limits.max_runs:
                raise over_limit("max_runs", f"{len(working)} sessions are already at work")
        self._admitted[session_id] += 1
        try:
            yield
        finally:
            self._admitted -= Counter([session_id])

    async def send(self, session: AnySession, prompt: AgentInput, key: str | None) -> Run[Any]:
        _require_agent(session)
        async with self._queues.setdefault(session.id, asyncio.Lock()):
            if key is not None and (sent := await self._store.find(session.id, run_key(require_name(key, "A key")))):
                if isinstance(sent[1], RunStarted) and sent[1].message != prompt.to_message():
                    raise SessionError(f"The key {key!r} was used for another prompt; give this one a key of its own")
                return self._attend(session, await session.send(prompt, key=key))
            with self.admitting(session.id):
                await self._require_room(session)
                return self._attend(session, await session.send(prompt, key=key))

    async def steer(self, session: AnySession, message: AgentInput) -> None:
        async with self._queues.setdefault(session.id, asyncio.Lock()):
            await self._require_room(session)
            await session.steer(message)

    async def resume(self, session: AnySession, *, retry: bool = False) -> Run[Any]:
        """What was admitted once, such as a run that waited for approval, is never refused."""
        _require_agent(session)
        return self._attend(session, await session._resume(retry))

    async def carry_on(self, session: AnySession) -> None:
        """Resume the session if there is something to do."""
        if session.agent is not None and await self._has_work(session):
            await self.resume(session)

    async def queued(self, session_id: str) -> list[RunStarted | Steered]:
        inbox = (await self._store.tail(session_id, None)).inbox
        return [item for item in inbox.values() if isinstance(item, RunStarted | Steered)]

    async def _require_room(self, session: AnySession) -> None:
        if (waiting := len(await self.queued(session.id))) >= self._limits.max_queued:
            raise over_limit("max_queued", f"{waiting} messages are already waiting in this session")

    async def _has_work(self, session: AnySession) -> bool:
        inbox = (await self._store.tail(session.id, None)).inbox.values()
        await session.refresh()
        if session.status == "paused":
            return any(not isinstance(item, RunStarted | Steered) for item in inbox)
        return session.status == "running" or any(isinstance(item, RunStarted) for item in inbox)

    def _attend(self, session: AnySession, run: Run[Any]) -> Run[Any]:
        _, runs = self._attended.setdefault(session.id, (session, set()))
        if run.id not in runs:
            runs.add(run.id)
            self._tasks.add(task := asyncio.create_task(self._see_through(session, run, runs)))
            task.add_done_callback(self._tasks.discard)
        return run

    async def _see_through(self, session: AnySession, run: Run[Any], runs: set[str]) -> None:
        try:
            try:
                with suppress(RunError):  # it is in the journal, for whoever asks
                    await run.output()
            finally:
                runs.remove(run.id)
                if not runs:
                    del self._attended[session.id]
            if not runs:  # a decision may have come just as it paused, or a prompt from another process
                await self.carry_on(session)
        except SessionError:
            pass  # it was deleted, or the server is stopping
        except Exception as error:
            _logger.warning("Session %r is held up, and will be tried again: %s", session.id, describe(error))

    async def _sweep_for_ever(self) -> None:
        """At the start, resume all that is unfinished. After that, what another process seems to have left behind."""
        quiet_for = 0.0
        while True:
            try:
                await self._sweep(quiet_for)
            except Exception as error:
                _logger.warning("Unfinished runs cannot be listed: %s", describe(error))
            await asyncio.sleep(quiet_for := SWEEP_SECONDS)

    async def _sweep(self, quiet_for: float) -> None:
        for name in self._agents:
            async for info in Listing(self._runtime, Query(agent=name, unfinished=True)):
                if info.id in self._attended or (quiet_for and now_ms() - info.updated_ms < quiet_for * 1000):
                    continue
                try:
                    await self.carry_on(await self.open(info))
                except Exception as error:  # one damaged session must not hold up the rest
                    _logger.warning("Session %r cannot be resumed: %s", info.id, describe(error))


def _require_agent(session: AnySession) -> None:
    if session.agent is None:
        message = "This session's agent is not served here. Start the server with it: perdure serve --agent MODULE:NAME"
        raise Refusal(409, "agent_not_served", message, session.id)
