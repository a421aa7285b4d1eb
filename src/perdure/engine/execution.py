"""One stretch of a run in one process: what the loop needs around it, and the ways in which it can be stopped."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from contextvars import ContextVar
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Literal

from perdure.context import AgentContext
from perdure.context.signal import Signal
from perdure.engine import inbox, tracing
from perdure.engine.budget import Clock, budgets_of, find_sub_agents
from perdure.engine.closing import abandon_run
from perdure.engine.compaction import compact
from perdure.engine.definition import Binding
from perdure.engine.loop import run_loop
from perdure.engine.paging import ReadResult
from perdure.engine.setup import Setup, list_tools
from perdure.engine.values import stage_values
from perdure.journal.entries import Cause, InstructionsChanged, RunEnded
from perdure.journal.transcript import RunState
from perdure.tools.threads import call_user
from perdure.types.errors import AgentError, ConfigError, LimitError, SessionError, StoreError, describe
from perdure.types.text import clean

if TYPE_CHECKING:
    from perdure.engine.driver import Driver

current: ContextVar[Execution | None] = ContextVar("perdure_execution", default=None)


class _Resources(AsyncExitStack):
    """A `deps` factory sees what ends a run, but cannot swallow it."""

    async def __aexit__(self, *details: Any) -> Literal[False]:
        await super().__aexit__(*details)
        return False


class Execution:
    def __init__(self, driver: Driver, binding: Binding, run_id: str) -> None:
        self.driver, self.log, self.live = driver, driver.log, driver.live
        self.state = driver.log.state
        self.agent, self.approve = binding.agent, binding.approve
        self.run_id = run_id
        self.parent = driver.parent
        self.children = driver.children
        self.undecided: set[str] = set()  # calls that `approve` has left to someone else
        base = driver.live.context
        is_callers_choice = base._is_configured and self.parent is None
        self.ctx: AgentContext[Any] = base._derive(
            execution_id=run_id if driver.live.owns_context else base.execution_id,
            deps=base.deps if binding.deps is None else binding.deps,
            _config=base.config if is_callers_choice else self.agent.context_config or base.config,
            _signal=Signal(base._signal if run_id else None),  # stays set, for a thread that is left behind
        )
        self.cause: Cause | None = None  # of an interrupt
        self.budgets: list[Execution] = budgets_of(self)
        self.clock = Clock(self)
        self.tracer: tracing.Tracer = tracing.OFF
        self.is_stopping = False
        self.cancel_calls: Callable[[], None] | None = None  # set while calls are under way
        self.limit_reached: LimitError | None = None
        self._task: asyncio.Task[Any] | None = None  # set while it may be cancelled
        self._loop = asyncio.get_running_loop()
        self._setup: Setup | None = None
        self._setup_has_cuts = False
        self._is_outermost = False

    @property
    def run_state(self) -> RunState:
        assert self.state.run is not None
        return self.state.run

    @property
    def setup(self) -> Setup:
        if self._setup is None or self._setup_has_cuts != self.state.has_cuts:
            self._setup_has_cuts = self.state.has_cuts
            paging = [ReadResult(self)] if self.state.has_cuts else []
            self._setup = Setup(self.agent, self.state, self.driver.workbench, paging)
        return self._setup

    def forget_setup(self) -> None:
        self._setup = None

    @property
    def must_hand_over(self) -> bool:
        return self.driver.host.is_closing

    async def run(self) -> None:
        self._is_outermost = current.get() is None  # one that a tool starts must not wait for its caller's slot
        current.set(self)
        signal, log = self.ctx._signal, self.log
        self._task = task = asyncio.current_task()
        signal.listen(self._on_signal)
        try:
            await self.commit()
            async with _Resources() as resources:
                await self._prepare(resources)
                ending = await run_loop(self)
                self.tracer.ends_with(ending)
        except asyncio.CancelledError:
            assert task is not None
            if self.driver.is_cancelled or (not self.is_stopping and (task.cancelling() or log.is_broken)):
                signal.set_alone()
                raise  # like a crash, this leaves the run to be resumed
            task.uncancel()
            if self.is_stopping:
                ending = self._failure(self.limit_reached) if self.limit_reached else None
            else:
                ending = self._failure(
                    AgentError("A hook or callback raised CancelledError, though nothing had stopped")
                )
        except Exception as error:
            if log.is_broken or self._only_suspends(error):
                if not log.is_broken:
                    await log.flush()
                signal.set_alone()
                raise
            ending = self._failure(error)
        finally:
            self._task = None
            self.clock.stop()
            signal.forget(self._on_signal)
            signal.detach()
        stage_values(self)
        if ending is not None:
            log.stage(ending)
        elif self.is_stopping:
            await abandon_run(log, self.run_id, self.cause)
        await log.flush()

    async def _prepare(self, resources: AsyncExitStack) -> None:
        host, agent = self.driver.host, self.agent
        self.tracer = resources.enter_context(tracing.tracer_for(self))
        if host.slots is not None and self._is_outermost:
            await resources.enter_async_context(host.slots)
        self.clock.start()
        if host.deps is not None and self.ctx.deps is None and self.parent is None:
            session = (self.driver.caller or self.driver).info
            deps = host.deps(session.id, copy.deepcopy(session.metadata))
            if isawaitable(deps):
                deps = await deps
            elif isinstance(deps, AbstractAsyncContextManager):
                deps = await resources.enter_async_context(deps)
            elif isinstance(deps, AbstractContextManager):
                deps = resources.enter_context(deps)
            self.ctx.deps = deps
        if self.parent is None:
            await find_sub_agents(self.driver)
        self.driver.workbench.listed = await list_tools(agent)
        if self.run_id and (isinstance(agent.instructions, str) or not self.run_state.turns):
            text = agent.instructions
            if not isinstance(text, str) and not isinstance(text := await call_user(text, self.ctx), str):
                raise ConfigError(f"The instructions function must return a string, not {type(text).__name__}")
            if (text := clean(text)) != self.state.instructions:
                self.log.stage(InstructionsChanged(text))

    def _only_suspends(self, error: Exception) -> bool:
        """The store's trouble, or the runtime's closing, is not the run's failure: the next owner carries it on."""
        return isinstance(error, StoreError) or (isinstance(error, SessionError) and self.driver.host.is_closing)

    def _failure(self, error: Exception) -> RunEnded:
        tracing.log_failure(self.driver.id, self.run_id, error)
        if ticket := self.driver.runs.get(self.run_id):
            ticket.cause = error
        limit = error.limit if isinstance(error, LimitError) else None
        return RunEnded(self.run_id, "failed", clean(describe(error)), limit)

    def interrupt(self, cause: Cause | None = None) -> None:
        if not self.ctx.is_interrupted():
            self.cause = cause
            self.ctx._signal.set_alone()

    def stop_at_limit(self, error: LimitError) -> None:
        if not self.ctx.is_interrupted():
            self.limit_reached = error
            self.interrupt()

    def _on_signal(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self._task is not None and not self.is_stopping:
            self.is_stopping = True
            if not self.log.is_writing:  # a write is never cut short: whoever awaits it stops afterwards
                self._task.cancel()
            elif self.cancel_calls is not None:
                self.cancel_calls()

    def _stop_if_asked(self) -> None:
        if self._task is not None and (self.is_stopping or self.ctx.is_interrupted()):
            self.is_stopping = True
            raise asyncio.CancelledError

    async def look_for_interrupt(self) -> None:
        with suppress(AgentError):  # the next write will meet the same error
            if request := inbox.interrupt_for((await self.log.store.tail(self.driver.id, None)).inbox, self.run_id):
                self.interrupt(request.cause)

    async def commit(self) -> None:
        """Store what is staged. It does not return if an interrupt was stored first, so no call runs after one."""
        await self.log.flush()
        if self.log.inbox_has_changed and not self.is_stopping:
            await self.look_for_interrupt()
        self._stop_if_asked()

    async def take_inbox(self) -> bool:
        """Store what is staged and take in what has arrived. Says whether the transcript has changed by that."""
        has_changed = await self.driver.take_inbox()
        if self.log.inbox and (request := inbox.interrupt_for(self.log.inbox, self.run_id)):
            self.interrupt(request.cause)
        self._stop_if_asked()
        if has_changed:
            self.forget_setup()
        if self.driver.compaction is not None:
            await self._compact_now()
            return True
        return has_changed

    async def compact_on_request(self) -> None:
        """For a session in which nothing is running."""
        ticket, self._task = self.driver.compaction, asyncio.current_task()
        assert ticket is not None and self._task is not None
        self.ctx._signal.listen(self._on_signal)
        try:
            async with _Resources() as resources:
                await self._prepare(resources)
                await self._compact_now()
        except asyncio.CancelledError:
            if not self.is_stopping or self.driver.is_cancelled:
                raise
            self.driver.finish(ticket, SessionError("The compaction was interrupted"))
        finally:
            self._task = None

    async def _compact_now(self) -> None:
        ticket = self.driver.compaction
        assert ticket is not None
        try:
            await compact(self, on_request=True)
            await self.commit()
        except Exception as error:
            self.driver.finish(ticket, error)
            if self.log.is_broken:
                raise
        self.driver.finish(ticket)
