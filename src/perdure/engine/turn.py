"""One request to the model, and its reply as an entry."""

from __future__ import annotations

import asyncio
import math
import os
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.engine.budget import check_before_model, priced
from perdure.engine.retry import reply_from
from perdure.engine.setup import window_of
from perdure.journal.entries import ContextOverflowed, ModelReplied
from perdure.journal.events import ModelStarted
from perdure.journal.history import valid_history
from perdure.ports.model import ModelReply, ModelRequest
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ModelError
from perdure.types.messages import Message, StopReason, ToolCallPart, Usage

if TYPE_CHECKING:
    from perdure.engine.execution import Execution

MAX_OVERFLOWS = 4  # in a row, each followed by a harder compaction
_WORST_ESTIMATE = 3  # how many times its estimate a new kind of text may take


async def call_model(execution: Execution) -> None:
    check_before_model(execution)
    setup, live, state = execution.setup, execution.live, execution.state
    request = await _request(execution)
    projected = state.window.project(setup.overhead)
    window = setup.window(projected)
    started = time.monotonic()

    def record(reply: ModelReply) -> None:
        usage = reply.usage or Usage()
        usage = priced(execution, usage if usage.model else replace(usage, model=setup.model_id))
        message, took = _with_own_ids(reply.message), round((time.monotonic() - started) * 1000)
        with live.lock:  # so that no reader sees the reply twice, or not at all
            live.is_streaming = False
            execution.log.stage(
                ModelReplied(message, reply.stop_reason, usage, took, projected, window, setup.overhead)
            )

    live.start_reply()
    live.emit(ModelStarted(setup.model_id, projected, window))
    try:
        asking = reply_from(setup.model, request, execution.ctx.config.max_retries, live)
        record(await execution.tracer.model_call(setup.model, request, asking))
    except asyncio.CancelledError:
        if execution.is_stopping and (partial := live.partial_reply()).parts:
            record(ModelReply(partial, StopReason.ABORTED, Usage(cost=0.0)))
        raise
    except ModelError as error:
        if error.kind != "overflow":
            raise
        _record_overflow(execution, error, projected)
    finally:
        with live.lock:
            live.is_streaming = False
    if state.first_drift == state.head:
        state.counters.warn_of_drift()


async def _request(execution: Execution) -> ModelRequest:
    setup, bench = execution.setup, execution.driver.workbench
    messages = bench.history.of(execution.state.window)
    request = ModelRequest(
        messages, setup.instructions, setup.specs, setup.thinking_level, setup.output_schema, memo=bench.memo
    )
    if (hook := execution.agent.hooks.before_model) is None:
        return request
    changed = await call_user(hook, execution.ctx, request) or request
    if not isinstance(changed, ModelRequest):
        raise ConfigError(f"before_model must return a ModelRequest or None, not {type(changed).__name__}")
    return replace(changed, messages=valid_history(changed.messages))


def _with_own_ids(message: Message) -> Message:
    """Providers leave out and reuse call ids. Ours are unique, so they can serve as idempotency keys."""
    if ToolCallPart not in map(type, message.parts):
        return message
    parts = [
        replace(part, id=f"call_{os.urandom(12).hex()}", provider_id=part.provider_id or part.id)
        if type(part) is ToolCallPart
        else part
        for part in message.parts
    ]
    return Message("assistant", tuple(parts), message.origin)


def _record_overflow(execution: Execution, error: ModelError, projected: int) -> None:
    state = execution.state
    if execution.run_state.overflows >= MAX_OVERFLOWS:
        advice = "Shorten the instructions, the tools or the prompt, or use a model with a larger window."
        raise ModelError(f"The request is too long after {MAX_OVERFLOWS} compactions. {advice} ({error})", "overflow")
    window = error.context_window
    # A refusal of too many bytes of media says nothing about tokens.
    if window is None and not (error.status == 413 and any(slot.weight.media for slot in state.window.slots)):
        window = _guess_window(execution, projected)
    execution.log.stage(ContextOverflowed(execution.setup.model_id, window, projected))
    execution.forget_setup()


def _guess_window(execution: Execution, projected: int) -> int:
    """For a provider that names no limit. A guess is kept for good, so one odd request must not make it too low."""
    state, believed = execution.state, execution.setup.window(math.inf)
    at_worst = projected + state.window.estimate_uncounted() * (_WORST_ESTIMATE - 1)
    if believed is not None:
        # A stated window gets the benefit of the doubt once, until the next reply.
        is_trusted = execution.setup.model_id not in state.windows or (
            state.was_refused and believed == window_of(execution.setup.model)
        )
        if believed < (at_worst if is_trusted else projected):
            return believed
    fitted = state.counters.last_input_tokens or projected * 3 // 4
    guess = max(fitted, projected // 2) if fitted < projected else projected * 3 // 4
    largest = state.window.calibration.largest
    return max(guess, largest) if largest < at_worst else guess
