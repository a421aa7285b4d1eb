"""Making room in the context window: first by shortening old results, which is free, and then by a summary."""

from typing import Literal

from perdure.engine.agents.guards import check_inputs
from perdure.engine.agents.stretch import AgentStretch
from perdure.engine.agents.summary import summarise
from perdure.journal.entries import Compacted
from perdure.journal.events import CompactionStarted
from perdure.journal.plan import NEW, SUMMARY_ORIGIN, Plan, as_entry_messages, is_result, make_plan, shortened, squeezed
from perdure.journal.window import Slot
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ModelError
from perdure.types.messages import Message, TextPart, Usage

# Shares of the size at which compaction starts. Each one costs the prompt cache, so it frees a lot.
_TARGET = 0.6
_MOST_KEPT = 0.8
_SUMMARY = 0.15
_WORTH_FREEING = 0.1
_NEARLY_FULL = 0.93  # of the window itself
_SUMMARY_TOKENS = (60, 4_000)
_SUMMARY_OPENING = "Summary of the earlier conversation, which has been removed to save room:\n\n"


async def compact(stretch: AgentStretch, on_request: bool = False, is_last_resort: bool = False) -> bool:
    """Stage a compaction and return True, or return False if none is worth making."""
    if on_request:
        await check_inputs(stretch.scope, stretch.agent.hooks.on_input)
    state, config = stretch.state, stretch.config
    before = state.window.project(config.overhead)
    overflows = state.active_run.overflows if state.active_run else 0
    window = config.window(before) or before
    limit: float = config.compact_at(window)
    if overflows:  # the estimate was too low, by an amount that is not known
        limit = min(limit, before * 0.75**overflows)
    may_drop_latest = is_last_resort or overflows > 2
    plan = make_plan(state, config.overhead, stretch.agent.compaction.keep_turns, limit * _TARGET, may_drop_latest)
    latest = plan.latest
    if plan.floor > limit:
        latest = squeezed(latest, state.window, limit * _MOST_KEPT - plan.size(plan.task))
    short = [shortened(slot) for slot in plan.earlier] + latest

    must_shrink = on_request or overflows or before > window * _NEARLY_FULL
    unsummarised = [slot for slot in plan.old if slot.message.origin != SUMMARY_ORIGIN]
    if not must_shrink and before - plan.size(plan.task + latest) < limit * _WORTH_FREEING:
        return False  # what must be kept is over the threshold by itself, but it fits
    summarised = min(plan.size(plan.task + latest) + limit * _SUMMARY, limit * _MOST_KEPT)  # what a summary would leave
    is_enough = plan.size(short) <= max(limit * _TARGET, summarised) and not (on_request or stretch.agent.hooks.compact)
    if is_enough or not (plan.old if overflows else unsummarised):
        if plan.size(short) < before:
            stretch.live.emit(CompactionStarted(before))
            return _stage(stretch, plan, short, "shorten", before)
        if overflows and not may_drop_latest:
            return await compact(stretch, on_request, is_last_resort=True)
        if overflows:
            raise _cannot_fit(plan, window)
        return False

    stretch.live.emit(CompactionStarted(before))
    usage: list[Usage] = []
    strategy: Literal["hook", "summarise"] = "hook"
    if (messages := await _from_hook(stretch, plan)) is None:
        tokens = min(max(limit * _SUMMARY, _SUMMARY_TOKENS[0]), _SUMMARY_TOKENS[1])
        summary = await summarise(stretch, [slot.message for slot in plan.earlier], round(tokens), window, usage)
        messages, strategy = [_summary_message(summary)], "summarise"
    slots = plan.task + [Slot.of(NEW, message) for message in messages] + latest
    if plan.size(slots) > max(limit, plan.size(short)):  # the summary is no gain
        slots = short
    return _stage(stretch, plan, slots, strategy, before, tuple(usage))


def _summary_message(summary: str) -> Message:
    return Message("user", (TextPart(_SUMMARY_OPENING + summary),), SUMMARY_ORIGIN)


async def _from_hook(stretch: AgentStretch, plan: Plan) -> list[Message] | None:
    if (hook := stretch.agent.hooks.compact) is None:
        return None
    match await call_user(hook, stretch.scope.ctx, [slot.message for slot in plan.old]):
        case None:
            return None
        case str(summary):
            return [_summary_message(summary)]
        case [*messages] if all(isinstance(message, Message) for message in messages):
            # Marked, so that the next compaction does not take a user message among them for the task.
            return [Message("user", one.parts, SUMMARY_ORIGIN) if one.role == "user" else one for one in messages]
    raise ConfigError("The compact hook must return a summary, a list of messages or None")


def _stage(
    stretch: AgentStretch,
    plan: Plan,
    slots: list[Slot],
    strategy: Literal["shorten", "summarise", "hook"],
    before: int,
    usage: tuple[Usage, ...] = (),
) -> bool:
    has_cuts = any(slot.ref == NEW and is_result(slot) for slot in slots)
    stretch.log.stage(Compacted(as_entry_messages(slots), strategy, before, plan.size(slots), usage, has_cuts))
    return True


def _cannot_fit(plan: Plan, window: int) -> ModelError:
    return ModelError(
        f"The request does not fit the model's context window of about {window} tokens, and nothing more can be "
        f"compacted: the instructions and tools take about {plan.overhead:.0f}, and the task and the latest turn "
        f"{plan.floor - plan.overhead:.0f}. Shorten them, or use a model with a larger window.",
        "overflow",
    )
