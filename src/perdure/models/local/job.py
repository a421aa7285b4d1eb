"""Blocking work in a thread, seen from the event loop as a stream that can be stopped."""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
POLL_SECONDS = 0.1
_EXIT_SECONDS = 3


class Stopped(BaseException):
    """Unwinds a job that nobody is waiting for. Not an `Exception`, so that no library swallows it on the way."""


class Job:
    """What the blocking work sees. It calls `check` between its steps."""

    def __init__(self) -> None:
        self.stopped = False

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    @contextmanager
    def holding(self, lock: Any) -> Iterator[None]:
        """Wait for a lock, but only for as long as the job is wanted."""
        while not lock.acquire(timeout=POLL_SECONDS):
            self.check()
        try:
            self.check()
            yield
        finally:
            lock.release()


_running: dict[Job, threading.Thread] = {}


async def stream_job(work: Callable[[Job], Iterator[T]]) -> AsyncGenerator[T, None]:
    """Yield what `work` yields in its own thread. Closing this generator stops it at its next `check`."""
    loop, job = asyncio.get_running_loop(), Job()
    items: asyncio.Queue[tuple[T] | BaseException | None] = asyncio.Queue()

    def send(item: tuple[T] | BaseException | None) -> None:
        try:
            loop.call_soon_threadsafe(items.put_nowait, item)
        except RuntimeError:  # the loop has closed
            job.stopped = True

    def run() -> None:
        try:
            for item in work(job):
                send((item,))
            send(None)
        except Stopped:
            send(asyncio.CancelledError())
        except BaseException as error:
            send(error)
        finally:
            _running.pop(job, None)

    thread = _running[job] = threading.Thread(target=run, name="perdure-local", daemon=True)
    thread.start()
    try:
        while (item := await items.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item[0]
    finally:
        job.stopped = True


@atexit.register
def _stop_all() -> None:
    """Let jobs unwind, so that they end the processes that they started and take their bars off the terminal."""
    running, deadline = dict(_running), time.monotonic() + _EXIT_SECONDS
    for job in running:
        job.stopped = True
    with suppress(KeyboardInterrupt):
        for thread in running.values():
            thread.join(max(0, deadline - time.monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
