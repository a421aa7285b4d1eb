"""The loop. It is the same in memory, on SQLite and in a cluster, and after a crash it is also the recovery."""

from __future__ import annotations

from typing import TYPE_CHECKING

from perdure.engine.approvals import ask_approver
from perdure.engine.batch import run_calls
from perdure.engine.compaction import compact
from perdure.engine.turn import call_model
from perdure.journal.entries import AnswerRejected, RunEnded, RunPaused
from perdure.journal.steps import CallModel, Compact, Finish, RunCalls, Wait, next_step
from perdure.journal.transcript import ANSWER_TOOL
from perdure.types.errors import ToolError
from perdure.types.messages import Message

if TYPE_CHECKING:
    from perdure.engine.execution import Execution


async def run_loop(execution: Execution) -> RunEnded | RunPaused | None:
    """Take steps until the run ends or pauses, and return the entry that says so. None: left for the next owner."""
    state, run = execution.state, execution.run_state
    while True:
        step = next_step(state, run, execution.setup.policy(state))
        # Whatever is not a call is a turn boundary, where steering, edits and decisions come in.
        if type(step) is not RunCalls and await execution.take_inbox():
            continue
        if execution.must_hand_over and not isinstance(step, Finish | Wait):
            return None

        match step:
            case CallModel():
                await call_model(execution)
            case RunCalls(calls):
                await run_calls(execution, calls)
            case Compact():
                if not await compact(execution):
                    await call_model(execution)
            case Wait(pending):
                if not await ask_approver(execution, pending):
                    return RunPaused(run.id)
            case Finish(answer):
                if ending := _accept(execution, answer):
                    return ending


def _accept(execution: Execution, answer: str) -> RunEnded | None:
    """End the run, or else tell the model why its answer will not do."""
    output = execution.agent._output
    try:
        return RunEnded(execution.run_id, "finished", answer=output.accept(answer) if output else None)
    except ToolError as error:
        how = "Reply with JSON that fits the schema" if execution.setup.output_schema else f"Call {ANSWER_TOOL}"
        execution.log.stage(AnswerRejected(Message.user(f"That answer is not valid: {error}. {how}.")))
        return None
