"""A slice is one worker's turn at one session: the ordinary owner, asked to yield when the time is up."""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from perdure.engine.core.scope import Caller, Program
from perdure.engine.sessions.execution import DepsError
from perdure.engine.sessions.host import Host
from perdure.engine.sessions.owner import SessionOwner
from perdure.engine.sessions.waiters import WorkerWaiter
from perdure.journal.due import Due
from perdure.ports.store import SessionInfo
from perdure.scheduling.scheduler import Dispatcher
from perdure.types.errors import AgentError, NotFoundError, describe

_FIRST_DELAY_MS, _LONGEST_DELAY_MS = 500, 30_000
_DEPS_ATTEMPTS = 8  # about a minute and a half, after which the factory's failure is the run's
_REST_STEP, _LONGEST_REST = 0.05, 5.0  # seconds that a place stays empty, for each slice in a row that has failed
_MOST_REMEMBERED = 100_000  # sessions whose last slice here failed
_logger = logging.getLogger("perdure")


class Slices:
    """Those that one worker has under way."""

    def __init__(self, host: Host, programs: Mapping[str, Program], seconds: float) -> None:
        self.host, self.names = host, list(programs)
        self.tasks: set[asyncio.Task[Due | None]] = set()
        self._callers = {name: Caller(program, waits_for_deps=True) for name, program in programs.items()}
        self._seconds = seconds
        self._under_way: dict[WorkerWaiter, SessionOwner] = {}
        self._failures: Counter[str] = Counter()  # in a row, by session
        self._failures_in_a_row = 0  # of any sessions
        self._stopping = asyncio.Event()

    def start(
        self, session: SessionInfo | str, observe: Callable[[SessionOwner], object] | None = None
    ) -> "asyncio.Task[Due | None]":
        """The task gives what is due in the session afterwards. What `observe` returns is held until then."""
        self.tasks.add(task := asyncio.create_task(self._run(session, observe), context=contextvars.Context()))
        task.add_done_callback(self.tasks.discard)
        return task

    async def _run(self, session: SessionInfo | str, observe: Callable[[SessionOwner], object] | None) -> Due | None:
        session_id = session if isinstance(session, str) else session.id
        try:
            owner = await (self.host.open(session) if isinstance(session, str) else self.host.owner_of(session))
            _held = observe and observe(owner)
            due = await self._work(owner)
        except NotFoundError:  # it has been deleted
            due = None
        except (asyncio.CancelledError, KeyboardInterrupt):
            raise
        except BaseException as error:
            await self._try_later(session_id, error)
            return None
        del self._failures[session_id]
        self._failures_in_a_row = 0
        return due

    async def _work(self, owner: SessionOwner) -> Due | None:
        callers = self._callers
        if self._failures[owner.id] >= _DEPS_ATTEMPTS:
            callers = {name: replace(caller, waits_for_deps=False) for name, caller in callers.items()}
        owner.callers.add(waiter := WorkerWaiter(callers))
        waiter.is_slice_over, self._under_way[waiter] = self._stopping.is_set(), owner
        timer = asyncio.get_running_loop().call_later(self._seconds, owner.end_slice, waiter)
        try:
            owner.work_for(waiter)
            await waiter.wait()
        finally:
            timer.cancel()
            del self._under_way[waiter]
        return owner.log.due if waiter.is_slice_over and waiter.has_had_lease else None

    async def _try_later(self, session_id: str, error: BaseException) -> None:
        services = self.host.services
        if services.is_closing:
            return
        delay = min(_FIRST_DELAY_MS << min(self._failures[session_id], 10), _LONGEST_DELAY_MS)
        self._failures[session_id] += 1
        self._failures_in_a_row += 1
        if len(self._failures) > _MOST_REMEMBERED:  # another worker may have finished them
            del self._failures[next(iter(self._failures))]
        bug = error.__cause__ if isinstance(error, DepsError) else None if isinstance(error, AgentError) else error
        _logger.error("Session %r is tried again in %g s: %s", session_id, delay / 1000, describe(error), exc_info=bug)
        with suppress(AgentError):
            await services.store.postpone(session_id, services.clock.now_ms() + delay)
        with suppress(TimeoutError):  # a fault that every session shares must not be tried on the whole queue at once
            async with asyncio.timeout(min(self._failures_in_a_row * _REST_STEP, _LONGEST_REST)):
                await self._stopping.wait()

    def stop(self) -> None:
        """Start no further step."""
        self._stopping.set()
        for waiter, owner in self._under_way.items():
            owner.end_slice(waiter)

    async def drain(self, grace: float | None) -> None:
        """Let the steps under way finish, and after `grace` seconds cut them off."""
        self.stop()
        try:
            if self.tasks:
                await asyncio.wait(self.tasks, timeout=grace)
        finally:
            for waiter, owner in self._under_way.items():
                owner.abort(waiter)
            if self.tasks:
                await asyncio.wait(self.tasks)


class InProcess(Dispatcher):
    """Runs each claimed session in this process."""

    limits_each_program = False

    def __init__(self, slices: Slices) -> None:
        self._slices = slices

    async def connect(self) -> None:
        """The store is all that it needs."""

    async def serve(self) -> None:
        await asyncio.Event().wait()

    def dispatch(self, info: SessionInfo, due: Due) -> "asyncio.Task[Due | None]":
        return self._slices.start(info)

    async def close(self) -> None:
        """It holds nothing."""
