"""Moving inbox items into the journal, each at the first moment at which it may go there."""

from collections.abc import Iterator

from msgspec.structs import replace

from perdure.engine.core.log import Log
from perdure.journal import entries as e
from perdure.journal.cuts import head_and_tail
from perdure.journal.due import wait_endings

EXPIRED = "the approval expired before anyone decided"


def absorb(log: Log, *, calls_are_running: bool = False) -> bool:
    """Stage all that may go in now, and say whether there was any. Prompts, waits and background calls come apart."""
    state, prompt_is_first, took = log.state, False, False
    for key, item in list(log.inbox.items.items()):
        run = state.run
        match item:
            case e.ApprovalDecided():
                applies = any(one.request.call.id == item.call_id for one in state.undecided)
            case e.BackgroundWaiting() | e.BackgroundFinished():
                if item.call_id in state.background:
                    continue
                applies = False  # sent again after a crash
            case _ if calls_are_running:
                continue
            case e.RunStarted():
                prompt_is_first |= not state.active_run and (item.not_before or 0) <= log.clock.now_ms()
                continue
            case e.Interrupt():
                if (run and run.is_active and run.id == item.run_id) or e.run_key(item.run_id) in log.inbox.items:
                    continue
                applies = False
            case e.Steered():
                if prompt_is_first or (state.active_run and state.calls):
                    continue
                applies = True
            case e.ValuesChanged() if run and run.status == "running":  # whose tools have values of their own
                continue
            case e.WaitEnded():
                if item.wait_id in state.waits:
                    continue
                applies = False
            case e.RunResumed():
                applies = run is not None and (run.id, True) == (item.run_id, run.can_retry)
                item = e.RunResumed(item.run_id)  # it named the agent only for the store's sake
            case _:
                applies = True
        log.take(key, item)
        if applies:
            log.stage(item)  # type: ignore[arg-type]
        took = True
    return took


def stage_outcomes(log: Log) -> None:
    for key, item in list(log.inbox.items.items()):
        if type(item) is e.BackgroundFinished and item.call_id in log.state.background:
            stage_outcome(log, key, item)


def stage_outcome(log: Log, key: str, item: e.BackgroundFinished) -> None:
    """The note in a result that was cut names its place in this journal."""
    log.take(key, item)
    if (result := item.result).uncut is not None:
        content = head_and_tail(result.uncut, len(result.content), (log.state.head + 1, 0))
        item = replace(item, result=replace(result, content=content))
    log.stage(item)


async def post_expiries(log: Log) -> None:
    """An expiry competes with a person's decision or answer for one key, so whichever is stored first stands."""
    now, state = log.clock.now_ms(), log.state
    expired: list[e.InboxItem] = [
        e.ApprovalDecided(one.request.call.id, False, reason=EXPIRED, at=one.deadline)
        for one in state.undecided
        if one.deadline is not None and one.deadline <= now
    ]
    expired += [
        e.WaitEnded(wait.wait_id, "expired", at=wait.deadline)
        for wait in state.waits.values()
        if wait.kind == "question" and wait.deadline is not None and wait.deadline <= now
    ]
    for item in expired:
        if (key := e.key_of(item)) and key not in log.inbox.items:
            await log.post(key, item)


def end_waits(log: Log, *, is_outermost: bool = True, only_answers: bool = False) -> Iterator[e.WaitEnded]:
    """Stage the end of each wait that is over, earliest first.

    A wait that is cancelled between two of them, as the loser of a race is, takes no signal.
    """
    for key, item, ending in wait_endings(log.state, log.inbox, log.clock.now_ms(), is_outermost):
        if only_answers and ending.outcome != "answered":
            return
        if ending.wait_id in log.state.waits:
            if item is not None:
                log.take(key, item)
            if type(item) is e.Signalled:
                log.stage(item)
            log.stage(ending)
            yield ending
