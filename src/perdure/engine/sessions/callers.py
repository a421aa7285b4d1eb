"""Who in this process waits on a session, which of them its next run belongs to, and when each has its answer."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from perdure.engine.core import approver
from perdure.engine.core.live import Live
from perdure.engine.core.log import Log
from perdure.engine.core.scope import Caller
from perdure.engine.core.services import Services
from perdure.engine.sessions.waiters import RunWaiter, Waiter, WorkerWaiter
from perdure.engine.sessions.workers import Workers
from perdure.journal import entries as e
from perdure.journal.due import Due
from perdure.ports.store import Reservation
from perdure.tools.threads import settle
from perdure.types.errors import AgentError
from perdure.types.text import new_id

# Seconds before a waiter is told that nobody has the agent. One who has left the run to workers waits for one to start.
_FIRST_SEARCH, _FIRST_SEARCH_IF_PARKED, _SENDERS_PATIENCE, _FOLLOWERS_PATIENCE = 1, 2.5, 1, 15


class Job(NamedTuple):
    waiter: Waiter
    caller: Caller
    variables: contextvars.Context
    asked: set[str]


class Callers:
    def __init__(self, services: Services, workers: Workers, log: Log, live: Live, wake: Callable[[], None]) -> None:
        self._services, self._workers, self._log, self._live, self._wake = services, workers, log, live, wake
        self._runs: dict[str, list[RunWaiter]] = {}
        self._others: list[Waiter] = []
        self._compaction: tuple[Caller, asyncio.Future[None]] | None = None
        self._reservations: dict[str, Reservation] = {}  # that the store may have, by run id
        self._lender: RunWaiter | None = None  # whose context is sent the session's events
        self._cancel_timer: Callable[[], None] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._search: tuple[str, asyncio.Task[AgentError]] | None = None

    def __bool__(self) -> bool:
        return bool(self._runs or self._others or self.compaction)

    def add(self, waiter: Waiter) -> None:
        """Call it before anything is posted, so that the waiter misses no event."""
        self._services.require_open()
        if isinstance(waiter, RunWaiter):
            self._runs.setdefault(waiter.run_id, []).append(waiter)
        else:
            self._others.append(waiter)

    def of_run(self, run_id: str) -> list[RunWaiter]:
        return list(self._runs.get(run_id, ()))

    def _run_waiters(self) -> list[RunWaiter]:
        return [waiter for waiters in self._runs.values() for waiter in waiters]

    def _worker(self) -> WorkerWaiter | None:
        return next((one for one in self._others if isinstance(one, WorkerWaiter)), None)

    @property
    def compaction(self) -> tuple[Caller, asyncio.Future[None]] | None:
        return self._compaction if self._compaction and not self._compaction[1].done() else None

    def request_compaction(self, caller: Caller) -> asyncio.Future[None]:
        self._compaction = self.compaction or (caller, asyncio.get_running_loop().create_future())
        return self._compaction[1]

    # Whose run it is

    def job(self, due: Due) -> Job | None:
        """The run's own sender comes first. If that is gone, it is the next caller with its agent, or a worker."""
        if self._is_reserved_elsewhere(due.run_id):
            return None
        has_come = due.has_come(self._services.clock.now_ms())
        if (own := self._runner(due.run_id, due.program)) and (has_come or self._has_work_in_parked(own)):
            return Job(own, own.caller, own.variables.copy(), own.asked)
        if own or not has_come:
            return None
        lacks_deps = self.needs_deps(due)
        return min(
            self._stand_ins(due.program), key=lambda job: lacks_deps and not self.has_deps(job.caller), default=None
        )

    def _runner(self, run_id: str, program: str) -> RunWaiter | None:
        return next((waiter for waiter in self._runs.get(run_id, ()) if waiter.can_run(program)), None)

    def _stand_ins(self, program: str) -> Iterator[Job]:
        for waiter in self._run_waiters():
            if waiter.may_run and waiter.posted is not None and program in waiter.caller.program.names:
                yield Job(waiter, waiter.caller.lent(), contextvars.Context(), set())
                break
        if (worker := self._worker()) and not worker.is_slice_over and program in worker.callers:
            yield Job(worker, worker.callers[program], contextvars.Context(), set())

    def has_deps(self, caller: Caller) -> bool:
        return not (caller.own_deps is None and self._services.deps is None and self._live.context.deps is None)

    def needs_deps(self, due: Due) -> bool:
        run = self._log.state.active_run or self._log.inbox.items.get(e.run_key(due.run_id))
        return bool(getattr(run, "has_deps", False))

    def _has_work_in_parked(self, waiter: RunWaiter) -> bool:
        """A run is taken over at once, so that nobody is asked about a call of the agent that it had."""
        run = self._log.state.active_run
        if run and waiter.takes_over and run.agent not in waiter.caller.program.names:
            return self._runner(run.id, run.agent) is waiter and not self._is_reserved_elsewhere(run.id)
        return self._has_to_ask(waiter)

    def _has_to_ask(self, waiter: RunWaiter) -> bool:
        """Whether its run has paused on a call that its `approve` function has yet to see."""
        state = self._log.state
        if waiter.caller.approve is None or not (run := state.active_run) or run.id != waiter.run_id:
            return False
        is_ours = not self._is_reserved_elsewhere(run.id) and self._runner(run.id, run.agent) is waiter
        return (is_ours or self._workers.run_everything) and bool(approver.unasked(state, waiter.asked))

    def need_lease(self) -> bool:
        if self.compaction or any(one.posted is not None for one in self._others):
            return True
        is_unserved = self._search is not None and self._search[1].done()
        return (due := self._log.due) is not None and (is_unserved or self.job(due) is not None)

    def wait_behind_sender(self) -> bool:
        """Whether the next run could be run here, if its sender turned out to be gone."""
        if not self._runs or (due := self._log.due) is None or not due.has_come(self._services.clock.now_ms()):
            return False
        return self._is_reserved_elsewhere(due.run_id) and any(one.can_run(due.program) for one in self._run_waiters())

    # Reservations

    def reservation_for(self, run_id: str) -> Reservation:
        return self._reservations.setdefault(run_id, Reservation(self._log.session_id, run_id, new_id()))

    def _is_reserved_elsewhere(self, run_id: str) -> bool:
        token, ours = self._log.reserved.get(run_id), self._reservations.get(run_id)
        return token is not None and (ours is None or ours.token != token)

    @property
    def has_spare_reservations(self) -> bool:
        return any(run_id not in self._runs for run_id in self._reservations)

    async def release_reservations(self, *, keeping_wanted: bool = True) -> None:
        for run_id in list(self._reservations):
            if not (keeping_wanted and run_id in self._runs) and (held := self._reservations.pop(run_id, None)):
                if self._log.reserved.get(run_id) == held.token:
                    del self._log.reserved[run_id]
                with suppress(AgentError):  # the store goes on trying
                    await self._log.store.release(held)

    async def _reserve(self, due: Due) -> None:
        """For one who has resumed a run, or waits for its result, as for its sender."""
        runner = None if due.run_id in self._log.reserved else self._runner(due.run_id, due.program)
        if runner and runner.posted is not None and (self.has_deps(runner.caller) or not self.needs_deps(due)):
            reservation = self.reservation_for(due.run_id)
            if await self._log.store.reserve(reservation):
                self._log.reserved[due.run_id] = reservation.token

    # When each has its answer

    def let_flow(self, run_id: str) -> None:
        """The session's events are this run's from now on."""
        for waiter in self._runs.get(run_id, ()):
            waiter.flow(self._live.bus)
            if self._lender is None and (context := waiter.caller.context) is not None:
                self._lender = waiter
                if nesting := waiter.caller.nesting:
                    self._live.send = nesting.send
                elif (bus := context.internal.bus) is not self._live.bus:
                    self._live.bus.upstream = bus.shared

    def finish(self, waiter: Waiter, error: BaseException | None = None) -> None:
        if waiter.is_done:
            return
        if isinstance(waiter, RunWaiter):
            waiter.last = self._log.stored
            self._runs[waiter.run_id].remove(waiter)
            if not self._runs[waiter.run_id]:
                del self._runs[waiter.run_id]
            if self._lender is waiter:
                self._lender, self._live.bus.upstream, self._live.send = None, None, self._live.bus.emit
        else:
            self._others.remove(waiter)
        waiter.finish(error)

    def fail(self, error: BaseException) -> None:
        for waiter in (*self._run_waiters(), *self._others):
            self.finish(waiter, error)
        if self.compaction is not None:
            settle(self.compaction[1], error=error)

    def run_has_stopped(self, ending: e.Ending) -> None:
        if type(ending) is e.RunEnded:
            self._reservations.pop(ending.run_id, None)  # as the store has
            self._log.reserved.pop(ending.run_id, None)
        for waiter in self.of_run(ending.run_id):
            if type(ending) is e.RunEnded or self._ends_with_parking(waiter):
                waiter.ending = ending
                self.finish(waiter)
            if type(ending) is e.RunEnded:
                self._serve_next(waiter)

    def serve_queue_after(self, run_id: str, caller: Caller) -> None:
        """When this run of the caller's has ended, it carries on the prompts that are now queued for its agent."""
        now, names = self._services.clock.now_ms(), caller.program.names
        prompts = [one for one in self._log.inbox.items.values() if type(one) is e.RunStarted and one.run_id != run_id]
        for waiter in self.of_run(run_id):
            if waiter.caller is caller and waiter.may_run:
                waiter.then_serves = [
                    one.run_id for one in prompts if one.agent in names and (one.not_before or 0) <= now
                ]

    def _serve_next(self, after: RunWaiter) -> None:
        if queued := [run_id for run_id in after.then_serves if e.run_key(run_id) in self._log.inbox.items]:
            waiter = RunWaiter(queued[0], after.caller.lent())
            waiter.then_serves, waiter.posted, waiter.variables = queued[1:], after.posted, contextvars.Context()
            self._runs.setdefault(waiter.run_id, []).append(waiter)

    def _ends_with_parking(self, waiter: RunWaiter) -> bool:
        state = self._log.state
        if waiter.until == "ends" or (waiter.until == "needs_others" and not state.needs_person and state.deadlines):
            return False
        return not (self._workers.run_everything and (self._asking or self._has_to_ask(waiter)))

    def finish_settled(self) -> None:
        """Finish those whose items have left the inbox, unless that has started their run."""
        log, active = self._log, self._log.state.active_run
        for waiter in (*self._run_waiters(), *self._others):
            if waiter.posted is not None and waiter.posted <= log.inbox_as_of and waiter.key not in log.inbox.items:
                is_active = isinstance(waiter, RunWaiter) and active is not None and active.id == waiter.run_id
                if not (is_active or isinstance(waiter, WorkerWaiter)):
                    self.finish(waiter)

    def have_been_served(self, due: Due | None) -> None:
        """Call it with the lease, when nothing more can be run here: so nobody else is working on `due` either."""
        for worker in self._others:
            if isinstance(worker, WorkerWaiter):
                worker.has_had_lease = True
        if due and self._search and self._search[0] == due.program and self._search[1].done():
            for waiter in () if self._is_reserved_elsewhere(due.run_id) else self._held_up_by(due):
                self.finish(waiter, self._search[1].result())

    def _held_up_by(self, due: Due) -> list[RunWaiter]:
        """Those who need another's help with this run. Behind a parked one, that is only the senders of later ones."""
        waiters = self._run_waiters()
        if any(one.can_run(due.program) for one in waiters):
            return []
        if due.has_come(self._services.clock.now_ms()):
            return waiters
        is_parked = self._log.state.active_run is not None
        return [one for one in waiters if is_parked and one.may_run and one.run_id != due.run_id]

    async def follow(self, is_held_elsewhere: bool) -> None:
        """Call it without the lease, when nothing more can be done now. It arranges the next look, if one is needed."""
        log, now = self._log, self._services.clock.now_ms()
        for worker in [one for one in self._others if isinstance(one, WorkerWaiter)]:
            if worker.has_had_lease or is_held_elsewhere:
                self.finish(worker)
        due, run = log.due if self._runs else None, log.state.active_run
        if due and run and run.is_parked and not due.has_come(now):
            for waiter in self.of_run(run.id):
                is_known = waiter.posted is not None and waiter.posted <= log.inbox_as_of
                if is_known and self._ends_with_parking(waiter) and not self._has_work_in_parked(waiter):
                    self.finish(waiter)
        if self._reservations:
            await self.release_reservations()
        if due and self._runs:
            await self._reserve(due)
        self._arrange_next_look(due if self._runs else None, now)
        if due and not is_held_elsewhere and self.job(due):  # its time has come since the owner looked
            self._wake()

    def _arrange_next_look(self, due: Due | None, now: int) -> None:
        needed = due.program if due and self._held_up_by(due) else None
        self.stop_timers(keeping_search_for=needed)
        if due is None:
            return
        if due.at_ms is not None and due.at_ms > now:
            self._cancel_timer = self._services.clock.call_at(due.at_ms, self._wake)
        if needed and self._search is None:
            delay = _FIRST_SEARCH if due.has_come(now) else _FIRST_SEARCH_IF_PARKED
            self._search = needed, asyncio.create_task(self._until_no_worker_has(needed, delay))
        is_parked = (run := self._log.state.run) is not None and run.is_parked
        may_ask = self._workers.run_everything and is_parked and self._asking is None
        if may_ask and (waiter := next(filter(self._has_to_ask, self.of_run(due.run_id)), None)):
            self._asking = asyncio.create_task(self._ask_for_worker(waiter), context=waiter.variables.copy())

    def stop_timers(self, keeping_search_for: str | None = None) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None
        if self._search is not None and (self._search[0] != keeping_search_for or self._search[1].done()):
            self._search[1].cancel()
            self._search = None
        if self._asking is not None and not self._runs:
            self._asking.cancel()

    async def _until_no_worker_has(self, program: str, delay: float) -> AgentError:
        await asyncio.sleep(delay)
        is_sender = any(waiter.may_run for waiter in self._run_waiters())
        try:
            error = await self._workers.until_none_has(program, _SENDERS_PATIENCE if is_sender else _FOLLOWERS_PATIENCE)
        except AgentError as raised:
            error = raised
        asyncio.get_running_loop().call_soon(self._wake)
        return error

    async def _ask_for_worker(self, waiter: RunWaiter) -> None:
        """An `approve` function stays with its sender, so a worker's run pauses while it decides."""
        assert waiter.caller.approve is not None
        try:
            while calls := approver.unasked(self._log.state, waiter.asked):
                await approver.ask(waiter.caller.approve, self._log, calls[0], waiter.asked)
        except (Exception, approver.ApproverExit) as error:
            self.finish(waiter, error.__cause__ if isinstance(error, approver.ApproverExit) else error)
        finally:
            self._asking = None
        self._wake()
