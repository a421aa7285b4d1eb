"""The sending side: a host whose sessions run on workers."""

from __future__ import annotations

import asyncio
import logging
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import override

from perdure.cluster.relay import Receiver
from perdure.cluster.scheduler import Scheduler
from perdure.cluster.settings import ClusterError, Temporal, shared
from perdure.cluster.slice import agent_needed
from perdure.engine import requests
from perdure.engine.approvals import decision_of
from perdure.engine.definition import Binding
from perdure.engine.driver import Driver
from perdure.engine.host import Host
from perdure.engine.tickets import RunTicket, Ticket
from perdure.journal import entries as e
from perdure.journal.transcript import RunState
from perdure.ports.store import Change, SessionInfo, Store
from perdure.tools.threads import call_user
from perdure.types.errors import AgentError

_logger = logging.getLogger("perdure")
_RECHECK_SECONDS = 60  # how long a worker that has been seen is taken to be there


def dispatchers(store: Store, temporal: str | Temporal) -> Callable[..., Host]:
    """What makes a runtime's hosts. Wrong settings are refused now."""
    shared(store)
    return partial(Dispatcher, temporal=Temporal._of(temporal))


class Dispatcher(Host):
    """Steps and compactions still run here, since they need what only the caller has."""

    def __init__(self, store: Store, temporal: Temporal, **settings: Any) -> None:
        super().__init__(store, **settings)
        self.shared = shared(store)
        self.scheduler = Scheduler(temporal, self.shared)
        self._searches: dict[str, asyncio.Task[AgentError | None]] = {}
        self._seen: dict[str, float] = {}  # when each agent last had a worker

    @override
    def new_driver(self, info: SessionInfo) -> Driver:
        return super().new_driver(info) if info.parent else _Follower(self, info)

    def search_for_worker(self, agent: str) -> asyncio.Task[AgentError | None]:
        """Ends once the agent has a worker, or with the error to give those who wait for one."""
        search = self._searches.get(agent)
        is_stale = agent not in self._seen or time.monotonic() - self._seen[agent] > _RECHECK_SECONDS
        if search is None or (search.done() and is_stale):
            search = self._searches[agent] = asyncio.create_task(self._search(agent))
        return search

    async def _search(self, agent: str) -> AgentError | None:
        settings = self.scheduler.settings
        left = max(settings.patience, self.shared.address.wait_seconds if agent in self._seen else 0)
        try:
            while not await self.scheduler.has_worker(agent):
                if left <= 0:  # counted, not clocked, so that an outage of Temporal uses none of it
                    return ClusterError(
                        f"No worker has the agent {agent!r} for this store, on the task queue {settings.task_queue!r} "
                        f"of the namespace {settings.namespace!r}. Start one with `perdure worker --agent MODULE:NAME`."
                    )
                await asyncio.sleep(0.5)
                left -= 0.5
        except AgentError as error:
            return error
        self._seen[agent] = time.monotonic()
        return None

    @override
    async def close(self, grace: float) -> None:
        for search in self._searches.values():
            search.cancel()
        await super().close(grace)


