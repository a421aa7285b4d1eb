"""`apply`: the one way in which a transcript changes."""

import copy
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.journal.repeats import fingerprints, repeated
from perdure.journal.streaks import Streaks, key_of
from perdure.journal.transcript import (
    ANSWER_TOOL,
    CLIENT_ORIGIN,
    Approval,
    BackgroundCall,
    OpenCall,
    Overrides,
    RunState,
    Transcript,
    parse_arguments,
)
from perdure.journal.window import Slot
from perdure.types.messages import Message, ReasoningPart, StopReason, ToolCallPart, Usage

MAX_FOUND = 50  # tools from searches that stay on offer
_ENDINGS = {"failed": StopReason.ERROR, "interrupted": StopReason.ABORTED}
_PROVIDERS_FRAMING = 800  # tokens that a provider may add to any request, which say nothing of drift


def fold(entries: Iterable[e.Entry]) -> Transcript:
    state = Transcript()
    for entry in entries:
        apply(state, entry)
    return state


def apply(state: Transcript, entry: e.Entry) -> None:
    """Advance `state`, in place, by one entry. The result depends on nothing else."""
    state.head += 1
    if type(entry) is e.RunStarted:
        state.run = RunState(entry.run_id, entry.agent, state.head, entry.at, due_since=entry.at, progress_at=entry.at)
    run = state.run or RunState("", "", 0, 0, "finished")  # before the first run, a stand-in to be thrown away
    if entry.at > run.last_at and run.status == "running" and not e.may_follow_a_wait(entry):
        run.worked_ms += entry.at - run.last_at
    run.last_at = entry.at

    match entry:
        case e.ModelReplied():
            _model_replied(state, run, entry)
        case e.ToolStarted():
            call = state.calls[entry.call_id]
            run.spent.tool_calls += call.started is None and not call.paused_for
            if state.waits:  # an attempt that crashed may have left a question open
                _drop_waits(state, call)
            call.started = entry
            call.starts += 1
            run.is_recovering = False
        case e.ToolFinished():
            _tool_finished(state, run, entry)
        case e.RunStarted():
            run.is_workflow, run.has_deps = entry.is_workflow, entry.has_deps
            run.client = entry.client
            run.first_agent = entry.agent
            state.error = state.counters.stop_reason = None
            run.is_background = entry.is_background
            if not entry.is_woken:
                _add(state, entry.message)
                state.unchecked += [] if entry.is_workflow else [(state.head, 0)]
        case e.RunResumed():
            _resumed(state, run, entry)
        case e.RunPaused() | e.RunWaiting():
            _parked(state, run, entry)
        case e.StepStarted(kind="call" | "run"):
            part = ToolCallPart(entry.call_id, entry.name, msgspec.json.encode(entry.arguments).decode())
            state.calls[entry.call_id] = OpenCall(part, step=entry)
        case e.RunEnded():
            run.status, run.limit, state.error = entry.status, entry.limit, entry.error
            run.can_retry, run.cause = entry.status == "failed" or entry.cause is not None, entry.cause
            run.can_retry &= type(run.denial) is not e.InputDenied
            state.counters.stop_reason = _ENDINGS.get(entry.status, state.counters.stop_reason)
        case e.Steered() | e.AnswerRejected():
            if type(entry) is e.Steered:
                state.unchecked.append((state.head, 0))
                run.answer_before_steering = run.answer_before_steering if run.answer is None else run.answer
            run.answer = None
            if type(entry) is not e.AnswerRejected:
                run.streaks = Streaks()
            elif entry.is_reminder:
                run.reminders += 1
            else:
                run.rejected_answers += 1
            _add(state, entry.message)
        case e.ApprovalRequested(via=None):
            _progress(run, entry)
            _ask(state, state.calls[entry.again_for or entry.call.id], entry)
        case e.ApprovalRequested(via=str(via)):
            state.calls[via].nested[entry.call.id] = Approval(entry)
        case e.ApprovalDecided():
            for call in state.calls.values():
                for approval in (one for one in call.approvals if one.request.call.id == entry.call_id):
                    approval.decision, call.is_parked = entry, False
            _has_come(run, entry)
        case e.WaitStarted():
            state.waits[entry.wait_id] = entry
            run.spent.tool_calls += entry.kind == "tool"
            if entry.via is not None and entry.continuation is not None:
                _pause(state.calls[entry.via], entry)
        case e.WaitEnded():
            _wait_ended(state, entry)
            _has_come(run, entry)
        case e.BackgroundStarted() | e.BackgroundWaiting() | e.BackgroundFinished() | e.Signalled():
            _in_background(state, run, entry)
        case e.HandedOff():
            _handed_off(state, run, entry)
        case e.InputChecked() | e.InputDenied():
            _input_judged(state, run, entry)
        case e.AnswerDenied():
            run.denial, run.answer = entry, None
        case e.ToolsChanged():
            state.withheld = entry.withheld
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
        case e.AttemptFailed():
            _spend(state, run, entry.usage)
        case e.OutcomeSettled():
            state.unknown.difference_update(entry.cleared)
            if not run.is_workflow:
                _add(state, entry.message)
        case e.ContextOverflowed():
            if entry.context_window:
                state.windows[entry.model] = entry.context_window
            run.overflows += 1
            run.just_compacted, state.was_refused = False, True


