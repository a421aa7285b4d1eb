"""`Program`, which an agent and a workflow both are, and `RunScope`: all that a program is given while it works."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Generic, Literal, Protocol

from msgspec import Struct, field
from typing_extensions import TypeVar

from perdure.context import AgentContext
from perdure.context.bus import wake
from perdure.context.context import derive
from perdure.context.signal import Signal
from perdure.engine.core import approver, inbox, tracing
from perdure.engine.core.limits import Budget, Family, WorkTimer
from perdure.engine.core.live import Live
from perdure.engine.core.log import Log
from perdure.engine.core.services import Services
from perdure.engine.core.values import stage_values
from perdure.hooks import Approver, Hooks
from perdure.journal import entries as e
from perdure.journal.background import origin_of
from perdure.journal.report import Report
from perdure.journal.transcript import RunState
from perdure.ports.store import SessionInfo
from perdure.tools.base import Tool
from perdure.types.errors import AgentError, LimitError
from perdure.types.event import AgentEvent
from perdure.types.lifecycle import AgentState
from perdure.types.messages import Message
from perdure.types.settings import ContextConfig, Limits

Output = TypeVar("Output", default=str)
Deps = TypeVar("Deps", default=Any)
current: ContextVar[RunScope | None] = ContextVar("perdure_scope", default=None)


class Program(Protocol):
    """What a run names, and needs in order to go on."""

    name: str
    aliases: tuple[str, ...] = ()  # earlier names, under which stored runs may know it
    kind: Literal["agent", "workflow", "call"]
    limits: Limits = Limits()
    hooks: Hooks = Hooks()
    context_config: ContextConfig | None = None
    explains_failure: bool = False  # as a tool, its error is all that the model need be told
    has_user_code: bool = True  # other than its tools
    parse_answer: Callable[[str], Any] | None = None  # from JSON to the typed value; None if the answer is text

    def prompt(self, input: object) -> Message:
        """What starts a run with this input. Raises `ConfigError` for one that will not do."""
        ...

    async def advance(self, scope: RunScope) -> e.Ending | None:
        """Work until the run ends or parks, and return the entry that says so. None: it was asked to yield."""
        ...

    async def compact(self, scope: RunScope) -> None:
        """Shorten the conversation of a session in which nothing is running."""
        return

    def find_tool(self, call: e.PendingCall) -> Tool | None:
        """The tool of a pending call, if that can be told without running anything."""
        return None

    def span_attributes(self) -> dict[str, Any]:
        return {}

    @property
    def names(self) -> tuple[str, ...]:
        """Of all whose runs it can carry on."""
        return tuple(self.reached)

    @property
    def reached(self) -> Mapping[str, Program]:
        """It and those to whom its runs may be handed, under each of their names and aliases."""
        return dict.fromkeys((self.name, *self.aliases), self)

    def first_of(self, run: RunState) -> Program:
        """The one that this run was sent to, or else the nearest to it that is known here."""
        agents = self.reached
        return agents.get(run.first_agent, agents[run.agent]) if run.agent in agents else self


class Runnable(Generic[Output, Deps]):
    """An agent or a workflow, as its user has it."""

    name: str
    internal: Program


class Caller(Struct, frozen=True, eq=False):
    """What one caller brings to the runs that it sends or resumes, and to no others."""

    program: Program
    deps: Any = None
    approve: Approver | None = None
    context: AgentContext[Any] | None = None
    seen_values: dict[str, Any] = field(default_factory=dict)  # the session's, when `context` last had them
    nesting: Nesting | None = None
    step_of: str | None = None  # for `session.call`, the session that makes the call
    waits_for_deps: bool = False  # a failure of the `deps` factory leaves the run to be tried later
    client: e.Client | None = None

    @property
    def own_deps(self) -> Any:
        return self.context.deps if self.deps is None and self.context is not None else self.deps

    def lent(self) -> Caller:
        """What it brings to a run that it has not sent."""
        return Caller(self.program, self.own_deps, self.approve)

    def see_values(self, session_values: dict[str, Any]) -> None:
        """Give its context what has changed in the session, and leave what its user has set there since."""
        if self.context is None:
            return
        values, seen = self.context.internal.values, self.seen_values
        values.update({key: value for key, value in session_values.items() if key not in seen or seen[key] != value})
        for key in seen.keys() - session_values.keys():
            values.pop(key, None)
        seen.clear()
        seen.update(session_values)


class Nesting(Struct, frozen=True):
    """How a sub-agent or a nested workflow is tied to the run that calls it."""

    parent: RunScope
    family: Family
    send: Callable[[AgentEvent], None]


class Child(Protocol):
    """The session behind a call."""

    log: Log

    async def run_as_child(self, caller: Caller, message: Message, *, retry: bool) -> Report:
        """Start or carry on its run, until that ends or parks. Cancelling this is as good as a crash."""
        ...


class Stop(Struct, frozen=True):
    """Why a run stops before its end.

    | Reason | The calls under way | The journal |
    |---|---|---|
    | interrupt, limit | are cancelled, and each gets a result | says that the run has ended |
    | abort | are cancelled | is left as it is, as after a crash |
    """

    reason: Literal["interrupt", "limit", "abort"]
    cause: e.Cause | None = None
    error: LimitError | None = None


_ABORT = Stop("abort")


class RunScope:
    """One stretch of one run, in one process, under the session's lease."""

    def __init__(
        self,
        services: Services,
        log: Log,
        live: Live,
        caller: Caller,
        run_id: str,
        open_child: Callable[[SessionInfo], Awaitable[Child]],
    ) -> None:
        self.services, self.log, self.live, self.caller, self.run_id = services, log, live, caller, run_id
        self.state, self.open_child = log.state, open_child
        self.program = caller.program.first_of(log.state.run) if run_id and log.state.run else caller.program
        self.parent = caller.nesting.parent if caller.nesting else None
        self.root: RunScope = self.parent.root if self.parent else self
        base = caller.context or live.context
        is_callers_choice = base.internal.is_configured and self.parent is None
        self.signal = Signal(base.internal.signal if run_id else None)  # stays set, for a thread that is left behind
        self.ctx: AgentContext[Any] = derive(
            base,
            signal=self.signal,
            bus=base.internal.bus if self.parent else live.bus,
            config=base.config if is_callers_choice else self.program.context_config or base.config,
            json_only=services.is_stored,
        )
        self.ctx.session_id = base.session_id or log.session_id
        self.ctx.execution_id = base.execution_id if caller.context else run_id
        self.ctx.deps = base.deps if caller.deps is None else caller.deps
        family = caller.nesting.family if caller.nesting else Family(log)
        self.budget: Budget = Budget(self.program.limits, family, self.parent.budget if self.parent else None)
        self.timer = WorkTimer(lambda error: self.request_stop(Stop("limit", error=error)))
        self.tracer: tracing.Tracer = tracing.OFF
        self.asked: set[str] = set()  # pending calls that have been put to `approve`
        self.compaction: asyncio.Future[None] | None = None  # a request to compact at the next turn boundary
        self.cancel_calls: Callable[[], None] | None = None  # set while calls are under way
        self.after_write: Callable[[], None] | None = None
        self.tend_background: Callable[[], Awaitable[bool]] | None = None
        self.is_slice_over = False
        self.timeouts = 0  # runs in its family under a `timeout_ms`, which a new stretch would start again
        self._stop: Stop | None = None
        self._task: asyncio.Task[Any] | None = None  # set while it may be cancelled
        self._own_cancellations = 0
        self._is_stopping = self._is_woken = False
        self._sleeper: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    @property
    def run(self) -> RunState:
        assert self.state.run is not None
        return self.state.run

    @property
    def conversation_id(self) -> str:
        """The session that it works for: its own, unless it is a `session.call` or a background call."""
        if self.state.run is not None and self.state.run.is_background:
            return origin_of(self.log.session_id)[0]
        return self.caller.step_of or self.log.session_id

    @property
    def lineage(self) -> list[RunScope]:
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def must_yield(self) -> bool:
        """Whether to start nothing more, and leave the run to the next owner once the calls under way have ended."""
        return self.services.is_closing or (self.root.is_slice_over and not self.root.timeouts)

    @property
    def stop(self) -> Stop | None:
        """Ask it on being cancelled. None means that user code has raised the cancellation by itself."""
        if self.log.is_broken or (self._task is not None and self._task.cancelling() > self._own_cancellations):
            return _ABORT
        if self._stop is None and self.signal.is_set:
            above = self.parent.stop if self.parent else None
            self._stop = above if above is _ABORT else Stop("interrupt", above.cause if above else None)
        return self._stop

    @property
    def is_settling(self) -> bool:
        """Whether it is stopping, and must record what became of the work under way."""
        return (stop := self.stop) is not None and stop.reason != "abort"

    async def go_on_as(self, program: Program, limits: Limits) -> None:
        """After a handoff. The context, the `deps` and the approver stay the caller's."""
        self.program = program
        self.budget = Budget(limits, self.budget.family, self.parent.budget if self.parent else None)
        self.timer.change(limits.max_seconds, self.run.worked_ms)
        if self.budget.has_own:
            await self.budget.family.load()

    def request_stop(self, stop: Stop) -> None:
        if not self.signal.is_set:
            self._stop = stop
            self.signal.set_alone()

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Inside this, a stop cancels the current task."""
        self._task = asyncio.current_task()
        self.signal.listen(self._on_signal)
        try:
            yield
        finally:
            self._task = None
            self.timer.stop()
            self.signal.forget(self._on_signal)
            self.signal.detach()

    def _on_signal(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task is not None and not self._is_stopping:
            self._is_stopping = True
            if not self.log.is_writing:  # a write is never cut short: whoever awaits it stops afterwards
                self._own_cancellations = 1
                self._task.cancel()
            elif self.cancel_calls is not None:
                self.cancel_calls()

    def _stop_if_asked(self) -> None:
        if self.after_write is not None:
            self.after_write()
        if self._task is not None and (self._is_stopping or self.signal.is_set):
            self._is_stopping = True
            raise asyncio.CancelledError

    async def look_for_interrupt(self) -> None:
        with suppress(AgentError):  # the next write will meet the same error
            if request := (await self.log.peek()).interrupt_of(self.run_id):
                self.request_stop(Stop("interrupt", request.cause))

    async def commit(self) -> None:
        """Store what is staged. It does not return if an interrupt was stored first, so no call runs after one."""
        await self.log.flush()
        if self.log.inbox_has_changed and not self._is_stopping:
            await self.look_for_interrupt()
        self._stop_if_asked()

    async def save_staged(self) -> None:
        """Enough before code that has no effects, since a commit comes before anything that has."""
        await self.log.save_staged()
        self._stop_if_asked()

    async def take_inbox(self, *, calls_are_running: bool = False) -> bool:
        """Store what is staged, and take in what has arrived. Says whether the transcript has changed by that."""
        log, has_changed = self.log, False
        await log.flush()
        if self.parent is None and (self.state.calls or self.state.waits):
            await inbox.post_expiries(log)
        if log.inbox_has_changed:
            await log.read_inbox()
        if self.state.has_background and self.tend_background is not None:
            has_changed = await self.tend_background()
        if log.inbox.items:
            if inbox.absorb(log, calls_are_running=calls_are_running):
                has_changed = True
                await log.flush()
            if request := log.inbox.interrupt_of(self.run_id):
                self.request_stop(Stop("interrupt", request.cause))
        self._stop_if_asked()
        return has_changed

    def end_waits(self) -> Iterator[e.WaitEnded]:
        return inbox.end_waits(self.log, is_outermost=self.parent is None)

    def next_deadline(self) -> int | None:
        return min(self.state.deadlines, default=None)

    def context_of(self, call_id: str) -> AgentContext[Any]:
        ctx = derive(self.ctx)
        ctx.idempotency_key = call_id
        return ctx

    def stage_values(self) -> None:
        if self.services.is_stored and (self.state.values or self.ctx.internal.values):
            stage_values(self.log, self.ctx.internal.values.copy())

    async def ask_approver(self) -> bool:
        """Put one pending call to the caller's function, and say whether there was one. Its time is not work."""
        if (approve := self.caller.approve) is None or not (calls := approver.unasked(self.state, self.asked)):
            return False
        self.timer.stop()
        self.live.move_to(AgentState.PAUSED)
        try:
            await approver.ask(approve, self.log, calls[0], self.asked)
        finally:
            self.live.move_to(AgentState.EXECUTING)
        self.timer.start()
        return True

    def park(self) -> e.RunPaused | e.RunWaiting:
        return e.RunPaused(self.run_id) if self.state.needs_person else e.RunWaiting(self.run_id)

    def wake(self) -> None:
        self._is_woken = True
        if self._sleeper is not None:
            wake(self._sleeper)

    async def sleep(self, until_ms: int | None = None) -> None:
        """Wait until `wake` is called, which the owner does when the inbox changes, or until about this time."""
        if not self._is_woken:
            cancel = None if until_ms is None else self.services.clock.call_at(until_ms, self.wake)
            self._sleeper = self._loop.create_future()
            try:
                await self._sleeper
            finally:
                self._sleeper = None
                if cancel is not None:
                    cancel()
        self._is_woken = False
