"""A runtime's open sessions."""

import asyncio
import copy
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from perdure.engine.core import metrics
from perdure.engine.core.abandon import CHILD_RUN, child_id
from perdure.engine.core.event_loop import require_outside_workflow
from perdure.engine.core.log import Log
from perdure.engine.core.scope import Caller, Child
from perdure.engine.core.services import Services, closed_early, runtime_closed
from perdure.engine.sessions import background, requests
from perdure.engine.sessions.owner import SessionOwner, Ties
from perdure.engine.sessions.reading import report_of
from perdure.engine.sessions.workers import StoreWorkers, Workers
from perdure.journal.apply import fold
from perdure.journal.background import is_background
from perdure.journal.due import Inbox, due_of, next_due
from perdure.journal.entries import Entry, InboxItem, RunStarted, run_key
from perdure.journal.report import Report
from perdure.ports.store import NewSession, SessionInfo, Store, no_such_session
from perdure.types.errors import ConfigError, SessionError
from perdure.types.lifecycle import AgentState
from perdure.types.messages import Message

_DELETE_ATTEMPTS = 25


def new_session(
    info: SessionInfo, entries: Sequence[Entry] = (), inbox: dict[str, InboxItem] | None = None
) -> NewSession:
    if not (entries or inbox):
        return NewSession(info)
    state = fold(entries)
    info = replace(info, status=state.status, entries=state.head, total_tokens=state.counters.total_tokens)
    return NewSession(info, entries, inbox or {}, next_due(state, Inbox(inbox), 2**62))


def _require_same_parent(found: SessionInfo, wanted: SessionInfo) -> None:
    if found.parent != wanted.parent:
        raise SessionError(f"The session id {found.id!r} is taken by a part of another session; choose another")


def _is_needed_by(parent: SessionOwner, child: SessionInfo) -> bool:
    """Whether the parent would go on with this child, and so would start it afresh if it were gone."""
    state = parent.log.state
    if any(child.id == child_id(parent.id, call) for call in state.calls.values()):
        return True
    may_retry_steps = state.run is not None and state.run.is_workflow and (state.run.is_active or state.run.can_retry)
    return may_retry_steps and child.status != "finished"


class Host:
    """Belongs to one event loop. A runtime that is used from two has two, which treat each other as processes do."""

    def __init__(self, services: Services, workers: Workers | None = None) -> None:
        self.services, self.store = services, services.store
        self.workers = workers or StoreWorkers(services.store)
        if services.is_stored:
            metrics.observe(services.store)
        self.pid = os.getpid()
        self.loop = asyncio.get_running_loop()
        self.owners: weakref.WeakValueDictionary[str, SessionOwner] = weakref.WeakValueDictionary()

    @property
    def is_alive(self) -> bool:
        return not (self.services.is_closing or self.loop.is_closed()) and self.pid == os.getpid()

    async def open(self, session_id: str, new: NewSession | None = None) -> SessionOwner:
        """The session's one owner in this host, up to date. With `new`, the session is made if it does not exist."""
        self.services.require_open()
        info = await self.store.info(session_id)
        if info is None and new is not None:
            info = new.info if await self.store.create([new]) else await self.store.info(session_id)
        if info is None:
            raise no_such_session(session_id)
        if new is not None:
            _require_same_parent(info, new.info)
        return await self.owner_of(info)

    async def owner_of(self, info: SessionInfo) -> SessionOwner:
        known = self.owners.get(info.id)
        if known is not None and known.info.created_ms == info.created_ms:  # else it was deleted and made again
            known.info = info
            await known.log.catch_up()
            return known
        owner = SessionOwner(self.services, self.workers, info, self._open_child, self._new_ties)
        if info.entries:
            await owner.log.load(info.entries)
        if (other := self.owners.get(info.id)) not in (None, known):  # opened twice at once
            return other
        self.owners[info.id] = owner
        state, live = owner.log.state, owner.live
        values = copy.deepcopy(state.values) if state.values else {}
        live.context.internal = replace(live.context.internal, values=values, json_only=self.services.is_stored)
        live.move_to(AgentState.READY)
        if state.run is not None:
            live.source = state.run.agent
            if state.run.is_parked:
                live.move_to(AgentState.PAUSED)
        if state.background:  # whose news may be in the inbox. Only now is it ready to publish newer entries.
            await owner.log.catch_up()
        return owner

    def _new_ties(self, owner: SessionOwner) -> Ties:
        return background.ties_of(owner, self.open)

    async def _open_child(self, info: SessionInfo) -> Child:
        owner = await self.open(info.id, NewSession(info))
        if owner.task is not None:  # still letting go of its lease
            await asyncio.wait([owner.task])
        return _Child(owner)

    async def add(self, sessions: Sequence[NewSession]) -> SessionOwner:
        session_id = sessions[0].info.id
        if not await self.store.create(sessions):
            raise SessionError(f"There is already a session {session_id!r}; give another id, or delete that one")
        return await self.open(session_id)

    async def enqueue(self, info: SessionInfo, prompt: RunStarted) -> None:
        """Store a prompt for a worker, and its session if that is new, without opening it."""
        self.services.require_open()
        key = run_key(prompt.run_id)
        if not await self.store.create([NewSession(info, (), {key: prompt}, due_of(prompt))]):
            _require_same_parent(await self.store.info(info.id) or info, info)
            await self.store.post(info.id, key, prompt)

    async def delete(self, session_id: str) -> None:
        if (info := await self.store.info(session_id)) and info.parent is not None:
            if is_background(info.id, info.parent):
                await background.cancel(await self.owner_of(info))  # or its conversation would wait for it for ever
            elif _is_needed_by(await self.open(info.parent), info):
                raise SessionError(
                    f"Session {session_id!r} is a part of {info.parent!r}, which has work to finish and could repeat a "
                    "call without it. Delete the outermost session, or wait until that work is through."
                )
        for _ in range(_DELETE_ATTEMPTS):  # whoever has just finished a run may still be letting go
            if lease := await self.store.acquire(session_id):
                break
            await asyncio.sleep(0.02)
        else:
            raise SessionError(f"Session {session_id!r} is running. Interrupt it, then delete it.")
        try:
            await background.cancel_before_deleting(self.store, session_id, self.open)
            await self.store.delete(session_id)
        finally:
            await self.store.release(lease)
        self.services.edits.pop(session_id, None)
        for gone in [one for one in self.owners if one == session_id or one.startswith(f"{session_id}/")]:
            if (owner := self.owners.get(gone)) and await self.store.info(gone) is None:
                del self.owners[gone]
                owner.rest(no_such_session(gone))
                owner.live.move_to(AgentState.SHUTDOWN)

    async def close_from_anywhere(self, grace: float | None) -> None:
        if self.loop is asyncio.get_running_loop():
            await self.close(grace)
        elif self.loop.is_running():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.close(grace), self.loop))

    async def close(self, grace: float | None) -> None:
        """Let the steps that are under way finish, then cancel what is left. Unfinished runs can be resumed."""
        tasks, self.services.is_closing = self.services.tasks, True
        for owner in list(self.owners.values()):
            owner.nudge()
        for stop in list(self.services.on_close):
            stop()
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=grace)
        finally:
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)
            for owner in list(self.owners.values()):
                owner.rest(closed_early(owner.id))
                owner.live.move_to(AgentState.SHUTDOWN)
                await owner.callers.release_reservations()