def _resumed(state: Transcript, run: RunState, entry: e.RunResumed) -> None:
    if run.can_retry:
        run.rejected_answers = run.overflows = run.reminders = 0
        run.streaks = Streaks()
        run.resumed_at, run.just_compacted = state.head, False
        run.denial = run.denial if type(run.denial) is e.InputDenied else None
        _progress(run, entry)
    if entry.after_crash:
        run.crashes.append(entry.at)
        run.is_recovering = True
    if entry.agent not in ("", run.agent):  # what was approved for one agent's tool does not pass to another's
        run.agent, run.has_new_agent = entry.agent, True
        run.first_agent, run.is_handed_off, run.handoff, run.limits = entry.agent, False, None, {}
        for call in state.calls.values():
            call.is_parked = False
            if call.paused_for:  # nor does what was answered
                call.paused_for = {}
                _drop_waits(state, call)
            if call.approval and (call.approval.decision is None or call.approval.decision.approved):
                call.approval = None
    run.status, run.can_retry, run.has_news, run.due_since, state.error = "running", False, False, entry.at, None


def _handed_off(state: Transcript, run: RunState, entry: e.HandedOff) -> None:
    run.agent, run.limits, run.handoff, run.answer = entry.target, entry.limits, None, None
    run.is_handed_off = run.has_new_agent = True
    run.answer_before_steering, run.rejected_answers = None, 0
    followers = [name for name, holder in state.holders.items() if holder == entry.source]
    state.holders |= dict.fromkeys([run.first_agent, *followers], entry.target)
    state.holders.pop(entry.target, None)
    if entry.call_id:
        _swap_overrides(state, entry.source, entry.target)
    if entry.messages is not None:
        _rewrite(state, entry.messages, through=state.head)


def _swap_overrides(state: Transcript, source: str, target: str) -> None:
    """An edit of the prompt, the tools or the model was meant for the agent that had the conversation."""
    state.earlier_overrides[source], most = state.overrides, state.overrides.max_messages
    state.overrides = replace(state.earlier_overrides.pop(target, Overrides()), max_messages=most)


