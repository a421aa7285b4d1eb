"""The providers, and what it takes to write one. Each provider is imported when it is first named."""

from typing import TYPE_CHECKING

from perdure.models.resolve import HOMES, load
from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest, ToolSpec
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ModelError
from perdure.types.messages import StopReason, Usage
from perdure.types.pricing import Price

if TYPE_CHECKING:
    from perdure.models.anthropic.request import Anthropic
    from perdure.models.chat.request import OpenAIChat
    from perdure.models.fallback import Fallback
    from perdure.models.gemini.request import Gemini
    from perdure.models.local import Local
    from perdure.models.openai_history import from_openai, to_openai
    from perdure.models.responses.request import OpenAIResponses

__all__ = [
    "Anthropic",
    "Fallback",
    "Gemini",
    "Local",
    "Model",
    "ModelError",
    "ModelEvent",
    "ModelReply",
    "ModelRequest",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "ReasoningDelta",
    "StopReason",
    "TextDelta",
    "ToolSpec",
    "Usage",
    "from_openai",
    "to_openai",
]

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name not in HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = load(name)
        return value


def __dir__() -> list[str]:
    return __all__
