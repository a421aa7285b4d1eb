"""Several models that act as one."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property

from msgspec.structs import replace

from perdure.models.hosted import HostedModel
from perdure.models.resolve import resolve_model
from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest, model_id
from perdure.types.deltas import ModelRetry
from perdure.types.errors import ConfigError, ModelError
from perdure.types.pricing import window_of


class Fallback(Model):
    """Puts each request to these models in turn, until one answers."""

    provider = "fallback"

    def __init__(self, *models: Model | str) -> None:
        if not models:
            raise ConfigError("Fallback needs at least one model")
        self.models = tuple(map(resolve_model, models))
        self.name = ",".join(map(model_id, self.models))
        self.native_output = all(model.native_output for model in self.models)
        self.max_output_tokens = max(model.max_output_tokens or 0 for model in self.models) or None

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.models))})"

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]  # a look-up is slow, and may never be needed
        """The smallest that is known, so that any of the models can take over at any turn."""
        windows = (model.context_window or window_of(model_id(model)) for model in self.models)
        return min(filter(None, windows), default=None)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        failures: list[ModelError] = []
        for model in sorted(self.models, key=_cool_down):
            if failures:
                yield ModelRetry(str(failures[-1]), attempt=len(failures))
            try:
                async with aclosing(model.stream(request)) as events:
                    async for event in events:
                        if type(event) is ModelReply:
                            yield _credited(event, model)
                            return
                        yield event
                raise ModelError(f"{model_id(model)}: the reply ended before it was finished", "protocol")
            except ModelError as error:
                # Compaction cures an overflow and keeps the preferred model in use. A safety stop is not got round.
                if error.kind in ("overflow", "refusal"):
                    raise
                failures.append(error)
        # Worth another round if any of them is, as soon as any of them is.
        hope = min(failures, key=lambda error: (not error.retryable, error.retry_after or 0))
        message = "every model failed. " + " | ".join(map(str, failures))
        raise ModelError(message, hope.kind, status=hope.status, retry_after=hope.retry_after, retryable=hope.retryable)


def _cool_down(model: Model) -> float:
    return model.throttle.cool_down if isinstance(model, HostedModel) else 0.0


def _credited(reply: ModelReply, model: Model) -> ModelReply:
    if reply.usage is None or reply.usage.model:
        return reply
    return replace(reply, usage=replace(reply.usage, model=model_id(model)))
