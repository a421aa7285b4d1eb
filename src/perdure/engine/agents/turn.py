"""One request to the model, and its reply as an entry."""

import asyncio
import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from perdure.engine.agents.client_tools import first_tool_choice
from perdure.engine.agents.config import window_of
from perdure.engine.agents.guards import check_reply
from perdure.engine.agents.retry import reply_from
from perdure.engine.agents.stretch import AgentStretch, no_such_tool
from perdure.engine.core.budgets import check_budgets
from perdure.engine.core.limits import limit_reached
from perdure.journal.entries import AnswerDenied, ContextOverflowed, ModelReplied
from perdure.journal.events import ModelStarted
from perdure.journal.history import valid_history
from perdure.ports.model import ModelReply, ModelRequest
from perdure.tools.threads import call_user
from perdure.types.errors import AgentError, ConfigError, ModelError
from perdure.types.messages import Message, StopReason, ToolCallPart, Usage
from perdure.types.text import new_id

MAX_OVERFLOWS = 4  # in a row, each followed by a harder compaction
_WORST_ESTIMATE = 3  # how many times its estimate a new kind of text may take


async def call_model(stretch: AgentStretch) -> None:
    _check_limits(stretch)
    await stretch.choose_tools()
    config, live, state = stretch.config, stretch.live, stretch.state
    await check_budgets(stretch.scope, config.model_id)
    request = await _request(stretch)
    projected = state.window.project(config.overhead)
    window = config.window(projected)
    started = time.monotonic()

    def record(reply: ModelReply) -> None:
        usage = reply.usage or Usage()
        usage = stretch.scope.budget.priced(usage if usage.model else replace(usage, model=config.model_id))
        message, took = _with_own_ids(reply.message), round((time.monotonic() - started) * 1000)
        with live.lock:  # so that no reader sees the reply twice, or not at all
            live.is_streaming = False
            stretch.log.stage(ModelReplied(message, reply.stop_reason, usage, took, projected, window, config.overhead))
        # What a hook has kept from the model does not run, even after a crash.
        if request.tools is not config.specs or request.tool_choice != "auto":
            offered = [spec.name for spec in request.tools if request.tool_choice in ("auto", "required", spec.name)]
            for call in [call for call in state.calls.values() if call.part.name not in offered]:
                stretch.log.stage(no_such_tool(call, offered))

    live.start_reply()
    live.emit(ModelStarted(config.model_id, projected, window))
    try:
        asking = reply_from(config.model, request, stretch.scope, live)
        reply = await stretch.scope.tracer.model_call(config.model, request, asking)
        if stretch.agent.hooks.on_output is not None:
            await _record_if_allowed(stretch, reply, record)
        else:
            record(reply)
    except asyncio.CancelledError:
        if stretch.scope.is_settling and (partial := live.partial_reply()).parts:
            record(ModelReply(partial, StopReason.ABORTED, Usage(cost=0.0)))
        raise
    except ModelError as error:
        if error.kind != "overflow":
            raise
        _record_overflow(stretch, error, projected)
    finally:
        with live.lock:
            live.is_streaming = False
    if state.first_drift == state.head:
        state.counters.warn_of_drift()


async def _record_if_allowed(stretch: AgentStretch, reply: ModelReply, record: Callable[[ModelReply], None]) -> None:
    """Of an answer that the guards have not passed, only what it cost is kept."""
    blank = ModelReply(Message("assistant", ()), StopReason.ABORTED, reply.usage)
    try:
        checked = await check_reply(stretch.scope, stretch.definition.output, reply.message)
    except BaseException as error:
        if isinstance(error, Exception) or stretch.scope.is_settling:
            record(blank)
        if isinstance(error, ModelError):  # of a model that the guard asks, so it says nothing about this one's window
            raise AgentError(f"An on_output guard failed: {error}") from error
        raise
    if isinstance(checked, AnswerDenied):
        record(blank)
        stretch.log.stage(checked)
    else:
        record(replace(reply, message=checked))


def _check_limits(stretch: AgentStretch) -> None:
    limits, run = stretch.scope.budget.limits, stretch.scope.run
    if limits.max_turns is not None and run.turns >= limits.max_turns:
        raise limit_reached("max_turns", limits.max_turns)
    if run.rejected_answers >= limits.max_output_attempts:
        last = stretch.state.window.slots[-1].message
        why = last.text or "".join(result.content for result in last.tool_results)
        raise limit_reached("max_output_attempts", limits.max_output_attempts, f" ({why})")
    if limits.max_identical_calls is not None and run.streaks.longest >= limits.max_identical_calls:
        why = f" ({run.streaks.longest_name} kept giving the same result for the same arguments)"
        raise limit_reached("max_identical_calls", limits.max_identical_calls, why)
    stretch.scope.budget.check_before_model()


async def _request(stretch: AgentStretch) -> ModelRequest:
    config, cache = stretch.config, stretch.cache
    messages = cache.history.of(stretch.state.window)
    request = ModelRequest(
        messages, config.instructions, config.specs, config.thinking_level, config.output_schema, memo=cache.memo
    )
    if (choice := first_tool_choice(stretch.scope.run, config.tools)) != "auto":
        request = request.replace(tool_choice=choice)
    if (hook := stretch.agent.hooks.before_model) is None:
        return request
    changed = await call_user(hook, stretch.scope.ctx, request) or request
    if not isinstance(changed, ModelRequest):
        raise ConfigError(f"before_model must return a ModelRequest or None, not {type(changed).__name__}")
    return replace(changed, messages=valid_history(changed.messages))


def _with_own_ids(message: Message) -> Message:
    """Providers leave out and reuse call ids. Ours are unique, so they can serve as idempotency keys."""
    if ToolCallPart not in map(type, message.parts):
        return message
    parts = [
        replace(part, id=new_id("call"), provider_id=part.provider_id or part.id)
        if type(part) is ToolCallPart
        else part
        for part in message.parts
    ]
    return Message("assistant", tuple(parts), message.origin)


def _record_overflow(stretch: AgentStretch, error: ModelError, projected: int) -> None:
    state = stretch.state
    if stretch.scope.run.overflows >= MAX_OVERFLOWS:
        advice = "Shorten the instructions, the tools or the prompt, or use a model with a larger window."
        raise ModelError(f"The request is too long after {MAX_OVERFLOWS} compactions. {advice} ({error})", "overflow")
    window = error.context_window
    # A refusal of too many bytes of media says nothing about tokens.
    if window is None and not (error.status == 413 and any(slot.weight.media for slot in state.window.slots)):
        window = _guess_window(stretch, projected)
    stretch.log.stage(ContextOverflowed(stretch.config.model_id, window, projected))
    stretch.forget_config()


def _guess_window(stretch: AgentStretch, projected: int) -> int:
    """For a provider that names no limit. A guess is kept for good, so one odd request must not make it too low."""
    state, believed = stretch.state, stretch.config.window(math.inf)
    at_worst = projected + state.window.estimate_uncounted() * (_WORST_ESTIMATE - 1)
    if believed is not None:
        # A stated window gets the benefit of the doubt once, until the next reply.
        is_trusted = stretch.config.model_id not in state.windows or (
            state.was_refused and believed == window_of(stretch.config.model)
        )
        if believed < (at_worst if is_trusted else projected):
            return believed
    fitted = state.counters.last_input_tokens or projected * 3 // 4
    guess = max(fitted, projected // 2) if fitted < projected else projected * 3 // 4
    largest = state.window.calibration.largest
    return max(guess, largest) if largest < at_worst else guess