def _input_judged(state: Transcript, run: RunState, entry: e.InputChecked | e.InputDenied) -> None:
    state.unchecked.remove(entry.input)
    slots = state.window.slots
    if type(entry) is e.InputDenied:
        state.window.replace([slot for slot in slots if slot.ref != entry.input])
        if entry.input == (run.start, 0):
            run.denial = entry
        elif not state.unchecked:
            run.answer = run.answer_before_steering
        return
    run.answer_before_steering = None
    if isinstance(entry, e.InputChecked) and entry.message is not None:
        replacement = Slot.of((state.head, 0), entry.message)
        state.window.replace([replacement if slot.ref == entry.input else slot for slot in slots])


def _parked(state: Transcript, run: RunState, entry: e.RunPaused | e.RunWaiting) -> None:
    run.status = "paused" if type(entry) is e.RunPaused else "waiting"
    _progress(run, entry)
    waiting = {wait.via for wait in state.waits.values()}
    for call in state.calls.values():
        call.is_parked = call.part.id in waiting or any(one.decision is None for one in call.nested.values())
        call.ended_waits = [] if call.is_parked else call.ended_waits


def _ask(state: Transcript, call: OpenCall, entry: e.ApprovalRequested) -> None:
    if call.started is not None:  # as a tool that needed no approval, so it starts afresh
        call.started, call.starts, call.nested, call.is_parked = None, 0, {}, False
        _drop_waits(state, call)
    call.approval = Approval(entry)
    call.times_asked += 1


def _pause(call: OpenCall, question: e.WaitStarted) -> None:
    """It has stopped cleanly, so a crash from now on leaves nothing unknown."""
    if call.started is not None:
        call.started, call.starts, call.paused_for = None, 0, {}
    call.paused_for[question.wait_id] = question, None


def _wait_ended(state: Transcript, entry: e.WaitEnded) -> None:
    if (wait := state.waits.pop(entry.wait_id)).via is None:
        return
    if wait.continuation is not None:
        state.calls[wait.via].paused_for[wait.wait_id] = wait, entry
    if entry.outcome != "cancelled":
        state.calls[wait.via].ended_waits.append(entry)
        state.calls[wait.via].is_parked = False


def _drop_waits(state: Transcript, call: OpenCall) -> None:
    for wait_id in [wait_id for wait_id, wait in state.waits.items() if wait.via == call.part.id]:
        del state.waits[wait_id]


def _in_background(state: Transcript, run: RunState, entry: e.Entry) -> None:
    match entry:
        case e.BackgroundStarted():
            state.background[entry.call_id] = BackgroundCall(
                entry, state.head, pending=(entry.held,) if entry.held else ()
            )
        case e.BackgroundWaiting():
            call = state.background[entry.call_id]
            call.as_of, call.pending, call.waits = entry.as_of, entry.pending, entry.waits
        case e.Signalled(to=(call_id, wait_id)):
            state.background[call_id].signalled.add(wait_id)
        case e.BackgroundFinished(result):
            if (held := state.background.pop(entry.call_id).start.held) and held.is_repeat and result.outcome == "ok":
                state.unknown -= repeated(state.unknown, held.name, held.arguments, held.arguments)
            for usage in result.usage:  # under its own limits, and not those of the run that hears of it
                state.counters.add(usage.input_tokens, usage.output_tokens)
            state.unknown.update(result.unknown)
            state.has_cuts |= result.uncut is not None
            run.answer = None if run.is_active else run.answer
            _add(state, entry.message)


def _has_come(run: RunState, entry: e.Entry) -> None:
    _progress(run, entry)
    if run.is_parked and not run.has_news:
        run.has_news, run.due_since = True, entry.at


def _progress(run: RunState, entry: e.Entry) -> None:
    run.progress_at, run.has_lost_call = entry.at, False
    if run.crashes:
        run.crashes = []


