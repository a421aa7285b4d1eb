"""One open session in one process: taking the lease when there is work, and following when another has it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from typing import Protocol

from msgspec.structs import replace

from perdure.engine.core import inbox
from perdure.engine.core.abandon import abandon_calls, abandon_run
from perdure.engine.core.approver import ApproverExit
from perdure.engine.core.live import Live
from perdure.engine.core.log import Log
from perdure.engine.core.scope import Caller, Child, RunScope
from perdure.engine.core.services import Services, closed_early
from perdure.engine.sessions.callers import Callers, Job
from perdure.engine.sessions.execution import compact_idle, execute
from perdure.engine.sessions.waiters import RunWaiter, Waiter, WorkerWaiter
from perdure.engine.sessions.workers import Workers
from perdure.journal import entries as e
from perdure.journal.background import is_background
from perdure.journal.due import Due
from perdure.ports.store import Change, SessionInfo
from perdure.tools.threads import settle
from perdure.types.errors import AgentError, ConfigError, LeaseLostError, StoreError
from perdure.types.lifecycle import AgentState

# An owner's death changes nothing in the store, so a process that waits for one must keep looking.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


class State(StrEnum):
    IDLE = "has no task, and no lease"
    FOLLOWING = "reads what others write, and waits for work that it may do"
    ACQUIRING = "asks for the lease"
    SERVING = "has the lease, and takes in the inbox"
    RUNNING = "has the lease, and a program is at work"
    STALE = "has failed to write, or has been cut off, and must read the journal again"


_MOVES = {
    State.IDLE: {State.FOLLOWING},  # on being woken
    State.FOLLOWING: {State.ACQUIRING, State.IDLE, State.STALE},  # if it has work; if nothing is left to look for
    State.ACQUIRING: {State.SERVING, State.FOLLOWING, State.STALE},  # if it wins; if the lease is held elsewhere
    State.SERVING: {State.RUNNING, State.FOLLOWING, State.STALE},  # if the next run is one that it may run; if not
    State.RUNNING: {State.SERVING, State.STALE},  # when the run ends, parks, yields or is stopped
    State.STALE: {State.FOLLOWING, State.IDLE},  # after a lost lease; after any other failure, which its waiters get
}


class Ties(Protocol):
    """Between a conversation and its background calls, on either side. Each method is called with the lease."""

    async def tend(self) -> bool:
        """Pass on what is new, and say whether the model has something more to read."""
        ...

    async def before(self, ending: e.Ending) -> None: ...


class SessionOwner:
    def __init__(
        self,
        services: Services,
        workers: Workers,
        info: SessionInfo,
        open_child: Callable[[SessionInfo], Awaitable[Child]],
        new_ties: Callable[[SessionOwner], Ties],
    ) -> None:
        self.services, self.id, self.info = services, info.id, info
        self.log = Log(services.store, info.id, services.clock, self._publish, self._finish_settled)
        self.live = Live(info.id, info.agent, self.log.lock)
        self.is_background = is_background(info.id, info.parent)
        self.is_outermost = info.parent is None or self.is_background  # it is scheduled, decides and keeps time
        if self.is_background:
            self.live.context.session_id = info.parent
        self.is_remote = workers.run_everything and self.is_outermost
        self.relay = workers.relay(self.log, self.live) if self.is_remote else None
        self.callers = Callers(services, workers, self.log, self.live, self.wake)
        self.steps: set[SessionOwner] = set()  # of `session.call`, under way in this process
        self.decided: set[str] = set()  # calls and questions whose decision or answer may still be in the inbox
        self.state = State.IDLE
        self.scope: RunScope | None = None
        self.task: asyncio.Task[None] | None = None
        self._open_child, self._new_ties = open_child, new_ties
        self._job: tuple[Job, asyncio.Task[BaseException | None]] | None = None
        self._has_news = self._expects_work = False
        self._nudge: asyncio.Event | None = None
        self._stop_watching: Callable[[], None] | None = None

    @cached_property
    def ties(self) -> Ties:
        return self._new_ties(self)

    @property
    def sender(self) -> Caller | None:
        """Whose run is under way here, unless it is a worker's."""
        return self._job[0].caller if self._job and isinstance(self._job[0].waiter, RunWaiter) else None

    def watch(self, notify: Callable[[Change], None]) -> Callable[[], None]:
        stop = self.services.store.watch(self.id, notify)
        if self.relay is None:
            return stop
        stop_listening = self.relay.listen()

        def stop_both() -> None:
            stop()
            stop_listening()

        return stop_both

    def start_watching(self) -> None:
        self._stop_watching = self._stop_watching or self.watch(self._on_change)

    def work_for(self, waiter: Waiter, *, expects_work: bool = True) -> None:
        """Call it once the waiter's item is stored. Without `expects_work`, it looks before it takes the lease."""
        waiter.posted = self.log.note_inbox_change()
        run = self.log.state.active_run
        if isinstance(waiter, RunWaiter) and run and run.id == waiter.run_id and run.start <= self.log.stored:
            self.callers.let_flow(run.id)
        if not waiter.is_done:
            self._expects_work |= expects_work and (not isinstance(waiter, RunWaiter) or waiter.may_run)
            self.wake()

    def dismiss(self, waiter: Waiter, error: BaseException | None = None) -> None:
        """Stop working for a waiter. A stretch that is under way goes on."""
        self.callers.finish(waiter, error)
        if self.callers.has_spare_reservations and not self.services.is_closing:
            self.wake()
        self.rest()

    def end_slice(self, waiter: WorkerWaiter) -> None:
        waiter.is_slice_over = True
        if self.scope is not None and self._job and self._job[0].waiter is waiter:
            self.scope.is_slice_over = True
        self.nudge()

    def abort(self, waiter: WorkerWaiter) -> None:
        """Cut the worker's stretch off, as a crash would."""
        self.end_slice(waiter)
        if self._job and self._job[0].waiter is waiter:
            self._job[1].cancel()

    def cut_off(self, waiter: RunWaiter) -> None:
        """Stop all work on the session of a call whose caller has crashed, or is as good as that."""
        self.callers.finish(waiter, closed_early(self.id))
        if (task := self.task) is None:
            self.rest()
        else:  # a task that is cancelled before its first step runs none of its own clean-up
            task.add_done_callback(lambda _: self._go_idle(None) if self.task is task else None)
            task.cancel()

    def wake(self) -> None:
        """Have the owner look at the session again."""
        self.nudge()
        if self.task is None or self.task.done():
            self.start_watching()
            self.task = self.services.spawn(self._work())

    def nudge(self) -> None:
        self._has_news = True
        if self._nudge is not None:
            self._nudge.set()
        if self.scope is not None:
            self.scope.wake()

    def _on_change(self, change: Change) -> None:
        if change == "inbox":
            self.log.note_inbox_change()
            if self.scope is not None:
                self.services.spawn(self.scope.look_for_interrupt())
        if change == "inbox" or self.log.lease is None:
            self.wake()

    def _move(self, state: State) -> None:
        assert state is self.state or state in _MOVES[self.state], f"{self.state.name} cannot become {state.name}"
        self.state = state

    async def _work(self) -> None:
        try:
            pause = _FIRST_PAUSE
            while self._has_news and not self.services.is_closing:
                self._has_news = False
                if await self._look():
                    pause = _FIRST_PAUSE if await self._news_within(pause) else min(pause * 2, _LONGEST_PAUSE)
                    self._has_news = True
        except asyncio.CancelledError:
            self._go_idle(closed_early(self.id))
            raise
        except Exception as error:
            try:
                await self.callers.release_reservations(keeping_wanted=False)
            finally:
                self._go_idle(error)
        else:
            self._go_idle(closed_early(self.id) if self.services.is_closing else None)

    def _go_idle(self, error: BaseException | None) -> None:
        self.task = None
        self._move(State.IDLE)
        self.rest(error)

    async def _news_within(self, seconds: float) -> bool:
        self._nudge = asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self._has_news else seconds):
                await self._nudge.wait()
        self._nudge = None
        return self._has_news

    def rest(self, error: BaseException | None = None) -> None:
        """An error is passed to all who wait. The run itself stays as it is stored, and can be resumed."""
        if error is not None:
            self._show_stopped()
            self.callers.fail(error)
        if self.task is None and not self.callers:
            self.callers.stop_timers()
            if self._stop_watching is not None:
                self._stop_watching()
                self._stop_watching = None

    def _show_stopped(self) -> None:
        if self.live.state == AgentState.EXECUTING:
            self.live.move_to(AgentState.READY)

    async def _look(self) -> bool:
        """Do all that can be done now, and say whether some work is in another's hands, who may die."""
        log, callers, is_held_elsewhere = self.log, self.callers, False
        expects_work, self._expects_work = self._expects_work, False
        self._move(State.FOLLOWING)
        try:
            if callers and not expects_work:
                await log.catch_up()
            if callers and (expects_work or callers.need_lease()):
                self._move(State.ACQUIRING)
                if await log.acquire():
                    await self._serve()
                else:
                    is_held_elsewhere = True
            self._move(State.FOLLOWING)
        except GeneratorExit:  # its event loop was closed, which has ended the lease, and it is being collected
            raise
        except BaseException as error:
            self._move(State.STALE)
            await self._let_go()
            if not isinstance(error, LeaseLostError):
                raise
            return True
        await self._let_go()
        await callers.follow(is_held_elsewhere)
        return callers.need_lease() if is_held_elsewhere else callers.wait_behind_sender()

    async def _let_go(self) -> None:
        with suppress(AgentError):  # an unreleased lease is freed by the store, and must not hide the first error
            await self.log.release()
            if self.log.is_broken:
                await self.log.load(self.log.stored)

    async def _serve(self) -> None:
        log, callers = self.log, self.callers
        assert log.lease is not None
        after_crash = log.lease.follows_crash and (run := log.state.run) is not None and run.status == "running"
        self._move(State.SERVING)
        while not self.services.is_closing:
            await self._take_inbox()
            due = log.due
            if due and (request := log.inbox.interrupt_of(due.run_id)):
                await self._start_run(due)
                await self._stage_ending(await abandon_run(log, due.run_id, request.cause))
            elif due and (job := callers.job(due)):
                await self._run(job, due, after_crash)
            elif callers.compaction is not None:
                await self._compact(*callers.compaction)
            else:
                self._has_news = log.inbox_has_changed
                callers.have_been_served(due)
                await log.correct_due()
                self._has_news |= log.inbox_has_changed
                break
            after_crash = False
            self._move(State.SERVING)
        await log.flush()

    async def _take_inbox(self) -> None:
        log = self.log
        await log.flush()
        if log.inbox_has_changed:
            await log.read_inbox()
        if log.state.background:
            await self.ties.tend()
        if log.inbox.items:
            inbox.absorb(log)
            if (run := log.state.run) and run.is_parked:  # so that an answer shows at once, as a decision does
                list(inbox.end_waits(log, is_outermost=self.is_outermost, only_answers=True))
            await log.flush()

    async def _start_run(self, due: Due, has_deps: bool = False) -> bool:
        """False if it had started before."""
        log = self.log
        if log.state.active_run:
            return False
        await abandon_calls(log, "its run failed")
        prompt = log.inbox.items[key := e.run_key(due.run_id)]
        if isinstance(prompt, e.BackgroundFinished):
            log.stage(replace(prompt.prompt, has_deps=has_deps or prompt.has_deps))
            inbox.stage_outcome(log, key, prompt)
            return True
        assert isinstance(prompt, e.RunStarted)
        if log.state.background and not prompt.is_workflow:
            inbox.stage_outcomes(log)  # they came first, and the model should read its user's words last
        log.take(key, prompt)
        log.stage(replace(prompt, has_deps=True) if has_deps else prompt)
        return True

    async def _tend_background(self) -> bool:
        return await self.ties.tend()

    async def _stage_ending(self, ending: e.Ending) -> None:
        if self.log.state.has_background:
            await self.ties.before(ending)
        self.log.stage(ending)

    async def _run(self, job: Job, due: Due, after_crash: bool) -> None:
        log, program = self.log, job.caller.program
        has_deps = self.is_outermost and self.callers.has_deps(job.caller)
        if not has_deps and self.callers.needs_deps(due):
            self.callers.finish(job.waiter, _no_deps(self.id, due))
            return
        is_new, taker = await self._start_run(due, has_deps), "" if due.program in program.names else program.name
        run = log.state.run
        assert run is not None
        has_said_so = is_new or run.resumed_at == log.state.head  # by a start or a retry, just now
        resumption = e.RunResumed(run.id, taker, after_crash) if taker or after_crash or not has_said_so else None

        self._move(State.RUNNING)
        self.live.source = program.reached.get(run.agent, program).name
        self.scope = scope = RunScope(self.services, log, self.live, job.caller, run.id, self._open_child)
        scope.asked, scope.compaction = job.asked, self.callers.compaction and self.callers.compaction[1]
        scope.tend_background = self._tend_background
        work = _guarded(execute(scope, resumption, self._stage_ending))
        task = asyncio.get_running_loop().create_task(work, context=job.variables)
        self._job = job, task
        try:
            failure = await task
            for waiter in self.callers.of_run(run.id):
                waiter.cause = failure
            await log.flush()
        except _Escaped as escaped:
            if log.is_broken or isinstance(escaped.error, StoreError):
                raise escaped.error from escaped.error.__cause__
            self._show_stopped()
            self.callers.finish(job.waiter, escaped.error)
        except asyncio.CancelledError:
            if self.task is None or self.task.cancelling():
                raise
            self.callers.finish(job.waiter)
            raise LeaseLostError("The stretch was cut off") from None
        finally:
            self.scope = self._job = None

    async def _compact(self, caller: Caller, request: asyncio.Future[None]) -> None:
        self._move(State.RUNNING)
        self.scope = RunScope(self.services, self.log, self.live, caller, "", self._open_child)
        try:
            await asyncio.create_task(_guarded(compact_idle(self.scope)))
            settle(request)
        except _Escaped as escaped:
            settle(request, error=escaped.error)
            if self.log.is_broken:
                raise escaped.error from None
        finally:
            self.scope = None

    def _publish(self, seq: int, entry: e.Entry) -> None:
        if type(entry) is e.RunStarted or type(entry) is e.RunResumed:
            self.live.source = entry.agent or self.live.source
            self.callers.let_flow(entry.run_id)
        context = self.scope.ctx if self.scope else None
        if self.relay is None:
            self.live.publish(seq, entry, context)
        else:
            self.relay.publish(entry, lambda: self.live.publish(seq, entry, context))
        if isinstance(entry, e.Ending):
            self.callers.run_has_stopped(entry)

    def _finish_settled(self) -> None:
        self.callers.finish_settled()


class _Escaped(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


async def _guarded(work: Awaitable[BaseException | None]) -> BaseException | None:
    """Whatever user code raises, such as `pytest.fail()` in a tool, goes to its caller and spares the event loop."""
    try:
        return await work
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:
        raise _Escaped(error.__cause__ or error if isinstance(error, ApproverExit) else error) from None


def _no_deps(session_id: str, due: Due) -> ConfigError:
    return ConfigError(
        f"The run {due.run_id!r} of session {session_id!r} had deps, and there are none here. Nothing has been run. "
        "Give them with runtime.session(…, deps=…), or give a factory with Runtime(deps=…) or --deps, and resume it."
    )
