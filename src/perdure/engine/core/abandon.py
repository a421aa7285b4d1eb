"""Results for the calls that will never give their own.

Behind such a call may be a session with open calls of its own. Those are closed first, so that what it has spent, and
what it has left unknown, reach its parent's journal.
"""

import asyncio
from contextlib import suppress

from perdure.engine.core.log import Log, entries_of
from perdure.journal import entries as e
from perdure.journal.actions import child_stopped, without_result
from perdure.journal.transcript import OpenCall
from perdure.ports.store import SessionInfo, Store
from perdure.types.errors import StoreError
from perdure.types.text import new_id

CHILD_RUN = "task"


def child_id(session_id: str, call: OpenCall) -> str:
    return f"{session_id}/{call.part.id}"


async def child_of(store: Store, session_id: str, call: OpenCall) -> SessionInfo | None:
    return await store.info(child_id(session_id, call)) if call.started and call.started.repeatable else None


async def abandon_run(log: Log, run_id: str, cause: e.Cause | None) -> e.RunEnded:
    """Returns the entry that is left to stage."""
    await abandon_calls(log, "the run was interrupted", cause)
    return e.RunEnded(run_id, "interrupted", cause=cause)


async def abandon_calls(
    log: Log, why: str, cause: e.Cause | None = None, *, only_reads: bool = False
) -> list[e.ToolFinished]:
    """Stage a result for each open call, and an end for each open wait."""
    calls = list(log.state.calls.values())
    results = [await abandoned_result(log, call, why, cause, only_reads=only_reads) for call in calls]
    for result in results:
        log.stage(result)
    for wait_id in list(log.state.waits):
        log.stage(e.WaitEnded(wait_id, "cancelled"))
    return results


async def abandoned_result(
    log: Log, call: OpenCall, why: str, cause: e.Cause | None = None, *, only_reads: bool = False
) -> e.ToolFinished:
    """The result of a call that is not running. Its session, if it has one, is ended, unless this `only_reads`."""
    store, loop = log.store, asyncio.get_running_loop()
    if (info := await child_of(store, log.session_id, call)) is None:
        return without_result(call, why)
    child = Log(store, info.id, log.clock)
    await child.load(info.entries)
    try:
        if not only_reads and not await child.acquire() and child.state.active_run:
            await child.post(f"interrupt:{new_id()}", e.Interrupt(CHILD_RUN, cause))
            await child.catch_up()  # its owner starts no call from now on
        entries = [entry async for _, entry in entries_of(store, info.id, 1, child.stored)]
        if (
            child.state.active_run or not cause
        ):  # one that has failed keeps its calls, to be tried again with its parent
            entries += await abandon_calls(child, why, cause, only_reads=only_reads)
        if child.state.active_run:
            child.stage(e.RunEnded(CHILD_RUN, "interrupted", cause=cause))
        if child.lease is not None:
            await child.flush()
    finally:
        if not loop.is_closed():
            with suppress(StoreError):  # the store frees an unreleased lease
                await child.release()
    return child_stopped(call, why, child.state, tuple(usage for entry in entries for usage in e.usage_of(entry)))
