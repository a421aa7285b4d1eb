"""What a caller asks of a session. Each request goes through the inbox, so it works from any process."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from perdure.engine.core.scope import Caller, Stop, current
from perdure.engine.sessions.owner import SessionOwner
from perdure.engine.sessions.waiters import RunWaiter, Until, Waiter
from perdure.journal import entries as e
from perdure.types.errors import AgentError, SessionError
from perdure.types.messages import Message
from perdure.types.text import new_id, require_name

_PATIENCE = 5  # seconds to wait for an owner to act on what is already safely in its inbox


def run_id_for(key: str | None) -> str:
    return new_id() if key is None else require_name(key, "A key")


async def post(owner: SessionOwner, key: str, item: e.InboxItem) -> bool:
    owner.services.require_open()
    return await owner.log.post(key, item)


def expect_run(
    owner: SessionOwner, run_id: str, caller: Caller, *, may_run: bool = True, until: Until = "parks"
) -> RunWaiter:
    owner.callers.add(waiter := RunWaiter(run_id, caller, may_run=may_run and not owner.is_remote, until=until))
    return waiter


async def _finish_if_over(owner: SessionOwner, waiter: RunWaiter) -> None:
    """The owner would find that too, but only once another run's call has ended, which may be waiting for this."""
    queued, log = await owner.log.catch_up(), owner.log
    run = log.state.run
    is_unfinished = run is not None and run.id == waiter.run_id and (run.is_active or log.state.head > log.stored)
    may_be_storing = log.lease is not None and (owner.scope is None or owner.scope.run_id == waiter.run_id)
    if not (is_unfinished or waiter.key in queued.items or may_be_storing):
        owner.callers.finish(waiter)


async def join(owner: SessionOwner, earlier: RunWaiter, until: Until) -> RunWaiter:
    """Another waiter for the same caller and run: one that waits for longer, or is in another event loop."""
    waiter = expect_run(owner, earlier.run_id, earlier.caller, may_run=earlier.may_run, until=until)
    waiter.key, waiter.asked, waiter.variables = earlier.key, earlier.asked, earlier.variables
    waiter.takes_over = earlier.takes_over
    if earlier in owner.callers.of_run(earlier.run_id):  # the owner is at work for it already
        waiter.posted = earlier.posted
    elif (
        (run := owner.log.state.run)
        and (run.id, run.status) == (waiter.run_id, "finished")
        and not owner.log.is_ahead_of_store
    ):
        owner.callers.finish(waiter)
    else:
        async with _dismissed_on_error(owner, waiter):
            if owner.scope is not None:
                await _finish_if_over(owner, waiter)
        owner.work_for(waiter, expects_work=False)
    return waiter


@asynccontextmanager
async def _dismissed_on_error(owner: SessionOwner, waiter: RunWaiter) -> AsyncIterator[None]:
    try:
        yield
    except BaseException as error:
        owner.dismiss(waiter, error if isinstance(error, Exception) else SessionError("Sending was cancelled"))
        raise


async def submit(owner: SessionOwner, waiter: RunWaiter, item: e.InboxItem) -> bool:
    """Post what starts the waiter's run, and keep the run for it. False if that had been done before."""
    services = owner.services
    if not services.is_stored:  # nobody else can reach it, and its store never waits
        await owner.log.post(waiter.key, item)
        owner.work_for(waiter)
        return True
    async with _dismissed_on_error(owner, waiter):
        if owner.relay is not None:  # so that no live event comes before this process listens
            owner.start_watching()
            await owner.relay.ready()
        reserves = waiter.may_run and owner.is_outermost
        reservation = owner.callers.reservation_for(waiter.run_id) if reserves else None
        posting = asyncio.ensure_future(owner.log.post(waiter.key, item, reservation))
        try:
            is_new = await asyncio.shield(posting)
        except asyncio.CancelledError:  # nobody is left to know whether it was stored
            waiter.may_run = False
            is_wanted = waiter.caller.nesting is not None or owner.is_background or type(item) is e.BackgroundFinished
            await _to_its_end(owner, _undo(owner, waiter, posting, is_wanted))
            raise
        if not is_new:
            await _finish_if_over(owner, waiter)
    owner.work_for(waiter)
    return is_new


async def _undo(owner: SessionOwner, waiter: RunWaiter, posting: Awaitable[bool], is_wanted: bool) -> None:
    with suppress(AgentError):
        if await posting and not is_wanted and not await _take_back(owner, waiter.key):
            await interrupt(owner, waiter.run_id, "cancellation")


async def _to_its_end(owner: SessionOwner, clean_up: Coroutine[Any, Any, None]) -> None:
    """A cancelled task may be cancelled again. Under anyio, and so in FastAPI, that happens at each of its awaits."""
    task, deadline = owner.services.spawn(clean_up), time.monotonic() + _PATIENCE
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done() and (left := deadline - time.monotonic()) > 0:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=left)
        raise


def prompt_of(owner: SessionOwner, waiter: RunWaiter, message: Message) -> e.RunStarted:
    program = waiter.caller.program
    has_deps = waiter.may_run and owner.is_outermost and owner.callers.has_deps(waiter.caller)
    now = owner.services.clock.now_ms()
    return e.RunStarted(
        waiter.run_id, program.name, message, program.kind == "workflow", has_deps, client=waiter.caller.client, at=now
    )


