"""Calling user code that may be sync or async."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 30


class _Workers:
    """Threads for blocking functions.

    Unlike the standard executor's, they are as many as the calls, so that none waits behind another, and they are
    daemons, so that a call abandoned by an interrupt cannot keep the process alive.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="perdure-tool", daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
                self._idle.release()
            except queue.Empty:
                if self._idle.acquire(blocking=False):  # else a job is on its way to this thread
                    return


_workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.reset)


def settle(future: asyncio.Future[T], result: Any = None, error: BaseException | None = None) -> None:
    """Complete a future, unless its waiter has given up."""
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:  # a future cannot hold StopIteration
        future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run a blocking function in a thread, with the caller's context variables."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    context = contextvars.copy_context()

    def job() -> None:
        if future.cancelled():
            return
        result, error = None, None
        try:
            result = context.run(function, *args, **kwargs)
        except BaseException as raised:
            error = raised
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, future, result, error)

    _workers.submit(job)
    return await future


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one in a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result
