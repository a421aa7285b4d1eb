"""`Session`: one conversation, with its journal, its inbox and at most one active run."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, overload

from msgspec.structs import replace
from typing_extensions import TypeVar

from perdure.context import AgentContext
from perdure.editing import Draft
from perdure.engine import inbox, reading, requests
from perdure.engine.closing import fork_entries
from perdure.engine.definition import Binding, Definition
from perdure.engine.driver import Driver
from perdure.engine.setup import Setup
from perdure.journal import entries as e
from perdure.ports.store import SessionInfo
from perdure.run import Output, Run
from perdure.tools.base import Tool
from perdure.tools.function import as_tool
from perdure.types.collections import refuse_change
from perdure.types.conversation import ConversationState, Projection
from perdure.types.errors import ConfigError, SessionError
from perdure.types.event import AgentEvent
from perdure.types.input import AgentInput
from perdure.types.lifecycle import AgentState
from perdure.types.runtime_state import RuntimeState, Snapshot
from perdure.types.settings import AgentConfig, require_number
from perdure.types.text import clean, require_name
from perdure.types.wire import json_object
from perdure.views import ConversationView, RuntimeView

if TYPE_CHECKING:
    from perdure.runtime import Runtime

Deps = TypeVar("Deps", default=Any)
R = TypeVar("R")
_drafts: ContextVar[dict[Driver, Draft] | None] = ContextVar("perdure_drafts", default=None)


class Session(Generic[Output, Deps]):
    """Get one from `Runtime.session`. Its properties are what this process last saw, and any thread may read them."""

    def __init__(self, runtime: Runtime, driver: Driver, binding: Binding | None) -> None:
        self.id = driver.id
        self._runtime = runtime
        self._driver = driver
        self._binding = binding

    @property
    def agent(self) -> Definition | None:
        return self._binding.agent if self._binding else None

    @property
    def status(self) -> e.SessionStatus:
        with self._driver.log.lock:
            return self._driver.log.state.status

    @property
    def state(self) -> AgentState:
        return self._driver.live.state

    @property
    def info(self) -> SessionInfo:
        """The session as a list would show it."""
        with self._driver.log.lock:
            state = self._driver.log.state
            now = {"status": state.status, "entries": state.head, "total_tokens": state.counters.total_tokens}
        return replace(self._driver.info, metadata=self.metadata, **now)

    @property
    def metadata(self) -> dict[str, Any]:
        return copy.deepcopy(self._driver.info.metadata)

    @property
    def context(self) -> AgentContext[Deps]:
        """Its values and its event bus."""
        return self._driver.live.context

    @property
    def conversation(self) -> ConversationState:
        return ConversationView(self)

    @property
    def runtime_state(self) -> RuntimeState:
        return RuntimeView(self)

    @property
    def config(self) -> AgentConfig | None:
        """The model and thinking level in force. None in a session opened without an agent."""
        if self.agent is None:
            return None
        if (draft := self._draft) is not None:
            return draft.config
        with self._driver.log.lock:
            return self._driver.workbench.config(self.agent, self._driver.log.state.overrides)

    @config.setter
    def config(self, config: AgentConfig) -> None:
        (self._draft or refuse_change()).config = config

    @property
    def pending(self) -> list[e.PendingCall]:
        """The calls that wait for a decision, those of sub-agents included."""
        with self._driver.log.lock:
            return [copy.deepcopy(one) for one in self._driver.log.state.pending if one.id not in self._driver.decided]

    @property
    def projection(self) -> Projection:
        """How large a request made now would be."""
        with self._driver.log.lock:
            state = self._driver.log.state
            return Setup(self._bound.agent, state, self._driver.workbench).projection(state)

    def snapshot(self) -> Snapshot:
        """One consistent, immutable picture."""
        with self._driver.log.lock:
            return Snapshot.of(self.state, self.config, self.runtime_state, self.conversation)

    async def refresh(self) -> None:
        """Take in what other processes have written."""
        await self._runtime._host().open((await self._here()).id)

    async def send(self, input: object, *, key: str | None = None) -> Run[Output]:
        """Queue a prompt. It is stored when this returns. The same key gives the same run."""
        driver, message = await self._here(), AgentInput.of(input).to_message()
        ticket = requests.expect_run(driver, requests.run_id_for(key), self._bound)
        feed = ticket.feed(driver.live.context._bus)
        return Run(self, driver, ticket, feed if await requests.send(driver, ticket, message) else None)

    async def resume(self) -> Run[Output]:
        """Carry on a paused, crashed or queued run, or retry a failed one. Otherwise give the last run."""
        return await self._resume(retry=True)

    async def _resume(self, retry: bool) -> Run[Output]:
        """Without `retry`, a run that has failed since the caller last looked stays failed."""
        driver, binding = await self._here(), self._bound
        prompt = inbox.next_prompt(await driver.log.catch_up())
        run = driver.log.state.run
        if prompt and not (run and run.is_active):
            run_id, run = prompt.run_id, None
        elif run:
            run_id = run.id
        else:
            raise SessionError(f"Session {self.id!r} has no run to resume; send it a prompt")
        ticket = requests.expect_run(driver, run_id, binding)
        feed = None if ticket.is_flowing else ticket.feed(driver.live.context._bus)
        if run is None or run.is_active or ticket.is_posted or driver.log.state.head > driver.log.stored:
            requests.carry_on(driver, ticket)
        elif retry and run.can_retry and run.cause != "cancellation":
            await requests.try_again(driver, ticket)
        else:
            driver.finish(ticket)
            feed = None
        return Run(self, driver, ticket, feed)

    async def steer(self, input: object) -> None:
        """Add a message, which the model reads at the next turn boundary: in this run, or else in the next."""
        steering = e.Steered(AgentInput.of(input).to_message())
        await requests.post(await self._here(), f"steer:{requests.new_id()}", steering)

    async def interrupt(self) -> None:
        """Abandon the active run, keeping its text and results so far. Queued prompts are still served."""
        driver = await self._here()
        await asyncio.gather(*map(requests.interrupt, (driver, *driver.steps)), requests.interrupt_other_steps(driver))

    async def withdraw(self, run_id: str) -> bool:
        """Take back a queued prompt by its key or its run's id, and say whether it was still queued."""
        return await requests.withdraw(await self._here(), require_name(run_id, "A run's id"))

    async def approve(self, call_id: str, *, arguments: dict[str, Any] | None = None, by: str = "") -> None:
        """Let a pending call run, perhaps with other arguments, once the session is resumed."""
        changed = None if arguments is None else json_object(arguments, "arguments")
        await requests.decide(await self._here(), e.ApprovalDecided(call_id, True, _text(by, "by"), "", changed))

    async def deny(self, call_id: str, reason: str = "", *, by: str = "") -> None:
        """Refuse a pending call. The model is told the reason."""
        decision = e.ApprovalDecided(call_id, False, _text(by, "by"), _text(reason, "reason"))
        await requests.decide(await self._here(), decision)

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
        from perdure.engine.step import call_step

        key = require_name(key, "A key")
        return await call_step(await self._here(), self._binding, as_tool(tool), arguments or {}, key)

    @asynccontextmanager
    async def edit(self) -> AsyncIterator[Draft]:
        """Change the messages, prompt, tools, limit, model or thinking level, all at once, at a turn boundary."""
        if self._draft is not None:
            yield self._draft
            return
        driver = await self._here()
        await driver.log.catch_up()
        here = Session[Output, Deps](self._runtime, driver, self._binding)
        draft = Draft(driver, here.conversation, here.runtime_state, here.config)
        drafts = {**(_drafts.get() or {}), self._driver: draft}
        token = _drafts.set(drafts)
        try:
            yield draft
        finally:
            drafts.clear()  # for tasks that were started inside the block
            _drafts.reset(token)
        if entry := draft._settle(driver, self.agent):
            self._runtime._share_objects(driver)
            await requests.edit(driver, entry)

    async def compact(self) -> None:
        """Compact now, or at the next turn boundary of a run."""
        driver = await self._here()
        driver.binding = driver.binding or self._bound
        await requests.compact(driver)

    async def events(self, after: int = 0, *, follow: bool = False) -> AsyncGenerator[AgentEvent, None]:
        """The stored events with a `seq` above `after`. With `follow`, all later events too, live ones included."""
        require_number("after", after, inclusive=True)
        driver = await self._here()
        await driver.log.catch_up()
        events = reading.follow(driver, after) if follow else reading.stored_events(driver, after, driver.log.stored)
        async with aclosing(events):
            async for event in events:
                yield event

    async def cost(self) -> float | None:
        """Dollars so far, sub-agents and summaries included. None if some price is not known."""
        from perdure.types.pricing import cost_of

        return cost_of([usage async for event in self.events() for usage in e.usage_of(event.data)])

    async def fork(self, turn: int | None = None, *, id: str | None = None) -> Session[Output, Deps]:
        """A new session with this one's history, up to its `turn`th model reply and that reply's results."""
        driver = await self._here()
        await self.refresh()
        entries = await fork_entries(driver.host.store, self.id, driver.log.stored, turn)
        forked = await self._runtime._create(id, driver.info.agent, self.metadata, entries)
        forked.binding = self._binding
        forked.workbench.models, forked.workbench.tools = dict(driver.workbench.models), dict(driver.workbench.tools)
        self._runtime._share_objects(forked)
        return Session(self._runtime, forked, self._binding)

    async def export(self) -> str:
        """The session, its sub-agents, its steps and its media as JSON Lines, for `Runtime.import_session`."""
        from perdure.engine.transfer import export

        return await export((await self._here()).host.store, self.id)

    async def set_metadata(self, metadata: dict[str, Any]) -> None:
        driver, metadata = await self._here(), json_object(metadata, "metadata")
        await driver.host.store.set_metadata(self.id, metadata)
        driver.info = replace(driver.info, metadata=metadata)

    @property
    def _bound(self) -> Binding:
        if self._binding is None:
            raise ConfigError(f"Session {self.id!r} was opened without an agent; use runtime.session(agent, id)")
        return self._binding

    @property
    def _draft(self) -> Draft | None:
        return drafts.get(self._driver) if (drafts := _drafts.get()) else None

    async def _here(self) -> Driver:
        """The driver for the running event loop, which need not be the one that opened the session."""
        home = self._driver
        if (host := self._runtime._host()) is home.host:
            return home
        driver = await host.open(self.id)
        driver.binding = driver.binding or self._binding
        self._runtime._share_objects(driver)
        if not home.host.is_alive:
            driver.workbench, self._driver = home.workbench, driver
        return driver

    def __repr__(self) -> str:
        return f"<Session {self.id!r}: {self.status}>"


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be a string, not {type(value).__name__}")
    return clean(value)
