"""What ties a conversation to the sessions of its background calls.

Each has a lease and a due time of its own, so neither holds the other up. They tell each other things only through
their inboxes, and always before the commit after which the teller would no longer be due. So a crash repeats a
message, which its key or its number makes harmless, and never loses one.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from perdure.engine.core import inbox
from perdure.engine.core.abandon import abandon_calls
from perdure.engine.core.background import prompt_of, result_in, start_in, step_of
from perdure.engine.core.scope import Caller, current
from perdure.engine.sessions import requests
from perdure.engine.sessions.background_signals import forward_signals, take_back_signals, waits_for_signal
from perdure.engine.sessions.owner import SessionOwner, Ties
from perdure.engine.sessions.waiters import RunWaiter, Until, Waiter
from perdure.journal import entries as e
from perdure.journal.background import is_background, origin_of, session_of, unfinished
from perdure.journal.due import Due
from perdure.journal.entries import BACKGROUND_RUN
from perdure.ports.store import NewSession, Query, SessionInfo, Store
from perdure.types.errors import NotFoundError, describe
from perdure.types.text import new_id

Open = Callable[[str], Awaitable[SessionOwner]]
_ALL = 2**31 - 1
_logger = logging.getLogger("perdure")


class _Unattended(RunWaiter):
    """Keeps a run for a caller who is not waiting for it: a background call, or the run that its outcome wakes."""

    def __init__(self, owner: SessionOwner, run_id: str, caller: Caller, until: Until) -> None:
        super().__init__(run_id, caller, until=until)
        self._owner = owner
        self.variables.run(current.set, None)  # it is no part of the run that has started it
        owner.callers.add(self)

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(error)
        owner, services = self._owner, self._owner.services
        if error is not None and not (services.is_closing or isinstance(error, NotFoundError)):
            _logger.warning("Session %r is left for a worker, or a resume: %s", owner.id, describe(error))
        if owner.is_background and not services.is_stored and type(self.ending) is not e.RunEnded:
            services.spawn(cancel(owner))  # nobody can reach it to give it what it waits for


def _sender(owner: SessionOwner) -> Caller | None:
    """Whose run is under way here, unless it is a worker's, which leaves what follows to the scheduler."""
    if (caller := owner.sender) is None or owner.services.is_closing:
        return None
    return _lent(owner, caller)


def _lent(owner: SessionOwner, caller: Caller) -> Caller:
    lent = caller.lent()
    return replace(lent, deps=owner.live.context.deps) if lent.deps is None else lent


async def cancel(child: SessionOwner) -> None:
    await requests.interrupt(child, BACKGROUND_RUN)