def _model_replied(state: Transcript, run: RunState, entry: e.ModelReplied) -> None:
    usage = entry.usage
    _spend(state, run, (usage,))
    if prompt_tokens := usage.input_tokens - usage.reread_tokens:
        state.counters.report(prompt_tokens, state.window.size // 4)
        expected = state.window.size // 4 + entry.overhead
        if not state.first_drift and state.counters.has_drifted and prompt_tokens > 2 * expected + _PROVIDERS_FRAMING:
            state.first_drift = state.head
        state.window.report(prompt_tokens, entry.overhead, usage.model)
        if prompt_tokens > state.windows.get(usage.model, prompt_tokens):  # that guess was too low
            state.windows[usage.model] = prompt_tokens
    state.counters.iteration += 1
    state.counters.stop_reason = entry.stop_reason
    run.turns += 1
    for started in state.background.values():
        started.is_told = True
    run.has_new_agent = run.is_answered_by_tool = False
    run.answer_before_steering = None
    state.unchecked.clear()
    if not run.has_lost_call:
        _progress(run, entry)
    run.overflows, run.just_compacted, state.was_refused = 0, False, False
    follows_result = bool(state.window.slots) and state.window.slots[-1].message.role == "tool"
    _add(state, entry.message)
    calls = entry.message.tool_calls
    for part in calls:
        state.calls[part.id] = OpenCall(part, is_cut=part is calls[-1] and entry.stop_reason is StopReason.LENGTH)
    run.answer = None if calls or entry.stop_reason is StopReason.ABORTED else entry.message.text
    run.streaks.next_turn()
    if run.answer is None or run.answer.strip():
        run.missing_answer, run.reminders = None, 0
    elif entry.stop_reason is StopReason.LENGTH:
        run.missing_answer = "cut"
    else:  # a prompt may well ask for silence
        has_thought = ReasoningPart in map(type, entry.message.parts)
        run.missing_answer = "empty" if follows_result or has_thought or run.reminders else None


def _tool_finished(state: Transcript, run: RunState, entry: e.ToolFinished) -> None:
    call = state.calls.pop(entry.call_id)
    _spend(state, run, entry.usage)
    run.spent.tool_calls += entry.tool_calls
    state.unknown.update(entry.unknown)
    if call.step is None:
        _add(state, entry.message)
        state.has_cuts |= entry.uncut is not None
        run.streaks.add(key_of(call.part.arguments, call.started, entry), entry.name)
        _follow_result(state, run, entry)
    if state.waits:
        _drop_waits(state, call)
    if run.is_recovering and call.starts > 1 and entry.is_error:
        run.has_lost_call = True
    else:
        _progress(run, entry)
    if call.started:
        is_settled = entry.outcome == "ok" and call.approval and call.approval.request.call.is_repeat
        if entry.outcome == "unknown" or is_settled:
            forms = call.part.name, parse_arguments(call.part.arguments), call.started.arguments
            if is_settled:
                state.unknown -= repeated(state.unknown, *forms)
            else:
                state.unknown |= fingerprints(*forms)
    elif entry.name == ANSWER_TOOL:
        if entry.is_error:
            run.rejected_answers += 1
        else:
            run.answer, run.is_answered_by_tool = call.part.arguments, False


def _follow_result(state: Transcript, run: RunState, entry: e.ToolFinished) -> None:
    if entry.answer is not None and run.answer is None:
        run.answer, run.is_answered_by_tool = entry.answer, True
    if entry.hands_to is not None:
        run.handoff = entry.call_id, entry.name, entry.hands_to
    if entry.found:
        state.found = tuple(dict.fromkeys((*state.found, *entry.found)))
    if len(state.found) > MAX_FOUND and not state.calls:
        kept = {*entry.found, *state.found[len(entry.found) - MAX_FOUND :]}
        state.found = tuple(name for name in state.found if name in kept)


def _edited(state: Transcript, entry: e.Edited) -> None:
    if entry.holders is not None and state.run is not None:
        first = state.run.first_agent
        _swap_overrides(state, state.holders.get(first, first), entry.holders.get(first, first))
        state.holders = dict(entry.holders)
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
            state.unchecked += [slot.ref] * (slot.message.origin == CLIENT_ORIGIN)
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