class _Child(Child):
    def __init__(self, owner: SessionOwner) -> None:
        self.log: Log = owner.log
        self._owner = owner

    async def run_as_child(self, caller: Caller, message: Message, *, retry: bool) -> Report:
        owner = self._owner
        waiter = requests.expect_run(owner, CHILD_RUN, caller)
        waiter.takes_over = True  # the tool that its parent has now is the one that counts
        try:
            await requests.send(owner, waiter, message, retry=retry)
            await waiter.wait()
        except asyncio.CancelledError:
            owner.cut_off(waiter)
            raise
        return await report_of(owner, waiter, if_ended=True)


class Hosts:
    """A runtime's hosts, one for each event loop in each process."""

    def __init__(self, services: Services, new_workers: Callable[[], Workers] | None, grace: float) -> None:
        self.store: Store = services.store
        self.services = services  # of which each host has a copy
        self.grace = grace
        self.is_closed = False
        self._new_workers = new_workers
        self._hosts: dict[asyncio.AbstractEventLoop, Host] = {}

    def here(self) -> Host:
        loop = asyncio.get_running_loop()
        if (host := self._hosts.get(loop)) is None or host.pid != os.getpid():
            require_outside_workflow()
            if self.is_closed:
                raise runtime_closed()
            for other in list(self._hosts.values()):
                if not other.is_alive:
                    self._hosts.pop(other.loop, None)
            self._hosts[loop] = host = Host(changed(self.services), self._new_workers and self._new_workers())
        return host

    async def close(self) -> None:
        self.is_closed = True
        metrics.stop_observing(self.store)
        hosts, self._hosts = [host for host in self._hosts.values() if host.is_alive], {}
        try:
            await asyncio.gather(*(host.close_from_anywhere(self.grace) for host in hosts))
        finally:
            await self.store.close()


class Handle:
    """A session as one caller holds it, from any event loop."""

    def __init__(self, hosts: Hosts, owner: SessionOwner, caller: Caller | None) -> None:
        self.hosts, self.owner, self.caller = hosts, owner, caller
        self._host = hosts.here()

    @property
    def bound(self) -> Caller:
        if self.caller is None:
            raise ConfigError(f"Session {self.owner.id!r} was opened without an agent; use runtime.session(agent, id)")
        return self.caller

    async def here(self) -> SessionOwner:
        """The owner for the running event loop, which need not be the one that opened the session."""
        if (host := self.hosts.here()) is self._host:
            return self.owner
        owner = await host.open(self.owner.id)
        if not self._host.is_alive:
            self.owner, self._host = owner, host
        return owner
