"""The one retry layer: a reply from a model, in as many attempts as the context allows."""

import asyncio
import random
import time
from contextlib import aclosing
from itertools import count

from perdure.engine.core.live import Live
from perdure.engine.core.scope import RunScope
from perdure.engine.core.tracing import retrying
from perdure.journal.entries import AttemptFailed
from perdure.ports.model import Model, ModelReply, ModelRequest, on_failed_attempt
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.errors import ModelError
from perdure.types.event import AgentEvent

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0


async def reply_from(model: Model, request: ModelRequest, scope: RunScope, live: Live | None) -> ModelReply:
    """With `live`, the retries are shown there, and so are the deltas unless a guard must see the reply first."""
    on_failed_attempt.set(lambda usage: scope.log.stage(AttemptFailed((scope.budget.priced(usage),))))
    shown = live if scope.program.hooks.on_output is None else None
    try:
        for attempt in count(1):
            try:
                return await _attempt(model, request, shown)
            except ModelError as error:
                if not error.retryable or attempt > scope.ctx.config.max_retries:
                    if attempt > 1:
                        error.args = (f"{error} (gave up after {attempt} attempts)",)
                    raise
                delay = _announce_retry(model, error, attempt, live)
            await asyncio.sleep(delay)
        raise AssertionError("unreachable")
    finally:
        on_failed_attempt.set(None)


def _announce_retry(model: Model, error: ModelError, attempt: int, live: Live | None) -> float:
    backoff = min(_FIRST_DELAY * 2 ** min(attempt - 1, 10), _LONGEST_DELAY) * random.uniform(0.5, 1)
    delay = backoff if error.retry_after is None else error.retry_after
    retrying(model, retry := ModelRetry(str(error), attempt, delay), error)
    if live is not None:
        live.start_reply()
        live.emit(retry)
    return delay


async def _attempt(model: Model, request: ModelRequest, live: Live | None) -> ModelReply:
    reply = None
    async with aclosing(model.stream(request)) as events:
        async for event in events:
            if type(event) is TextDelta and live is not None:  # the hot path, and so written out
                live.text.append(event.text)
                live.send(AgentEvent("text_delta", event, time.time_ns() // 1_000_000, live.source))
            elif type(event) is ModelReply:
                reply = event
            elif live is not None:
                if type(event) is ReasoningDelta:
                    live.reasoning.append(event.text)
                elif type(event) is ModelRetry:  # the model has made another attempt by itself
                    retrying(model, event)
                    live.start_reply()
                live.emit(event)
    if reply is None:
        raise ModelError(f"The stream of {model.name} ended without a reply", "protocol")
    return reply
