"""A slice: one worker's turn at one session. It is the ordinary loop, in a host that closes when the time is up."""

from __future__ import annotations

import asyncio

from typing_extensions import override

from perdure.cluster.relay import transmit
from perdure.engine import inbox
from perdure.engine.definition import Binding
from perdure.engine.driver import Driver
from perdure.engine.execution import Execution
from perdure.engine.host import DepsFactory, Host
from perdure.engine.tickets import Ticket
from perdure.journal.entries import RunStarted
from perdure.journal.transcript import RunState
from perdure.ports.store import SessionInfo
from perdure.stores.postgres.store import PostgresStore
from perdure.types.errors import NotFoundError, SessionError


def agent_needed(driver: Driver) -> str | None:
    """Whose turn it is, as the journal and the inbox stood when they were last read."""
    if run := driver.log.state.active_run:
        return None if driver.is_stuck else run.agent
    prompt = inbox.next_prompt(driver.log.inbox)
    return prompt.agent if prompt else None


class _SliceDriver(Driver):
    """Serves every run of one agent, whoever has asked for it."""

    def __init__(self, host: Slice, info: SessionInfo) -> None:
        super().__init__(host, info)
        self._slice = host

    @override
    def _binding_to_carry_on(self, run: RunState) -> Binding | None:
        return self._slice.binding if agent_needed(self) == self._slice.binding.agent.name else None

    @override
    def _binding_to_start(self, prompt: RunStarted, has_run: bool) -> Binding | None:
        return self._slice.binding if prompt.agent == self._slice.binding.agent.name else None

    @override
    async def _serve(self) -> None:
        await super()._serve()
        if not (self.host.is_closing or self.log.inbox_has_changed):
            self._slice.next_agent = agent_needed(self)
            self._slice.end()


class Slice(Host):
    def __init__(self, store: PostgresStore, binding: Binding, deps: DepsFactory | None) -> None:
        super().__init__(store, deps=deps)
        self.binding = binding
        self.next_agent: str | None = binding.agent.name  # until it is seen that this one has no more to do
        self._store = store

    @override
    def new_driver(self, info: SessionInfo) -> Driver:
        return super().new_driver(info) if info.parent else _SliceDriver(self, info)

    def end(self) -> None:
        """Start no further step."""
        self.is_closing = True
        for driver in list(self.drivers.values()):
            driver.nudge()

    async def run(self, session_id: str, seconds: float) -> str | None:
        """Work until there is nothing to do or the time is up, and return the agent that is needed next."""
        try:
            await self._work(await self.open(session_id), seconds)
        except NotFoundError:  # it has been deleted
            return None
        except SessionError:
            if not self.is_closing:
                raise
        return self.next_agent

    async def _work(self, driver: Driver, seconds: float) -> None:
        _held = transmit(driver, self._store)
        driver.errands.append(ticket := Ticket(""))  # keeps the driver trying for the lease, and takes its errors
        driver.wake()
        timer = asyncio.create_task(self._end_after(driver, seconds))
        try:
            await ticket.wait()
        finally:
            timer.cancel()
            await self.close(0)

    async def _end_after(self, driver: Driver, seconds: float) -> None:
        await asyncio.sleep(seconds)
        while driver.execution and _has_timeout(driver.execution):
            await asyncio.sleep(0.1)
        self.end()


def _has_timeout(execution: Execution) -> bool:
    """`timeout_ms` bounds one execution, so a new slice would start it again."""
    children = [child.execution for child in execution.children.values() if child.execution]
    return execution.ctx.config.timeout_ms is not None or any(map(_has_timeout, children))