class _Follower(Driver):
    """Takes the lease only to journal a decision, an edit or an interrupt. Otherwise it reads when it is told to."""

    def __init__(self, host: Dispatcher, info: SessionInfo) -> None:
        super().__init__(host, info)
        self._dispatcher = host
        self._receiver = Receiver(self)
        self._watches = 0
        self._stop_listening: Callable[[], None] = lambda: None
        self._handed_over: weakref.WeakSet[RunTicket] = weakref.WeakSet()
        self._asked: set[str] = set()  # calls that have been put to the `approve` function
        self._asking: asyncio.Task[None] | None = None

    @override
    def watch(self, notify: Callable[[Change], None]) -> Callable[[], None]:
        def stop() -> None:
            stop_watching()
            self._watches -= 1
            if not self._watches:
                self._stop_listening()

        if not self._watches:
            self._stop_listening = self._dispatcher.shared.listen(self.id, self._receiver.hear)
        self._watches += 1
        stop_watching = super().watch(notify)
        return stop

    @override
    def wake(self) -> None:
        super().wake()
        for ticket in self.runs.values():
            if ticket.is_posted and ticket not in self._handed_over:
                self._handed_over.add(ticket)
                self.host.spawn(self._hand_over(self._agent_of(ticket), ticket))  # which a closing runtime waits for

    def _agent_of(self, ticket: RunTicket) -> str:
        run = self.log.state.run
        return run.agent if run and run.id == ticket.run_id else ticket.binding.agent.name

    async def _hand_over(self, agent: str, ticket: RunTicket | None = None) -> None:
        stored = self.log.stored

        def give_up(error: AgentError | None) -> None:
            is_served = ticket is not None and (ticket.is_done or (ticket.is_flowing and self.log.stored > stored))
            if error is not None and not is_served:
                _logger.warning("Session %r is waiting. %s", self.id, error)
                if ticket is not None:
                    self.finish(
                        ticket, ClusterError(f"{error} The prompt is stored, and runs once a worker can take it.")
                    )
                    self.rest()

        try:
            await self._dispatcher.shared.catch_word()  # so that no live event comes before this process listens
            await self._dispatcher.scheduler.hand_over(self.id, agent)
        except AgentError as error:
            give_up(error)
        else:
            if not self.host.is_closing:
                search = self._dispatcher.search_for_worker(agent)
                search.add_done_callback(lambda done: None if done.cancelled() else give_up(done.result()))

    @override
    async def _try_to_serve(self) -> bool:
        if self.compaction or any(errand.is_posted for errand in self.errands):
            is_served = await super()._try_to_serve()
            if is_served and not self.log.state.active_run and (agent := agent_needed(self)):
                self.host.spawn(self._hand_over(agent))  # a prompt that waited behind the run which has been stopped
        else:
            posted, is_served = self._posted(), True
            self.log.inbox = await self.log.catch_up()
            self._finish_settled(posted)
        run = self.log.state.active_run
        is_decided = any(type(item) is e.ApprovalDecided for item in self.log.inbox.values())
        if run and self.is_stuck and not is_decided and (ticket := self.runs.get(run.id)) and ticket.is_posted:
            self.finish(ticket)
        return is_served

    @override
    def _binding_to_carry_on(self, run: RunState) -> Binding | None:
        return None

    @override
    def _binding_to_start(self, prompt: e.RunStarted, has_run: bool) -> Binding | None:
        return None

    @override
    def _publish(self, seq: int, entry: e.Entry) -> None:
        self._receiver.before(entry)
        super()._publish(seq, entry)
        self._receiver.pass_on()

    @override
    def finish(self, ticket: Ticket, error: BaseException | None = None) -> None:
        """A pause does not end the wait of a caller with an `approve` function, until that has had its say."""
        run = self.log.state.active_run
        if isinstance(ticket, RunTicket) and ticket.binding.approve and not ticket.is_done:
            if error is None and run and run.id == ticket.run_id and (self._asking or self._unasked()):
                self._asking = self._asking or asyncio.create_task(self._ask(ticket), context=ticket.variables.copy())
                return
            self._asked.clear()
            if self._asking is not None:
                self._asking.cancel()
        super().finish(ticket, error)

    def _unasked(self) -> list[e.PendingCall]:
        return [call for call in self.log.state.pending if not call.is_repeat and call.id not in self._asked]

    async def _ask(self, ticket: RunTicket) -> None:
        assert ticket.binding.approve is not None
        failure = None
        try:
            while calls := self._unasked():
                self._asked.add(calls[0].id)
                if decision := decision_of(calls[0], await call_user(ticket.binding.approve, calls[0])):
                    await requests.post(self, e.decision_key(calls[0].id), decision)
                    self._handed_over.discard(ticket)
        except Exception as error:
            failure = error
        finally:
            self._asking = None
        if failure is not None:
            self.finish(ticket, failure)
        self.wake()
