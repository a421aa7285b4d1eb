"""`SimulatedRuntime`: for testing workflows that wait for days."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from perdure.engine.core.scope import Caller, Deps, Output, Runnable
from perdure.engine.core.services import Clock, DepsFactory
from perdure.journal.background import is_background
from perdure.journal.due import Due, next_due
from perdure.ports.store import Query, SessionInfo
from perdure.run import Run, resume
from perdure.runtime import Runtime
from perdure.session import Session
from perdure.types.output import RunError
from perdure.types.text import now_ms
from perdure.types.time import Duration, duration_ms, time_ms, to_datetime


class _SkippingClock(Clock):
    """It runs as the real one does, and can also jump ahead."""

    def __init__(self) -> None:
        self._ahead_ms = 0
        self._timers: dict[object, Callable[[], None]] = {}

    def now_ms(self) -> int:
        return now_ms() + self._ahead_ms

    def call_at(self, ms: int, callback: Callable[[], None]) -> Callable[[], None]:
        def cancel() -> None:
            self._timers.pop(cancel, None)
            cancel_real()

        cancel_real = super().call_at(ms, callback)
        self._timers[cancel] = callback
        return cancel

    def skip_to(self, ms: int) -> None:
        self._ahead_ms += max(0, ms - self.now_ms())
        for callback in list(self._timers.values()):  # each looks at the time, and sets its timer again
            callback()


class SimulatedRuntime(Runtime):
    """A `Runtime` whose clock can be moved on.

    Args:
        replay_every_step: Start each workflow's function afresh after every step, and fail its run if it then asks
            for other steps than it did before.
    """

    def __init__(
        self, store: str | None = None, *, deps: DepsFactory | None = None, replay_every_step: bool = True
    ) -> None:
        super().__init__(store, deps=deps)
        self._clock = self.internal.services.clock = _SkippingClock()
        self.internal.services.replays_every_step = replay_every_step
        self._callers: dict[tuple[str, str], Caller] = {}  # by session and name, the latest that the test has made

    @property
    def now(self) -> datetime:
        return to_datetime(self._clock.now_ms())

    async def session(
        self, agent: Runnable[Output, Deps], id: str | None = None, **options: Any
    ) -> Session[Output, Deps]:
        session = await super().session(agent, id, **options)
        self._callers |= {(session.id, name): session.internal.bound for name in agent.internal.names}
        return session

    async def start(self, agent: Runnable[Output, Any], input: object = None, **options: Any) -> Run[Output]:
        run = await super().start(agent, input, **options)
        for name in agent.internal.names:
            self._callers.setdefault((run.session_id, name), Caller(agent.internal))
        return run

    async def advance(self, by: Duration | datetime = 0) -> None:
        """Move the clock on by so much, or to a time, and stop at each deadline on the way to run what is then due.

        It returns once every run has ended or parked. With no argument, it runs what has been signalled or decided.
        """
        clock = self._clock
        end = time_ms("The time", by) if isinstance(by, datetime) else clock.now_ms() + duration_ms("The time", by)
        while found := await self._next_due(end):
            session_id, due, caller = found
            clock.skip_to(due.at_ms or 0)
            owner = await self.internal.here().open(session_id)
            run: Run[Any] = await resume(self.internal, owner, due.run_id, caller, retry=False)
            with suppress(RunError):  # the test sees that in the run's own result
                await run.output()
        clock.skip_to(end)

    async def _next_due(self, end: int) -> tuple[str, Due, Caller] | None:
        host, end, found = self.internal.here(), max(end, self._clock.now_ms()), []
        for info in await host.store.sessions(Query(due_by=end, limit=2**31 - 1)):
            inbox = await (log := (await host.owner_of(info)).log).catch_up()
            due = next_due(log.state, inbox, now := log.clock.now_ms())
            if due and due.has_come(max(end, now)) and (caller := self._caller_for(info, due)):
                found.append((info.id, due, caller))
        return min(found, key=lambda one: one[1].at_ms or 0, default=None)

    def _caller_for(self, info: SessionInfo, due: Due) -> Caller | None:
        """A background call goes on with its conversation's, but has a context of its own."""
        if not is_background(info.id, info.parent):
            return self._callers.get((info.id, due.program))
        caller = self._callers.get((info.parent or "", due.program))
        return caller and caller.lent()
