"""Results for the calls that will never give their own.

Behind such a call may be a sub-agent with open calls of its own. Those are closed first, so that what the sub-agent has
spent, and what it has left unknown, reach its parent's journal.
"""

import os
from contextlib import suppress

from perdure.engine.log import Log, entries_of
from perdure.journal.apply import fold
from perdure.journal.entries import Cause, Entry, Interrupt, RunEnded, ToolFinished, usage_of
from perdure.journal.fork import through_turn
from perdure.journal.steps import sub_agent_stopped, without_result
from perdure.journal.transcript import OpenCall
from perdure.ports.store import SessionInfo, Store
from perdure.types.errors import StoreError

SUB_AGENT_RUN = "task"


def sub_agent_id(session_id: str, call: OpenCall) -> str:
    return f"{session_id}/{call.part.id}"


async def sub_agent_of(store: Store, session_id: str, call: OpenCall) -> SessionInfo | None:
    return await store.info(sub_agent_id(session_id, call)) if call.started and call.started.repeatable else None


async def abandon_run(log: Log, run_id: str, cause: Cause | None) -> None:
    await close_calls(log, "the run was interrupted")
    log.stage(RunEnded(run_id, "interrupted", cause=cause))


async def fork_entries(store: Store, session_id: str, last: int, turn: int | None) -> list[Entry]:
    """What a fork starts with. No call stays open, or both sessions would run it."""
    kept = through_turn([entry async for _, entry in entries_of(store, session_id, 1, last)], turn)
    state = fold(kept)
    for call in state.calls.values():
        kept.append(await last_word(store, session_id, call, "the session was forked", only_reads=True))
    if run := state.active_run:
        kept.append(RunEnded(run.id, "interrupted", cause="fork"))
    return kept


async def close_calls(log: Log, why: str, *, only_reads: bool = False) -> list[ToolFinished]:
    """Stage a result for each open call."""
    calls = list(log.state.calls.values())
    results = [await last_word(log.store, log.session_id, call, why, only_reads=only_reads) for call in calls]
    for result in results:
        log.stage(result)
    return results


async def last_word(
    store: Store, session_id: str, call: OpenCall, why: str, *, only_reads: bool = False
) -> ToolFinished:
    """The result of a call that is not running. Its sub-agent, if it has one, is ended, unless this `only_reads`."""
    if (info := await sub_agent_of(store, session_id, call)) is None:
        return without_result(call, why)
    child = Log(store, info.id, lambda *_: None)
    await child.load(info.entries)
    try:
        if not only_reads and not await child.acquire() and child.state.active_run:
            await store.post(info.id, f"interrupt:{os.urandom(8).hex()}", Interrupt(SUB_AGENT_RUN))
            await child.catch_up()  # its owner starts no call from now on
        entries = [entry async for _, entry in entries_of(store, info.id, 1, child.stored)]
        entries += await close_calls(child, why, only_reads=only_reads)
        if child.state.active_run:
            child.stage(RunEnded(SUB_AGENT_RUN, "interrupted"))
        if child.lease is not None:
            await child.flush()
    finally:
        with suppress(StoreError):  # the store frees an unreleased lease
            await child.release()
    return sub_agent_stopped(call, why, child.state, tuple(usage for entry in entries for usage in usage_of(entry)))
