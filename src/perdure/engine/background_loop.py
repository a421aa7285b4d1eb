"""The way in for sync code: one event loop in a background thread.

It lasts as long as the process, so connections are reused, and it does not mind a loop that is running in the caller's.
"""

import asyncio
import atexit
import concurrent.futures
import contextvars
import os
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from perdure.engine.core.event_loop import require_outside_workflow
from perdure.types.errors import ConfigError

T = TypeVar("T")
_CLEAN_UP_SECONDS = 10


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="perdure-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # which cancels and finalises what is left
            while not self._is_closing:
                with suppress(SystemExit, KeyboardInterrupt):  # raised by user code, and passed on to its own caller
                    self._loop.run_forever()

    @property
    def is_here(self) -> bool:
        return threading.current_thread() is self._thread

    def run(self, work: Awaitable[T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        tasks: list[asyncio.Task[None]] = []

        async def carry_out() -> None:
            try:
                outcome.set_result(await work)
            except BaseException as error:
                outcome.set_exception(error)

        self._loop.call_soon_threadsafe(lambda: tasks.append(self._loop.create_task(carry_out())))
        try:
            return outcome.result()
        finally:
            if not outcome.done():  # Ctrl-C, or a time limit's signal
                self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                concurrent.futures.wait([outcome], _CLEAN_UP_SECONDS)

    def close(self) -> None:
        self._is_closing = True
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLEAN_UP_SECONDS)


_loops: dict[int, BackgroundLoop] = {}  # by process, since a thread does not survive a fork
# Set for all that is started by async code which has called `run_sync` on the background loop itself, and so blocks it.
_is_blocked = contextvars.ContextVar("perdure_loop_is_blocked", default=False)


def run_blocking(work: Awaitable[T]) -> T:
    try:
        require_outside_workflow()
    except ConfigError:
        if asyncio.iscoroutine(work):
            work.close()
        raise
    if (background := _loops.get(pid := os.getpid())) is None:
        made = contextvars.Context().run(BackgroundLoop)
        if (background := _loops.setdefault(pid, made)) is not made:
            made.close()
    if not (background.is_here or _is_blocked.get()):
        return background.run(work)
    spare, token = BackgroundLoop(), _is_blocked.set(True)
    try:
        return spare.run(work)
    finally:
        _is_blocked.reset(token)
        spare.close()


@atexit.register
def _close() -> None:
    if background := _loops.pop(os.getpid(), None):
        background.close()
