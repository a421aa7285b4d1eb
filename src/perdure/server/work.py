"""Admitting runs, and seeing them through when no client is there to wait for them."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from perdure.engine.core.scope import Caller, Program, Runnable
from perdure.engine.flows.program import WorkflowProgram
from perdure.engine.sessions import requests
from perdure.engine.sessions.host import Handle
from perdure.journal.entries import Client, RunResumed, RunStarted, Steered, run_key, steer_key
from perdure.journal.transcript import parse_arguments
from perdure.ports.store import SessionInfo
from perdure.run import Run, resume
from perdure.runtime import Runtime
from perdure.scheduling.schedule import Schedule, checked_schedules
from perdure.scheduling.worker import programs_by_name
from perdure.server.body import require_few_values
from perdure.server.errors import Refusal, over_limit
from perdure.server.limits import ServerLimits, requester, require_place
from perdure.session import Session
from perdure.types.errors import SessionError, StoreError, describe
from perdure.types.input import AgentInput
from perdure.types.jsonable import with_defaults
from perdure.types.output import RunError
from perdure.types.text import new_id, require_name

_RECONNECT_SECONDS = 5
AnySession = Session[Any, Any]
_logger = logging.getLogger("perdure.server")


class Work:
    def __init__(
        self,
        agents: Sequence[Runnable[Any, Any]],
        runtime: Runtime,
        limits: ServerLimits,
        schedules: Sequence[Schedule],
    ) -> None:
        self.schedules = checked_schedules(schedules)
        self._programs = programs_by_name([*agents, *(one.agent for one in self.schedules)], "a server")
        self._agents = {name: agent for agent in agents for name in (agent.name, *agent.internal.aliases)}
        self._runtime, self._store, self._limits = runtime, runtime.internal.store, limits
        self._attended: dict[str, tuple[AnySession, set[str]]] = {}  # each with the ids of its runs
        self._tasks: set[asyncio.Task[None]] = set()
        self._admitted: Counter[str] = Counter()  # sessions whose run is still on its way into the store
        self._senders: dict[str, str | None] = {}  # for each of those, the caller in whose share it counts
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._worker: asyncio.Task[None] | None = None

    def start(self) -> None:
        """A server is a worker too. Where Temporal has workers for it, it only keeps its schedules."""
        if self._programs and self._worker is None:
            # With a context of its own, so that resumed runs see nothing of the request that happened to come first.
            self._worker = asyncio.create_task(self._work(), context=contextvars.Context())

    async def _work(self) -> None:
        if (host := self._runtime.internal.here()).workers.run_everything:
            await asyncio.gather(*(one.internal.keep(host.services) for one in self.schedules))
            return None
        worker = self._runtime.worker(*self._agents.values(), schedules=self.schedules, max_runs=self._limits.max_runs)
        while True:
            try:
                return await worker.run()
            except StoreError as error:
                _logger.warning("Unfinished runs cannot be taken up yet: %s", error)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def close(self) -> None:
        worker, self._worker = self._worker, None
        await self._runtime.close()
        if worker is not None:
            worker.cancel()
            await asyncio.wait([worker])
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def open(self, info: SessionInfo) -> AnySession:
        """With the agent that its new prompts go to, if that is served here."""
        if agent := self._agents.get(info.agent):
            return await self._runtime.session(agent, info.id, metadata=info.metadata)
        return await self._runtime.open(info.id)

    @contextmanager
    def admitting(self, session_id: str) -> Iterator[None]:
        """Holds a place among `max_runs`. A paused session takes none, even with prompts waiting in it."""
        if 2 * (len(self._attended) + len(self._admitted)) >= self._limits.max_runs:  # below that, nobody is refused
            working = {id for id, (session, _) in self._attended.items() if session.status not in ("paused", "waiting")}
            if session_id not in (working := working | self._admitted.keys()):
                held = Counter(self._senders[id] for id in working)
                require_place("max_runs", self._limits.max_runs, held, "sessions at work")
        self._admitted[session_id] += 1
        self._senders[session_id] = requester.get().name
        try:
            yield
        finally:
            self._admitted -= Counter([session_id])
            self._forget_sender(session_id)

    def _forget_sender(self, session_id: str) -> None:
        if session_id not in self._admitted and session_id not in self._attended:
            del self._senders[session_id]

    def lock(self, name: str) -> asyncio.Lock:
        return self._queues.setdefault(name, asyncio.Lock())

    def check(self, program: Program, prompt: AgentInput) -> None:
        """Refuse what `send` would, before there is a session."""
        self._require_few_values(program, prompt)
        program.prompt(prompt)

    def _require_few_values(self, program: Program, prompt: AgentInput) -> None:
        if program.kind == "workflow" and prompt.kind == "Text":
            require_few_values([prompt.value], self._limits)

    async def send(
        self, session: AnySession, prompt: AgentInput, key: str | None, client: Client | None = None
    ) -> Run[Any]:
        if session.agent is None:
            raise _not_served(session, session.info.agent)
        self._require_few_values(session.internal.bound.program, prompt)
        if client is not None:
            handle = session.internal
            session = Session(Handle(handle.hosts, handle.owner, replace(handle.bound, client=client)), session.agent)
        async with self.lock(session.id):
            if key is not None and (sent := await self._store.find(session.id, run_key(require_name(key, "A key")))):
                if isinstance(sent[1], RunStarted) and not _is_same(session.internal.bound.program, prompt, sent[1]):
                    raise SessionError(f"The key {key!r} was used for another prompt; give this one a key of its own")
                return self._attend(session, await session.send(prompt, key=key))
            with self.admitting(session.id):
                await self._require_room(session, RunStarted)
                return self._attend(session, await session.send(prompt, key=key))

    async def steer(self, session: AnySession, message: AgentInput, key: str | None = None) -> None:
        async with self.lock(session.id):
            if key is not None and (sent := await self._store.find(session.id, steer_key(require_name(key, "A key")))):
                if isinstance(sent[1], Steered) and sent[1].message != message.to_message():
                    raise SessionError(f"The key {key!r} was used for another message; give this one a key of its own")
                return
            await self._require_room(session, RunStarted, Steered)
            await session.steer(message, key=key)

    async def resume(self, session: AnySession, *, retry: bool = False) -> Run[Any]:
        """With the agent that the run names. What was admitted once, such as a paused run, is never refused."""
        owner = await session.internal.here()
        run_id, name, _ = await requests.run_to_resume(owner)
        if (program := self._programs.get(name)) is None:
            raise _not_served(session, name)
        return self._attend(session, await resume(self._runtime.internal, owner, run_id, Caller(program), retry=retry))

    async def retry(self, session: AnySession) -> None:
        """Resume it, even if it has failed. One whose agent is not served here is left to a worker that has it."""
        owner = await session.internal.here()
        run_id, name, is_workflow = await requests.run_to_resume(owner)
        if is_workflow is None and session.status == "failed":
            raise SessionError("A guard denied the last prompt, so it is not tried again; send another")
        if name in self._programs or name not in await self._store.offered():
            with self.admitting(session.id):
                await self.resume(session, retry=True)
        elif (run := owner.log.state.run) and run.id == run_id and run.can_retry and run.cause != "cancellation":
            again = RunResumed(run_id, name, at=owner.log.clock.now_ms())
            await requests.post(owner, f"retry:{new_id()}", again)

    async def carry_on(self, session: AnySession) -> None:
        """Resume the session now if it is due, so that the answer to the request shows that."""
        log = (await session.internal.here()).log
        await log.catch_up()
        if (due := log.due) and due.has_come(log.clock.now_ms()) and due.program in self._programs:
            await self.resume(session)

    async def approve(self, session: AnySession, call_id: str, arguments: dict[str, Any] | None, by: str) -> None:
        """Changed arguments are checked by the run's own agent, which need not be the session's."""
        run = session.internal.owner.log.state.run
        agent = self._agents.get(run.agent) if run and arguments is not None else None
        deciding = await self._runtime.session(agent, session.id) if agent and not session.info.parent else session
        await deciding.approve(call_id, arguments=arguments, by=by)

    async def queued(self, session_id: str) -> list[RunStarted | Steered]:
        inbox = (await self._store.tail(session_id, None)).inbox
        return [item for item in inbox.values() if isinstance(item, RunStarted | Steered)]

    async def _require_room(self, session: AnySession, *kinds: type) -> None:
        """Steering takes no room from prompts, since only a prompt can drain it in an idle session."""
        if (waiting := sum(type(one) in kinds for one in await self.queued(session.id))) >= self._limits.max_queued:
            raise over_limit("max_queued", f"{waiting} messages are already waiting in this session")

    def _attend(self, session: AnySession, run: Run[Any]) -> Run[Any]:
        _, runs = self._attended.setdefault(session.id, (session, set()))
        self._senders.setdefault(session.id, requester.get().name)
        if run.id not in runs:
            runs.add(run.id)
            self._tasks.add(task := asyncio.create_task(self._see_through(session, run, runs)))
            task.add_done_callback(self._tasks.discard)
        return run

    async def _see_through(self, session: AnySession, run: Run[Any], runs: set[str]) -> None:
        try:
            await run.output()
        except (RunError, SessionError):
            pass  # it is in the journal for whoever asks, or was deleted, or the server is stopping
        except Exception as error:
            _logger.warning("Session %r is held up, and will be tried again: %s", session.id, describe(error))
        finally:
            runs.remove(run.id)
            if not runs:
                del self._attended[session.id]
                self._forget_sender(session.id)


def _is_same(program: Program, prompt: AgentInput, sent: RunStarted) -> bool:
    """A workflow's arguments are stored with their defaults, and one that is made afresh may differ each time."""
    message = program.prompt(prompt)
    if message == sent.message or not (sent.is_workflow and isinstance(program, WorkflowProgram)):
        return message == sent.message
    given, stored = prompt.value, parse_arguments(sent.message.text)
    parameters = program.parameters.get("properties", {})
    fixed = {name: one["default"] for name, one in parameters.items() if "default" in one}
    return bool(with_defaults(fixed | (parse_arguments(given) if isinstance(given, str) else given), stored) == stored)


def _not_served(session: AnySession, name: str) -> Refusal:
    message = f"The agent {name!r} is not served here. Start the server with it: perdure serve --agent MODULE:NAME"
    return Refusal(409, "agent_not_served", message, session.id)