class Conversation(Ties):
    """The side of the session that makes the calls."""

    def __init__(self, owner: SessionOwner, open_session: Open) -> None:
        self._owner, self._log, self._open = owner, owner.log, open_session
        self._has_session: set[str] = set()
        self._signals_checked_under: object = None  # a lease
        self._adopted_in: tuple[str, int] | None = None  # a run, and when it last started or resumed

    async def open(self, call_id: str) -> SessionOwner:
        return await self._open(session_of(self._owner.id, call_id))

    async def tend(self) -> bool:
        log = self._log
        await self._create_sessions()
        if (run := log.state.run) and (run.id, run.due_since) != self._adopted_in and (caller := _sender(self._owner)):
            self._adopted_in = run.id, run.due_since
            await self.adopt(caller, only_due=True)
        for key, item in list(log.inbox.items.items()):
            if type(item) is e.BackgroundWaiting:
                log.take(key, item)
                if (call := log.state.background.get(item.call_id)) and item.as_of > call.as_of:
                    log.stage(item)
        await forward_signals(log, may_be_half_done=self._signals_checked_under != log.lease)
        self._signals_checked_under = log.lease
        has_changed = await self._take_outcomes()
        await log.flush()
        return has_changed

    async def before(self, ending: e.Ending) -> None:
        log, services = self._log, self._owner.services
        await log.flush()
        await self._create_sessions()
        if type(ending) is e.RunEnded and (ending.status == "interrupted" or not services.is_stored):
            assert log.state.run is not None
            calls = unfinished(log.state, log.inbox)
            await self.cancel([call_id for call_id, call in calls.items() if call.seq > log.state.run.start])

    async def _take_outcomes(self) -> bool:
        """One that is left in the inbox starts a run once the session is idle."""
        log, state, took = self._log, self._log.state, False
        for key, item in list(log.inbox.items.items()):
            if type(item) is not e.BackgroundFinished or not (call := state.background.get(item.call_id)):
                continue
            self._has_session.discard(item.call_id)
            if call.signalled:
                await take_back_signals(log, item.call_id)
            if (run := state.active_run) is None:
                fits = not item.wakes
            elif run.answer is not None:  # which is for its user, and is not replaced by one to this
                fits = not (self._owner.services.is_stored or state.calls)
            else:
                is_asked_again = run.answer_before_steering is None  # else a guard may yet deny that steering
                follows_prompt = not run.turns and run.start in [slot.ref[0] for slot in state.window.slots[-1:]]
                fits = is_asked_again and call.is_told and not (follows_prompt or state.calls or run.is_workflow)
            if fits:
                inbox.stage_outcome(log, key, item)
                took = True
        return took

    async def _create_sessions(self) -> None:
        """The model is asked again only after this, so a call that it has been told of has its session."""
        for call_id, call in list(self._log.state.background.items()):
            if not (call.is_told or call_id in self._has_session):
                await self._create_session(call.start)
                self._has_session.add(call_id)

    async def _create_session(self, start: e.BackgroundStarted) -> None:
        owner, store, caller = self._owner, self._log.store, _sender(self._owner)
        info = SessionInfo(session_of(owner.id, start.call_id), start.agent, "new", owner.info.metadata, owner.id)
        key, now, values = e.run_key(BACKGROUND_RUN), owner.services.clock.now_ms(), self._log.state.values
        prompt = e.RunStarted(
            BACKGROUND_RUN, start.agent, prompt_of(start), has_deps=start.has_deps, is_background=True
        )
        entries: list[e.Entry] = [e.ValuesChanged(values)] if values else []
        due = None
        if (held := start.held) is not None:  # so that it can be decided before anyone has run it
            entries += [
                prompt,
                step_of(start),
                e.ApprovalRequested(held, start.tool_version),
                e.RunPaused(prompt.run_id),
            ]
            expires_ms = None if held.expires_at is None else round(held.expires_at.timestamp() * 1000)
            info, due = replace(info, status="paused"), Due(expires_ms, start.agent, BACKGROUND_RUN)
        entries = [replace(entry, at=now) for entry in entries]
        is_new = await store.create([NewSession(replace(info, entries=len(entries)), entries, {}, due)])
        if not is_new and await store.find(info.id, key) is not None:
            return
        unposted = None if held else replace(prompt, at=now)
        if caller is not None:
            await self._keep(await self._open(info.id), caller, unposted)
        elif unposted is not None:
            await store.post(info.id, key, unposted)

    async def _keep(self, child: SessionOwner, caller: Caller, prompt: e.RunStarted | None = None) -> None:
        """While it waits it is only rows, unless it needs this process: for its `deps`, or for want of a worker."""
        services = child.services
        until: Until = "ends" if services.is_stored else "needs_others"
        if services.is_stored and caller.deps is None and child.info.agent in await services.store.offered():
            until = "parks"
        if not services.is_stored and (scope := self._owner.scope):  # where values need not be JSON
            child.live.context.internal.values.update(scope.ctx.internal.values)
        if child.callers.of_run(BACKGROUND_RUN):
            return
        waiter = _Unattended(child, BACKGROUND_RUN, caller, until)
        if prompt is not None:
            await requests.submit(child, waiter, prompt)
            return
        if child.log.state.active_run and until == "ends":  # before a decision can make it due for anyone else
            await services.store.reserve(child.callers.reservation_for(BACKGROUND_RUN))
        child.work_for(waiter, expects_work=False)

    async def adopt(self, caller: Caller, *, only_due: bool = False) -> None:
        """Carry on those of this caller's agent whose sender has gone."""
        owner, services = self._owner, self._owner.services
        due_by = services.clock.now_ms() if only_due else None
        query = Query(parent=owner.id, due_by=due_by, programs=caller.program.names, limit=_ALL)
        live = {session_of(owner.id, call_id) for call_id in self._log.state.background}
        for info in await services.store.sessions(query):
            if info.id in live and BACKGROUND_RUN not in (await services.store.tail(info.id, None)).reserved:
                await self._keep(await self._open(info.id), _lent(owner, caller))

    async def cancel(self, call_ids: list[str]) -> None:
        async def cancel_one(call_id: str) -> None:
            if self._owner.services.is_closing:
                request = e.Interrupt(BACKGROUND_RUN, at=self._owner.services.clock.now_ms())
                await self._log.store.post(session_of(self._owner.id, call_id), f"interrupt:{new_id()}", request)
            else:
                await cancel(await self.open(call_id))

        await asyncio.gather(*map(cancel_one, call_ids))

    async def have_tended(self, call_id: str) -> None:
        """Wait until the session's owner, perhaps this process, has looked at its background calls."""
        await requests.post_and_wait(self._owner, f"background:{new_id()}", e.BackgroundWaiting(call_id, as_of=0))


