"""`Session`: one conversation, with its journal, its inbox and at most one active run."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, Generic, TypeVar, overload

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.editing import Draft, draft_of, editing
from perdure.engine.agents.config import TurnConfig, cache_of, edits_of
from perdure.engine.core.scope import Caller, Deps, Output, Runnable
from perdure.engine.sessions import background, decisions, reading, requests
from perdure.engine.sessions.host import Handle, new_session
from perdure.engine.sessions.settling import settle
from perdure.journal import entries as e
from perdure.journal.background import BackgroundTask
from perdure.keyed_calls import call_once, interrupt_calls
from perdure.ports.model_settings import AgentConfig
from perdure.ports.store import SessionInfo
from perdure.run import Run, resume
from perdure.runtime_state import RuntimeState, Snapshot
from perdure.tools.base import Tool
from perdure.tools.stored import to_stored
from perdure.types.collections import refuse_change
from perdure.types.conversation import ConversationState, Projection
from perdure.types.errors import ConfigError, SessionError
from perdure.types.event import AgentEvent
from perdure.types.input import AgentInput
from perdure.types.lifecycle import AgentState
from perdure.types.metadata import checked_metadata
from perdure.types.output import AgentOutput
from perdure.types.settings import require_number
from perdure.types.text import clean, id_or_new, new_id, require_name
from perdure.types.wire import json_object
from perdure.views import ConversationView, RuntimeView, definition_of

R = TypeVar("R")


class Session(Generic[Output, Deps]):
    """Get one from `Runtime.session`. Its properties are what this process last saw, and any thread may read them."""

    def __init__(self, handle: Handle, agent: Runnable[Output, Deps] | None) -> None:
        self.id = handle.owner.id
        self.internal = handle
        self._agent = agent

    @property
    def agent(self) -> Any:
        """The agent or workflow with which it was opened, or None."""
        return self._agent

    @property
    def status(self) -> e.SessionStatus:
        with self.internal.owner.log.lock:
            return self.internal.owner.log.state.status

    @property
    def state(self) -> AgentState:
        return self.internal.owner.live.state

    @property
    def info(self) -> SessionInfo:
        """The session as a list would show it."""
        with self.internal.owner.log.lock:
            state = self.internal.owner.log.state
            now = {"status": state.status, "entries": state.head, "total_tokens": state.counters.total_tokens}
        return replace(self.internal.owner.info, metadata=self.metadata, **now)

    @property
    def metadata(self) -> dict[str, Any]:
        return copy.deepcopy(self.internal.owner.info.metadata)

    @property
    def context(self) -> AgentContext[Deps]:
        """Its values and its event bus."""
        caller = self.internal.caller
        return (caller and caller.context) or self.internal.owner.live.context

    @property
    def conversation(self) -> ConversationState:
        return ConversationView(self.internal)

    @property
    def runtime_state(self) -> RuntimeState:
        return RuntimeView(self.internal)

    @property
    def config(self) -> AgentConfig | None:
        """The model and thinking level in force. None in a session opened without an agent."""
        owner = self.internal.owner
        if (definition := definition_of(self.internal)) is None:
            return None
        if (draft := draft_of(owner)) is not None:
            return draft.config
        with owner.log.lock:
            return edits_of(owner.services.edits, self.id).config(definition.settings, owner.log.state.overrides)

    @config.setter
    def config(self, config: AgentConfig) -> None:
        (draft_of(self.internal.owner) or refuse_change()).config = config

    @property
    def pending(self) -> list[e.PendingCall]:
        """The calls that wait for a decision, those of sub-agents, workflows and background calls included."""
        with self.internal.owner.log.lock:
            return copy.deepcopy(decisions.pending(self.internal.owner))

    @property
    def waits(self) -> list[e.Wait]:
        """The questions, signals and timers that are waited for, in nested workflows and the background too."""
        with self.internal.owner.log.lock:
            return copy.deepcopy(decisions.waits(self.internal.owner))

    @property
    def background(self) -> list[BackgroundTask]:
        """The calls that are going on in the background, oldest first."""
        with self.internal.owner.log.lock:
            return copy.deepcopy(decisions.background_tasks(self.internal.owner))

    @property
    def projection(self) -> Projection:
        """How large a request made now would be."""
        owner, name = self.internal.owner, self.internal.bound.program.name
        if (definition := definition_of(self.internal)) is None:
            raise ConfigError(f"The workflow {name} makes no requests of its own, so it has no projection")
        with owner.log.lock:
            state, edits = owner.log.state, edits_of(owner.services.edits, self.id)
            return TurnConfig(definition, state, cache_of(owner.live), edits).projection(state)

    def snapshot(self) -> Snapshot:
        """One consistent, immutable picture."""
        with self.internal.owner.log.lock:
            return Snapshot.of(self.state, self.config, self.runtime_state, self.conversation)

    async def refresh(self) -> None:
        """Take in what other processes have written."""
        await self.internal.hosts.here().open((await self.internal.here()).id)

    async def send(self, input: object, *, key: str | None = None) -> Run[Output]:
        """Queue a prompt, or a workflow's arguments. It is stored when this returns. The same key is the same run."""
        owner, caller = await self.internal.here(), self.internal.bound
        message, run_id = caller.program.prompt(input), requests.run_id_for(key)
        waiter = requests.expect_run(owner, run_id, caller)
        feed = waiter.feed(owner.live.bus)
        is_new = await requests.send(owner, waiter, message)
        return Run(self.internal.hosts, self.id, run_id, caller, (owner, waiter), feed if is_new else None)

    async def run(self, input: object, *, key: str | None = None) -> AgentOutput[Output]:
        """`send`, and then the run's `output()`."""
        return await (await self.send(input, key=key)).output()

    async def resume(self) -> Run[Output]:
        """Carry on a parked, crashed or queued run, or retry a failed one. Otherwise give the last run.

        A run of another agent is taken over by this one, and its approvals are asked again. Once the run has ended,
        the prompts that were queued behind it for this agent are served too.
        """
        owner = await self.internal.here()
        run = await resume_next(self.internal, takes_over=True)
        owner.callers.serve_queue_after(run.id, self.internal.bound)
        return run

    async def steer(self, input: object, *, key: str | None = None) -> None:
        """Add a message, which the model reads at the next turn boundary: in this run, or else in the next.

        A key counts once.
        """
        steering = e.Steered(AgentInput.of(input).to_message(), key=None if key is None else require_name(key, "A key"))
        owner, caller = await self.internal.here(), self.internal.caller
        run = owner.log.state.run
        is_workflow = caller.program.kind == "workflow" if caller else bool(run and run.is_workflow)
        if is_workflow:
            raise SessionError("A workflow has no model to read a steering message; send it a signal")
        await requests.post(owner, e.steer_key(key or new_id()), steering)

    async def interrupt(self) -> None:
        """Abandon the active run, keeping its text and results so far. Queued prompts are still served.

        It cancels the background calls that this run has started or, if no run is active, all of them.
        """
        owner, host = await self.internal.here(), self.internal.hosts.here()
        had_run, _ = await asyncio.gather(requests.interrupt(owner), interrupt_calls(host, owner))
        if not had_run and owner.log.state.background:
            await background.cancel_tasks(owner)

    async def cancel(self, task_id: str) -> bool:
        """Stop one of the calls in `background`, and say whether it was still going on. This wakes no agent."""
        return await background.cancel_tasks(await self.internal.here(), require_name(task_id, "A task's id"))

    async def withdraw(self, run_id: str) -> bool:
        """Take back a queued prompt by its key or its run's id, and say whether it was still queued."""
        return await requests.withdraw(await self.internal.here(), require_name(run_id, "A run's id"))

    async def approve(self, call_id: str, *, arguments: dict[str, Any] | None = None, by: str = "") -> None:
        """Let a pending call run, perhaps with other arguments, once the run goes on."""
        changed = None if arguments is None else json_object(arguments, "arguments")
        decision, caller = e.ApprovalDecided(call_id, True, _text(by, "by"), "", changed), self.internal.caller
        await decisions.decide(await self.internal.here(), decision, caller.program if caller else None)

    async def deny(self, call_id: str, reason: str = "", *, by: str = "") -> None:
        """Refuse a pending call. The model is told the reason."""
        decision = e.ApprovalDecided(call_id, False, _text(by, "by"), _text(reason, "reason"))
        await decisions.decide(await self.internal.here(), decision, None)

    async def settle(self, call_id: str, *, happened: bool, result: object = None, by: str = "") -> None:
        """Record whether a call with an unknown outcome took effect, and what it returned or what you found."""
        if not isinstance(happened, bool):
            raise ConfigError(f"happened must be True or False, not {happened!r:.60}")
        owner, value = await self.internal.here(), to_stored(result, "A result")
        await settle(self.internal.hosts.here(), owner, call_id, happened, value, _text(by, "by"))

    async def answer(self, wait_id: str, value: object, *, by: str = "") -> None:
        """Answer one of the questions in `waits`. A value that does not fit the question's type is refused."""
        given = e.WaitEnded(wait_id, "answered", to_stored(value, "An answer"), _text(by, "by"))
        await decisions.answer(await self.internal.here(), given)

    async def signal(self, name: str, value: object = None, *, key: str | None = None) -> None:
        """Send a signal, which is kept until a workflow in this session receives it. A key counts once."""
        sent = e.Signalled(
            require_name(name, "A signal's name"), requests.run_id_for(key), to_stored(value, "A signal")
        )
        await decisions.signal(await self.internal.here(), sent)

    @overload
    async def call(
        self, tool: Callable[..., Awaitable[R]], arguments: dict[str, Any] | None = None, *, key: str
    ) -> R: ...
    @overload
    async def call(self, tool: Callable[..., R], arguments: dict[str, Any] | None = None, *, key: str) -> R: ...
    @overload
    async def call(self, tool: Tool, arguments: dict[str, Any] | None = None, *, key: str) -> Any: ...
    async def call(self, tool: Tool | Callable[..., Any], arguments: dict[str, Any] | None = None, *, key: str) -> Any:
        """Run a tool once for this key, with no model, and return its stored result ever after.

        Raises `UnknownOutcomeError` if it started and left no result, and `ToolError` if it failed.
        """
        return await call_once(self.internal, tool, arguments or {}, require_name(key, "A key"))

    @asynccontextmanager
    async def edit(self) -> AsyncIterator[Draft]:
        """Change the messages, prompt, tools, limit, model or thinking level, all at once, at a turn boundary."""
        if (draft := draft_of(self.internal.owner)) is not None:
            yield draft
            return
        owner = await self.internal.here()
        await owner.log.catch_up()
        here = Session(Handle(self.internal.hosts, owner, self.internal.caller), self._agent)
        draft = Draft(owner, here.conversation, here.runtime_state, here.config)
        async with editing(draft, self.internal.owner, owner, definition_of(self.internal)):
            yield draft

    async def compact(self) -> None:
        """Compact now, or at the next turn boundary of a run."""
        await requests.compact(await self.internal.here(), self.internal.bound)

    async def events(self, after: int = 0, *, follow: bool = False) -> AsyncGenerator[AgentEvent, None]:
        """The stored events with a `seq` above `after`. With `follow`, all later events too, live ones included."""
        require_number("after", after, inclusive=True)
        owner = await self.internal.here()
        await owner.log.catch_up()
        events = reading.follow(owner, after) if follow else reading.stored_events(owner, after, owner.log.stored)
        async with aclosing(events):
            async for event in events:
                yield event

    async def cost(self) -> float | None:
        """Dollars so far, sub-agents and summaries included. None if some price is not known."""
        from perdure.types.pricing import cost_of

        return cost_of([usage async for event in self.events() for usage in e.usage_of(event.data)])

    async def fork(self, turn: int | None = None, *, id: str | None = None) -> Session[Output, Deps]:
        """A new session with this one's history, up to its `turn`th model reply and that reply's results."""
        from perdure.engine.sessions.transfer import fork_entries

        owner, hosts = await self.internal.here(), self.internal.hosts
        await self.refresh()
        entries = await fork_entries(owner.log, turn)
        info = SessionInfo(id_or_new(id), owner.info.agent, metadata=self.metadata, forked_from=self.id)
        forked = await hosts.here().add([new_session(info, entries)])
        if edits := owner.services.edits.get(self.id):
            owner.services.edits[forked.id] = edits.copy()
        caller = self.internal.caller
        return Session(
            Handle(hosts, forked, caller and Caller(caller.program, caller.deps, caller.approve)), self._agent
        )

    async def export(self) -> str:
        """The session, its sub-agents, its steps and its media as JSON Lines, for `Runtime.import_session`."""
        from perdure.engine.sessions.transfer import export

        return await export((await self.internal.here()).log.store, self.id)

    async def set_metadata(self, metadata: dict[str, Any]) -> None:
        owner, metadata = await self.internal.here(), checked_metadata(metadata)
        await owner.log.store.set_metadata(self.id, metadata)
        owner.info = replace(owner.info, metadata=metadata)

    def __repr__(self) -> str:
        return f"<Session {self.id!r}: {self.status}>"


async def resume_next(handle: Handle, *, takes_over: bool) -> Run[Any]:
    """Without `takes_over`, another agent's run is only followed."""
    owner, caller = await handle.here(), handle.bound
    run_id, name, is_workflow = await requests.run_to_resume(owner)
    if is_workflow not in (None, caller.program.kind == "workflow"):
        raise ConfigError(
            f"The run in session {owner.id!r} is that of {name!r}, and an agent and a workflow cannot take over "
            "each other's runs. Open the session with that one, or interrupt the run."
        )
    if owner.log.state.background and not owner.is_remote:
        await background.conversation_of(owner).adopt(caller)
    return await resume(handle.hosts, owner, run_id, caller, retry=True, takes_over=takes_over)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be a string, not {type(value).__name__}")
    return clean(value)
