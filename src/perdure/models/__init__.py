"""The providers, and what it takes to write one. Each provider is imported when it is first named."""

from importlib import import_module
from typing import TYPE_CHECKING

from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest, ToolSpec
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ModelError
from perdure.types.messages import StopReason, Usage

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
    "ReasoningDelta",
    "StopReason",
    "TextDelta",
    "ToolSpec",
    "Usage",
    "from_openai",
    "to_openai",
]

_HOMES = {
    "Anthropic": "anthropic.request",
    "Fallback": "fallback",
    "Gemini": "gemini.request",
    "Local": "local",
    "OpenAIChat": "chat.request",
    "OpenAIResponses": "responses.request",
    "from_openai": "openai_history",
    "to_openai": "openai_history",
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