class BackgroundSession(Ties):
    """The side of a background session."""

    def __init__(self, owner: SessionOwner, open_session: Open) -> None:
        self._owner, self._log, self._open = owner, owner.log, open_session
        self._parent_id, self._call_id = origin_of(owner.id)
        self._reported: set[str] | None = None

    async def tend(self) -> bool:
        """Tell the conversation what it waits for, if that has changed. Call it when all is stored."""
        state, services = self._log.state, self._owner.services
        waits = tuple(state.waits.values()) if state.active_run else ()
        report = e.BackgroundWaiting(self._call_id, self._log.stored, tuple(state.pending), waits)
        if (ids := _ids(report.pending, waits)) == self._reported:
            return False
        key = f"background:{self._call_id}:{report.as_of}"
        if services.is_closing and not any(wait.kind == "signal" for wait in waits):
            await services.store.post(self._parent_id, key, report)
            return False
        parent = await self._open(self._parent_id)
        call = unfinished(parent.log.state, await parent.log.catch_up()).get(self._call_id)
        if call is not None and ids != _ids(call.pending, call.waits):
            await requests.post(parent, key, report)
            _have_taken_in(parent, key)
        if call is not None and waits_for_signal(waits, await parent.log.peek()):
            await conversation_of(parent).have_tended(self._call_id)
        self._reported = ids
        return False

    async def before(self, ending: e.Ending) -> None:
        log, services = self._log, self._owner.services
        if type(ending) is e.RunEnded and ending.error is not None:
            await abandon_calls(log, ending.error.rstrip("."))
        await log.flush()
        if type(ending) is not e.RunEnded:
            await self.tend()
            return
        outcome, key, caller = await self._outcome(ending), e.run_key(self._call_id), _sender(self._owner)
        if caller is not None and outcome.wakes and services.is_stored:
            parent = await self._open(self._parent_id)
            await requests.submit(parent, _Unattended(parent, self._call_id, caller, "parks"), outcome)
            return
        await services.store.post(self._parent_id, key, outcome)
        if not (outcome.wakes or services.is_closing):
            parent = await self._open(self._parent_id)
            if not (parent.log.state.active_run or parent.scope):  # else that run takes it in
                _have_taken_in(parent, key)

    async def _outcome(self, ending: e.RunEnded) -> e.BackgroundFinished:
        state = self._log.state
        start, is_cancelled = start_in(state.window.slots[0].message), ending.status == "interrupted"
        why = ending.error or "it was cancelled"
        result = await result_in(self._log) or e.ToolFinished(start.call_id, start.name, f"Not run: {why}.", "rejected")
        if result.is_error and ending.status != "finished":
            result = replace(result, content=result.content.replace("the run was interrupted", why.rstrip(".")))
        result = replace(result, unknown=tuple(sorted(state.unknown)))
        now = self._owner.services.clock.now_ms()
        return e.BackgroundFinished(
            result, start.first_agent or start.agent, start.has_deps, wakes=not is_cancelled, at=now
        )


def _ids(pending: tuple[e.PendingCall, ...], waits: tuple[e.WaitStarted, ...]) -> set[str]:
    return {call.id for call in pending} | {wait.wait_id for wait in waits}


def _have_taken_in(owner: SessionOwner, key: str) -> None:
    """No worker looks at an idle session for an item that starts no run."""
    owner.callers.add(waiter := Waiter(key))
    owner.work_for(waiter)


def ties_of(owner: SessionOwner, open_session: Open) -> Ties:
    return (BackgroundSession if owner.is_background else Conversation)(owner, open_session)


def conversation_of(owner: SessionOwner) -> Conversation:
    ties = owner.ties
    assert isinstance(ties, Conversation)
    return ties


async def holder_of(owner: SessionOwner, item_id: str, key: str) -> SessionOwner | None:
    """The background session that waits for this decision or answer, or that has had it."""
    if owner.info.parent is not None:
        return None
    for call_id, call in unfinished(owner.log.state, await owner.log.catch_up()).items():
        if item_id in _ids(call.pending, call.waits):
            if call.as_of == 0 and await owner.log.store.info(session_of(owner.id, call_id)) is None:
                await conversation_of(owner).have_tended(call_id)
            return await conversation_of(owner).open(call_id)
    for info in await owner.log.store.sessions(Query(parent=owner.id, limit=_ALL)):
        if is_background(info.id, owner.id) and await owner.log.store.find(info.id, key):
            return await conversation_of(owner).open(origin_of(info.id)[1])
    return None


async def cancel_before_deleting(store: Store, session_id: str, open_session: Open) -> None:
    infos = await store.sessions(Query(parent=session_id, limit=_ALL))
    live = [info.id for info in infos if is_background(info.id, session_id) and info.status in ("new", "running")]
    await asyncio.gather(*map(cancel, [await open_session(one) for one in live]))


async def cancel_tasks(owner: SessionOwner, call_id: str | None = None) -> bool:
    """All of them by default. Says whether any was under way."""
    calls = unfinished(owner.log.state, await owner.log.catch_up())
    if not (wanted := [one for one in calls if call_id in (None, one)]):
        return False
    if owner.scope is None and not all(calls[one].is_told for one in wanted):
        await conversation_of(owner).have_tended(wanted[0])
    await conversation_of(owner).cancel(wanted)
    await owner.log.catch_up()
    return True
