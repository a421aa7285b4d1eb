"""`next_action`: what an agent's run does next, as a function of its transcript."""

from collections.abc import Mapping

from msgspec import Struct

from perdure.journal.entries import InputDenied, Outcome, ToolFinished
from perdure.journal.transcript import OpenCall, RunState, Transcript
from perdure.types.messages import Usage


class Policy(Struct, frozen=True):
    overhead: int = 0  # the weight of the instructions and the tools
    compact_at: int | None = None  # tokens; None while the window is unknown


class CallModel(Struct, frozen=True):
    pass


class RunCalls(Struct, frozen=True):
    calls: list[OpenCall]


class Compact(Struct, frozen=True):
    pass


class Park(Struct, frozen=True):
    pass


class Finish(Struct, frozen=True):
    answer: str


class HandOff(Struct, frozen=True):
    pass


class Fail(Struct, frozen=True):
    error: str


Action = CallModel | RunCalls | Compact | Park | Finish | HandOff | Fail


def ready_calls(state: Transcript, parked: Mapping[str, int]) -> list[OpenCall]:
    """`parked` has the calls whose sessions have parked in this stretch, each with its `news` at that time."""
    calls = state.calls.values()
    return [call for call in calls if not (call.is_waiting or (parked and parked.get(call.part.id) == call.news))]


def next_action(state: Transcript, run: RunState, policy: Policy, parked: Mapping[str, int]) -> Action:
    if (denial := run.denial) is not None:
        what = "input" if type(denial) is InputDenied else "answer"
        return Fail(f"The guard {denial.guard} denied the {what}{denial.reason and f': {denial.reason}'}")
    if state.calls:
        return RunCalls(ready) if (ready := ready_calls(state, parked)) else Park()
    if run.handoff is not None:
        return HandOff()
    if run.answer is not None:
        return Finish(run.answer)
    # A request always follows a compaction, and overflows are counted, so compacting cannot go on for ever.
    is_large = policy.compact_at is not None and state.window.project(policy.overhead) > policy.compact_at
    return Compact() if (is_large or run.overflows) and not run.just_compacted else CallModel()


def not_run(call: OpenCall, why: str, outcome: Outcome = "rejected") -> ToolFinished:
    return ToolFinished(call.part.id, call.part.name, f"Not run: {why}.", outcome)


def outcome_unknown(call: OpenCall, why: str) -> ToolFinished:
    advice = "It may or may not have taken effect. Check before you try it again."
    text = f"Outcome unknown: the call had started when {why}. {advice}"
    return ToolFinished(call.part.id, call.part.name, text, "unknown")


def without_result(call: OpenCall, why: str) -> ToolFinished:
    """The result of a call that will never give its own, because `why`."""
    if call.started is None and not call.paused_for:
        return not_run(call, why)
    if call.started is None or call.started.repeatable:
        return ToolFinished(call.part.id, call.part.name, f"Did not finish: {why}.", "error")
    return outcome_unknown(call, why)


def child_stopped(call: OpenCall, why: str, child: Transcript, usage: tuple[Usage, ...]) -> ToolFinished:
    """The result of a call whose sub-agent or workflow will not finish. `child` is its transcript."""
    calls = child.run.spent.tool_calls if child.run else 0
    kind = "workflow" if child.run and child.run.is_workflow else "sub-agent"
    text = f"The {kind} did not finish: {why.rstrip('.')}." + " It may have done part of its task." * bool(calls)
    if child.unknown:
        text += " The outcome of some of its calls is unknown. Check before you try it again."
    outcome: Outcome = "unknown" if child.unknown else "error"
    unknown = tuple(sorted(child.unknown))
    return ToolFinished(call.part.id, call.part.name, text, outcome, usage=usage, tool_calls=calls, unknown=unknown)
