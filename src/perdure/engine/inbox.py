"""Moving inbox items into the journal, each at the first moment at which it may go there."""

from msgspec.structs import replace

from perdure.engine.closing import close_calls
from perdure.engine.log import Log
from perdure.journal import entries as e
from perdure.types.text import now_ms


def absorb(log: Log) -> bool:
    """Stage all that is due, prompts and interrupts aside, and say whether there was any. No call may be running."""
    state, prompt_is_first, took = log.state, False, False
    for key, item in list(log.inbox.items()):
        run = state.run
        match item:
            case e.RunStarted():
                prompt_is_first = not state.active_run
                continue
            case e.Interrupt():
                if (run and run.is_active and run.id == item.run_id) or e.run_key(item.run_id) in log.inbox:
                    continue
                applies = False
            case e.Steered():
                if prompt_is_first or (state.active_run and state.calls):
                    continue
                applies = True
            case e.ApprovalDecided():
                applies = any(one.call.id == item.call_id for one in state.undecided)  # a failed run may be retried
            case e.RunResumed():
                applies = run is not None and run.id == item.run_id and run.can_retry
            case e.Edited():
                applies = True
        log.take(key)
        if applies:
            log.stage(replace(item, at=now_ms()))  # type: ignore[arg-type]
        took = True
    return took


def interrupt_for(inbox: dict[str, e.InboxItem], run_id: str) -> e.Interrupt | None:
    return next((item for item in inbox.values() if type(item) is e.Interrupt and item.run_id == run_id), None)


def next_prompt(inbox: dict[str, e.InboxItem]) -> e.RunStarted | None:
    return next((item for item in inbox.values() if type(item) is e.RunStarted), None)


async def start_run(log: Log, prompt: e.RunStarted) -> None:
    await close_calls(log, "its run failed")
    log.take(e.run_key(prompt.run_id))
    log.stage(replace(prompt, at=now_ms()))
