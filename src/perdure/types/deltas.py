"""The live events of a reply that is being streamed. They are never stored."""

from typing import ClassVar

from msgspec import Struct


class TextDelta(Struct, frozen=True, gc=False):
    event_type: ClassVar[str] = "text_delta"
    text: str


class ReasoningDelta(Struct, frozen=True, gc=False):
    event_type: ClassVar[str] = "reasoning_delta"
    text: str


class ModelRetry(Struct, frozen=True):
    """An attempt failed and another follows: discard the deltas that it sent."""

    event_type: ClassVar[str] = "model_retry"
    error: str
    attempt: int = 1  # the one that failed
    delay: float = 0.0  # seconds until the next
