"""`Run`: a handle on the work that one prompt sets off."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Generic, cast

from perdure.context.bus import Subscription
from perdure.engine.core.scope import Caller, Output
from perdure.engine.sessions import requests
from perdure.engine.sessions.host import Host, Hosts
from perdure.engine.sessions.owner import SessionOwner
from perdure.engine.sessions.reading import entries_of_run, report_of
from perdure.engine.sessions.waiters import RunWaiter
from perdure.engine.sessions.workers import nobody_has
from perdure.journal.entries import RunEnded
from perdure.journal.events import source_after, stored_event, unseen_text
from perdure.types.errors import AgentError, ToolError
from perdure.types.event import AgentEvent
from perdure.types.output import AgentOutput, RunError
from perdure.types.time import Duration, duration_ms

_KEPT_UNREAD = 1_000  # events, once it looks as if only the output is wanted


class Run(Generic[Output]):
    """Iterate over it for its events, or await `output()`. The run goes on whether or not anyone does."""

    __slots__ = ("__weakref__", "_caller", "_feed", "_following", "_hosts", "id", "session_id")

    def __init__(
        self,
        hosts: Hosts,
        session_id: str,
        run_id: str,
        caller: Caller,
        waiting: tuple[SessionOwner, RunWaiter] | None = None,
        feed: Subscription | None = None,
    ) -> None:
        """Without `waiting`, the run is left to workers, and nothing of its session is held until it is awaited."""
        self.id, self.session_id = run_id, session_id
        self._hosts, self._caller = hosts, caller
        self._following: tuple[Host, SessionOwner, RunWaiter] | None = waiting and (hosts.here(), *waiting)
        self._feed = feed  # every event so far, for the first reader

    async def output(self) -> AgentOutput[Output]:
        """Wait until the run finishes, parks or is interrupted. Raises `RunError` if it fails."""
        return await self._output(*await self._here())

    async def result(self, timeout: Duration | None = None) -> Output:
        """The typed value. This waits through pauses and waits, and the run stays this caller's while it does.

        Raises `RunError` if the run fails or is interrupted, and `TimeoutError`, which stops nothing.
        """
        seconds = None if timeout is None else duration_ms("timeout", timeout) / 1000
        host, known = self._hosts.here(), self._following
        if known and known[0] is host and type(known[2].ending) is RunEnded:
            return (await self.output()).value
        owner = known[1] if known and known[0] is host else await host.open(self.session_id)
        waiter = await requests.join(owner, known[2] if known else self._follower(), "ends")
        try:
            async with asyncio.timeout(seconds):
                await waiter.wait()
        except TimeoutError:
            if not waiter.is_done:
                raise TimeoutError(f"The run {self.id!r} has not ended, and goes on. {await _why(owner)}") from None
        finally:
            owner.dismiss(waiter)
        self._following = host, owner, waiter
        if known and known[2].ending is not waiter.ending:
            self._feed = None
        return (await self._output(owner, waiter)).value

    async def _output(self, owner: SessionOwner, waiter: RunWaiter) -> AgentOutput[Output]:
        if self._feed is not None:
            self._feed.buffer = _KEPT_UNREAD
        await waiter.wait()
        report, program = await report_of(owner, waiter), self._caller.program
        program = program.reached.get(report.agent, program)
        is_ours = report.agent in program.names or program.parse_answer is not None  # text is never its value
        try:
            if is_ours and report.status == "finished" and (report.answer is None) != (program.parse_answer is None):
                raise ToolError(f"it is {'text' if report.answer is None else 'JSON'}")
            output = report.output(program.parse_answer)
        except ToolError as error:
            raise ToolError(
                f"The stored answer of the run with the key {self.id!r} in session {self.session_id!r} does not fit "
                f"the present output type of {program.name}: {error}. Use a new key, or the type that it had."
            ) from None
        if output.status == "failed":
            raise RunError(output.content.value, output) from waiter.cause
        return cast(AgentOutput[Output], output)

    async def withdraw(self) -> bool:
        """Take the prompt back if it is still queued, and say whether it was."""
        return await requests.withdraw(await self._hosts.here().open(self.session_id), self.id)

    async def __aiter__(self) -> AsyncGenerator[AgentEvent, None]:
        """All of the run's events. A later reader gets the past from the journal, each reply's text in one delta."""
        owner, waiter = await self._here()
        feed, self._feed, live = self._feed, None, owner.live
        if feed is None or feed.missed:
            feed = waiter.feed(live.bus)
            opening, source = live.text_so_far() if waiter.is_flowing else [], live.source
            async for seq, entry in entries_of_run(owner, self.id, waiter.last if waiter.is_done else owner.log.stored):
                if delta := unseen_text(entry, source := source_after(entry, source)):
                    yield delta
                yield stored_event(seq, entry, source)
            for event in opening:
                yield event
        feed.buffer = None
        while (ready := feed.take_ready()) or await feed.arrival():  # which spares a coroutine for each event
            if ready:
                yield ready
        if waiter.ending is None or (type(waiter.ending) is RunEnded and waiter.ending.status == "failed"):
            await self._output(owner, waiter)

    def _follower(self) -> RunWaiter:
        return RunWaiter(self.id, self._caller, may_run=False)

    async def _here(self) -> tuple[SessionOwner, RunWaiter]:
        """The run may have been sent from another event loop, which may since have ended."""
        if (known := self._following) is not None:
            host, owner, waiter = known
            if host.loop is asyncio.get_running_loop() or (waiter.is_done and waiter.error is None):
                return owner, waiter
        owner = await (host := self._hosts.here()).open(self.session_id)
        waiter = await requests.join(owner, known[2] if known else self._follower(), "parks")
        if known and not known[0].is_alive:
            await known[1].callers.release_reservations(keeping_wanted=False)
        self._following, self._feed = (host, owner, waiter), None
        return owner, waiter

    def __repr__(self) -> str:
        return f"<Run {self.id} of session {self.session_id!r}>"


async def _why(owner: SessionOwner) -> str:
    due, services = owner.log.due, owner.services
    if due is not None and not owner.log.reserved and owner.scope is None and due.has_come(services.clock.now_ms()):
        with suppress(AgentError):
            if due.program not in await services.store.offered():
                return nobody_has(due.program)
    return f"Its session is {owner.log.state.status}."


async def resume(
    hosts: Hosts, owner: SessionOwner, run_id: str, caller: Caller, *, retry: bool, takes_over: bool = False
) -> Run[Output]:
    """Without `retry`, a run that has failed stays failed. Without `takes_over`, another agent's is left to it."""
    waiter = requests.expect_run(owner, run_id, caller)
    waiter.takes_over = takes_over
    is_followed = any(one.is_flowing for one in owner.callers.of_run(run_id))
    feed = None if is_followed else waiter.feed(owner.live.bus)
    await requests.resume(owner, waiter, retry=retry)
    return Run(hosts, owner.id, run_id, caller, (owner, waiter), None if waiter.is_done and not waiter.ending else feed)
