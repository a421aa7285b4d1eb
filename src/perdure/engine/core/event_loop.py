"""The event loop on which a workflow's function runs.

It does no I/O and runs only when it is told to. So the engine knows exactly when the function has gone as far as it
can, and `gather`, `wait` and `TaskGroup` take the same course in every replay.
"""

import asyncio
import contextvars
import logging
import time
from asyncio import (  # asyncio's hooks for other event loops
    _enter_task,
    _get_running_loop,
    _leave_task,
    _set_running_loop,
)
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from perdure.types.errors import ConfigError

_BATCH = 10_000  # callbacks, after which the real loop gets a turn
_CLOSING_ROUNDS = 1_000  # each step that a `finally` asks for takes one
_logger = logging.getLogger("perdure")


def require_outside_workflow() -> None:
    if isinstance(_get_running_loop(), WorkflowLoop):
        raise ConfigError(
            "A workflow's own code cannot run an agent or use a runtime, since it is run again in every "
            "replay. Use `await flow.run(agent, input)`, or do this inside a function given to `flow.call`."
        )


class _Callback:
    __slots__ = ("arguments", "context", "function", "is_cancelled", "timer")

    def __init__(
        self, function: Callable[..., object], arguments: tuple[Any, ...], context: contextvars.Context | None
    ) -> None:
        self.function, self.arguments = function, arguments
        self.context = contextvars.copy_context() if context is None else context
        self.is_cancelled = False
        self.timer: asyncio.Future[Any] | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.timer is not None:
            self.timer.cancel()

    def cancelled(self) -> bool:
        return self.is_cancelled


_EventLoop: Any = asyncio.AbstractEventLoop  # of which only what tasks and futures need is here


class WorkflowLoop(_EventLoop):  # type: ignore[misc]
    def __init__(self, start_timer: Callable[[float], "asyncio.Future[Any]"], has_work: Callable[[], None]) -> None:
        """`start_timer` makes a step of each of asyncio's own timers, so that a timeout is replayed as it happened."""
        self._start_timer, self._has_work = start_timer, has_work
        self._real = asyncio.get_running_loop()
        self._ready: deque[_Callback] = deque()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._now = time.monotonic()
        self._is_running = self._is_closed = False
        self.has_given_up = False  # on tasks that have ignored being cancelled

    def run_ready(self) -> bool:
        """Run the function until all of its tasks wait. False: it has more to do, so call this again."""
        if not (ready := self._ready):
            return True
        outer = asyncio.current_task()
        self._now, self._is_running = time.monotonic(), True
        if outer is not None:
            _leave_task(self._real, outer)
        _set_running_loop(self)
        try:
            for _ in range(_BATCH):
                if not ready:
                    return True
                if not (callback := ready.popleft()).is_cancelled:
                    callback.context.run(callback.function, *callback.arguments)
            return False
        finally:
            self._is_running = False
            _set_running_loop(self._real)
            if outer is not None:
                _enter_task(self._real, outer)

    def close(self) -> None:
        """Cancel what is left of the function, so that none of it runs later, when it is collected."""
        self._is_closed = True
        for _ in range(0 if self._real.is_closed() else _CLOSING_ROUNDS):
            for task in list(self._tasks):
                task.cancel()
            if self.run_ready() and not self._tasks:
                return
        self.has_given_up = bool(self._tasks) and not self._real.is_closed()

    def call_soon(self, callback: Any, *args: Any, context: contextvars.Context | None = None) -> Any:
        self._ready.append(scheduled := _Callback(callback, args, context))
        if not self._is_running:
            self._has_work()
        return scheduled

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: contextvars.Context | None = None) -> Any:
        return self._real.call_soon_threadsafe(lambda: self.call_soon(callback, *args, context=context))

    def call_later(self, delay: float, callback: Any, *args: Any, context: contextvars.Context | None = None) -> Any:
        scheduled = _Callback(callback, args, context)
        scheduled.timer = self._start_timer(max(0.0, round(delay, 3)))
        scheduled.timer.add_done_callback(lambda timer: None if timer.cancelled() else self._ready.append(scheduled))
        return scheduled

    def call_at(self, when: float, callback: Any, *args: Any, context: contextvars.Context | None = None) -> Any:
        return self.call_later(when - self._now, callback, *args, context=context)

    def time(self) -> float:
        return self._now

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        options.pop("eager_start", None)
        self._tasks[task := asyncio.Task(coro, loop=self, **options)] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._is_closed:
            _logger.warning("In a workflow: %s", context.get("message"), exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return self._is_closed

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "A workflow's own code cannot do I/O or use threads, since it is run again in every replay. "
            "Move that into a function, and make it a step with `await flow.call(function, …)`."
        )

    run_in_executor = getaddrinfo = getnameinfo = create_connection = create_unix_connection = _refuse
    create_server = create_datagram_endpoint = subprocess_exec = subprocess_shell = _refuse
    add_reader = add_writer = sock_connect = sock_recv = sock_sendall = _refuse
