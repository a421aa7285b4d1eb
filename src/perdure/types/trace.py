"""The record of how an output came about: tools, steps and tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from perdure.types.jsonable import jsonable
from perdure.types.text import now_ms
from perdure.types.variant import Variant, read_text
from perdure.types.wire import Count, Decoder, Fields


@dataclass(frozen=True, slots=True)
class ToolUsage:
    """One tool call, and how it went. `input` and `output` are JSON values."""

    name: str
    input: Any
    output: Any = None
    success: bool = True
    error: str | None = None
    duration_ms: int = 0

    @classmethod
    def succeeded(cls, name: str, input: Any, output: Any, duration_ms: int) -> ToolUsage:
        return cls(name, input, output, True, None, duration_ms)

    @classmethod
    def failure(cls, name: str, input: Any, error: str, duration_ms: int) -> ToolUsage:
        return cls(name, input, None, False, error, duration_ms)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "input": jsonable(self.input),
            "output": jsonable(self.output),
            "success": self.success,
            "error": self.error,
            "duration_ms": self.duration_ms,
        }

    @classmethod
    def from_dict(cls, data: Any, path: str = "") -> ToolUsage:
        fields = Fields(data, path, cls.__name__)
        return cls(
            fields.get("name", str),
            fields.get("input", Any),
            fields.get("output", Any, None),
            fields.get("success", bool),
            fields.get("error", str, None),
            fields.get("duration_ms", Count),
        )


class ReasoningStepType(Variant):
    """What a step of reasoning is."""

    __slots__ = ()
    _KINDS: ClassVar[Mapping[str, Decoder[Any] | None]] = {
        **dict.fromkeys(("Thought", "Action", "Observation", "Reflection", "Decision", "FinalAnswer")),
        "Custom": read_text,
    }

    THOUGHT: ClassVar[ReasoningStepType]
    ACTION: ClassVar[ReasoningStepType]
    OBSERVATION: ClassVar[ReasoningStepType]
    REFLECTION: ClassVar[ReasoningStepType]
    DECISION: ClassVar[ReasoningStepType]
    FINAL_ANSWER: ClassVar[ReasoningStepType]

    @classmethod
    def custom(cls, name: str) -> ReasoningStepType:
        return cls("Custom", name)


@dataclass(frozen=True, slots=True)
class ReasoningStep:
    """One step on the way to an answer."""

    step_type: ReasoningStepType
    content: str
    step_number: int
    timestamp_ms: int = field(default_factory=now_ms)

    def to_dict(self) -> dict[str, Any]:
        return {
            "step_type": self.step_type.to_dict(),
            "content": self.content,
            "step_number": self.step_number,
            "timestamp_ms": self.timestamp_ms,
        }

    @classmethod
    def from_dict(cls, data: Any, path: str = "") -> ReasoningStep:
        fields = Fields(data, path, cls.__name__)
        return cls(
            fields.decode("step_type", ReasoningStepType.from_dict),
            fields.get("content", str),
            fields.get("step_number", Count),
            fields.get("timestamp_ms", Count),
        )


@dataclass(frozen=True, slots=True, init=False)
class TokenUsage:
    """Tokens sent and received. The total is their sum unless it is given."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    def __init__(self, prompt_tokens: int = 0, completion_tokens: int = 0, total_tokens: int | None = None) -> None:
        if total_tokens is None:
            total_tokens = prompt_tokens + completion_tokens
        object.__setattr__(self, "prompt_tokens", prompt_tokens)
        object.__setattr__(self, "completion_tokens", completion_tokens)
        object.__setattr__(self, "total_tokens", total_tokens)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Any, path: str = "") -> TokenUsage:
        fields = Fields(data, path, cls.__name__)
        return cls(*(fields.get(name, Count) for name in ("prompt_tokens", "completion_tokens", "total_tokens")))