async def send(owner: SessionOwner, waiter: RunWaiter, message: Message, *, retry: bool = False) -> bool:
    """Start the waiter's run, or join it. With `retry`, one that failed or was cancelled is carried on."""
    run = owner.log.state.run
    if run is None or run.id != waiter.run_id:
        return await submit(owner, waiter, prompt_of(owner, waiter, message))
    if retry and run.can_retry:
        await _try_again(owner, waiter, run.agent)
    else:
        async with _dismissed_on_error(owner, waiter):
            await _finish_if_over(owner, waiter)
        owner.work_for(waiter)
    return False


async def _try_again(owner: SessionOwner, waiter: RunWaiter, program: str) -> None:
    waiter.key = f"retry:{new_id()}"
    await submit(owner, waiter, e.RunResumed(waiter.run_id, program, at=owner.services.clock.now_ms()))


async def resume(owner: SessionOwner, waiter: RunWaiter, *, retry: bool) -> None:
    """Carry the waiter's run on. Without `retry`, one that has failed stays failed."""
    log = owner.log
    run = log.state.run
    is_ours = run is not None and run.id == waiter.run_id
    if run is None or not is_ours or run.is_active or log.state.head > log.stored:
        owner.work_for(waiter)
    elif retry and run.can_retry and run.cause != "cancellation":
        await _try_again(owner, waiter, run.agent)
    else:
        owner.callers.finish(waiter)


class Resumable(NamedTuple):
    run_id: str
    program: str
    is_workflow: bool | None  # None if it is over for good


async def run_to_resume(owner: SessionOwner) -> Resumable:
    """The active run, or else the next that is queued, or else the last."""
    prompt, run = (await owner.log.catch_up()).next_prompt(), owner.log.state.run
    if prompt and not (run and run.is_active):
        return Resumable(prompt.run_id, prompt.agent, prompt.is_workflow)
    if run is None:
        raise SessionError(f"Session {owner.id!r} has no run to resume; send it a prompt")
    return Resumable(run.id, run.agent, run.is_workflow if run.is_active or run.can_retry else None)


async def post_and_wait(owner: SessionOwner, key: str, item: e.InboxItem, patience: float = _PATIENCE) -> bool:
    """Post an item and wait until the session's owner, perhaps this process, has dealt with it."""
    owner.callers.add(waiter := Waiter(key))
    try:
        if is_new := await post(owner, key, item):
            owner.work_for(waiter)
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await waiter.wait()
        return is_new
    finally:
        owner.dismiss(waiter)


async def interrupt(owner: SessionOwner, run_id: str | None = None, cause: e.Cause | None = None) -> bool:
    """Abandon a run: by default the active one, or else the one that is about to start. False if there is neither."""
    if (scope := owner.scope) and run_id in (None, scope.run_id):
        run_id = scope.run_id or None
        scope.request_stop(Stop("interrupt", cause))  # at once, whatever state the store is in
        if owner.services.is_closing:
            return True
    if run_id is None:
        prompt = (await owner.log.catch_up()).next_prompt()
        if run := owner.log.state.active_run:
            run_id = run.id
        elif prompt:
            run_id = prompt.run_id
        else:
            return scope is not None
    await post_and_wait(owner, f"interrupt:{new_id()}", e.Interrupt(run_id, cause, at=owner.services.clock.now_ms()))
    return True


async def _take_back(owner: SessionOwner, key: str) -> bool:
    try:
        return await owner.services.store.withdraw(owner.id, key)
    finally:
        owner.log.note_inbox_change()


async def withdraw(owner: SessionOwner, run_id: str) -> bool:
    """Take back a prompt whose run has not started."""
    if run_id in owner.log.state.background:  # what would start that run is no prompt, but the call's outcome
        return False
    if is_withdrawn := await _take_back(owner, e.run_key(run_id)):
        for waiter in owner.callers.of_run(run_id):
            owner.dismiss(waiter)
    return is_withdrawn


async def stop(owner: SessionOwner, run_id: str, cause: e.Cause | None = None) -> None:
    """End one run, whether it has started or not."""
    is_running_here = owner.scope is not None and owner.scope.run_id == run_id
    if is_running_here or not await withdraw(owner, run_id):
        await interrupt(owner, run_id, cause)


@asynccontextmanager
async def attended(owner: SessionOwner, waiter: RunWaiter) -> AsyncIterator[None]:
    """For a run that lasts only as long as some caller waits for it."""
    waiter.attends, loop = True, asyncio.get_running_loop()
    try:
        yield
    finally:
        waiter.attends = False
        others = any(one.attends for one in owner.callers.of_run(waiter.run_id))
        if not (waiter.is_done or owner.services.is_closing or loop.is_closed()):
            await _to_its_end(owner, _leave(owner, waiter, stops_run=not others))


async def _leave(owner: SessionOwner, waiter: RunWaiter, *, stops_run: bool) -> None:
    with suppress(AgentError):
        if stops_run:
            await stop(owner, waiter.run_id, "cancellation")
        owner.dismiss(waiter, SessionError("The run's caller has gone"))


async def edit(owner: SessionOwner, entry: e.Edited) -> None:
    await post_for_boundary(owner, f"edit:{new_id()}", entry)


async def post_for_boundary(owner: SessionOwner, key: str, item: e.InboxItem) -> bool:
    """During a run this does not wait for the turn boundary, which may be hours off or may wait on the caller."""
    patience = 0 if owner.scope else 1 if owner.log.state.status == "running" else _PATIENCE
    return await post_and_wait(owner, key, item, patience)


async def compact(owner: SessionOwner, caller: Caller) -> None:
    owner.services.require_open()
    request = owner.callers.request_compaction(caller)
    if owner.scope is not None:
        owner.scope.compaction = request
    owner.wake()
    if (scope := current.get()) is None or scope is not owner.scope:  # else the boundary waits on us
        await asyncio.shield(request)
