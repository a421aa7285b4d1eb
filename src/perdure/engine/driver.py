"""One open session in one process: taking the lease when there is work, and following when another has it."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.context import AgentContext
from perdure.engine import inbox
from perdure.engine.closing import abandon_run
from perdure.engine.definition import Binding
from perdure.engine.execution import Execution
from perdure.engine.live import Live
from perdure.engine.log import Log
from perdure.engine.setup import Workbench
from perdure.engine.tickets import RunTicket, Ticket
from perdure.journal import entries as e
from perdure.journal.transcript import RunState
from perdure.ports.store import Change, SessionInfo
from perdure.types.errors import AgentError, LeaseLostError, SessionError
from perdure.types.lifecycle import AgentState

if TYPE_CHECKING:
    from perdure.engine.host import Host

# An owner's death changes nothing in the store, so a process that waits must keep trying for the lease.
_FIRST_WAIT, _LONGEST_WAIT = 0.01, 0.25
_BEGINNINGS, _ENDINGS = (e.RunStarted, e.RunResumed), (e.RunEnded, e.RunPaused)


class Driver:
    def __init__(self, host: Host, info: SessionInfo) -> None:
        self.host = host
        self.id = info.id
        self.info = info
        self.log = Log(host.store, info.id, self._publish)
        self.live = Live(AgentContext(info.id, info.id), info.agent, self.log.lock)
        self.workbench = Workbench()
        self.binding: Binding | None = None  # for a run that nobody here has asked for by name
        self.parent: Execution | None = None  # of a sub-agent
        self.children: dict[str, Driver] = {}  # sub-agents by call id, until the call has its result
        self.caller: Driver | None = None  # of a step
        self.steps: set[Driver] = set()  # under way in this process
        self.decided: set[str] = set()  # calls with a decision that may still be in the inbox
        self.execution: Execution | None = None
        self.runs: dict[str, RunTicket] = {}
        self.errands: list[Ticket] = []
        self.compaction: Ticket | None = None  # a request to compact now
        self.compacting: Execution | None = None  # serving it outside a run
        self.task: asyncio.Task[None] | None = None
        self._has_news = False
        self._nudge: asyncio.Event | None = None
        self._stop_watching: Callable[[], None] | None = None
        self._loan: tuple[RunTicket, Callable[[], None]] | None = None  # whose context it is, and how to return it

    def adopt(self, context: AgentContext[Any], send: Callable[..., None] | None = None) -> None:
        """Run under a context that the caller has made."""
        if self.execution is not None and context._values is not self.live.context._values:
            raise SessionError(f"Session {self.id!r} is running, so it cannot be given another context")
        context._values.update(self.live.context._values)
        is_stored = self.host.is_stored
        self.live.use(context._derive(session_id=context.session_id or self.id, _json_only=is_stored), send)
        self.live.owns_context = False

    def _borrow_context(self, ticket: RunTicket) -> None:
        """A context that was given to one run, with its interrupt and its `deps`, must not reach the next."""
        if ticket.context is not None and not (ticket.is_done or self._loan or self.execution):
            self._loan = ticket, self.live.set_context_aside()
            self.adopt(ticket.context)

    def let_flow(self, ticket: RunTicket) -> None:
        """The session's events are this ticket's from now on."""
        self._borrow_context(ticket)
        ticket.flow(self.live.context._bus)

    @property
    def is_cancelled(self) -> bool:
        return self.task is None or self.task.cancelling() > 0

    @property
    def is_stuck(self) -> bool:
        """The run is paused, and none of its calls can go on without a decision."""
        run, calls = self.log.state.run, self.log.state.calls.values()
        return run is not None and run.status == "paused" and bool(calls) and all(call.is_waiting for call in calls)

    def may_be_storing(self, run_id: str) -> bool:
        """Whether the transcript may be ahead of the store for this run, or behind it, until the driver next looks."""
        return self.log.lease is not None and (self.execution is None or self.execution.run_id == run_id)

    def watch(self, notify: Callable[[Change], None]) -> Callable[[], None]:
        return self.host.store.watch(self.id, notify)

    def wake(self) -> None:
        """Have the driver look at the session again."""
        self.nudge()
        if self.task is None or self.task.done():
            self._stop_watching = self._stop_watching or self.watch(self._on_change)
            self.task = self.host.spawn(self._drive())

    def nudge(self) -> None:
        self._has_news = True
        if self._nudge is not None:
            self._nudge.set()

    def _on_change(self, change: Change) -> None:
        if change == "inbox":
            self.log.inbox_has_changed = True
            if self.execution is not None:
                self.host.spawn(self.execution.look_for_interrupt())
        if change == "inbox" or self.log.lease is None:
            self.wake()

    async def _drive(self) -> None:
        error: BaseException | None = None
        try:
            wait = _FIRST_WAIT
            while self._has_news and not self.host.is_closing:
                self._has_news = False
                if await self._try_to_serve() or not self._tickets():
                    continue
                wait = _FIRST_WAIT if await self._news_within(wait) else min(wait * 2, _LONGEST_WAIT)
                self._has_news = True
        except Exception as raised:
            error = raised
        except asyncio.CancelledError:
            error = self.host.closed_error(self.id)
            raise
        except BaseException as raised:  # such as `sys.exit()` in a hook, or `pytest.fail()` in a tool
            error = raised
            if not self._tickets():
                raise
        finally:
            self.task = None
            self.rest(error or (self.host.closed_error(self.id) if self.host.is_closing else None))

    async def _news_within(self, seconds: float) -> bool:
        self._nudge = asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self._has_news else seconds):
                await self._nudge.wait()
        self._nudge = None
        return self._has_news

    def rest(self, error: BaseException | None = None) -> None:
        """Go idle. An error is passed to all who wait: the run itself stays as it is stored, and can be resumed."""
        if error is not None:
            if self.live.state == AgentState.EXECUTING:
                self.live.move_to(AgentState.READY)
            for ticket in self._tickets():
                self.finish(ticket, error)
        if self._stop_watching and self.task is None and not self._tickets():
            self._stop_watching()
            self._stop_watching = None

    async def _try_to_serve(self) -> bool:
        """Do all that there is to do, or return False if another has the lease."""
        log, posted = self.log, self._posted()
        try:
            has_lease = await log.acquire()
            self._finish_settled(posted)
            if has_lease:
                await self._serve()
            return has_lease
        except LeaseLostError:
            return False
        finally:
            with suppress(AgentError):  # an unreleased lease is freed by the store, and must not hide the first error
                await log.release()
                if log.is_broken:
                    await log.load(log.stored)

    async def _serve(self) -> None:
        log, has_run = self.log, False
        while not self.host.is_closing:
            await self.take_inbox()
            if run := log.state.active_run:
                if request := inbox.interrupt_for(log.inbox, run.id):
                    await abandon_run(log, run.id, request.cause)
                    continue
                if binding := self._binding_to_carry_on(run):
                    if run.resumed_at != log.state.head:  # a retry has just said so
                        log.stage(e.RunResumed(run.id))
                    await self._execute(run.id, binding)
                    has_run = True
                    continue
            elif (prompt := inbox.next_prompt(log.inbox)) and (binding := self._binding_to_start(prompt, has_run)):
                await inbox.start_run(log, prompt)
                await self._execute(prompt.run_id, binding)
                has_run = True
                continue
            elif prompt and inbox.interrupt_for(log.inbox, prompt.run_id):
                await inbox.start_run(log, prompt)
                continue
            if self.compaction is None or self.binding is None:
                self._has_news = log.inbox_has_changed
                return
            self.compacting = Execution(self, self.binding, "")
            try:
                await asyncio.create_task(self.compacting.compact_on_request())
            finally:
                self.compacting = None

    async def take_inbox(self) -> bool:
        """Store what is staged, then journal what is due from the inbox. Says whether anything was."""
        log = self.log
        await log.flush()
        if not (log.inbox_has_changed or log.inbox):
            return False
        posted = self._posted() if log.inbox_has_changed else []
        if log.inbox_has_changed:
            await log.read_inbox()
        if took := bool(log.inbox) and inbox.absorb(log):
            posted += [ticket for ticket in self.errands if ticket.key in log.taken]
            await log.flush()
        self._finish_settled(posted)
        return took

    def _binding_to_carry_on(self, run: RunState) -> Binding | None:
        ticket = self.runs.get(run.id)
        if self.is_stuck and not (ticket and ticket.binding.approve):
            if ticket and ticket.is_posted:
                self.finish(ticket)
            return None
        if not any(one.is_posted for one in self.runs.values()):
            return None
        return ticket.binding if ticket else self.binding

    def _binding_to_start(self, prompt: e.RunStarted, has_run: bool) -> Binding | None:
        """A prompt from elsewhere is served if one of ours waits behind it, or if we have just run its agent."""
        if ticket := self.runs.get(prompt.run_id):
            return ticket.binding
        is_same_agent = has_run and self.binding is not None and self.binding.agent.name == prompt.agent
        return self.binding if is_same_agent or any(one.is_posted for one in self.runs.values()) else None

    async def _execute(self, run_id: str, binding: Binding) -> None:
        if ticket := self.runs.get(run_id):
            self._borrow_context(ticket)
        self.live.source = binding.agent.name
        self.execution = Execution(self, binding, run_id)
        try:
            variables = ticket.variables.copy() if ticket else contextvars.Context()
            await asyncio.get_running_loop().create_task(self.execution.run(), context=variables)
        finally:
            self.execution = None
            if self.live.owns_context:
                self.live.context.clear_interrupt()

    def _publish(self, seq: int, entry: e.Entry) -> None:
        if isinstance(entry, _BEGINNINGS) and (ticket := self.runs.get(entry.run_id)):
            self.let_flow(ticket)
        self.live.publish(seq, entry, is_ours=self.execution is not None)
        if isinstance(entry, _ENDINGS) and (ticket := self.runs.get(entry.run_id)):
            ticket.ending = entry
            self.finish(ticket)

    def _tickets(self) -> list[Ticket]:
        return [*self.runs.values(), *self.errands, *filter(None, [self.compaction])]

    def _posted(self) -> list[Ticket]:
        """Taken before a read of the inbox, so that an item which is not in it is known to have left."""
        return [ticket for ticket in (*self.runs.values(), *self.errands) if ticket.is_posted]

    def _finish_settled(self, posted: list[Ticket]) -> None:
        active = self.log.state.active_run
        for ticket in posted:
            is_active = isinstance(ticket, RunTicket) and active is not None and active.id == ticket.run_id
            if not (ticket.is_done or is_active or ticket.key in self.log.inbox):
                self.finish(ticket)

    def finish(self, ticket: Ticket, error: BaseException | None = None) -> None:
        if ticket.is_done:
            return
        if isinstance(ticket, RunTicket):
            ticket.last = self.log.stored
            del self.runs[ticket.run_id]
            if self._loan is not None and self._loan[0] is ticket:
                self._loan[1]()
                self._loan = None
        elif ticket is self.compaction:
            self.compaction = None
        else:
            self.errands.remove(ticket)
        ticket.finish(error)
