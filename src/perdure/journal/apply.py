"""`apply`: the one way in which a transcript changes."""

import copy
from collections.abc import Iterable

from perdure.journal import entries as e
from perdure.journal.transcript import ANSWER_TOOL, Approval, OpenCall, RunState, Transcript, fingerprints
from perdure.journal.window import Slot
from perdure.types.messages import Message, StopReason, Usage

_ENDINGS = {"failed": StopReason.ERROR, "interrupted": StopReason.ABORTED}


def fold(entries: Iterable[e.Entry]) -> Transcript:
    state = Transcript()
    for entry in entries:
        apply(state, entry)
    return state


def apply(state: Transcript, entry: e.Entry) -> None:
    """Advance `state`, in place, by one entry. The result depends on nothing else."""
    state.head += 1
    if type(entry) is e.RunStarted:
        state.run = RunState(entry.run_id, entry.agent, start=state.head, last_at=entry.at)
    run = state.run or RunState("", "", 0, 0, "finished")  # before the first run, a stand-in to be thrown away
    if run.status == "running" and not e.may_follow_a_wait(entry):
        run.worked_ms += max(0, entry.at - run.last_at)
    run.last_at = entry.at

    match entry:
        case e.ModelReplied():
            _model_replied(state, run, entry)
        case e.ToolStarted():
            call = state.calls[entry.call_id]
            run.spent.tool_calls += call.started is None
            call.started = entry
            call.starts += 1
        case e.ToolFinished():
            _tool_finished(state, run, entry)
        case e.RunStarted():
            state.error = state.counters.stop_reason = None
            _add(state, entry.message)
        case e.RunResumed():
            if run.can_retry:
                run.rejected_answers = run.overflows = 0
                run.resumed_at, run.just_compacted = state.head, False
            run.status, run.can_retry, state.error = "running", False, None
        case e.RunPaused():
            run.status = "paused"
        case e.RunEnded():
            run.status, state.error = entry.status, entry.error
            run.can_retry, run.cause = entry.status == "failed" or entry.cause is not None, entry.cause
            state.counters.stop_reason = _ENDINGS.get(entry.status, state.counters.stop_reason)
        case e.Steered() | e.AnswerRejected():
            run.answer = None
            run.rejected_answers += type(entry) is e.AnswerRejected
            _add(state, entry.message)
        case e.ApprovalRequested(via=None):
            state.calls[entry.call.id].approval = Approval(entry)
        case e.ApprovalRequested(via=str(via)):
            state.calls[via].nested[entry.call.id] = Approval(entry)
        case e.ApprovalDecided():
            for approval in (one for call in state.calls.values() for one in call.approvals):
                if approval.request.call.id == entry.call_id:
                    approval.decision = entry
        case e.InstructionsChanged():
            state.instructions = entry.text
        case e.ValuesChanged():
            state.values = {key: value for key, value in state.values.items() if key not in entry.removed}
            state.values.update(entry.values)
        case e.Edited():
            _edited(state, entry)
        case e.Compacted():
            _spend(state, run, entry.usage)
            _rewrite(state, entry.messages, through=state.head)
            state.has_cuts |= entry.has_cuts
            run.just_compacted = True
        case e.ContextOverflowed():
            if entry.context_window:
                state.windows[entry.model] = entry.context_window
            run.overflows += 1
            run.just_compacted, state.was_refused = False, True


def _model_replied(state: Transcript, run: RunState, entry: e.ModelReplied) -> None:
    usage = entry.usage
    _spend(state, run, (usage,))
    if usage.input_tokens:
        state.counters.report(usage.input_tokens, state.window.size // 4)
        if not state.first_drift and state.counters.has_drifted:
            state.first_drift = state.head
        state.window.report(usage.input_tokens, entry.overhead, usage.model)
        if usage.input_tokens > state.windows.get(usage.model, usage.input_tokens):  # that guess was too low
            state.windows[usage.model] = usage.input_tokens
    state.counters.iteration += 1
    state.counters.stop_reason = entry.stop_reason
    run.turns += 1
    run.overflows, run.just_compacted, state.was_refused = 0, False, False
    _add(state, entry.message)
    calls = entry.message.tool_calls
    for part in calls:
        state.calls[part.id] = OpenCall(part, is_cut=part is calls[-1] and entry.stop_reason is StopReason.LENGTH)
    run.answer = None if calls or entry.stop_reason is StopReason.ABORTED else entry.message.text


def _tool_finished(state: Transcript, run: RunState, entry: e.ToolFinished) -> None:
    call = state.calls.pop(entry.call_id)
    _spend(state, run, entry.usage)
    run.spent.tool_calls += entry.tool_calls
    state.unknown.update(entry.unknown)
    _add(state, entry.message)
    state.has_cuts |= entry.uncut is not None
    if call.started:
        if entry.outcome == "unknown":
            state.unknown |= fingerprints(call.part, call.started.arguments)
        elif entry.outcome == "ok" and call.approval and call.approval.request.call.is_repeat:
            state.unknown -= fingerprints(call.part, call.started.arguments)
    elif entry.name == ANSWER_TOOL:
        if entry.is_error:
            run.rejected_answers += 1
        else:
            run.answer = call.part.arguments


def _edited(state: Transcript, entry: e.Edited) -> None:
    for name in state.overrides.__struct_fields__:
        if (value := getattr(entry, name)) is not None:
            setattr(state.overrides, name, value)
    if entry.counters is not None:
        state.counters = copy.copy(entry.counters)
    if entry.clears_error:
        state.error = None
    if entry.replaces_through is not None:
        _rewrite(state, entry.messages, entry.replaces_through)
    else:
        for slot in _slots(state, entry.messages):
            state.window.append(slot)
    _trim(state)


def _spend(state: Transcript, run: RunState, usages: tuple[Usage, ...]) -> None:
    for usage in usages:
        state.counters.add(usage.input_tokens, usage.output_tokens)
        run.spent.tokens += usage.input_tokens + usage.output_tokens
        run.spent.cost += usage.cost or 0


def _add(state: Transcript, message: Message) -> None:
    state.window.append(Slot.of((state.head, 0), message))
    _trim(state)


def _trim(state: Transcript) -> None:
    if 0 < (limit := state.overrides.max_messages) < len(state.window.slots):
        state.window.replace(state.window.slots[-limit:])


def _slots(state: Transcript, messages: tuple[Message | e.Ref, ...]) -> list[Slot]:
    live = {slot.ref: slot for slot in state.window.slots}
    return [
        Slot.of((state.head, index), item) if isinstance(item, Message) else live.pop(item)
        for index, item in enumerate(messages)
        if isinstance(item, Message) or item in live  # else it was dropped while the edit was being made
    ]


def _rewrite(state: Transcript, messages: tuple[Message | e.Ref, ...], through: int) -> None:
    newer = [slot for slot in state.window.slots if slot.ref[0] > through]
    state.window.replace(_slots(state, messages) + newer)
