"""What the sessions of one runtime share."""

from __future__ import annotations

import asyncio
import copy
import os
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from msgspec.structs import replace

from perdure.engine.driver import Driver
from perdure.journal.apply import fold
from perdure.journal.entries import Entry
from perdure.ports.store import NewSession, SessionInfo, Store, no_such_session
from perdure.types.errors import SessionError
from perdure.types.lifecycle import AgentState

DepsFactory = Callable[[str, dict[str, Any]], Any]
_DELETE_ATTEMPTS = 25


def new_session(info: SessionInfo, entries: Sequence[Entry]) -> NewSession:
    if not entries:
        return NewSession(info)
    state = fold(entries)
    return NewSession(
        replace(info, status=state.status, entries=state.head, total_tokens=state.counters.total_tokens), entries
    )


class Host:
    """Belongs to one event loop. A runtime that is used from two has two, which treat each other as processes do."""

    def __init__(
        self, store: Store, *, is_stored: bool = True, deps: DepsFactory | None = None, max_runs: int | None = None
    ) -> None:
        self.store = store
        self.is_stored = is_stored  # False for a run that is thrown away when it ends
        self.deps = deps
        self.slots = asyncio.Semaphore(max_runs) if max_runs else None
        self.is_closing = False
        self.pid = os.getpid()
        self.loop = asyncio.get_running_loop()
        self.drivers: weakref.WeakValueDictionary[str, Driver] = weakref.WeakValueDictionary()
        self.tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_alive(self) -> bool:
        return not (self.is_closing or self.loop.is_closed()) and self.pid == os.getpid()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def new_driver(self, info: SessionInfo) -> Driver:
        return Driver(self, info)

    async def open(self, session_id: str, new: NewSession | None = None) -> Driver:
        """The session's one driver in this host, up to date. With `new`, the session is made if it does not exist."""
        self.require_open()
        info = await self.store.info(session_id)
        if info is None and new is not None:
            info = new.info if await self.store.create([new]) else await self.store.info(session_id)
        if info is None:
            raise no_such_session(session_id)
        if new is not None and info.parent != new.info.parent:
            raise SessionError(f"The session id {session_id!r} is taken by a part of another session; choose another")
        known = self.drivers.get(session_id)
        if known is not None and known.info.created_ms == info.created_ms:  # else it was deleted and made again
            known.info = info
            await known.log.catch_up()
            return known
        driver = self.new_driver(info)
        if info.entries:
            await driver.log.load(info.entries)
        if (other := self.drivers.get(session_id)) not in (None, known):  # opened twice at once
            return other
        self.drivers[session_id] = driver
        state, live = driver.log.state, driver.live
        live.context._values.update(copy.deepcopy(state.values))
        live.context._json_only = self.is_stored
        live.move_to(AgentState.READY)
        if state.run and state.run.status == "paused":
            live.move_to(AgentState.PAUSED)
        return driver

    async def delete(self, session_id: str) -> None:
        for _ in range(_DELETE_ATTEMPTS):  # whoever has just finished a run may still be letting go
            if lease := await self.store.acquire(session_id):
                break
            await asyncio.sleep(0.02)
        else:
            raise SessionError(f"Session {session_id!r} is running. Interrupt it, then delete it.")
        try:
            await self.store.delete(session_id)
        finally:
            await self.store.release(lease)
        for gone in [one for one in self.drivers if one == session_id or one.startswith(f"{session_id}/")]:
            if (driver := self.drivers.get(gone)) and await self.store.info(gone) is None:
                del self.drivers[gone]
                driver.rest(no_such_session(gone))
                driver.live.move_to(AgentState.SHUTDOWN)

    def require_open(self) -> None:
        if self.is_closing:
            raise SessionError("The runtime is closed. Use its sessions inside `async with Runtime(…)`.")

    @staticmethod
    def closed_error(session_id: str) -> SessionError:
        return SessionError(f"The runtime closed before session {session_id!r} was done. Nothing is lost: resume it.")

    async def close_from_anywhere(self, grace: float) -> None:
        if self.loop is asyncio.get_running_loop():
            await self.close(grace)
        elif self.loop.is_running():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.close(grace), self.loop))

    async def close(self, grace: float) -> None:
        """Let the steps that are under way finish, then cancel what is left. Unfinished runs can be resumed."""
        self.is_closing = True
        for driver in list(self.drivers.values()):
            driver.nudge()
        try:
            if self.tasks:
                await asyncio.wait(self.tasks, timeout=grace)
        finally:
            for task in self.tasks:
                task.cancel()
            if self.tasks:
                await asyncio.wait(self.tasks)
            for driver in list(self.drivers.values()):
                driver.rest(self.closed_error(driver.id))
                driver.live.move_to(AgentState.SHUTDOWN)
